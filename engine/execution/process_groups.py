"""A rank's process groups for one epoch: NCCL on GPUs, gloo on CPUs.

They are plain objects and not torch's global group, so a rank can drop them and make new ones.
"""

import os
import socket
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ...models.errors import PeerLost, first_line
from ..config.parallel import ActorId, ParallelLayout
from ..config.timeouts import ready_timeout_s
from ..role import Epoch

# torch's own monitor would kill a healthy rank, or let a collective return garbage. Our watchdog handles hangs.
_NCCL_SETTINGS = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_ENABLE_MONITORING": "0"}


def _deadline() -> timedelta:
    """Only a backstop, should the watchdog fail too."""
    return timedelta(seconds=2 * ready_timeout_s())


def create_rendezvous_store(host: str) -> tuple[dist.Store, int]:
    """A store for ranks on several hosts, and its port. By default, torch would listen on every interface."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()), port


class TorchCommunicator:
    def __init__(self, store: dist.Store, rank: int, size: int, device: str) -> None:
        store.set_timeout(_deadline())
        self.is_nccl = device == "cuda"
        if self.is_nccl:
            os.environ.update(_NCCL_SETTINGS)
        backend: Any = dist.ProcessGroupNCCL if self.is_nccl else dist.ProcessGroupGloo
        try:
            self.group = backend(store, rank, size, _deadline())
        except RuntimeError as error:
            raise PeerLost(f"the ranks could not connect: {first_line(error)}") from None

    def _run(self, launch: Callable[[], Any]) -> None:
        try:
            launch().wait()
            return
        except RuntimeError as error:
            cause = first_line(error)
        # Raised out here, so that no traceback keeps the group's sockets open.
        raise PeerLost(f"a collective failed: {cause}")

    def all_reduce(self, x: Tensor) -> None:
        self._run(lambda: self.group.allreduce([x]))

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        self._run(lambda: self.group._allgather_base(out, x))

    def all_to_all(self, out: Tensor, x: Tensor, out_rows: Sequence[int], rows: Sequence[int]) -> None:
        self._run(lambda: self.group.alltoall_base(out, x, list(out_rows), list(rows)))


class ProcessGroups:
    def __init__(self, layout: ParallelLayout, actor_id: ActorId, epoch: Epoch, device: str) -> None:
        """Returns once all ranks of the groups have connected."""

        def on_this_host(name: str) -> dist.Store:
            return dist.FileStore(str(Path(epoch.rendezvous_folder, f"{name}-{epoch.number}")), -1)

        self._groups: list[TorchCommunicator] = []
        if layout.tp_size > 1:
            store = on_this_host(f"group-{actor_id.dp_rank}")
            self._groups.append(TorchCommunicator(store, actor_id.tp_rank, layout.tp_size, device))
        if layout.is_dp_ep:
            address = epoch.rendezvous_address
            store = dist.TCPStore(*address, timeout=_deadline()) if address else on_this_host("experts")
            self._groups.append(TorchCommunicator(store, layout.rank(actor_id), layout.num_ranks, device))
        self.tp, self.ep = self._groups[0], self._groups[-1]
        self._aborts: list[threading.Thread] = []

    def abort(self) -> None:
        """Aborts NCCL's waiting kernels. Each abort returns only once the graphs are freed, so it gets a thread.

        A wait in gloo ends when the other side closes.
        """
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
        for communicator in self._groups:
            del communicator.group
