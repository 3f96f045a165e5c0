"""A rank's links for one epoch, over torch.distributed: NCCL on GPUs, gloo on CPUs.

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

from ...models.errors import PeerLost
from ..config.hub import first_line
from ..config.timeouts import ready_timeout_s
from ..layout import Layout, Seat
from ..role import Epoch

# torch's own monitor would end a healthy rank, or let a collective return garbage. Hangs are the watchdog's to judge.
_NCCL_SETTINGS = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_ENABLE_MONITORING": "0"}


def _deadline() -> timedelta:
    """Only a backstop, should the watchdog fail too."""
    return timedelta(seconds=2 * ready_timeout_s())


def host_meetings(host: str) -> tuple[dist.Store, int]:
    """A store for ranks on several hosts, and its port. Left to itself, torch would listen on every interface."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()), port


class TorchLink:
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


class Links:
    def __init__(self, layout: Layout, seat: Seat, epoch: Epoch, device: str) -> None:
        """Returns once all linked ranks have come."""

        def on_this_host(name: str) -> dist.Store:
            return dist.FileStore(str(Path(epoch.meeting_folder, f"{name}-{epoch.number}")), -1)

        self._links: list[TorchLink] = []
        if layout.tensor_size > 1:
            store = on_this_host(f"group-{seat.group}")
            self._links.append(TorchLink(store, seat.tensor_rank, layout.tensor_size, device))
        if layout.is_coordinated:
            address = epoch.meeting_address
            store = dist.TCPStore(*address, timeout=_deadline()) if address else on_this_host("experts")
            self._links.append(TorchLink(store, layout.rank(seat), layout.num_ranks, device))
        self.tensor, self.experts = self._links[0], self._links[-1]
        self._aborts: list[threading.Thread] = []

    def abort(self) -> None:
        """Ends NCCL's waiting kernels. Each call returns only when the graphs are gone too, so it gets a thread.

        A wait in gloo ends when the other side closes.
        """
        if not self._aborts:
            self._aborts = [
                threading.Thread(target=link.group.abort, daemon=True) for link in self._links if link.is_nccl
            ]
            for thread in self._aborts:
                thread.start()

    def close(self) -> None:
        self.abort()
        for thread in self._aborts:
            thread.join()
        for link in self._links:
            del link.group
