"""On a CPU, every kernel test also checks the addresses that its kernels read and write."""

import pytest
import torch
import triton
import triton.language as tl

from tests.support.tensors import ON_GPU

pytestmark = pytest.mark.skipif(ON_GPU, reason="only the interpreter checks addresses")


@triton.jit
def _copy_one(source, target, read_at, write_at):
    tl.store(target + write_at, tl.load(source + read_at))


@pytest.mark.parametrize("places", [(4, 0), (-1, 0), (0, 4), (0, -1)])
def test_an_access_beside_a_tensor_fails(places):
    source, target = torch.arange(4.0), torch.zeros(4)
    _copy_one[(1,)](source, target, 3, 0)
    assert target.tolist() == [3, 0, 0, 0]
    with pytest.raises(triton.TritonError, match="outside the kernel's tensors"):
        _copy_one[(1,)](source, target, *places)
