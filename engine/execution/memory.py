"""How much memory a device has."""

from pathlib import Path

import psutil
import torch

# A container's limit and use, under cgroup v2 and v1. Reclaimable file pages are not counted as used.
_CGROUP_FILES = (
    (Path("/sys/fs/cgroup"), "memory.max", "anon"),
    (Path("/sys/fs/cgroup/memory"), "memory.limit_in_bytes", "total_rss"),
)


def memory_name(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "host"


def free_and_total_bytes(device: torch.device) -> tuple[int, int]:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)
    host = psutil.virtual_memory()
    for folder, limit_file, used_key in _CGROUP_FILES:
        try:
            limit = int((folder / limit_file).read_text())
            used = int(dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())[used_key])
        except (OSError, ValueError, KeyError):
            continue
        return min(host.available, limit - used), min(host.total, limit)
    return host.available, host.total
