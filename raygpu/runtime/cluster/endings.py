"""The ends of actors and placement groups that this process has asked for, each held back until it loses nothing."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable

from raygpu.runtime import ray_internals
from raygpu.runtime.artifacts.records import WorkerRecord
from raygpu.runtime.cluster import registry
from raygpu.runtime.cluster.client import Client
from raygpu.runtime.errors import harmless
from raygpu.runtime.waits import Background, Wait, complete, together


class Endings:
    def __init__(self, client: Client) -> None:
        self.doomed: collections.Counter[str] = collections.Counter()  # the ids whose end is on its way
        self.askers: set[int] = set()  # the threads that have asked for those
        self._client, self._background = client, Background()

    def end_in_order(self, end_id: str, end: Callable[[], object]) -> None:
        """Call `end` once the workers that it takes with it have saved their work.

        This returns at once, as Ray's own `kill` does, so kills in a loop do not add up their waits.
        """
        workers: list[WorkerRecord] = []
        with harmless("find the workers that are about to end"):
            workers = registry.ended_by(end_id)
        if not workers:
            end()
            return
        ids = [end_id, *(worker.actor_id for worker in workers if worker.actor_id)]
        self.doomed.update(ids)
        self.askers.add(threading.get_ident())
        ending = self._finish_then(workers, end, ids)
        next(ending)  # into its `try`, so that `end` is called even if the wait is abandoned before its first turn
        self._background.add(ending)

    def passed_on(self, actor_id: str | None = None) -> Wait[None]:
        """Until one actor's end, or every end asked for, has been passed on to Ray."""
        return self._background.finished(lambda: actor_id is not None and actor_id not in self.doomed)

    def await_own(self) -> None:
        """Before a worker's call returns. Its caller may kill it next, and the ends it asked for would never come."""
        if threading.get_ident() in self.askers:
            self.askers.remove(threading.get_ident())
            complete(self.passed_on())

    @harmless("finish the actors that this one owns")
    def finish_owned(self) -> None:
        """In an actor that is about to end, and to take the actors that it made with it."""
        own = ray_internals.actor_id()
        workers = [worker for worker in registry.ended_by(own) if worker.actor_id != own] if own else []
        complete(together([self.passed_on(), self._finish(workers)]))

    def abandon(self) -> None:
        self._background.abandon()
        self.doomed.clear()

    def _finish(self, workers: list[WorkerRecord]) -> Wait[object]:
        from raygpu.runtime.cluster import collection  # most workers end no others

        return collection.finish(self._client.by_node(workers), self._client.seconds, ending=workers)

    def _finish_then(self, workers: list[WorkerRecord], end: Callable[[], object], ids: list[str]) -> Wait[None]:
        try:
            yield
            yield from self._finish(workers)
        finally:
            try:
                end()
            finally:
                self.doomed.subtract(ids)
                for gone in [key for key in ids if self.doomed[key] <= 0]:
                    self.doomed.pop(gone, None)
