"""A float32 GEMM on the CPU with bfloat16 weights, which halves the bytes read and is exact for such checkpoints.

Decoding is bound by reading the weights, and torch has no fast GEMM for this pair of dtypes.
"""

import ctypes
import logging
import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

_SOURCE = Path(__file__).with_suffix(".c")
_FLAGS = ("-O2", "-fopenmp", "-ffp-contract=fast", "-shared", "-fPIC")


@cache
def build_library(architecture: str = "native") -> ctypes.CDLL | None:
    """Compiles for this CPU, in under a second. None where that is not possible."""
    compiler = shlex.split(os.environ.get("CC", "cc"))
    try:
        with tempfile.TemporaryDirectory() as folder:
            built = f"{folder}/cpu_bf16.so"
            command = [*compiler, *_FLAGS, f"-march={architecture}", str(_SOURCE), "-o", built]
            subprocess.run(command, check=True, capture_output=True, timeout=120)
            library = ctypes.CDLL(built)
    except (OSError, subprocess.SubprocessError) as error:
        logger.warning("Decoding will be slower, for lack of a C compiler with OpenMP (%s).", error)
        return None
    library.multiply.argtypes = [*[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 3, ctypes.c_int]
    library.multiply.restype = None
    return library


class Bf16Gemm:
    def __init__(self, library: ctypes.CDLL, weight: Tensor) -> None:
        self._multiply = library.multiply
        self._columns, self._width = weight.shape
        lanes = library.panel_lanes()
        padded = torch.nn.functional.pad(weight.bfloat16(), (0, 0, 0, -self._columns % (2 * lanes)))
        self._padded_columns = len(padded)
        self._panels = padded.view(-1, 2, lanes, self._width).permute(0, 3, 2, 1).contiguous()
        self._num_panels = len(self._panels)

    @classmethod
    def if_exact(cls, weight: Tensor) -> "Bf16Gemm | None":
        if weight.dtype != torch.float32 or not torch.equal(weight.bfloat16().float(), weight):
            return None
        library = build_library()
        return cls(library, weight) if library else None

    def __call__(self, x: Tensor) -> Tensor:
        rows, width = x.shape
        if width != self._width or x.dtype != torch.float32 or not x.is_cpu:
            raise ValueError(f"expected float32 rows of width {self._width} on the CPU, not {x.dtype} {x.shape}")
        x, out = x.contiguous(), x.new_empty(rows, self._padded_columns)
        pointers = (x.data_ptr(), self._panels.data_ptr(), out.data_ptr())
        self._multiply(*pointers, rows, width, self._num_panels, torch.get_num_threads())
        return out if self._columns == self._padded_columns else out[:, : self._columns].contiguous()
