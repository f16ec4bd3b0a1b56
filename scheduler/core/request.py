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

from scheduler.core.events import Arrived, DraftStats, Ended, Outcome, Paused
from scheduler.core.length_distribution import LengthDistribution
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
MIN_TOKEN_COST = 0.1
_USUAL_TOKENS = 32  # what is usual counts as so many of an answer's own


class Account(NamedTuple):
    """A person behind a trusted key is the tenant "key's tenant/person"."""

    tenant: str
    service_class: str

    @property
    @lru_cache(8192)  # noqa: B019  An account is a small value, and the cache is bounded.
    def key_account(self) -> Account:
        return Account(self.tenant.partition("/")[0], self.service_class)


def matches_tenant(tenant: str, names: Collection[str]) -> bool:
    """Naming a key's tenant names all its people."""
    return tenant in names or tenant.partition("/")[0] in names


class RequestSpec(Struct, frozen=True):
    """What is known of a request when it is admitted, and never changes."""

    id: int
    arrival_s: float
    prompt_tokens: int
    max_tokens: int
    account: Account
    weight: float = 1.0
    max_people: float = 1.0
    ttft_deadline_s: float = 0.0
    streams: bool = True
    cached_tokens: int = 0
    conversation: int = 0
    pace: int = 0  # of that conversation
    key_share: tuple[Account, float] | None = (
        None  # its key and weight, if it asked for a lower class
    )
    model: str = ""
    image_tokens: int = 0
    has_prediction: bool = False
    usual_token_cost: float = 1.0  # of its tenant's requests

    @classmethod
    def from_arrival(
        cls, arrival: Arrived, settings: Settings, reusable: int, pace: int, share: float = 1.0
    ) -> RequestSpec:
        service_class = settings.service_class(arrival.service_class)
        payer = None
        if arrival.key_class:
            weight = arrival.weight * settings.service_class(arrival.key_class).weight
            payer = Account(arrival.tenant, arrival.key_class).key_account, weight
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
    cache_scope: str  # prefixes are shared within one
    last_message_end: int = (
        0  # where a chat's last message ends; its next turn may write the rest anew
    )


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
    max_people: float  # its key's people together weigh at most this many times `weight`
    ttft_deadline_s: float  # for its first token
    streams: bool
    cached_tokens: int  # prompt tokens that it expects to find cached
    conversation: int
    pace: int
    key_share: tuple[Account, float] | None
    model: str
    image_tokens: int
    has_prediction: bool
    usual_token_cost: float

    spec: RequestSpec
    predicted_length: LengthDistribution
    state: State = State.WAITING
    generated: int = 0
    computed: int = 0  # tokens whose cells are filled, in the pool or in host memory
    offloaded_tokens: int = 0  # of the reusable, those in host memory
    cache_hit_tokens: int = 0  # tokens that it did find, when it first started
    recomputed_tokens: int = 0  # and those that it would have, had they not been evicted
    promoted: bool = False
    at_front: bool = False
    rank: Rank = (Tier.NORMAL, 0.0, 0)
    state_since_s: float = 0.0
    service_s: float = 0.0
    prefilling: bool = True
    draft_savings: float = 0.0  # tokens' worth of work, by its drafts, less what they cost

    replica: str = ""  # that holds it, as the dispatcher knows
    max_computed: int = 0  # This is the most that `computed` has been, as the dispatcher knows.
    replicas_lost: int = 0  # replicas that were lost while it ran on them

    # Only a replica knows these.
    standby: bool = False
    token_ids: array[int] | None = None  # None where prefixes are not reused
    cache_scope: str = ""
    last_message_end: int = 0
    first_token_s: float = 0.0
    last_token_s: float = 0.0
    slice_ends_s: float | None = None  # while it runs on a slot that was lent, to end a stall
    preempted_out_of_order: bool = False  # it was paused in the place of one that ranks worse
    drafts: DraftStats | None = None

    @classmethod
    def from_spec(cls, spec: RequestSpec, lengths: LengthDistribution) -> Request:
        fields: tuple[Any, ...] = (*astuple(spec), spec, lengths.capped(spec.max_tokens))
        return cls(*fields)

    def in_time_slice(self, now: float) -> bool:
        return self.slice_ends_s is not None and (now < self.slice_ends_s or self.prefilling)

    @property
    def tokens(self) -> int:
        """The cells that its next token needs."""
        return self.prompt_tokens + self.generated

    @property
    def token_cost(self) -> float:
        """What its next tokens should cost, as a share of what they would without drafts."""
        if not self.generated:
            return self.usual_token_cost
        spent = self.usual_token_cost * _USUAL_TOKENS + self.generated - self.draft_savings
        return min(1.0, max(MIN_TOKEN_COST, spent / (_USUAL_TOKENS + self.generated)))

    @property
    def steps_left(self) -> float:
        """The expected number of its remaining tokens, less what drafts will save."""
        return self.token_cost * self.predicted_length.expected_remaining(self.generated)

    def set_cached(self, reusable: int, hosted: int) -> None:
        """Take note of what the cache has for it, while it waits."""
        self.cached_tokens = reusable
        self.offloaded_tokens = hosted
        if self.state is State.PAUSED:
            self.computed = reusable
            self.prefilling = not self.generated or reusable < self.tokens - 1

    def ended_event(self, outcome: Outcome, reason: str, now: float) -> Ended:
        t = max(now, self.state_since_s)
        tokens = self.generated
        return Ended(t=t, id=self.id, outcome=outcome, reason=reason, output_tokens=tokens)

    def interrupted(self, replica: str, cost_s: float, now: float) -> Paused:
        """By the loss of its replica."""
        return Paused(
            t=max(now, self.state_since_s),
            id=self.id,
            reason="replica",
            kept="recompute",
            generated=self.generated,
            cost_s=cost_s,
            replica=replica,
        )

    def set_state(self, state: State, now: float) -> None:
        if state not in _LEGAL[self.state]:
            raise AssertionError(f"request {self.id} cannot go from {self.state} to {state}")
        if self.state is State.RUNNING:
            self.service_s += now - self.state_since_s
        self.state = state
        self.state_since_s = now


DispatcherRequest = Request
ReplicaRequest = Request
