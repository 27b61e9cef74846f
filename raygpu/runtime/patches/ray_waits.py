"""Records who waits in `ray.get` and `ray.wait`, and for how long; and notes how the driver leaves."""

from __future__ import annotations

import builtins
import functools
import os
import sys
import threading
import time
from types import FrameType
from typing import Any

from raygpu.runtime import hooks
from raygpu.runtime.artifacts.journal import writer
from raygpu.runtime.worker.record import driver
from raygpu.runtime.worker.record.spans import end_with

_MOST_PLACES = 4096
_places: dict[tuple[str, int, int], str] = {}
_AT_ONCE_NS = 500_000
_now = time.monotonic_ns


class _Submitting(threading.local):
    """When a row of `.remote()` calls began and ended. A wait that follows at once is dated from its beginning."""

    row = 0, 0


_submitting = _Submitting()


def noting_submission(submit: Any) -> Any:
    own, now, gap = _submitting, _now, _AT_ONCE_NS

    def submit_and_note(*args: Any, **kwargs: Any) -> Any:
        (since, until), began = own.row, now()
        result = submit(*args, **kwargs)
        own.row = began if began - until > gap else since, now()
        return result

    return submit_and_note


def install(ray: Any) -> None:
    """Not by `hooks.wrap`, whose frame would show in most tracebacks of a job."""
    for owner, name, wrapping in ((ray, "get", _waiting), (ray, "wait", _waiting), (sys, "exit", _exiting)):
        original = getattr(owner, name)
        wrapper = functools.wraps(original)(wrapping(original))
        wrapper.__module__ = owner.__name__  # it is pickled by name
        # After an earlier `from sys import exit`, a function that uses the original could no longer be pickled.
        for holder in [owner, *hooks.importers_of(name, original)]:
            setattr(holder, name, wrapper)
            hooks.on_undo(functools.partial(_put_back, holder, name, wrapper))
    if (quitter := type(getattr(builtins, "exit", None))).__module__ == "_sitebuiltins":  # `exit` and `quit`
        quitter.__call__ = wrapper = _quitting(quitter.__call__)  # type: ignore[method-assign]
        hooks.on_undo(functools.partial(_put_back, quitter, "__call__", wrapper))


def _quitting(original: Any) -> Any:
    note, hidden = driver.note_exit, hooks.unseen

    def __call__(self: Any, code: Any = None) -> Any:
        note(code)
        with hidden:
            return original(self, code)

    return functools.wraps(original)(__call__)


def _put_back(owner: Any, name: str, wrapper: Any) -> None:
    if hasattr(owner, name) and getattr(owner, name) is wrapper:
        setattr(owner, name, wrapper.__wrapped__)


def _waiting(original: Any) -> Any:
    journal, failed = writer, end_with  # modules are being emptied when the last `__del__` runs

    def wait(*args: Any, **kwargs: Any) -> Any:
        own, begun = journal.of_process, None
        if own and kwargs.get("timeout") != 0 and (place := _place(sys._getframe().f_back)):
            (since, until), _submitting.row = _submitting.row, (0, 0)
            begun = own.begin(own.name("wait", place), since if _now() - until <= _AT_ONCE_NS else 0)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            failed(error, own, begun)
            raise
        if own and begun:
            own.end(begun)
        return result

    return wait


def _exiting(original: Any) -> Any:
    note, hidden = driver.note_exit, hooks.unseen

    def exit(code: Any = None, /) -> Any:
        note(code)
        with hidden:
            return original(code)

    return exit


def _place(frame: FrameType | None) -> str:
    """Empty for raygpu's own waits."""
    if frame is None:
        return ""
    code = frame.f_code
    if (place := _places.get(key := (code.co_filename, code.co_firstlineno, frame.f_lasti))) is None:
        if len(_places) > _MOST_PLACES:
            _places.clear()
        place = f"{code.co_name} ({os.path.basename(code.co_filename)}:{frame.f_lineno})"
        place = _places[key] = "" if str(frame.f_globals.get("__name__")).startswith("raygpu.runtime.") else place
    return place
