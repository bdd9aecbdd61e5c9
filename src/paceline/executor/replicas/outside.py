"""Finds parameters and modules that take part in training, and that no executor was given.

Having a gradient is no fault. A teacher, a GAN's other network and an input have one too. So:

1. Before another optimizer first steps a parameter that an executor's loss has reached, ranks compare its
   gradient.
2. Such parameters, and any tensor that an optimizer steps on two batches, are compared at each step from then
   on. A tensor that only some ranks have, or that started out different, is a rank's own and is left alone.
3. A module that a watched step calls on the share on all ranks, such as a teacher or a criterion, is compared
   at each step as the model is.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from paceline import job
from paceline._torch.training import autograd
from paceline.collectives.group import Group
from paceline.collectives.objects import gather_json
from paceline.errors import MismatchError, PacelineError
from paceline.executor.config import ExecutorConfig
from paceline.executor.data import attribution
from paceline.executor.optimizers import StepHook, parameters_of
from paceline.executor.replicas import comparison
from paceline.executor.replicas.broadcast import is_strided
from paceline.executor.replicas.digests import digest_of
from paceline.util import callsite

_REMEDY = (
    "Give its optimizer to the executor, as in ParallelExecutor(model, [optimizer, other]), or to a second "
    "executor that gets its loss."
)

_configs: list[ExecutorConfig] = []  # Of all open executors.


class _Sighting(NamedTuple):
    """A tensor as it was when it was first seen."""

    name: str
    digest: str
    losses: int  # How many the executor had been given by then.


class OutsideParameters:
    """The outside parameters that one executor has come across. With `exact=False` it looks for none.

    Attributes:
        replicated: Those that all ranks have, and that must stay equal, by name.
        modules: The modules of rule 3, by name. Their parameters are among the `replicated`.
        has_candidates: Whether this rank has seen new ones, for `adopt_candidates`.
    """

    def __init__(self, config: ExecutorConfig, group: Group, stack: ExitStack) -> None:
        self._model = config.model
        self._group = group
        self._is_on = config.exact and group.size > 1
        self.replicated: dict[str, Tensor] = {}
        self.modules: dict[str, nn.Module] = {}
        self.has_candidates = False
        self._new_modules: dict[str, nn.Module] = {}
        self._candidates: dict[str, tuple[Tensor, str]] = {}
        self._losses = 0
        self._reached = WeakIdKeyDictionary()  # By a loss, and not yet stepped by an optimizer.
        self._seen = WeakIdKeyDictionary()  # A `_Sighting` for each tensor, or None once it is a candidate.
        _configs.append(config)
        stack.callback(_forget, config)
        if self._is_on:
            stack.enter_context(register_optimizer_step_pre_hook(StepHook(self._before_optimizer_step)))

    def note_loss(self, loss: Tensor) -> None:
        """Look for the parameters that a loss reaches: for the first loss, and ever more seldom."""
        self._losses += 1
        if self._losses.bit_count() > 1 or not self._is_on:
            return
        leaves = (getattr(node, "variable", None) for node in autograd.nodes_between([loss]))
        owned = _owned_parameters()
        new = [p for p in leaves if isinstance(p, nn.Parameter) and p not in owned and p not in self._seen]
        names = _names_in_program(self._model) if new else {}
        for parameter in filter(is_strided, new):
            self._reached[parameter] = None
            if parameter in names:
                self._propose(parameter, _Sighting(names[parameter], digest_of(parameter), self._losses))

    def note_modules(self, called: Iterable[nn.Module]) -> None:
        """Look for outside modules with parameters or buffers among those that a watched step has called."""
        if not self._is_on:
            return
        known = [*self.modules.values(), *(each for config in _configs for each in config.model.modules())]
        ids = set(map(id, known))
        new = [module for module in called if id(module) not in ids and _has_state(module)]
        if not new:
            return
        names = {
            id(each): name
            for variable, module in _modules_in_program()
            for name, each in module.named_modules(prefix=variable)
        }
        for number, module in enumerate(new, len(self.modules)):
            self._new_modules[names.get(id(module), f"<{type(module).__name__} number {number}>")] = module
        self.has_candidates = True

    def adopt_candidates(self) -> None:
        """Keep the candidates that were the same on all ranks when they were first seen. All ranks call it.

        Raises:
            MismatchError: One of them differs by now.
        """
        candidates, self._candidates = self._candidates, {}
        self.has_candidates = False
        self._adopt_modules()
        by_rank = gather_json(self._group, {name: digest for name, (_, digest) in candidates.items()})
        for name, digest in by_rank[0].items():
            if all(each.get(name) == digest for each in by_rank):
                self.replicated[name], _ = candidates[name]
        self.require_equal()

    def require_equal(self) -> None:
        """Raise a `MismatchError` on all ranks if one of the `replicated` differs."""
        if self.replicated:
            advice = (
                f"No executor was given it, and it has changed before {callsite.caller()}. Load and change "
                "it alike on all ranks, and copy the model only after making the executor. Or is it trained? "
                f"{_REMEDY}"
            )
            comparison.require_equal(self.replicated, self._group, "The parameter", advice)

    def _adopt_modules(self) -> None:
        modules, self._new_modules = self._new_modules, {}
        by_rank = gather_json(self._group, list(modules))
        owned = _owned_parameters()
        for prefix in by_rank[0]:
            if all(prefix in names for names in by_rank):
                self.modules[prefix] = modules[prefix]
                named = modules[prefix].named_parameters(prefix, recurse=False)
                self.replicated |= {name: parameter for name, parameter in named if parameter not in owned}

    def _before_optimizer_step(self, optimizer: Optimizer) -> None:
        if any(optimizer in config.optimizers for config in _configs) or job.is_alone():
            return
        stepped = [p for p in parameters_of([optimizer]) if p.grad is not None and is_strided(p)]
        unsettled = [p for p in stepped if p in self._reached or self._seen.get(p, True) is not None]
        owned = _owned_parameters() if unsettled else set()
        unsettled = [p for p in unsettled if p not in owned]
        reached = [p for p in unsettled if p in self._reached]
        if reached:
            self._require_equal_gradients(reached)
        for number, tensor in enumerate(unsettled):
            if attribution.is_in_batch(tensor):
                self._note_stepped(tensor, number)

    def _note_stepped(self, tensor: Tensor, number: int) -> None:
        """What lasts for one batch alone, such as an adversarial perturbation, belongs to its samples."""
        if tensor not in self._seen:
            name = f"number {number}, of shape {list(tensor.shape)}, of the optimizer at {callsite.caller()}"
            self._seen[tensor] = _Sighting(name, digest_of(tensor), self._losses)
        elif self._seen[tensor] and self._seen[tensor].losses < self._losses:
            self._propose(tensor, self._seen[tensor])

    def _propose(self, tensor: Tensor, sighting: _Sighting) -> None:
        self._seen[tensor] = None
        self._candidates[sighting.name] = tensor, sighting.digest
        self.has_candidates = True

    def _require_equal_gradients(self, parameters: list[Tensor]) -> None:
        names = _names_in_program(self._model)
        gradients = {}
        for number, parameter in enumerate(parameters):
            del self._reached[parameter]
            assert parameter.grad is not None
            name = names.get(parameter, f"parameter {number}, of shape {list(parameter.shape)},")
            gradients[name] = parameter.grad.to_dense()
        advice = (
            f"The executor was not given the optimizer that steps it at {callsite.caller()}, so each rank "
            f"has only its share's gradient. {_REMEDY}"
        )
        try:
            self._group.barrier("the step of an optimizer that no executor was given")
        except MismatchError as error:
            raise PacelineError(
                f"Only some ranks have a gradient for {next(iter(gradients))}. {advice}"
            ) from error
        comparison.require_equal(gradients, self._group, "The gradient of", advice)


def _forget(config: ExecutorConfig) -> None:
    _configs[:] = [each for each in _configs if each is not config]


def _has_state(module: nn.Module) -> bool:
    """PyTorch's losses do not count: programs make them for one batch, with a weight for each sample."""
    if type(module).__module__ == nn.BCELoss.__module__:
        return False
    return bool([*module.parameters(recurse=False), *module.buffers(recurse=False)])


def _owned_parameters() -> set[Tensor]:
    return {parameter for config in _configs for parameter in parameters_of(config.optimizers)}


def _names_in_program(model: nn.Module) -> dict[Tensor, str]:
    """The parameters' names in the model, or else in the modules that the program's variables hold."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    for variable, module in _modules_in_program():
        for name, parameter in module.named_parameters(variable):
            names.setdefault(parameter, name)
    return names


def _modules_in_program() -> Iterator[tuple[str, nn.Module]]:
    for frame in callsite.program_frames():
        for name, value in (frame.f_globals | callsite.local_variables(frame)).items():
            attributes = getattr(value, "__dict__", {}) if name == "self" else {}
            variables = {name: value} | {f"self.{key}": each for key, each in attributes.items()}
            yield from ((key, each) for key, each in variables.items() if issubclass(type(each), nn.Module))
