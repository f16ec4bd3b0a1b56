"""A stand-in's engine: continuous batching over a paged KV cache, with no model.

As in vLLM and SGLang, requests start in the order of arrival while a slot and KV blocks are free,
the newest is preempted when the blocks run out, and idle blocks stay as a prefix cache until they
are the least recently used. Everything here runs on the stand-in's event loop.
"""

import asyncio
import math
from collections import Counter, deque
from dataclasses import dataclass, field

BLOCK_TOKENS = 16


@dataclass(eq=False)
class Sequence:
    """One answer. The engine puts the text of each new token in `output`, beside this object."""

    index: int
    prompt: list
    length: int
    finish_reason: str
    salt: str
    output: asyncio.Queue
    generated: int = 0
    cached_tokens: int | None = None  # This is set when the sequence first starts.
    blocks: list = field(default_factory=list)  # These are the hashes of its full blocks.

    @property
    def tokens(self):
        return self.prompt + [f"w{number}" for number in range(self.generated)]

    @property
    def is_finished(self):
        return self.generated >= self.length

    @property
    def blocks_needed(self):
        """The blocks that the sequence fills once it has one more token."""
        return math.ceil((len(self.prompt) + self.generated + 1) / BLOCK_TOKENS)


@dataclass
class Engine:
    """The sizes and times of a stand-in, which a test may change, and what it has done."""

    slots: int = 4
    kv_tokens: int = 65_536
    step_s: float = 0.002
    step_s_per_request: float = 0.0
    prefill_s_per_token: float = 0.0
    steps_left: float = math.inf  # At 0, requests are admitted and nothing is generated.

    running: list = field(default_factory=list)
    waiting: deque = field(default_factory=deque)
    peak_running: int = 0
    peak_waiting: int = 0
    preemptions: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0

    _users: Counter = field(default_factory=Counter)  # How many sequences use each full block.
    _idle_blocks: dict = field(default_factory=dict)  # The least recently used comes first.

    @property
    def used_tokens(self):
        """The KV cache that running requests take. Idle cached prefixes count as free."""
        own_blocks = sum(one.blocks_needed - len(one.blocks) for one in self.running)
        return (len(self._users) + own_blocks) * BLOCK_TOKENS

    def add(self, sequence):
        self.waiting.append(sequence)

    def abort(self, sequence):
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        elif sequence in self.running:
            self._release(sequence)

    def forget_prefixes(self):
        self._idle_blocks.clear()

    async def run(self):
        while True:
            computed = self._schedule()
            if not self.running or self.steps_left <= 0:
                await asyncio.sleep(0.005)
                continue
            self.steps_left -= 1
            batch = list(self.running)
            decode_s = self.step_s + self.step_s_per_request * len(batch)
            await asyncio.sleep(decode_s + self.prefill_s_per_token * computed)
            for sequence in batch:
                if sequence in self.running:
                    self._generate(sequence)

    def _schedule(self):
        """Preempts and starts sequences, and returns how many prompt tokens need computing."""
        while self.used_tokens > self.kv_tokens and len(self.running) > 1:
            self.waiting.appendleft(self.running[-1])
            self._release(self.running[-1])
            self.preemptions += 1
        computed = 0
        while self.waiting and len(self.running) < self.slots and self._fits(self.waiting[0]):
            computed += self._start(self.waiting.popleft())
        free_blocks = max(0, self.kv_tokens - self.used_tokens) // BLOCK_TOKENS
        while len(self._idle_blocks) > free_blocks:
            del self._idle_blocks[next(iter(self._idle_blocks))]
        self.peak_running = max(self.peak_running, len(self.running))
        self.peak_waiting = max(self.peak_waiting, len(self.waiting))
        return computed

    def _fits(self, sequence):
        shared = sum(block in self._users for block in _block_hashes(sequence))
        more_tokens = (sequence.blocks_needed - shared) * BLOCK_TOKENS
        return not self.running or self.used_tokens + more_tokens <= self.kv_tokens

    def _start(self, sequence):
        tokens = len(sequence.tokens)
        hits = 0
        # The last token is always computed, since its logits are needed.
        for block in _block_hashes(sequence)[: (tokens - 1) // BLOCK_TOKENS]:
            if block not in self._users and block not in self._idle_blocks:
                break
            hits += BLOCK_TOKENS
        if sequence.cached_tokens is None:
            sequence.cached_tokens = hits
            self.cached_tokens += hits
            self.prompt_tokens += tokens
        self.running.append(sequence)
        self._hold_full_blocks(sequence)
        return tokens - hits

    def _generate(self, sequence):
        text = f" w{sequence.generated}"
        sequence.generated += 1
        self.generated_tokens += 1
        if (len(sequence.prompt) + sequence.generated) % BLOCK_TOKENS == 0:
            self._hold_full_blocks(sequence)
        if sequence.is_finished:
            self._release(sequence)
        sequence.output.put_nowait((sequence, text, sequence.is_finished))

    def _hold_full_blocks(self, sequence):
        for block in _block_hashes(sequence)[len(sequence.blocks) :]:
            sequence.blocks.append(block)
            self._users[block] += 1
            self._idle_blocks.pop(block, None)

    def _release(self, sequence):
        self.running.remove(sequence)
        while sequence.blocks:  # The end of a sequence is evicted before its start.
            block = sequence.blocks.pop()
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                self._idle_blocks[block] = None


def _block_hashes(sequence):
    """Returns a hash for each full block, which depends on the salt and on all earlier tokens."""
    tokens = sequence.tokens
    hashes = [hash(sequence.salt)]
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        hashes.append(hash((hashes[-1], *tokens[end - BLOCK_TOKENS : end])))
    return hashes[1:]
