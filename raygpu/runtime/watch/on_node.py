"""The questions that a node answers about one job's workers, from the cheapest to the most thorough."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from raygpu.runtime import processes, threads
from raygpu.runtime.artifacts.codec import from_json
from raygpu.runtime.artifacts.journal import reader
from raygpu.runtime.artifacts.journal.model import Journal
from raygpu.runtime.errors import log_fault
from raygpu.runtime.node import control, journals, workers
from raygpu.runtime.node.control import Request
from raygpu.runtime.verdicts import failures
from raygpu.runtime.verdicts.evidence import Condition, Failed, Process, Recording, Thread
from raygpu.runtime.verdicts.stacks import parse_faulthandler
from raygpu.runtime.waits import Patience, Wait, together, until
from raygpu.runtime.watch import collectives, hardware, held_gil
from raygpu.runtime.watch.inside import Look
from raygpu.runtime.watch.stillness import Key, Pulse

T = TypeVar("T")
ThreadsByPid = dict[int, tuple[Thread, ...]]
_ANSWER_SECONDS = 1.0
_DUMP_SECONDS = 3.0
_HARDWARE_SECONDS = 1.0
_SILENCE_NS = 1_400_000_000  # nearly three of the journal's heartbeats


@dataclass(frozen=True)
class Site:
    """Where a job's workers keep their folders on one node."""

    session_dir: str
    node_id: str
    job_id: str

    def journals(self) -> Iterator[tuple[Path, Journal]]:
        return journals.of_job(self.session_dir, self.node_id, self.job_id)

    def live_workers(self) -> list[tuple[Path, Journal]]:
        return [(home, journal) for home, journal in self.journals() if journal.alive and journal.who.role != "driver"]


@dataclass(frozen=True)
class Activity:
    quiet_seconds: float = math.inf
    has_workers: bool = False
    failed_seconds_ago: float = math.inf
    working: tuple[str, ...] = ()  # the ids of the actors that are in a call, and do not wait for Ray in it


def activity(site: Site, enough: float) -> Activity:
    """Asks no worker. It stops at the first that has made progress within `enough` seconds."""
    latest = failed = -math.inf
    now, has_workers, working = time.time_ns(), False, []
    for _, journal in site.journals():
        has_workers |= journal.alive and bool(journal.who.role != "task" or journal.running)
        latest = max(latest, journal.began if journal.who.keeps_books else journal.progressed)
        if journal.alive and journal.who.actor_id and journal.running and journal.running[-1].kind != "wait":
            working.append(journal.who.actor_id)
        died = [journal.seen] if not journal.alive and journal.ending == "open" else []
        failed = max([failed, *died, *(raised.at for raised in journal.raised)])
        if now - latest < enough * 1e9:
            break
    return Activity((now - latest) / 1e9, has_workers, (now - failed) / 1e9, tuple(working))


def pulses(site: Site) -> Wait[dict[Key, Pulse]]:
    live = site.live_workers()
    looks = yield from _looks(live, with_stacks=False)
    return _pulses(live, looks)


def look(site: Site) -> Wait[tuple[list[Process], dict[Key, Pulse]]]:
    """The live workers with their stacks, and the ranks that have died, the latest first."""
    live = site.live_workers()
    looks = yield from _looks(live, with_stacks=True)
    answers = {home: one for (home, _), one in zip(live, looks, strict=True)}
    everyone = sorted(site.journals(), key=lambda pair: -pair[1].seen)
    neighbours = [journal for _, journal in everyone]
    found = [
        _process(home, journal, answers.get(home), neighbours)
        for home, journal in everyone
        if home in answers or (not journal.alive and journal.who.rank is not None)
    ]
    return found, _pulses(live, looks)


def recordings(site: Site, pids: Sequence[int], history: int) -> Wait[dict[int, Recording | None]]:
    homes = {journal.who.pid: home for home, journal in site.live_workers() if journal.who.pid in pids}
    found = yield from _ask(list(homes.values()), Recording, _DUMP_SECONDS, "collectives", history=history)
    return dict(zip(homes, found, strict=True))


def last_resorts(site: Site, gil_holders: Sequence[int]) -> Wait[tuple[ThreadsByPid, list[str], list[str]]]:
    """For a job that is stuck: the stacks of those that hold the GIL, NCCL's reports and the GPUs' faults."""
    homes = {journal.who.pid: home for home, journal in site.live_workers()}
    ports = {hardware.ras_port(record.env.get("NCCL_RAS_ADDR")) for record in workers.readable(homes.values())}
    reports = [_aside(hardware.ras_report, port, list(homes), _HARDWARE_SECONDS) for port in ports]
    holders = [pid for pid in gil_holders if pid in homes]
    stacks = together(_threads_under_gil(homes[pid], pid) for pid in holders)
    waits: list[Wait[Any]] = [stacks, together(reports), _aside(hardware.gpu_faults)]
    found, ras, faults = yield from together(waits)
    return dict(zip(holders, found, strict=True)), list(filter(None, ras)), faults or []


def _looks(live: list[tuple[Path, Journal]], with_stacks: bool) -> Wait[list[Look | None]]:
    """One whose heartbeat has stopped is not worth waiting for."""
    asked = [home for home, journal in live if _condition(journal) == "alive"]
    answers = yield from _ask(asked, Look, _ANSWER_SECONDS, "look", with_stacks=with_stacks)
    by_home = dict(zip(asked, answers, strict=True))
    return [by_home.get(home) for home, _ in live]


def _ask(homes: list[Path], kind: type[T], seconds: float, name: str, **arguments: object) -> Wait[list[T | None]]:
    with contextlib.ExitStack() as stack:
        requests = [stack.enter_context(contextlib.closing(Request(home, name, **arguments))) for home in homes]
        yield from until(lambda: sum(request.ended() for request in requests) == len(requests), Patience(seconds))
        return [None if (value := request.answer().value) is None else from_json(kind, value) for request in requests]


def _aside(function: Callable[..., T], *args: object) -> Wait[T | None]:
    result: list[T | None] = []

    def work() -> None:
        try:
            result.append(function(*args))
        except Exception:
            log_fault(f"read {function.__name__}")
            result.append(None)

    threads.aside("raygpu-hardware", work)
    yield from until(lambda: result, Patience(_HARDWARE_SECONDS))
    return result[0] if result else None


def _pulses(live: list[tuple[Path, Journal]], looks: list[Look | None]) -> dict[Key, Pulse]:
    children = processes.children_by_parent() if live else {}
    found: dict[Key, Pulse] = {}
    for (home, journal), one in zip(live, looks, strict=True):
        # A task worker that has only had short tasks cannot be asked, and is idle.
        is_mute = one is None and (journal.running or (home / control.SOCKET).exists())
        pid = journal.who.pid
        family = processes.descendants(pid, children)
        moved, ticks = sum(map(processes.bytes_moved, [pid, *family])), processes.ticks_of_children(pid, family)
        found[journal.who.host, pid] = Pulse(
            one.pulse if one else None, moved, ticks, journal.seen if is_mute else None
        )
    return found


def _process(home: Path, journal: Journal, seen: Look | None, neighbours: list[Journal]) -> Process:
    who, env = journal.who, next((record.env for record in workers.readable([home])), {})
    world = collectives.address(env["MASTER_ADDR"], env.get("MASTER_PORT")) if "MASTER_ADDR" in env else ""
    calls = [span.name for span in journal.running if span.kind in ("call", "task")]
    return Process(
        rank=who.rank if seen is None or seen.rank is None else seen.rank,
        world=(seen and seen.world) or world,
        role=who.role,
        host=who.host,
        pid=who.pid,
        condition="alive" if seen else _condition(journal),
        threads=seen.threads if seen else (),
        recording=Recording() if seen else None,
        idle=not calls,
        call=calls[0] if calls else None,
        failure=_last_failure(home, journal, neighbours),
    )


def _condition(journal: Journal) -> Condition:
    if not journal.alive:
        return "dead"
    if processes.state(journal.who.pid) in ("T", "t"):
        return "frozen"
    return "holds-gil" if time.time_ns() - journal.seen > _SILENCE_NS else "alive"


def _last_failure(home: Path, journal: Journal, neighbours: list[Journal]) -> Failed | None:
    """One that it has recovered from, by finishing a later call, explains nothing."""
    last = next(reversed(failures.of_journal(journal)), None)
    if last is None or (journal.alive and (last.blame != "own" or failures.running_call(journal))):
        return None
    if journal.alive:
        whole = reader.read(home) or journal
        if [span.outcome for span in whole.spans if span.kind in ("call", "task")][-1:] != ["raised"]:
            return None
    verdict = failures.verdict([last], neighbours)
    return Failed(last.cause, last.what, last.party.where, tuple(verdict.evidence), verdict.fix)


def _threads_under_gil(home: Path, pid: int) -> Wait[tuple[Thread, ...]]:
    try:
        stacks = parse_faulthandler((yield from held_gil.stacks(home, pid)))
    except (OSError, AttributeError):  # it has ended meanwhile, or the C library is too old
        return ()
    others = tuple(Thread(tuple(stack)) for stack in stacks[:-1] if stack)
    return (*others, *(Thread(tuple(stack), True, processes.state(pid) == "R") for stack in stacks[-1:] if stack))
