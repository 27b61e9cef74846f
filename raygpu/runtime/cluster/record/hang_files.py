"""What the watch leaves in the run's folder: its verdict, the evidence, and every stack as text."""

from __future__ import annotations

import dataclasses
import time
from collections import defaultdict
from pathlib import Path

from raygpu.runtime.artifacts import places
from raygpu.runtime.artifacts.codec import to_json
from raygpu.runtime.errors import RaygpuError, describe
from raygpu.runtime.files import read_json, replacing, write_json
from raygpu.runtime.redaction import scrubbed
from raygpu.runtime.verdicts import activity
from raygpu.runtime.verdicts.evidence import Evidence, Process
from raygpu.runtime.verdicts.verdict import Verdict, names
from raygpu.runtime.wording import printable

TEXT, _VERDICT, _EVIDENCE = "why.txt", "hang.json", "hang-evidence.json"
_ENDED = f"ended-{_VERDICT}"


def save_verdict(folder: Path, verdict: Verdict, evidence: Evidence) -> Verdict:
    """Returns the verdict with a pointer to the stacks."""
    with replacing(folder / TEXT) as stream:
        stream.write("\n\n".join([str(verdict), *_stacks(evidence), *scrubbed(list(evidence.ras))]).encode() + b"\n")
    if any(process.threads for process in evidence.processes):
        verdict = dataclasses.replace(verdict, fix=f"{verdict.fix} All stacks: {places.shown(folder / TEXT)}")
    in_full = scrubbed(to_json(verdict.culprits))  # with their callers, which `why --json` leaves out
    write_json(folder / _VERDICT, verdict.to_json() | {"in_full": in_full, "at": time.time_ns()})
    return verdict


def save_evidence(folder: Path, evidence: Evidence) -> None:
    write_json(folder / _EVIDENCE, scrubbed(to_json(evidence)))


def mark_ended(folder: Path) -> None:
    """By a second file, as nothing is ever removed from a store."""
    write_json(folder / _ENDED, read_json(folder / _VERDICT))


def still_stands(folder: Path) -> bool:
    """Whether there was a hang that the job did not get over."""
    path, ended = folder / _VERDICT, read_json(folder / _ENDED)
    return path.exists() and not (ended and ended == read_json(path))


def standing_verdict(folder: Path) -> Verdict | None:
    if not still_stands(folder):
        return None
    path = folder / _VERDICT
    try:
        document = read_json(path)
        verdict = Verdict.from_json(document | {"culprits": document.get("in_full") or document["culprits"]})
        str(verdict)
    except (KeyError, TypeError, AttributeError) as error:
        raise RaygpuError(f"{path} is damaged ({describe(error)}). {TEXT} beside it has the same verdict.") from None
    return verdict


def time_of_verdict(folder: Path) -> int | None:
    """Of a `standing_verdict`."""
    return at if isinstance(at := read_json(folder / _VERDICT).get("at"), int) else None


def _stacks(evidence: Evidence) -> list[str]:
    """Processes with the same stacks are written once, the rarest first."""
    alike: dict[str, list[Process]] = defaultdict(list)
    for process in evidence.processes:
        threads = (
            "\n".join(printable(f"    {frame.function} ({frame.file}:{frame.line})") for frame in thread.stack)
            for thread in process.threads
        )
        state = "idle" if process.idle and process.condition == "alive" else f"{process.condition}, with no stack"
        alike["\n    -- another thread --\n".join(sorted(threads)) or f"    {state}"].append(process)
    ordered = sorted(alike.items(), key=lambda item: len(item[1]))
    return [scrubbed(f"{printable(names(map(activity.party, members)))}\n{text}") for text, members in ordered]
