"""Addresses: `HOST:PORT`, which takes shared memory where it can, `tcp://HOST:PORT` and `grpc://HOST:PORT`."""

import functools
import socket
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from paceline.cluster.address import LOOPBACK, own_address


class Address(NamedTuple):
    scheme: str
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        if not isinstance(text, str):
            raise TypeError(f'An address is a string such as "127.0.0.1:7000", not {text!r}.')
        try:
            url = urlsplit(text.strip() if "://" in text else f"//{text.strip()}")
            extras = url.path.strip("/") or url.query or url.fragment or url.username
            if url.scheme in ("", "tcp", "grpc") and url.hostname and url.port is not None and not extras:
                return cls(url.scheme, url.hostname, url.port)
        except ValueError:
            pass
        raise ValueError(f"{text!r} is not an address: write HOST:PORT, tcp://HOST:PORT or grpc://HOST:PORT.")

    @classmethod
    def own(cls) -> Self:
        """Any free port: on loopback, unless the job spans hosts."""
        return cls("", own_address() or LOOPBACK, 0)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}" if self.scheme else f"{host}:{self.port}"


_parse = functools.lru_cache(maxsize=4096)(Address.parse)


def parsed_address(address: str) -> Address:
    return _parse(address) if isinstance(address, str) else Address.parse(address)


def bind(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    return socket.create_server((address.host, address.port), family=family, backlog=socket.SOMAXCONN)
