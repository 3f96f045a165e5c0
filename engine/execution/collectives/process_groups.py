"""A rank's process groups for one epoch, and the back ends that the options choose over them."""

import threading
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ....kernels.collectives.packed_rows import RowFormat
from ....models.errors import StartupError
from ....models.parallel.communicator import Communicator, EchoCommunicator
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
    specs = config.moe_specs
    top_k = max(each.experts.per_token for each in specs if each.experts)
    return RowFormat(top_k, max(each.hidden_size for each in specs), getattr(torch, config.dtype))


def _bytes_outside_torch() -> int:
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    return total_bytes - free_bytes - torch.cuda.memory_reserved()


class ProcessGroups:
    def __init__(self, config: EngineConfig, actor_id: ActorId, epoch: Epoch) -> None:
        def on_this_host(name: str) -> dist.Store:
            return dist.FileStore(str(Path(epoch.rendezvous_folder, f"{name}-{epoch.number}")), -1)

        def on_any_host(name: str) -> dist.Store:
            if address := epoch.rendezvous_address:
                return dist.PrefixStore(name, dist.TCPStore(*address, timeout=deadline()))
            return on_this_host(name)

        def link(to_stage: int) -> TorchCommunicator | None:
            if not 0 < to_stage < layout.pp_size:
                return None
            store = on_any_host(f"link-{actor_id.dp_rank}-{to_stage}-{actor_id.tp_rank}")
            return TorchCommunicator(store, int(to_stage == shard.pp_rank), 2, config.device)

        self._config, layout, shard = config, config.layout, config.layout.shard(actor_id)
        if epoch.rendezvous_address and layout.is_dp_ep and config.options.all2all_backend == "symm_mem":
            raise StartupError(
                "all2all_backend is 'symm_mem', which needs all ranks on one host, and they are on several. Remove it."
            )
        self._tp = self._ep = None
        if layout.tp_size > 1:
            store = (on_any_host if layout.tp_spans_hosts else on_this_host)(
                f"group-{actor_id.dp_rank}-{shard.pp_rank}"
            )
            self._tp = TorchCommunicator(store, actor_id.tp_rank, layout.tp_size, config.device)
        if layout.is_dp_ep:
            store = on_any_host(f"experts-{shard.pp_rank}")
            self._ep = TorchCommunicator(store, shard.ep_rank, shard.ep_size, config.device)
        self._links = link(shard.pp_rank), link(shard.pp_rank + 1)
        self._groups = [each for each in (self._tp, self._ep, *self._links) if each]
        self._symmetric: list[tuple[SymmetricBuffers, Any]] = []
        self._aborts: list[threading.Thread] = []

    def open_backends(self) -> tuple[Backends, int]:
        """Returns once all ranks have connected, with the GPU memory that this took."""
        options, on_gpu = self._config.options, self._config.device == "cuda"
        before_bytes = _bytes_outside_torch() if on_gpu else 0
        for group in filter(None, (self._tp, self._ep)):
            group.warm_up(uses_all_to_all=options.batch_invariant and group is self._ep)
        for link in filter(None, self._links):
            link.warm_up_link()
        tp: Communicator = self._tp or EchoCommunicator()
        all_reduce: Any = tp.all_reduce
        if options.all_reduce_backend == "symm_mem" and self._tp:
            all_reduce = SymmetricAllReduce(self._allocate(self._tp, SymmetricAllReduce.SIZE_BYTES), tp.all_reduce)
        exchange: ExpertExchange = AllGatherReduceScatter(self._ep or tp, options.batch_invariant)
        if options.all2all_backend == "symm_mem" and self._ep:
            sizes = (self._ep.size, widest_row(self._config))
            exchange = SymmetricExchange(self._allocate(self._ep, SymmetricExchange.size_bytes(*sizes)), *sizes)
        size_bytes = max(0, _bytes_outside_torch() - before_bytes) if on_gpu else 0
        return Backends(tp, all_reduce, exchange, *self._links), size_bytes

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
