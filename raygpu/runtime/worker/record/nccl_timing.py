"""Adds up the time that NCCL's collectives took on the GPU, if the user has asked torch to measure it.

raygpu never turns that on: torch warns that it can hang its watchdog.
"""

from __future__ import annotations

import pickle
import sys
import time
from collections.abc import Iterable
from typing import Any

from raygpu.runtime.artifacts.journal.model import TIMED, TIMED_SECONDS
from raygpu.runtime.artifacts.journal.writer import Writer
from raygpu.runtime.placement import cuda_state


class NcclTiming:
    """A chore of the keeper's. All ranks read their recorders at the same moments of the wall clock."""

    def __init__(self) -> None:
        self._period, self._last_record, self.milliseconds = 0, -1, 0.0

    def __call__(self, journal: Writer) -> None:
        period = int(time.time() // TIMED_SECONDS)
        if period == self._period or not cuda_state.is_nccl_switch_on("ENABLE_TIMING"):
            return
        self._period = period
        if (devices := cuda_state.devices_with_memory()) and cuda_state.may_query_nccl_events():
            torch = sys.modules["torch"]
            torch.cuda.set_device(devices[0])  # or querying an event would leave a context on GPU 0
            self.add(pickle.loads(torch._C._distributed_c10d._dump_nccl_trace(True, False, False)).get("entries", ()))
            if self.milliseconds:
                journal.entered(journal.name("group", TIMED), round(self.milliseconds * 1e3))

    def add(self, entries: Iterable[dict[str, Any]]) -> None:
        """Each entry counts once, when it and all before it are over. A receive may wait for any reason."""
        for entry in entries:
            if entry["record_id"] > self._last_record:
                if not (entry["retired"] or entry["is_p2p"]):
                    return
                self._last_record = entry["record_id"]
                is_transfer = entry["is_p2p"] or entry.get("profiling_name") == "nccl:coalesced"  # or counted already
                self.milliseconds += 0.0 if is_transfer else entry.get("duration_ms", 0.0)
