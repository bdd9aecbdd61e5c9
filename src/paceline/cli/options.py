"""The options and argument types that several commands take."""

import os
import socket
from typing import Any

import click

from paceline.launcher.limits import MAX_RESTARTS
from paceline.wire.address import Address, bind


class _AddressType(click.ParamType):
    """An argument that is parsed as an `Address`."""

    name = "HOST:PORT"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Address:
        """The address, or a usage error that says what is wrong with it."""
        try:
            return Address.parse(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


ADDRESS = _AddressType()

max_restarts_option = click.option(
    "--max-restarts", default=0, type=click.IntRange(0, MAX_RESTARTS), help="After a failure. Default: 0."
)
module_option = click.option(
    "-m", "--module", is_flag=True, help="SCRIPT names a module, as with `python -m`."
)
listen_option = click.option(
    "--listen",
    "address",
    type=ADDRESS,
    default="127.0.0.1:0",
    show_default=True,
    help="Also tcp://HOST:PORT or grpc://HOST:PORT. Port 0 takes any free one.",
)


def require_script(script: str, is_module: bool) -> None:
    """End the command with a usage error if SCRIPT should be a file, and is not."""
    if not is_module and not os.path.isfile(script):
        raise click.BadParameter(f"{script!r} is not a file.", param_hint="SCRIPT")


def bind_or_exit(address: Address) -> socket.socket:
    """A socket that listens at the address. If there can be none, the command ends with the cause."""
    try:
        return bind(address)
    except (OSError, UnicodeError) as error:
        # Python appends " (while attempting to bind on address ...)", which would repeat the address.
        cause = str(getattr(error, "strerror", None) or error).split(" (while")[0]
        raise click.ClickException(f"Cannot listen on {address}: {cause}.") from None
