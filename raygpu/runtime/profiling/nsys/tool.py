"""Finding nsys, and asking it whether a report is whole."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from raygpu.runtime import ray_internals
from raygpu.runtime.waits import Patience, Wait, run_command

USUAL_PLACES = (
    "/usr/local/cuda/bin/nsys",
    "/usr/local/bin/nsys",
    "/opt/nvidia/nsight-systems*/*/bin/nsys",
    "/opt/nvidia/nsight-systems*/*/target-linux-*/nsys",
    "/opt/nvidia/nsight-compute/*/host/target-linux-*/nsys",
)
NOT_FOUND = "nsys was not found through RAYGPU_NSYS, PATH or the usual install folders"
MIN_FREE_MIB = 200  # what nsys asks for
_KEPT = "its .qdstrm is kept but does not convert"
_INJECTED = ("QUADD_", "NSYS_SESSION_", "NSYS_PROFILING_", "NSYS_AGENT_", "NSYS_TARGET_", "NVTX_INJ", "CUDA_INJ")


def find_nsys(environ: Mapping[str, str] = os.environ) -> str | None:
    """A wrong RAYGPU_NSYS gives None: another nsys than the one asked for would be a surprise."""
    if named := environ.get("RAYGPU_NSYS"):
        found = shutil.which(named, path=environ.get("PATH"))
    else:
        usual = (path for pattern in USUAL_PLACES for path in sorted(glob.glob(pattern), reverse=True))
        found = shutil.which("nsys", path=environ.get("PATH")) or next(filter(shutil.which, usual), None)
    return os.path.abspath(found) if found else None


def find_importer(nsys: str) -> str | None:
    folder = Path(nsys).resolve().parent.parent
    patterns = ("*/QdstrmImporter", "nsight-systems*/host-*/QdstrmImporter")  # beside nsys, or beside CUDA's wrapper
    return next((str(path) for pattern in patterns for path in sorted(folder.glob(pattern))), None)


def environment(temp_folder: str | Path) -> dict[str, str]:
    """For an nsys command. Sessions are found through TMPDIR, and a command must not itself be recorded."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_INJECTED)}
    return {**kept, "TMPDIR": str(temp_folder), "LD_PRELOAD": "", "QT_QPA_PLATFORM": "offscreen"}


def last_words(output: str) -> str:
    lines = [line.strip() for line in output.replace("\r", "\n").splitlines()]
    return " ".join([line for line in lines if line and not line.startswith(("[", "Try ", "usage:"))][-3:])[:400]


def has_trailer(report: Path) -> bool:
    try:
        with report.open("rb") as stream:
            starts_well = stream.read(28) == b"NVIDIA Tegra Profiler Report"
            stream.seek(-16, os.SEEK_END)
            return starts_well and b"[END]" in stream.read()
    except OSError:
        return False


class Inspection(NamedTuple):
    fault: str | None = None
    ended_normally: bool = False  # nsys saw the process exit and flush its events
    of_ray_worker: bool = False
    rank: int | None = None


@contextlib.contextmanager
def _scratch_folder(parent: Path | None = None) -> Iterator[str]:
    """Not a TemporaryDirectory, which Python removes as it begins to exit, under a check that is still running."""
    folder = tempfile.mkdtemp(prefix="raygpu-", dir=parent)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def inspect_report(nsys: str | None, report: Path, seconds: float, temp: Path | None = None) -> Wait[Inspection]:
    """Neither nsys's exit code nor a file's endpoint says that a report opens. A short export does."""
    if not has_trailer(report):
        return Inspection("the file is cut off")
    if nsys is None:
        return Inspection(f"it could not be checked: {NOT_FOUND}")
    with _scratch_folder(temp) as scratch:
        database = f"{scratch}/short.sqlite"
        tables = "--tables=DIAGNOSTIC_EVENT,META_DATA_CAPTURE,TARGET_INFO_SESSION_START_TIME"
        export = [nsys, "export", "-t", "sqlite", tables, "-o", database, str(report)]
        code, output = yield from run_command(export, Patience(seconds), environment(scratch))
        if code != 0:
            return Inspection(f"nsys cannot read it: {last_words(output) or 'no answer in time'}")
        notes = "\n".join(_column(database, "SELECT text FROM DIAGNOSTIC_EVENT"))
        launch = _column(database, "SELECT value FROM META_DATA_CAPTURE WHERE name LIKE 'PROCESS_0:%'")
    ranks = [int(found[1]) for word in launch if (found := re.fullmatch(r'RANK="(\d+)"', word))]
    return Inspection(
        ended_normally="Number of NVTX events collected" in notes and "Not all" not in notes,
        of_ray_worker=any(word.endswith(ray_internals.WORKER_SCRIPT) for word in launch),
        rank=next(iter(ranks), None),
    )


def _column(database: str, query: str) -> list[str]:
    import sqlite3

    with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(database)) as connection:
        return [str(value) for (value,) in connection.execute(query)]
    return []  # a table without rows is absent


def import_stream(nsys: str | None, stream: Path, report: Path, seconds: float) -> Wait[str | None]:
    """Turn a `.qdstrm` into a report, or say why not. That works for a window that was closed."""
    importer = nsys and find_importer(nsys)
    if not importer:
        return f"{_KEPT}: nsys's QdstrmImporter was not found"
    with _scratch_folder() as scratch:
        patience = Patience(seconds + stream.stat().st_size / 2e6)
        command = [importer, "-f", "-i", str(stream), "-o", str(report)]
        _, output = yield from run_command(command, patience, environment(scratch))
    if has_trailer(report):
        return None
    report.unlink(missing_ok=True)
    said = re.search(r'ErrorText\s+Value: "(.*)"|tag_message\*\] = (.*)', output)
    return f"{_KEPT}: {(said[1] or said[2] or '')[:200]}" if said else _KEPT
