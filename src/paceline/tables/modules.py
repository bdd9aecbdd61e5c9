"""`Embedding`, `EmbeddingBag` and `EmbeddingDict`."""

import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from paceline._torch.training.optim import mark_stepped
from paceline.kernels.dtypes import dtype_name
from paceline.store import protocol
from paceline.store.api import KVStore, find_table
from paceline.store.layout import check_table_spec
from paceline.tables import default_store, inputs, lookup
from paceline.tables.autograd import make_output
from paceline.tables.inputs import LookupInput
from paceline.tables.saving import SavableTable
from paceline.tables.table import Table, checked_rule, step
from paceline.util.current_watcher import declare_like, unwatched
from paceline.values.ragged import Ragged
from paceline.wire.keys import checked_key


def _never_compiled(method: Callable[..., Any]) -> Any:
    """Like `torch.compiler.disable`, without importing the compiler."""

    @functools.wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        eager = torch.compiler.disable(method) if torch.compiler.is_compiling() else method
        return eager(*args, **kwargs)

    return run


class TableModule(SavableTable):
    """What `Embedding` and `EmbeddingBag` have in common. The arguments are those of `Embedding`."""

    name: str
    dim: int
    requires_grad: bool

    def __init__(
        self,
        name: str,
        dim: int,
        *,
        optimizer: str = "adagrad",
        seed: int = 0,
        max_rows: int | None = None,
        min_count: int = 1,
        dtype: torch.dtype = torch.float32,
        store: KVStore | None = None,
        init_scale: float = 0.05,
        **hyperparameters: Any,
    ) -> None:
        super().__init__()
        if not isinstance(name, str):
            raise TypeError(f"A table's name is a string, not {name!r}. It takes no number of rows.")
        if not isinstance(store, KVStore | None):
            raise TypeError(f"store must come from paceline.kvstore.create, not be {store!r}.")
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}.")
        self.name = str(checked_key(name))
        self.dim = _checked_int("dim", dim, 1, protocol.MAX_WIDTH)
        self.dtype = dtype
        self.requires_grad = True
        options = _checked_options(seed, init_scale, max_rows, min_count)
        spec = protocol.TensorSpec(dtype_name(dtype), (self.dim,), options)
        check_table_spec(spec)
        rule = checked_rule(optimizer, hyperparameters, None)
        if store is None:
            self._table = default_store.make_table(self.name, spec, rule)
        else:
            self._table = Table(store, self.name, spec, rule)

    @classmethod
    def open(cls, name: str, store: KVStore, **options: Any) -> Self:
        """Read a table that the store's servers hold, whoever trains it.

        Args:
            name: The name that its trainers gave it.
            store: A store on the same servers.
            **options: Further arguments of the class, such as a bag's `mode`.

        Returns:
            A frozen module in eval mode, whose look-ups change nothing.

        Raises:
            KeyError: The servers hold no such table.
        """
        spec, rule = find_table(store, name)
        stored = spec.table_options
        assert stored is not None
        options |= {
            "seed": stored.seed,
            "init_scale": stored.scale,
            "max_rows": stored.max_rows,
            "min_count": stored.min_count,
        }
        if rule and "optimizer" not in options:  # A reader's checkpoint names the trainers' optimizer.
            options = {"optimizer": rule.name, **rule.settings, **options}
        module = cls(name, spec.shape[0], dtype=getattr(torch, spec.dtype), store=store, **options)
        return module.requires_grad_(False).eval()

    @property
    def embedding_dim(self) -> int:
        """`dim`, under the name that `torch.nn.Embedding` gives it."""
        return self.dim

    @functools.cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        """An optimizer for `torch.optim.lr_scheduler`, whose one group has this table's hyperparameters."""
        return TableOptimizer(self._table)

    def set_optimizer(self, name: str | None = None, **hyperparameters: Any) -> None:
        """Change the optimizer or its hyperparameters.

        Args:
            name: Another optimizer, which starts with its defaults and no state. By default it stays.
            **hyperparameters: Those that change.

        Raises:
            TypeError, ValueError: There is no such optimizer, or it takes no such hyperparameters.
        """
        before = self._table.rule()
        self._table.set_rule(checked_rule(before.name if name is None else name, hyperparameters, before))

    def step(self) -> None:
        """Apply and clear the gradient. In a sync store all workers call this, and theirs are summed."""
        step([self._table])

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradient. `set_to_none` makes no difference."""
        self._table.gradients.clear()

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze the table, and return it. A frozen one takes no gradient and no new row."""
        self.requires_grad = requires_grad
        return self

    @_never_compiled
    def prefetch(self, input: Any, *_: Any, **__: Any) -> None:
        """Start to fetch the rows of a later call with the same ids. It takes that call's arguments."""
        lookup.prefetch([(self._table, inputs.of_ids(input).ids)])

    def extra_repr(self) -> str:
        """What `print(model)` shows of the table."""
        return f"{self.name!r}, {self.dim}, optimizer={self._table.rule().name!r}"

    def __getstate__(self) -> Any:
        raise TypeError(
            f"The rows of table {self.name!r} are in a store, so it cannot be copied or pickled. Use "
            "state_dict(), export() or paceline.save."
        )

    def _checked_input(self, *args: Any, **kwargs: Any) -> LookupInput:
        """Takes the arguments of `forward`."""
        raise NotImplementedError


class Embedding(TableModule):
    """An embedding table for any int64 ids, whose rows live in a store and are updated there.

    Args:
        name: Modules of one name on one `store` have the same rows.
        dim: How many values a row has.
        optimizer: "sgd", "adagrad", "rowwise_adagrad", "adam", "adamw" or "rmsprop". Only rows that have a
            gradient are updated.
        seed: A new row depends on this and its id alone.
        max_rows: Past this many, the rows that were used least recently are evicted.
        min_count: An id gets a row once training has seen it this often.
        dtype: That of the rows: float32, float64, float16 or bfloat16.
        store: By default a synchronous one of the job's, and then all ranks make the table together.
        init_scale: A new row's values are uniform within plus and minus this.
        **hyperparameters: The optimizer's, as `torch.optim` names them.

    Raises:
        TypeError, ValueError: An argument is wrong.
        MismatchError: Another rank, or the store, has a different table.
    """

    @_never_compiled
    def forward(self, input: Any) -> Any:
        """Look up a row for each id.

        Args:
            input: Integer ids, as a tensor of any shape or a `Ragged`.

        Returns:
            The same with a last dimension of `dim`, on the device of the ids.

        Raises:
            TypeError: The ids are not of that kind.
        """
        return _look_up([(self, (input,))])[0]

    def _checked_input(self, input: Any) -> LookupInput:
        return inputs.of_ids(input)


class EmbeddingBag(TableModule):
    """An `Embedding` that pools the rows of each bag of ids. An empty bag gives zeros.

    Args:
        name: As for `Embedding`.
        dim: How many values a row has.
        mode: "sum" or "mean".
        include_last_offset: Whether `offsets` end with the number of ids.
        **options: Those of `Embedding`.
    """

    def __init__(
        self, name: str, dim: int, *, mode: str = "mean", include_last_offset: bool = False, **options: Any
    ) -> None:
        if mode not in ("sum", "mean"):
            raise ValueError(f'mode must be "sum" or "mean", not {mode!r}.')
        super().__init__(name, dim, **options)
        self.mode = mode
        self.include_last_offset = include_last_offset

    @_never_compiled
    def forward(self, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> Any:
        """Pool each bag's rows, as `torch.nn.EmbeddingBag` does.

        Args:
            input: A vector of ids with `offsets`, a matrix with a bag in each row, or a `Ragged` whose
                innermost sequences are the bags.
            offsets: Where each bag starts in a vector.
            per_sample_weights: With mode "sum", a factor for each id.

        Returns:
            A row for each bag: a matrix, or a `Ragged` of the outer levels.

        Raises:
            TypeError, ValueError: The arguments do not make bags.
        """
        return _look_up([(self, (input, offsets, per_sample_weights))])[0]

    def _checked_input(self, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> LookupInput:
        is_mean = self.mode == "mean"
        return inputs.of_bags(input, offsets, per_sample_weights, is_mean, self.include_last_offset)


class EmbeddingDict(nn.ModuleDict):
    """Tables by feature, whose requests travel together: one to each server for all of them."""

    @_never_compiled
    def forward(self, features: Mapping[str, Any]) -> dict[str, Any]:
        """Call the tables of these features.

        Args:
            features: For each feature its table's argument, or a tuple of its arguments.

        Returns:
            Each feature's output.

        Raises:
            KeyError: A feature has no table.
        """
        return dict(zip(features, _look_up(self._arguments(features)), strict=True))

    @_never_compiled
    def prefetch(self, features: Mapping[str, Any]) -> None:
        """Start to fetch the rows of a later call with the same features."""
        wanted = [(module._table, inputs.of_ids(given[0]).ids) for module, given in self._arguments(features)]
        lookup.prefetch(wanted)

    def step(self) -> None:
        """Each table's `step`, in one call to each store."""
        step(tables_in(self))

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop each table's gradient."""
        for table in tables_in(self):
            table.gradients.clear()

    def _arguments(self, features: Mapping[str, Any]) -> list[tuple[TableModule, tuple]]:
        """Each feature's module, with the arguments for it."""
        if not isinstance(features, Mapping):
            raise TypeError(
                f"An EmbeddingDict takes a dict of inputs by feature, not {type(features).__name__}."
            )
        pairs = []
        for name, given in features.items():
            module = self[name] if name in self else None  # noqa: SIM401 (a `ModuleDict` has no `get`)
            if not isinstance(module, TableModule):
                raise KeyError(f"There is no table for feature {name!r}. There are {', '.join(self)}.")
            pairs.append((module, given if isinstance(given, tuple) else (given,)))
        return pairs


class TableOptimizer(torch.optim.Optimizer):
    """Shows a table's hyperparameters as a `torch.optim` optimizer's, so that a scheduler can change them."""

    def __init__(self, table: Table) -> None:
        table.param_group["params"] = [torch.empty(0)]
        super().__init__([table.param_group], dict(table.rule().settings))
        self._table = table
        mark_stepped(self)  # A scheduler warns unless it sees a step, and an executor's does not come here.

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """The table's `step`."""
        step([self._table])

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the table's gradient."""
        self._table.gradients.clear()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the saved hyperparameters. The optimizer's state is saved with the table."""
        group = self._table.param_group
        group.update(state_dict["param_groups"][0], params=group["params"])


def tables_in(model: nn.Module) -> list[Table]:
    """The tables of a model and of all its submodules."""
    return [module._table for module in model.modules() if isinstance(module, TableModule)]


def _look_up(calls: Sequence[tuple[TableModule, tuple]]) -> list[Any]:
    """The outputs of these modules for these arguments. To a watched step, each has the rows of its ids."""
    with unwatched():
        outputs = _look_up_checked([(module, module._checked_input(*given)) for module, given in calls])
    for output, (_, given) in zip(outputs, calls, strict=True):
        declare_like(_values_of(output), _rows_source(output, *given))
    return outputs


def _rows_source(
    output: Tensor | Ragged, ids: Tensor | Ragged, offsets: Tensor | None = None, *_: Any
) -> Tensor:
    """The argument that has the output's rows: bags have those of their offsets."""
    if isinstance(ids, Ragged) and isinstance(output, Tensor):
        return ids.levels[0]
    return offsets if isinstance(offsets, Tensor) else _values_of(ids)


def _values_of(value: Tensor | Ragged) -> Tensor:
    return value.values if isinstance(value, Ragged) else value


def _look_up_checked(calls: Sequence[tuple[TableModule, LookupInput]]) -> list[Any]:
    wanted = []
    for module, given in calls:
        table = module._table
        admits = module.training and module.requires_grad and not table.admits_at_step
        wanted.append((table, given.ids, admits))
    return [
        make_output(module._table, found, given, module.requires_grad, module.training)
        for (module, given), found in zip(calls, lookup.read(wanted), strict=True)
    ]


def _checked_options(seed: Any, init_scale: Any, max_rows: Any, min_count: Any) -> protocol.TableOptions:
    if not isinstance(init_scale, numbers.Real) or not 0 <= float(init_scale) < math.inf:
        raise ValueError(f"init_scale must be a number that is not negative, not {init_scale!r}.")
    if max_rows is not None:
        max_rows = _checked_int("max_rows", max_rows, 1, 2**63 - 1)
    seed = _checked_int("seed", seed, -(2**63), 2**64 - 1)
    signed_seed = (seed + 2**63) % 2**64 - 2**63
    min_count = _checked_int("min_count", min_count, 1, protocol.MAX_COUNT)
    return protocol.TableOptions(signed_seed, float(init_scale), max_rows, min_count)


def _checked_int(name: str, value: Any, minimum: int, maximum: int) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, not {value!r}.")
    if not minimum <= int(value) <= maximum:
        raise ValueError(f"{name} must be from {minimum} to {maximum}, not {value}.")
    return int(value)
