"""Runs vLLM 0.35's verification kernels from its unzipped wheel, in the order and chunks that its server uses."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

import torch
import triton
from torch import Tensor
from triton.language.extra import libdevice

_WORKER = "vllm.v1.worker.gpu"
REAL_MODULES = (
    *(f"{_WORKER}.sample.{name}" for name in ("gumbel", "penalties", "watermark")),
    *(f"{_WORKER}.spec_decode.{name}" for name in ("draft_logits", "fly", "rejection_sampler_utils")),
    *(f"vllm.model_executor.warmup.{name}" for name in ("jit_warmup", "jit_warmup_triton_helper")),
    "vllm.utils.math_utils",
    "vllm.v1.sample.ops.topk_topp_triton",
    "vllm.v1.watermarking.prfs.philox",
)
_CHUNK_BYTES = 2**30


class _Importer:
    """Loads the kernels' files, and stands in for the rest of vLLM, which needs another torch."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name in REAL_MODULES:
            return spec_from_file_location(name, self._folder / f"{name.replace('.', '/')}.py")
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] == "vllm" else None  # type: ignore

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def placeholder(name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)
            return MagicMock() if name[0].islower() else type(name, (), {})

        vars(module).update(
            triton=triton, tl=triton.language, tldevice=libdevice, HAS_TRITON=True, __getattr__=placeholder
        )
        vars(module).update(num_compute_units=lambda *_: torch.cuda.get_device_properties(0).multi_processor_count)


def load(folder: Path) -> dict[str, Any]:
    sys.meta_path.insert(0, _Importer(folder))
    return {name.rpartition(".")[2]: import_module(name) for name in REAL_MODULES}


class PeerCall:
    """`tokens` holds each request's newest token and drafts, and `history` its earlier output."""

    def __init__(
        self, modules: dict[str, Any], logits: Tensor, tokens: Tensor, history: Tensor, **options: Any
    ) -> None:
        self._modules, self._logits, self._options = modules, logits, options
        (requests, self._query_len), vocab_size = tokens.shape, logits.shape[1]
        with torch.device(logits.device):
            self._tokens = tokens.flatten()
            self._requests = torch.arange(requests, dtype=torch.int32)
            self._owners = self._requests.repeat_interleave(self._query_len)
            self._offsets = torch.arange(self._query_len, dtype=torch.int32).repeat(requests)
            self._positions = self._offsets.long() + history.shape[1]
            self._starts = torch.arange(requests + 1, dtype=torch.int32) * self._query_len
            self._seeds = torch.arange(requests)
            self._temperatures = torch.full((requests,), options["temperature"])
            self._top_k = torch.full((len(logits),), options.get("top_k", 0), dtype=torch.int32)
            self._top_p = torch.full((len(logits),), float(options.get("top_p", 1)))
            self._penalties = [torch.full((requests,), value) for value in options.get("penalties", ())]
            self._in_prompt = torch.zeros((requests, -(-vocab_size // 32)), dtype=torch.int32)
            self._counts = torch.zeros((requests, vocab_size), dtype=torch.int32)
            self._counts.scatter_add_(1, history, torch.ones_like(history, dtype=torch.int32))

    def __call__(self) -> None:
        chunk_requests = _CHUNK_BYTES // (4 * self._logits.shape[1] * self._query_len)
        for first in range(0, len(self._requests), chunk_requests):
            self._verify(self._requests[first : first + chunk_requests], first * self._query_len)

    def _verify(self, requests: Tensor, first_row: int) -> None:
        modules, options = self._modules, self._options
        rows = slice(first_row, first_row + len(requests) * self._query_len)
        owners, tokens, offsets = self._owners[rows], self._tokens[rows], self._offsets[rows]
        logits = self._logits[rows].float()
        if self._penalties:
            history = (self._in_prompt, self._counts)
            modules["penalties"].apply_penalties(logits, owners, tokens, offsets, *self._penalties, *history)
        modules["gumbel"].apply_temperature(logits, owners, self._temperatures)
        if "top_p" in options:
            top_k = self._top_k[rows] if "top_k" in options else None
            logits = modules["topk_topp_triton"].apply_top_k_top_p_triton(
                logits, top_k, self._top_p[rows], has_topp_only_rows=top_k is None
            )
        layout = (self._starts[: len(requests) + 1], self._positions[rows], requests, owners, offsets)
        modules["rejection_sampler_utils"].rejection_sample(
            logits, None, tokens, *layout, self._temperatures, self._seeds, self._query_len - 1
        )
