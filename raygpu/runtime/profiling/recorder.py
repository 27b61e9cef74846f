"""What a profiler must do to be driven by a session. A new one is a subclass, named in `config/profilers.py`."""

from __future__ import annotations

import contextlib
import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from raygpu.runtime.artifacts.report_list import Entry, ReportList
from raygpu.runtime.config.profile_config import ProfileConfig
from raygpu.runtime.errors import say
from raygpu.runtime.files import size_of
from raygpu.runtime.profiling.windows import steps_text
from raygpu.runtime.wording import printable


class Recorder:
    """Any method may be called from any thread, but never two at a time. What one raises becomes a warning."""

    is_timeline = True  # False: one report for each window, whatever the stages and the schedule
    is_passive = False  # True: it may start and stop at any moment, whatever the job and its GPU are doing
    occasion = "the run"  # what messages call a window that is not one of steps
    rank: int | None = None  # the worker's, as far as it is known; for messages
    threaded = False  # whether the job's work has been seen off the main thread
    entry: Entry | None = None  # of the open report; if `start` or `stop` raises, a line on the fault replaces it

    def __init__(self, config: ProfileConfig, report_list: ReportList) -> None:
        self.config, self.report_list = config, report_list
        self.set_up()

    @staticmethod
    def check(path: Path, entry: Entry) -> None:
        """Raise ValueError if a saved report is not whole. This runs outside the worker, perhaps after its death."""

    def set_up(self) -> None:
        """In place of `__init__`."""

    def warm_up(self) -> None:
        """A report is about to begin. `start` or `cool_down` follows."""

    def cool_down(self) -> None:
        """No report begins after all."""

    def start(self, **details: Any) -> None:
        """Begin one report. `details` (window, stage, label) go to `ReportList.open`."""

    def stop(self) -> None:
        """End the report that is open: write it to `ReportList.path`, then `ReportList.close` it."""

    def cancel(self) -> None:
        """End the report that is open. Nobody wants it."""
        self.stop()

    def begin_step(self, number: int) -> None:
        """Called only while a report is open, as are `end_step`, `abandon_step` and `stage`."""

    def end_step(self) -> None:
        pass

    def abandon_step(self) -> None:
        """The job ends before the step does. `stop` follows."""
        self.end_step()

    def stage(self, name: str) -> AbstractContextManager[object]:
        """A named range. It may be left after the report has ended."""
        return contextlib.nullcontext()

    def retire(self) -> None:
        """The last window has closed and training goes on: get out of its way."""

    def close(self) -> None:
        """No report follows. Return once all are on disk. It may be called again."""

    @property
    def who(self) -> str:
        return f"process {os.getpid()}" if self.rank is None else f"rank {self.rank}"

    def announce(self, entry: Entry, what: str) -> None:
        size = size_of(self.report_list.path(entry))
        where = ", ".join(
            filter(None, [steps_text(entry.window) if entry.window else self.occasion, printable(entry.stage or "")])
        )
        amount = f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"
        say(f"{self.who} saved its {what} of {where} on its node ({amount})")
