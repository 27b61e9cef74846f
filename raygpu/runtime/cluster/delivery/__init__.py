"""Brings checked reports from every node to the output, and keeps the manifest true meanwhile."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from raygpu.runtime import log
from raygpu.runtime.artifacts import manifest, places
from raygpu.runtime.artifacts.manifest import Line
from raygpu.runtime.artifacts.records import WorkerRecord
from raygpu.runtime.cluster.client import Node
from raygpu.runtime.cluster.delivery.progress import Progress
from raygpu.runtime.cluster.delivery.room import RoomForManifest
from raygpu.runtime.cluster.delivery.routes import ToFolder, ToStore
from raygpu.runtime.errors import RaygpuError, describe, harmless, say, warn
from raygpu.runtime.node import finishing
from raygpu.runtime.node.finishing import NOT_YET, Outcome
from raygpu.runtime.waits import Patience, Wait, together, until

Outcomes = Mapping[Node, Sequence[Outcome]]
SECONDS_PER_LINE = 0.003  # between two rewrites of the manifest, which then take about a percent of a core


class Delivery:
    """One pass into one folder or URL. Whenever it is cut short, the manifest is still true."""

    def __init__(self, out: str | Path, keep_originals: bool = False, beside: Sequence[Line] | None = None) -> None:
        """`beside` is given while the job runs: the lines of its other workers, which names must not clash with."""
        self.lines: dict[str, Line] = {}
        self.whole: dict[Node, bool] = {}  # for each node that is done, whether every file that was due has arrived
        self._out, self._folder = str(out), places.folder(out)
        self._keep_originals, self._beside = keep_originals, beside
        self._progress = Progress(is_shown=beside is None)
        route = self._folder, self._is_listed, self._progress
        self._route = ToStore(store, *route) if (store := places.store(self._out)) else ToFolder(*route)
        self._room = RoomForManifest(self._folder)
        self._unlisted: list[Line] = []
        self._done: dict[Node, bool] = {}

    def expect(self, workers: Sequence[WorkerRecord]) -> None:
        """List the workers that the manifest does not know yet."""
        if lines := [line for worker in workers for line in placeholders(worker)]:
            with harmless(f"write to {self._out}"):
                known = self._earlier()
                manifest.update(self._folder, [line for line in lines if line.worker_id not in known])

    def deliver(self, outcomes: Outcomes, notes: Sequence[str] = ()) -> Wait[None]:
        due, outdated = self._sort_out([outcome for found in outcomes.values() for outcome in found])
        if (lines := list(self.lines.values())) or outdated or notes:
            manifest.update(self._folder, lines, outdated, notes)
            self._route.remove_partial_files_of_the_dead()
            roles = {key: role for key, role in manifest.roles([*(self._beside or ()), *lines]).items() if key in due}
            transfers = [self._from_node(node, found, roles) for node, found in outcomes.items()]
            if due:
                self._room.hold()
            try:
                yield from together([*transfers, self._keep_listing(len(transfers))])
            finally:
                self._room.release()
                self._progress.end()
                self._list()
            self.lines = {line["id"]: self.lines[line["id"]] for line in manifest.awaited(list(map(vars, lines)))}
        self.whole = dict.fromkeys(outcomes, True) | self.whole
        if self._beside is None and not (yield from places.publish(self._out)):
            self._keep_originals = True
        yield from together(self._release(node, found) for node, found in outcomes.items())

    def say_summary(self, worker_ids: Collection[str] | None = None) -> None:
        lines = [line for line in self.lines.values() if worker_ids is None or line.worker_id in worker_ids]
        for text in manifest.summary(self._folder, lines) if lines else ():
            say(text)

    def _sort_out(self, outcomes: Sequence[Outcome]) -> tuple[set[str], list[str]]:
        """Fills `lines`. Returns the ids of those whose files are due, and of the manifest's that are outdated."""
        earlier, due, outdated = self._earlier(), set[str](), list[str]()
        for outcome in outcomes:
            known = earlier.get(outcome.worker.id, {})
            outdated += [key for key, line in known.items() if line.reason == NOT_YET]
            if outcome.unreachable and known:  # what an earlier pass has learnt stays
                self.lines |= {key: line for key, line in known.items() if line.reason != NOT_YET}
                for why in {report.reason for report in outcome.reports}:
                    self.lines |= {
                        key: replace(line, reason=why) for key, line in known.items() if line.reason == NOT_YET
                    }
                continue
            for report in outcome.reports:
                line = manifest.line_for(outcome.worker, report)
                before = known.get(line.id, line)
                if (arrived := before.path or before.stream) and (self._route.arrivals / arrived).exists():
                    line = before
                elif report.files:
                    line.status, line.reason = "missing", NOT_YET
                    due.add(line.id)
                    self._progress.total += sum(size for _, size in report.files)
                self.lines[line.id] = line
            outdated += [line.id for line in placeholders(outcome.worker)]
        return due, outdated

    def _earlier(self) -> dict[str, dict[str, Line]]:
        """The manifest's lines, by their worker's id and their own."""
        found: dict[str, dict[str, Line]] = {}
        for line in manifest.read(self._folder).reports:
            found.setdefault(line.worker_id, {})[line.id] = line
        return found

    def _from_node(self, node: Node, outcomes: Sequence[Outcome], roles: Mapping[str, str]) -> Wait[None]:
        is_whole = True
        for outcome in outcomes:
            for report in outcome.reports:
                if (key := manifest.line_for(outcome.worker, report).id) not in roles:
                    continue
                line = self.lines[key]
                try:
                    path = yield from self._route.bring(node, report, key, manifest.names(line, report, roles[key]))
                    line.path, line.stream = (None, path) if report.status == "missing" else (path, None)
                    line.status, line.reason = report.status, report.reason
                except (OSError, RaygpuError) as error:
                    outcome.unreachable, is_whole = True, False
                    line.reason = f"not copied ({describe(error)}); `raygpu collect` finds it at {report.source}"
                self._unlisted.append(line)
        self._done[node] = is_whole

    def _keep_listing(self, nodes: int) -> Wait[None]:
        """So that one slow node keeps nobody's reports out of the manifest."""
        pause = 0.2 + SECONDS_PER_LINE * len(self._beside or self.lines)
        while not (yield from until(lambda: len(self._done) == nodes, Patience(pause))):
            try:
                self._list()
            except OSError:
                self._room.release()
                self._list()
                self._room.hold()

    def _list(self) -> None:
        if self._unlisted:
            manifest.update(self._folder, self._unlisted)
        self._unlisted, self.whole = [], dict(self._done)

    def _is_listed(self, path: str) -> bool:
        return any(line.path == path for line in [*self.lines.values(), *manifest.read(self._folder).reports])

    def _release(self, node: Node, outcomes: Sequence[Outcome]) -> Wait[None]:
        for outcome in outcomes:
            if outcome.note:
                warn(outcome.note)
            if outcome.log and self._beside is None:
                log.append(self._folder, outcome.log)
            if not self._keep_originals and not outcome.unreachable:
                yield from node.ask(finishing.release, outcome.worker)


def placeholders(worker: WorkerRecord) -> list[Line]:
    return [manifest.line_for(worker, report) for report in finishing.unreachable(worker, NOT_YET).reports]
