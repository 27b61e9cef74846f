"""A group of ranks on Ray that sees what it would see under torchrun, for people who write their own launcher."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raygpu.runtime import activation, ray_internals
from raygpu.runtime.artifacts import manifest, places
from raygpu.runtime.cluster import collection, job, registry, rendezvous
from raygpu.runtime.cluster.job import Job
from raygpu.runtime.config.profile_config import ProfileConfig
from raygpu.runtime.config.settings import KEEP, EnvPolicy, Settings
from raygpu.runtime.errors import RaygpuError, SettingError, harmless, say
from raygpu.runtime.waits import complete
from raygpu.runtime.worker.process import this_process

__all__ = ["RankError", "Seat", "WorkerGroup"]

_POLL_SECONDS = 0.02
_SAME_FAULT_SECONDS = 0.5
_SLIVER = 0.001  # what Ray itself asks of an accelerator type; it also fills a bundle, which may not be empty


class RankError(RaygpuError):
    """A rank has died, raised or timed out. Ray's own error is the `__cause__`."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


@dataclass(frozen=True)
class Seat:
    """Where a rank runs. `gpu_ids` are Ray's."""

    rank: int
    host: str
    node_id: str
    gpu_ids: tuple[str, ...]


class WorkerGroup:
    """`size` actors of one class, ranked by node and then by GPU, with torchrun's variables set from the start.

    `num_gpus` is for each rank: one by default, or none on a cluster without GPUs. `actor_options` go to Ray.
    With a `start_timeout`, the group waits that long for resources that the cluster does not have yet.
    """

    def __init__(
        self,
        worker_class: Any,
        size: int,
        policy: EnvPolicy | str | None = None,
        *,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        num_gpus: float | None = None,
        num_cpus: float | None = None,
        env: Mapping[str, str] | None = None,
        profile: ProfileConfig | None = None,
        actor_options: Mapping[str, Any] | None = None,
        start_timeout: float | None = None,
    ) -> None:
        import ray

        if not isinstance(size, int) or size < 1:
            raise SettingError(f"WorkerGroup: size must be a whole number of at least 1, not {size!r}")
        policy = EnvPolicy(policy) if isinstance(policy, str) else policy
        actor_class = worker_class if isinstance(worker_class, ray.actor.ActorClass) else ray.remote(worker_class)
        if not isinstance(actor_class, ray.actor.ActorClass):
            raise SettingError(f"WorkerGroup: expected a class, got {worker_class!r}")
        self.name = ray_internals.class_name(actor_class).rpartition(".")[2]
        self.workers: list[Any] = []  # Ray's handles, by rank
        self.seats: list[Seat] = []
        in_cluster = ray.cluster_resources() if ray.is_initialized() else ray.init() and ray.cluster_resources()
        self._job = self._own_job(policy, profile)
        self._key = f"group-{os.urandom(8).hex()}"
        given = {**ray_internals.default_options(actor_class), **(actor_options or {})}
        given |= {name: value for name, value in (("num_gpus", num_gpus), ("num_cpus", num_cpus)) if value is not None}
        given = {
            "num_gpus": int("GPU" in in_cluster),
            "num_cpus": 0,
            **{k: v for k, v in given.items() if v is not None},
        }
        given.pop("concurrency_groups", None)  # Ray takes them from the class alone
        bundle = _bundle(given)
        if start_timeout is None:
            _refuse_what_cannot_fit(bundle, size, in_cluster)
        self._placement_group = ray.util.placement_group([bundle] * size, strategy="PACK")
        try:
            members = [self._create(actor_class, given, env or {}, index) for index in range(size)]
            self.workers = [member.remote(*args, **(kwargs or {})) for member in members]
            self._start(start_timeout)
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return len(self.seats)

    def __enter__(self) -> WorkerGroup:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(
        self,
        method: str,
        /,
        *args: Any,
        ranks: Iterable[int] | None = None,
        timeout: float | None = None,
        **kwargs: Any,
    ) -> list[Any]:
        """Call a method on all or some ranks, and return the results in that order. The first failure raises."""
        chosen = self._chosen(ranks)
        return self._gather(
            dict(zip(chosen, self.submit(method, *args, ranks=chosen, **kwargs), strict=True)), method, timeout
        )

    def submit(self, method: str, /, *args: Any, ranks: Iterable[int] | None = None, **kwargs: Any) -> list[Any]:
        """As `call`, but return Ray's object references at once."""
        return [getattr(self.workers[rank], method).remote(*args, **kwargs) for rank in self._chosen(ranks)]

    def close(self) -> None:
        """The ordered shutdown of this group, which frees its GPUs. Safe to call twice."""
        import ray

        group, self._placement_group = self._placement_group, None
        workers, self.workers = self.workers, []
        if group is None or not ray.is_initialized() or (workers and ray_internals.is_from_earlier_session(workers[0])):
            return
        if not ((whole := this_process.job) and whole.job_wide and whole.out == self._job.out):
            live = this_process.live_delivery
            with harmless("collect the group's reports"), live.paused() if live else contextlib.nullcontext():
                members, client = registry.ended_by(group.id.hex()), this_process.client
                complete(collection.collect(client.by_node(members), client.seconds, ending=members))
                registry.strike(members)
        for worker in workers:
            ray.kill(worker)
        ray.util.remove_placement_group(group)
        complete(this_process.endings.passed_on())
        ray_internals.kv_delete(job.key(self._key), as_prefix=True)

    def _own_job(self, policy: EnvPolicy | None, profile: ProfileConfig | None) -> Job:
        whole = activation.activate_for_groups()
        if activation.is_disabled():
            return dataclasses.replace(whole, settings=Settings())
        is_the_jobs = profile is None and whole.job_wide
        profile = profile or (whole.settings if whole.job_wide else activation.settings_here()).profile
        out = whole.out if is_the_jobs or not profile.out else places.chosen(profile.out, whole.settings.share)
        if profile.tools and not is_the_jobs:
            manifest.check_output_folder(out)
            say(f"profiling {self.name}: {profile.describe()}")
        if policy is None:
            policy = EnvPolicy("auto") if whole.settings.devices == KEEP else whole.settings.devices
        settings = dataclasses.replace(whole.settings, devices=policy, export_noset=True, profile=profile)
        return dataclasses.replace(whole, settings=settings, out=out)

    def _create(self, actor_class: Any, given: dict[str, Any], env: Mapping[str, str], index: int) -> Any:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        membership = job.as_variable({"key": self._key, "index": index, "job": self._job.to_json()})
        runtime_env = dict(given.get("runtime_env") or {})
        runtime_env["env_vars"] = {**runtime_env.get("env_vars", {}), **env, rendezvous.GROUP_VARIABLE: membership}
        own = {
            "runtime_env": runtime_env,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self._placement_group, index),
            "name": f"{given['name']}-{index}" if given.get("name") else None,
        }
        return actor_class.options(**{**given, **own})

    def _start(self, timeout: float | None) -> None:
        import ray

        began = time.monotonic()
        ready = [worker.__ray_ready__.remote() for worker in self.workers]
        told = False
        while (seats := rendezvous.seats(self._key, len(ready))) is None:
            for failed in ray.wait(ready, timeout=_POLL_SECONDS)[0]:  # none can be ready before it has its rank
                try:
                    ray.get(failed)
                except ray.exceptions.RayError as error:
                    raise RankError(f"a worker of {self.name} did not start: {error}") from error
                raise RankError(f"a worker of {self.name} started without raygpu; its log says why")
            waited = time.monotonic() - began
            if timeout is not None and waited > timeout:
                raise RankError(f"{self.name} did not get its workers in {timeout:g} s. Free: {_free_resources()}")
            if waited > 30 and not told:
                told = True
                say(f"{self.name} is waiting for {len(ready)} workers. Free: {_free_resources()}")
        ranked = rendezvous.in_rank_order(seats, ray_internals.node_id())
        rendezvous.announce(self._key, ranked)
        self.workers = [self.workers[seat["index"]] for seat in ranked]
        self.seats = [
            Seat(rank, seat["host"], seat["node_id"], tuple(seat["gpus"])) for rank, seat in enumerate(ranked)
        ]
        self._gather({rank: ready[seat["index"]] for rank, seat in enumerate(ranked)}, "__init__", timeout)

    def _chosen(self, ranks: Iterable[int] | None) -> list[int]:
        if not self.workers:
            raise RaygpuError(f"the group of {self.name} is closed")
        chosen = list(dict.fromkeys(range(len(self)) if ranks is None else ranks))
        if strays := [rank for rank in chosen if rank not in range(len(self))]:
            raise SettingError(f"ranks: {self.name} has ranks 0 to {len(self) - 1}, not {strays[0]!r}")
        return chosen

    def _gather(self, calls: dict[int, Any], method: str, timeout: float | None) -> list[Any]:
        import ray

        deadline = None if timeout is None else time.monotonic() + timeout
        waiting = {reference: rank for rank, reference in calls.items()}
        results = {}
        while waiting:
            left = None if deadline is None else max(0, deadline - time.monotonic())
            done = ray.wait(list(waiting), timeout=left)[0]
            if not done:
                late = sorted(waiting.values())
                raise RankError(f"{self.name}.{method} took over {timeout:g} s on ranks {late}", late[0])
            rank = waiting.pop(done[0])
            try:
                results[rank] = ray.get(done[0])
            except ray.exceptions.RayError as error:
                rank, cause = _first_cause(rank, error, waiting)
                raise RankError(self._failure(rank, method, cause), rank) from cause
        return [results[rank] for rank in calls]

    def _failure(self, rank: int, method: str, error: BaseException) -> str:
        import ray

        verb = "raised" if isinstance(error, ray.exceptions.RayTaskError) or method == "__init__" else "died"
        return f"rank {rank} of {self.name} on {self.seats[rank].host} {verb} in {method}: {error}"


def _first_cause(rank: int, error: BaseException, waiting: dict[Any, int]) -> tuple[int, BaseException]:
    """A rank's death makes its peers raise, often before Ray has noticed the death itself."""
    import ray

    if waiting and isinstance(error, ray.exceptions.RayTaskError):
        for other in ray.wait(list(waiting), num_returns=len(waiting), timeout=_SAME_FAULT_SECONDS)[0]:
            try:
                with contextlib.suppress(ray.exceptions.RayTaskError):
                    ray.get(other)
            except ray.exceptions.RayError as death:
                return waiting[other], death
    return rank, error


def _bundle(given: Mapping[str, Any]) -> dict[str, float]:
    asked = {"GPU": given["num_gpus"], "CPU": given["num_cpus"], "memory": given.get("memory")}
    if given.get("accelerator_type"):
        asked[f"accelerator_type:{given['accelerator_type']}"] = _SLIVER
    bundle = {name: amount for name, amount in {**asked, **given.get("resources", {})}.items() if amount}
    return bundle or {"CPU": _SLIVER}


def _refuse_what_cannot_fit(bundle: Mapping[str, float], size: int, in_cluster: Mapping[str, float]) -> None:
    for name, amount in bundle.items():
        if amount * size > in_cluster.get(name, 0) + 1e-6:
            raise SettingError(
                f"WorkerGroup: size={size} needs {amount * size:g} {name}, and the cluster has "
                f"{in_cluster.get(name, 0):g}. Pass start_timeout to wait for more nodes."
            )


def _free_resources() -> str:
    import ray

    free = ray.available_resources()
    return f"{free.get('GPU', 0):g} GPU, {free.get('CPU', 0):g} CPU"
