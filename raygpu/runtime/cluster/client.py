"""The one way to ask nodes or workers a question: in parallel, under a deadline, with an answer or a reason from each.

A question to a node is any function of raygpu's, plain or a `Wait`. It runs right here for this node, and in one
small helper actor on every other.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from raygpu.runtime import ray_internals
from raygpu.runtime.artifacts.records import WorkerRecord
from raygpu.runtime.cluster import address
from raygpu.runtime.errors import RaygpuError, describe, log_fault
from raygpu.runtime.node import workers
from raygpu.runtime.node.control import Answer
from raygpu.runtime.shipping import shipped
from raygpu.runtime.waits import Patience, Wait, complete, together, until

HELPER_CLASS = "RaygpuNodeHelper"
_LOOK_SECONDS_PER_ANSWER = 0.0005


class Node:
    """This node. It needs no Ray, so it still works when Ray has gone."""

    def __str__(self) -> str:
        return "this node"

    def call(self, function: Callable[..., Any], *args: Any, limit: float = math.inf) -> Wait[Any]:
        """The function's result. A RaygpuError says why another node gave none, at the latest after `limit` seconds."""
        result = function(*args)
        return (yield from result) if inspect.isgenerator(result) else result

    def ask(self, function: Callable[..., Any], *args: Any, limit: float = math.inf) -> Wait[Answer[Any]]:
        try:
            return Answer((yield from self.call(function, *args, limit=limit)))
        except Exception as error:
            log_fault(f"ask {self} for {function.__name__}")
            return Answer(reason=describe(error))


THIS_NODE = Node()


class RemoteNode(Node):
    def __init__(self, node_id: str, seconds: float, packages: tuple[str, ...]) -> None:
        self._node_id, self.seconds, self._packages = node_id, seconds, packages
        self._actor: Any = None
        self._has_answered = False
        self.fault: str | None = None

    def __str__(self) -> str:
        return f"node {self._node_id[:12]}"

    def call(self, function: Callable[..., Any], *args: Any, limit: float = math.inf) -> Wait[Any]:
        import ray

        if self.fault is None:
            try:
                self._actor = self._actor or self._start()
                answer = self._actor.call.remote(f"{function.__module__}:{function.__name__}", *args)
                # A helper shows no sign of life until Ray has started it, which is slow on a crowded node.
                seconds = self.seconds * (1 if self._has_answered else 2)
                patience = Patience(limit) if limit < math.inf else Patience(seconds, self._heartbeats(self._actor))
                if (yield from _pending.arrival(answer, patience)):
                    self._has_answered, self.fault = True, None  # another question may have given up on it meanwhile
                    return ray.get(answer)
                if limit < math.inf:  # a short limit says nothing about the next question
                    raise RaygpuError(f"no answer within {limit:g} s")
                self.fault = f"its node did not answer for {seconds:g} s"
            except ray.exceptions.RayTaskError as error:
                raise RaygpuError(f"its node reports {describe(error.cause)}") from error
            except (ray.exceptions.RayError, ValueError) as error:
                self._actor = None
                self.fault = f"its node has left the cluster or cannot run an actor ({type(error).__name__})"
        raise RaygpuError(self.fault)

    def _heartbeats(self, actor: Any) -> Any:
        """Counts answered pings. The node keeps its own deadlines, so a live one is worth waiting for."""
        count, ping = 0, None

        def look() -> int:
            nonlocal count, ping
            if ping is None or _is_ready(ping):
                count, ping = count + 1, actor.ping.remote() if count else None
            elif address.head_has_gone():  # Ray would wait for it to come back
                raise RaygpuError("the cluster was stopped before the job")
            return count

        return look

    def _start(self) -> Any:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        run = shipped(f"{__name__}:run_here", packages=self._packages)

        class RaygpuNodeHelper:  # local, so that Ray pickles it by value
            def __init__(self) -> None:
                run("builtins:int")  # from now on, arguments may be of raygpu's own types

            def call(self, *args: Any) -> Any:
                return run(*args)

            def ping(self) -> None:
                pass

        # No CPU and no GPU, so that it runs on a full node. Every call is safe to repeat.
        options = {"num_cpus": 0, "max_concurrency": 64, "max_restarts": 2, "max_task_retries": 2}
        there = NodeAffinitySchedulingStrategy(self._node_id, soft=False)
        return ray.remote(scheduling_strategy=there, **options)(RaygpuNodeHelper).remote()


class _Pending(threading.local):
    """The answers that a thread waits for. One look serves all: a look for each of many nodes would fill a core."""

    def __init__(self) -> None:
        self._is_here: dict[Any, bool] = {}
        self._due = 0.0

    def arrival(self, answer: Any, patience: Patience) -> Wait[bool]:
        own = self._is_here  # another thread may go on with this wait
        own[answer] = False
        try:
            return (yield from until(lambda: own[answer] or self._look(own, answer), patience)) or _is_ready(answer)
        finally:
            del own[answer]

    def _look(self, own: dict[Any, bool], answer: Any) -> bool:
        import ray

        if own is not self._is_here:
            return _is_ready(answer)
        if time.monotonic() >= self._due:
            awaited = [one for one, is_here in list(own.items()) if not is_here]
            for one in ray.wait(awaited, num_returns=len(awaited), timeout=0, fetch_local=False)[0]:
                if one in own:
                    own[one] = True
            self._due = time.monotonic() + _LOOK_SECONDS_PER_ANSWER * len(awaited)
        return own[answer]


_pending = _Pending()


def _is_ready(reference: Any) -> bool:
    import ray

    return bool(ray.wait([reference], timeout=0, fetch_local=False)[0])


def run_here(target: str, *args: Any) -> Any:
    module, _, function = target.partition(":")
    return complete(THIS_NODE.call(getattr(importlib.import_module(module), function), *args))


def ask_nodes(
    function: Callable[..., Any], arguments: Mapping[Node, Iterable[Any]], limit: float = math.inf
) -> Wait[dict[Node, Answer[Any]]]:
    answers = yield from together(node.ask(function, *args, limit=limit) for node, args in arguments.items())
    return dict(zip(arguments, answers, strict=True))


class Client:
    """The nodes of the cluster that this process is connected to. A node's helper starts with its first question."""

    def __init__(self, seconds: float, packages: tuple[str, ...] = ()) -> None:
        self.seconds = seconds  # how long a node may be silent
        self._packages = packages  # what the helpers need besides the runtime
        self._remote: dict[str, RemoteNode] = {}

    def remote(self, node_id: str) -> Node:
        """A node that has failed gets a new chance each time it is looked up. A helper that is only slow is kept."""
        node = self._remote.setdefault(node_id, RemoteNode(node_id, self.seconds, self._packages))
        node.fault, node.seconds = None, self.seconds
        return node

    def node(self, node_id: str | None) -> Node:
        if node_id is None:
            return THIS_NODE
        # The raylet may belong to another user, or this process to another container.
        with contextlib.suppress(OSError):
            if node_id == ray_internals.node_id() and os.stat(ray_internals.session_dir()).st_uid == os.geteuid():
                return THIS_NODE
        return self.remote(node_id)

    def by_node(self, listed: Iterable[WorkerRecord]) -> dict[Node, list[WorkerRecord]]:
        groups = defaultdict(list)
        for worker in listed:
            groups[worker.node_id].append(worker)
        return {self.node(node_id): group for node_id, group in groups.items()}

    def ask_workers(
        self, listed: Iterable[WorkerRecord], seconds: float, name: str, /, **arguments: object
    ) -> Wait[dict[str, Answer[Any]]]:
        """Send a control request, and give each worker `seconds`. The answers are plain JSON data, by worker id."""
        groups = self.by_node(listed)
        found = yield from ask_nodes(workers.ask, {node: (groups[node], seconds, name, arguments) for node in groups})
        return {
            worker.id: answer
            for node, group in groups.items()
            for worker, answer in zip(group, found[node].value or [found[node]] * len(group), strict=True)
        }

    def dismiss(self, node_id: str) -> None:
        self._remote.pop(node_id, None)

    def close(self) -> None:
        self._remote.clear()
