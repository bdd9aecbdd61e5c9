"""The files that secure `grpc://`. They are checked here: gRPC does not say what is wrong with them."""

import ipaddress
import os
import ssl
from pathlib import Path

from paceline.errors import PacelineError
from paceline.wire.address import Address

CERT = "PACELINE_TLS_CERT"
KEY = "PACELINE_TLS_KEY"
CA = "PACELINE_TLS_CA"
_CONTENTS = {
    CERT: "the listener's certificate",
    KEY: "the listener's private key",
    CA: "the certificate of the authority that signed the listener's",
}


def is_needed(address: Address) -> bool:
    """Whether to use TLS: always off loopback, and on it if any of the variables is set."""
    return not _is_loopback(address.host) or any(map(os.environ.get, _CONTENTS))


def server_identity(address: Address) -> tuple[bytes, bytes]:
    """A server's private key and its chain of certificates."""
    chain = _certificates(CERT, address)
    key = _read(KEY, address)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(
            os.environ[CERT], os.environ[KEY], password=""
        )
    except ssl.SSLError:
        raise PacelineError(
            f"{os.environ[KEY]} is not the key of the certificate in {os.environ[CERT]}. "
            f"Set {KEY} to a PEM file with that key, without a password."
        ) from None
    return key, chain


def trusted_certificates(address: Address) -> bytes:
    """The certificates of the authorities that a client trusts."""
    return _certificates(CA, address)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _certificates(variable: str, address: Address) -> bytes:
    text = _read(variable, address)
    path = os.environ[variable]
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise PacelineError(f"{path} holds no certificate. {_advice(variable)}") from None
    return text


def _read(variable: str, address: Address) -> bytes:
    path = os.environ.get(variable)
    if not path:
        reason = "a PACELINE_TLS_ variable is set" if _is_loopback(address.host) else "it is not on loopback"
        raise PacelineError(f"{address} needs TLS, because {reason}. {_advice(variable)}")
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise PacelineError(f"{path} cannot be read ({error.strerror}). {_advice(variable)}") from None


def _advice(variable: str) -> str:
    return f"Set {variable} to a PEM file with {_CONTENTS[variable]}."
