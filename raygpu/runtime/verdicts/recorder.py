"""Torch's flight-recorder dumps, formats 1.0 to 2.10, as evidence."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from raygpu.runtime.verdicts.evidence import Group, Operation, Recording, Stage
from raygpu.runtime.verdicts.stacks import Frame, place

Dump = Mapping[str, Any]
Entry = Mapping[str, Any]

_ENTRIES_IN_ALL = 200_000
_FEWEST_ENTRIES = 32
_TRANSFER = re.compile(r"(send|recv)(?: \d+(?:->|<-)(\d+))?")
_SPELLINGS = re.compile(r"^_|_(base|oop|single|into_tensor|tensor|coalesced)(?=_|$)")
_NUMBERED = re.compile(r"\d+|[0-9a-f]{32,}")  # the names that torch gives


def history_for(processes: int) -> int:
    """How many finished operations to keep of each, so that the evidence of a large job stays small."""
    return max(_FEWEST_ENTRIES, _ENTRIES_IN_ALL // max(processes, 1))


def recording_of(dumps: Iterable[Dump], history: int = _ENTRIES_IN_ALL) -> Recording:
    """NCCL and gloo have a recorder each. What is no dump raises KeyError, TypeError, ValueError or AttributeError."""
    groups: dict[str, Group] = {}
    operations: list[tuple[tuple[int, int], Operation]] = []
    unplaced: list[int] = []
    for dump in dumps:
        entries = dump.get("entries") or []
        counters = {
            str(key): (int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
            for key, status in (dump.get("pg_status") or {}).items()
        }
        placed = {str(entry.get("pg_id")): _group_of(entry) for entry in entries}
        unplaced += [enqueued for key, (enqueued, _) in counters.items() if key not in placed]
        for group in (*(Group(*names) for names in placed.values()), *_configured(dump.get("pg_config") or {})):
            if group.size or group.name not in groups:
                groups[group.name] = group
        operations += _operations(entries, counters, history)
    operations.sort(key=lambda timed: timed[0])
    return Recording(tuple(groups.values()), tuple(operation for _, operation in operations), tuple(unplaced))


def _configured(config: Mapping[Any, Any]) -> Iterator[Group]:
    for name, entry in config.items():
        described = entry if isinstance(entry, Mapping) else {"ranks": entry}  # up to format 1.4, only the ranks
        # gloo files all its groups under "". A group that a framework named may span roles, with ranks of its own.
        if _NUMBERED.fullmatch(str(name)):
            ranks = _ranks(str(described["ranks"]))
            yield Group(
                str(name), str(described.get("desc", "")), len(ranks), () if ranks is _first(len(ranks)) else ranks
            )


@functools.lru_cache(maxsize=4096)
def _ranks(text: str) -> tuple[int, ...]:
    ranks = tuple(map(int, json.loads(text)))
    return _first(len(ranks)) if ranks == _first(len(ranks)) else ranks


@functools.cache
def _first(count: int) -> tuple[int, ...]:
    return tuple(range(count))


def _group_of(entry: Entry) -> tuple[str, str]:
    named = entry.get("process_group", entry.get("pg_id"))
    name, description = named if isinstance(named, list | tuple) else (named, "")
    return sys.intern(str(name)), str(description)


@functools.lru_cache(maxsize=4096)
def _kind(profiling_name: str) -> tuple[str, str, int | None]:
    """The backend, one spelling of the operation, and the peer."""
    backend, _, name = profiling_name.rpartition(":")
    if transfer := _TRANSFER.match(name):
        return backend or "nccl", transfer[1], int(transfer[2]) if transfer[2] else None
    name = _SPELLINGS.sub("", re.sub(r"^_?all(?=gather|reduce)", "all_", name)).replace("all_reduce_barrier", "barrier")
    return backend or "nccl", name, None


def _stage(entry: Entry, backend: str) -> Stage:
    # gloo's state stays "scheduled". With NCCL, an entry that was retired unfinished has timed out.
    if entry.get("state") == "completed" or (backend == "gloo" and entry.get("retired")):
        return "done"
    return "started" if entry.get("state") == "started" else "scheduled"


def _numbers(entry: Entry) -> tuple[int, int]:
    collective = entry["collective_seq_id"] if "collective_seq_id" in entry else entry["seq_id"]
    return int(collective), int(entry.get("p2p_seq_id", 0))


def _operations(
    entries: list[Entry], counters: Mapping[str, tuple[int, int]], history: int
) -> Iterator[tuple[tuple[int, int], Operation]]:
    if counters and all(enqueued < 0 for enqueued, _ in counters.values()):
        entries = _all_but_the_newest_done(entries)
    by_group: dict[str, list[Entry]] = defaultdict(list)
    for index, entry in enumerate(entries):
        by_group[_group_of(entry)[0]].append(entry if "record_id" in entry else {**entry, "record_id": index})
    only_unfinished = all(entry.get("state") != "completed" for entry in entries)
    for group, named_alike in by_group.items():
        # After destroy_process_group, a new group takes the name and counts from the start.
        own = [entry for entry in named_alike if entry.get("pg_id") == named_alike[-1].get("pg_id")]
        counter = counters.get(str(own[0].get("pg_id")))
        room = max(_FEWEST_ENTRIES, history // len(by_group))
        for entry, operation in _newest_first(group, own, counter, only_unfinished):
            room -= operation.stage == "done"
            if room >= 0 or operation.stage != "done":
                yield (int(entry.get("time_created_ns", 0)), int(entry["record_id"])), _with_details(operation, entry)


def _all_but_the_newest_done(entries: list[Entry]) -> list[Entry]:
    """With TORCH_NCCL_BLOCKING_WAIT nothing is enqueued or retired, and old entries show the state of reused events."""
    batches = [(entry.get("pg_id"), _numbers(entry)) for entry in entries]
    pairs = zip(entries, batches, strict=True)
    return [entry if batch == batches[-1] else {**entry, "state": "completed"} for entry, batch in pairs]


def _newest_first(
    group: str, entries: list[Entry], counter: tuple[int, int] | None, only_unfinished: bool
) -> Iterator[tuple[Entry, Operation]]:
    """The parts of a batch have no state of their own: it is in the entry named "coalesced" that follows them."""
    kinds = [_kind(entry["profiling_name"]) for entry in entries]
    has_transfers = any(name in ("send", "recv") for _, name, _ in kinds)
    comparable = not _transfers_use_up_numbers(entries, [name for _, name, _ in kinds])
    batch: tuple[int, Stage, tuple[int, int]] | None = None
    later_one_is_done = False
    for index in reversed(range(len(entries))):
        entry, (backend, name, peer) = entries[index], kinds[index]
        stage, numbers, serial = _stage(entry, backend), _numbers(entry), int(entry["record_id"])
        if name == "coalesced" and index and _is_part(entries[index - 1], entry):
            batch = serial, stage, _numbers(entries[index - 1])
            continue
        if batch and batch[2] == numbers and not entry.get("retired"):
            serial, stage = batch[:2]
        elif backend != "gloo" and stage == "scheduled":
            batch = None
            if name in ("send", "recv"):  # perhaps part of a batch whose finished entry the dump leaves out
                finished = only_unfinished and counter and numbers[1] <= counter[1] <= counter[0]
            else:  # perhaps captured in a CUDA graph, and so never launched
                finished = later_one_is_done or (counter and not has_transfers and numbers[0] > counter[0] >= 0)
            stage = "done" if finished else stage
        if name in ("send", "recv"):
            yield entry, Operation(backend, group, name, stage, None, peer, serial)
        elif not entry.get("is_p2p"):
            later_one_is_done |= stage == "done"
            yield entry, Operation(backend, group, name, stage, numbers[0] if comparable else None, None, serial)


def _is_part(entry: Entry, coalesced: Entry) -> bool:
    return (
        entry.get("state") == "scheduled"
        and not entry.get("retired")
        and entry["profiling_name"] != coalesced["profiling_name"]
    )


def _transfers_use_up_numbers(entries: list[Entry], names: list[str]) -> bool:
    """As in older torch, where a batch takes no number of the transfers' own. Collectives' numbers then differ."""
    before = 0
    for entry, name in zip(entries, names, strict=True):
        if name not in ("send", "recv"):
            before = _numbers(entry)[1]
        elif _numbers(entry)[1] <= before:
            return True
    return False


def _with_details(operation: Operation, entry: Entry) -> Operation:
    sizes, dtypes = entry.get("input_sizes") or [], entry.get("input_dtypes") or []
    stack = [
        Frame(str(frame["name"]), str(frame["filename"]), int(frame["line"])) for frame in entry.get("frames") or ()
    ]
    return dataclasses.replace(
        operation,
        elements=math.prod(map(int, sizes[0])) if len(sizes) == 1 else None,
        dtype=sys.intern(str(dtypes[0])) if len(dtypes) == 1 else None,
        where=(where := place(stack)[0]) and sys.intern(where),
    )
