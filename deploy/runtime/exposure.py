"""Warns when other machines can reach the API without a key."""

import ipaddress
import socket

from ...engine.config.api_keys import KEY_VARIABLE, keys_in_force
from ...engine.config.options import Options


def has_api_key(options: Options) -> bool:
    return bool(keys_in_force(options.api_key))


def _is_loopback(host: str) -> bool:
    try:
        found = [ipaddress.ip_address(each[4][0]) for each in socket.getaddrinfo(host, None)]
    except (OSError, ValueError):
        return False
    return all((getattr(each, "ipv4_mapped", None) or each).is_loopback for each in found)


def exposure_warning(host: str, options: Options) -> str | None:
    if has_api_key(options) or _is_loopback(host):
        return None
    return (
        f"Outrider listens on {host or 'every interface'} with no API key, so anyone who can reach it can use it. "
        f"Set api_key or {KEY_VARIABLE}, or listen on 127.0.0.1."
    )
