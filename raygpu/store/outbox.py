"""Keeps a store up to date with its outbox, the folder that stands for it on this machine."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from raygpu.runtime import log
from raygpu.runtime.artifacts import manifest, places
from raygpu.runtime.files import locked, make_folder, read_json, replacing, write_json
from raygpu.runtime.node.finishing import NOT_YET
from raygpu.store.bucket import Bucket

# Machines that write one manifest at the same moment can undo each other's lines, so each also leaves its own here.
COPIES = ".manifests"
_NAME, _SENT = ".name", ".sent"


class Outbox:
    def __init__(self, url: str, folder: Path) -> None:
        self._bucket, self._folder = Bucket(url), folder
        with self._turn():
            if not (name := read_json(folder / _NAME)):  # containers may all have one host name
                write_json(folder / _NAME, name := os.urandom(8).hex())
        self._copy = f"{COPIES}/{name}.json"
        self._own = b""  # the manifest as it was last sent from here

    def open(self) -> None:
        """Learn what the store holds, and show that it can be written."""
        with self._turn():
            names = self._bucket.names()
            if not self._unsent():
                self._start_from(names)
            for taken in (self._folder / places.TAKEN / name for name in names if name):
                if not (taken.exists() or any(map(Path.is_file, taken.parents))):  # a report may be a folder
                    make_folder(taken.parent).joinpath(taken.name).touch()
            self._bucket.write(self._copy, json.dumps(manifest.as_stored(self._folder)).encode())

    def reach(self) -> None:
        self._bucket.read(self._copy)

    def sign(self, names: list[str]) -> list[str | None]:
        return list(map(self._bucket.signed, names))

    def put(self, source: str, name: str) -> None:
        self._bucket.put(source, name)

    def publish(self) -> None:
        with self._turn():
            if manifest.NAME in self._unsent() and (theirs := self._bucket.read(manifest.NAME)) not in (
                None,
                self._own,
            ):
                manifest.adopt(self._folder, theirs or b"", self._bucket.url, lambda line: line.reason != NOT_YET)
            for name, stamp in self._unsent().items():
                data = (self._folder / name).read_bytes()  # whole, as it may be replaced meanwhile
                if name == manifest.NAME:
                    self._own = data
                    self._bucket.write(self._copy, data)
                self._bucket.write(name, data)
                write_json(self._folder / _SENT, self._sent() | {name: stamp})

    def _start_from(self, names: list[str]) -> None:
        """The store knows best: another machine may have added to it, or the user may have emptied it."""
        if manifest.NAME in self._sent() and manifest.NAME not in names:
            for path in [*self._folder.glob("[!.]*"), self._folder / places.TAKEN, self._folder / _SENT]:
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        for name in {manifest.NAME, log.NAME}.intersection(names):
            data = self._bucket.read(name)
            with locked(self._folder):
                if data and name not in self._unsent():
                    with replacing(self._folder / name) as stream:
                        stream.write(data)
                    write_json(self._folder / _SENT, self._sent() | {name: _stamp(self._folder / name)})
        if manifest.NAME in names and self._copy in names:  # it is written anew next, and may alone hold some lines
            adopt_copies(self._folder, [self._bucket.read(self._copy)], self._bucket.url, names)

    def _sent(self) -> dict[str, list[int]]:
        return read_json(self._folder / _SENT) or {}

    def _unsent(self) -> dict[str, list[int]]:
        sent, found = self._sent(), {}
        for parent, folders, files in os.walk(self._folder):
            folders[:] = [name for name in folders if not name.startswith(".")]
            for path in (Path(parent, name) for name in files if not name.startswith(".")):
                with contextlib.suppress(FileNotFoundError):
                    found[str(path.relative_to(self._folder))] = _stamp(path)
        return {name: stamp for name, stamp in found.items() if sent.get(name) != stamp}

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with open(self._folder / ".turn", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def adopt_copies(folder: Path, copies: Iterable[bytes | None], url: str, names: list[str]) -> None:
    """Add their lines to the folder's manifest, except for reports that are no longer among the store's `names`."""
    stored = {str(path) for name in names for path in (name, *Path(name).parents)}
    for copy in filter(None, copies):
        manifest.adopt(folder, copy, url, lambda line: line.path is None or line.path in stored)


def _stamp(path: Path) -> list[int]:
    found = path.stat()
    return [found.st_ino, found.st_size, found.st_mtime_ns]
