"""How a run ended: kept in its folder, and the last thing that raygpu prints."""

from __future__ import annotations

import dataclasses
import math
import os
import shlex
import signal
import time
from pathlib import Path

from raygpu.runtime import processes
from raygpu.runtime.artifacts import places, run_folder
from raygpu.runtime.artifacts.journal import reader, saved
from raygpu.runtime.artifacts.journal.model import Journal, Raised
from raygpu.runtime.artifacts.journal.writer import POLLS
from raygpu.runtime.cluster.record import hang_files, results
from raygpu.runtime.config.settings import Settings
from raygpu.runtime.errors import harmless, say
from raygpu.runtime.files import replacing
from raygpu.runtime.node import journals
from raygpu.runtime.verdicts import first_failure
from raygpu.runtime.verdicts.verdict import Verdict

VERDICT_FILE = "first-failure.txt"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Ray's handler of SIGTERM exits with the signal's number, and `timeout` with 124.
STOP_CODES = (signal.SIGTERM, 124, *(-number for number in _STOP_SIGNALS), *(128 + number for number in _STOP_SIGNALS))


def conclude(folder: Path, code: int | None, error: Raised | None = None, was_stopped: bool = False) -> None:
    """First by the driver, if it can. `raygpu run` knows the exit code better, and has the last word.

    The driver's `code` is None after a `raise SystemExit`, which shows it to nobody in the process.
    """
    run = saved.read_run(folder)
    was_stopped = was_stopped or code in STOP_CODES or run.state == "stopped"
    state = "stopped" if was_stopped else "failed" if code else "finished"
    saved.update_run(folder, state=state, exit_code=code, ended=run.ended or time.time_ns(), error=error or run.error)


def close(runs: list[Path], code: int, settings: Settings, out: Path) -> None:
    """After a command, which may have run several drivers. Its code is the last one's, unless that is still running."""
    if not runs and code and code not in STOP_CODES:
        results.notify(settings, of_false_start(code), out)
    for folder in runs[-1:]:
        if not processes.is_alive(saved.read_run(folder).driver):
            if code or saved.read_run(folder).exit_code is None:  # a script may hide its driver's failure
                conclude(folder, code)
            announce(folder, settings, is_default=not settings.profile.out and folder.parent.parent == out)


def of_false_start(code: int) -> Verdict:
    summary = f"The command ended with code {code}, and no driver of it had connected to Ray."
    return Verdict("failed", "unknown", summary, fix="Give `raygpu why` its log.")


def of_folder(folder: Path) -> Verdict:
    """Of one of `saved.runs`. A driver that was killed with nobody to step in may have left its journals here."""
    run = saved.read_run(folder)
    if run.state != "finished" and (hang := hang_files.standing_verdict(folder)):
        if run.state != "failed":
            return hang
        found = [first_failure.trimmed(one) for one in saved.load(folder)]
        then = first_failure.judge(run, found)
        if _got_over(hang, folder, run, found):
            return then
        seen = [f"In the end: {then.summary}"] * (then.cause in ("crash", "host-oom") and then.cause != hang.cause)
        return dataclasses.replace(hang, state="failed", evidence=[*hang.evidence, *seen])
    if run.state == "running" and run.host == os.uname().nodename and not processes.is_alive(run.driver):
        left = filter(None, (reader.read(home) for home, _ in journals.of_job(run.session_dir, "*", run.job_id)))
        return first_failure.judge(dataclasses.replace(run, state="failed"), [*saved.load(folder), *left])
    return first_failure.judge(run, saved.load(folder))


def _got_over(hang: Verdict, folder: Path, run: saved.Run, found: list[Journal]) -> bool:
    """Whether stuck work ended well before anything failed. Calls that began later may only have tidied up."""
    if (at := hang_files.time_of_verdict(folder)) is None:
        return False
    deaths = [one.seen for one in found if not one.alive and one.ending not in ("exited", "stopped")]
    raises = [raised.at for one in found for raised in one.raised] + run.error[:1]
    failed = min((moment for moment in deaths + raises if moment > at), default=math.inf)
    return any(
        span.outcome == "ok"
        and at < span.end <= failed
        and (span.start < at or span.kind == "step" or hang.cause == "unschedulable")
        for one in found
        if not one.who.keeps_books
        for span in one.spans
        if span.kind != "wait" and span.name not in POLLS
    )


def announce(folder: Path, settings: Settings, is_default: bool) -> None:
    run, out = saved.read_run(folder), folder.parent.parent
    verdict = of_folder(folder) if run.state == "failed" else None
    # A job that chose its exit code, with no error behind it, has said why itself.
    if verdict and (verdict.cause != "unknown" or verdict.victims):
        with harmless("save the verdict"), replacing(folder / VERDICT_FILE) as stream:
            stream.write(f"{verdict}\n".encode())
        say(f"the job failed. `raygpu why {shlex.quote(places.shown(out))}` says this again:\n{verdict}")
    elif is_default and not run.profiled:
        say(f"the run's record is in {out}")
        if (run.state, run.exit_code) == ("finished", 0) and not settings.log_to:
            run_folder.retire(out)
    if verdict:
        results.notify(settings, verdict, out)
    results.log(settings, folder)
