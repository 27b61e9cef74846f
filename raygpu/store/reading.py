"""A run in a store, as a folder for the commands that read one."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from raygpu.runtime.artifacts import manifest, places
from raygpu.runtime.config import values
from raygpu.runtime.errors import RaygpuError
from raygpu.store.bucket import Bucket
from raygpu.store.outbox import COPIES, adopt_copies

_FILES_AT_ONCE = 16


@contextlib.contextmanager
def fetched(place: str, is_wanted: Callable[[str], bool] = lambda name: True) -> Iterator[Path]:
    """A path stays as it is. Of a run's files, only the manifest and those that are wanted are fetched."""
    try:
        url = values.folder(place) or place
    except ValueError as error:
        raise RaygpuError(str(error)) from None
    if not places.is_url(url):
        yield Path(url)
        return
    bucket = Bucket(url)
    if not (names := bucket.names()):
        raise RaygpuError(f"there is nothing at {url}")
    copies = [name for name in names if name.startswith(f"{COPIES}/")]
    wanted = [name for name in names if manifest.NAME not in names or name == manifest.NAME or is_wanted(name)]
    with tempfile.TemporaryDirectory(prefix="raygpu-fetched-") as scratch:
        folder = Path(scratch, url.rpartition("/")[2].strip(".") or "run")
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            list(pool.map(lambda name: bucket.get(name, folder / name), wanted))
            adopt_copies(folder, pool.map(bucket.read, copies), url, names)
        places.fetched_from[folder] = url
        try:
            yield folder
        except RaygpuError as error:
            raise RaygpuError(error.args[0].replace(str(folder), url)) from None
