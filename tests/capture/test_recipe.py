"""From capture to a served head, with the trainer in an environment of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import ROOT


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_a_short_run_of_the_recipe_gives_a_head_that_drafts_as_its_trainer_does(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PROMPTS": "64", "MINUTES": "1.5"}
    subprocess.run([ROOT / "examples/train_head/run.sh", tmp_path], env=environment, check=True)
    command = [sys.executable, ROOT / "benchmarks/trained_head.py", tmp_path, "--count", "8"]
    report = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    print(report)
    assert float(re.search(r"temperature 0: length (\S+)", report)[1]) > 1.05
    same, total = map(int, re.search(r"trainer's: (\d+) of (\d+)", report).groups())
    assert same >= 0.99 * total > 100
