"""One pass over the logs, in bounded memory. It keeps the events that the job has not outlived."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from raygpu.why.logs import causes, collectives, progress, roster, tracebacks
from raygpu.why.logs.causes.collective_timeout import TIMEOUT
from raygpu.why.logs.causes.doubts import UNREAD
from raygpu.why.logs.events import Event, event_of
from raygpu.why.logs.files import Log
from raygpu.why.logs.lines import Line, Who, parse_line
from raygpu.why.logs.progress import Progress
from raygpu.why.logs.signs import Weight

MOST_EVENTS = 20_000
_STEPS_TO_SURVIVE = 2  # one step can be printed late, or by a rank that has not yet noticed
_LINES_AT_START = 2000
_LINES_AFTER_EVENT = 2000
_LINES_AFTER_HIT = 4
_TAIL_BYTES = 4096  # of each chunk, always read: a sample of the job's progress
_DIGITS = b"0123456789"
_ESCAPE = re.compile(rb"\x1b\[[0-9;?]{0,20}[A-Za-z]")
_RANK_OF_PID = re.compile(rb" pid=\d+[^\n\[]{0,80}\[rank\d+\]:")
_RANK_IN_NAME = re.compile(rb"\[rank=\d+\] pid=\d+[^\n)]{0,80}")


def _fewest(literals: set[str]) -> list[bytes]:
    return [word.encode() for word in literals if not any(other in word for other in literals - {word})]


_WORDS = _fewest(causes.LITERALS | collectives.LITERALS | progress.LITERALS | roster.LITERALS | tracebacks.LITERALS)


class Scan:
    def __init__(self) -> None:
        self.roster = roster.Roster()
        self.collectives = collectives.Collectives()
        self.events: list[Event] = []
        self.survived: deque[Event] = deque(maxlen=3)
        self.progress: dict[Progress, Line] = {}  # the latest of each kind
        self.finish: Line | None = None  # with no progress after it
        self.logs: list[Log] = []
        self.has_text = False
        self._count = 0

    def read(self, log: Log) -> None:
        self.logs.append(log)
        self._log = log
        self._open: dict[object, Event] = {}
        self._tracebacks = tracebacks.Tracebacks()
        self._progress = progress.ProgressReader()
        self._finish: Line | None = None
        self._plain_lines = 0
        self._attention = _LINES_AT_START  # lines to read one by one before skipping to the next telling word
        writer = Who(log.name, pid=log.pid, task=log.rank)
        for number, text in self._lines(log):
            for line in parse_line(log.name, number, text, writer):
                self._read_line(line)
        for event in self._open.values():
            event.plain_lines_after += self._plain_lines
        self.events += self._open.values()
        self.finish = self._finish or self.finish

    def _lines(self, log: Log) -> Iterator[tuple[int, str]]:
        number = 1
        for chunk in log.chunks():
            chunk = _ESCAPE.sub(b"", chunk)
            self.has_text = self.has_text or bool(chunk.strip())
            position = 0
            for hit in [*_telling_lines(chunk), len(chunk)]:
                while position < len(chunk) and position <= hit:
                    if self._attention <= 0 and position < len(chunk) - _TAIL_BYTES:
                        start = max(position, chunk.rfind(b"\n", 0, min(hit, len(chunk) - _TAIL_BYTES)) + 1)
                        number += chunk.count(b"\n", position, start)
                        position = start
                    end = chunk.find(b"\n", position) + 1 or len(chunk)
                    self._attention = max(self._attention - 1, _LINES_AFTER_HIT if end > hit else 0)
                    yield number, chunk[position:end].decode(errors="replace")
                    number += chunk.endswith(b"\n", 0, end)
                    position = end

    def _read_line(self, line: Line) -> None:
        self.roster.note(line)
        traceback, is_code = self._tracebacks.read(line, self.roster.summarised.get(line.who.stream))
        if is_code:
            self._attention = max(self._attention, 50)
            return
        self.collectives.note(line)
        event = event_of(line, traceback)
        if event and not (self._log.is_service and _is_routine(event)):
            self._keep(event)
            for rank in traceback.other_ranks if traceback else ():
                self._keep(replace(event, who=event.who._replace(rank=rank)))
        elif self._open:
            self._plain_lines += progress.is_plain(line)
        if (event is None or event.sign is UNREAD) and (found := self._progress.read(line)):
            self._advance(found, line)

    def _keep(self, event: Event) -> None:
        if event.sign.weight >= Weight.OPEN and self._finish and not event.fatal:  # the noise of a shutdown
            return
        if event.sign.cause == "crash" and not (event.traceback and event.traceback.gap == 0):
            event.traceback = self._tracebacks.expect_crash_stack(event.line.who)
        self._count += 1
        event.order = self._count
        self.roster.add(event.who)
        self._attention = _LINES_AFTER_EVENT
        has_frames = bool(event.traceback and event.traceback.frames)
        # An old fault in the kernel's log must not stand for today's.
        day = (event.line.inner_time or ())[:2] if event.sign.weight in (Weight.OUTSIDE, Weight.HINT) else None
        key = event.kind, event.who, event.details.get("ranks"), bool(event.line.repeats), has_frames, event.fatal, day
        before = self._open.get(key)
        if before and before.outlived:
            del self._open[key]
        # The first events are the ones that count; a flood of doubts must not crowd out a cause.
        if len(self._open) + len(self.events) < MOST_EVENTS // (2 if event.sign.weight > Weight.LINK else 1):
            self._open.setdefault(key, event).plain_lines_after = -self._plain_lines

    def _advance(self, found: Progress, line: Line) -> None:
        self.progress[found] = line
        if found is not Progress.BAR:  # a bar is redrawn when it closes
            self._finish = line if found in (Progress.FINISHED, Progress.SUCCEEDED) else None
        for key, event in list(self._open.items()):
            event.outlived |= found is not Progress.BAR or event.steps_after > 0
            event.steps_after += {Progress.STEP: 1, Progress.BAR: 0.5}.get(found, 0)
            if _has_survived(event, found, line):
                del self._open[key]
                if event.sign is TIMEOUT:
                    self.collectives.forget(line.source)
                if event.fatal:
                    self.roster.restart(event.who.stream)
                if event.sign.weight <= Weight.WAITING:
                    self.survived.append(event)
        if not self._open:
            self._attention = min(self._attention, _LINES_AFTER_HIT)


def _is_routine(event: Event) -> bool:
    """For one of Ray's services. The autoscaler logs what it catches, such as a metrics port that another Ray holds."""
    return event.sign is UNREAD or bool(event.traceback and event.traceback.gap == 0 and not event.fatal)


def _has_survived(event: Event, found: Progress, line: Line) -> bool:
    if event.line.feed != line.feed and event.fatal:
        return False
    if found is Progress.SUCCEEDED or event.steps_after >= _STEPS_TO_SURVIVE:
        return True
    if event.sign.weight in (Weight.WAITING, Weight.DOUBT):
        return event.outlived
    return found is Progress.FINISHED and event.steps_after >= 1


def _telling_lines(chunk: bytes) -> list[int]:
    """An offset in each line that holds one of the readers' words."""
    # Most lines of a long log differ only in their numbers, so far less text than the chunk needs searching.
    shapes = b"\n".join(set(chunk.translate(None, _DIGITS).split(b"\n")))
    hits = []
    for word in _WORDS:
        position = 0
        if word.translate(None, _DIGITS) in shapes:
            while (position := chunk.find(word, position)) >= 0:
                hits.append(position)
                position = chunk.find(b"\n", position) + 1 or len(chunk)
    for shape, pattern in ((b"[rank]:", _RANK_OF_PID), (b"[rank=]", _RANK_IN_NAME)):
        if shape in shapes:  # one line of each process is enough
            hits += {found[0]: found.start() for found in pattern.finditer(chunk)}.values()
    return sorted(hits)
