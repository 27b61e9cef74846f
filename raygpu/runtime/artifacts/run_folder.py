"""The folders of runs: the default one keeps itself out of git and does not pile up, and the latest can be found."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from pathlib import Path

from raygpu.runtime import log
from raygpu.runtime.artifacts.journal import saved
from raygpu.runtime.errors import warn
from raygpu.runtime.files import make_folder, read_json, write_json

PARENT = "raygpu-reports"
KEPT = 5
_SPARE = ".removable"


def create(out: Path) -> Path:
    is_first = out.parent.name == PARENT and not out.parent.exists()
    make_folder(out)
    if out.parent.name == PARENT:
        with contextlib.suppress(OSError), open((out.parent if is_first else out) / ".gitignore", "x") as stream:
            stream.write("*\n")
    return out


def warn_if_doomed(out: str) -> None:
    """A submitted job starts in its `working_dir`, so there even the default folder is such a one."""
    if re.search(r"/session_[^/]+/runtime_resources/", os.path.realpath(out) + "/"):
        warn(f"{out} lies in the job's working_dir, which Ray deletes. Give --out a URL, or a path on a lasting disk.")


def open_the_way(out: Path) -> None:
    """For `--share`. Of the folders above `out`, only raygpu's own is changed."""
    with contextlib.suppress(OSError):
        if out.parent.name == PARENT:
            out.parent.chmod(out.parent.stat().st_mode | 0o050)
    if closed := [parent for parent in out.parents if os.path.exists(parent) and not parent.stat().st_mode & 0o011]:
        warn(f"--share: your group cannot reach {out}, as {closed[-1]} is closed to it")


def retire(out: Path) -> None:
    """For the default folder of an unprofiled run that ended well. Of those, only the latest few are kept."""
    with contextlib.suppress(OSError):
        if _holds_only_a_record(out):
            (out / _SPARE).write_text(str(out.resolve()))  # so a folder that was renamed or copied is safe
        spare = [path.parent for path in out.parent.glob(f"*/{_SPARE}") if _is_spare(path.parent)]
        for folder in sorted(spare, key=_last_active)[:-KEPT]:
            shutil.rmtree(folder, ignore_errors=True)


def remember(out: Path) -> None:
    """So that `latest` also finds a folder that was named with --out."""
    with contextlib.suppress(OSError, RuntimeError):
        _write_pointer({"out": str(out), "from": os.getcwd()})


def note_false_start(code: int) -> None:
    """After a command that left no record. `why` must not answer for it with the run before."""
    with contextlib.suppress(OSError, RuntimeError, TypeError):
        if code != false_start():
            earlier = read_json(_pointer()) or {}
            _write_pointer(earlier | {"failed": {os.getcwd(): code}})


def false_start() -> int:
    """The exit code, if the user's latest command failed in this folder before any driver had connected. Else 0."""
    with contextlib.suppress(OSError, RuntimeError, KeyError, TypeError, ValueError):
        return int(read_json(_pointer())["failed"][os.getcwd()])
    return 0


def latest(with_record: bool = False) -> Path | None:
    """The folder of the latest run started in the working folder, else of the user's latest on this machine."""
    found = [path.parent for path in Path(PARENT).absolute().glob("*/manifest.json")]
    with contextlib.suppress(OSError, RuntimeError, KeyError, TypeError):
        last = read_json(_pointer())
        if Path(last["out"], "manifest.json").exists() and (last["from"] == os.getcwd() or not found):
            found.append(Path(last["out"]))
    return max(found, key=lambda out: (with_record and bool(saved.runs(out)), _last_active(out)), default=None)


def _pointer() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "raygpu", "latest-run.json")


def _write_pointer(content: dict[str, object]) -> None:
    write_json(make_folder(_pointer().parent) / _pointer().name, content)


def _last_active(out: Path) -> int:
    """So a run that has ended is later than the profiles that were taken of it."""
    with contextlib.suppress(OSError):
        run = saved.read_run(runs[-1]) if (runs := saved.runs(out)) else None
        return (run.ended or run.began) if run else (out / "manifest.json").stat().st_mtime_ns
    return 0


def _is_spare(out: Path) -> bool:
    return not out.is_symlink() and (out / _SPARE).read_text() == str(out.resolve()) and _holds_only_a_record(out)


def _holds_only_a_record(out: Path) -> bool:
    """A page, a profile, a hang's evidence, a second run or a file of the user's keeps it."""
    runs, listed = saved.runs(out), read_json(out / "manifest.json")
    if len(runs) != 1 or not isinstance(listed, dict) or listed.get("reports"):
        return False
    own = {out / name for name in ("manifest.json", ".gitignore", _SPARE, log.NAME, saved.FOLDER)}
    own |= {runs[0], runs[0] / saved.RUN_FILE, *runs[0].glob(f"*{saved.SUFFIX}")}
    return set(out.rglob("*")) <= own
