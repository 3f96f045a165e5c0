"""The check for RDMA, on a made-up /dev, /sys and /proc."""

import os
import resource
from functools import cache

import pytest

from outrider.engine.startup import rdma

STATE = "sys/class/infiniband/mlx5_0/ports/1/state"
HEALTHY = {"dev/infiniband/uverbs0": "", STATE: "4: ACTIVE\n", "proc/self/status": "CapEff:\t0000000000004000\n"}
# User 1000 in a container with IPC_LOCK: the capability is in the bounding set only.
UNPRIVILEGED = {"proc/self/status": "CapEff:\t0000000000000000\nCapBnd:\t0000000000004000\n"}


@pytest.mark.parametrize(
    ("changes", "has_library", "memlock", "obstacle"),
    [
        ({}, True, 2**16, None),
        (UNPRIVILEGED, True, resource.RLIM_INFINITY, None),
        (UNPRIVILEGED, True, 2**23, "may not lock memory"),
        ({"dev/infiniband/uverbs0": None}, True, 2**16, "no RDMA device"),
        ({STATE: "1: DOWN\n"}, True, 2**16, "no port"),
        ({}, False, 2**16, "libibverbs"),
    ],
)
def test_the_obstacle_is_named(tmp_path, monkeypatch, changes, has_library, memlock, obstacle):
    for name, text in (HEALTHY | changes).items():
        if text is not None:
            (tmp_path / name).parent.mkdir(parents=True)
            (tmp_path / name).write_text(text)
    monkeypatch.setattr(rdma, "_has_verbs_library", lambda: has_library)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (memlock, memlock))
    found = rdma.rdma_obstacle(tmp_path)
    assert found is None if obstacle is None else obstacle in found


@pytest.mark.parametrize(
    ("debug", "transport", "spans_hosts", "warning"),
    [
        (
            "VERSION",
            "NET/Socket/0",
            True,
            "NCCL has fallen back to TCP sockets, which will slow every step. On this host",
        ),
        ("VERSION", "NET/Socket/0", False, "Set NCCL_DEBUG=INFO to see why"),
        ("VERSION", "NET/IB/0/GDRDMA", True, None),
        # One host has a socket network too, which no channel uses.
        ("VERSION", "P2P/CUMEM", False, None),
        ("WARN", None, True, "NCCL cannot use RDMA"),
        ("WARN", None, False, None),
    ],
)
def test_nccls_own_choice_is_read_from_its_log(monkeypatch, caplog, debug, transport, spans_hosts, warning):
    monkeypatch.setattr(os, "environ", {"NCCL_DEBUG": debug})
    monkeypatch.setattr(rdma, "rdma_obstacle", lambda: "libibverbs is not installed")
    for name in ("keep_nccl_log", "_warn_without_rdma"):
        monkeypatch.setattr(rdma, name, cache(getattr(rdma, name).__wrapped__))
    if rdma.keep_nccl_log():
        with open(os.environ["NCCL_DEBUG_FILE"], "w") as log:
            log.write(f"NCCL INFO Using network Socket\nNCCL INFO Channel 00/0 : 0[0] -> 1[1] via {transport}\n")
    else:
        assert os.environ == {"NCCL_DEBUG": "WARN"}
    rdma._check_nccl.__wrapped__(spans_hosts)
    assert warning in caplog.text if warning else not caplog.text
