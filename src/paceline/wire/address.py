"""Addresses: `HOST:PORT`, which takes shared memory where it can, `tcp://HOST:PORT` and `grpc://HOST:PORT`."""

import contextlib
import functools
import socket
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from paceline.cluster.address import LOOPBACK, own_address

_SCHEMES = ("", "tcp", "grpc")


class Address(NamedTuple):
    """Where a server listens. An empty `scheme` means shared memory if both ends can share it, else TCP."""

    scheme: str
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """The address that a user wrote. Raises `TypeError` or `ValueError` if it is none."""
        if not isinstance(text, str):
            raise TypeError(f'An address is a string such as "127.0.0.1:7000", not {text!r}.')
        with contextlib.suppress(ValueError):
            url = urlsplit(text.strip() if "://" in text else f"//{text.strip()}")
            has_extras = url.path.strip("/") or url.query or url.fragment or url.username
            if url.scheme in _SCHEMES and url.hostname and url.port is not None and not has_extras:
                return cls(url.scheme, url.hostname, url.port)
        raise ValueError(f"{text!r} is not an address: write HOST:PORT, tcp://HOST:PORT or grpc://HOST:PORT.")

    @classmethod
    def own(cls) -> Self:
        """The default address to listen on: any free port of loopback, unless the job spans hosts."""
        return cls("", own_address() or LOOPBACK, 0)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}" if self.scheme else f"{host}:{self.port}"


_parse = functools.lru_cache(maxsize=4096)(Address.parse)


def parsed_address(address: str) -> Address:
    """`Address.parse` with a cache, for code that runs once a message."""
    return _parse(address) if isinstance(address, str) else Address.parse(address)


def bind(address: Address) -> socket.socket:
    """A TCP socket that listens on `address`."""
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    return socket.create_server((address.host, address.port), family=family, backlog=socket.SOMAXCONN)
