"""Sends every way of ending an actor or the job through the ordered shutdown, and keeps a stopped Ray stopped."""

from __future__ import annotations

import _imp
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from raygpu.runtime import hooks, ray_internals
from raygpu.runtime.errors import RaygpuError, harmless, say_once
from raygpu.runtime.patches.ray_waits import noting_submission
from raygpu.runtime.waits import complete
from raygpu.runtime.worker import sigterm
from raygpu.runtime.worker.process import this_process
from raygpu.runtime.worker.record import driver

# These take a handle or a reference, which cannot belong to a Ray that is yet to be started.
_NEED_EARLIER_RAY = ("get", "wait", "cancel", "kill", "ActorMethod._remote")
_BY_NAME = ("placement_group", "get_actor", "list_named_actors", "get_placement_group", "placement_group_table")
PUBLIC_FUNCTIONS = ("kill", "remove_placement_group", *_BY_NAME)  # jobs import these by name


class RayIsDown(RaygpuError):
    """A call that would have started a second Ray from an exit path."""


class _Exit:
    """The wrappers keep this in their closures, since modules are being emptied when the last `__del__` runs."""

    def __init__(self) -> None:
        self.ray_is_down = False
        self.pid = os.getpid()
        self.refusal, self.endings = RayIsDown, this_process.endings
        self._main_thread, self._frame = threading.main_thread(), sys._getframe

    def interpreter_is_exiting(self) -> bool:
        return not self._main_thread.is_alive()

    def on_exit_path(self) -> bool:
        frame: Any = self._frame()
        while frame is not None and frame.f_code.co_name != "__del__":
            frame = frame.f_back
        return frame is not None or self.interpreter_is_exiting()


def patches() -> dict[str, Callable[[Any], Any]]:
    """The wrapper for each of Ray's seams."""
    state = _Exit()
    wrappers = {
        "connect": _connecting,
        "disconnect": _disconnecting,
        "set_sigterm_handler": _saving_on_sigterm,
        "kill": _killing,
        "exit_actor": _leaving,
        "remove_placement_group": _removing_groups,
        "auto_init": _not_starting_again,
        "call_actor": _calling,
        **dict.fromkeys(_BY_NAME, _needing_names),
    }
    hooks.wrap(sys, "unraisablehook", functools.partial(_without_traceback, state))
    hooks.wrap(sys, "excepthook", functools.partial(_without_traceback, state))
    return {name: functools.partial(wrapper, state) for name, wrapper in wrappers.items()}


def _disconnecting(state: _Exit, disconnect: Any) -> Any:
    """`ray.shutdown` comes here, also from Ray's exit handler, after the job's own.

    A driver's Ray is still whole. A worker's is not: asked even for an id, it ends the process with files unflushed.
    """

    def finish_and_disconnect(*args: Any, **kwargs: Any) -> Any:
        if os.getpid() != state.pid or not ray_internals.is_connected():
            return disconnect(*args, **kwargs)
        if state.interpreter_is_exiting():
            _let_go_of_the_import_lock()
        try:
            with harmless("shut down in order; `raygpu collect` saves what is left"):
                if ray_internals.is_worker():
                    this_process.finish_alone()
                else:
                    from raygpu.runtime.worker import driving

                    driving.finish()
        except KeyboardInterrupt:
            if not state.interpreter_is_exiting():
                raise
        finally:
            state.ray_is_down = True
            result = disconnect(*args, **kwargs)
            driver.disconnected()
        return result

    return finish_and_disconnect


def _let_go_of_the_import_lock() -> None:
    """Ctrl-C in an import can leave it held. Ray's log thread would wait for it, and the driver for that thread."""
    with contextlib.suppress(RuntimeError):  # not held by this thread
        _imp.release_lock()


def shut_down_after_rays_handler() -> None:
    """Ctrl-C can cut Ray's exit handler short before it disconnects, and the driver may then crash as it ends."""
    if ray_internals.is_connected() and not ray_internals.is_worker():
        with contextlib.suppress(KeyboardInterrupt):
            sys.modules["ray"].shutdown()


def _connecting(state: _Exit, connect: Any) -> Any:
    def connect_again(*args: Any, **kwargs: Any) -> Any:
        state.ray_is_down, state.pid = False, os.getpid()
        return connect(*args, **kwargs)

    return connect_again


def _saving_on_sigterm(state: _Exit, set_handler: Any) -> Any:
    return lambda sigterm_handler: set_handler(sigterm.around(sigterm_handler))


def _killing(state: _Exit, kill: Any) -> Any:
    def kill_in_order(actor: Any, *args: Any, **kwargs: Any) -> Any:
        if state.ray_is_down:
            return None  # it ended with Ray
        if not ray_internals.is_connected() or not isinstance(actor, sys.modules["ray"].actor.ActorHandle):
            return kill(actor, *args, **kwargs)
        if ray_internals.is_from_earlier_session(actor):  # older Ray aborts the process over it
            return None if state.on_exit_path() else kill(actor, *args, **kwargs)
        return state.endings.end_in_order(ray_internals.id_of(actor), lambda: kill(actor, *args, **kwargs))

    return kill_in_order


def _leaving(state: _Exit, exit_actor: Any) -> Any:
    """In an async actor it raises no SystemExit, which is what `ray_worker` waits for."""

    def exit_in_order() -> Any:
        if ray_internals.is_worker():
            state.endings.finish_owned()
        return exit_actor()

    return exit_in_order


def _removing_groups(state: _Exit, remove: Any) -> Any:
    def remove_in_order(placement_group: Any) -> Any:
        if state.ray_is_down:
            return None
        if not ray_internals.is_connected() or not hasattr(placement_group, "id"):
            return remove(placement_group)
        return state.endings.end_in_order(placement_group.id.hex(), lambda: remove(placement_group))

    return remove_in_order


def _not_starting_again(state: _Exit, auto_init: Any) -> Any:
    def auto_init_unless_ending() -> Any:
        if state.ray_is_down and (
            state.on_exit_path() or ray_internals.function_being_auto_initialised() in _NEED_EARLIER_RAY
        ):
            raise state.refusal(
                "Ray has been shut down, and this call would start a new one. Call ray.init() for that."
            )
        return auto_init()

    return auto_init_unless_ending


def _calling(state: _Exit, call: Any) -> Any:
    doomed, call = state.endings.doomed, noting_submission(call)

    def call_unless_killed(actor: Any, *args: Any, **kwargs: Any) -> Any:
        if doomed and ray_internals.id_of(actor) in doomed:
            complete(state.endings.passed_on(ray_internals.id_of(actor)))  # Ray must hear of the kill before the call
        return call(actor, *args, **kwargs)

    return call_unless_killed


def _needing_names(state: _Exit, function: Any) -> Any:
    """A name that is looked up, or given to a new placement group, may be that of one whose end is on its way."""

    def after_ends(*args: Any, **kwargs: Any) -> Any:
        if state.endings.doomed and (function.__name__ != "placement_group" or kwargs.get("name") or args[2:]):
            complete(state.endings.passed_on())
        return function(*args, **kwargs)

    return after_ends


def _without_traceback(state: _Exit, report: Any) -> Any:
    """An exit handler that finds Ray gone has nothing left to clean up, so one line will do."""
    tell = say_once

    def report_others(*args: Any) -> Any:
        is_unraisable = len(args) == 1
        error = args[0].exc_value if is_unraisable else args[1]
        if not isinstance(error, state.refusal) or not (is_unraisable or state.interpreter_is_exiting()):
            return report(*args)
        try:
            return tell("an exit handler called Ray after it had shut down. The call was skipped.")
        except Exception:
            return None

    return report_others
