"""The two ways in which raygpu changes a library: after its import, by wrapping. Both can be undone."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from raygpu.runtime.errors import Unsupported, harmless

_undo_steps: list[Callable[[], None]] = []
_waiting: dict[str, list[Callable[[ModuleType], object]]] = {}
_searching = threading.local()


class _Unseen:
    """Takes the frame that uses it out of a traceback, so that the job's errors read as they do without raygpu."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, traceback: Any) -> None:
        if error is not None and traceback.tb_next:
            BaseException.with_traceback(error, traceback.tb_next)  # a frozen dataclass refuses an assignment


unseen = _Unseen()


def wrap(
    owner: Any, attribute: str, make_wrapper: Callable[[Any], Callable[..., Any]], aliases: bool = False
) -> Callable[[], None]:
    """Replace a function by `make_wrapper(original)`, and return what undoes that.

    With `aliases`, modules that have already run `from ... import attribute` get the wrapper too.
    """
    original = getattr(owner, attribute, None)
    if not callable(original):
        raise Unsupported(f"{getattr(owner, '__name__', owner)}.{attribute} is gone")
    target = [make_wrapper(original)]

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return target[0](*args, **kwargs)

    if isinstance(owner, ModuleType):  # pickled by name, a wrapper leaves its state, which may hold locks, behind
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, attribute
    owners = [owner, *importers_of(attribute, original)] if aliases else [owner]
    for holder in owners:
        setattr(holder, attribute, wrapper)

    def undo() -> None:
        target[0] = original  # if another library has wrapped ours since, stay in its chain and do nothing
        for holder in owners:
            if getattr(holder, attribute, None) is wrapper:
                setattr(holder, attribute, original)

    on_undo(undo)
    return undo


def importers_of(name: str, function: object) -> list[ModuleType]:
    """The modules that have run `from ... import name`."""
    knowing = [one for one in list(sys.modules.values()) if type(one) is ModuleType and name in one.__dict__]
    return [module for module in knowing if vars(module).get(name) is function]


def on_undo(step: Callable[[], None]) -> None:
    _undo_steps.append(step)


def undo_all() -> None:
    _waiting.clear()
    if _ImportWatcher in sys.meta_path:
        sys.meta_path.remove(_ImportWatcher)
    while _undo_steps:
        _undo_steps.pop()()


def after_import(name: str, callback: Callable[[ModuleType], object]) -> None:
    """Call back with the module: now if it is loaded, else on the thread that imports it. A fault is a warning."""
    if name in sys.modules:
        _call(callback, sys.modules[name])
        return
    _waiting.setdefault(name, []).append(callback)
    if _ImportWatcher not in sys.meta_path:
        sys.meta_path.insert(0, _ImportWatcher)


def _call(callback: Callable[[ModuleType], object], module: ModuleType) -> None:
    with harmless(f"patch {getattr(module, '__name__', module)}"):
        callback(module)


class _ImportWatcher:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _waiting or getattr(_searching, "name", None) == name:
            return None
        _searching.name = name  # another library's watcher may ask us in turn
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            _searching.name = None
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _NotifyingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _NotifyingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for callback in _waiting.pop(name, ()):
            _call(callback, module)
