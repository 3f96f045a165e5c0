import numpy as np
import pytest
import torch

from outrider.kernels import dispatch
from outrider.kernels import trace as layout
from outrider.kernels.attention.metadata import PAD_SLOT_ID
from outrider.kernels.device_trace import DeviceTrace
from outrider.kernels.inputs.progress import PADDING, REJECTED, Runs
from outrider.kernels.trace import Operation, Phase
from tests.support.tensors import DEVICE, ints

EPOCH = 2**60 + 5
# Three drafts of which one is accepted and one is dead, a request without drafts, and padding.
SAMPLED, LENGTHS, SLOTS = (
    [4, 5, REJECTED, REJECTED, 6, REJECTED],
    [4, 0, 0, 0, 1, PADDING],
    [0, 1, 2, PAD_SLOT_ID, 9, PAD_SLOT_ID],
)


def make_trace(monkeypatch, is_kernel):
    monkeypatch.setattr(dispatch, "runs_triton", lambda _: is_kernel)
    trace = DeviceTrace(np.zeros(layout.TRACE_WORDS, np.int64), torch.device(DEVICE if is_kernel else "cpu"))
    trace.reset(EPOCH)
    return trace


def written_words(monkeypatch, is_kernel):
    trace = make_trace(monkeypatch, is_kernel)
    for step in range(1020, 1026):
        for phase in (Phase.FORWARD, Phase.VERIFY, Phase.FOLLOW, *[Phase.DRAFT] * (step % 3), Phase.ENDED):
            trace.enter(step, phase)
            for operation in (Operation.DISPATCH, Operation.COMBINE, Operation.ALL_REDUCE):
                trace.collective(operation, step * 2**22)
    sampled, lengths, slot_mapping = (ints(each * 30) for each in (SAMPLED, LENGTHS, SLOTS))
    trace.count_drafts(sampled, Runs(ints(range(180)), lengths, lengths, lengths), slot_mapping)
    trace.tag.cpu()  # waits for the device
    return trace.words.tolist()


def test_the_kernels_write_what_the_host_writes(monkeypatch):
    words = written_words(monkeypatch, True)
    assert words == written_words(monkeypatch, False)
    assert words[: layout.MISMATCH] == [EPOCH, 1025, Phase.ENDED, 2, 6, 6, 6, 60, 30, 90, 3]


@pytest.mark.parametrize("is_kernel", [True, False], ids=["kernel", "twin"])
@pytest.mark.parametrize("word", [layout.EPOCH, layout.STEP, layout.PHASE, layout.PASS])
def test_any_word_of_any_tag_raises_the_flag_for_good(monkeypatch, is_kernel, word):
    trace = make_trace(monkeypatch, is_kernel)
    good, flags = trace.tag.repeat(40, 2), []
    bad = good.clone()
    bad[37, 2 * word] += 1
    for lines in (good, bad, good):
        trace.check_tags(lines)
        trace.tag.cpu()
        flags.append(trace.saw_mismatch)
    assert flags == [False, True, True]
