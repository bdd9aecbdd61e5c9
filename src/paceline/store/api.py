"""`KVStore`, which `paceline.kvstore.create` returns, and what Paceline's embedding tables need beside it."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self

from torch import Tensor

from paceline.errors import PacelineError
from paceline.store.client import pieces
from paceline.store.client.arguments import (
    TensorsByKey,
    as_list,
    check_priority,
    check_writable,
    checked_outputs,
    checked_value,
    is_list,
    keys_by_address,
    per_device,
    variables_of,
    zip_keys,
)
from paceline.store.client.client import StoreClient
from paceline.store.client.keys import KeyCatalog, KeyEntry, spec_of
from paceline.store.client.operations import RULE_VARIABLES, StoreCall
from paceline.store.client.optimizers import UPDATER_RULE, OptimizerSettings
from paceline.store.client.saving import StoreSavingMixin
from paceline.store.client.transfers import PushCompressor, RequestBuilder
from paceline.store.protocol import NO_OPTIMIZER, Barrier, Key, Rule, TensorSpec
from paceline.store.rules import is_built_in
from paceline.store.states import State
from paceline.values.memory import new_tensor
from paceline.wire.keys import checked_key

IN_PROCESS_TYPES = ("local", "device", "nccl")
DISTRIBUTED_TYPES = ("dist_sync", "dist_device_sync", "dist_async")


class KVStore(StoreSavingMixin):
    """Tensors by key, which workers push gradients to and pull values from. `kvstore.create` makes one.

    A key is an int or a string. A call takes one key and its value, or a list of each. A value is a tensor
    of the key's shape and dtype, or a list with one for each device. Threads may share a store.

    With `async_op=True` a call returns a `Work` at once, and borrows its tensors until that completes. Among
    calls that do not depend on each other, the highest `priority` travels first.

    Any call may raise:

    - `KeyError`, `TypeError` or `ValueError` for a bad argument. Nothing has changed.
    - `PeerError` if a server, or a worker that it needs, is lost.
    - `TimeoutError` after the store's timeout. Then, as after Ctrl-C, the call goes on in the background
      without its tensors: its push still counts, and `out` may be partly written.

    Attributes:
        type: The store's type, in lower case.
        rank: This worker's rank among the store's workers.
        num_workers: How many there are.
    """

    def __init__(self, type: str, client: StoreClient) -> None:
        self.type = type
        self.rank = client.worker.rank
        self.num_workers = client.worker.size
        self._client = client
        self._keys = KeyCatalog(client)
        self._optimizers = OptimizerSettings(client)
        self._compressor = None
        self._sums_on_gpu = "device" in type
        self._initialised: set[Key] = set()  # By this worker.
        self._server_rules: dict[Key | None, Rule | None] = {}  # As they were when this worker last asked.
        weakref.finalize(self, client.close_in_background).atexit = False

    def init(self, key: Any, value: Any) -> None:
        """Declare keys. Rank 0's value wins, and the other workers wait for it.

        Args:
            key: A key, or a list of keys. One that a server already holds keeps its value.
            value: Each key's first value.

        Raises:
            ValueError: This worker has already initialised a key.
            MismatchError: The store has a key with another shape or dtype.
        """
        values = _initial_values(key, value)
        if repeated := self._initialised.intersection(values):
            raise ValueError(f"Key {repeated.pop()!r} is already initialised.")
        self._keys.declare({key: spec_of(value) for key, value in values.items()}, values)
        self._initialised.update(values)

    def push(self, key: Any, value: Any, priority: int = 0, *, async_op: bool = False) -> Any:
        """Sum values over devices, and in sync types over workers, and update the keys with the sums.

        A sum goes to the key's optimizer, or without one replaces its value. A push never waits for other
        workers. One that is queued behind a waiting pull returns at once, and the next call raises its error.

        Args:
            key: A key, or a list of keys.
            value: Each key's gradient: dense, a sparse tensor or `SparseRows`.
            priority: Higher ones travel first.
            async_op: Whether to return at once.

        Returns:
            None, or with `async_op` a `Work`.
        """
        pushes = self._by_key(key, value, may_be_sparse=True)
        self._check_push(pushes, priority)
        builder = RequestBuilder(self._sums_on_gpu)
        for entry, values in pushes.items():
            builder.push(entry, values, None, self._compressor)
        written = variables_of(pushes)
        call = StoreCall(self._client, "push", builder.requests, written, RULE_VARIABLES, (), priority, [])
        if async_op:
            return self._post(call)
        self._client.run(call, waits_for_others=False)
        return None

    def pull(self, key: Any, out: Any = None, priority: int = 0, *, async_op: bool = False) -> Any:
        """Read dense values, after the rounds that this worker has pushed to.

        Args:
            key: A key, or a list of keys.
            out: Where each key's value goes. By default, into new tensors on the host.
            priority: Higher ones travel first.
            async_op: Whether to return at once.

        Returns:
            `out`, or with `async_op` a `Work` whose result is a list of the outs.
        """
        if out is None:
            out = self._new_outputs(key)
        pulls = self._outputs_by_key(key, out)
        check_priority(priority)
        builder = RequestBuilder()
        for entry, outs in pulls.items():
            builder.pull(entry, builder.pull_target(entry, outs))
        return self._run_pull("pull", builder, variables_of(pulls), False, priority, out, async_op)

    def pushpull(
        self, key: Any, value: Any, out: Any = None, priority: int = 0, *, async_op: bool = False
    ) -> Any:
        """`push` and then `pull`, in one exchange.

        Args:
            key: A key, or a list of keys.
            value: Each key's gradient. It may be sparse only if `out` is given.
            out: Where each key's new value goes. By default it overwrites `value`.
            priority: Higher ones travel first.
            async_op: Whether to return at once.

        Returns:
            `out`, or with `async_op` a `Work` whose result is a list of the outs.
        """
        pushes = self._by_key(key, value, may_be_sparse=out is not None)
        if out is None:
            out = value
            pulls = checked_outputs(pushes)
        else:
            pulls = self._outputs_by_key(key, out)
        self._check_push(pushes, priority)
        builder = RequestBuilder(self._sums_on_gpu)
        pushed_to = keys_by_address(pushes) if len(pushes) > 1 else {}
        for entry, values in pushes.items():
            outs = pulls[entry]
            is_in_use = bool(pushed_to) and pushed_to.get(outs[0].data_ptr(), entry) is not entry
            builder.push(entry, values, builder.pull_target(entry, outs, is_in_use), self._compressor)
        return self._run_pull("pushpull", builder, variables_of(pushes), True, priority, out, async_op)

    def broadcast(
        self, key: Any, value: Any, out: Any = None, priority: int = 0, *, async_op: bool = False
    ) -> Any:
        """`init` and then `pull`, which gives every worker rank 0's values.

        Args:
            key: A key, or a list of keys.
            value: Each key's first value.
            out: Where each key's value goes. By default it overwrites `value`.
            priority: That of the pull.
            async_op: Whether to return once the keys are initialised, before the pull has ended.

        Returns:
            `out`, or with `async_op` a `Work` whose result is a list of the outs.
        """
        if out is None:
            out = value
        # The pull's arguments are checked first, so that a bad one leaves the keys uninitialised.
        check_priority(priority)
        values = _initial_values(key, value)
        for given_key, outs in zip_keys(key, out):
            checked = checked_key(given_key)
            entry = KeyEntry(checked, spec_of(values[checked]), self._client)
            for tensor in per_device(outs):
                check_writable(checked_value(entry, tensor, may_be_sparse=False))
        self.init(key, value)
        return self.pull(key, out, priority, async_op=async_op)

    def row_sparse_pull(self, key: Any, row_ids: Any, priority: int = 0, *, async_op: bool = False) -> Any:
        """Read some rows, after the rounds that this worker has pushed to.

        Args:
            key: A key, or a list of keys.
            row_ids: Each key's row ids, which may be unsorted and repeated.
            priority: Higher ones travel first.
            async_op: Whether to return at once.

        Returns:
            For each key, `SparseRows` with sorted, distinct ids. With `async_op`, a `Work` whose result is
            a list of them.
        """
        check_priority(priority)
        wanted = [(self._keys.find(given_key), ids) for given_key, ids in zip_keys(key, row_ids)]
        builder = RequestBuilder()
        rows = [builder.pull_rows(entry, ids) for entry, ids in wanted]
        out = rows if is_list(key) else rows[0]
        variables = variables_of(dict(wanted))
        return self._run_pull("row_sparse_pull", builder, variables, False, priority, out, async_op)

    def set_optimizer(self, name: str | None, *, keys: Any = None, **hyperparameters: Any) -> None:
        """Set the optimizer that takes the sums of later pushes.

        Naming the same one again changes the hyperparameters that are given, and keeps the others and the
        state. Another one starts with fresh state.

        Args:
            name: An optimizer of `torch.optim` such as `"adam"`, `"rowwise_adagrad"`, or a server's custom
                rule. With None, pushes replace values.
            keys: A key, or a list of keys, that it is for. By default it is for all.
            **hyperparameters: The optimizer's arguments.

        Raises:
            ValueError: The servers have no such optimizer, or a hyperparameter is out of range.
            TypeError: It takes no such hyperparameter.
        """
        if name == "" or name == UPDATER_RULE:
            raise ValueError(f"There is no optimizer {name!r}.")
        if keys is not None:
            keys = list(map(checked_key, as_list(keys)))
        self._optimizers.change(name, hyperparameters, keys)

    def set_updater(self, fn: Callable[[Any, Tensor, Tensor], object]) -> None:
        """Have a function take the sums of later pushes, in place of an optimizer.

        Args:
            fn: Is called as `fn(key, summed, stored)`, and changes `stored` in place.

        Raises:
            PacelineError: The store is of a `dist` type.
        """
        if self.type not in IN_PROCESS_TYPES or not self._client.embedded:
            raise PacelineError(
                f"A {self.type} store runs no code of its clients. Use set_optimizer, with a rule of "
                "`paceline server --rules MODULE` if none of torch.optim's will do."
            )
        if not callable(fn):
            raise TypeError(f"An updater is a function of (key, summed, stored), not {type(fn).__name__}.")
        self._client.embedded.custom_rules[UPDATER_RULE] = fn
        self._optimizers.change(UPDATER_RULE, {}, None)

    def set_gradient_compression(self, compression_params: Mapping[str, Any] | None) -> None:
        """Compress this worker's later dense pushes of floats.

        Args:
            compression_params: `{"type": "2bit", "threshold": 0.5}`, `{"type": "fp16"}`, `{"type": "bf16"}`,
                or None for no compression. None drops the residuals, and other settings keep them.
        """
        if compression_params is None:
            self._compressor = None
            return
        compressor = PushCompressor(compression_params)
        if self._compressor:
            compressor.residuals = self._compressor.residuals
        self._compressor = compressor

    def read_state(self, key: Any) -> State:
        """Read a key's optimizer state, after the rounds that this worker has pushed to.

        Args:
            key: One key.

        Returns:
            A copy of the state.
        """
        return pieces.read_state(self._client, self._keys.find(key))

    def write_state(self, key: Any, state: State | None, value: Tensor | None = None) -> None:
        """Set a key's optimizer state.

        Args:
            key: One key.
            state: As `read_state` gives it, or None to clear it.
            value: A new value for the key. By default it keeps its value.
        """
        entry = self._keys.find(key)
        if value is not None:
            value = checked_value(entry, value, may_be_sparse=False)
        self.load_pieces([pieces.whole_piece(entry, state or State(None, 0, []), value)])

    def barrier(self) -> None:
        """Wait for all workers that have not left. The servers then have all of their earlier pushes.

        Raises:
            PeerError: A worker has died or failed.
            TimeoutError: A worker did not arrive in time. This worker still counts as having arrived.
        """
        self._client.run(
            StoreCall(self._client, "barrier", self._client.to_all(Barrier()), writes=RULE_VARIABLES)
        )

    def close(self) -> None:
        """Deliver this worker's pushes, and leave: rounds go on without it. Pulls that still wait fail.

        The end of a `with` block, garbage collection and the exit of the process do this too.
        """
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._client.close(error)

    def __reduce__(self) -> Any:
        raise TypeError("A KVStore stays in its process. Create one in each.")

    def __repr__(self) -> str:
        return f"KVStore({self.type!r}, rank={self.rank}, num_workers={self.num_workers})"

    def _by_key(self, key: Any, value: Any, may_be_sparse: bool) -> TensorsByKey:
        """A call's checked tensors. A key that is repeated gets those of all its occurrences."""
        tensors: TensorsByKey = {}
        for given_key, given_value in zip_keys(key, value):
            entry = self._keys.find(given_key)
            values = tensors.setdefault(entry, [])
            for tensor in per_device(given_value):
                values.append(checked_value(entry, tensor, may_be_sparse))
        return tensors

    def _outputs_by_key(self, key: Any, out: Any) -> TensorsByKey:
        return checked_outputs(self._by_key(key, out, may_be_sparse=False))

    def _new_outputs(self, key: Any) -> Any:
        outs = [new_tensor(entry.shape, entry.dtype) for entry in map(self._keys.find, as_list(key))]
        return outs if is_list(key) else outs[0]

    def _check_push(self, pushes: TensorsByKey, priority: int) -> None:
        check_priority(priority)
        for entry in pushes:
            if self.type == "dist_async" and not self._optimizers.of(entry.key):
                self._require_server_rule(entry.key)
            if not entry.dtype.is_floating_point:
                rule = self._optimizers.of(entry.key)
                if rule and is_built_in(rule.name):
                    raise TypeError(f"{rule.name} cannot update key {entry.key!r}, which is {entry.spec}.")

    def _require_server_rule(self, key: Key) -> None:
        """Raise unless another worker has set an optimizer for this key."""
        if self._server_rules.get(key, self._server_rules.get(None)):
            return
        _, rules = self._keys.fetch([])
        self._server_rules = dict(rules)
        if not self._server_rules.get(key, self._server_rules.get(None)):
            raise PacelineError(NO_OPTIMIZER)

    def _run_pull(
        self,
        name: str,
        builder: RequestBuilder,
        variables: list[str],
        also_pushes: bool,
        priority: int,
        out: Any,
        async_op: bool,
    ) -> Any:
        """Make the call that pulls the keys of these variables, and return what the user gets."""
        writes = variables if also_pushes else ()
        reads = RULE_VARIABLES if writes else ()
        outputs = as_list(out)
        finish = builder.copy_outputs
        call = StoreCall(
            self._client, name, builder.requests, writes, reads, variables, priority, outputs, finish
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
    return store._keys.fetch_table(name)


def _initial_values(key: Any, value: Any) -> dict[Key, Tensor]:
    """The dense first value of each key of an `init`: that of its first device."""
    values: dict[Key, Tensor] = {}
    for given_key, given_value in zip_keys(key, value):
        checked = checked_key(given_key)
        if checked in values:
            raise ValueError(f"Key {checked!r} is initialised twice.")
        first = per_device(given_value)[0]
        if not hasattr(first, "to_dense"):
            raise TypeError(f"Key {checked!r} needs a tensor, not {type(first).__name__}.")
        values[checked] = first.to_dense()
    return values
