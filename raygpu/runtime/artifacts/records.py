"""What raygpu's processes leave for each other, and the one place where that is read and written.

A new key needs a default and no new version, as readers pass over keys that they do not know.
"""

# Annotations are not postponed here, or each worker would pay to evaluate them as it reads its first record.
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from raygpu.runtime.artifacts.codec import from_json, to_json
from raygpu.runtime.errors import RaygpuError
from raygpu.runtime.files import read_json, write_json

T = TypeVar("T")
VERSION = 1  # also of a record that names none


@dataclass(frozen=True)
class NsysLaunch:
    """The nsys session that a process runs under."""

    nsys: str
    scratch: str  # the session's private TMPDIR; its name is the session's too
    verb: str
    start: tuple[str, ...]
    output: str | None
    front: str  # the `nsys` that was started
    agent: str  # the process that writes the report; it outlives a killed front


@dataclass(frozen=True)
class WorkerRecord:
    id: str
    class_name: str
    host: str
    pid: int | None
    rank: int | None = None
    name: str | None = None
    process: str = ""  # see `processes.identity`
    home: str = ""  # its folder on its node
    env: dict[str, str] = field(default_factory=dict)
    # None outside Ray:
    node_id: str | None = None
    job_id: str | None = None
    actor_id: str | None = None
    raylet: str | None = None
    driver: str | None = None
    driver_host: str | None = None
    # Its GPUs:
    gpu_ids: tuple[str, ...] = ()
    slots: tuple[int, ...] = ()
    visible: tuple[str, ...] | None = None
    mode: str | None = None
    local_rank: int | None = None
    verdict: str | None = None
    # What it has to save:
    out: str = ""
    tools: tuple[str, ...] = ()
    wanted_ranks: tuple[int, ...] = ()
    last_window: str | None = None
    cut_window: str | None = None  # the one that was open when its profilers were stopped,
    last_step: int | None = None  # and the last step that had ended by then
    nsys: NsysLaunch | None = None
    has_callbacks: bool = False
    passed_over: bool = False
    idle: bool = False  # it has shown no sign of steps, so it may be a helper from which no report is expected
    finished: bool = False
    ends: tuple[str, ...] = ()  # the job, actors and placement groups whose end is its end
    detached: bool = False

    @property
    def owes_reports(self) -> bool:
        return not self.passed_over and self.rank in (self.wanted_ranks or [self.rank])


@dataclass
class Entry:
    """One report of a worker. It is listed before recording starts, so that a sudden end still leaves a line."""

    key: str
    tool: str
    suffix: str = ""  # ".json.gz"; empty for a folder of files
    window: str | None = None  # "3-4"
    stage: str | None = None
    label: str = ""  # what tells it from the worker's other reports of this tool in a file name: "steps-3-4.ref"
    folder: str | None = None  # where it goes under the output folder, if not to the tool's usual place
    state: str = "open"  # then "saved", "cut" (on disk, but it may lack events) or "lost"
    reason: str | None = None
    may_change: bool = False  # even once it is saved
    if_no_gpu: str | None = None  # set for a trace that must have a GPU side: the likely cause if it has none


@dataclass(frozen=True)
class CheckedReport:
    entry: Entry
    status: str
    reason: str | None
    source: str = ""
    files: tuple[tuple[str, int], ...] = ()  # names under `source`, and sizes. A lone file has the name "."
    stem: str | None = None  # the name that it has had so far, if it is to keep that


@dataclass(frozen=True)
class RunNote:
    """Where a job's workers are: in a cluster, or for a rank outside Ray in its `home`."""

    process: str
    address: str = ""
    session_dir: str = ""
    job_id: str | None = None
    home: str | None = None
    host: str = ""
    script: str = ""
    out: str = ""


def dump(record: object) -> dict[str, Any]:
    return {"version": VERSION, **to_json(record)}


def load(kind: type[T], plain: Any, origin: object) -> T:
    if isinstance(plain, dict) and plain.get("version", VERSION) != VERSION:
        raise RaygpuError(f"{origin} is of format {plain['version']!r}, which needs a newer raygpu. Upgrade it.")
    try:
        return from_json(kind, plain)
    except ValueError as error:
        raise RaygpuError(f"{origin} is damaged: {error}") from None


def write(path: Path, record: object) -> None:
    write_json(path, dump(record))


def read(kind: type[T], path: Path, reader: Callable[[Path], bytes] = Path.read_bytes) -> T | None:
    """None if the file is absent or holds no JSON."""
    return None if (plain := read_json(path, reader)) is None else load(kind, plain, path)
