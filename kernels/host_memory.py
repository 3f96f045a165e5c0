"""Lets a GPU reach host memory that torch did not allocate, such as shared memory."""

import weakref

import torch
from torch import Tensor

_PORTABLE_AND_MAPPED = 3


def pin_in_place(memory: Tensor, owner: object) -> None:
    """For as long as `owner` lives."""
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE_AND_MAPPED))
    weakref.finalize(owner, lambda: runtime.cudaHostUnregister(memory.data_ptr())).atexit = False
