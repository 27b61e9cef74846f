"""All that raygpu remembers in one process, be it a driver, a worker or a rank outside Ray."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING

from raygpu.runtime.cluster.client import Client
from raygpu.runtime.cluster.endings import Endings
from raygpu.runtime.cluster.job import Job
from raygpu.runtime.config.frameworks import Position
from raygpu.runtime.config.settings import Settings
from raygpu.runtime.errors import warn

if TYPE_CHECKING:
    from raygpu.runtime.cluster.delivery.live import LiveDelivery
    from raygpu.runtime.watch.watch import Watch
    from raygpu.runtime.worker.endpoint import Endpoint
    from raygpu.runtime.worker.worker import Worker


class Process:
    def __init__(self) -> None:
        self.job: Job | None = None  # while the patches are on
        self.worker: Worker | None = None  # in a Ray worker
        self.endpoint: Endpoint | None = None  # once it has a record on its node
        self.watch: Watch | None = None  # in a driver
        self.callbacks: list[Callable[[], object]] = []
        self.client = Client(Settings.shutdown_timeout)
        self.endings = Endings(self.client)
        self.live_delivery: LiveDelivery | None = None  # a driver starts a new one with each connection
        self.was_told_to_stop = False
        os.register_at_fork(after_in_child=self._forget)

    def join(self, job: Job | None) -> None:
        self.job = job
        self.client.seconds = (job.settings if job else Settings).shutdown_timeout

    def run_callbacks(self) -> None:
        """Last in, first out, and each once."""
        while self.callbacks:
            callback = self.callbacks.pop()
            try:
                callback()
            except BaseException as error:
                warn(f"the shutdown callback {callback!r} failed:\n{''.join(traceback.format_exception(error))}")

    def stop_delivery(self) -> None:
        if self.live_delivery:
            self.live_delivery.stop()

    def last_step(self) -> Position | None:
        return self.worker.follower.last_news() if self.worker and self.worker.follower else None

    def finish_alone(self) -> None:
        """At this process's own end, where nobody may come to stop nsys in time."""
        self.endpoint.finish_alone() if self.endpoint else self.run_callbacks()

    def _forget(self) -> None:
        self.endpoint, self.watch, self.callbacks = None, None, []


this_process = Process()
