"""Which folders of runs are removed, which is the latest, and what a node keeps of the dead."""

import shutil

import pytest

from raygpu.runtime.artifacts import manifest, run_folder
from raygpu.runtime.artifacts.journal import layout, reader, saved, writer
from raygpu.runtime.artifacts.journal.model import Who
from raygpu.runtime.artifacts.records import WorkerRecord
from raygpu.runtime.cluster.record import outcome
from raygpu.runtime.config.profile_config import ProfileConfig
from raygpu.runtime.config.settings import Settings
from raygpu.runtime.node import finishing, journals
from tests.harness import RAYGPU


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def ended(out, number, code=0, is_default=True, **details):
    manifest.update(run_folder.create(out), [])
    run_folder.remember(out)
    saved.update_run(folder := out / saved.FOLDER / str(number), began=number, **details)
    outcome.close([folder], code, Settings(profile=ProfileConfig(out=None if is_default else out)), out)
    return out


def test_only_old_default_folders_of_plain_good_runs_go(tmp_path):
    parent = tmp_path / run_folder.PARENT
    kept = [
        ended(parent / "failed", 1, code=1),
        ended(parent / "stopped", 2, code=-15),
        ended(parent / "profiled", 3, profiled=True),
        ended(parent / "chosen", 4, is_default=False),
        ended(parent / "with a page", 5),
        ended(parent / "first name", 6).rename(parent / "baseline"),
        shutil.copytree(ended(parent / "copied", 7), parent / "copy"),
    ]
    (parent / "with a page/report.html").touch()
    plain = [ended(parent / f"run{number}", number) for number in range(10, 20)]
    assert set(parent.iterdir()) == {*kept, *plain[-run_folder.KEPT :], parent / ".gitignore"}


def test_the_latest_run_is_this_folders_else_the_users(tmp_path, monkeypatch):
    assert run_folder.latest() is None
    default = ended(tmp_path / run_folder.PARENT / "z", 1)
    assert run_folder.latest() == default
    chosen = ended(tmp_path / "chosen", 2, is_default=False)
    assert run_folder.latest() == chosen and not (chosen / ".gitignore").exists()
    monkeypatch.chdir(chosen)
    assert run_folder.latest() == chosen
    ended(tmp_path / "another project's", 3, is_default=False)
    monkeypatch.chdir(tmp_path)
    assert run_folder.latest() == default


def test_a_profile_of_a_run_is_the_latest_only_while_the_run_goes_on_and_never_for_why(tmp_path):
    run, profile = (tmp_path / run_folder.PARENT / name for name in ("run", "profile"))
    manifest.update(run, [])
    saved.update_run(record := run / saved.FOLDER / "1", began=1)
    manifest.update(profile, [])
    assert (run_folder.latest(), run_folder.latest(with_record=True)) == (profile, run)
    outcome.conclude(record, 1)
    assert run_folder.latest() == run


def test_why_does_not_answer_for_a_false_start_with_the_run_before(sandbox, monkeypatch):
    monkeypatch.chdir(sandbox.cwd)
    ended(sandbox.cwd / run_folder.PARENT / "good", 1, command=["python", "train.py"])
    assert sandbox.run([*RAYGPU, "run", "--", "sh", "-c", "exit 3"]).code == 3
    answer = sandbox.run([*RAYGPU, "why"])
    assert answer.code == 1 and answer.stdout.startswith("FAIL  The command ended with code 3"), answer
    sandbox.run([*RAYGPU, "run", "--", "true"])
    answer = sandbox.run([*RAYGPU, "why"])
    assert answer.code == 0 and "good (python train.py)" in answer.stderr, answer


def test_a_node_keeps_a_bounded_number_of_dead_journals(tmp_path):
    for number in range(300):
        (home := tmp_path / f"{number}-0").mkdir()
        (home / layout.FILE).touch()
        (home / "reports").mkdir()
        (home / "reports/trace").touch()
    journals.sweep(tmp_path)
    assert (len(list(tmp_path.glob(f"*/{layout.FILE}"))), len(list(tmp_path.glob("*/reports/*")))) == (256, 300)


def test_the_journal_of_a_dead_worker_outlasts_the_delivery_of_its_reports(tmp_path):
    home = tmp_path / "node" / f"{2**22 + 1}-1"
    (home / "reports").mkdir(parents=True)
    (home / "reports/trace.json.gz").touch()
    writer.Writer(home, Who("Trainer", job_id="1"))
    finishing.release(WorkerRecord("w", "Trainer", "a", 1, home=str(home), node_id="node"))
    assert reader.read(home).who.role == "Trainer" and not (home / "reports").exists()
