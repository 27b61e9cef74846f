"""What `raygpu why` and the watch conclude, as JSON and as printed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from raygpu.runtime.redaction import scrubbed
from raygpu.runtime.wording import printable, runs

State = Literal["running", "hung", "failed", "finished", "unknown"]
Cause = Literal[
    "rank-absent",
    "collective-mismatch",
    "collective-timeout",
    "exception",
    "crash",
    "cuda-oom",
    "host-oom",
    "shm-full",
    "unschedulable",
    "network",
    "cumem-host",
    "driver",
    "gpu-hardware",
    "wrong-device",
    "none",
    "unknown",
]

_IDENTITY = ("rank", "worker", "host", "pid", "where")
_MOST_PLACES = 4
_MOST_EVIDENCE = 8
_LONGEST_QUOTE = 300


@dataclass(frozen=True)
class Party:
    """A process that is at fault, or that only suffers. What is not known is None."""

    rank: int | None = None
    worker: str | None = None  # its role
    host: str | None = None
    pid: int | None = None
    where: str | None = None  # the innermost frame of the job's own code: "load_batch (data.py:88)"
    called_from: str | None = None  # the next such frame
    doing: str | None = None  # of a victim: "in all_reduce 1832"

    def __str__(self) -> str:
        """As in `Trainer rank 5 (node-2, pid 4121)`."""
        name = " ".join(filter(None, (self.worker, None if self.rank is None else f"rank {self.rank}"))) or "a worker"
        place = ", ".join(filter(None, (self.host, None if self.pid is None else f"pid {self.pid}")))
        return f"{name} ({place})" if place else name


@dataclass(frozen=True)
class Verdict:
    state: State
    cause: Cause
    summary: str  # who did what, in a sentence or two
    culprits: Sequence[Party] = ()
    victims: Sequence[Party] = ()
    evidence: Sequence[str] = ()  # the most telling first: only the first few are printed
    fix: str | None = None

    @property
    def is_trouble(self) -> bool:
        return self.cause != "none"

    def to_json(self) -> dict[str, Any]:
        document = {
            "schema": 1,
            "state": self.state,
            "cause": self.cause,
            "summary": self.summary,
            "culprits": [_fields(party, _IDENTITY) for party in self.culprits],
            "victims": [_fields(party, (*_IDENTITY, "doing")) for party in self.victims],
            "evidence": list(self.evidence),
            "fix": self.fix,
        }
        return dict(scrubbed(document))

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Verdict:
        """Raises KeyError, TypeError or AttributeError if `to_json` did not write it."""
        culprits, victims = (
            [Party(**{name: party.get(name) for name in vars(Party())}) for party in document[side]]
            for side in ("culprits", "victims")
        )
        state, cause, summary = document["state"], document["cause"], document["summary"]
        return cls(state, cause, summary, culprits, victims, list(document["evidence"]), document["fix"])

    def __str__(self) -> str:
        """Who, where, who only waits, what was seen, what to do: one screen, however many ranks there are."""
        rows = {
            "At": _at_most(_MOST_PLACES, list(_places(self.culprits)), "places"),
            "Waiting" if self.state != "failed" else "Victims": _at_most(_MOST_PLACES, _folded(self.victims), "places"),
            "Seen": _at_most(_MOST_EVIDENCE, list(self.evidence), "lines"),
            "Fix": [self.fix] if self.fix else [],
        }
        lines = [f"{self._heading():<4}  {_shown(self.summary)}"]
        for label, texts in rows.items():
            for index, text in enumerate(texts):
                lines.append(f"      {'' if index else label:<7}  {_shown(text, cut=label == 'Seen')}")
        return "\n".join(lines)

    def _heading(self) -> str:
        if not self.is_trouble:
            return "WARN" if self.state == "unknown" else "OK"  # nothing seen is not nothing wrong
        return {"hung": "HANG", "failed": "FAIL"}.get(self.state, "WARN")


def names(parties: Iterable[Party]) -> str:
    """As in `Trainer ranks 0-4, 6-63; Rollout rank 2`. One party is named in full."""
    parties = list(parties)
    return str(parties[0]) if len(parties) == 1 else _briefly(parties)


def _briefly(parties: Iterable[Party]) -> str:
    roles: dict[str | None, list[Party]] = defaultdict(list)
    for party in parties:
        roles[party.worker].append(party)
    parts = []
    for role, members in roles.items():
        if ranks := {party.rank for party in members if party.rank is not None}:
            parts.append(f"{role or ''} {'rank' if len(ranks) == 1 else 'ranks'} {runs(ranks)}".lstrip())
        if others := [party for party in members if party.rank is None]:
            parts.append(str(others[0]) if len(others) == 1 else f"{len(others)} {role or 'other'} workers")
    return "; ".join(_at_most(_MOST_PLACES, parts, "roles"))


def _places(culprits: Sequence[Party]) -> Iterator[str]:
    places: dict[str, list[Party]] = defaultdict(list)
    for party in culprits:
        if party.where:
            places[party.where + (f", called from {party.called_from}" if party.called_from else "")].append(party)
    for place, parties in places.items():
        yield place if len(parties) == len(culprits) else f"{_briefly(parties)}: {place}"


def _folded(victims: Sequence[Party]) -> list[str]:
    alike: dict[str, list[Party]] = defaultdict(list)
    for party in victims:
        alike[(f" {party.doing}" if party.doing else "") + (f" at {party.where}" if party.where else "")].append(party)
    return [_briefly(parties) + place for place, parties in sorted(alike.items(), key=lambda item: -len(item[1]))]


def _at_most(most: int, lines: list[str], noun: str) -> list[str]:
    return lines if len(lines) <= most + 1 else [*lines[:most], f"and {len(lines) - most} more {noun}"]


def _shown(text: str, cut: bool = False) -> str:
    text = scrubbed(text).replace("\t", " ")  # before the cut, which could leave half a secret
    return printable(f"{text[:_LONGEST_QUOTE]}..." if cut and len(text) > _LONGEST_QUOTE else text)


def _fields(party: Party, keys: Sequence[str]) -> dict[str, Any]:
    return {key: getattr(party, key) for key in keys}
