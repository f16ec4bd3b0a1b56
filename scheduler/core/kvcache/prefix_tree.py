"""The tree of prefixes, and the search for the longest that a request can start from."""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from scheduler.core.request import ReplicaRequest

SHARED = -1  # in place of a conversation, on a node that several have used


class HostPage(NamedTuple):
    """A piece of host memory: the cells from `start` to `end`, or the state after `end`."""

    id: int
    start: int
    end: int
    size: int  # in cells
    tenant: str


@dataclass(slots=True, eq=False)
class Node:
    """The tokens from `start` to `end` of every prompt that passes through it.

    Its cells are in the pool up to `resident`. The rest are in `pages`, or have yet to be read by
    its `reader`. Siblings may begin alike, where one could not start from the other's cells.
    """

    parent: Node | None
    start: int = 0
    resident: int = 0
    end: int = 0
    tokens: array[int] | None = None  # none where the whole tree is one request's own
    first: int = 0  # of its tokens
    tenant: str = ""  # It counts in the quota of the tenant whose request computed it.
    children: dict[int, list[Node]] = field(default_factory=dict)  # by their first token
    resident_children: list[Node] = field(
        default_factory=list
    )  # the children that have cells in the pool
    pages: list[HostPage] = field(default_factory=list)
    checkpoints: dict[int, HostPage] = field(default_factory=dict)  # by position
    seq_id: int = 0  # the engine's sequence that ends here; it holds the ancestors' cells too
    writer: ReplicaRequest | None = None  # the running request whose newest cells these are
    ref_count: int = 0  # running requests that pass through it
    claims: dict[ReplicaRequest, int] = field(
        default_factory=dict
    )  # waiting ones, and how far they reach

    # Of its last use.
    used_s: float = 0.0
    kind: int = 0  # of turn
    conversation: int = 0
    passed_over: bool = False  # its conversation has gone on another way

    def each_child(self) -> list[Node]:
        return [child for alike in self.children.values() for child in alike]

    def adopt(self, child: Node) -> None:
        child.parent = self
        child.first = child.tokens[0] if child.tokens else 0
        self.children.setdefault(child.first, []).append(child)

    def disown(self, child: Node) -> None:
        self.children[child.first].remove(child)
        if not self.children[child.first]:
            del self.children[child.first]

    def _give_place(self, other: Node) -> None:
        """Among its parent's children. The other begins with the same token."""
        assert self.parent is not None
        other.parent = self.parent
        other.first = self.first
        for siblings in (self.parent.children[self.first], self.parent.resident_children):
            if self in siblings:
                siblings[siblings.index(self)] = other

    def path(self) -> list[Node]:
        """Itself and its ancestors, the root apart."""
        nodes = []
        node = self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes

    def subtree(self) -> Iterator[Node]:
        nodes = [self]
        for node in nodes:
            nodes += node.each_child()
            yield node

    def agrees_until(self, ids: array[int] | None, limit: int) -> int:
        end = min(self.end, limit)
        if self.tokens is None or ids is None or end <= self.start:
            return end
        count = end - self.start
        own = np.frombuffer(self.tokens, np.intc, count)
        differs = own != np.frombuffer(ids, np.intc, count, self.start * ids.itemsize)
        first = int(differs.argmax())
        return self.start + first if differs[first] else end

    def agrees_up_to(self, ids: array[int], position: int) -> bool:
        """Whether it has those tokens that far. This is much cheaper than `agrees_until`."""
        count = max(0, position - self.start)
        if self.tokens is None or position > self.end:
            return False
        return self.tokens[:count] == ids[self.start : self.start + count]

    def page_end(self, position: int) -> int:
        """A page comes back whole or not at all."""
        return next((p.end for p in self.pages if p.start < position < p.end), position)

    def split(self, at: int) -> Node:
        """Returns a new parent that ends at `at`, which must not be inside a page."""
        upper = Node(self.parent, self.start, min(self.resident, at), at, tenant=self.tenant)
        self._give_place(upper)
        if self.tokens is not None:
            cut = at - self.start
            upper.tokens = self.tokens[:cut]
            self.tokens = self.tokens[cut:]
        upper.pages = [page for page in self.pages if page.end <= at]
        self.pages = self.pages[len(upper.pages) :]
        upper.checkpoints = {p: self.checkpoints.pop(p) for p in list(self.checkpoints) if p <= at}
        if self.resident <= at and self.writer is None:
            upper.seq_id = self.seq_id
            self.seq_id = 0
        else:
            upper.resident_children.append(self)
        upper.ref_count = self.ref_count
        upper.claims = dict(self.claims)
        upper.used_s = self.used_s
        upper.kind = self.kind
        upper.conversation = self.conversation
        self.start = at
        self.resident = max(self.resident, at)
        upper.adopt(self)
        return upper

    def absorb_parent(self) -> Node:
        """It must be an only child, of a parent that is all in the pool. Returns that parent."""
        upper = self.parent
        assert upper is not None
        upper._give_place(self)
        if self.tokens is not None and upper.tokens is not None:
            self.tokens = upper.tokens + self.tokens
        self.checkpoints |= upper.checkpoints
        self.claims |= upper.claims
        self.start = upper.start
        return upper


class PrefixMatch(NamedTuple):
    node: Node  # where `cells` ends, unless that has been split since
    cells: int  # that a request can start from now
    edge: int  # the same, or the end of the page that they end in
    common: int  # tokens that some prompt has in common with it, usable or not
    leader: Node | None = None  # a reader that has yet to get as far as `awaited`
    awaited: int = 0


def match_prefix(
    root: Node, ids: array[int] | None, limit: int, stateful: bool, hosted: bool
) -> PrefixMatch:
    """A `stateful` model can start only from a checkpoint. Unless `hosted`, pages do not count."""
    best = root
    leader = None
    cells = common = awaited = 0
    nodes = [root]
    for node in nodes:
        for child in node.children.get(ids[node.end] if ids else 0, ()):
            if ids and stateful and common > child.start:
                # Thousands of siblings may begin alike, so those that add nothing are skipped.
                useful = min(common + 1, child.end, *child.checkpoints)
                if child.writer is not None:
                    useful = min(useful, max(child.resident, awaited) + 1)
                if not child.agrees_up_to(ids, useful):
                    continue
            if (reach := child.agrees_until(ids, limit)) <= child.start:
                continue
            common = max(common, reach)
            ready = reach if hosted and child.writer is None else min(reach, child.resident)
            if ready == child.end:
                nodes.append(child)
            if child.writer is not None and reach > max(ready, awaited):
                leader = child
                awaited = reach
            if stateful:
                ready = max((p for p in child.checkpoints if p <= ready), default=0)
            if ready > max(cells, child.start):
                best = child
                cells = ready
    return PrefixMatch(best, cells, best.page_end(cells), common, leader, awaited)
