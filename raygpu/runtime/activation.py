"""Turns the patches on and off: in a driver, in a rank of torchrun, and in each worker as it starts."""

from __future__ import annotations

import atexit
import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from raygpu.runtime import hooks, log, patches, ray_internals
from raygpu.runtime.artifacts import manifest, places, run_notes
from raygpu.runtime.cluster.job import Job
from raygpu.runtime.config import file, options
from raygpu.runtime.config.settings import KEEP, Settings, is_on
from raygpu.runtime.errors import RaygpuError, SettingError, Unsupported, describe, harmless, warn
from raygpu.runtime.patches import ray_exit, ray_launch, ray_waits, ray_worker
from raygpu.runtime.placement import policy, seat
from raygpu.runtime.worker import ranks, worker
from raygpu.runtime.worker.process import this_process
from raygpu.runtime.worker.record import driver

_stood_down: str | None = None


def is_disabled() -> bool:
    return is_on(os.environ.get("RAYGPU_DISABLE"))


def settings_here() -> Settings:
    return options.read_settings(os.environ, file=file.find(os.environ))


def activate() -> None:
    """Patch Ray in this process, now or when it is imported, with the settings in the environment.

    A second call does nothing.
    """
    if is_disabled() or this_process.worker or (this_process.job and this_process.job.job_wide):
        return
    from raygpu.runtime.config import slips  # not above, as every worker loads this module
    from raygpu.runtime.worker import standalone

    settings = settings_here()
    if not (run_notes.is_under_run() or ranks.rank()):
        for slip in slips.found_in(os.environ, settings.profile):
            warn(slip)
    if settings.profile.tools and standalone.is_a_rank() and not ray_internals.is_connected():
        standalone.begin_when_ready(settings.profile, settings.share)
    _switch_on(Job.begin(settings, settings.profile.out, job_wide=True))
    if "ray" in sys.modules and ray_internals.is_client():
        _refuse_ray_client()
    if ray_internals.is_connected():
        _refuse_if_unable()
        ray_launch.join_running_job()


def activate_for_groups() -> Job:
    """What a WorkerGroup needs: the ordered shutdown, and a hook for its own members only."""
    if ray_internals.is_client():
        _refuse_ray_client()
    if this_process.job is None:
        given = settings_here()
        settings = Settings(shutdown_timeout=given.shutdown_timeout, share=given.share)
        _switch_on(Job.begin(settings, given.profile.out, job_wide=False))
        ray_launch.join_running_job()
    if _stood_down:
        raise Unsupported(f"WorkerGroup cannot place workers: {_stood_down}")
    assert this_process.job is not None
    return this_process.job


def deactivate() -> None:
    """Undo the patches in this process. Workers that have them keep them."""
    hooks.undo_all()
    policy.framework_rules.clear()
    ray_launch.users_nsys_flags.clear()
    this_process.join(None)
    this_process.stop_delivery()


def enter_worker(plain_job: dict[str, Any], users_hook: str | None) -> None:
    """Ray's setup hook. The job's own hook runs inside it, as Ray allows only one."""
    if this_process.worker is None:
        with _needed_for_devices("set raygpu up in a worker", plain_job["settings"]["devices"]):
            deactivate()
            _switch_on(Job.from_json(plain_job))
            assert this_process.job is not None
            this_process.worker = worker.Worker(this_process.job)
            ray_launch.know_own_hook(users_hook)
            ray_worker.install(this_process.worker)
    if users_hook:
        ray_internals.run_setup_hook(users_hook)
    with harmless("look at CUDA"):
        seat.history.look()


@contextlib.contextmanager
def _needed_for_devices(action: str, modes: str) -> Iterator[None]:
    """A fault here is a warning, unless the worker would then go without the device mode that was asked for."""
    with harmless(action) if modes == KEEP.modes else contextlib.nullcontext():
        try:
            yield
        except Exception as error:
            if isinstance(error, SettingError) or modes == KEEP.modes:
                raise
            raise SettingError(f"devices={modes} cannot be given: could not {action}: {describe(error)}") from error


def refuse_at_init(error: RaygpuError) -> None:
    """For the start-up hook, which may not raise: the job learns of a bad setting when it starts Ray."""

    def refuse(*_: Any, **__: Any) -> None:
        run_notes.job_refused()
        raise error

    hooks.after_import("ray", lambda ray: hooks.wrap(ray, "init", lambda _: refuse))


def _switch_on(new: Job) -> None:
    was_on = this_process.job
    this_process.join(new)
    log.own.keep_in("" if ray_internals.is_worker() else places.folder(new.out))
    if was_on:
        return
    atexit.register(driver.at_exit)  # exit handlers run last in, first out
    if "ray" not in sys.modules:
        atexit.register(ray_exit.shut_down_after_rays_handler)
    hooks.after_import("ray", _patch_ray)
    for name in patches.FRAMEWORKS:
        with _needed_for_devices(f"set up the patch for {name}", new.settings.devices.modes):
            importlib.import_module(f"{patches.__name__}.frameworks.{name}").install(new.settings)


def _patch_ray(ray: Any) -> None:
    global _stood_down
    hooks.wrap(ray, "init", _checking_first)
    ray_waits.install(ray)
    _stood_down, faults = None, []
    try:
        for name in (*ray_launch.SEAMS, *ray_worker.SEAMS):  # the workers run the same Ray, so ask here
            ray_internals.seam(name)
        ray_launch.install()
    except Unsupported as error:
        _stood_down = describe(error)
        faults.append(f"workers are not placed or profiled, as {_stood_down}")
    for name, wrapper in ray_exit.patches().items():
        try:
            hooks.wrap(*ray_internals.seam(name), wrapper, aliases=name in ray_exit.PUBLIC_FUNCTIONS)
        except Unsupported as error:
            faults.append(f"the shutdown may lose reports, as {describe(error)}")
    if faults:
        warn(f"standing down in part: {'; '.join(faults)}")


def _checking_first(init: Any) -> Any:
    def check_and_init(address: Any = None, *args: Any, **kwargs: Any) -> Any:
        try:
            if this_process.job and this_process.job.job_wide:
                target = os.environ.get("RAY_ADDRESS", "") if address in (None, "auto") else address
                if str(target).startswith("ray://"):
                    _refuse_ray_client()
                _refuse_if_unable()
                if this_process.job.needs_its_output:
                    manifest.check_output_folder(this_process.job.out)
        except RaygpuError:
            run_notes.job_refused()
            raise
        return init(address, *args, **kwargs)

    return check_and_init


def _refuse_ray_client() -> None:
    raise SettingError(
        "Ray Client (ray://) runs the real driver on the head node, out of raygpu's reach. Use "
        "`ray job submit -- raygpu run -- python job.py`, or run the job on a node of the cluster."
    )


def _refuse_if_unable() -> None:
    assert this_process.job is not None
    settings = this_process.job.settings
    asked = f"devices={settings.devices.modes}" if settings.devices != KEEP else None
    if _stood_down and (asked or settings.profile.tools):
        asked = asked or f"profile={','.join(settings.profile.tools)}"
        raise SettingError(f"{asked} cannot be given: {_stood_down}. Upgrade raygpu, or set RAYGPU_DISABLE=1.")
