"""What clients ask of a server, and how it answers.

A client's frame holds a list of (sequence number, request), and two parts for each: row ids, and data. A
server's frame holds a list of (sequence number, failure, result), and one part for each. Answers come in any
order. A server's journal holds the requests that change something, so their form is part of its format.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from paceline.errors import ErrorKinds, MismatchError, PacelineError, PeerError

SERVICE = "server"
MAX_WORKERS = 1 << 16
MAX_DIMENSIONS, MAX_PLANES = 64, 3
MAX_STATE_BUFFERS = MAX_PLANES
MAX_WIDTH, MAX_COUNT = 1 << 16, 1 << 24  # Of a table's row, and of its `min_count`.
MAX_REQUESTS = 512  # In a frame.
MAX_FRAME_BYTES = 128 << 20
NO_OPTIMIZER = "dist_async applies each push with an optimizer. Call set_optimizer first."

Key = int | str | tuple[str]  # A table's key is its name in a tuple.
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Positive = Annotated[int, Meta(ge=1, le=MAX_WORKERS)]


class _Plain(Struct, array_like=True):
    pass


class Rule(_Plain):
    """An optimizer, as data."""

    name: str
    settings: dict[str, Any]


class TableOptions(_Plain):
    """How a table draws, admits and evicts rows."""

    seed: Seed
    scale: float
    max_rows: Count | None
    min_count: Annotated[int, Meta(ge=1, le=MAX_COUNT)]


class TableHeader(_Plain):
    """What a server knows of a table beside its rows. Each has `states` numbers, which start as `initial`."""

    rows: Count
    candidates: Count
    seed: Seed
    scale: float
    optimizer: str | None
    states: Count
    initial: float
    step: Count


class TensorSpec(_Plain):
    """A value's dtype and shape, or with `growth` those of a table's rows."""

    dtype: str
    shape: Annotated[tuple[Count, ...], Meta(max_length=MAX_DIMENSIONS)]
    growth: TableOptions | None = None

    @property
    def table_options(self) -> TableOptions | None:
        return self.growth

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}" + (f" with {self.growth}" if self.growth else "")


class Coding(_Plain):
    """How a pushed block is compressed. It holds one row of codes for each sending device."""

    type: Literal["2bit", "fp16", "bf16"]
    threshold: float
    devices: Positive


class _Request(_Plain):
    """A request. Its tag is written to journals, and must never change."""


class Hello(_Request, tag="Hello"):
    """The first request on a connection. Clients of one `space` see the same keys.

    `crew` names the workers who push and wait together; without it the server matches them by rank. A client
    that comes back tells the last change that it saw `acknowledged`.
    """

    client: str
    space: str
    crew: str | None
    rank: Count
    size: Positive
    is_sync: bool
    staleness: Count | None
    index: Count  # This server's place among the client's servers,
    servers: Positive  # and how many they are.
    acknowledged: Count | None = None


class Leave(_Request, tag="Leave"):
    failure: str | None


class Barrier(_Request, tag="Barrier"):
    pass


class Declare(_Request, tag="Declare"):
    """Answered by True if the client is to fill the value, and by False once another has."""

    key: Key
    form: TensorSpec
    fills: bool


class Commit(_Request, tag="Commit"):
    """Ends the filling of a value, which others may then use; or gives it up."""

    key: Key
    keeps: bool


class Write(_Request, tag="Write"):
    """Sets rows within one block: their values if it `has_values`, and then `planes` of optimizer state."""

    key: Key
    start: Count
    rows: Count
    has_values: bool
    optimizer: str | None
    planes: Annotated[int, Meta(ge=0, le=MAX_PLANES)]
    step: Count


class Read(_Request, tag="Read"):
    """A block as `Write` takes it, with (optimizer, planes, step) as the result."""

    key: Key
    block: Count
    waits: bool


class SetRule(_Request, tag="SetRule"):
    rule: Rule | None
    keys: list[Key] | None


class Push(_Request, tag="Push"):
    key: Key
    block: Count
    pulls: bool
    coding: Coding | None


class Pull(_Request, tag="Pull"):
    key: Key
    block: Count


class PushRows(_Request, tag="PushRows"):
    """Part of a sparse push. No id is in the push twice. A table's round of `is_idle` ones is no step."""

    key: Key
    is_last: bool
    is_idle: bool = False


class PullRows(_Request, tag="PullRows"):
    key: Key


class Admit(_Request, tag="Admit"):
    """Counts ids of a table: once each, or as often as the data says."""

    key: Key


class Fill(_Request, tag="Fill"):
    """Sets a table's rows. In place of ids it has cells: a row's slot is 1, and a stamp is an age."""

    key: Key
    has_state: bool


class Clear(_Request, tag="Clear"):
    key: Key
    head: TableHeader


class Describe(_Request, tag="Describe"):
    """Answered by a table's `TableHeader`."""

    key: Key


class ListIds(_Request, tag="Census"):
    """Answered by the ids in one part of one segment of a table's index."""

    key: Key
    segment: Count
    part: Count
    parts: Positive


class Dump(_Request, tag="Dump"):
    """Answered by these ids' cells and then their rows, as `Fill` takes them."""

    key: Key


class Refresh(_Request, tag="Refresh"):
    """Answered by the places and then the rows of the ids that changed `since` a `PullRows` read them."""

    key: Key
    since: Count


class Catalog(_Request, tag="Catalog"):
    """Answered by the (key, form) of these keys or of all, and the (key or None, rule) of the optimizers."""

    keys: list[Key] | None


class Missing(_Request, tag="Missing"):
    """Answered by the ranks that this client's unanswered requests wait for."""


class Status(_Request, tag="Status"):
    """The only request that needs no `Hello`."""


Dense = Push | Pull | Read | Write
TableChange = Admit | Fill | Clear
TableQuery = Describe | ListIds | Dump | Refresh
Change = Hello | Leave | Barrier | Declare | Commit | Write | SetRule | Push | PushRows | TableChange
Request = Change | TableQuery | Read | Pull | PullRows | Catalog | Missing | Status


class SpecMismatch(MismatchError, ValueError):
    """An argument does not fit what a server holds, or what another rank declared."""


ERROR_KINDS = ErrorKinds(
    {
        "Misfit": SpecMismatch,
        "PeerError": PeerError,
        "KeyError": KeyError,
        "TypeError": TypeError,
        "ValueError": ValueError,
        "MemoryError": MemoryError,
        "PacelineError": PacelineError,
    }
)


class Failure(_Plain):
    """An error on its way to a client."""

    kind: str
    message: str
    rank: int | None

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        kind, message = ERROR_KINDS.describe(error)
        if kind is None:
            return cls("PacelineError", f"The server failed: {type(error).__name__}: {message}", None)
        return cls(kind, message, error.rank if isinstance(error, PeerError) else None)

    def error(self) -> Exception:
        error = ERROR_KINDS.rebuild(self.kind, self.message)
        if isinstance(error, PeerError):
            error.rank = self.rank
        return error


class Refusal(_Request, tag="Refusal"):
    """Only in a journal: the change of this number failed, and so must its retry."""

    failure: Failure


Requests = Annotated[list[tuple[Count, Request]], Meta(max_length=MAX_REQUESTS)]
Answers = list[tuple[Count, Failure | None, Any]]
