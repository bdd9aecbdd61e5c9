"""Kinds of argument that several commands take."""

import socket
from typing import Any

import click

from paceline.wire.address import Address, bind


class _AddressType(click.ParamType):
    name = "HOST:PORT"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Address:
        try:
            return Address.parse(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


ADDRESS = _AddressType()

listen = click.option(
    "--listen",
    "address",
    type=ADDRESS,
    default="127.0.0.1:0",
    show_default=True,
    help="Also tcp://HOST:PORT or grpc://HOST:PORT. Port 0 takes any free one.",
)


def bound_to(address: Address) -> socket.socket:
    try:
        return bind(address)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).split(" (while")[0]
        raise click.ClickException(f"Cannot listen on {address}: {cause}.") from None
