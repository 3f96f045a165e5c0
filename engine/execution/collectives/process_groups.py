"""A rank's process groups for one epoch, and the back ends that the options choose over them."""

import threading
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ....kernels.collectives.packed_rows import RowFormat
from ....models.errors import StartupError
from ....models.parallel.exchange import AllGatherReduceScatter, ExpertExchange
from ....models.parallel.state import Backends
from ....models.parallel.symmetric import SIGNAL_BYTES, SymmetricAllReduce, SymmetricBuffers, SymmetricExchange
from ...config.engine_config import EngineConfig
from ...config.parallel import ActorId
from ...role import Epoch
from .communicator import TorchCommunicator, deadline
from .symmetric_memory import allocate_symmetric


def widest_row(config: EngineConfig) -> RowFormat:
    """Of an EP dispatch, by the target or its head."""
    specs = [each for each in (config.target.spec, config.head and config.head.spec.blocks) if each and each.experts]
    top_k = max(each.experts.per_token for each in specs if each.experts)
    return RowFormat(top_k, max(each.hidden_size for each in specs), getattr(torch, config.dtype))


def _bytes_outside_torch() -> int:
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    return total_bytes - free_bytes - torch.cuda.memory_reserved()


class ProcessGroups:
    def __init__(self, config: EngineConfig, actor_id: ActorId, epoch: Epoch) -> None:
        def on_this_host(name: str) -> dist.Store:
            return dist.FileStore(str(Path(epoch.rendezvous_folder, f"{name}-{epoch.number}")), -1)

        self._config, layout = config, config.layout
        if epoch.rendezvous_address and config.options.all2all_backend == "symm_mem":
            raise StartupError(
                "all2all_backend is 'symm_mem', which needs all ranks on one host, and they are on several. Remove it."
            )
        self._groups: list[TorchCommunicator] = []
        if layout.tp_size > 1:
            store = on_this_host(f"group-{actor_id.dp_rank}")
            self._groups.append(TorchCommunicator(store, actor_id.tp_rank, layout.tp_size, config.device))
        if layout.is_dp_ep:
            address = epoch.rendezvous_address
            store = dist.TCPStore(*address, timeout=deadline()) if address else on_this_host("experts")
            self._groups.append(TorchCommunicator(store, layout.rank(actor_id), layout.num_ranks, config.device))
        self._symmetric: list[tuple[SymmetricBuffers, Any]] = []
        self._aborts: list[threading.Thread] = []

    def open_backends(self) -> tuple[Backends, int]:
        """Returns once all ranks have connected, with the GPU memory that this took."""
        options, layout, on_gpu = self._config.options, self._config.layout, self._config.device == "cuda"
        before_bytes = _bytes_outside_torch() if on_gpu else 0
        tp, ep = self._groups[0], self._groups[-1]
        for group in self._groups:
            group.warm_up(uses_all_to_all=options.batch_invariant and layout.is_dp_ep and group is ep)
        all_reduce: Any = tp.all_reduce
        if options.all_reduce_backend == "symm_mem" and layout.tp_size > 1:
            all_reduce = SymmetricAllReduce(self._allocate(tp, SymmetricAllReduce.SIZE_BYTES), for_large=tp.all_reduce)
        exchange: ExpertExchange = AllGatherReduceScatter(ep, options.batch_invariant)
        if options.all2all_backend == "symm_mem" and layout.is_dp_ep:
            sizes = (ep.size, widest_row(self._config))
            exchange = SymmetricExchange(self._allocate(ep, SymmetricExchange.size_bytes(*sizes)), *sizes)
        return Backends(tp, all_reduce, exchange), max(0, _bytes_outside_torch() - before_bytes) if on_gpu else 0

    def _allocate(self, group: TorchCommunicator, size_bytes: int) -> SymmetricBuffers:
        blocks, owner = allocate_symmetric(group, SIGNAL_BYTES + size_bytes)
        self._symmetric.append((SymmetricBuffers(blocks, group.rank), owner))
        return self._symmetric[-1][0]

    def abort(self) -> None:
        """Ends the waits of kernels. NCCL's abort returns only once the graphs are freed, so it gets a thread.

        A wait in gloo ends when the other side closes.
        """
        for buffers, _ in self._symmetric:
            buffers.abort()
        if not self._aborts:
            self._aborts = [
                threading.Thread(target=communicator.group.abort, daemon=True)
                for communicator in self._groups
                if communicator.is_nccl
            ]
            for thread in self._aborts:
                thread.start()

    def close(self) -> None:
        self.abort()
        for thread in self._aborts:
            thread.join()
        if self._symmetric and self._config.device == "cuda":
            torch.cuda.synchronize()
        self._symmetric.clear()
        for communicator in self._groups:
            del communicator.group, communicator.store
