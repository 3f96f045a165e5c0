"""A rank whose peer dies must be able to free its NCCL group, or it would be replaced too."""

import multiprocessing
import os
import time

import pytest
import torch
import torch.distributed as dist

from outrider.engine.execution.collectives.communicator import TorchCommunicator


def run_rank(rank, store_path):
    # As on two hosts, since only a network tells NCCL that a peer is gone.
    os.environ.update(NCCL_HOSTID=str(rank), NCCL_IB_DISABLE="1")
    link = TorchCommunicator(dist.FileStore(store_path, -1), rank, 2, "cuda")
    link.warm_up_link()
    if rank:
        os._exit(0)
    time.sleep(3)
    link.send(torch.zeros(2**25, dtype=torch.uint8, device="cuda"))
    time.sleep(3)  # for torch's threads to notice
    link.group.abort()
    del link.group


@pytest.mark.gpus
def test_a_group_is_freed_after_torch_has_seen_a_collective_fail(tmp_path, capfd):
    spawn = multiprocessing.get_context("spawn")
    ranks = [spawn.Process(target=run_rank, args=(rank, str(tmp_path / "store"))) for rank in (0, 1)]
    for process in ranks:
        process.start()
    ranks[0].join(60)
    exit_code = ranks[0].exitcode
    for process in ranks:
        process.kill()
    assert "failure detected by watchdog" in capfd.readouterr().err
    assert exit_code == 0
