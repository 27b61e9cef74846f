"""Puts all of a run's folder together: its record, its traces in groups, memory peaks, and what is missing."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from raygpu.report import flames
from raygpu.report.groups import Group, group_json, groups_of, ranks_json
from raygpu.report.intervals import union
from raygpu.report.model import Empty, Memory, NotAReport, Problem, Source, Timeline
from raygpu.report.reading import read_all
from raygpu.report.record.analysis import NO_LOOP, Analysis
from raygpu.report.record.lanes import Lanes, build_lanes, lanes_json
from raygpu.report.record.model import Record
from raygpu.report.runs import Part, Sampled, apart, by_window, each_once, without_copies
from raygpu.report.sources import find_sources, problem_with, rank_in_name
from raygpu.runtime.artifacts import places
from raygpu.runtime.artifacts.journal import saved
from raygpu.runtime.cluster.record import hang_files
from raygpu.runtime.errors import RaygpuError
from raygpu.runtime.wording import printable


@dataclass
class Summary:
    folder: Path
    groups: list[Group]
    memory: list[tuple[Source, Memory]]  # the highest peak first
    problems: list[Problem]
    run: saved.Run | None = None
    analysis: Analysis | None = None
    lanes: Lanes | None = None
    notes: list[str] = field(default_factory=list)
    stacks: list[Sampled] = field(default_factory=list)

    @property
    def incomplete(self) -> bool:
        return any(problem.status in ("missing", "unreadable") for problem in self.problems)

    def as_json(self) -> dict[str, Any]:
        """What `--json` prints, and all that the table is drawn from."""
        analysis = self.analysis
        workers = analysis.workers_json() if analysis else []
        traced = [rank | {"group": index} for index, group in enumerate(self.groups) for rank in ranks_json(group)]
        slowest_rank, slowest_role = self._slowest()
        return {
            "schema": 1,
            "folder": places.shown(self.folder),
            "run": self.run and _run_json(self.run),
            "iteration": analysis and analysis.iteration_json(),
            "slowest_rank": slowest_rank,
            "slowest_role": slowest_role,
            "stragglers": [finding.as_json() for finding in analysis.findings] if analysis else [],
            "workers": workers,
            "groups": [group_json(group) for group in self.groups],
            "ranks": traced or [worker for worker in workers if worker["rank"] is not None],
            "memory": [
                {"rank": source.rank, "role": source.role, "worker": source.worker, "path": source.name} | asdict(found)
                for source, found in self.memory
            ],
            "stacks": [
                {"paths": [source.name for source, _ in some], "lines": flames.summary([found for _, found in some])}
                for some in by_window(self.stacks)
            ],
            "problems": [asdict(problem) for problem in self.problems],
            "notes": self.notes,
        }

    def timeline_json(self) -> dict[str, Any] | None:
        """For the page's key `timeline`."""
        return lanes_json(self.analysis, self.lanes) if self.analysis and self.lanes else None

    def _slowest(self) -> tuple[int | None, str | None]:
        named = [group for group in self.groups if group.verdict.status == "straggler" and not group.age]
        if worst := max(named, key=lambda group: group.verdict.cost, default=None):
            return worst.verdict.late[0].rank, worst.role
        process = self.analysis.straggler if self.analysis else None
        return (process.who.rank, process.who.role) if process else (None, None)


def summarise(folder: Path, progress: Callable[[int, int], None] = lambda done, total: None) -> Summary:
    is_one_run = (folder / saved.RUN_FILE).is_file() and folder.resolve().parent.name == saved.FOLDER
    runs = [folder] if is_one_run else saved.runs(folder)
    run = saved.read_run(runs[-1]) if runs else None
    sources, problems = ([], []) if is_one_run else find_sources(folder, run.driver if run else "")
    parts, memory, stacks = _read(sources, problems, progress)
    record = Record.of(each_once(saved.load(runs[-1]))) if runs else Record()
    if not (parts or memory or stacks or record.processes or any(problem.status == "missing" for problem in problems)):
        reasons = "".join("\n  " + printable(f"{problem.path}: {problem.reason}") for problem in problems[:20])
        if run and run.state == "running":
            reasons += "\n  Its job has not ended, or had no time to save its record. `raygpu top` shows a running job."
        kinds = "torch trace (.json, .json.gz), nsys report (.nsys-rep, .sqlite) or memory snapshot (.pickle)"
        raise RaygpuError(f"{folder} holds no record of a run, and no readable {kinds}.{reasons}")
    memory.sort(key=lambda item: -item[1].peak_bytes)
    parts, copies = without_copies(parts)
    parts, earlier = apart(parts, run.began / 1e3 if run else 0.0)
    summary = Summary(folder, groups_of(parts), memory, problems + copies + earlier, run, stacks=stacks)
    if run and run.state != "finished" and ((hung := hang_files.still_stands(runs[-1])) or run.state == "failed"):
        summary.notes.append(f"This run {'hung' if hung else 'failed'}. Give its folder to `raygpu why`.")
    if len(runs) > 1:
        summary.notes.append(
            f"This is the latest of {len(runs)} runs in the folder. The one before is {places.shown(runs[-2])}."
        )
    if record.processes:
        _add_record(summary, record, parts)
    return summary


def _add_record(summary: Summary, record: Record, parts: list[Part]) -> None:
    by_pid = {(process.who.host, process.who.pid): process for process in record.processes}
    traces = [(process, s, timeline) for s, timeline in parts if (process := by_pid.get((s.host or "", s.pid or 0)))]
    profiled = union((t.extent[0] + process.clock_shift, t.extent[1] + process.clock_shift) for process, _, t in traces)
    summary.analysis = Analysis(record, profiled)
    summary.lanes = build_lanes(summary.analysis, traces)
    if not summary.analysis.loop:
        summary.notes.append(NO_LOOP)


def _run_json(run: saved.Run) -> dict[str, Any]:
    began = datetime.fromtimestamp(run.began / 1e9).astimezone() if 0 < run.began < 1 << 63 else None
    return {
        "id": run.id,
        "command": shlex.join(map(str, run.command)),
        "began": began and began.isoformat(" ", "seconds"),
        "state": run.state,
        "exit_code": run.exit_code,
        "versions": run.versions,
        "settings": run.settings,
    }


def _read(
    sources: list[Source], problems: list[Problem], progress: Callable[[int, int], None]
) -> tuple[list[Part], list[tuple[Source, Memory]], list[Sampled]]:
    outcomes = {}
    progress(0, len(sources))
    for done, (source, outcome) in enumerate(read_all(sources), 1):
        outcomes[source] = outcome
        progress(done, len(sources))

    parts: list[tuple[Source, Timeline]] = []
    memory, stacks = [], []
    for source in dict.fromkeys(sources):  # in the order found, whichever was read first
        outcome = outcomes[source]
        if isinstance(outcome, list):
            parts += [(_with_rank(source, part.header.rank, len(outcome) == 1), part) for part in outcome]
        elif isinstance(outcome, Memory):
            memory.append((_with_rank(source, None, True), outcome))
        elif isinstance(outcome, flames.Samples):
            stacks.append((source, replace(outcome, rank=_with_rank(source, None, True).rank)))
        else:
            harmless = isinstance(outcome, Empty) or (isinstance(outcome, NotAReport) and not source.listed)
            problems.append(problem_with(source, "skipped" if harmless else "unreadable", str(outcome)))
    return parts, memory, stacks


def _with_rank(source: Source, own: int | None, one_process: bool) -> Source:
    if not one_process:
        return replace(source, rank=None)
    choices = (source.rank, own, None if source.listed else rank_in_name(source.name))
    return replace(source, rank=next((rank for rank in choices if rank is not None), None))
