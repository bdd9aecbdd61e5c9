"""A program's file: safetensors, with the program's JSON in the header's metadata."""

import contextlib
import json
import math
import mmap
import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec
import torch
import xxhash
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor, nn

from paceline.checkpoint.storage import encoding, tensor_files
from paceline.checkpoint.storage.folders import sync_folder
from paceline.errors import PacelineError
from paceline.program.ir import operators
from paceline.program.ir.aliasing import Hazards
from paceline.program.ir.nodes import Block, Description, Record, Ref
from paceline.program.ir.weights import Weight, shared_memory
from paceline.program.serialization.validation import MAX_DEPTH, check
from paceline.values.format import DTYPE_NAMES

FORMAT, VERSION = "paceline-program", "1"
MAX_HEADER_BYTES = 64 << 20

_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)
_CONSTANTS = {str(constant): constant for constant in (*DTYPE_NAMES, *_FORMATS, torch.strided)}


class _Tensor(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Those of a checkpoint's tags that make a dense tensor."""

    tensor: str | None = None
    permuted_tensor: tuple[str, list[int]] | None = None
    complex_tensor: "_Tensor | None" = None


class _Contents(Struct, forbid_unknown_fields=True):
    description: Description
    weights: dict[str, tuple[Literal["parameter", "frozen", "buffer", "constant"], _Tensor]]


def write(path: Path, description: Description, weights: Mapping[str, Weight]) -> None:
    _refuse_unstorable(description, weights)
    encoder = encoding.Encoder()
    stored = {name: (_kind(weight), encoder.encode(weight.tensor, name)) for name, weight in weights.items()}
    contents = msgspec.to_builtins({"description": _converted(description, _encoded), "weights": stored})
    text = tensor_files.compact(_ordered_as(contents, lambda ordered: list(ordered.items())))
    checksum = _checksum(text, encoder.blobs)
    chunks = tensor_files.whole(
        encoder.blobs, {"format": FORMAT, "version": VERSION, "xxh3_64": checksum, "program": text}
    )
    if len(header := next(chunks)) > MAX_HEADER_BYTES:
        raise ValueError(f"The program takes {len(header):,} bytes, and the limit is {MAX_HEADER_BYTES:,}.")
    target = path.resolve()
    draft = target.with_name(f".paceline-unfinished-{secrets.token_hex(8)}")
    try:
        with tensor_files.creating(draft) as output:
            output.write([header])
            output.write(chunks)
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    sync_folder(target.parent)


def read(path: Path) -> tuple[Description, dict[str, Weight]]:
    if path.exists() and not path.is_file():
        raise PacelineError(f"{path} is not a file, as a saved program is.")
    with open(path, "rb") as file:
        size, start = os.fstat(file.fileno()).st_size, 8 + int.from_bytes(file.read(8), "little")
        if start > MAX_HEADER_BYTES or file.read(1) != b"{":
            raise _foreign(path)
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    with _refusing_damage(path):
        if start > size:
            raise ValueError("it is truncated")
        entries = json.loads(mapped[8:start])
        metadata = entries.pop("__metadata__", {})
        if metadata.get("format") != FORMAT:
            raise _foreign(path)
        if metadata["version"] != VERSION:
            raise PacelineError(
                f"The program {path} has format version {metadata['version']!r:.20}, and this release reads "
                f"version {VERSION}. Upgrade Paceline."
            )
        expected = start + sum(
            abs(end - begin) for begin, end in (e["data_offsets"] for e in entries.values())
        )
        if size != expected:
            raise ValueError(f"it has {size} bytes, and its header calls for {expected}")
        tensors = tensor_files.views(mapped, start, entries)
        if _checksum(metadata["program"], tensors) != metadata["xxh3_64"]:
            raise ValueError("it does not match its checksum")
        contents = msgspec.convert(_ordered_as(json.loads(metadata["program"]), _from_pairs), _Contents)
        description, weights = _converted(contents.description, _decoded), _weights(contents, tensors)
        check(description, weights)
        return description, weights


def _foreign(path: Path) -> PacelineError:
    return PacelineError(f"{path} is not a Paceline program. Only what Program.save wrote can be loaded.")


@contextlib.contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except PacelineError:
        raise
    except Exception as error:
        cause = str(error) if type(error) is ValueError else f"it is malformed ({error!r:.300})"
        raise PacelineError(f"The program {path} is refused: {cause:.400}.") from error


def _checksum(text: str, blobs: Mapping[str, tensor_files.Blob]) -> str:
    return xxhash.xxh3_64_hexdigest(f"{tensor_files.checksum(dict(sorted(blobs.items())))}{text}".encode())


def _refuse_unstorable(description: Description, weights: Mapping[str, Weight]) -> None:
    if ops := sorted(
        {step.op for step in description.block.all_steps() if not operators.is_storable(step.op)}
    ):
        raise ValueError(f"This program runs, but cannot be saved: a file may not hold {', '.join(ops)}.")
    if sparse := [path for path, weight in weights.items() if weight.tensor.layout is not torch.strided]:
        raise ValueError(f"This program cannot be saved: {sparse[0]} is not a dense tensor.")
    shared = shared_memory(description, weights)
    written = Hazards(description.block, shared).written
    for name, owner in shared.items():
        path, other = description.weights[name], description.weights[owner]
        if owner in written and not weights[path].tensor.is_set_to(weights[other].tensor):
            raise ValueError(f"This program cannot be saved: it changes {other} or {path}, which overlap.")


def _kind(weight: Weight) -> str:
    if isinstance(weight.tensor, nn.Parameter):
        return "parameter" if weight.tensor.requires_grad else "frozen"
    return "buffer" if weight.is_state else "constant"


def _weights(contents: _Contents, tensors: Mapping[str, Tensor]) -> dict[str, Weight]:
    """They own their memory, and tied parameters are one again."""
    decoder, weights, tied = encoding.Decoder(tensors), {}, dict[tuple[str, str], Tensor]()
    with torch.inference_mode(False):
        for path, (kind, stored) in contents.weights.items():
            if (key := (kind, repr(stored))) not in tied:
                tensor = decoder.decode(msgspec.to_builtins(stored))
                is_parameter = kind in ("parameter", "frozen")
                tied[key] = nn.Parameter(tensor, kind == "parameter") if is_parameter else tensor
            weights[path] = Weight(tied[key], kind != "constant")
    return weights


def _ordered_as(contents: Any, convert: Callable[[Any], Any]) -> Any:
    """A JSON object has no order, so arguments and inputs are stored as lists of pairs."""
    description = contents["description"]
    description["arguments"], blocks = convert(description["arguments"]), [description["block"]]
    for block in blocks:
        block["inputs"] = convert(block["inputs"])
        blocks.extend(inner for step in block["steps"] for inner in step.get("blocks", ()))
    return contents


def _from_pairs(pairs: Any) -> dict[str, Any]:
    return dict(msgspec.convert(pairs, list[tuple[str, Any]]))


def _converted(description: Description, convert: Callable[[Any], Any]) -> Description:
    def each(trees: dict[str, Any]) -> dict[str, Any]:
        return {key: convert(tree) for key, tree in encoding.items()}

    def block(old: Block) -> Block:
        steps = [
            replace(
                step, args=convert(step.args), kwargs=each(step.kwargs), blocks=[*map(block, step.blocks)]
            )
            for step in old.steps
        ]
        return Block(old.inputs, steps, convert(old.results))

    return replace(description, block=block(description.block), arguments=each(description.arguments))


def _encoded(tree: Any) -> Any:
    """JSON's scalars and lists stand for themselves. All else is an object with one tag."""
    match tree:
        case float() if not math.isfinite(tree):
            return {"float": str(tree)}
        case None | bool() | int() | float() | str():
            return tree
        case list():
            return list(map(_encoded, tree))
        case tuple():
            return {"tuple": list(map(_encoded, tree))}
        case dict():
            return {"record" if isinstance(tree, Record) else "dict": _encoded([*map(list, tree.items())])}
        case Ref():
            return {"value": tree.name}
        case complex():
            return {"complex": str(tree)}
        case torch.device():
            return {"device": str(tree)}
    if _CONSTANTS.get(str(tree)) is not tree:
        raise ValueError(f"This program cannot be saved: a file cannot hold its constant {tree!r}.")
    return {"torch": str(tree)}


def _decoded(node: Any, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"an argument is nested more than {MAX_DEPTH} deep")
    if isinstance(node, list):
        return [_decoded(item, depth + 1) for item in node]
    if not isinstance(node, dict):
        return node
    match list(node.items()):
        case [("value", str(name))]:
            return Ref(name)
        case [("tuple", list(items))]:
            return tuple(_decoded(items, depth))
        case [("dict" | "record" as tag, list(pairs))]:
            return (Record if tag == "record" else dict)(_decoded(pairs, depth))
        case [("float" | "complex" as tag, str(text))]:
            return float(text) if tag == "float" else complex(text)
        case [("device", str(name))] if name.partition(":")[0] in ("cpu", "cuda"):
            return torch.device(name)
        case [("torch", str(name))] if name in _CONSTANTS:
            return _CONSTANTS[name]
    raise ValueError(f"it has the unknown constant {node!r:.80}")
