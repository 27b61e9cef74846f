"""The life of a Ray worker under raygpu: placed, announced, profiled and watched."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from raygpu.runtime import ray_internals
from raygpu.runtime.artifacts import manifest
from raygpu.runtime.artifacts.journal.writer import Writer
from raygpu.runtime.cluster import job, registry, rendezvous, unmatched
from raygpu.runtime.cluster.job import Job
from raygpu.runtime.config import frameworks
from raygpu.runtime.config.patterns import matches
from raygpu.runtime.config.profile_config import ProfileConfig
from raygpu.runtime.errors import PlacementError, RaygpuError, SettingError, describe, harmless, log_fault, warn
from raygpu.runtime.node import workers
from raygpu.runtime.placement import cuda_state, seat
from raygpu.runtime.placement.binding import binder
from raygpu.runtime.placement.mask import mask
from raygpu.runtime.profiling import gpu_queue, session, windows
from raygpu.runtime.profiling.nsys import launch as nsys_launch, scratch as nsys_scratch
from raygpu.runtime.watch import held_gil
from raygpu.runtime.worker import following, ranks
from raygpu.runtime.worker.device_watch import DeviceWatch
from raygpu.runtime.worker.endpoint import Endpoint
from raygpu.runtime.worker.following import Follower
from raygpu.runtime.worker.process import this_process
from raygpu.runtime.worker.record import keeper

# verl's engine servers have no RANK, but their names hold their replica's.
_VERL_SERVER = re.compile(r"(?:vllm|sglang)_server_(?:[a-z]+_)?(\d+)_\d")


class Worker:
    def __init__(self, own_job: Job) -> None:
        self.watch: DeviceWatch | None = None
        self.follower: Follower | None = None
        self.is_actor = self.profiled = self.watches_calls = False
        self._job = own_job
        self._refusal: RaygpuError | None = None
        self._start_profiling: Callable[[], object] | None = None
        self._group = job.from_variable(os.environ.pop(rendezvous.GROUP_VARIABLE, None))
        if self._group:
            self._job = dataclasses.replace(Job.from_json(self._group["job"]), nosets=own_job.nosets)
        self._opening = threading.RLock()
        keeper.chores.append(self._keep_findable)
        ranks.claim(any_rank=True)
        gpu_queue.watch_captures()
        launch = nsys_launch.adopt()
        self._launch = None if isinstance(launch, str) else launch
        self._launch_fault = f"--profile nsys on {os.uname().nodename}: {launch}" if isinstance(launch, str) else None
        if self._launch:  # from now on there is a session to stop, whatever the worker turns out to be
            with contextlib.suppress(OSError):  # an actor is refused for it later
                self.endpoint().enlist()

    def endpoint(self) -> Endpoint:
        with self._opening:
            if not (own := this_process.endpoint):
                own = self._open_endpoint()
                with harmless("prepare for a look at this worker's stacks"):
                    held_gil.prepare(own.home)
            return own

    def _keep_findable(self, journal: Writer) -> None:
        """A short task should not pay for a control thread, but the watch must be able to look into a long one."""
        if journal.is_busy():
            self.endpoint()
        if this_process.endpoint and journal.who.rank is not None:  # it may have come with a later call
            this_process.endpoint.rank()

    def _open_endpoint(self) -> Endpoint:
        return Endpoint(
            workers.node_folder(ray_internals.session_dir(), ray_internals.node_id()),
            self._launch,
            node_id=ray_internals.node_id(),
            job_id=ray_internals.job_id(),
            raylet=os.environ.get("RAY_RAYLET_PID"),
            driver=self._job.driver,
            driver_host=self._job.driver_host,
            class_name="task",
            out=self._job.out,
            tools=("nsys",) if self._launch and self._launch.verb == "profile" else (),
        )

    def become_actor(self, module: str, class_name: str) -> None:
        """Ray has assigned the GPUs, and has not yet imported the class. A refusal waits for the constructor."""
        self.is_actor, self.watch = True, None
        binder.choose(None)  # the process may have run tasks
        seated = False
        try:
            name, assignment = ray_internals.actor_name(), seat.Assignment.read()
            ranks.judge_at_start(ray_internals.inherited_runtime_env().get("env_vars", {}))
            gpus = self._join_group(assignment)
            self._take_seat(assignment, module, class_name, name, gpus)
            seated = True  # a full disk from here on costs a record, not the GPU
            is_rays = ray_internals.is_rays_own_actor(module, class_name)
            _record(assignment, role=class_name, name=name, actor_id=ray_internals.actor_id(), keeps_books=is_rays)
            self._announce(assignment, module, class_name, name)
        except RaygpuError as error:
            self._refusal = error
        except Exception as error:
            if not seated and (self._group or self._job.settings.devices.mode_for(class_name) != "keep"):
                self._refusal = PlacementError(f"devices cannot be given to {class_name}: {describe(error)}")
            log_fault(f"set up {class_name}")
            warn(f"could not set up {class_name}: {describe(error)}")

    def before_constructor(self, methods: Collection[str]) -> None:
        if self._refusal:
            raise self._refusal
        config, own = self._job.settings.profile, this_process.endpoint
        if not own:
            return
        with harmless("learn how this worker's steps are counted"):
            unmatched.show_actor(config, own.record.class_name, own.record.name, methods)
            self.follower = Follower.of(own.record, methods, is_named=self.profiled and bool(config.workers))
        self.watches_calls = self.profiled or bool(self.follower)
        follower = None if config.step_on and self.profiled else self.follower
        if self.profiled:
            following.note_if_idle(own, config, methods, follower)
        elif follower and follower.job_drives_nsys:
            config = ProfileConfig(tools="nsys")  # the framework records, and raygpu marks its steps
        else:
            return

        def start() -> None:
            self._start_profiling = None
            with harmless("start profiling"):
                following.start(own, config, methods, follower)

        self._start_profiling = start
        session.start_on_first_use(start)
        if config.tools == ("nsys",):  # the others start CUDA, which the constructor may need untouched
            start()

    def after_constructor(self) -> None:
        if this_process.endpoint:
            this_process.endpoint.update()
        keeper.look()
        if self.watch:
            self.watch.after_constructor()
        self._start_profiling_if_safe()

    @contextlib.contextmanager
    def around_call(self, method: str, keywords: Mapping[str, Any]) -> Iterator[None]:
        self._start_profiling_if_safe(method)
        validates = frameworks.is_validation(keywords)
        with contextlib.ExitStack() as stack:
            if self.follower:
                stack.enter_context(self.follower.call(method, validates))
            if profiling := session.current():
                stack.enter_context(profiling.call(method, validates))
            yield

    def after_call(self) -> None:
        keeper.after_call()
        if self.watch and self.watch.looks_left:
            self.watch.after_call()
        if self.profiled and this_process.endpoint:
            with harmless("announce this worker's rank"):
                this_process.endpoint.rank()

    def before_task(self, module: str, function: str) -> None:
        """Each task may have other GPUs than the one before it in this process."""
        if self._launch_fault:
            raise SettingError(self._launch_fault)
        if self._launch and this_process.endpoint and this_process.endpoint.record.class_name == "task":
            this_process.endpoint.update(class_name=function)
        self.watch = None
        binder.choose(None)
        assignment = seat.Assignment.read()
        self._take_seat(assignment, module, function, None, ())
        _record(assignment)
        binder.bind_this_thread()

    def after_task(self) -> None:
        if self.watch or "torch" in sys.modules:
            seat.history.look()

    def _join_group(self, assignment: seat.Assignment) -> tuple[str, ...]:
        if not self._group:
            return ()
        place = rendezvous.join(self._group["key"], self._group["index"], assignment.ids, assignment.position())
        os.environ.update(place["env"])
        if assignment.ids:  # right under Ray's own mask; any other mode replaces it
            os.environ["LOCAL_RANK"] = "0"
        return tuple(place["gpus"])

    def _take_seat(
        self, assignment: seat.Assignment, module: str, class_name: str, name: str | None, group: tuple[str, ...]
    ) -> None:
        if not assignment.slots:
            return
        settings, noset = self._job.settings, mask().noset
        sets_noset = noset not in self._job.nosets and noset in ray_internals.inherited_runtime_env().get(
            "env_vars", {}
        )
        wish = seat.Wish(
            module=module,
            class_name=class_name,
            actor_name=name,
            mode=settings.devices.mode_for(class_name, name),
            job_exports_noset=noset in self._job.nosets or bool(self._group and not assignment.ray_masked()),
            export_noset=settings.export_noset and self.is_actor,  # in a reused worker it would outlast the task
            sets_noset=sets_noset,
            group_gpus=group,
        )
        self.watch = DeviceWatch(seat.take(assignment, wish, job.say_once_per_job), class_name, settings.devices)
        if self.watch.seat.rule and self.watch.seat.rule.ranked_by_engine:
            ranks.leave_to_engine()

    def _announce(self, assignment: seat.Assignment, module: str, class_name: str, name: str | None) -> None:
        config, placement = self._job.settings.profile, self.watch and self.watch.seat.placement
        self.profiled = frameworks.selects(config, module, class_name, name)
        try:
            own = self.endpoint()
        except OSError:
            self._check_node(self.profiled)
            raise
        own.update(
            actor_id=ray_internals.actor_id(),
            class_name=class_name,
            name=name,
            rank=ranks.rank(),  # under nsys the record began before its RANK was judged
            gpu_ids=assignment.ids,
            slots=assignment.slots,
            visible=cuda_state.visible_ids(),
            mode=placement and placement.mode,
            local_rank=placement.local_rank if placement and placement.visible else None,
            verdict=placement and "unverified",
            tools=tuple(dict.fromkeys([*own.record.tools, *(config.tools if self.profiled else ())])),
            wanted_ranks=config.ranks if self.profiled else (),
        )
        if self.profiled and own.record.rank is None and (replica := _VERL_SERVER.match(name or "")):
            own.update(rank=int(replica[1]))
        if own.record.tools or own.record.ends:
            own.enlist()
        if self.profiled and registry.is_closed():  # nobody would come for its report
            self.profiled = False
            own.update(passed_over=True)
        self._check_node(bool(own.record.tools))

    def _check_node(self, needs_room: bool) -> None:
        try:
            if self._launch_fault:
                raise SettingError(self._launch_fault)
            if needs_room:
                folder = workers.node_folder(ray_internals.session_dir(), ray_internals.node_id())
                manifest.check_room(str(folder), f"--profile: on {os.uname().nodename}, Ray's temp folder")
        except SettingError as error:
            if not ray_internals.actor_ties().restarted:
                if self._launch:  # on a full disk it has no record, so no collection would come to end its nsys
                    nsys_scratch.release(Path(self._launch.scratch), is_in_use=True)
                raise
            warn(describe(error))  # training is under way, and must go on

    def _start_profiling_if_safe(self, method: str | None = None) -> None:
        if not self._start_profiling:
            return
        rule = self.watch and self.watch.seat.rule
        is_step = bool(method and matches(self._job.settings.profile.step_on, [method]))
        is_step |= bool(method and self.follower and windows.guessed_stage(method))
        if not (rule and rule.chooses_later) or cuda_state.running_cuda() or is_step:
            self._start_profiling()


def _record(assignment: seat.Assignment, **who: Any) -> None:
    if this_process.job and this_process.job.job_wide:
        keeper.describe(
            gpu_ids=list(assignment.ids), gpus=ray_internals.gpu_share() if assignment.slots else 0.0, **who
        )


def own_profile(of_job: ProfileConfig) -> ProfileConfig:
    """A member of a WorkerGroup has its group's profile, not the job's."""
    return this_process.worker._job.settings.profile if this_process.worker else of_job


def on_shutdown(callback: Callable[[], Any]) -> None:
    """Remember a callback, and make sure that whoever ends this worker comes by first."""
    this_process.callbacks.append(callback)
    with harmless("announce a shutdown callback"):
        if this_process.worker and not (own := this_process.worker.endpoint()).record.has_callbacks:
            own.enlist(has_callbacks=True)
