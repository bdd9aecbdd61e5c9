"""A program's IR and the list of its weights, as JSON.

In the trees of arguments and results, JSON's scalars and lists stand for themselves, and all else is an
object with one tag. The tags are stored, and cannot change.
"""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import msgspec
import torch
from msgspec import Struct, field
from msgspec.structs import replace
from torch import Tensor, nn

from paceline.checkpoint.storage.encoding import TreeDecoder, TreeEncoder
from paceline.fileio.safetensors import Blob, compact_json
from paceline.program.ir.nodes import Block, ProgramIR, ProgramStep
from paceline.program.ir.trees import AttributeDict, ValueRef
from paceline.program.ir.weights import ProgramWeight
from paceline.program.serialization.validation import MAX_DEPTH
from paceline.values.format import DTYPE_NAMES

WeightKind = Literal["parameter", "frozen", "buffer", "constant"]

_MEMORY_FORMATS = (
    torch.contiguous_format,
    torch.preserve_format,
    torch.channels_last,
    torch.channels_last_3d,
)
_TORCH_CONSTANTS = {str(constant): constant for constant in (*DTYPE_NAMES, *_MEMORY_FORMATS, torch.strided)}


class _StoredTensor(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Those tags of a checkpoint's encoding that make a dense tensor."""

    tensor: str | None = None
    permuted_tensor: tuple[str, list[int]] | None = None
    complex_tensor: "_StoredTensor | None" = None


class _StoredProgram(Struct, forbid_unknown_fields=True, kw_only=True):
    """The whole JSON document."""

    ir: ProgramIR = field(name="description")
    weights: dict[str, tuple[WeightKind, _StoredTensor]]


def encode(ir: ProgramIR, weights: Mapping[str, ProgramWeight]) -> tuple[str, dict[str, Blob]]:
    """The JSON text of a program, and the tensors that it names.

    Raises:
        ValueError: The program has a constant that a file cannot hold.
    """
    encoder = TreeEncoder()
    stored = {
        path: (_kind_of(weight), encoder.encode(weight.tensor, path)) for path, weight in weights.items()
    }
    document = msgspec.to_builtins(_StoredProgram(ir=_map_trees(_encode_tree, ir), weights=stored))
    _convert_ordered_dicts(document, lambda ordered: list(ordered.items()))
    return compact_json(document), encoder.blobs


def decode(text: str, tensors: Mapping[str, Tensor]) -> tuple[ProgramIR, dict[str, ProgramWeight]]:
    """The program that `encode` was given, which is not yet validated. Its weights own their memory."""
    document = json.loads(text)
    _convert_ordered_dicts(document, lambda pairs: dict(msgspec.convert(pairs, list[tuple[str, Any]])))
    stored = msgspec.convert(document, _StoredProgram)
    return _map_trees(_decode_tree, stored.ir), _decode_weights(stored, tensors)


def _kind_of(weight: ProgramWeight) -> WeightKind:
    if isinstance(weight.tensor, nn.Parameter):
        return "parameter" if weight.tensor.requires_grad else "frozen"
    return "buffer" if weight.is_persistent else "constant"


def _decode_weights(stored: _StoredProgram, tensors: Mapping[str, Tensor]) -> dict[str, ProgramWeight]:
    decoder = TreeDecoder(tensors)
    weights = {}
    decoded: dict[tuple[WeightKind, str], Tensor] = {}  # So that tied parameters are one object again.
    with torch.inference_mode(False):
        for path, (kind, node) in stored.weights.items():
            key = kind, repr(node)
            if key not in decoded:
                tensor = decoder.decode(msgspec.to_builtins(node))
                if kind in ("parameter", "frozen"):
                    tensor = nn.Parameter(tensor, requires_grad=kind == "parameter")
                decoded[key] = tensor
            weights[path] = ProgramWeight(decoded[key], is_persistent=kind != "constant")
    return weights


def _convert_ordered_dicts(document: Any, convert: Callable[[Any], Any]) -> None:
    """A JSON object has no order, so the arguments and each block's inputs are stored as lists of pairs."""
    ir = document["description"]
    ir["arguments"] = convert(ir["arguments"])
    blocks = [ir["block"]]
    while blocks:
        block = blocks.pop()
        block["inputs"] = convert(block["inputs"])
        for step in block["steps"]:
            blocks.extend(step.get("blocks", ()))


def _map_trees(convert: Callable[[Any], Any], ir: ProgramIR) -> ProgramIR:
    """A copy of `ir`, with `convert` applied to each tree of arguments or results."""

    def map_values(trees: dict[str, Any]) -> dict[str, Any]:
        return {key: convert(tree) for key, tree in trees.items()}

    def map_step(step: ProgramStep) -> ProgramStep:
        blocks = list(map(map_block, step.blocks))
        return replace(step, args=convert(step.args), kwargs=map_values(step.kwargs), blocks=blocks)

    def map_block(block: Block) -> Block:
        return replace(block, steps=list(map(map_step, block.steps)), results=convert(block.results))

    return replace(ir, block=map_block(ir.block), arguments=map_values(ir.arguments))


def _encode_tree(tree: Any) -> Any:
    match tree:
        case float() if not math.isfinite(tree):
            return {"float": str(tree)}
        case None | bool() | int() | float() | str():
            return tree
        case list():
            return list(map(_encode_tree, tree))
        case tuple():
            return {"tuple": list(map(_encode_tree, tree))}
        case dict():
            tag = "record" if isinstance(tree, AttributeDict) else "dict"
            return {tag: _encode_tree([[key, item] for key, item in tree.items()])}
        case ValueRef():
            return {"value": tree.name}
        case complex():
            return {"complex": str(tree)}
        case torch.device():
            return {"device": str(tree)}
    if _TORCH_CONSTANTS.get(str(tree)) is not tree:
        raise ValueError(f"This program cannot be saved: a file cannot hold its constant {tree!r}.")
    return {"torch": str(tree)}


def _decode_tree(node: Any, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"an argument is nested more than {MAX_DEPTH} deep")
    if isinstance(node, list):
        return [_decode_tree(item, depth + 1) for item in node]
    if not isinstance(node, dict):
        return node
    match list(node.items()):
        case [("value", str(name))]:
            return ValueRef(name)
        case [("tuple", list(items))]:
            return tuple(_decode_tree(items, depth))
        case [("dict", list(pairs))]:
            return dict(_decode_tree(pairs, depth))
        case [("record", list(pairs))]:
            return AttributeDict(_decode_tree(pairs, depth))
        case [("float", str(text))]:
            return float(text)
        case [("complex", str(text))]:
            return complex(text)
        case [("device", str(name))] if name.partition(":")[0] in ("cpu", "cuda"):
            return torch.device(name)
        case [("torch", str(name))] if name in _TORCH_CONSTANTS:
            return _TORCH_CONSTANTS[name]
    raise ValueError(f"it has the unknown constant {node!r:.80}")
