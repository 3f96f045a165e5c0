"""Writes a rank's trace in stream order, so that it shows what the device ran and not what the host launched.

A GPU reads its own copy of the trace, and writes each change to the host's copy too.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from . import dispatch
from . import trace as layout
from .attention.metadata import PAD_SLOT_ID
from .host_memory import pin_in_place
from .inputs.progress import REJECTED, Runs
from .trace import Phase, Trace

# In int32 words, as collectives carry it.
TAG_WIDTH = 2 * layout.TAG_WORDS
_STEP, _PHASE, _PASS, _STEPS_ENDED = map(tl.constexpr, (layout.STEP, layout.PHASE, layout.PASS, layout.STEPS_ENDED))
_PASSES_BEGUN, _PASSES_ENDED = map(tl.constexpr, (layout.PASSES_BEGUN, layout.PASSES_ENDED))
_DRAFTED, _ACCEPTED, _MISMATCH = map(tl.constexpr, (layout.DRAFTED, layout.ACCEPTED, layout.MISMATCH))
_COLLECTIVES, _PHASE_COLLECTIVES = map(tl.constexpr, (layout.COLLECTIVES, layout.PHASE_COLLECTIVES))
_RING, _RING_LINES, _RING_WIDTH = map(tl.constexpr, (layout.RING, layout.RING_LINES, layout.RING_WIDTH))
_PASS_HISTORY, _HISTORY_STEPS = map(tl.constexpr, (layout.PASS_HISTORY, layout.HISTORY_STEPS))
_FORWARD, _DRAFT, _ENDED = (tl.constexpr(int(phase)) for phase in (Phase.FORWARD, Phase.DRAFT, Phase.ENDED))
_PAD_SLOT_ID, _REJECTED, _TAG_WIDTH = map(tl.constexpr, (PAD_SLOT_ID, REJECTED, TAG_WIDTH))


class _Copies(NamedTuple):
    own: Tensor
    host: Tensor


@triton.jit
def _put(words: _Copies, place: tl.tensor, value: tl.tensor) -> None:
    tl.store(words.own + place, value)
    tl.store(words.host + place, value)


@triton.jit(do_not_specialize=["step", "phase"])
def _enter(words: _Copies, step: tl.int64, phase: tl.int32) -> None:
    num_passes, in_step = tl.load(words.own + _PASSES_BEGUN), tl.load(words.own + _PASS)
    is_draft = (phase == _DRAFT).to(tl.int64)
    _put(words, _PASSES_ENDED, num_passes)
    _put(words, _PASSES_BEGUN, num_passes + is_draft)
    _put(words, _PASS, tl.where(phase == _FORWARD, 0, in_step + is_draft))
    if phase == _ENDED:
        _put(words, _PASS_HISTORY + step % _HISTORY_STEPS, num_passes)
        _put(words, _STEPS_ENDED, tl.load(words.own + _STEPS_ENDED) + 1)
    _put(words, _STEP, step)
    _put(words, _PHASE, phase)
    _put(words, _PHASE_COLLECTIVES, 0)


@triton.jit(do_not_specialize=["operation", "size_bytes"])
def _collective(words: _Copies, operation: tl.tensor, size_bytes: tl.tensor) -> None:
    count = tl.load(words.own + _COLLECTIVES)
    line = words.host + _RING + count % _RING_LINES * _RING_WIDTH
    for place in tl.static_range(3):
        tl.store(line + place, tl.load(words.own + _STEP + place))
    tl.store(line + 3, operation)
    tl.store(line + 4, size_bytes)
    _put(words, _COLLECTIVES, count + 1)
    _put(words, _PHASE_COLLECTIVES, tl.load(words.own + _PHASE_COLLECTIVES) + 1)


@triton.jit(do_not_specialize=["count", "stride"])
def _check_tags(host: tl.tensor, tag: tl.tensor, tags: tl.tensor, count: tl.tensor, stride: tl.tensor) -> None:
    lines, places = tl.program_id(0) * 32 + tl.arange(0, 32), tl.arange(0, _TAG_WIDTH)[None, :]
    found = tl.load(tags + tl.minimum(lines, count - 1).to(tl.int64)[:, None] * stride + places)
    tl.store(host + _MISMATCH, 1, mask=tl.max((found != tl.load(tag + places)).to(tl.int32)) > 0)


@triton.jit(do_not_specialize=["count"])
def _count_drafts(words: _Copies, sampled: tl.tensor, runs: Runs, slot_mapping: tl.tensor, count: tl.tensor) -> None:
    drafted, accepted = tl.load(words.own + _DRAFTED), tl.load(words.own + _ACCEPTED)
    for start in range(0, count, 128):
        index = start + tl.arange(0, 128)
        is_draft = tl.load(runs.lengths + index, mask=index < count, other=1) == 0
        slot = tl.load(slot_mapping + tl.load(runs.rows + index, mask=is_draft, other=0))
        drafted += tl.sum((is_draft & (slot != _PAD_SLOT_ID)).to(tl.int64))
        accepted += tl.sum((tl.load(sampled + index, mask=is_draft, other=_REJECTED) != _REJECTED).to(tl.int64))
    _put(words, _DRAFTED, drafted)
    _put(words, _ACCEPTED, accepted)


class DeviceTrace(Trace):
    def __init__(self, words: np.ndarray, device: torch.device) -> None:
        super().__init__(words)
        host = torch.from_numpy(words)
        self._on_device = dispatch.runs_triton(torch.empty(0, device=device))
        self._copies = _Copies(host.to(device, copy=True) if self._on_device else host, host)
        self._launch_enter: Callable[..., None] | None = None
        self.tag = self._copies.own[: layout.TAG_WORDS].view(torch.int32)
        if device.type == "cuda":
            pin_in_place(host, self)

    def reset(self, epoch: int) -> None:
        if self.tag.is_cuda:
            torch.cuda.synchronize()
        super().reset(epoch)
        self._copies.own.copy_(self._copies.host)

    def enter(self, step: int, phase: int) -> None:
        if self._launch_enter:
            self._launch_enter(self._copies, step, int(phase))
        elif self._on_device:
            # Triton's dispatch takes several times the launch, and a small model's step waits for the host.
            compiled = _enter[(1,)](self._copies, step, int(phase), num_warps=1)
            self._launch_enter = compiled[1, 1, 1] if self.tag.is_cuda else None
        else:
            super().enter(step, phase)

    def collective(self, operation: int, size_bytes: int) -> None:
        if self._on_device:
            _collective[(1,)](self._copies, int(operation), size_bytes, num_warps=1)
        else:
            super().collective(operation, size_bytes)

    def check_tags(self, lines: Tensor) -> None:
        """Records a mismatch unless each int32 row begins with this rank's tag."""
        if self._on_device:
            grid = (triton.cdiv(len(lines), 32),)
            _check_tags[grid](self._copies.host, self.tag, lines, len(lines), lines.stride(0), num_warps=1)
        elif (lines[:, :TAG_WIDTH] != self.tag).any():
            self.words[layout.MISMATCH] = 1

    def write_tag(self, out: Tensor) -> None:
        """For the next stage. After a mismatch here it is wrong, so that the stage that samples sees one too."""
        out.copy_(self.tag)
        seen = self._copies.host[layout.MISMATCH : layout.MISMATCH + 1]
        out.view(torch.int64)[layout.PASS : layout.PASS + 1].copy_(seen, non_blocking=True)

    def count_drafts(self, sampled: Tensor, runs: Runs, slot_mapping: Tensor) -> None:
        """Takes the output of `accept_drafts`, where a draft's row has a token only if the draft was accepted."""
        if self._on_device:
            _count_drafts[(1,)](self._copies, sampled, runs, slot_mapping, len(sampled), num_warps=1)
        else:
            is_draft = runs.lengths == 0
            self.words[layout.DRAFTED] += int((is_draft & (slot_mapping[runs.rows] != PAD_SLOT_ID)).sum())
            self.words[layout.ACCEPTED] += int((is_draft & (sampled != REJECTED)).sum())
