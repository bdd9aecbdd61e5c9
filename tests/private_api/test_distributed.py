"""What the backend relies on in the private parts of `torch.distributed`."""

import socket
import warnings
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from support import ranks

from paceline import PacelineError
from paceline._torch import distributed
from paceline.collectives.process_group import ProcessGroupPaceline


def gloo_backend(rank, store, seconds=60):
    device = dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")
    options = distributed.gloo_options([device], timedelta(seconds=seconds))
    return dist.ProcessGroupGloo(dist.FileStore(store, 2), rank, 2, options)


@pytest.mark.slow
def test_gloo_listens_on_the_given_device_and_has_the_given_timeout():
    def main(rank, store):
        backend = gloo_backend(rank, store, seconds=77)
        sockets = psutil.Process().net_connections()
        assert {each.laddr.ip for each in sockets if each.type == socket.SOCK_STREAM} == {"127.0.0.1"}
        backend.barrier().wait()
        return backend.options._timeout

    assert ranks.run(main, backend=None) == [timedelta(seconds=77)] * 2


@pytest.mark.parametrize("is_available", [True, False], ids=["private", "fall-back"])
def test_a_backends_options_take_a_timeout(is_available, monkeypatch):
    monkeypatch.setitem(vars(distributed.BACKEND_TIMEOUT), "is_available", is_available)
    kind = dist.ProcessGroupNCCL.Options if dist.is_nccl_available() else dist.ProcessGroupGloo._Options
    assert issubclass(kind, torch._C._distributed_c10d.Backend.Options)
    options = kind()
    distributed.set_backend_timeout(options, timedelta(seconds=77))
    assert options._timeout == (timedelta(seconds=77) if is_available else kind()._timeout)


def test_pytorch_asks_a_python_work_for_its_source_by_the_private_name():
    def main():
        class Received(distributed.PythonWork):
            def wait(self):
                return True

            def source_rank(self):
                return 7

        ProcessGroupPaceline.recv_anysource = lambda *_: Received()
        return dist.recv(torch.zeros(1))

    assert ranks.run(main, ranks=1) == [7]


def test_a_timeout_in_gloo_is_told_from_a_closed_connection():
    def main(rank, store):
        backend = gloo_backend(rank, store)
        work = backend.recv([torch.zeros(1)], 1 - rank, 0)
        backend_is_ready = dist.FileStore(f"{store}-ready", 2)
        backend_is_ready.set(str(rank), "")
        backend_is_ready.wait(["0", "1"])
        with pytest.raises(RuntimeError) as caught:  # Rank 0's timeout closes the connection.
            work.wait(timedelta(seconds=60 if rank else 0.05))
        return distributed.is_gloo_timeout(caught.value)

    assert ranks.run(main, backend=None) == [True, False]


def test_pytorch_finds_the_registered_backend():
    def main():
        world = dist.group.WORLD
        assert world._get_backend(torch.device("cpu")) is world._gloo
        assert world._device_types == [torch.device("cpu")] or torch.cuda.is_available()
        return world._get_sequence_number_for_group()  # It asks the default backend.

    assert ranks.run(main, ranks=1) == [0]


@pytest.mark.parametrize("is_private", [True, False], ids=["private", "fall-back"])
def test_a_receive_from_any_rank_tells_its_source(is_private):
    def main():
        vars(distributed.SOURCE_RANK)["is_available"] = is_private
        source = dist.send(torch.ones(1), 0) if dist.get_rank() else dist.recv(torch.zeros(1))
        dist.barrier()
        return source

    assert ranks.run(main, env=ranks.NO_SHM) == [1, None]


def test_a_backends_flat_collectives():
    def main(rank, store):
        backend = gloo_backend(rank, store)
        gathered = torch.zeros(2)
        own = torch.tensor([rank + 1.0])
        distributed.flat_all_gather(backend)(gathered, own, distributed.all_gather_options()).wait()
        distributed.flat_reduce_scatter(backend)(own, gathered.clone(), dist.ReduceScatterOptions()).wait()
        return gathered.tolist(), own.item()

    assert ranks.run(main, backend=None) == [([1, 2], 2), ([1, 2], 4)]


def test_the_factor_of_a_premultiplied_sum():
    assert distributed.premul_sum_factor(dist._make_nccl_premul_sum(2.5)) == 2.5
    assert distributed.premul_sum_factor(dist._make_nccl_premul_sum(torch.tensor([0.5]))) == 0.5


def test_the_result_of_a_functional_collective_is_awaited_and_unwrapped():
    def main():
        pending = functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD)
        result = distributed.resolve_async(pending)
        assert type(pending) is not torch.Tensor and type(result) is torch.Tensor
        assert distributed.resolve_async(result) is result
        return result.tolist()

    assert ranks.run(main) == [[2, 2]] * 2


@pytest.mark.parametrize(
    ("private", "public", "function"),
    [
        ("_allgather_base", "all_gather_single", "all_gather_into_tensor"),
        ("_reduce_scatter_base", "reduce_scatter_single", "reduce_scatter_tensor"),
    ],
)
def test_pytorch_reaches_the_overridden_private_methods(private, public, function):
    """Later releases call the public name instead. Either way, the call must not fall through to Gloo."""

    def main():
        method = vars(ProcessGroupPaceline)[private]
        assert method is vars(ProcessGroupPaceline)[public] and hasattr(dist.ProcessGroup, private)
        reached = []

        def spy(*arguments):
            reached.append(True)
            return method(*arguments)

        for name in (private, public):
            setattr(ProcessGroupPaceline, name, spy)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            getattr(dist, function)(torch.zeros(2), torch.ones(2))
        return len(reached), dist.group.WORLD._gloo._get_sequence_number_for_group()

    assert ranks.run(main, ranks=1) == [(1, 0)]


@pytest.mark.parametrize(
    ("api", "use"),
    [
        (distributed.GLOO_BACKEND, lambda: distributed.gloo_options([], timedelta(1))),
        (distributed.FLAT_COLLECTIVES, distributed.all_gather_options),
    ],
    ids=["gloo", "flat"],
)
def test_a_missing_name_is_an_error_that_names_the_feature(api, use, monkeypatch):
    monkeypatch.setitem(vars(api), "problem", "it is gone")
    with pytest.raises(PacelineError, match=f"{api.feature} cannot run"):
        use()
