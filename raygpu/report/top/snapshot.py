"""What each worker does now, and who is slow. This is what `--json` prints, and all that the screen is drawn from."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from statistics import fmean, median
from typing import Any

from raygpu.report.record.analysis import Analysis
from raygpu.report.record.gpus import throttles
from raygpu.report.record.loop import Lap
from raygpu.report.record.model import WORK, Process, Record
from raygpu.report.wording import milliseconds
from raygpu.runtime.artifacts.journal.model import Journal

LAPS = 10  # the latest, which say who is slow now
SILENT = 5e6  # a worker's heart beats twice a second


def snapshot(journals: Iterable[Journal], now: float) -> dict[str, Any]:
    """`now` is in microseconds, on the journals' clock. A worker that has ended is listed only if it had no notice."""
    given = list(journals)
    dead = {id(journal.who) for journal in given if not journal.alive}
    listed = {id(j.who) for j in given if j.alive or (j.ending == "open" and j.who.role != "task")}
    analysis = Analysis(Record.of(given), most_laps=LAPS)
    lateness = {process: late for finding in analysis.findings for process, late in finding.lateness.items()}
    late = {process for finding in analysis.findings for process in finding.late}
    laps = analysis.loop.laps if analysis.loop else []
    rows = [
        _worker(process, now, laps, id(process.who) in dead)
        | {"late": process in late, "late_ms": _latest(lateness.get(process, {}))}
        for process in analysis.record.processes
        if id(process.who) in listed
    ]
    slowest = analysis.straggler
    return {
        "schema": 1,
        "driver": next((row for row in rows if row["role"] == "driver"), None),
        "workers": [row for row in rows if row["role"] != "driver" and (row["role"] != "task" or row["method"])],
        "iteration": {
            "step": max([laps[-1].number, *(row["step"] or 0 for row in rows)]),
            "median_ms": milliseconds(median(lap.length for lap in analysis.laps)),
            "latest_ms": milliseconds(laps[-1].length),
        }
        if laps
        else None,
        "quiet_seconds": _quiet_seconds(given, now),
        "slowest_rank": slowest.who.rank if slowest else None,
        "slowest_role": slowest.who.role if slowest else None,
        "stragglers": [finding.as_json() for finding in analysis.findings],
    }


def _quiet_seconds(journals: list[Journal], now: float) -> float | None:
    """Since a call ended or a collective was entered, anywhere."""
    latest = max((one.progressed for one in journals if not one.who.keeps_books), default=0)
    return round(max(0.0, now - latest / 1e3) / 1e6, 1) if latest else None


def _latest(late: dict[int, float]) -> float | None:
    return milliseconds(median(late[number] for number in sorted(late)[-3:])) if late else None


def _worker(process: Process, now: float, laps: list[Lap], is_dead: bool) -> dict[str, Any]:
    who, running = process.who, process.running
    calls, stages, waits = ([p for p in running if p.activity.kind in kind] for kind in (WORK, ("stage",), ("wait",)))
    ended = [(max(track.ends), track.starts[-1]) for track in process.tracks.values()]
    idle_since, latest_start = max(ended, default=(process.began, 0.0))
    # The oldest call is the one to worry about, unless it holds the whole loop and its stages say more.
    shown = stages[-1:] or waits[-1:] or calls[:1]
    state = "waiting" if waits else "running" if calls or who.role == "driver" else "idle"
    if is_dead or now - process.seen > SILENT:
        state = "dead" if is_dead else "silent"
    return {
        "role": who.role,
        "rank": who.rank,
        "worker": who.name or who.role,
        "host": who.host,
        "pid": who.pid,
        "gpus": who.gpu_ids,
        "state": state,
        "method": calls[0].activity.name if calls else None,
        "calls": len(calls),
        "stage": stages[-1].activity.name if stages else None,
        "waits_in": waits[-1].activity.name if waits else None,
        "seconds": round(max(0.0, now - (shown[0].start if shown else idle_since)) / 1e6, 2),
        "step": _step(process, max([latest_start, *(piece.start for piece in running)]), laps),
        **_gpu_use(process, now),
    }


def _step(process: Process, at: float, laps: list[Lap]) -> int | None:
    """Its own, if it marks them; else the iteration in which it last began something."""
    for activity, track in process.tracks.items():
        if activity.kind == "step":
            return track.first_number + len(track) - (not process.running and process.who.role != "driver")
    index = bisect_right(laps, at, key=lambda lap: lap.start) - 1
    return laps[index].number + (at >= laps[index].end) if index >= 0 else None


def _gpu_use(process: Process, now: float) -> dict[str, Any]:
    gpus = [gpu for gpu in process.gpus.values() if now - gpu.times[-1] < SILENT]
    busy = [gpu.busy[-1] for gpu in gpus if gpu.busy[-1] >= 0]
    memory = [gpu.memory[-1] for gpu in gpus if gpu.memory[-1] >= 0]
    return {
        "gpu_busy_percent": round(fmean(busy)) if busy else None,
        "gpu_memory_bytes": int(max(memory)) if memory else None,
        "throttled": sorted({reason for gpu in gpus for reason in throttles(gpu.throttled[-1])}),
    }
