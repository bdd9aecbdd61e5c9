"""For each operator, where it leaves the samples of its operands. `call.rule` registers a rule."""

from paceline.executor.watch.rules import indexing, layers, reductions, views

__all__ = ["indexing", "layers", "reductions", "views"]
