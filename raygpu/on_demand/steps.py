"""What begins a step in each worker, from what its journal shows of the last few. Pure."""

from __future__ import annotations

import collections
import dataclasses
import statistics
from collections.abc import Sequence

from raygpu.report.record.loop import find_loop
from raygpu.report.record.model import Record
from raygpu.runtime.artifacts.journal.model import Journal, Span, Who
from raygpu.runtime.config.patterns import matches
from raygpu.runtime.profiling.on_demand import Lap

_LAPS_LOOKED_AT, _LAPS_COMPARED = 4, 3
_MARK = ("step", "step")


def laps(journals: Sequence[Journal], step_on: Sequence[str], lead: float) -> dict[tuple[str, int], Lap]:
    """By host and pid. Each begins with the first step that an order can still reach in `lead` seconds.

    A step is a call that `step_on` matches, else what `raygpu.step()` ends, else an iteration of the job's loop.
    """
    found: dict[tuple[str, int], Lap] = {}
    by_role: dict[str | None, list[tuple[Who, Lap, list[float]]]] = collections.defaultdict(list)
    iterations = [] if step_on else _iterations(journals)
    now = max((journal.seen for journal in journals), default=0)
    for journal in (journal for journal in journals if journal.alive):
        marks = _marks(journal, step_on)
        if marks:
            last = marks[-1]
            lap = Lap(last.kind, last.name, last.number, last.number + 1, at_end=True)
            by_role[journal.who.role].append((journal.who, lap, [span.end for span in marks[-_LAPS_LOOKED_AT:]]))
        elif iterations and (regular := _in_each(journal, iterations) or _until_seen(journal, iterations)):
            starts = [*(start for _, start, _ in iterations[-_LAPS_LOOKED_AT:]), iterations[-1][2]]
            by_role[None].append((journal.who, _from(regular, iterations[-1][0] + 1), starts))
    for members in by_role.values():  # the ranks of a role record the same steps, and so do all roles of a loop
        first = max(lap.step + 1 + _passing(starts, now, lead) for _, lap, starts in members)
        if first - min(lap.step for _, lap, _ in members) > 2 + 2 * _passing(members[0][2], now, lead):
            found |= {(who.host, who.pid): _from(lap, lap.step + 1) for who, lap, _ in members}  # not in lockstep
        else:
            found |= {(who.host, who.pid): _from(lap, first) for who, lap, _ in members}
    return found


def iteration_seconds(journals: Sequence[Journal]) -> float | None:
    lengths = [end - start for _, start, end in _iterations(journals)[-_LAPS_LOOKED_AT:]]
    return statistics.median(lengths) / 1e9 if lengths else None


def longest_seconds(journals: Sequence[Journal]) -> float:
    """Of the latest spans: so long may a healthy worker be without a boundary."""
    latest = (span for journal in journals for span in journal.spans[-200:] if span.name != "__init__")
    return max((span.end - span.start for span in latest), default=0) / 1e9


def _marks(journal: Journal, step_on: Sequence[str]) -> list[Span]:
    names = {span.name for span in journal.spans if span.kind == "call"}
    chosen = {("call", name) for name in names if matches(step_on, [name])} or {_MARK}
    spans = [span for span in journal.spans if span[:2] in chosen]
    return [span for span in spans if span[:2] == spans[-1][:2]]


def _iterations(journals: Sequence[Journal]) -> list[tuple[int, float, float]]:
    """Their numbers, starts and ends."""
    loop = find_loop(Record.of(journals)) if journals else None
    return [(lap.number, lap.start * 1e3, lap.end * 1e3) for lap in loop.laps] if loop else []


def _in_each(journal: Journal, iterations: Sequence[tuple[int, float, float]]) -> Lap | None:
    """The first call or stage of the last iteration, of those that come equally often in each."""
    latest = iterations[-_LAPS_COMPARED:]
    slack = 1e4 + journal.clock_error  # nanoseconds; the loop's times are rounded
    spans = sorted(
        (span for span in [*journal.spans, *journal.running] if span.kind in ("call", "stage")),
        key=lambda span: span.start,
    )
    rounds = [[span for span in spans if start <= span.start + slack < end] for _, start, end in latest]
    counts = [collections.Counter(span[:2] for span in one) for one in rounds]
    for span in rounds[-1]:
        if len({count[span[:2]] for count in counts}) == 1:
            return Lap(span.kind, span.name, span.number, iterations[-1][0], stride=counts[-1][span[:2]])
    return None


def _until_seen(journal: Journal, iterations: Sequence[tuple[int, float, float]]) -> Lap | None:
    """Journals are not read at one moment, so this one may lack the last iterations that the others show."""
    known = [one for one in iterations if one[2] <= journal.seen]
    return _in_each(journal, known) if len(known) >= _LAPS_COMPARED else None


def _passing(starts: Sequence[float], now: float, lead: float) -> int:
    """How many more steps will begin within `lead` seconds. One that is overdue may take any time."""
    if len(starts) < 2:
        return 0
    period, since = max((starts[-1] - starts[0]) / (len(starts) - 1), 1), now - starts[-1]
    return int((lead * 1e9 + (since if 0 < since < period else 0)) / period)


def _from(lap: Lap, step: int) -> Lap:
    return dataclasses.replace(lap, number=lap.number + (step - lap.step) * lap.stride, step=step)
