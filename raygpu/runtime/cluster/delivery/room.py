"""Room on the output's disk, so that a report which has arrived is listed even if the disk then fills."""

from __future__ import annotations

import contextlib
import os
import tempfile
from pathlib import Path

from raygpu.runtime.artifacts import manifest
from raygpu.runtime.files import size_of

_MARGIN_BYTES = 64 << 10


class RoomForManifest:
    def __init__(self, folder: Path) -> None:
        self._folder, self._held = folder, contextlib.ExitStack()

    def hold(self) -> None:
        """In a file without a name, which no ending can leave behind. Lines grow when they gain a reason."""
        with contextlib.suppress(OSError):
            spare = self._held.enter_context(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
            self._held.callback(spare.truncate, 0)  # a forked child may keep it open
            os.posix_fallocate(spare.fileno(), 0, 2 * size_of(self._folder / manifest.NAME) + _MARGIN_BYTES)

    def release(self) -> None:
        with contextlib.suppress(OSError):
            self._held.close()
