"""KV agents in processes of their own, over pools whose every value is known."""

import multiprocessing
import os
import time

import psutil
import torch

from outrider.engine.config.transfer import TransferOptions
from outrider.engine.transfer.agent import TransferAgent
from outrider.engine.transfer.chunks import Limits, split_into_chunks

SHAPE = (3, 512, 4, 64)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def whole_pool():
    return torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)).bfloat16()


class Worker:
    agent = None

    def open(self, connector, heads, is_filled, lease_s=30, transports="all"):
        if self.agent:
            self.agent.close()
        os.environ["UCX_TLS"] = transports
        self.pool = (whole_pool()[:, :, heads.start : heads.stop] * is_filled).contiguous().to(DEVICE)
        options = TransferOptions(kv_connector=connector, kv_connector_extra_config={"kv_lease_duration": lease_s})
        self.agent = TransferAgent(options, {"keys": (self.pool, heads.start)})
        return self.agent.metadata

    def begin(self, agents, source_slots, target_slots, size_bytes=2**16):
        self.agent.begin(
            "job",
            split_into_chunks(
                self.agent.pools, 1, agents, source_slots, target_slots, Limits(size_bytes, min(size_bytes, 2**20))
            ),
        )

    def abandon(self):
        self.agent.abandon("job")

    def outcome(self, timeout_s):
        end_s = time.monotonic() + timeout_s
        while not self.agent.outcomes and time.monotonic() < end_s:
            assert not self.agent.ended.done(), self.agent.ended.exception()
            time.sleep(0.01)
        return self.agent.outcomes.popleft() if self.agent.outcomes else None

    def values(self):
        return self.pool.float().cpu().numpy()

    def clear(self):
        self.pool.zero_().cpu()


def _serve(pipe):
    worker = Worker()
    while True:
        name, args, options = pipe.recv()
        pipe.send(getattr(worker, name)(*args, **options))


class RemoteHolder:
    def __init__(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._child = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._child.start()
        theirs.close()
        self.process = psutil.Process(self._child.pid)

    def __getattr__(self, name):
        def call(*args, **options):
            self._pipe.send((name, args, options))
            assert self._pipe.poll(90), f"{name} did not return"
            return self._pipe.recv()

        return call

    def is_alive(self):
        return self._child.is_alive()

    def kill(self):
        self._child.kill()
        self._child.join()
