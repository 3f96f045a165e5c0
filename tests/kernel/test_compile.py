import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernel.wgmma_hazards import overwritten_operand

ROOT = Path(__file__).parents[2]
SHARED_KIB = {80: 163, 90: 227, 100: 227}
# A few kernels spill some hundred bytes. One that spills a whole tile moves more than its inputs.
MAX_SPILLED_BYTES = 1024
SLOW = pytest.mark.slow
pytestmark = pytest.mark.integration


# The sampling kernels take most of the time, and their dtype changes only a load.
@pytest.mark.parametrize("logits_dtype", ["bfloat16", pytest.param("float32", marks=SLOW)])
@pytest.mark.parametrize("architecture", [90, pytest.param(80, marks=SLOW), pytest.param(100, marks=SLOW)])
def test_every_kernel_compiles_and_fits_on_the_chip(architecture, logits_dtype):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernel.compile_all", str(architecture), logits_dtype]
    command.append(str(SHARED_KIB[architecture]))
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    needs = json.loads(done.stdout.splitlines()[-1])
    paths = [path for path in ROOT.glob("kernels/**/*.py") if architecture > 80 or "fp8" not in path.name]
    paths = [path for path in paths if architecture == 90 or path.name != "hopper.py"]
    sources = "".join(path.read_text() for path in paths)
    assert {name for name, _, _ in needs} == set(re.findall(r"(?m)^ +(?:\w+ = )?(\w+)\[.+\]\(", sources))
    assert not [name for name, shared, _ in needs if shared > SHARED_KIB[architecture] * 1024]
    assert not [name for name, _, spilled in needs if spilled > MAX_SPILLED_BYTES]


@pytest.mark.parametrize(("pending", "found"), [(0, None), (1, "and.b32 %r5, %r9, 15")])
def test_a_register_that_a_product_still_reads_is_found(pending, found):
    loop = f"""$L__BB0_1:
        wgmma.wait_group.sync.aligned {pending};
        and.b32 %r5, %r9, 15;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {{%r1,%r2}}, {{%r5,%r6}}, %rd1, 1, 1, 1, 0;
        wgmma.commit_group.sync.aligned;
        @%p1 bra $L__BB0_1;"""
    assert overwritten_operand(loop) == found
