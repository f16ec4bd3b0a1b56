"""Carries out a plan's operations on cells that remember what they were computed from."""

from scheduler.core import step_plan as ops


class Cell:
    def __init__(self, prefix):
        self.prefix = prefix  # a hash of the scope and every token up to its own


def chained(prefix, token):
    return hash((prefix, token))


class ModelEngine:
    """It fails where llama.cpp would give a wrong answer, or run out of room."""

    def __init__(self, settings):
        self.lines = {}
        self.states = {}
        self.pages = {}
        self.bound = {}
        self.stateful = bool(settings.pause and settings.pause.checkpoints)
        self._settings = settings
        self.parcels = {}  # on their way, by request
        self._checked = set()  # requests whose line has been read whole since it was bound

    @property
    def cells(self):
        return len(set().union(*self.lines.values()))

    def execute(self, plan, text_of):
        """`text_of` gives a request's scope, and all its tokens."""
        for op in plan.ops:
            self._apply(op)
            if isinstance(
                op,
                ops.RestorePage
                | ops.SavePage
                | ops.SaveCheckpoint
                | ops.ForkSequence
                | ops.ImportKV,
            ):
                self._check_room()
        for feed in plan.batch:
            line = self.lines[name := self.bound[feed.id]]
            prefix, tokens = text_of(feed.id)
            assert len(line) == feed.start
            assert not (self.stateful and line) or self.states[name] == line[-1].prefix
            first = feed.start if feed.id in self._checked else 0
            self._checked.add(feed.id)
            prefix = line[first - 1].prefix if first else prefix
            for position, token in enumerate(tokens[first : feed.start + feed.num_tokens], first):
                prefix = chained(prefix, token)
                if position >= feed.start:
                    line.append(Cell(prefix))
                assert line[position].prefix == prefix
            self.states[name] = prefix
        self._check_room()

    def _apply(self, op):
        lines = self.lines
        match op:
            case ops.ForkSequence(line, source, cells):
                assert line not in lines and len(lines[source]) >= cells
                lines[line] = lines[source][:cells]
            case ops.BindRequest(id, line):
                self.bound[id] = line
                self._checked.discard(id)
                lines.setdefault(line, [])
            case ops.TrimSequence(line, cells):
                assert not (self.stateful and line in self.states) and cells <= len(lines[line])
                del lines[line][cells:]
            case ops.DropSequence(line):
                del lines[line]
            case ops.SavePage(page, line, start, end, worth):
                assert not (self.stateful and line in self.states) and end <= len(lines[line])
                self.pages[page] = worth, start, [cell.prefix for cell in lines[line][start:end]]
            case ops.RestorePage(page, line):
                _, start, prefixes = self.pages.pop(page)
                assert len(lines.setdefault(line, [])) == start
                lines[line] += map(Cell, prefixes)
            case ops.DiscardPage(page):
                del self.pages[page]
            case ops.SaveCheckpoint(page, line, worth):
                self.pages[page] = worth, self.states[line]
            case ops.LoadCheckpoint(page, line):
                self.states[line] = self.pages[page][1]
            case ops.ClearState(line):
                self.states.pop(line, None)
            case ops.ExportKV(id, line, cells, pages, worth):
                assert not (cells and self.stateful and line in self.states)
                pooled = [(worth, 0, [c.prefix for c in lines[line][:cells]])] if cells else []
                self.parcels[id] = pooled + [self.pages[page] for page in pages]
            case ops.ImportKV(id, pages):
                self.pages |= zip(pages, self.parcels.pop(id), strict=True)

    def _check_room(self):
        settings = self._settings
        # Cells that lines share count once, which is slow to find out and can only lower the sum.
        most = sum(map(len, self.lines.values()))
        assert most <= settings.kv_tokens or self.cells <= settings.kv_tokens
        assert len(self.lines) <= settings.slots + settings.cached_prefixes
        hosted = sum(page[0] for page in self.pages.values())
        assert settings.host_tokens is None or hosted <= settings.host_tokens
