"""Warns when NCCL or UCX falls back to TCP sockets, which neither says by itself."""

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


@cache
def keep_nccl_log() -> Path | None:
    """Only NCCL's log says which transport it chose. Unless the operator has set that up, it goes to a file in memory.

    Call this before NCCL starts.
    """
    if os.environ.get("NCCL_DEBUG", "VERSION").upper() != "VERSION" or "NCCL_DEBUG_FILE" in os.environ:
        return None
    path = Path(f"/proc/{os.getpid()}/fd/{os.memfd_create('nccl-log')}")
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET", NCCL_DEBUG_FILE=str(path))
    return path


@cache
def _check_nccl(spans_hosts: bool) -> None:
    """Once, after it has connected."""
    if (log := keep_nccl_log()) is None:
        if spans_hosts:
            _warn_without_rdma("NCCL")
    elif b"via NET/Socket" in log.read_bytes():
        obstacle = rdma_obstacle() if spans_hosts else None
        advice = f"On this host, {obstacle}" if obstacle else "Set NCCL_DEBUG=INFO to see why"
        logger.warning("NCCL has fallen back to TCP sockets, which will slow every step. %s.", advice)


def check_rdma(config: EngineConfig, spans_hosts: bool) -> None:
    if config.layout.has_collectives:
        _check_nccl(spans_hosts)
    # `outrider serve` keeps UCX on loopback, unless transfers are meant to leave the host.
    if config.options.kv_transfer_config and os.environ.get("UCX_NET_DEVICES") != "lo":
        _warn_without_rdma("KV transfers between hosts")
