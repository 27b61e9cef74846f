"""What each rank says of a stuck collective, and what follows from comparing them."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace

from raygpu.why.logs.causes.collective_mismatch import MISMATCH
from raygpu.why.logs.causes.collective_timeout import TIMEOUT
from raygpu.why.logs.causes.rank_absent import ABSENT
from raygpu.why.logs.lines import Line, Who
from raygpu.why.logs.roster import Roster
from raygpu.why.logs.signs import Sign

LITERALS = {"WorkNCCL(", "ast enqueued", "but didn't join", "is running collective"}
_MOST_RANKS = 20_000
_WORLD = "default_pg"
_WORK = re.compile(
    r"\[Rank (?P<rank>\d{1,6})\] (?:Watchdog c|C)aught collective operation timeout: WorkNCCL\("
    r"(?:SeqNum=(?P<number>\d{1,18}), )?OpType=(?P<op>\w+)(?:, NumelIn=(?P<size>\d+))?"
)
_GLOO = re.compile(r"Timed out waiting \d+ms for (?:recv|send) operation")
_GROUP = re.compile(
    r"\[PG (?:ID )?(?P<id>\d+)(?: PG GUID (?P<guid>\w+))? ?(?:\((?P<name>[^)]*)\))? Rank (?P<rank>\d{1,6})\]"
)
_ENQUEUED = re.compile(r"[Ll]ast enqueued (?:NCCL )?work: (-?\d{1,18})")
_LAGGING = re.compile(r"\[(\d[\d, ]{0,4000})\] finished collective #\d+, but didn't join")
_PRINT = re.compile(
    r"Rank (\d{1,6}) is running collective: CollectiveFingerPrint\((.{0,300}?)(?:, TensorDev|\)[,.]|\)$)"
)
_PARAMS = re.compile(r"Rank (\d{1,6}) has (\d+) params, while rank (\d{1,6}) has inconsistent (-?[1-9]\d*) params")
_NUMBERED_APART = ("SEND", "RECV", "COALESCED")  # point-to-point calls have a counter of their own
_EVEN_SIZES = ("ALLREDUCE", "BROADCAST", "REDUCE", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE")


@dataclass
class Wait:
    line: Line
    group_rank: int | None = None
    number: int | None = None
    op: str | None = None
    size: str | None = None
    group: str | None = None
    rank: int | None = None  # global

    @property
    def call(self) -> str:
        name = (self.op or "the collective").strip("_").lower()
        return name if self.number is None else f"{name} {self.number}"


@dataclass(frozen=True)
class Finding:
    sign: Sign
    ranks: list[int] = field(default_factory=list)
    says: str | None = None
    lines: list[Line] = field(default_factory=list)


class Collectives:
    def __init__(self) -> None:
        self._waits: dict[tuple[Who, int | None], Wait] = {}
        self._enqueued: dict[tuple[Who, str, int], tuple[int, Line]] = {}  # by speaker, group and rank in it
        self._lagging: list[Line] = []
        self._prints: dict[int, str] = {}  # what each rank passed, where torch compared them
        self._compared_in_subgroup = False

    def note(self, line: Line) -> None:
        body, who = line.body, line.who
        if len(self._waits) + len(self._enqueued) + len(self._prints) > 3 * _MOST_RANKS:
            return
        for work in _WORK.finditer(body) if "WorkNCCL(" in body else ():
            rank, number = int(work["rank"]), int(work["number"]) if work["number"] else None
            wait = self._waits.setdefault((who, rank), Wait(line, rank, number, work["op"], work["size"]))
            wait.line = line if line.repeats > wait.line.repeats else wait.line
        if _GLOO.search(body):
            self._waits.setdefault((who, None), Wait(line))
        if found := _GROUP.search(body):
            rank = int(found["rank"])
            # The ID counts this process's NCCL groups, so beside a default group of gloo's, 0 is a subgroup.
            is_world = found["name"] == _WORLD or (found["guid"] or found["id"]) == "0"
            group = _WORLD if is_world else found["guid"] or f"local {found['id']}"
            is_own_failure = "dump signal" not in body and ("watchdog" in body or "Timeout at" in body)
            if is_own_failure and (own := self._waits.get((who, rank))):
                own.group = own.group or group
            if enqueued := _ENQUEUED.search(body):
                self._enqueued[who, group, rank] = int(enqueued[1]), line
        if "didn't join" in body and _LAGGING.search(body) and not self._lagging:
            self._lagging.append(line)
        if "FingerPrint" in body:
            self._note_comparison(who, _PRINT.findall(body))
        elif "inconsistent" in body and (found := _PARAMS.search(body)):
            self._note_comparison(who, [(found[1], found[2]), (found[3], found[4])])

    def _note_comparison(self, who: Who, passed: list[tuple[str, str]]) -> None:
        """The speaker comes first, with its rank in the group."""
        self._compared_in_subgroup |= bool(passed) and who.rank not in (None, int(passed[0][0]))
        for rank, call in passed:
            self._prints.setdefault(int(rank), call)

    def forget(self, source: str) -> None:
        """The job was started again, and went on."""
        self._waits = {key: wait for key, wait in self._waits.items() if wait.line.source != source}
        self._enqueued = {key: entry for key, entry in self._enqueued.items() if entry[1].source != source}
        self._lagging = [line for line in self._lagging if line.source != source]

    def waits(self, roster: Roster) -> list[Wait]:
        """`[Rank 3]` counts within a group. Where no line says more, it is taken as global if no two ranks share it."""
        waits = [replace(wait, rank=roster.resolve(wait.line.who).rank) for wait in self._waits.values()]
        numbers = [wait.group_rank for wait in waits]
        is_world = len(set(numbers)) == len(numbers) and all(wait.rank in (None, wait.group_rank) for wait in waits)
        for wait in waits:
            if wait.rank is None and (wait.group == _WORLD or (wait.group is None and is_world)):
                wait.rank = wait.group_rank
        if is_world and {wait.group for wait in waits} <= {None, _WORLD}:
            return [replace(wait, group=_WORLD) for wait in waits]
        return waits

    def odd_ones(self, roster: Roster) -> Finding:
        """From the calls that TORCH_DISTRIBUTED_DEBUG=DETAIL prints, and the parameters that DDP counts."""
        ranks = _minority((rank, call, 1) for rank, call in self._prints.items())
        size = max(roster.declared_size, max(self._prints, default=0) + 1)
        if (
            self._compared_in_subgroup or 2 * (len(self._prints) - len(ranks)) <= size
        ):  # the odd ones may be all we hear
            return Finding(MISMATCH)
        says = "{who} entered another collective than the others, or passed another shape."
        return Finding(MISMATCH, ranks, says if ranks else None)

    def explain(self, roster: Roster, complaining: set[int]) -> Finding:
        """`complaining` are the ranks that showed in some other way that they were waiting."""
        waits = self.waits(roster)
        if self._lagging and all(wait.group == _WORLD for wait in waits):
            ranks = re.findall(r"\d{1,6}", _LAGGING.findall(self._lagging[0].body)[0])
            return Finding(ABSENT, list(map(int, ranks)), lines=self._lagging)
        if len({wait.line.who.worker for wait in waits} - {None}) > 1:  # each role may count its ranks from 0
            return Finding(TIMEOUT)
        groups: dict[str, list[Wait]] = defaultdict(list)
        for wait in waits:
            if wait.group and wait.op and wait.op not in _NUMBERED_APART and not wait.group.startswith("local"):
                groups[wait.group].append(wait)
        silent, size = _silent(waits, roster, complaining | self._busy_ranks(waits))
        findings = (
            *(_same_number_differs(members) for members in groups.values()),
            *(self._behind(group, members, waits, roster) for group, members in groups.items()),
            _absent(waits, silent, size, roster),
            _calls_differ(groups[_WORLD]) if not silent and len(groups[_WORLD]) == len(waits) else None,
        )
        return next(filter(None, findings), Finding(TIMEOUT))

    def _busy_ranks(self, waits: list[Wait]) -> set[int]:
        """Those that enqueued the collective of the whole job, whether or not they logged a time-out."""
        stuck = min((wait.number for wait in waits if wait.group == _WORLD and wait.number), default=None)
        entries = self._enqueued.items() if stuck else ()
        return {rank for (_, group, rank), (last, _) in entries if group == _WORLD and stuck and last >= stuck}

    def _behind(self, group: str, members: list[Wait], waits: list[Wait], roster: Roster) -> Finding | None:
        """Ranks whose own counter shows that they never enqueued it, and that wait nowhere else."""
        first = min(members, key=lambda wait: wait.number or 0)
        waiting = {wait.rank for wait in waits}
        behind: dict[int, Line] = {}
        for (who, its_group, group_rank), (last, line) in self._enqueued.items():
            rank = group_rank if group == _WORLD else roster.resolve(who).rank
            if its_group == group and last < (first.number or -1) and rank is not None and rank not in waiting:
                behind[rank] = line
        if not behind:
            return None
        if any(line.repeats for line in behind.values()):  # Ray folds lines that differ only in their numbers
            return None
        says = f"{{who}} never entered {first.call}, which the others wait in."
        return Finding(ABSENT, sorted(behind), says, list(behind.values()))


def _silent(waits: list[Wait], roster: Roster, present: set[int]) -> tuple[list[int], int]:
    """The ranks that said nothing, and the job's size as far as it shows."""
    present = present | {wait.rank for wait in waits if wait.rank is not None}
    size = max(roster.declared_size, max(present | roster.ranks, default=-1) + 1)
    if sum(wait.line.repeats or 1 for wait in waits) >= size:
        return [], size
    return [rank for rank in range(size) if rank not in present], size


def _absent(waits: list[Wait], silent: list[int], size: int, roster: Roster) -> Finding | None:
    """Silence counts only if nearly all ranks speak: the log may be of one node, or cut short."""
    if not silent or not waits or any(wait.line.repeats or wait.rank is None for wait in waits):
        return None
    is_pair = size == 2 == roster.declared_size and len(waits) == 1 and roster.shows_all(silent)
    is_few = 4 * len(silent) <= size or (size == 3 == roster.declared_size and len(silent) == 1)
    is_whole_node = len(silent) >= 4 and not roster.shows_all(silent)
    may_be_excerpt = len(waits) < 7 and size > roster.declared_size and not roster.shows_all(silent)
    if not (is_pair or is_few) or is_whole_node or may_be_excerpt:
        return None
    says = f"{{who}} never entered {waits[0].call}: of {size} ranks, only the others say that they wait."
    return Finding(ABSENT, silent, says)


def _same_number_differs(members: list[Wait]) -> Finding | None:
    numbers = {wait.number for wait in members}
    return _calls_differ(members) if len(numbers) == 1 and None not in numbers else None


def _calls_differ(members: list[Wait]) -> Finding | None:
    sized = [(wait, (wait.op, wait.size if wait.op in _EVEN_SIZES else None)) for wait in members]
    examples = {call: wait for wait, call in reversed(sized)}
    if len(examples) < 2:
        return None
    ranks = _minority((wait.rank, call, wait.line.repeats or 1) for wait, call in sized)
    lines = [wait.line for wait in examples.values()]
    odd = [wait for wait in members if wait.rank in ranks]
    if not odd or any(wait.line.repeats for wait in odd):
        return Finding(MISMATCH, lines=lines)
    usual = next(wait for wait in members if wait.rank not in ranks)
    if odd[0].call == usual.call:
        return Finding(MISMATCH, ranks, f"{{who}} passed another size than the others to {usual.call}.", lines)
    return Finding(MISMATCH, ranks, f"{{who}} entered {odd[0].call}, while the others wait in {usual.call}.", lines)


def _minority(votes: Iterable[tuple[int | None, Hashable, int]]) -> list[int]:
    """The ranks that differ from more than half of all."""
    votes = list(votes)
    counts: Counter[Hashable] = Counter()
    for _, call, weight in votes:
        counts[call] += weight
    for usual, count in counts.most_common(1):
        if 2 * count > counts.total():
            return sorted({rank for rank, call, _ in votes if call != usual and rank is not None})
    return []
