"""Reads the files that torch's flight recorder writes, one for each rank: pickles, or JSON."""

from __future__ import annotations

import dataclasses
import io
import json
import pickle
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from raygpu.runtime.artifacts.bulk import collector_paused
from raygpu.runtime.errors import RaygpuError, describe
from raygpu.runtime.verdicts import hangs
from raygpu.runtime.verdicts.evidence import Evidence, Group, Process, Recording
from raygpu.runtime.verdicts.recorder import history_for, recording_of
from raygpu.runtime.verdicts.verdict import Verdict
from raygpu.runtime.wording import runs, some

_MOST_BYTES = 256 << 20
_MOST_RANKS = 1_000_000
_START = re.compile(rb"\x80[\x02-\x05]|(\xef\xbb\xbf)?\s*\{")
_KEYS = re.compile(rb"pg_config|nccl_comm_state|comm_lib_version|collective_seq_id|profiling_name")


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would run {module}.{name}, and a dump holds only data")


def is_dump(path: Path) -> bool:
    try:
        if not path.is_file():  # a pipe can be read only once
            return False
        with path.open("rb") as stream:
            start = stream.read(16384)
    except OSError:
        return False
    return bool(_START.match(start) and _KEYS.search(start))


@collector_paused()
def judge_dumps(paths: Sequence[Path]) -> Verdict:
    files: dict[int, list[Path]] = defaultdict(list)
    for path in paths:
        files[_rank_of(path)].append(path)
    processes, faults, size = [], [], max(files) + 1
    for rank, own in sorted(files.items()):
        try:
            recording = recording_of(_one_for_each_recorder(own), history_for(len(files)))
        except RaygpuError:
            raise
        except Exception as error:  # a damaged pickle can raise anything
            faults.append(f"{own[0].name} is no whole flight-recorder dump ({describe(error)[:200]})")
            continue
        processes.append(Process(rank, recording=_with_default_group(recording, size)))
    if not processes:
        raise RaygpuError(f"could not read any dump: {some(faults[:3])}")
    verdict = hangs.judge(Evidence(tuple(processes)))
    if not verdict.is_trouble:
        verdict = _nothing_pending(processes, bool(faults))
    return dataclasses.replace(verdict, evidence=[*faults, *verdict.evidence])


def _rank_of(path: Path) -> int:
    """Only the file's name tells."""
    found = re.findall(r"rank[_-]?(\d+)", path.name, re.IGNORECASE) or re.findall(r"\d+", path.name)
    if not found or int(found[-1]) > _MOST_RANKS:
        raise RaygpuError(f"the name of the dump {path} must end in its rank, as in trace_rank_3")
    return int(found[-1])


def _load(path: Path) -> Any:
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"it has more than {_MOST_BYTES >> 20} MiB")
    data = path.read_bytes()
    return _DataOnly(io.BytesIO(data)).load() if data.startswith(b"\x80") else json.loads(data)


def _one_for_each_recorder(paths: list[Path]) -> list[Any]:
    """A rank may have a dump of NCCL's and one of gloo's, and each in both flavours."""
    dumps: dict[str, tuple[Path, Any]] = {}
    for path in sorted(paths, key=lambda path: path.suffix == ".json"):
        dump = _load(path)
        last = (dump.get("entries") or [{}])[-1]
        other, known = dumps.setdefault(last.get("profiling_name", "").partition(":")[0], (path, dump))
        if last.get("time_created_ns") != (known.get("entries") or [{}])[-1].get("time_created_ns"):
            raise RaygpuError(f"{other} and {path} are different dumps of one rank; name the files of one run")
    return [dump for _, dump in dumps.values()]


def _with_default_group(recording: Recording, size: int) -> Recording:
    """gloo's dumps do not list its members."""
    groups = [Group("0", "default_pg", size) if (one.name, one.size) == ("0", 0) else one for one in recording.groups]
    return dataclasses.replace(recording, groups=tuple(groups))


def _nothing_pending(processes: list[Process], some_unread: bool) -> Verdict:
    recordings = [process.recording for process in processes if process.recording]
    expected = max((group.size for recording in recordings for group in recording.groups), default=0)
    fix = "Dumps miss a rank's first collective, CUDA graphs and gloo's receives. `raygpu run` sees those too."
    if not any(recording.operations or recording.unplaced_counts for recording in recordings):
        return Verdict("unknown", "unknown", "The dumps hold no collective.", fix=fix)
    if uneven := list(_uneven_gloo_groups(processes)):
        summary = "The ranks entered different numbers of gloo's collectives. One that timed out is recorded as done."
        return Verdict("unknown", "unknown", summary, evidence=uneven, fix="Give `raygpu why` the job's log.")
    summary = f"In these {len(processes)} dumps no collective is unfinished, and none differs between ranks."
    if some_unread or len(processes) < expected:
        return Verdict("unknown", "unknown", f"{summary} The job has {expected} ranks.", fix="Add the other dumps.")
    return Verdict("unknown", "none", summary, fix=fix)


def _uneven_gloo_groups(processes: list[Process]) -> Iterator[str]:
    """No rank is blamed: gloo also counts sends and receives, and the dumps may be of different moments."""
    reached: dict[str, dict[int, int]] = defaultdict(dict)
    for process in processes:
        for operation in process.recording.operations if process.recording else ():
            if operation.backend == "gloo" and operation.number is not None:
                reached[operation.group][process.rank or 0] = operation.number
    for group, numbers in reached.items():
        if (least := min(numbers.values())) < (most := max(numbers.values())):
            behind = runs(rank for rank, number in numbers.items() if number == least)
            yield f"Group {group}: rank {behind} got to collective {least}, others to {most}."
