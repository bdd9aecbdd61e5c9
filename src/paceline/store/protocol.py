"""The requests that a store's clients send to its servers, and the form of the replies.

A client's frame holds a list of (sequence number, request), and two parts for each: row ids, and data. A
server's frame holds a list of (sequence number, failure, result), and one part for each. Replies come in any
order.

A server's journal holds the requests that change something, so their tags and the order of their fields are
part of its format. This module does not import PyTorch.
"""

from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct

from paceline.errors import ErrorKinds, MismatchError, PacelineError, PeerError

SERVICE = "server"
MAX_WORKERS = 1 << 16
MAX_DIMENSIONS = 64
MAX_STATE_BUFFERS = 3  # Tensors of optimizer state for one value, such as Adam's two moments.
MAX_WIDTH = 1 << 16  # Of a table's row.
MAX_COUNT = 1 << 24  # Of a table's `min_count`.
MAX_REQUESTS = 512  # In a frame.
MAX_FRAME_BYTES = 128 << 20
ID_BYTES = 8  # A row id is an int64.

# The namespace of all clients that name their servers. Any other namespace ends with its workers.
SHARED_NAMESPACE = ""
NO_OPTIMIZER = "dist_async applies each push with an optimizer. Call set_optimizer first."

Key = int | str | tuple[str]  # A table's key is its name in a tuple.
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Positive = Annotated[int, Meta(ge=1, le=MAX_WORKERS)]


class _ArrayStruct(Struct, array_like=True):
    """Travels as an array: the order of its fields is fixed, but their names are not sent."""


class Rule(_ArrayStruct):
    """An optimizer as data: its name and its hyperparameters."""

    name: str
    settings: dict[str, Any]


# Each key's rule, and under the key None that of all other tensors. With no rule, a push replaces the value.
RuleList = list[tuple[Key | None, Rule | None]]


class TableOptions(_ArrayStruct):
    """How an embedding table initialises, admits and evicts rows."""

    seed: Seed
    scale: float
    max_rows: Count | None
    min_count: Annotated[int, Meta(ge=1, le=MAX_COUNT)]


class TableHeader(_ArrayStruct):
    """What a server knows of an embedding table beside its rows. Checkpoints store these fields by name."""

    rows: Count
    candidates: Count  # Ids that have been seen, but not yet often enough for a row.
    seed: Seed
    scale: float
    optimizer: str | None
    states: Count  # How many numbers of optimizer state each row has,
    initial: float  # and the value that they start with.
    step: Count


class TensorSpec(_ArrayStruct):
    """The dtype and shape of a tensor, or with `table_options` those of one row of an embedding table."""

    dtype: str
    shape: Annotated[tuple[Count, ...], Meta(max_length=MAX_DIMENSIONS)]
    table_options: TableOptions | None = None

    def __str__(self) -> str:
        options = f" with {self.table_options}" if self.table_options else ""
        return f"{self.dtype}{list(self.shape)}{options}"


class Encoding(_ArrayStruct):
    """How a pushed block is compressed. The block holds one row of codes for each sending device."""

    type: Literal["2bit", "fp16", "bf16"]
    threshold: float
    devices: Positive


class _Request(_ArrayStruct):
    """A request. Its tag is written to journals, and must never change."""


class Hello(_Request, tag="Hello"):
    """Joins a server, as each connection's first request. The result is whether the server is durable."""

    client_id: str
    namespace: str  # Clients of one namespace see the same keys.
    group: str | None  # Names the workers that push together. Without it the server matches them by rank.
    rank: Count
    size: Positive
    is_sync: bool
    staleness: Count | None
    server_index: Count  # This server's position among the client's servers.
    num_servers: Positive
    acknowledged: Count | None = None  # On a reconnection: the number of the last change that was answered.


class Leave(_Request, tag="Leave"):
    """Leaves the worker group. `failure` says why, if the worker did not finish."""

    failure: str | None


class Barrier(_Request, tag="Barrier"):
    """Is answered once every worker that has not left has sent as many barriers."""


class Declare(_Request, tag="Declare"):
    """Checks a key's spec, after creating the key if it is new and this client `creates` it.

    The result is True if this client is now to write the value and `Commit` it, and False once another has.
    """

    key: Key
    spec: TensorSpec
    creates: bool


class Commit(_Request, tag="Commit"):
    """Ends the creation of a key. Others may then use it, or if not `keeps`, it is deleted."""

    key: Key
    keeps: bool


class Write(_Request, tag="Write"):
    """Sets rows within one block. The data is their values if it `has_values`, and then the state buffers."""

    key: Key
    start: Count
    rows: Count
    has_values: bool
    optimizer: str | None
    num_buffers: Annotated[int, Meta(ge=0, le=MAX_STATE_BUFFERS)]
    step: Count


class Read(_Request, tag="Read"):
    """Reads a block as `Write` takes it. The result is (optimizer, number of state buffers, step).

    If it `waits`, it is answered when a pull would be, and otherwise at once.
    """

    key: Key
    block: Count
    waits: bool


class SetRule(_Request, tag="SetRule"):
    """Sets the optimizer of these keys, or with None for `keys`, of all that are not tables."""

    rule: Rule | None
    keys: list[Key] | None


class Push(_Request, tag="Push"):
    """One block of a dense push. If it `pulls`, it is answered as a `Pull` of that block."""

    key: Key
    block: Count
    pulls: bool
    encoding: Encoding | None


class Pull(_Request, tag="Pull"):
    """Reads one block's values, once the rounds that this worker has pushed to are complete."""

    key: Key
    block: Count


class PushRows(_Request, tag="PushRows"):
    """Part of a sparse push, in which no id occurs twice.

    A worker with no gradient for a table pushes with `is_idle`. A round of only such pushes is not a step.
    """

    key: Key
    is_last: bool
    is_idle: bool = False


class PullRows(_Request, tag="PullRows"):
    """Reads the rows of these ids, when a `Pull` would. A table's result is its clock, for `Refresh`."""

    key: Key


class Admit(_Request, tag="Admit"):
    """Counts ids towards having a row in a table: once each, or as often as the data says."""

    key: Key


class Fill(_Request, tag="Fill"):
    """Sets a table's rows. In place of ids it has index cells: a row's slot is 1, and a stamp is an age."""

    key: Key
    has_state: bool


class Clear(_Request, tag="Clear"):
    """Empties a table, and gives it this header."""

    key: Key
    header: TableHeader


class Describe(_Request, tag="Describe"):
    """Asks for a table's `TableHeader`."""

    key: Key


class ListIds(_Request, tag="Census"):
    """Asks for the ids in one part of one segment of a table's index."""

    key: Key
    segment: Count
    part: Count
    parts: Positive


class Dump(_Request, tag="Dump"):
    """Asks for these ids' index cells and then their rows, as `Fill` takes them."""

    key: Key


class Refresh(_Request, tag="Refresh"):
    """Asks for the positions and then the rows of the ids that changed `since` a `PullRows` read them."""

    key: Key
    since: Count


class Catalog(_Request, tag="Catalog"):
    """Asks for the (key, spec) of these keys or of all, and for the `RuleList` of the optimizers."""

    keys: list[Key] | None


class Missing(_Request, tag="Missing"):
    """Asks which ranks this client's unanswered requests wait for."""


class Status(_Request, tag="Status"):
    """Asks for the server's metrics. It is the only request that needs no `Hello`."""


BlockRequest = Push | Pull | Read | Write
TableChange = Admit | Fill | Clear
TableQuery = Describe | ListIds | Dump | Refresh
# The requests that change a server's state. They are journalled, and applied once however often they arrive.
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


class EncodedError(_ArrayStruct):
    """An exception as data, for a reply or a journal."""

    kind: str  # A name in `ERROR_KINDS`.
    message: str
    rank: int | None  # That of a `PeerError`.

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """Encode an exception. One of an unknown class becomes a `PacelineError` that names it."""
        kind, message = ERROR_KINDS.describe(error)
        if kind is None:
            return cls("PacelineError", f"The server failed: {type(error).__name__}: {message}", None)
        return cls(kind, message, error.rank if isinstance(error, PeerError) else None)

    def error(self) -> Exception:
        """A new exception of this kind and message."""
        error = ERROR_KINDS.rebuild(self.kind, self.message)
        if isinstance(error, PeerError):
            error.rank = self.rank
        return error


class Refusal(_Request, tag="Refusal"):
    """Records in a journal that the change of this number failed, so that its retry fails too. Never sent."""

    failure: EncodedError


RequestFrame = Annotated[list[tuple[Count, Request]], Meta(max_length=MAX_REQUESTS)]
ReplyFrame = list[tuple[Count, EncodedError | None, Any]]
