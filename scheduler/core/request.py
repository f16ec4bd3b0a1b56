"""A request as the scheduler sees it. It holds no true length."""

from __future__ import annotations

from array import array
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import astuple

from scheduler.core.events import Arrived, Drafts, Ended, Outcome, Paused
from scheduler.core.lengths import Lengths
from scheduler.core.settings import Settings


class State(Enum):
    WAITING = "waiting"
    RUNNING = "running"
    PAUSED = "paused"
    ENDED = "ended"


_LEGAL = {
    State.WAITING: (State.RUNNING, State.ENDED),
    State.RUNNING: (State.PAUSED, State.ENDED),
    State.PAUSED: (State.RUNNING, State.ENDED),
    State.ENDED: (),
}


class Tier(IntEnum):
    """Sorts before a policy's key."""

    FRONT = 0  # the operator put it there
    PROMOTED = 1
    SHELTERED = 2
    NORMAL = 3


Rank = tuple[Tier, float, int]
LEAST_TOKEN_SHARE = 0.1
_USUAL_TOKENS = 32  # what is usual counts as so many of an answer's own


class Account(NamedTuple):
    """A person behind a trusted key is the tenant "key's tenant/person"."""

    tenant: str
    service_class: str

    @property
    @lru_cache(8192)  # noqa: B019  An account is a small value, and the cache is bounded.
    def key(self) -> Account:
        return Account(self.tenant.partition("/")[0], self.service_class)


def is_among(tenant: str, names: Collection[str]) -> bool:
    """Naming a key's tenant names all its people."""
    return tenant in names or tenant.partition("/")[0] in names


class Ticket(Struct, frozen=True):
    """What is known of a request when it is admitted, and never changes."""

    id: int
    arrival_s: float
    prompt_tokens: int
    max_tokens: int
    account: Account
    weight: float = 1.0
    crowd: float = 1.0
    due_s: float = 0.0
    streams: bool = True
    reusable: int = 0
    conversation: int = 0
    pace: int = 0  # of that conversation
    payer: tuple[Account, float] | None = None  # its key and weight, if it asked for a lower class
    model: str = ""
    image_tokens: int = 0
    has_prediction: bool = False
    usual_token_share: float = 1.0  # of its tenant's requests

    @classmethod
    def of(
        cls, arrival: Arrived, settings: Settings, reusable: int, pace: int, share: float = 1.0
    ) -> Ticket:
        service_class = settings.class_of(arrival.service_class)
        payer = None
        if arrival.key_class:
            weight = arrival.weight * settings.class_of(arrival.key_class).weight
            payer = Account(arrival.tenant, arrival.key_class).key, weight
        return cls(
            arrival.id,
            arrival.t,
            arrival.prompt_tokens,
            arrival.max_tokens,
            Account(arrival.tenant, arrival.service_class),
            arrival.weight * service_class.weight,
            arrival.crowd,
            arrival.t - arrival.before_s + service_class.first_token_s,
            arrival.streams,
            reusable,
            arrival.id if arrival.conversation is None else arrival.conversation,
            pace,
            payer,
            arrival.model if settings.models else "",
            arrival.image_tokens,
            arrival.has_prediction,
            share,
        )


class Prompt(NamedTuple):
    """What a replica needs of a request, to reuse prefixes."""

    tokens: array[int]
    scope: str  # prefixes are shared within one
    settled: int = 0  # where a chat's last message ends; its next turn may write the rest anew


def is_mid_image(token: int) -> bool:
    """An image's cells have negative tokens: its first an even one, and the others odd ones.

    It is read, saved and dropped whole, since its cells may see each other, or share a position.
    """
    return token < 0 and token % 2 == 1


@dataclass(slots=True, eq=False)
class Request:
    """Ids rise with arrival. The dispatcher has one of these, and so has the replica."""

    # The ticket's fields, in its order.
    id: int
    arrival_s: float
    prompt_tokens: int
    max_tokens: int
    account: Account
    weight: float
    crowd: float  # its key's people together weigh at most this many times `weight`
    due_s: float  # for its first token
    streams: bool
    reusable: int  # prompt tokens that it expects to find cached
    conversation: int
    pace: int
    payer: tuple[Account, float] | None
    model: str
    image_tokens: int
    has_prediction: bool
    usual_token_share: float

    ticket: Ticket
    lengths: Lengths
    state: State = State.WAITING
    generated: int = 0
    computed: int = 0  # tokens whose cells are filled, in the pool or in host memory
    hosted: int = 0  # of the reusable, those in host memory
    cached: int = 0  # tokens that it did find, when it first started
    reread: int = 0  # and those that it would have, had they not been evicted
    promoted: bool = False
    front: bool = False
    rank: Rank = (Tier.NORMAL, 0.0, 0)
    since_s: float = 0.0
    service_s: float = 0.0
    prefilling: bool = True
    saved: float = 0.0  # tokens' worth of work, by its drafts, less what they cost

    replica: str = ""  # that holds it, as the dispatcher knows
    furthest: int = 0  # This is the most that `computed` has been, as the dispatcher knows.
    losses: int = 0  # replicas that were lost while it ran on them

    # Only a replica knows these.
    standby: bool = False
    token_ids: array[int] | None = None  # None where prefixes are not reused
    cache_scope: str = ""
    settled: int = 0
    first_token_s: float = 0.0
    last_token_s: float = 0.0
    turn_ends_s: float | None = None  # while it runs on a slot that was lent, to end a stall
    spared_others: bool = False  # it was paused in the place of one that ranks worse
    drafts: Drafts | None = None

    @classmethod
    def of(cls, ticket: Ticket, lengths: Lengths) -> Request:
        fields: tuple[Any, ...] = (*astuple(ticket), ticket, lengths.capped(ticket.max_tokens))
        return cls(*fields)

    def in_turn(self, now: float) -> bool:
        return self.turn_ends_s is not None and (now < self.turn_ends_s or self.prefilling)

    @property
    def tokens(self) -> int:
        """The cells that its next token needs."""
        return self.prompt_tokens + self.generated

    @property
    def token_share(self) -> float:
        """What its next tokens should cost, as a share of what they would without drafts."""
        if not self.generated:
            return self.usual_token_share
        spent = self.usual_token_share * _USUAL_TOKENS + self.generated - self.saved
        return min(1.0, max(LEAST_TOKEN_SHARE, spent / (_USUAL_TOKENS + self.generated)))

    @property
    def steps_left(self) -> float:
        """The expected number of its remaining tokens, less what drafts will save."""
        return self.token_share * self.lengths.remaining(self.generated)

    def price(self, reusable: int, hosted: int) -> None:
        """Take note of what the cache has for it, while it waits."""
        self.reusable, self.hosted = reusable, hosted
        if self.state is State.PAUSED:
            self.computed = reusable
            self.prefilling = not self.generated or reusable < self.tokens - 1

    def ending(self, outcome: Outcome, reason: str, now: float) -> Ended:
        t, tokens = max(now, self.since_s), self.generated
        return Ended(t=t, id=self.id, outcome=outcome, reason=reason, output_tokens=tokens)

    def interrupted(self, replica: str, cost_s: float, now: float) -> Paused:
        """By the loss of its replica."""
        return Paused(
            t=max(now, self.since_s),
            id=self.id,
            reason="replica",
            kept="recompute",
            generated=self.generated,
            cost_s=cost_s,
            replica=replica,
        )

    def move(self, state: State, now: float) -> None:
        if state not in _LEGAL[self.state]:
            raise AssertionError(f"request {self.id} cannot go from {self.state} to {state}")
        if self.state is State.RUNNING:
            self.service_s += now - self.since_s
        self.state, self.since_s = state, now
