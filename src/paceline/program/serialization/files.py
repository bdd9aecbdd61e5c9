"""A program's file: its weights as safetensors, with the program's JSON in the header's metadata."""

import io
import logging
from collections.abc import Mapping
from pathlib import Path

import torch
import xxhash

from paceline.errors import PacelineError
from paceline.fileio import safetensors
from paceline.fileio.atomic import atomic_write
from paceline.fileio.checksummed import create_synced
from paceline.fileio.damage import reporting_damage
from paceline.fileio.safetensors import Blob, SafetensorsReader
from paceline.program.ir import operators
from paceline.program.ir.aliasing import AliasAnalysis
from paceline.program.ir.nodes import ProgramIR
from paceline.program.ir.weights import ProgramWeight, weight_aliases
from paceline.program.serialization import encoding
from paceline.program.serialization.validation import validate

logger = logging.getLogger(__name__)

FORMAT = "paceline-program"
VERSION = "1"
MAX_HEADER_BYTES = 64 << 20


def write(path: Path, ir: ProgramIR, weights: Mapping[str, ProgramWeight]) -> None:
    """Write a program's file atomically. `Program.save` lists the errors."""
    _check_storable(ir, weights)
    text, blobs = encoding.encode(ir, weights)
    metadata = {"format": FORMAT, "version": VERSION, "xxh3_64": _checksum(text, blobs), "program": text}
    chunks = safetensors.serialize(blobs, metadata)
    header = next(chunks)
    if len(header) > MAX_HEADER_BYTES:
        raise ValueError(f"The program takes {len(header):,} bytes, and the limit is {MAX_HEADER_BYTES:,}.")
    try:
        with atomic_write(path.resolve()) as temporary, create_synced(temporary) as file:
            file.write([header])
            file.write(chunks)
    except OSError as error:  # It would name the temporary file.
        raise OSError(error.errno, error.strerror, str(path)) from None


def read(path: Path) -> tuple[ProgramIR, dict[str, ProgramWeight]]:
    """Read, verify and validate a program's file. `Program.load` lists the errors."""
    if path.exists() and not path.is_file():
        raise PacelineError(f"{path} is not a file, as a saved program is.")
    with open(path, "rb") as file, reporting_damage(f"The program {path} is refused", subject="it"):
        reader = _open_reader(path, file)
        declared_bytes = reader.declared_bytes()
        if reader.file_bytes != declared_bytes:
            raise ValueError(f"it has {reader.file_bytes} bytes, and its header calls for {declared_bytes}")
        tensors = reader.map_tensors(safetensors.map_file(file))
        text = reader.metadata["program"]
        if _checksum(text, tensors) != reader.metadata["xxh3_64"]:
            raise ValueError("it does not match its checksum")
        ir, weights = encoding.decode(text, tensors)
        validate(ir, weights)
    logger.debug("Loaded a program of %d steps from %s.", len(ir.block.steps), path)
    return ir, weights


def _open_reader(path: Path, file: io.BufferedReader) -> SafetensorsReader:
    """A reader, once the header shows the file to be a program of this version."""
    foreign = f"{path} is not a Paceline program. Only what Program.save wrote can be loaded."
    if safetensors.read_data_start(file) > MAX_HEADER_BYTES or file.read(1) != b"{":
        raise PacelineError(foreign)
    reader = SafetensorsReader(file, name="it")
    if reader.metadata.get("format") != FORMAT:
        raise PacelineError(foreign)
    if reader.metadata["version"] != VERSION:
        raise PacelineError(
            f"The program {path} has format version {reader.metadata['version']!r:.20}, and this release "
            f"reads version {VERSION}. Upgrade Paceline."
        )
    return reader


def _checksum(text: str, blobs: Mapping[str, Blob]) -> str:
    """It does not depend on the order of the tensors, so another library may rewrite the file."""
    of_tensors = safetensors.checksum(dict(sorted(blobs.items())))
    return xxhash.xxh3_64_hexdigest(f"{of_tensors}{text}".encode())


def _check_storable(ir: ProgramIR, weights: Mapping[str, ProgramWeight]) -> None:
    ops = sorted({step.op for step in ir.block.all_steps() if not operators.is_storable(step.op)})
    if ops:
        raise ValueError(f"This program runs, but cannot be saved: a file may not hold {', '.join(ops)}.")
    tensors = {path: weight.tensor for path, weight in weights.items()}
    for path, tensor in tensors.items():
        if tensor.layout is not torch.strided:
            raise ValueError(f"This program cannot be saved: {path} is not a dense tensor.")
    # A file keeps tied weights tied, but separates those that merely overlap.
    aliases = weight_aliases(ir, tensors)
    written = AliasAnalysis(ir.block, aliases).written
    for name, first in aliases.items():
        path = ir.weight_paths[name]
        first_path = ir.weight_paths[first]
        if first in written and not tensors[path].is_set_to(tensors[first_path]):
            raise ValueError(
                f"This program cannot be saved: it changes {first_path} or {path}, which overlap."
            )
