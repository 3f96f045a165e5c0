"""One process group: NCCL on GPUs, gloo on CPUs.

It is a plain object and not torch's global group, so a rank can drop it and make a new one.
"""

import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ....models.errors import PeerLost, first_line
from ...config.timeouts import ready_timeout_s
from ...startup.rdma import keep_nccl_log

_NCCL_SETTINGS = {
    # torch's own monitor would kill a healthy rank, or let a collective return garbage. Our watchdog handles hangs.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    # After a lost peer, torch's threads would sleep for minutes around a debug dump, and the group could not be freed.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
}
_WARM_UP_VALUES = (2**10, 2**17, 2**21, 2**25)


def deadline() -> timedelta:
    """Only a backstop, should the watchdog fail too."""
    return timedelta(seconds=2 * ready_timeout_s())


def create_rendezvous_store(host: str) -> tuple[dist.Store, int]:
    """A store for ranks on several hosts, and its port. By default, torch would listen on every interface."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()), port


class TorchCommunicator:
    def __init__(self, store: dist.Store, rank: int, size: int, device: str) -> None:
        store.set_timeout(deadline())
        self.store, self.rank, self.size, self.is_nccl = store, rank, size, device == "cuda"
        if self.is_nccl:
            os.environ.update(_NCCL_SETTINGS)
            keep_nccl_log()
        backend: Any = dist.ProcessGroupNCCL if self.is_nccl else dist.ProcessGroupGloo
        try:
            self.group = backend(store, rank, size, deadline())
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

    def reduce_scatter(self, out: Tensor, x: Tensor) -> None:
        self._run(lambda: self.group._reduce_scatter_base(out, x))

    def all_to_all(self, out: Tensor, x: Tensor) -> None:
        self._run(lambda: self.group.alltoall_base(out, x, [], []))

    def send(self, x: Tensor) -> None:
        """In a group of two, from its first rank. torch's own `send` warns that it makes another communicator."""
        self._run(lambda: self.group.broadcast([x]))

    def receive(self, out: Tensor) -> None:
        self._run(lambda: self.group.broadcast([out]))

    def warm_up_link(self) -> None:
        for num_values in _WARM_UP_VALUES if self.is_nccl else ():
            (self.receive if self.rank else self.send)(torch.zeros(num_values, dtype=torch.uint8, device="cuda"))
            torch.cuda.synchronize()

    def warm_up(self, uses_all_to_all: bool) -> None:
        """NCCL connects and allocates at the first use of each algorithm, which it picks by the operation and size."""
        for num_values in _WARM_UP_VALUES if self.is_nccl else ():
            part = torch.zeros(num_values // self.size, dtype=torch.bfloat16, device="cuda")
            whole = part.repeat(self.size)
            self.all_reduce(whole)
            self.all_gather(whole, part)
            self.reduce_scatter(part, whole)
            if uses_all_to_all:
                self.all_to_all(torch.empty_like(whole), whole)
            torch.cuda.synchronize()
