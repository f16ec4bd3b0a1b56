"""The scheduler's record of a request. It holds a predicted answer length, never the true one.

- `RequestSpec` is what is fixed at admission. It travels to the replica unchanged.
- `Request` adds what policies rank by: the predicted length, the progress and the cache hit.
- `DispatcherRequest` and `ReplicaRequest` add what only one side needs. Each side has its own
  object for the same request, and the two are kept in step by `scheduler_commands.py`.

Which replica holds a request is not stored here, but in `routing/request_placement.py`.
"""

from __future__ import annotations

from array import array
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, IntEnum
from functools import lru_cache
from typing import NamedTuple, Self

from msgspec import Struct

from scheduler.core.events import (
    Arrived,
    DraftStats,
    Ended,
    Handover,
    Outcome,
    Paused,
    UpstreamUsage,
)
from scheduler.core.length_distribution import LengthDistribution
from scheduler.core.settings import Settings

# However well speculative decoding does, a token is expected to cost this share of a plain one.
MIN_TOKEN_COST = 0.1
# In an answer's own token cost, its tenant's usual cost has the weight of this many tokens.
_USUAL_COST_TOKENS = 32


class State(Enum):
    """Whether a request is waiting, running, paused (preempted) or ended."""

    WAITING = "waiting"  # It has never started.
    RUNNING = "running"
    PAUSED = "paused"  # It was preempted, and waits to resume.
    ENDED = "ended"


_LEGAL_CHANGES = {
    State.WAITING: (State.RUNNING, State.ENDED),
    # A request waits again if its upstream did not take it.
    State.RUNNING: (State.PAUSED, State.ENDED, State.WAITING),
    State.PAUSED: (State.RUNNING, State.ENDED),
    State.ENDED: (),
}


class PriorityBand(IntEnum):
    """A coarse priority. Requests are sorted by band first, and by the policy's key within one."""

    FRONT = 0  # The operator moved the request to the front of the queue.
    PROMOTED = 1  # The policy promoted it, for its long wait or its deadline.
    SHELTERED = 2  # It was promoted and has started, so normal requests do not outrank it yet.
    NORMAL = 3


# A request's priority band, its policy's key and its id. The smallest rank is served first.
Rank = tuple[PriorityBand, float, int]


class Account(NamedTuple):
    """One tenant in one priority class, which is the unit that gets a fair share of GPU time.

    A person (an end user behind a trusted API key) is a tenant too, named "tenant/person".
    """

    tenant: str
    service_class: str

    @property
    @lru_cache(8192)  # noqa: B019  An account is a small value, and the cache is bounded.
    def key_account(self) -> Account:
        """The fair-share account of the whole API key, which all its end users share."""
        return Account(self.tenant.partition("/")[0], self.service_class)


def matches_tenant(tenant: str, names: Collection[str]) -> bool:
    """Returns whether a tenant is among `names`. An API key's name covers all its end users."""
    return tenant in names or tenant.partition("/")[0] in names


class RequestSpec(Struct, frozen=True):
    """The facts about a request that are known when it is admitted, and never change."""

    id: int  # Ids rise with the time of arrival.
    arrival_s: float
    prompt_tokens: int
    max_tokens: int
    account: Account
    weight: float = 1.0  # The API key's weight times the class's weight.
    max_people: float = 1.0  # The key's people together weigh at most this many times `weight`.
    ttft_deadline_s: float = 0.0  # When its class wants the first token to be out.
    streams: bool = True
    cached_tokens: int = 0  # A cache hit that is taken on trust, in simulations without tokens.
    conversation: int = 0  # The id of its conversation's first request.
    pace: int = 0  # Whether it is its conversation's first turn, a quick one or a slow one.
    # If the client asked for a lower class: the key's own account and weight, which pay too.
    key_share: tuple[Account, float] | None = None
    model: str = ""  # This is empty where the settings list no models.
    image_tokens: int = 0
    has_prediction: bool = False  # The client sent a predicted output, to draft from.
    usual_token_cost: float = 1.0  # The `Request.token_cost` of its tenant's recent answers.
    forwarded: bool = False  # An upstream runs it.

    @classmethod
    def from_arrival(
        cls,
        arrival: Arrived,
        settings: Settings,
        cached_tokens: int,
        pace: int,
        usual_token_cost: float,
    ) -> RequestSpec:
        """Builds the unchanging facts about a request from its `Arrived` event.

        Its priority class sets its TTFT deadline, and scales its fair-share weight. `pace` says
        whether it is its conversation's first request, a quick follow-up or a slow one.
        `usual_token_cost` is its tenant's time per token, relative to no speculative decoding.
        """
        service_class = settings.service_class(arrival.service_class)
        key_share = None
        if arrival.key_class:
            key_weight = arrival.weight * settings.service_class(arrival.key_class).weight
            key_share = (Account(arrival.tenant, arrival.key_class).key_account, key_weight)
        return cls(
            id=arrival.id,
            arrival_s=arrival.t,
            prompt_tokens=arrival.prompt_tokens,
            max_tokens=arrival.max_tokens,
            account=Account(arrival.tenant, arrival.service_class),
            weight=arrival.weight * service_class.weight,
            max_people=arrival.crowd,
            ttft_deadline_s=arrival.t - arrival.before_s + service_class.first_token_s,
            streams=arrival.streams,
            cached_tokens=cached_tokens,
            conversation=arrival.id if arrival.conversation is None else arrival.conversation,
            pace=pace,
            key_share=key_share,
            model=arrival.model if settings.models else "",
            image_tokens=arrival.image_tokens,
            has_prediction=arrival.has_prediction,
            usual_token_cost=usual_token_cost,
            forwarded=arrival.forwarded,
        )


class Prompt(NamedTuple):
    """A request's tokens, which a replica's scheduler needs to look it up in the prefix cache."""

    tokens: array[int]
    cache_scope: str  # Only requests with the same scope share cached prefixes.
    last_message_end: int = 0  # A chat's next turn may rewrite the tokens after this position.
    is_conversation: bool = False  # It offers tools, or holds an earlier answer.


def is_mid_image(token: int) -> bool:
    """Returns whether a token id stands for a part of an image other than its start.

    An image's tokens are negative: the first is even, and the rest are odd. An image is prefilled,
    offloaded and evicted whole, since its tokens may attend to each other or share a position.
    """
    return token < 0 and token % 2 == 1


@dataclass(slots=True, eq=False)
class Request:
    """A request as policies see it: its predicted length, priority, progress and cache hit.

    The dispatcher and the request's replica each keep a copy.
    """

    spec: RequestSpec
    # These are copies of the spec's fields that are read at every step.
    id: int
    arrival_s: float
    prompt_tokens: int
    max_tokens: int
    account: Account
    key_account: Account
    model: str

    # Priority. The weights start as the spec's, and change when the config is edited.
    weight: float
    max_people: float
    predicted_length: LengthDistribution
    promoted: bool = False  # by the policy
    at_front: bool = False  # by the operator
    rank: Rank = (PriorityBand.NORMAL, 0.0, 0)
    # While it is suspected of crashing an engine, a step prefills at most this many of its tokens.
    suspect_chunk_tokens: int = 0

    # Progress.
    state: State = State.WAITING
    state_since_s: float = 0.0
    prefilling: bool = True
    computed: int = 0  # Tokens whose KV state exists, in the KV cache or in host memory.
    generated: int = 0
    draft_savings: float = 0.0  # Tokens' worth of work that drafts have saved, net of their cost.

    # The cache hit that the request expects when it next starts.
    cached_tokens: int = 0
    offloaded_tokens: int = 0  # The part of the hit that must be restored from host memory.

    @classmethod
    def from_spec(cls, spec: RequestSpec, predicted_length: LengthDistribution) -> Self:
        """Builds a waiting request from the facts fixed at its admission, and its predicted length.

        The predicted length is capped at the request's `max_tokens`.
        """
        return cls(
            spec=spec,
            id=spec.id,
            arrival_s=spec.arrival_s,
            prompt_tokens=spec.prompt_tokens,
            max_tokens=spec.max_tokens,
            account=spec.account,
            key_account=spec.account.key_account,
            model=spec.model,
            weight=spec.weight,
            max_people=spec.max_people,
            predicted_length=predicted_length.capped(spec.max_tokens),
            cached_tokens=spec.cached_tokens,
        )

    @property
    def tokens(self) -> int:
        """The length of the prompt and the answer so far, which is the KV cache it needs now."""
        return self.prompt_tokens + self.generated

    @property
    def is_suspect(self) -> bool:
        """Whether it may be what crashed an engine. `dispatch/crash_suspects.py` decides that."""
        return self.suspect_chunk_tokens > 0

    @property
    def token_cost(self) -> float:
        """The expected time of the next token, relative to one without speculative decoding."""
        usual_cost = self.spec.usual_token_cost
        if not self.generated or (usual_cost == 1.0 and not self.draft_savings):
            return usual_cost
        spent = usual_cost * _USUAL_COST_TOKENS + self.generated - self.draft_savings
        return min(1.0, max(MIN_TOKEN_COST, spent / (_USUAL_COST_TOKENS + self.generated)))

    @property
    def steps_left(self) -> float:
        """The expected decode steps until the answer ends, allowing for speculative decoding."""
        return self.token_cost * self.predicted_length.expected_remaining(self.generated)

    def likely_generated(self, now: float, step_s: float) -> int:
        """Returns `generated`, or an estimate for an upstream's answer that is not streamed."""
        if self.spec.forwarded and not self.spec.streams and self.state is State.RUNNING:
            return int((now - self.state_since_s) / max(step_s, 1e-9))
        return self.generated

    def set_cached(self, cached_tokens: int, offloaded_tokens: int) -> None:
        """Records a queued request's prefix cache hit, and how much of it is in host memory."""
        self.cached_tokens = cached_tokens
        self.offloaded_tokens = offloaded_tokens
        if self.state is State.PAUSED:
            self.computed = cached_tokens
            self.prefilling = not self.generated or cached_tokens < self.tokens - 1

    def set_state(self, state: State, now: float) -> None:
        """Moves the request to another state. Raises AssertionError if the change is illegal."""
        if state not in _LEGAL_CHANGES[self.state]:
            raise AssertionError(f"request {self.id} cannot go from {self.state} to {state}")
        self.state = state
        self.state_since_s = now


@dataclass(slots=True, eq=False)
class DispatcherRequest(Request):
    """The dispatcher's copy of a request, with the history that only the dispatcher keeps."""

    service_s: float = 0.0  # The time that it has run, up to its last pause or its end.
    cache_hit_tokens: int = 0  # The prompt tokens that it found cached when it first started.
    recomputed_tokens: int = 0  # The further tokens that it would have found, but for eviction.
    max_computed: int = 0  # The highest that `computed` has been.
    was_not_taken: bool = False  # It was sent to an upstream, which did not begin it.

    def set_state(self, state: State, now: float) -> None:
        if self.state is State.RUNNING:
            self.service_s += now - self.state_since_s
        Request.set_state(self, state, now)  # A dataclass with slots cannot use a bare super().

    def wait_again(self, now: float) -> None:
        """Makes a request that its upstream did not take count as never started."""
        Request.set_state(self, State.WAITING, now)
        self.was_not_taken = True
        self.computed = 0

    def continue_from(self, handover: Handover) -> None:
        """Gives a request that has just arrived the progress that it made before a restart."""
        self.service_s = handover.service_s
        self.generated = handover.output_tokens
        if self.generated:
            self.state = State.PAUSED
            self.state_since_s = self.arrival_s

    def ended_event(self, outcome: Outcome, reason: str, now: float) -> Ended:
        """Builds the `Ended` event for a request that the dispatcher itself rejects or ends."""
        used_nothing = self.was_not_taken and self.state is State.WAITING
        return Ended(
            t=max(now, self.state_since_s),
            id=self.id,
            outcome=outcome,
            reason=reason,
            output_tokens=self.generated,
            usage=UpstreamUsage(prompt_tokens=0, cached_tokens=0) if used_nothing else None,
        )

    def interrupted_event(
        self, replica: str, reason: str, recompute_s: float, now: float
    ) -> Paused:
        """Builds the `Paused` event for a running request whose replica has stopped."""
        return Paused(
            t=max(now, self.state_since_s),
            id=self.id,
            reason=reason,
            kept="recompute",
            generated=self.generated,
            cost_s=recompute_s,
            replica=replica,
        )


@dataclass(slots=True, eq=False)
class ReplicaRequest(Request):
    """A replica's copy of a request, with what only its scheduler and its KV cache need."""

    standby: bool = False  # It keeps its cached prefix here, but may not start yet.

    # These come from its `Prompt`. There are no token ids where prefixes are not reused.
    token_ids: array[int] | None = None
    cache_scope: str = ""
    last_message_end: int = 0
    is_conversation: bool = False

    first_token_s: float = 0.0
    last_token_s: float = 0.0
    slice_ends_s: float | None = None  # Resumed to keep `--max-stall`, it may run until then.
    preempted_out_of_order: bool = False  # It was preempted instead of one that ranks worse.
    drafts: DraftStats | None = None

    def in_time_slice(self, now: float) -> bool:
        """Returns whether the request is briefly safe from preemption, having only just resumed.

        That applies when it was resumed to keep the gap between its tokens under `--max-stall`.
        """
        return self.slice_ends_s is not None and (now < self.slice_ends_s or self.prefilling)
