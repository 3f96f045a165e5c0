"""The rate at which a KV agent reads a cache from another process, beside the bare library's for the same blocks.

The cache has the Llama-3.1-8B shape in bfloat16. The lease's two round trips on the side channel are left out.
"""

import argparse
import multiprocessing
import statistics
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from outrider.engine.config.transfer import CONNECTORS, TransferOptions
from outrider.engine.transfer.agent import TransferAgent
from outrider.engine.transfer.chunks import extent_slots, split_into_chunks
from outrider.engine.transfer.protocol import TARGET_POOLS, AgentMetadata, Extent

LAYERS, HEADS, WIDTH, BLOCK = 32, 8, 128, 16


class BareNixl:
    """One prepared read of all blocks, with both sides polling without a pause."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        from outrider.engine.transfer.nixl_transport import load_library

        nixl = load_library()
        self.agent = nixl.nixl_agent(str(id(self) + time.time_ns()), nixl.nixl_agent_config(enable_prog_thread=False))
        self.agent.register_memory(tensors)
        self.num_blocks, self.kind = tensors[0].shape[1] // BLOCK, "VRAM" if tensors[0].is_cuda else "DRAM"
        size = BLOCK * HEADS * WIDTH * 2
        starts = np.concatenate([each.data_ptr() + size * np.arange(LAYERS * self.num_blocks) for each in tensors])
        self.pieces = np.stack([starts, np.full_like(starts, size), np.zeros_like(starts)], 1).astype(np.uint64)
        self.contact = (self.agent.get_agent_metadata(), self.pieces)

    def connect(self, contact: Any) -> None:
        sides = (("", self.pieces), (self.agent.add_remote_agent(contact[0]), contact[1]))
        self.lists = [self.agent.prep_xfer_dlist(name, pieces, self.kind) for name, pieces in sides]

    def read(self, source: np.ndarray, target: np.ndarray) -> None:
        own, theirs = ((np.arange(2 * LAYERS)[:, None] * self.num_blocks + each).ravel() for each in (target, source))
        handle = self.agent.make_prepped_xfer(
            "READ", self.lists[0], own.astype(np.int32), self.lists[1], theirs.astype(np.int32), b"x"
        )
        self.agent.transfer(handle)
        while self.agent.check_xfer_state(handle) == "PROC":
            pass
        handle.release()

    def supply(self, source: np.ndarray, target: np.ndarray) -> None:
        while not self.agent.get_new_notifs():
            pass


class BareUcx:
    """A message for each run of blocks in each layer, all posted at once, with both sides polling without a pause."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        from outrider.engine.transfer.ucx_transport import as_buffer, libucxx

        self.ucx, self.as_buffer, self.layers = libucxx, as_buffer, [layer for each in tensors for layer in each]
        self.worker = libucxx.UCXWorker(libucxx.UCXContext({}, (libucxx.Feature.TAG,)))
        self.contact = self.worker.address.tobytes()

    def connect(self, contact: Any) -> None:
        address = self.ucx.UCXAddress.create_from_buffer(contact)
        self.peer = self.worker.create_endpoint_from_worker_address(address, True)

    def _exchange(self, call: Any, own: np.ndarray, other: np.ndarray) -> None:
        runs = np.split(own, 1 + np.flatnonzero((np.diff(own) != 1) | (np.diff(other) != 1)))
        spans = [slice(run[0] * BLOCK, (run[-1] + 1) * BLOCK) for run in runs]
        buffers = [self.as_buffer(layer[span]) for layer in self.layers for span in spans]
        for request in [call(buffer, self.ucx.UCXXTag(tag)) for tag, buffer in enumerate(buffers)]:
            while not request.completed:
                self.worker.progress()
            request.check_error()

    def read(self, source: np.ndarray, target: np.ndarray) -> None:
        self._exchange(self.peer.tag_recv, target, source)

    def supply(self, source: np.ndarray, target: np.ndarray) -> None:
        self._exchange(self.peer.tag_send, source, target)


class Side:
    def __init__(self, connector: str, device: str, num_blocks: int, is_holder: bool) -> None:
        torch.set_num_threads(1)
        self.poll_s = 1e-3 if device == "cpu" else 1e-4
        shape = (LAYERS, num_blocks * BLOCK, HEADS, WIDTH)
        # Each slot holds its block's number, so that a read can be checked.
        marks = (torch.arange(shape[1], device=device) // BLOCK * is_holder).to(torch.int16)[:, None, None]
        self.tensors = [marks.expand(shape).contiguous() for _ in TARGET_POOLS]
        options = TransferOptions.model_validate({"kv_connector": connector})
        self.agent = TransferAgent(
            options, {name: (each, 0) for name, each in zip(TARGET_POOLS, self.tensors, strict=True)}
        )
        self.halves = [each[:, :, : HEADS // 2].contiguous() for each in self.tensors] if not is_holder else []
        self.half = (
            TransferAgent(options, {name: (each, 0) for name, each in zip(TARGET_POOLS, self.halves, strict=True)})
            if self.halves
            else None
        )
        self.bare = (BareNixl if connector == "NixlConnector" else BareUcx)(self.tensors)

    def introduce(self) -> tuple[AgentMetadata, Any]:
        return self.agent.metadata, self.bare.contact

    def meet(self, agent: AgentMetadata, contact: Any) -> None:
        self.remote = agent
        self.bare.connect(contact)

    def idle_share(self) -> float:
        start_s = time.process_time()
        time.sleep(3)
        return (time.process_time() - start_s) / 3

    def supply(self, way: str, source: np.ndarray, target: np.ndarray) -> None:
        self.agent.expect_readers(way != "bare")
        if way == "bare":
            self.bare.supply(source, target)

    def read(self, way: str, source: np.ndarray, target: np.ndarray) -> tuple[float, float]:
        """The rate in bytes a second, and the longest that this thread, which would launch steps, was kept waiting."""
        agent, tensors = (self.half, self.halves) if way == "half" else (self.agent, self.tensors)
        assert agent is not None
        for each in tensors:
            each.zero_()[0, 0, 0, 0].item()
        start_s = now_s = time.perf_counter()
        longest_s, size_bytes = 0.0, len(tensors) * tensors[0][:, : len(source) * BLOCK].nbytes
        bare = threading.Thread(target=self.bare.read, args=(source, target))
        if way == "bare":
            bare.start()
        else:
            slots = (
                extent_slots(Extent(0, each.tolist()), BLOCK, range(len(each) * BLOCK)) for each in (source, target)
            )
            agent.begin("job", split_into_chunks(agent.pools, 0, [self.remote], *slots, agent.limits))
        while bare.is_alive() if way == "bare" else not (agent.outcomes or agent.ended.done()):
            time.sleep(self.poll_s)
            longest_s, now_s = max(longest_s, time.perf_counter() - now_s), time.perf_counter()
        assert way == "bare" or agent.outcomes.popleft() == ("job", size_bytes, "")
        elapsed_s = time.perf_counter() - start_s
        for each in tensors:
            assert each[-1, target * BLOCK + BLOCK - 1, -1, -1].tolist() == source.tolist()
        return size_bytes / elapsed_s, longest_s


def host(pipe: Connection, *args: Any) -> None:
    side = Side(*args)
    while True:
        name, *given = pipe.recv()
        pipe.send(getattr(side, name)(*given))


def call(pipes: list[Connection], *orders: tuple[Any, ...]) -> list[Any]:
    for pipe, order in zip(pipes, orders, strict=True):
        pipe.send(order)
    for pipe in pipes:
        if not pipe.poll(120):
            raise SystemExit("A process does not answer.")
    return [pipe.recv() for pipe in pipes]


def measure(connector: str, args: argparse.Namespace) -> None:
    context, count, rng = multiprocessing.get_context("spawn"), args.tokens // BLOCK, np.random.default_rng(0)
    pipes, processes = [], []
    for is_holder in (True, False):
        ours, theirs = context.Pipe()
        processes.append(
            context.Process(target=host, args=(theirs, connector, args.device, 2 * count, is_holder), daemon=True)
        )
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
    agents = call(pipes, ("introduce",), ("introduce",))
    call(pipes, ("meet", *agents[1]), ("meet", *agents[0]))
    print(f"{connector}: an idle agent takes {call(pipes[:1], ('idle_share',))[0]:.1%} of a core")
    patterns = {"in order": [np.arange(count)] * 2, "scattered": [rng.permutation(2 * count)[:count] for _ in range(2)]}
    for pattern, blocks in patterns.items():
        runs: dict[str, list[tuple[float, float]]] = {"bare": [], "ours": [], "half": []}
        for _ in range(1 + args.repeats):
            for way, results in runs.items():
                results.append(call(pipes, ("supply", way, *blocks), ("read", way, *blocks))[1])
        bare, ours_rate, half = (statistics.median(rate for rate, _ in each[1:]) / 1e9 for each in runs.values())
        wait_ms = 1000 * statistics.median(wait_s for _, wait_s in runs["ours"][1:])
        print(
            f"  blocks {pattern:<9}  bare {bare:6.2f} GB/s  ours {ours_rate:6.2f} ({ours_rate / bare:.0%})  "
            f"half of the heads {half:6.2f}  longest wait beside ours {wait_ms:.1f} ms",
            flush=True,
        )
    for process in processes:
        process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--connectors", nargs="+", choices=CONNECTORS, default=list(CONNECTORS))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=21)
    args = parser.parse_args()
    for connector in args.connectors:
        measure(connector, args)


if __name__ == "__main__":
    main()
