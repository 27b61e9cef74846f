"""Several machines' outboxes for one URL."""

import contextlib
import shutil

import pytest

from raygpu.runtime.artifacts import manifest, places
from raygpu.runtime.artifacts.manifest import Line
from raygpu.runtime.node.finishing import NOT_YET
from raygpu.store.outbox import Outbox
from raygpu.store.reading import fetched


@pytest.fixture
def url(tmp_path):
    return f"memory://{tmp_path.name}/run"


def opened(url, folder):
    folder.mkdir(exist_ok=True)
    outbox = Outbox(url, folder)
    outbox.open()
    return outbox


def line(rank, path=None, reason=None):
    return Line("npu", "T", rank, "host", rank, path, "complete" if path else "missing", reason, id=f"w{rank}/k")


@pytest.mark.parametrize("at_one_moment", [False, True])
def test_no_machine_undoes_anothers_lines_or_notes(url, tmp_path, at_one_moment, monkeypatch):
    first, second = (opened(url, tmp_path / name) for name in "ab")
    first.put(__file__, "npu/rank-0/inner/file")
    manifest.update(tmp_path / "a", [line(0, "npu/rank-0"), line(1, reason="it died"), line(2, reason=NOT_YET)])
    manifest.update(tmp_path / "a", [], notes=["a note"])
    manifest.update(tmp_path / "b", [line(3, reason="it hung")])
    first.publish()
    with monkeypatch.context() if at_one_moment else contextlib.nullcontext() as patch:
        if patch:
            patch.setattr(second._bucket, "read", lambda name: None)
        second.publish()
    with fetched(url) as folder:
        found = manifest.read(folder)
    assert [(one.rank, one.path) for one in found.reports] == [(0, "npu/rank-0"), (1, None), (2, None), (3, None)]
    assert found.notes == ("a note",)


def test_an_outbox_that_opens_again_brings_back_the_lines_that_another_undid(url, tmp_path, monkeypatch):
    first, second = (opened(url, tmp_path / name) for name in "ab")
    first.put(__file__, "npu/rank-0")
    manifest.update(tmp_path / "a", [line(0, "npu/rank-0"), line(1, "npu/deleted-since"), line(2, reason="it died")])
    manifest.update(tmp_path / "b", [line(3, reason="it hung")])
    first.publish()
    with monkeypatch.context() as patch:  # it looked a moment before the first one wrote
        patch.setattr(second._bucket, "read", lambda name: None)
        second.publish()
    opened(url, tmp_path / "a")
    with fetched(url) as folder:
        found = manifest.read(folder)
    assert [(one.rank, one.path) for one in found.reports] == [(0, "npu/rank-0"), (2, None), (3, None)]


def test_an_outbox_opens_again_after_a_report_that_is_a_folder(url, tmp_path):
    outbox = opened(url, tmp_path / "a")
    (taken := tmp_path / "a" / places.TAKEN / "npu").mkdir(parents=True)
    shutil.copy(__file__, taken / "rank-0")
    for name in ("npu/rank-0/inner/file", "npu/rank-1/file"):
        outbox.put(__file__, name)
    opened(url, tmp_path / "a")
    assert sorted(path.name for path in taken.iterdir()) == ["rank-0", "rank-1"]
