"""The stacks of a process whose GIL is held, which only faulthandler can give. That needs a signal.

The signal can crash a process in which Python code runs, so it is only for one that has long been silent.
"""

from __future__ import annotations

import ctypes
import faulthandler
import os
import signal
import threading
from pathlib import Path

from raygpu.runtime.waits import Patience, Wait, until

_SIGNAL = signal.SIGRTMIN + 5
_PREFIX = "faulthandler-"  # then the id of the thread that takes the signal
_SECONDS, _SETTLE_SECONDS = 0.5, 0.05


def prepare(home: Path) -> None:
    """The signal goes to the control thread: on one of the job's, it would cut a `sleep` in C short."""
    taker = next(thread for thread in threading.enumerate() if thread.name == "raygpu-control")
    if signal.getsignal(_SIGNAL) == signal.SIG_DFL:
        descriptor = os.open(home / f"{_PREFIX}{taker.native_id}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        faulthandler.register(_SIGNAL, descriptor, all_threads=True)


def stacks(home: Path, pid: int) -> Wait[str]:
    """As faulthandler prints them. From outside, on its node."""
    path = next(home.glob(f"{_PREFIX}*"), None)
    if path is None or not _is_caught(pid):
        return ""
    os.truncate(path, 0)
    ctypes.CDLL(None).tgkill(pid, int(path.name.removeprefix(_PREFIX)), _SIGNAL)
    if (yield from until(lambda: path.stat().st_size, Patience(_SECONDS))):
        yield from until(lambda: False, Patience(_SETTLE_SECONDS))
    return path.read_text(errors="replace")


def _is_caught(pid: int) -> bool:
    """Else the signal would kill it. Some sandboxes do not say."""
    masks = [line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith("SigCgt:")]
    return all(int(line.split()[1], 16) >> (_SIGNAL - 1) & 1 for line in masks)
