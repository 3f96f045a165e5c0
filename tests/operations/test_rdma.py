"""The check for RDMA, on a made-up /dev, /sys and /proc."""

import resource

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
