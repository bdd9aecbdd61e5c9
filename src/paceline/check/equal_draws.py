"""Makes the draws in a loop's body the same on any number of workers, so that the runs can be compared.

- Draws for the whole batch are seeded as in a job of several ranks, in a job of one too.
- A draw with a row for each sample seeds each row from the sample's place in the joint batch.
- Dropout keeps everything, and `randperm` leaves a share in order.

Any other draw for each sample is recorded, so that the report can name it as a possible cause.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Generator, Tensor

from paceline import gpu, job
from paceline.check.records import DrawRecord
from paceline.executor.data.share import ShareContext
from paceline.executor.draws import functions, kernels
from paceline.executor.draws.interception import intercepting_draws
from paceline.executor.draws.seeds import SEEDS, Shape
from paceline.kernels import overrides
from paceline.kernels.overrides import Kernel
from paceline.rng import STREAMS
from paceline.util.callsite import caller

_MAX_REDRAWN = 10**8  # Numbers. NumPy draws a whole share for each sample's row.


class EqualDraws:
    """The replacements that do so. `write` stores a record."""

    def __init__(self, write: Callable[[object], None]) -> None:
        self._write = write
        self._devices = ["CPU", "CUDA"] if gpu.count() else ["CPU"]
        self._iterations = 0
        self._open_loops = 0
        self._context = ShareContext()  # Of the latest share.
        self._is_loading = False
        self._was_for_batch = False  # The latest draw.
        self._counts: Counter[str] = Counter()  # The iteration's draws, by line.
        self._recorded: set[tuple[str, Shape | None]] = set()
        self._body = contextlib.ExitStack()
        self._dropout = contextlib.ExitStack()

    def install(self, stack: contextlib.ExitStack) -> None:
        """Replace the kernels and functions. The executor's own come in front, and see each draw first."""
        replacements: dict[str, Kernel] = {
            name: functools.partial(self._draw_torch, name) for name in kernels.KERNELS
        }
        replacements["randperm.generator_out"] = self._permute
        for device in self._devices:
            stack.enter_context(overrides.replaced(replacements, device))
        functions.draw_numpy = functools.partial(self._draw_numpy, functions.draw_numpy)
        SEEDS.choose = functools.partial(self._choose, SEEDS.choose)  # type: ignore[method-assign]
        stack.enter_context(intercepting_draws(on_cuda="CUDA" in self._devices))

    def turn_dropout_off(self) -> None:
        """Put our kernel in front of the executor's fast one, which may be registered anew at any step."""
        self._dropout.close()
        for device in self._devices:
            self._dropout.enter_context(overrides.replaced({"bernoulli_.float": self._keep_all}, device))
        if "CUDA" in self._devices:
            self._dropout.enter_context(overrides.replaced({"native_dropout": _drop_nothing}, "CUDA"))

    @contextlib.contextmanager
    def in_loop(self) -> Iterator[None]:
        """Around a loop over `batches`. When it ends, the body of the loop around it goes on."""
        outer = self._context
        self._open_loops += 1
        try:
            yield
        finally:
            self._open_loops -= 1
            self.end_iteration()
            self._is_loading = False
            if self._open_loops:
                self.begin_iteration(outer)

    def begin_iteration(self, context: ShareContext) -> None:
        """Before a loop's body. A job of one leaves the common streams as several ranks do."""
        if job.world_size() == 1:
            self._body.enter_context(STREAMS.own(job.group()))
        self._iterations += 1
        self._context = context
        self._is_loading = False
        self._counts.clear()
        STREAMS.begin_iteration(context.samples)
        STREAMS.set_iteration(self._iterations)

    def end_iteration(self) -> None:
        """Before a loop gets its next batch."""
        self._body.close()
        self._is_loading = True

    def _draw_torch(self, name: str, original: Kernel, *arguments: Any, **options: Any) -> Any:
        if kernels.has_generator(name, arguments, options) or not self._is_in_unseeded_body("torch"):
            return original(*arguments, **options)
        tensor = next(argument for argument in arguments if isinstance(argument, Tensor))
        seeds = self._row_seeds(tuple(tensor.shape))
        if not seeds or (name in ("multinomial", "_sample_dirichlet") and tensor.dim() == 1):
            self._record(None)
            return original(*arguments, **options)
        rows = [
            original(
                *(_row(argument, index, tensor) for argument in arguments),
                **options | {"generator": Generator(tensor.device).manual_seed(seed)},
            )
            for index, seed in enumerate(seeds)
        ]
        return tensor if name.partition(".")[0].endswith("_") else torch.cat(rows)

    def _draw_numpy(self, draw: Callable[..., Any], function: Any, *arguments: Any, **options: Any) -> Any:
        """The first row of a draw does not depend on how many follow, unless it has a mean for each."""
        drawn = draw(function, *arguments, **options)
        if self._was_for_batch or not self._is_in_unseeded_body("numpy"):
            return drawn
        seeds = self._row_seeds(np.shape(drawn)) if isinstance(drawn, np.ndarray) else []
        arrays = [each for each in (*arguments, *options.values()) if isinstance(each, np.ndarray | Tensor)]
        has_rows = any(each.shape[:1] == (len(seeds),) for each in arrays)
        if not seeds or has_rows or drawn.size * len(seeds) > _MAX_REDRAWN:
            self._record(None)
            return drawn
        draws = (getattr(np.random.RandomState(seed), function.name) for seed in seeds)
        return np.stack([each(*arguments, **options)[0] for each in draws])

    def _choose(self, choose: Callable[..., int | None], library: str, *arguments: Any) -> int | None:
        seed = choose(library, *arguments)
        self._was_for_batch = seed is not None
        if seed is None and library == "random" and self._is_in_unseeded_body(library):
            self._record(None)
        return seed

    def _permute(self, original: Kernel, count: int, *, generator: Any = None, out: Tensor) -> Tensor:
        if generator is None and STREAMS.is_in_body():
            if count == self._context.samples:
                return out.resize_(count).copy_(torch.arange(count, device=out.device))
            generator = Generator(out.device).manual_seed(self._next_seed())
            self._record((count,))
        return original(count, generator=generator, out=out)

    def _keep_all(self, original: Kernel, mask: Tensor, p: float = 0.5, generator: Any = None) -> Tensor:
        """Dropout divides its mask by `p`."""
        if generator is not None or self._is_loading or torch.utils.data.get_worker_info():
            return original(mask, p, generator=generator)
        return mask.fill_(p if mask.is_floating_point() else p >= 0.5)

    def _is_in_unseeded_body(self, library: str) -> bool:
        """Where the script has seeded, it may rely on drawing the same numbers twice."""
        if not STREAMS.is_in_body():
            return False
        if SEEDS.is_seeded(library):
            self._record(None)
            return False
        return True

    def _row_seeds(self, shape: Shape) -> list[int]:
        """A seed for each sample of the share, or none if the draw has not one row for each."""
        context = self._context
        seed = self._next_seed()
        if not context.samples or shape[:1] != (context.samples,):
            return []
        if not context.is_filler:
            self._record(shape[1:])
        rank = job.rank()
        start = sum(filter(None, context.sizes[:rank]))
        places = context.placement.shares[rank] if context.placement else range(start, start + shape[0])
        return [xxhash.xxh32_intdigest(f"{seed} {place}".encode()) for place in places]

    def _next_seed(self) -> int:
        line = caller()
        self._counts[line] += 1
        return xxhash.xxh32_intdigest(f"{self._iterations} {self._counts[line]} {line}".encode())

    def _record(self, sample_shape: Shape | None) -> None:
        key = (caller(), sample_shape)
        if key not in self._recorded:
            self._recorded.add(key)
            self._write(DrawRecord(*key))


def _row(argument: Any, index: int, like: Tensor) -> Any:
    """One sample's part of a kernel's argument. One that is broadcast over the samples stays whole."""
    has_rows = isinstance(argument, Tensor) and argument.dim() == like.dim() and len(argument) == len(like)
    return argument[index : index + 1] if has_rows else argument


def _drop_nothing(_original: Kernel, tensor: Tensor, _p: float, _train: bool | None) -> tuple[Tensor, Tensor]:
    return tensor.clone(), torch.ones_like(tensor, dtype=torch.bool)
