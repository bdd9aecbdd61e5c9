"""Train ordinary PyTorch models on many cores, with one process's result.

Names load on first use: `import torch` imports this package to register the backend, and must stay quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline import k8s as k8s
    from paceline import kvstore as kvstore
    from paceline.checkpoint.loading import load as load
    from paceline.checkpoint.saving import save as save
    from paceline.csp.channels.channel import Channel as Channel
    from paceline.csp.channels.channel import select as select
    from paceline.csp.channels.messages import CLOSED as CLOSED
    from paceline.csp.services.client import call as call
    from paceline.csp.services.protocol import RemoteError as RemoteError
    from paceline.csp.services.server import listen_and_do as listen_and_do
    from paceline.csp.tasks import go as go
    from paceline.csp.tasks import parallel_do as parallel_do
    from paceline.csp.tasks import parallel_for as parallel_for
    from paceline.errors import ChannelClosed as ChannelClosed
    from paceline.errors import MismatchError as MismatchError
    from paceline.errors import PacelineError as PacelineError
    from paceline.errors import PeerError as PeerError
    from paceline.executor.executor import ParallelExecutor as ParallelExecutor
    from paceline.executor.gather import gather as gather
    from paceline.executor.layers.whole_batch import whole_batch as whole_batch
    from paceline.job import init as init
    from paceline.job import once as once
    from paceline.job import rank as rank
    from paceline.job import shared_empty as shared_empty
    from paceline.job import world_size as world_size
    from paceline.kernels.fast import fast_kernels as fast_kernels
    from paceline.launcher.api import launch as launch
    from paceline.program.program import Program as Program
    from paceline.program.transpiler import transpile as transpile
    from paceline.tables.modules import Embedding as Embedding
    from paceline.tables.modules import EmbeddingBag as EmbeddingBag
    from paceline.tables.modules import EmbeddingDict as EmbeddingDict
    from paceline.values.ragged import Ragged as Ragged
    from paceline.values.sparse_rows import SparseRows as SparseRows
    from paceline.wire.endpoint.endpoint import Endpoint as Endpoint

_MODULES = {
    "CLOSED": "csp.channels.messages",
    "Channel": "csp.channels.channel",
    "ChannelClosed": "errors",
    "Embedding": "tables.modules",
    "EmbeddingBag": "tables.modules",
    "EmbeddingDict": "tables.modules",
    "Endpoint": "wire.endpoint.endpoint",
    "MismatchError": "errors",
    "PacelineError": "errors",
    "ParallelExecutor": "executor.executor",
    "PeerError": "errors",
    "Program": "program.program",
    "Ragged": "values.ragged",
    "RemoteError": "csp.services.protocol",
    "SparseRows": "values.sparse_rows",
    "call": "csp.services.client",
    "fast_kernels": "kernels.fast",
    "gather": "executor.gather",
    "go": "csp.tasks",
    "init": "job",
    "launch": "launcher.api",
    "listen_and_do": "csp.services.server",
    "load": "checkpoint.loading",
    "once": "job",
    "parallel_do": "csp.tasks",
    "parallel_for": "csp.tasks",
    "rank": "job",
    "save": "checkpoint.saving",
    "select": "csp.channels.channel",
    "shared_empty": "job",
    "transpile": "program.transpiler",
    "whole_batch": "executor.layers.whole_batch",
    "world_size": "job",
}
__all__ = [*_MODULES, "k8s", "kvstore"]


def __getattr__(name: str) -> Any:
    if name in ("k8s", "kvstore", "ray"):
        return import_module(f"paceline.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'paceline' has no attribute {name!r}")
    if name in ("Endpoint", "call", "listen_and_do"):
        import_module("paceline.csp.channels.channel")  # What they receive may hold a channel.
    value = globals()[name] = getattr(import_module(f"paceline.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
