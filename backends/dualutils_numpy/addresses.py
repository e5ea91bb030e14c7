"""Reading a job's master address, for the backends that start process groups."""

import ipaddress
import os
import socket
from urllib.parse import urlsplit


def split_url(url: str) -> tuple[str, int]:
    parts = urlsplit(url)
    if parts.hostname is None or parts.port is None:
        raise ValueError(f"url must look like tcp://host:port, got {url!r}")
    return parts.hostname, parts.port


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def private_host(host: str, size: int) -> str | None:
    """The loopback address to keep a job of `size` processes on, or None if others must reach it.

    The first of several nodes may call itself localhost, while the rest use its name.
    """
    return None if _spans_nodes(size) else _as_loopback(host)


def _spans_nodes(size: int) -> bool:
    # torchrun comes first: it may run a job of its own on each node of an allocation.
    if (here := os.environ.get("LOCAL_WORLD_SIZE", "")).isdecimal():
        return int(here) < size
    nodes = os.environ.get("SLURM_STEP_NUM_NODES") or os.environ.get("SLURM_JOB_NUM_NODES", "")
    return size > 1 and nodes.isdecimal() and int(nodes) > 1


def _as_loopback(host: str) -> str | None:
    """The numeric form of `host` if it is loopback, else None.

    Other names are not resolved: Debian maps a machine's own name to 127.0.1.1, which would
    shut the other nodes out.
    """
    if host == "localhost":
        return "127.0.0.1"
    try:
        return host if ipaddress.ip_address(host).is_loopback else None
    except ValueError:
        return None


def loopback_interface() -> str | None:
    return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
