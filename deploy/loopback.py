"""Keeps a local Ray on this machine. As a command: `python -m outrider.deploy.loopback COMMAND...`."""

import os
import secrets
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path


def _create_token(path: Path) -> None:
    """Otherwise Ray makes one, with a notice that cannot be turned off. An existing token is kept."""
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as private:
            private.write(secrets.token_hex(32).encode())
            os.link(private.name, path)


def loopback_environment(current: Mapping[str, str]) -> dict[str, str]:
    """The variables to set before Ray is imported."""
    home = Path(current.get("HOME") or Path.home())
    cache = Path(current.get("XDG_CACHE_HOME") or home / ".cache")
    # Ray probes cloud metadata addresses, even with usage stats off, unless its home holds this file.
    # The user's own home is not ours to write in, so Ray gets another, and the caches stay where they were.
    ray_home = cache / "outrider" / "ray-home"
    ray_home.mkdir(parents=True, exist_ok=True)
    (ray_home / "ray_bootstrap_config.yaml").write_text("{}\n")
    _create_token(ray_home / ".ray" / "auth_token")
    kept = {
        "XDG_CACHE_HOME": str(cache),
        "HF_HOME": str(cache / "huggingface"),
        "TRITON_CACHE_DIR": str(home / ".triton" / "cache"),
        "PYTHONUSERBASE": str(home / ".local"),
    }
    # KV caches leave this machine only if the side channel does.
    if "VLLM_NIXL_SIDE_CHANNEL_HOST" not in current:
        kept["UCX_NET_DEVICES"] = "lo"
    return {
        **{name: current.get(name, default) for name, default in kept.items()},
        "HOME": str(ray_home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled://none",
        # Despite its name, this makes the node's address 127.0.0.1 on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_ADDRESS": "local",
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
    }


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit("usage: python -m outrider.deploy.loopback COMMAND...")
    os.execvpe(sys.argv[1], sys.argv[1:], {**os.environ, **loopback_environment(os.environ)})
