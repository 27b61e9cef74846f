"""The life of a driver: what begins with each connection to Ray, and how it ends. Workers never load this."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Mapping

from raygpu.runtime import ray_internals
from raygpu.runtime.artifacts import manifest, places, run_notes
from raygpu.runtime.cluster import discovery, shutdown, unmatched
from raygpu.runtime.cluster.delivery.live import LiveDelivery
from raygpu.runtime.cluster.job import Job
from raygpu.runtime.config.settings import is_on
from raygpu.runtime.errors import SettingError, harmless, say
from raygpu.runtime.placement.mask import NOSETS
from raygpu.runtime.waits import complete
from raygpu.runtime.worker import standalone
from raygpu.runtime.worker.process import this_process
from raygpu.runtime.worker.record import driver


def before_connection(variables: Mapping[str, str]) -> None:
    """`variables` are those of the job's runtime_env."""
    assert this_process.job is not None
    standalone.finish(keep_reports=False)  # a driver is never profiled, even where the cluster gives it a RANK
    # Ray itself sets NOSET in the entry point of a submitted job, for the driver alone.
    exported = {**({} if ray_internals.is_submitted_job() else os.environ), **variables}
    current = dataclasses.replace(this_process.job, nosets=tuple(name for name in NOSETS if is_on(exported.get(name))))
    this_process.join(current)
    if current.job_wide and current.needs_its_output:
        manifest.check_output_folder(current.out)
    if current.job_wide and current.settings.profile.tools:
        say(f"profiling {current.settings.profile.describe()}")


def after_connection(variables: Mapping[str, str]) -> None:
    assert this_process.job is not None
    if this_process.job.job_wide:
        with harmless("begin the run's record"):
            driver.begin(this_process.job, variables)
        with harmless("start the watch for hangs"):
            _start_watch(this_process.job)
    note = run_notes.job_started(
        address=ray_internals.cluster_address(),
        session_dir=ray_internals.session_dir(),
        job_id=ray_internals.job_id(),
        out=this_process.job.out,
    )
    with harmless("announce the job"):
        discovery.announce(note)
        this_process.stop_delivery()
        this_process.live_delivery = LiveDelivery(this_process.client, unmatched.Lookout(this_process.job).look).start()


def finish() -> None:
    """The ordered shutdown, while Ray is still up."""
    if watch := this_process.watch:
        watch.dismiss()
    error = getattr(sys, "last_value", None)
    if error and (isinstance(error, SettingError) or "errors.SettingError: raygpu" in str(error)):
        run_notes.job_refused()
    if job := this_process.job:
        live = this_process.live_delivery or LiveDelivery(this_process.client)
        shutdown.finish_job(job, live, this_process.endings, this_process.run_callbacks, this_process.was_told_to_stop)


def _start_watch(job: Job) -> None:
    from raygpu.runtime.cluster.record import outcome  # not above: a driver with only a WorkerGroup has no watch
    from raygpu.runtime.watch.watch import STOPPED, Watch

    def stop_job() -> None:
        finish()
        outcome.conclude(job.run_folder, STOPPED, was_stopped=True)
        if not run_notes.is_under_run():
            outcome.announce(job.run_folder, job.settings, is_default=False)
            complete(places.publish(job.out))

    if job.settings.hang_after:
        if this_process.watch:
            this_process.watch.dismiss()
        this_process.watch = Watch(job.settings, job.run_folder, stop_job)
