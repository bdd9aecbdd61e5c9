"""The one codec: a value is a small typed header and raw parts. `format` describes both."""

from paceline.values.decoding import prepare, view
from paceline.values.encoding import encode
from paceline.values.extras import register_extras
from paceline.values.format import (
    MAX_DIMENSIONS,
    MAX_HEADER_BYTES,
    MAX_MESSAGE_BYTES,
    MAX_NESTING,
    MAX_PARTS,
    CodecError,
    register,
)

__all__ = [
    "MAX_DIMENSIONS",
    "MAX_HEADER_BYTES",
    "MAX_MESSAGE_BYTES",
    "MAX_NESTING",
    "MAX_PARTS",
    "CodecError",
    "encode",
    "prepare",
    "register",
    "view",
]

register_extras()
