"""Where the server may listen, and the forms of keys, hosts and origins."""

from __future__ import annotations

import ipaddress
import re
import socket

import click

_HOST = r"(\[[0-9a-f:.]+\]|[a-z0-9_.-]+)(?::[0-9]{1,5})?"


def ip_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """None for a name."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def host_name(text: str) -> str | None:
    """The name or address in a Host header, without its port. None if it is malformed."""
    text = text.strip().lower()
    if ip_address(text) is not None:
        return text
    return found[1].strip("[]").removesuffix(".") if (found := re.fullmatch(_HOST, text)) else None


def check_api_key(key: str) -> str:
    if not re.fullmatch(r"[!-~]+", key.strip()):
        raise ValueError("an API key is one word of ASCII characters")
    return key.strip()


def check_origin(text: str) -> str:
    """An origin as a browser sends it."""
    origin = text.strip().lower().removesuffix("/")
    if not re.fullmatch(rf"[a-z][a-z0-9+.-]*://{_HOST}", origin):
        raise ValueError(f"expected an origin such as https://example.com, not {text!r}")
    return origin


def listen(host: str, port: int, has_key: bool) -> socket.socket:
    """The server's socket. It is opened before the model loads, so that a port in use fails at once."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        if not has_key and not ipaddress.ip_address(address[0]).is_loopback:
            raise click.UsageError(
                f"other machines could reach {host}, so it needs an API key: set DTORCH_API_KEY or --api-key"
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise click.ClickException(f"cannot listen on {host!r}, port {port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener
