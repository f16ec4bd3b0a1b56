"""What the core asks of a backend, and what the backend answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from scheduler.core.cost_model import StepWork
from scheduler.core.events import DraftStats

# A line is one of the engine's sequences, and a page is a piece of host memory. `worth` is the
# size of a copy, in cells.


class ForkSequence(NamedTuple):
    """Begin a line with the first `cells` of another."""

    seq_id: int
    source_seq_id: int
    cells: int


class BindRequest(NamedTuple):
    """A request goes on from the end of this line."""

    id: int
    seq_id: int


class TrimSequence(NamedTuple):
    seq_id: int
    cells: int


class DropSequence(NamedTuple):
    seq_id: int


class SavePage(NamedTuple):
    """Copy some of a line's cells to a new page."""

    page: int
    seq_id: int
    start: int
    end: int
    size: int


class RestorePage(NamedTuple):
    """Move a page to the end of a line."""

    page: int
    seq_id: int
    size: int


class DiscardPage(NamedTuple):
    page: int


class SaveCheckpoint(NamedTuple):
    """Copy a line's recurrent state, or its sliding window, to a new page."""

    page: int
    seq_id: int
    size: int


class LoadCheckpoint(NamedTuple):
    """Give a line the state of a checkpoint, which stays."""

    page: int
    seq_id: int
    size: int


class ClearState(NamedTuple):
    """Take a line's state away, and leave its cells."""

    seq_id: int


class KVLayout(NamedTuple):
    """The shape of a paused answer's cells. Their bytes travel beside the orders."""

    pages: tuple[tuple[int, int], ...]  # where each ends, and its worth
    checkpoint_size: int | None  # the worth of the checkpoint after them

    @property
    def cells(self) -> int:
        return self.pages[-1][0]

    @property
    def size(self) -> int:
        return sum(worth for _, worth in self.pages) + (self.checkpoint_size or 0)


class ExportKV(NamedTuple):
    """Copy a line's first cells, if any, and then these pages, for a request that is leaving."""

    id: int
    seq_id: int
    cells: int
    pages: tuple[int, ...]
    size: int


class ImportKV(NamedTuple):
    """Make these pages of what a request has brought along."""

    id: int
    pages: tuple[int, ...]


CopyOp = SavePage | RestorePage | SaveCheckpoint | LoadCheckpoint | ExportKV
CacheOp = (
    ForkSequence
    | BindRequest
    | TrimSequence
    | DropSequence
    | DiscardPage
    | ClearState
    | ImportKV
    | CopyOp
)


class KVPayload(NamedTuple):
    """A paused answer's pages. Only an engine with the same stamp may read them."""

    pages: tuple[bytes, ...]
    lags: tuple[tuple[tuple[int, int], ...], ...] = ()  # of each one's positions, after images


class BatchItem(NamedTuple):
    id: int
    start: int
    num_tokens: int
    samples: bool


class DraftBudget(NamedTuple):
    """What drafts may take, for as long as a plan holds."""

    rows: int  # in one step
    added_s: float  # to one step
    cells: int  # of all its requests together
    max_cells: dict[int, int]  # of each
    drafts_pay_for_context: bool  # each draft attends to its context anew, as on a CPU

    def rows_available(self, feeds: list[BatchItem]) -> int:
        return min(self.rows, self.cells - sum(feed.start + 1 for feed in feeds))


@dataclass(slots=True)
class StepPlan:
    """The operations in order, then one step.

    A plan of decodes alone holds until one of its requests has generated `steps` tokens.
    """

    ops: list[CacheOp]
    batch: list[BatchItem]
    work: StepWork
    steps: int = 1
    draft_budget: DraftBudget | None = None
    drafts: dict[int, list[int]] = field(default_factory=dict)  # to follow these requests' feeds
    pass_starts: frozenset[int] = frozenset()  # these requests' feeds each begin a further pass

    @property
    def copied_cells(self) -> int:
        return sum(op.size for op in self.ops if isinstance(op, CopyOp))


class Logprob(NamedTuple):
    token: int
    logprob: float
    top: Sequence[tuple[int, float]]


@dataclass(slots=True)
class RequestOutput:
    """What came of one request in a plan.

    An engine may put a feed off. It then reports the cells as they were, with nothing generated,
    and the next plan has the same feed again.
    """

    cells: int = 0  # that are filled now
    generated: int = 0  # none, one or several
    tokens: list[int] = field(default_factory=list)  # a simulation may have only their number
    logprobs: list[Logprob] = field(default_factory=list)
    extra_s: float = 0.0  # spent on it alone, beyond what a token costs
    stopped: bool = False  # the answer is complete
    called_tool: bool = False  # and it calls a tool
    embeddings: list[bytes] = field(default_factory=list)  # of float32, one for each input
    lost: bool = False  # its cells must be computed again
    failure: str = ""
    accepted: int = 0  # of the generated, the drafts
    drafts_s: float = 0.0  # what its drafts added to the steps
    drafts: DraftStats | None = None  # of its whole answer so far


@dataclass(slots=True)
class StepResult:
    requests: dict[int, RequestOutput] = field(default_factory=dict)
    steps: int = 1  # for timing alone
    copy_s: float = 0.0
    engine_s: float = 0.0  # running the model: not copies, samplers or the making of images
    image_s: float = 0.0
    image_cells: int = 0
    draft_steps: list[tuple[StepWork, float]] = field(
        default_factory=list
    )  # such steps, and their time
    drafting_s: float = 0.0  # in a draft model
    reshapes: int = 0  # of the steps without drafts, those of another shape than the one before
    kv_payloads: dict[int, KVPayload] = field(default_factory=dict)  # that were packed, by request

    @property
    def most_generated(self) -> int:
        return max((one.generated for one in self.requests.values()), default=0)

    def extend(self, later: StepResult) -> None:
        """Take in a further step of the same requests."""
        for id, new in later.requests.items():
            old = self.requests[id]
            old.cells = new.cells or old.cells
            old.generated = old.generated + new.generated
            old.tokens += new.tokens
            old.extra_s += new.extra_s
            old.stopped = new.stopped
            old.called_tool = new.called_tool
            old.lost = new.lost
            old.failure = new.failure
            old.accepted += new.accepted
            old.drafts_s += new.drafts_s
        self.draft_steps += later.draft_steps
        self.drafting_s += later.drafting_s
        self.steps += later.steps
        self.reshapes += later.reshapes
        self.engine_s += later.engine_s
