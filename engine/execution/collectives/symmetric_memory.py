"""Allocates memory that all ranks of a group on one host can address. On GPUs it is torch's symmetric memory."""

import mmap
import os
import uuid
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ....models.errors import StartupError, first_line
from .communicator import TorchCommunicator


def _all_gather_ints(group: TorchCommunicator, *values: int) -> list[list[int]]:
    """It also waits for every rank, and for this rank's device."""
    own = torch.tensor([values], device="cuda" if group.is_nccl else "cpu")
    everyones = own.new_empty(group.size, len(values))
    group.all_gather(everyones, own)
    return everyones.tolist()


class _RenumberedStore(dist.Store):
    """torch numbers a rendezvous's keys by a counter of the whole process. A new rank's lags a survivor's."""

    def __init__(self, store: dist.Store) -> None:
        super().__init__()
        self._store, self._rounds = store, dict[str, int]()

    def _key(self, key: str) -> str:
        counter, _, rank = key.rpartition("/")
        return f"symmetric-memory/{self._rounds.setdefault(counter, len(self._rounds))}/{rank}"

    def set(self, key: str, value: Any) -> None:
        self._store.set(self._key(key), value)

    def get(self, key: str) -> bytes:
        return self._store.get(self._key(key))

    def wait(self, keys: list[str], *timeout: Any) -> None:
        self._store.wait(list(map(self._key, keys)))


def _on_gpus(group: TorchCommunicator, size_bytes: int) -> tuple[list[Tensor], Any]:
    c10d: Any = torch._C._distributed_c10d
    # Multicast would take memory and time to set up, and these back ends do not use it.
    os.environ.setdefault("TORCH_SYMM_MEM_DISABLE_MULTICAST", "1")
    # torch finds a group by its name.
    name, store = uuid.uuid4().hex, _RenumberedStore(group.store)
    registered = dist.ProcessGroup(store, group.rank, group.size)
    c10d._register_process_group(name, registered)
    try:
        device = torch.device("cuda", torch.cuda.current_device())
        own = c10d._SymmetricMemory.empty_strided_p2p((size_bytes,), (1,), torch.uint8, device).zero_()
        handle = c10d._SymmetricMemory.rendezvous(own, name)
    except RuntimeError as error:
        raise StartupError(
            f"the GPUs cannot map each other's memory ({first_line(error)}). Remove the back end 'symm_mem'."
        ) from None
    finally:
        c10d._unregister_process_group(name)
    _all_gather_ints(group, 0)
    return [handle.get_buffer(rank, (size_bytes,), torch.uint8) for rank in range(group.size)], (own, handle)


def _on_cpus(group: TorchCommunicator, size_bytes: int) -> tuple[list[Tensor], Any]:
    """Anonymous memory, which the other ranks open under /proc."""
    with open(os.memfd_create("symmetric-memory"), "wb") as own:
        own.truncate(size_bytes)
        blocks = []
        for pid, descriptor in _all_gather_ints(group, os.getpid(), own.fileno()):
            with open(f"/proc/{pid}/fd/{descriptor}", "r+b") as file:
                blocks.append(torch.frombuffer(mmap.mmap(file.fileno(), size_bytes), dtype=torch.uint8))
        _all_gather_ints(group, 0)
    return blocks, None


def allocate_symmetric(group: TorchCommunicator, size_bytes: int) -> tuple[list[Tensor], Any]:
    """Each rank's zeroed bytes, and an object that must outlive them. All ranks call this together."""
    return (_on_gpus if group.is_nccl else _on_cpus)(group, size_bytes)
