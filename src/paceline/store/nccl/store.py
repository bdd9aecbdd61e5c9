"""The `KVStore` of the type `nccl`."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from paceline import gpu
from paceline.store.api import KVStore
from paceline.store.client.arguments import TensorsByKey, as_list, checked_outputs, keys_by_address
from paceline.store.client.client import StoreClient
from paceline.store.client.keys import KeyEntry
from paceline.store.client.pieces import Piece, State, whole_piece, write_pieces
from paceline.store.nccl.launch_queue import KeyOperation, LaunchQueue
from paceline.store.nccl.root_gpu import RootGpu
from paceline.store.rules import Updater, is_rowwise

_NCCL_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_NCCL_DTYPES = _NCCL_FLOATS | {torch.int8, torch.uint8, torch.int32, torch.int64}


class NcclStore(KVStore):
    """An in-process store that sums, updates and broadcasts on GPUs. Its first push fixes which.

    Every key starts on the host, in the server that a `local` store has. Its value and state move to the root
    GPU at its first dense push. They move back for what only the host does: rows, dtypes that NCCL lacks, and
    saving.
    """

    def __init__(self, client: StoreClient) -> None:
        super().__init__("nccl", client)
        self._root = RootGpu()
        self._queue = LaunchQueue(self._root.launch)
        self._stop_queue = weakref.finalize(self, self._queue.progress.stop)
        self._stop_queue.atexit = False

    def push(self, key: Any, value: Any, priority: int = 0, *, async_op: bool = False) -> Any:
        """`KVStore.push`, on the GPUs if the keys and values allow it."""
        pushes = self._by_key(key, value, may_be_sparse=True)
        if self._place_keys(pushes, {}, priority):
            return self._launch(pushes, {}, priority, None, async_op)
        return super().push(key, value, priority, async_op=async_op)

    def pull(self, key: Any, out: Any = None, priority: int = 0, *, async_op: bool = False) -> Any:
        """`KVStore.pull`, from the root GPU if the keys allow it."""
        if out is None:
            out = self._new_outputs(key)
        pulls = self._outputs_by_key(key, out)
        if self._place_keys({}, pulls, priority):
            return self._launch({}, pulls, priority, out, async_op)
        return super().pull(key, out, priority, async_op=async_op)

    def pushpull(
        self, key: Any, value: Any, out: Any = None, priority: int = 0, *, async_op: bool = False
    ) -> Any:
        """`KVStore.pushpull`, on the GPUs if the keys and values allow it."""
        pushes = self._by_key(key, value, may_be_sparse=out is not None)
        pulls = checked_outputs(pushes) if out is None else self._outputs_by_key(key, out)
        if not self._place_keys(pushes, pulls, priority):
            return super().pushpull(key, value, out, priority, async_op=async_op)
        if out is None:
            return self._launch(pushes, pulls, priority, value, async_op)
        if _pulls_into_another_push(pushes, pulls):  # An earlier launch would overwrite a later one's input.
            self._launch(pushes, {}, priority, None, async_op=False)
            return self._launch({}, pulls, priority, out, async_op)
        return self._launch(pushes, pulls, priority, out, async_op)

    def row_sparse_pull(self, key: Any, row_ids: Any, priority: int = 0, *, async_op: bool = False) -> Any:
        """`KVStore.row_sparse_pull`, after moving the keys to the host."""
        self._move_to_host(map(self._keys.find, as_list(key)))
        return super().row_sparse_pull(key, row_ids, priority, async_op=async_op)

    def read_state(self, key: Any) -> State:
        """`KVStore.read_state`, after moving the key to the host."""
        self._move_to_host([self._keys.find(key)])
        return super().read_state(key)

    def state_outline(self) -> dict[str, Any]:
        """`KVStore.state_outline`, after moving all keys to the host."""
        self._move_to_host()
        return super().state_outline()

    def state_pieces(self, rank: int, size: int) -> Iterator[Piece]:
        """`KVStore.state_pieces`, after moving all keys to the host."""
        self._move_to_host()
        return super().state_pieces(rank, size)

    def load_pieces(self, pieces: Iterable[Piece]) -> None:
        """`KVStore.load_pieces`, after moving all keys to the host."""
        self._move_to_host()
        super().load_pieces(pieces)

    def barrier(self) -> None:
        """Wait for all calls that are under way."""
        self._queue.wait_all()
        super().barrier()

    def close(self) -> None:
        """Wait for all calls that are under way, and free the values."""
        self._release_gpus()
        super().close()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._release_gpus()
        super().__exit__(kind, error, traceback)

    def _release_gpus(self) -> None:
        self._queue.wait_all()
        self._stop_queue()
        self._root.residents.clear()

    def _place_keys(self, pushes: TensorsByKey, pulls: TensorsByKey, priority: int) -> bool:
        """Check a call, and move its keys to where it will run. Return whether that is the GPUs."""
        self._client.require_open()
        self._check_push(pushes, priority)
        entries = list(pushes or pulls)
        if not all(self._suits_gpus(entry, pushes.get(entry, ())) for entry in entries):
            self._move_to_host(entries)
            return False
        indices = self._checked_gpus(pushes, pulls)
        if not indices:  # Nothing has been pushed yet.
            return False
        if not self._root.indices:
            self._root.use_gpus(indices)
        for entry in entries:
            if entry not in self._root.residents:
                self._root.add(entry, super().pull(entry.key), super().read_state(entry.key))
        return True

    def _suits_gpus(self, entry: KeyEntry, values: Iterable[Any]) -> bool:
        rule = self._optimizers.of(entry.key)
        if rule and is_rowwise(rule.name):  # PyTorch has no such optimizer.
            return False
        return entry.dtype in _NCCL_DTYPES and all(isinstance(value, Tensor) for value in values)

    def _checked_gpus(self, pushes: TensorsByKey, pulls: TensorsByKey) -> list[int]:
        """The store's GPUs, or those of this push if it is the first. Raises if the call uses others."""
        indices = self._root.indices
        for entry, values in pushes.items():
            given = sorted(set(map(gpu.index, values)))
            if -1 in given:
                raise ValueError(
                    f"The nccl store sums tensors on GPUs, but key {entry.key!r} was given one that is not. "
                    'Use "local" or "device".'
                )
            indices = indices or given
            if given != indices:
                raise _other_gpus_error(entry, "pushed from", given, indices)
        if indices:
            for entry, outs in pulls.items():
                wanted = set(map(gpu.index, outs)) - {-1}
                if not wanted.issubset(indices):
                    raise _other_gpus_error(entry, "pulled to", sorted(wanted), indices)
        return indices

    def _launch(
        self, pushes: TensorsByKey, pulls: TensorsByKey, priority: int, out: Any, async_op: bool
    ) -> Any:
        """Queue a call whose keys are on the root GPU, and return what the user gets."""
        streams = list(map(gpu.stream, self._root.devices))
        updaters = self._updaters_of(pushes)
        entries = pushes or pulls
        operations = [
            KeyOperation(
                entry,
                values=pushes.get(entry, ()),
                outs=pulls.get(entry, ()),
                streams=streams,
                updater=updaters.get(entry),
                compressor=self._compressor if entry.dtype.is_floating_point else None,
            )
            for entry in entries
        ]
        call = self._queue.post(operations, int(priority), [] if out is None else as_list(out))
        if async_op:
            call.owner = self
            return call
        call.wait()
        return out

    def _updaters_of(self, entries: Iterable[KeyEntry]) -> dict[KeyEntry, Updater]:
        """The updater of each key that has a rule. Keys of one rule share theirs, so they step together."""
        assert self._client.embedded
        by_rule: dict[int, Updater] = {}
        updaters = {}
        for entry in entries:
            if rule := self._optimizers.of(entry.key):
                if id(rule) not in by_rule:
                    by_rule[id(rule)] = Updater(rule, self._client.embedded.custom_rules)
                updaters[entry] = by_rule[id(rule)]
        return updaters

    def _move_to_host(self, entries: Iterable[KeyEntry] | None = None) -> None:
        """Wait for pending calls, and then move these keys, or all, back to the server on the host."""
        self._queue.wait_all()
        residents = self._root.residents
        if entries is None:
            entries = residents
        for entry in list(entries):
            if resident := residents.get(entry):
                write_pieces(self._client, self._keys, [whole_piece(entry, resident.state, resident.value)])
                del residents[entry]


def _pulls_into_another_push(pushes: TensorsByKey, pulls: TensorsByKey) -> bool:
    """Whether a key is pulled into a tensor that another key is pushed from."""
    pushed_to = keys_by_address(pushes)
    return any(
        pushed_to.get(out.data_ptr(), entry) is not entry for entry, outs in pulls.items() for out in outs
    )


def _other_gpus_error(entry: KeyEntry, verb: str, given: list[int], indices: list[int]) -> ValueError:
    return ValueError(
        f"This nccl store works on GPUs {indices}, as in its first push, but key {entry.key!r} is {verb} "
        f'GPUs {given}. Create another store for those, or use "device".'
    )
