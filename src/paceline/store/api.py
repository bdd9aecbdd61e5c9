"""The KVStore: values by key that workers push sums or gradients to, and pull."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self

from torch import Tensor

from paceline.errors import PacelineError
from paceline.store.client import pieces
from paceline.store.client.arguments import (
    all_writable,
    check_priority,
    check_writable,
    is_list,
    paired_up,
    users_of,
    variables_of,
)
from paceline.store.client.client import StoreClient
from paceline.store.client.keys import Entry, Keys, form_of
from paceline.store.client.operations import RULES, StoreCall
from paceline.store.client.optimizers import UPDATER, Optimizers
from paceline.store.client.pieces import State
from paceline.store.client.saving import Savable
from paceline.store.client.transfers import Compressor, Transfer, fitting, per_device
from paceline.store.protocol import NO_OPTIMIZER, Barrier, Key, Rule, TensorSpec
from paceline.store.rules import TORCH_OPTIMIZERS
from paceline.values.memory import new_tensor
from paceline.wire.keyed import checked_key

_IN_PROCESS, _DISTRIBUTED = ("local", "device", "nccl"), ("dist_sync", "dist_device_sync", "dist_async")


class KVStore(Savable):
    """Calls take a key or a list of keys, and for each a tensor or a list with one for each device.

    With `async_op=True` a call returns a `Work`, and its tensors are lent until that completes. Among calls
    that do not depend on each other, the highest `priority` travels first.
    """

    def __init__(self, type: str, client: StoreClient) -> None:
        self.type, self.rank, self.num_workers = type, client.place.rank, client.place.size
        self._client, self._keys, self._optimizers = client, Keys(client), Optimizers(client)
        self._compressor, self._initialised = None, set[Key]()
        self._sums_on_gpu = "device" in type
        self._ruled: dict[Key | None, Any] = {}  # The servers' optimizers, when this worker last asked.
        weakref.finalize(self, client.close_soon).atexit = False

    def init(self, key: Any, value: Any) -> None:
        """Rank 0's value wins. A key that a server already holds keeps its value."""
        values = self._initial(key, value)
        if again := self._initialised.intersection(values):
            raise ValueError(f"Key {again.pop()!r} is already initialised.")
        self._keys.declare({key: form_of(value) for key, value in values.items()}, values)
        self._initialised.update(values)

    def push(self, key: Any, value: Any, priority: int = 0, *, async_op: bool = False) -> Any:
        """Sum over devices, and in sync types over workers. An optimizer takes the sum, or it is stored."""
        transfer, pushes = Transfer(self._sums_on_gpu), self._paired(key, value, may_be_sparse=True)
        self._check_push(pushes, priority)
        for entry, values in pushes.items():
            transfer.push(entry, values, None, self._compressor)
        call = StoreCall(self._client, "push", transfer.asks, variables_of(pushes), RULES, (), priority, [])
        return self._post(call) if async_op else self._client.run(call, waits_for_others=False)

    def pull(self, key: Any, out: Any = None, priority: int = 0, *, async_op: bool = False) -> Any:
        """The value after this worker's earlier pushes."""
        if out is None:
            out = self._new_outs(key)
        transfer, pulls = Transfer(), self._outs(key, out)
        check_priority(priority)
        for entry, outs in pulls.items():
            transfer.pull(entry, transfer.target(entry, outs))
        return self._receive("pull", transfer, {}, pulls, priority, out, async_op)

    def pushpull(
        self, key: Any, value: Any, out: Any = None, priority: int = 0, *, async_op: bool = False
    ) -> Any:
        """Push and pull in one exchange. Without `out`, the result overwrites `value`."""
        transfer, pushes = (
            Transfer(self._sums_on_gpu),
            self._paired(key, value, may_be_sparse=out is not None),
        )
        pulls, out = (all_writable(pushes), value) if out is None else (self._outs(key, out), out)
        self._check_push(pushes, priority)
        users = users_of(pushes) if len(pushes) > 1 else {}
        for entry, values in pushes.items():
            outs = pulls[entry]
            is_shared = bool(users) and users.get(outs[0].data_ptr(), entry) is not entry
            transfer.push(entry, values, transfer.target(entry, outs, is_shared), self._compressor)
        return self._receive("pushpull", transfer, pushes, pulls, priority, out, async_op)

    def broadcast(
        self, key: Any, value: Any, out: Any = None, priority: int = 0, *, async_op: bool = False
    ) -> Any:
        """`init`, and then `pull`. Without `out`, the result overwrites `value`."""
        check_priority(priority)
        values = self._initial(key, value)
        for each, outs in paired_up(key, out := value if out is None else out):
            entry = Entry(each := checked_key(each), form_of(values[each]), self._client)
            for tensor in per_device(outs):
                check_writable(fitting(entry, tensor, may_be_sparse=False))
        self.init(key, value)
        return self.pull(key, out, priority, async_op=async_op)

    def row_sparse_pull(self, key: Any, row_ids: Any, priority: int = 0, *, async_op: bool = False) -> Any:
        """These rows, as `SparseRows` whose ids are sorted and distinct."""
        check_priority(priority)
        transfer, wanted = Transfer(), [(self._keys.find(each), ids) for each, ids in paired_up(key, row_ids)]
        rows = [transfer.pull_rows(entry, ids) for entry, ids in wanted]
        out = rows if is_list(key) else rows[0]
        return self._receive("row_sparse_pull", transfer, {}, dict(wanted), priority, out, async_op)

    def set_optimizer(self, name: str | None, *, keys: Any = None, **hyperparameters: Any) -> None:
        """Have later pushes applied by this optimizer of `torch.optim`, or by a server's custom rule.

        Naming it again changes the hyperparameters that are given, and keeps the others and the state. With
        `keys` it is for those alone. None means that pushes replace values.
        """
        if name == "" or name == UPDATER:
            raise ValueError(f"There is no optimizer {name!r}.")
        keys = None if keys is None else list(map(checked_key, keys if is_list(keys) else [keys]))
        self._optimizers.change(name, hyperparameters, keys)

    def set_updater(self, fn: Callable[[Any, Tensor, Tensor], object]) -> None:
        """Have `fn(key, summed, stored)` change `stored` in place at each push."""
        if self.type not in _IN_PROCESS or not self._client.keeper:
            raise PacelineError(
                f"A {self.type} store runs no code of its clients. Use set_optimizer, with a rule of "
                "`paceline server --rules MODULE` if none of torch.optim's will do."
            )
        if not callable(fn):
            raise TypeError(f"An updater is a function of (key, summed, stored), not {type(fn).__name__}.")
        self._client.keeper.customs[UPDATER] = fn
        self._optimizers.change(UPDATER, {}, None)

    def set_gradient_compression(self, compression_params: Mapping[str, Any] | None) -> None:
        """Compress later dense pushes of floats. Other settings keep the residuals, and None drops them."""
        before = self._compressor.residuals if self._compressor else {}
        self._compressor = None if compression_params is None else Compressor(compression_params)
        if self._compressor:
            self._compressor.residuals = before

    def read_state(self, key: Any) -> State:
        """A key's optimizer state, after this worker's earlier pushes."""
        return pieces.read_state(self._client, self._keys.find(key))

    def write_state(self, key: Any, state: State | None, value: Tensor | None = None) -> None:
        """Set a key's optimizer state, or with None clear it; and its value if one is given."""
        entry = self._keys.find(key)
        value = value if value is None else fitting(entry, value, may_be_sparse=False)
        self.load_pieces([pieces.as_piece(entry, state or State(None, 0, []), value)])

    def barrier(self) -> None:
        """Wait for all workers that have not left. The servers then have all of their earlier pushes."""
        self._client.run(StoreCall(self._client, "barrier", self._client.to_all(Barrier()), writes=RULES))

    def close(self) -> None:
        """Deliver this worker's pushes, and leave: rounds go on without it. Also at exit."""
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._client.close(error)

    def __reduce__(self) -> Any:
        raise TypeError("A KVStore stays in its process. Create one in each.")

    def __repr__(self) -> str:
        return f"KVStore({self.type!r}, rank={self.rank}, num_workers={self.num_workers})"

    def _initial(self, key: Any, value: Any) -> dict[Key, Tensor]:
        values: dict[Key, Tensor] = {}
        for each, given in paired_up(key, value):
            if (each := checked_key(each)) in values:
                raise ValueError(f"Key {each!r} is initialised twice.")
            first: Any = per_device(given)[0]
            if not hasattr(first, "to_dense"):
                raise TypeError(f"Key {each!r} needs a tensor, not {type(first).__name__}.")
            values[each] = first.to_dense()
        return values

    def _paired(self, key: Any, value: Any, may_be_sparse: bool) -> dict[Entry, list[Any]]:
        paired: dict[Entry, list[Any]] = {}
        for each, given in paired_up(key, value):
            values = paired.setdefault(entry := self._keys.find(each), [])
            for one in per_device(given):
                values.append(fitting(entry, one, may_be_sparse))
        return paired

    def _new_outs(self, key: Any) -> Any:
        entries = map(self._keys.find, key if is_list(key) else [key])
        made = [new_tensor(entry.shape, entry.dtype) for entry in entries]
        return made if is_list(key) else made[0]

    def _outs(self, key: Any, out: Any) -> dict[Entry, list[Tensor]]:
        return all_writable(self._paired(key, out, may_be_sparse=False))

    def _check_push(self, pushes: Mapping[Entry, Any], priority: int) -> None:
        check_priority(priority)
        for entry in pushes:
            if self.type == "dist_async" and not self._optimizers.of(entry.key):
                self._require_optimizer(entry.key)
            rule = None if entry.dtype.is_floating_point else self._optimizers.of(entry.key)
            if rule and rule.name in TORCH_OPTIMIZERS:
                raise TypeError(f"{rule.name} cannot update key {entry.key!r}, which is {entry.form}.")

    def _require_optimizer(self, key: Key) -> None:
        """Another worker may have set it."""
        if not self._ruled.get(key, self._ruled.get(None)):
            self._ruled = dict(self._keys.catalog([])[1])
        if not self._ruled.get(key, self._ruled.get(None)):
            raise PacelineError(NO_OPTIMIZER)

    def _receive(
        self, name: str, transfer: Transfer, pushes: Any, pulls: Any, priority: int, out: Any, async_op: bool
    ) -> Any:
        writes, outputs = variables_of(pushes), list(out) if is_list(out) else [out]
        pulled, reads = writes or variables_of(pulls), RULES if writes else ()
        call = StoreCall(
            self._client, name, transfer.asks, writes, reads, pulled, priority, outputs, transfer.finish
        )
        if async_op:
            return self._post(call)
        self._client.run(call)
        return out

    def _post(self, call: StoreCall) -> StoreCall:
        call.owner = self
        return self._client.post(call)


def client_of(store: KVStore) -> StoreClient:
    """The client through which Paceline's other packages make calls that `KVStore` does not offer."""
    return store._client


def declare_table(store: KVStore, name: str, spec: TensorSpec) -> None:
    """Create an embedding table, or check `spec` against the one that exists. All workers call it."""
    store._keys.declare({(name,): spec}, {})


def find_table(store: KVStore, name: str) -> tuple[TensorSpec, Rule | None]:
    """The spec and the optimizer of a table that the servers hold. Raises `KeyError` if there is none."""
    return store._keys.table(name)
