"""`GlooPointToPoint`: a program's own send and recv across hosts."""

import contextlib
from collections.abc import Callable
from functools import partial

import torch.distributed as dist
from torch import Tensor

from paceline._torch.distributed import source_rank
from paceline.cluster.rendezvous import Rendezvous
from paceline.collectives.multihost.gloo import GlooConnections, GlooError
from paceline.collectives.transport import ANY_RANK, Finish
from paceline.errors import WaitTimeout
from paceline.util.threads import start_daemon
from paceline.work import Work

_FOREVER_SECONDS = 1e9


class GlooPointToPoint:
    """The `PointToPoint` of a `MultiHostTransport`.

    Gloo's operations end only inside a wait, so each gets a thread that waits for it.

    Args:
        gloo: Connections that carry nothing else.
        rendezvous: Has the group's timeout.
        explain: Turns a failure in "send" or "recv" into the error for the user.
    """

    def __init__(
        self, gloo: GlooConnections, rendezvous: Rendezvous, explain: Callable[[GlooError, str], Exception]
    ) -> None:
        self._gloo = gloo
        self._rendezvous = rendezvous
        self._explain = explain

    def send(self, tensor: Tensor, peer: int, tag: int) -> Work:
        """Start a send."""
        return self._start("send", partial(self._gloo.backend.send, [tensor], peer, tag), tensor, peer, None)

    def receive(self, tensor: Tensor, peer: int, tag: int, finish: Finish | None) -> Work:
        """Start a receive."""
        if peer == ANY_RANK:
            post = partial(self._gloo.backend.recv_anysource, [tensor], tag)
        else:
            post = partial(self._gloo.backend.recv, [tensor], peer, tag)
        return self._start("recv", post, tensor, peer, finish)

    def _start(
        self, verb: str, post: Callable[[], dist.Work], tensor: Tensor, peer: int, finish: Finish | None
    ) -> Work:
        try:
            gloo_work = post()
        except RuntimeError as error:
            raise self._explain(GlooError(peer, error), verb) from None
        work = _GlooWork(tensor, self._gloo, self._rendezvous)

        def on_end(failure: GlooError | None) -> None:
            try:
                if failure:
                    failure.timeout = work.expired_timeout
                    raise self._explain(failure, verb)
                if verb == "recv":
                    work.source = source_rank(gloo_work)
                if finish:
                    finish()
            except Exception as error:
                work.complete(error)
            else:
                work.complete()

        start_daemon(self._gloo.wait_job([(peer, gloo_work)], _FOREVER_SECONDS, on_end), "gloo")
        return work


class _GlooWork(Work):
    """A send or a receive, for which the group's timeout counts from the wait.

    Gloo cannot cancel an operation, so reaching that timeout aborts the connections.
    """

    def __init__(self, tensor: Tensor, gloo: GlooConnections, rendezvous: Rendezvous) -> None:
        super().__init__(None, [tensor])
        self.expired_timeout: float | None = None
        self._gloo = gloo
        self._rendezvous = rendezvous

    def _block(self, seconds: float | None) -> None:
        if seconds is None:
            with contextlib.suppress(WaitTimeout):
                super()._block(min(self._rendezvous.timeout, _FOREVER_SECONDS))
                return
            self.expired_timeout = self._rendezvous.timeout
            self._gloo.abort()
        super()._block(seconds)
