"""Warns when a host cannot use RDMA. NCCL and UCX then fall back to TCP sockets, and say nothing."""

import ctypes
import logging
import os
import re
import resource
from functools import cache
from pathlib import Path

from ..config.engine_config import EngineConfig

logger = logging.getLogger(__name__)

_CAP_IPC_LOCK = 14


def _has_verbs_library() -> bool:
    try:
        ctypes.CDLL("libibverbs.so.1")
    except OSError:
        return False
    return True


def _may_lock_memory(root: Path) -> bool:
    capabilities = re.search(r"CapEff:\s*(\w+)", (root / "proc/self/status").read_text())
    has_capability = bool(capabilities and int(capabilities[1], 16) >> _CAP_IPC_LOCK & 1)
    return has_capability or resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] == resource.RLIM_INFINITY


def rdma_obstacle(root: Path = Path("/")) -> str | None:
    """Why this process cannot use RDMA, if it cannot."""
    if not any(os.access(device, os.R_OK | os.W_OK) for device in root.glob("dev/infiniband/uverbs*")):
        return "it has no RDMA device that it may open, under /dev/infiniband"
    if not any("ACTIVE" in state.read_text() for state in root.glob("sys/class/infiniband/*/ports/*/state")):
        return "no port of its RDMA devices is active"
    if not _has_verbs_library():
        return "libibverbs is not installed"
    if not _may_lock_memory(root):
        return "it may not lock memory. Set `ulimit -l unlimited`, or run as root with the IPC_LOCK capability"
    return None


@cache
def _warn_without_rdma(traffic: str) -> None:
    """Once for each kind of traffic."""
    if obstacle := rdma_obstacle():
        logger.warning("%s cannot use RDMA, and may fall back to TCP sockets. On this host, %s.", traffic, obstacle)


def check_rdma(config: EngineConfig, spans_hosts: bool) -> None:
    if spans_hosts:
        _warn_without_rdma("NCCL")
    # `outrider serve` keeps UCX on loopback, unless transfers are meant to leave the host.
    if config.options.kv_transfer_config and os.environ.get("UCX_NET_DEVICES") != "lo":
        _warn_without_rdma("KV transfers between hosts")
