"""The package as users get it: in an environment of its own, outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.servers import ROOT, free_port, running

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(*command, **options):
    subprocess.run(command, check=True, timeout=900, **options)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    run(sys.executable, "-m", "venv", folder := tmp_path_factory.mktemp("environment"))
    yield folder / "bin"
    shutil.rmtree(folder)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_outrider_serve_answers_a_chat(environment, origin, tmp_path):
    requirement = f"git+file://{ROOT}"
    if origin == "wheel":
        source = shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, source)
        [requirement] = tmp_path.glob("*.whl")
        shutil.rmtree(source)
    options = {"cwd": tmp_path, "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}}
    pip = (environment / "python", "-m", "pip", "--quiet")
    run(*pip, "uninstall", "--yes", "outrider", **options)
    run(*pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", requirement, **options)
    port = free_port()
    command = [environment / "outrider", "serve", MODEL, f"--port={port}", "--max-model-len=256"]
    with running(command, port, tmp_path, timeout_s=600, **options) as server:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        chat = server.openai.chat.completions.create(model=MODEL, messages=question, temperature=0, max_tokens=20)
        assert "Paris" in chat.choices[0].message.content
        run(
            environment / "outrider",
            "soak",
            f"http://127.0.0.1:{port}",
            "--max-requests=3",
            "--max-tokens=8",
            **options,
        )
