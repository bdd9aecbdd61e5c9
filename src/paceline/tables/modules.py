"""`Embedding`, `EmbeddingBag` and `EmbeddingDict`."""

import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, cast

import msgspec
import torch
from torch import Tensor, nn

from paceline.kernels.dtypes import dtype_name
from paceline.kvstore import KVStore
from paceline.store import protocol
from paceline.store.server.table_shard import check_form
from paceline.tables import default_store, inputs, lookup
from paceline.tables.autograd import spread
from paceline.tables.inputs import Inputs
from paceline.tables.saving import SavableTable
from paceline.tables.table import Table, checked_rule, step
from paceline.wire.keys import checked_key


def _eagerly(method: Callable[..., Any]) -> Any:
    """Keep `torch.compile` out, without importing it."""

    @functools.wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        return (torch.compiler.disable(method) if torch.compiler.is_compiling() else method)(*args, **kwargs)

    return run


class TableModule(SavableTable):
    """Rows of `dim` values for any int64 ids, which live in a store and are updated there.

    Args:
        name: Modules of one name on one `store` have the same rows.
        optimizer: "sgd", "adagrad", "rowwise_adagrad", "adam", "adamw" or "rmsprop", with `torch.optim`'s
            `hyperparameters`. Only rows that have a gradient are updated.
        seed: A new row depends on this and its id alone. Its values are uniform within +-`init_scale`.
        max_rows: Past this many, the rows that were used least recently are evicted.
        min_count: An id gets a row once training has seen it this often.
        store: By default a synchronous one of the job's, and then all ranks make the table together.
    """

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
        if not isinstance(init_scale, numbers.Real) or not 0 <= init_scale < math.inf:
            raise ValueError(f"init_scale must be a number that is not negative, not {init_scale!r}.")
        self.name, self.dim, self.dtype = (
            str(checked_key(name)),
            _whole("dim", dim, 1, protocol.MAX_WIDTH),
            dtype,
        )
        limit = None if max_rows is None else _whole("max_rows", max_rows, 1, 2**63 - 1)
        seed = (_whole("seed", seed, -(2**63), 2**64 - 1) + 2**63) % 2**64 - 2**63
        growth = protocol.TableOptions(
            seed, float(init_scale), limit, _whole("min_count", min_count, 1, protocol.MAX_COUNT)
        )
        check_form(form := protocol.TensorSpec(dtype_name(dtype), (self.dim,), growth))
        place = default_store.at_home if store is None else functools.partial(default_store.declared, store)
        self._table = place(self.name, form, checked_rule(optimizer, hyperparameters, None))
        self.requires_grad = True

    @classmethod
    def open(cls, name: str, store: KVStore, **options: Any) -> Self:
        """Read a table that the store's servers hold, whoever trains it. Look-ups change nothing."""
        form, rule = store._keys.table(name)
        seed, scale, max_rows, min_count = msgspec.structs.astuple(cast(protocol.TableOptions, form.growth))
        options |= {"seed": seed, "init_scale": scale, "max_rows": max_rows, "min_count": min_count}
        if rule and "optimizer" not in options:  # A reader's checkpoint names the trainers' optimizer.
            options = {"optimizer": rule.name, **rule.settings, **options}
        table = cls(name, form.shape[0], dtype=getattr(torch, form.dtype), store=store, **options)
        return table.requires_grad_(False).eval()

    @property
    def embedding_dim(self) -> int:
        return self.dim

    @functools.cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        """For `torch.optim.lr_scheduler`: its one group has this table's hyperparameters."""
        return TableOptimizer(self._table)

    def set_optimizer(self, name: str | None = None, **hyperparameters: Any) -> None:
        """Change these hyperparameters. Another optimizer starts with its defaults and no state."""
        before = self._table.rule()
        self._table.set_rule(checked_rule(before.name if name is None else name, hyperparameters, before))

    def step(self) -> None:
        """Apply and clear the gradient. In a sync store all workers call this, and theirs are summed."""
        step([self._table])

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._table.gradients.clear()

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """A frozen table takes no gradient and no new row."""
        self.requires_grad = requires_grad
        return self

    @_eagerly
    def prefetch(self, input: Any, *_: Any, **__: Any) -> None:
        """Start to fetch the rows of a later call with the same ids."""
        lookup.prefetch([(self._table, inputs.of_ids(input).ids)])

    def extra_repr(self) -> str:
        return f"{self.name!r}, {self.dim}, optimizer={self._table.rule().name!r}"

    def __getstate__(self) -> Any:
        raise TypeError(
            f"The rows of table {self.name!r} are in a store, so it cannot be copied or pickled. Use "
            "state_dict(), export() or paceline.save."
        )

    def _inputs(self, *args: Any, **kwargs: Any) -> Inputs:
        raise NotImplementedError


class Embedding(TableModule):
    __doc__ = TableModule.__doc__

    @_eagerly
    def forward(self, input: Any) -> Any:
        """A row for each id of a tensor of any shape, or of a `Ragged`."""
        return _look_up([(self, self._inputs(input))])[0]

    def _inputs(self, input: Any) -> Inputs:
        return inputs.of_ids(input)


class EmbeddingBag(TableModule):
    """The "sum" or "mean" of each bag's rows; zeros for an empty one. Other arguments are `Embedding`'s."""

    def __init__(
        self, name: str, dim: int, *, mode: str = "mean", include_last_offset: bool = False, **options: Any
    ) -> None:
        if mode not in ("sum", "mean"):
            raise ValueError(f'mode must be "sum" or "mean", not {mode!r}.')
        super().__init__(name, dim, **options)
        self.mode, self.include_last_offset = mode, include_last_offset

    @_eagerly
    def forward(self, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> Any:
        """As `torch.nn.EmbeddingBag`. Of a `Ragged`, the innermost sequences are the bags."""
        return _look_up([(self, self._inputs(input, offsets, per_sample_weights))])[0]

    def _inputs(self, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> Inputs:
        return inputs.of_bags(
            input, offsets, per_sample_weights, self.mode == "mean", self.include_last_offset
        )


class EmbeddingDict(nn.ModuleDict):
    """Tables by feature, which travel together. An input is its table's argument, or a tuple of them."""

    @_eagerly
    def forward(self, features: Mapping[str, Any]) -> dict[str, Any]:
        wanted = [(table, table._inputs(*given)) for table, given in self._paired(features)]
        return dict(zip(features, _look_up(wanted), strict=True))

    @_eagerly
    def prefetch(self, features: Mapping[str, Any]) -> None:
        lookup.prefetch([(t._table, inputs.of_ids(given[0]).ids) for t, given in self._paired(features)])

    def step(self) -> None:
        step(tables_in(self))

    def zero_grad(self, set_to_none: bool = True) -> None:
        for table in tables_in(self):
            table.gradients.clear()

    def _paired(self, features: Mapping[str, Any]) -> list[tuple[TableModule, tuple]]:
        if not isinstance(features, Mapping):
            raise TypeError(
                f"An EmbeddingDict takes a dict of inputs by feature, not {type(features).__name__}."
            )
        paired = []
        for name, given in features.items():
            if not isinstance(table := self._modules.get(name), TableModule):
                raise KeyError(f"There is no table for feature {name!r}. There are {', '.join(self)}.")
            paired.append((table, given if isinstance(given, tuple) else (given,)))
        return paired


class TableOptimizer(torch.optim.Optimizer):
    _opt_called = (
        True  # A scheduler warns unless it sees a step, and an executor's does not come through here.
    )

    def __init__(self, table: Table) -> None:
        table.group["params"] = [torch.empty(0)]
        super().__init__([table.group], dict(table.rule().settings))
        self._table = table

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        step([self._table])

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._table.gradients.clear()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._table.group.update(state_dict["param_groups"][0], params=self._table.group["params"])


def tables_in(model: nn.Module) -> list[Table]:
    return [module._table for module in model.modules() if isinstance(module, TableModule)]


def _look_up(wanted: Sequence[tuple[TableModule, Inputs]]) -> list[Tensor]:
    asked = [
        (module._table, given.ids, module.training and module.requires_grad and not module._table.admits_late)
        for module, given in wanted
    ]
    return [
        spread(module._table, reading, given, module.requires_grad, module.training)
        for (module, given), reading in zip(wanted, lookup.read(asked), strict=True)
    ]


def _whole(name: str, value: Any, least: int, most: int) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, not {value!r}.")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}.")
    return int(value)
