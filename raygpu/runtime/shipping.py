"""Carries raygpu to processes whose environment does not have it."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import marshal
import os
import zlib
from collections.abc import Callable, Iterator
from typing import Any

_WORKER_PACKAGES = ("raygpu.runtime", "raygpu.auto", "raygpu.group", "raygpu.lightning")


def shipped(target: str, *args: Any, packages: tuple[str, ...] = ()) -> Callable[..., Any]:
    """A callable that Ray can pickle, and that calls `target` ("module:function") in any environment.

    `args` come before the caller's own arguments and must be plain data, since they are unpickled before raygpu
    can be imported. `packages` names pure-Python packages or modules to take along besides the runtime.
    """
    archive = _archive(_WORKER_PACKAGES + packages)

    # A closure that uses no global: a module's function would be pickled by name, which the worker cannot import.
    def call_shipped(*more: Any) -> Any:
        import importlib.util
        import marshal
        import os
        import sys
        import zlib

        if not any(getattr(finder, "archive", None) == archive for finder in sys.meta_path):
            # Bytecode is safe to move, as Ray demands one Python minor version for the whole cluster.
            modules = marshal.loads(archive)

            def is_as_shipped(folder: str) -> bool:
                try:
                    for _, _, file, checksum in filter(lambda module: module[2], modules.values()):
                        with open(os.path.join(folder, file), "rb") as source:
                            if zlib.crc32(source.read()) != checksum:
                                return False
                except OSError:
                    return False
                return True

            # Another raygpu may be installed here, and even be imported already. Never run a mixture of the two.
            own = importlib.util.find_spec("raygpu")
            differs = bool(own and own.origin and not is_as_shipped(os.path.dirname(own.origin)))
            for loaded in [name for name in sys.modules if differs and name.partition(".")[0] == "raygpu"]:
                del sys.modules[loaded]

            class ShippedModules:
                archive = b""

                def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
                    if name not in modules:
                        return None
                    spec = importlib.util.spec_from_loader(name, self, is_package=modules[name][0])  # type: ignore[arg-type]
                    # What was not shipped can still come from an installed copy.
                    installed = importlib.machinery.PathFinder.find_spec(name, path) if modules[name][0] else None
                    if spec and installed and not differs and installed.submodule_search_locations is not None:
                        spec.submodule_search_locations = installed.submodule_search_locations
                    return spec

                def create_module(self, spec: Any) -> None:
                    return None

                def exec_module(self, module: Any) -> None:
                    exec(self.get_code(module.__name__), module.__dict__)

                def get_code(self, name: str) -> Any:
                    return marshal.loads(zlib.decompress(modules[name][1]))

            ShippedModules.archive = archive
            ShippedModules.modules = modules  # type: ignore[attr-defined]
            sys.meta_path.insert(0, ShippedModules())
        module, _, function = target.partition(":")
        return getattr(importlib.import_module(module), function)(*args, *more)

    return call_shipped


@functools.cache
def _archive(packages: tuple[str, ...]) -> bytes:
    import sys

    for finder in sys.meta_path:  # a worker passes on what it was given
        if hasattr(finder, "archive") and set(packages) <= set(finder.modules):  # type: ignore[attr-defined]
            return bytes(finder.archive)
    names = ["raygpu", *(name for package in packages for name in _walk(package))]
    return marshal.dumps({name: _compiled(name) for name in names})


def _spec(name: str) -> Any:
    """The spec of a module, without importing the packages above it."""
    parent = name.rpartition(".")[0]
    if not parent:
        return importlib.util.find_spec(name)
    return importlib.machinery.PathFinder.find_spec(name, _spec(parent).submodule_search_locations)


def _walk(name: str) -> Iterator[str]:
    spec = _spec(name)
    if spec is None:
        return
    yield name
    for folder in spec.submodule_search_locations or ():
        for entry in sorted(os.listdir(folder)):
            if os.path.exists(os.path.join(folder, entry, "__init__.py")):
                yield from _walk(f"{name}.{entry}")
            elif entry.endswith(".py") and not entry.startswith("__"):
                yield f"{name}.{entry[:-3]}"


def _compiled(name: str) -> tuple[bool, bytes, str, int]:
    """Whether it is a package, and its code; for raygpu's own, its file in the package and that file's checksum."""
    spec = _spec(name)
    file, checksum = "", 0
    if name.partition(".")[0] == "raygpu":
        file = os.path.relpath(spec.origin, os.path.dirname(os.path.dirname(__file__)))
        checksum = zlib.crc32(spec.loader.get_data(spec.origin))
    code = zlib.compress(marshal.dumps(spec.loader.get_code(name)), 1)  # each by itself: a worker needs half of them
    return spec.submodule_search_locations is not None, code, file, checksum
