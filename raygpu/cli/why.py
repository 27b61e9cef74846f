"""`raygpu why`."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shlex
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from raygpu.runtime import processes, threads
from raygpu.runtime.artifacts import places, run_folder
from raygpu.runtime.artifacts.journal import saved
from raygpu.runtime.artifacts.records import RunNote
from raygpu.runtime.cluster import discovery
from raygpu.runtime.cluster.record import outcome
from raygpu.runtime.errors import RaygpuError, describe, say
from raygpu.runtime.verdicts.verdict import Verdict
from raygpu.runtime.waits import complete
from raygpu.store.reading import fetched
from raygpu.why.dumps import is_dump, judge_dumps
from raygpu.why.logs import judge_logs
from raygpu.why.runs import judge_run, run_at

_CONCLUDING_SECONDS = 1.0  # for `raygpu run` to note how its job ended


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        metavar="PATH",
        nargs="*",
        help="a run's folder or URL, logs of one job (plain or gzip; - is standard input), flight-recorder dumps, "
        "or a folder of either (default: the job that runs here, else the latest run)",
    )
    parser.add_argument("--address", metavar="ADDR", help="ask a job on this cluster: HOST:PORT of its head, or auto")
    parser.add_argument("--job", metavar="ID", help="which running job: Ray's id for it, or its driver's pid")
    parser.add_argument("--json", action="store_true", help="print JSON and nothing else")


def main(args: argparse.Namespace) -> int:
    if args.paths and (args.address or args.job):
        raise RaygpuError("--address and --job ask a running job; give them without a path")
    with contextlib.ExitStack() as stack:
        copies = {url: stack.enter_context(fetched(url, _is_record)) for url in filter(places.is_url, args.paths)}
        args.paths = [str(copies.get(path, path)) for path in args.paths]
        return _answer(args)


def _is_record(name: str) -> bool:
    return name.startswith(f"{saved.FOLDER}/")


def _answer(args: argparse.Namespace) -> int:
    folders = [path for path in map(Path, args.paths) if run_at(path) or (path / "manifest.json").is_file()]
    if args.paths and not folders:
        return _show(_of_paths(args.paths), args.json)
    if len(args.paths) > 1:
        raise RaygpuError(f"{folders[0]} is a run's folder; give it on its own")
    wanted = _driver_of(folders[0]) if folders else args.job
    if wanted or not folders:
        try:
            return _ask_running_job(args.address, wanted, args.json)
        except RaygpuError as error:
            # A cluster that has crashed leaves its address behind.
            if args.address or args.job or (not folders and len(discovery.jobs_here()) > 1):
                raise
            if not isinstance(error, discovery.NoJob):
                say(describe(error))
    return _show(judge_run(folders[0]) if folders else _of_latest_run(), args.json)


def _of_latest_run() -> Verdict:
    if code := run_folder.false_start():
        return outcome.of_false_start(code)
    if not (folder := run_folder.latest(with_record=True)):
        raise RaygpuError("no job runs here, and none ran earlier; name a log, a folder, or - for standard input")
    command = shlex.join(map(str, saved.read_run(record).command)) if (record := run_at(folder)) else ""
    say(f"no job runs here; reading the latest run, {places.shown(folder)}{command and f' ({command:.100})'}")
    return judge_run(folder)


def _show(verdict: Verdict, as_json: bool) -> int:
    text = json.dumps(verdict.to_json(), indent=2) if as_json else str(verdict)
    print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding), flush=True)
    return int(verdict.is_trouble)


def _driver_of(folder: Path) -> str | None:
    """Its pid, if the run is still going on here."""
    run = (record := run_at(folder)) and saved.read_run(record)
    running = run and run.state == "running" and any(note.process == run.driver for note in discovery.jobs_here())
    return run.driver.partition("-")[0] if run and running else None


def _ask_running_job(address: str | None, wanted: str | None, as_json: bool) -> int:
    from raygpu.runtime.watch.by_hand import ask_why

    code: int | None = None
    here, answering = [] if address else discovery.fitting(discovery.jobs_here(), wanted), threading.Lock()

    def leave_with_the_job(note: RunNote) -> None:
        """Its cluster may end with it, and Ray would then wait for a minute and abort this process."""
        while processes.is_alive(note.process):
            time.sleep(0.2)
        time.sleep(_CONCLUDING_SECONDS)
        with answering:
            os._exit(_show(judge_run(places.folder(note.out)), as_json) if code is None else code)

    if len(here) == 1:
        threads.aside("raygpu-why", lambda: leave_with_the_job(here[0]))
    with discovery.attached(address, wanted) as running:
        verdict = complete(ask_why(str(running.note.job_id)))
        with answering:
            code = _show(verdict, as_json)
    return code


def _of_paths(paths: Sequence[str]) -> Verdict:
    files = [file for path in map(Path, paths) for file in (sorted(path.glob("*")) if path.is_dir() else [path])]
    dumps = [file for file in files if is_dump(file)]
    if not dumps:
        return judge_logs(paths)
    if len(dumps) < len(files):
        say("read only the flight-recorder dumps; give the logs on their own")
    return judge_dumps(dumps)
