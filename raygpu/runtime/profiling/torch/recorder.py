"""torch.profiler. A trace is exported plain to the node's disk, and compressed while training goes on."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from raygpu.runtime import hooks, threads
from raygpu.runtime.artifacts.checks import check_trace
from raygpu.runtime.artifacts.compression import compress, plain_path
from raygpu.runtime.artifacts.report_list import Entry
from raygpu.runtime.errors import RaygpuError, describe, harmless, warn
from raygpu.runtime.placement import cuda_state
from raygpu.runtime.profiling import gpu_queue
from raygpu.runtime.profiling.torch import kineto
from raygpu.runtime.profiling.torch.marks import MarkingRecorder

_DIED = "the worker died while recording, and torch keeps an open trace only in memory"
_DISPLACED = "the job started a torch profiler of its own, and a process can run only one"

_WHY_ONE = "With memory among the contents, or on an old torch, a trace belongs to the thread that began it"
_ONE_THREAD = f"the worker's methods ran on threads that the trace may not hold. {_WHY_ONE}"
_STRANDED = f"the trace could not be stopped, as its thread was stuck or gone. {_WHY_ONE}"


class TorchRecorder(MarkingRecorder):
    check = staticmethod(check_trace)

    def set_up(self) -> None:
        super().set_up()
        self._profiler: Any = None
        self._observer: tuple[Any, Entry] | None = None
        self._one_thread = False  # the profiler sees only the thread that starts it, and only that can stop it
        self._owner: threads.Owner | None = None
        self._unfinished: str | None = None
        self._used = self._preparing = self._closed = self._gpu_is_stuck = False
        self._unhook = contextlib.ExitStack()
        self._jobs_own: Callable[[], Any] = lambda: None
        self._lock = threading.RLock()  # the job's own profiler comes in past the session's lock
        self._packing, self._packers = threading.Lock(), list[threading.Thread]()
        self._pid = os.getpid()
        hooks.after_import("torch.autograd.profiler", self._watch_for_other_profilers)

    def warm_up(self) -> None:
        with self._lock:
            if "torch" in sys.modules and not self._is_taken():
                self._prepare()

    def cool_down(self) -> None:
        with self._lock:
            if profiler := self._take():  # torch has no way out of a warm-up but through a trace
                profiler.start_trace()
                self._stop(profiler)

    def start(self, **details: Any) -> None:
        with self._lock:
            if self._is_taken():
                raise RaygpuError("the job is running a torch profiler of its own, and a process can run only one")
            if self._profiler and self._one_thread != self._needs_one_thread():
                self.cool_down()
            self._prepare()
            if self.config.records("cuda"):
                gpu_queue.drain()  # kernels of the warm-up that are still queued would be recorded
            self._profiler.start_trace()
            self._owner = threads.Owner() if self._one_thread else None
            try:
                self.entry = self.report_list.open("torch", ".json.gz", reason=_DIED, **details)
            except OSError:
                self._stop(self._take())
                raise
            if self.config.execution_trace:
                with harmless("start an execution trace"):
                    entry = self.report_list.open("chakra", ".json.gz", folder="host", reason=_DIED, **details)
                    self._observer = kineto.start_execution_trace(plain_path(self.report_list.path(entry))), entry

    def abandon_step(self) -> None:
        self._unfinished = self.step_name
        self.end_step()

    def stop(self) -> None:
        if self.entry and self._owner:
            self._owner.run(lambda: self._end(keep=True), gpu_queue.WAIT_SECONDS)
        self._end(keep=True)

    def cancel(self) -> None:
        self._end(keep=False)

    def retire(self) -> None:
        with self._lock:
            is_attached = self._used and self.config.records("cuda")
            if self.config.detach_cupti and is_attached and not (self._gpu_is_stuck or self._is_taken()):
                with self._own_profiler():
                    kineto.detach()

    def close(self) -> None:
        self._closed = True
        self._unhook.close()
        for packer in self._packers:
            packer.join()

    def _prepare(self) -> None:
        if self._profiler is None:
            self._one_thread, self._used = self._needs_one_thread(), True
            with self._own_profiler():
                self._profiler = kineto.prepared(self.config, self.report_list.home, all_threads=not self._one_thread)

    def _needs_one_thread(self) -> bool:
        """torch records either all threads or memory events, never both."""
        if not kineto.sees_all_threads():
            return True
        wants_memory = self.config.torch_args.get("profile_memory", self.config.records("memory"))
        if wants_memory and self.threaded:
            warn(
                "this worker's methods run on threads, where torch's trace gets no memory events. Use --profile memory"
            )
        return bool(wants_memory) and not self.threaded

    @contextlib.contextmanager
    def _own_profiler(self) -> Iterator[None]:
        self._preparing = True
        try:
            yield
        finally:
            self._preparing = False

    def _take(self) -> Any:
        profiler, self._profiler = self._profiler, None
        return profiler

    def _stop(self, profiler: Any) -> None:
        with harmless("prepare the stop of a torch trace"):
            self.end_marks()
            if not self._one_thread:
                kineto.leave_other_threads(profiler)
        kineto.stop(profiler)

    def _end(self, keep: bool, cut: str | None = None) -> None:
        with self._lock:
            if not (entry := self.entry):
                return
            if (owner := self._owner) and not owner.is_here():
                self.report_list.close(entry, "lost", _STRANDED)
                warn(_STRANDED)
                atexit.register(lambda: kineto.stop(self._profiler) if owner.is_here() else None)
                self.entry = None
                return
            if self._one_thread and self.threaded:
                cut = _ONE_THREAD
            self.entry, profiler = None, self._take()
            try:
                try:
                    self._gpu_is_stuck = not gpu_queue.drain()
                    if self._gpu_is_stuck:
                        cut = "the GPU was still busy or stuck at the stop, so its last kernels are missing"
                    elif self.config.records("cuda") and cuda_state.devices_with_memory():
                        entry.if_no_gpu = kineto.obstacle_to_cupti()
                    self._end_execution_trace(keep, cut)
                    kineto.name_rank(profiler, self.rank)
                finally:  # a process that exits while recording crashes
                    self._stop(profiler)
                if keep:
                    profiler.export_chrome_trace(str(plain_path(self.report_list.path(entry))))
                    self._keep(entry, "torch trace", cut)
                else:
                    self.report_list.discard(entry)
            except Exception as error:
                reason = f"could not save a torch trace: {describe(error)}"
                warn(reason)
                self.report_list.close(entry, "lost", reason)

    def _end_execution_trace(self, keep: bool, cut: str | None) -> None:
        if self._observer:
            (observer, entry), self._observer = self._observer, None
            with harmless("save an execution trace"):
                kineto.stop_execution_trace(observer)
                if keep:
                    self._keep(entry, "execution trace", cut)
                else:
                    self.report_list.discard(entry)
                    plain_path(self.report_list.path(entry)).unlink(missing_ok=True)

    def _keep(self, entry: Entry, what: str, cut: str | None) -> None:
        path = self.report_list.path(entry)
        if not plain_path(path).is_file():  # torch only logs a failed export
            raise RaygpuError(f"torch wrote nothing to {path.parent}. Is the disk full?")
        self.report_list.close(entry, "cut" if cut else "saved", cut)
        # What follows the last step is no step, and would spoil the step times of any reader.
        step = self._unfinished
        rename = (f'"{step}"'.encode(), f'"{step.replace("Profiler", "Unfinished")}"'.encode()) if step else None

        def pack() -> None:
            with self._packing, harmless(f"compress a {what}"):
                compress(path, rename)
                self.announce(entry, what)

        if packer := threads.aside("raygpu-compress", pack):
            self._packers = [*filter(threading.Thread.is_alive, self._packers), packer]

    def _is_taken(self) -> bool:
        other = self._jobs_own()
        return self._profiler is None and (kineto.is_running() or (other is not None and other.kineto_results is None))

    def _watch_for_other_profilers(self, module: Any) -> None:
        """A second profiler starts without complaint, and stopping the first then crashes the process."""

        def give_way(original: Callable[..., Any]) -> Callable[..., Any]:
            def prepare_trace(profile: Any, *args: Any, **kwargs: Any) -> Any:
                if self._pid == os.getpid():
                    with self._lock, harmless("make room for the job's own profiler"):
                        if not self._preparing:
                            self._give_way_to(profile)
                return original(profile, *args, **kwargs)

            return prepare_trace

        if other := kineto.unfinished_profile(module):
            self._jobs_own = weakref.ref(other)
        if not self._closed:
            self._unhook.callback(hooks.wrap(module.profile, "_prepare_trace", give_way))

    def _give_way_to(self, profile: Any) -> None:
        self._jobs_own = weakref.ref(profile)
        if self.entry:
            warn(f"raygpu's torch trace ends early: {_DISPLACED}")
            self.abandon_step()
            self._end(keep=True, cut=_DISPLACED)
            self._unfinished = None
        else:
            self.cool_down()
