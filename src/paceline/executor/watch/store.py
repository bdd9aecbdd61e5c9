"""Keeps tensors' tags with their memory, so that a write through one view shows in all the others."""

import weakref
from builtins import len  # The original, which is faster than a watched step's.
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.executor.watch import rows as row_maps
from paceline.executor.watch.mixing import Mixing, Reason, Site
from paceline.executor.watch.rows import NOBODY, OWNER_TYPE, RowMap
from paceline.executor.watch.tags import Content, Kind, Tag

Layout = tuple[tuple[int, ...], tuple[int, ...], int]  # Shape, strides and offset.

_UNWRITTEN = NOBODY - 1


class _Memory:
    """The tags of one storage's views.

    Attributes:
        views: Each known view's tag, and how many of the writes that includes. The key is its layout, or its
            `id` with its layout: in a share of one, `x[0]` and `x.flatten()` may have the same layout.
        writes: What has been written, oldest first. Views catch up with it when they are next used.
        holds_share: Whether a tensor of a share views it.
        site: Of the first write of the share's values into memory that held none.
    """

    __slots__ = ("holds_share", "site", "views", "writes")

    def __init__(self) -> None:
        self.views: dict[object, tuple[Tag | None, int]] = {}
        self.writes: list[tuple[Layout, Tag]] = []
        self.holds_share = False
        self.site: Site | None = None


class TagStore:
    """The tags of tensors, none of which it keeps alive. Function modes must be off while it is used."""

    def __init__(self) -> None:
        self._memories: dict[int, tuple[weakref.ref[Any], _Memory]] = {}

    def get(self, tensor: Tensor) -> Tag | None:
        """A tensor's tag, or None if it is common."""
        holder = _holder(tensor)
        entry = self._memories.get(id(holder))
        if entry is None or entry[0]() is not holder:
            return None
        memory = entry[1]
        layout = _layout(tensor, holder)
        key = (id(tensor), layout)
        tag, seen = memory.views.get(key) or memory.views.get(layout) or (None, 0)
        if tag and tag.rows and tag.rows.owners.ndim != len(layout[0]):  # Not the result that a rule meant.
            tag = tag._replace(rows=row_maps.guess(tag.rows, (0,) * tag.rows.ndim, layout[0]))
        if seen < len(memory.writes):
            for written, written_tag in memory.writes[seen:]:
                tag = _after_write(layout, tag, written, written_tag, memory.site)
            memory.views[key] = tag, len(memory.writes)
        return tag

    def set_result(self, tensor: Tensor, tag: Tag) -> None:
        """Tag a tensor that has memory of its own."""
        memory, layout = self._locate(tensor)
        memory.writes.append((layout, tag))
        memory.views[layout] = tag, len(memory.writes)

    def set_view(self, tensor: Tensor, tag: Tag) -> None:
        """Tag one view. Its unseen aliases get the tag too, unless the memory is common."""
        memory, layout = self._locate(tensor)
        entry = memory.views[id(tensor), layout] = tag, len(memory.writes)
        if memory.writes or memory.holds_share:
            memory.views.setdefault(layout, entry)

    def set_input(self, tensor: Tensor, tag: Tag) -> None:
        """Tag a tensor of a share, which may be a view of a whole data set that stays common."""
        memory, layout = self._locate(tensor)
        memory.holds_share = True
        memory.views[id(tensor), layout] = memory.views[layout] = tag, len(memory.writes)

    def set_written(self, tensor: Tensor, tag: Tag, site: Site | None) -> None:
        """Tag a tensor that was changed in place, and so all that overlap it."""
        memory, layout = self._locate(tensor)
        memory.site = memory.site or site
        memory.writes.append((layout, tag))
        memory.views[id(tensor), layout] = tag, len(memory.writes)

    def forget(self, tensor: Tensor) -> None:
        """Make a tensor common, with all that share its memory."""
        self._memories.pop(id(_holder(tensor)), None)

    def last_writes(self) -> list[tuple[tuple[int, ...], Tag]]:
        """For each storage that is still alive, the shape and the tag of what it was last given."""
        alive = (memory for holder, memory in self._memories.values() if holder() is not None)
        return [(layout[0], tag) for memory in alive for layout, tag in memory.writes[-1:]]

    def note_site(self, tensor: Tensor, operator: str) -> None:
        """Remember the running line as the one that makes a tensor part of a model, unless it is common."""
        if self.get(tensor):
            self._locate(tensor)[0].site = Site.here(operator)

    def write_site(self, tensor: Tensor) -> Site | None:
        """Where the share's values were first written into a tensor that had been common."""
        return self._locate(tensor)[0].site

    def _locate(self, tensor: Tensor) -> tuple[_Memory, Layout]:
        holder = _holder(tensor)
        entry = self._memories.get(id(holder))
        if entry is None or entry[0]() is not holder:  # Dead entries go as their ids are used again.
            entry = self._memories[id(holder)] = weakref.ref(holder), _Memory()
        return entry[1], _layout(tensor, holder)


def _holder(tensor: Tensor) -> object:
    """The object that lives as long as a tensor's values: its storage, if it has one."""
    if tensor.layout is torch.strided and not tensor.is_nested:
        try:
            return tensor.untyped_storage()
        except RuntimeError:  # A wrapper of `torch.func`.
            pass
    return tensor


def _layout(tensor: Tensor, holder: object) -> Layout:
    if holder is tensor:
        return (1,) * tensor.dim(), (0,) * tensor.dim(), 0
    return tensor.shape, tensor.stride(), tensor.storage_offset()  # type: ignore[return-value]


def _after_write(view: Layout, tag: Tag | None, written: Layout, new: Tag, site: Site | None) -> Tag | None:
    """The tag of a view after a write into the same storage."""
    if new.rows and new.rows.ndim != len(written[0]):
        new = new._replace(rows=row_maps.unknown(len(written[0])))
    if view == written:
        return new
    if 0 in view[0] or 0 in written[0]:
        return tag
    if _end(view) <= written[2] or _end(written) <= view[2] or (tag and tag.kind is Kind.MIXED):
        return tag
    uses = new.uses | tag.uses if tag else new.uses
    if new.kind is Kind.MIXED:
        return new
    if tag and tag.kind is not new.kind:
        mixing = Mixing(Reason.STATISTIC, site or Site.here("copy_"))
        return Tag(Kind.MIXED, mixing=mixing)
    if new.rows is None:
        return Tag(Kind.SUMMED, uses=uses)
    rows = _overlay(view, tag.rows if tag else None, written, new.rows)
    if rows is None:
        return tag
    content = new.content if tag is None or tag.content is new.content else Content.COMPUTED
    if new.content in (Content.POSITIONS, Content.TABLE) and not rows.is_known:  # It fills a new tensor.
        return new._replace(rows=rows, uses=uses)
    return Tag(Kind.ROWS, rows, content, uses)


def _end(layout: Layout) -> int:
    shape, strides, offset = layout
    return offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _overlay(view: Layout, old: RowMap | None, written: Layout, new: RowMap) -> RowMap | None:
    """A view's rows with those of a write laid over them, or None if the two have no entry in common."""
    old = old or row_maps.unknown(len(view[0]))
    owners = _overlay_block(view, old, written, new)
    if owners is None:
        owners = _overlay_entries(view, old, written, new)
    if owners is None:
        return None
    dims = list(zip(view[0], view[1], strict=True))
    of_write = [(written[0][axis], written[1][axis]) for axis in new.axes]
    return row_maps.from_owners(owners, old.axes or [dims.index(each) for each in of_write if each in dims])


def _overlay_block(view: Layout, old: RowMap, written: Layout, new: RowMap) -> np.ndarray | None:
    """The quick way, for a write that is a slice of the view in each dimension. None for any other."""
    shape, strides, offset = view
    dims = sorted((dim for dim, size in enumerate(shape) if size > 1), key=lambda dim: -strides[dim])
    by_stride = {strides[dim]: dim for dim in dims if strides[dim]}
    lengths = {stride: size for size, stride in zip(written[0], written[1], strict=True) if size > 1}
    is_slice = len(lengths) == sum(size > 1 for size in written[0]) and lengths.keys() <= by_stride.keys()
    if len(by_stride) < len(dims) or not is_slice or written[2] < offset:
        return None
    block = [slice(None)] * len(shape)
    remaining = written[2] - offset
    for dim in dims:
        start, remaining = divmod(remaining, strides[dim])
        stop = start + lengths.get(strides[dim], 1)
        if stop > shape[dim]:
            return None
        if stop - start < shape[dim]:
            block[dim] = slice(start, stop)
    if remaining:
        return None
    targets = [
        by_stride[stride] if size > 1 else None for size, stride in zip(written[0], written[1], strict=True)
    ]
    incoming = RowMap(new.owners, ()).moved(targets, len(shape)).owners
    varying = [dim for dim in dims if block[dim] != slice(None) or incoming.shape[dim] > 1]
    owners = old.spread(shape, varying).copy()
    owners[tuple(block)] = incoming
    return owners


def _overlay_entries(view: Layout, old: RowMap, written: Layout, new: RowMap) -> np.ndarray | None:
    """The general way, with an owner for each entry of the memory."""
    start = min(view[2], written[2])
    memory = np.full(max(_end(view), _end(written)) - start, _UNWRITTEN, OWNER_TYPE)

    def entries(layout: Layout) -> np.ndarray:
        shape, strides, offset = layout
        byte_strides = [stride * memory.itemsize for stride in strides]
        return np.lib.stride_tricks.as_strided(memory[offset - start :], tuple(shape), byte_strides)

    entries(written)[...] = new.owners
    seen = entries(view)
    is_unwritten = seen == _UNWRITTEN
    return None if is_unwritten.all() else np.where(is_unwritten, old.owners, seen)
