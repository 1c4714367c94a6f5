"""Classify host names and IP addresses, and build local URLs."""

from functools import lru_cache
from ipaddress import IPv6Address, ip_address

_PRIVATE_DOMAINS = (".localhost", ".local", ".internal", ".lan", ".home.arpa", ".svc")
_LOOPBACK_BY_WILDCARD = frozendict({"0.0.0.0": "127.0.0.1", "::": "::1"})


@lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address, `localhost` or a subdomain of `localhost`."""
    try:
        address = ip_address(host)
    except ValueError:
        top_level_domain = host.lower().rstrip(".").rpartition(".")[2]
        return top_level_domain == "localhost"
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        return address.ipv4_mapped.is_loopback
    return address.is_loopback


def is_local(host: str) -> bool:
    """Return whether `host` is on this machine or a private network, without resolving its name."""
    try:
        return not ip_address(host).is_global
    except ValueError:
        return "." not in host or host.lower().rstrip(".").endswith(_PRIVATE_DOMAINS)


def build_local_url(host: str, port: int) -> str:
    """Return the URL at which a process on this machine reaches a server that listens on `host` and `port`."""
    host = _LOOPBACK_BY_WILDCARD.get(host, host)
    if ":" in host:
        return f"http://[{host}]:{port}"
    return f"http://{host}:{port}"
