"""How the driver's end is recorded, and which of a hang and a later failure is the cause."""

import time

import pytest

from raygpu.report import summarise
from raygpu.runtime.artifacts import run_folder
from raygpu.runtime.artifacts.journal import saved
from raygpu.runtime.artifacts.journal.model import Journal, Raised, Span, Who
from raygpu.runtime.cluster.record import hang_files, outcome
from raygpu.runtime.config.settings import Settings
from raygpu.runtime.verdicts.evidence import Evidence
from raygpu.runtime.verdicts.verdict import Party, Verdict

DRIVER = """
    import atexit, contextlib, os, sys, types
    from pathlib import Path
    from raygpu.runtime.artifacts import manifest, run_folder
    from raygpu.runtime.artifacts.journal import saved
    from raygpu.runtime.cluster.job import Job
    from raygpu.runtime.cluster.record import outcome
    from raygpu.runtime.config.settings import Settings
    from raygpu.runtime.patches import ray_waits
    from raygpu.runtime.worker.record import driver

    manifest.update(run_folder.create(out := Path("out").absolute()), [])
    saved.update_run(folder := out / saved.FOLDER / "1", began=1)
    driver._Run.job = Job(Settings(), str(out), job_wide=True, run_id="1")
    driver._note_script()
    sys.modules["ray"] = ray = types.ModuleType("ray")
    ray.get = ray.wait = lambda: None
    ray.exceptions = types.SimpleNamespace(RayError=())
    ray_waits.install(ray)
    atexit.register(driver.at_exit)
"""
STALE = "sys.last_value, sys.last_traceback = ValueError('long ago'), None\n"


@pytest.mark.parametrize(
    ("ending", "state", "code"),
    [
        ("with contextlib.suppress(SystemExit): sys.exit(2)", "finished", 0),
        (STALE, "finished", 0),
        (STALE + "sys.exit(0)", "finished", 0),
        ("try: sys.exit(2)\nfinally: print()", "failed", 2),
        ("exit(1)", "failed", 1),
        ("raise KeyError", "failed", 1),
        ("raise SystemExit(1)", "finished", None),
    ],
)
def test_only_a_driver_that_is_known_to_have_ended_well_may_be_pruned(sandbox, ending, state, code):
    result = sandbox.python(DRIVER, ending)
    out = sandbox.cwd / "out"
    run = saved.read_run(folder := saved.runs(out)[0])
    assert (run.state, run.exit_code) == (state, code), result
    assert (out / run_folder._SPARE).exists() == (code == 0) == ("ended well" in outcome.of_folder(folder).summary)
    outcome.close([folder], result.code, Settings(), out)
    assert saved.read_run(folder).exit_code == result.code


@pytest.mark.parametrize(("began", "ended", "is_hang"), [(-9, 1, False), (-9, 3, True), (0.5, 1, True)])
def test_a_hang_is_the_cause_unless_the_stuck_call_ended_well_before_the_failure(tmp_path, began, ended, is_hang):
    hang_files.save_verdict(tmp_path, Verdict("hung", "rank-absent", "Stuck."), Evidence(()))
    start, end, failed = (time.time_ns() + int(seconds * 1e9) for seconds in (began, ended, 2))
    error = Raised(failed, "main", 1, "KeyError", "'labels'", [("job.py", 3, "<module>")])
    worker = Journal(Who("Trainer"), 0, end, "exited", spans=[Span("call", "train", 1, start, end, "ok", 1)])
    (tmp_path / f"node{saved.SUFFIX}").write_bytes(saved.with_clock(saved.packed([worker])))
    outcome.conclude(tmp_path, 1, error)
    assert outcome.of_folder(tmp_path).cause == ("rank-absent" if is_hang else "exception")


def test_a_hang_keeps_its_caller_tells_of_the_death_that_followed_and_shows_in_the_report(tmp_path):
    stuck = Party(1, "Trainer", where="load (data.py:3)", called_from="train (job.py:9)")
    saved.update_run(tmp_path := tmp_path / saved.FOLDER / "1", began=1)
    hang_files.save_verdict(tmp_path, Verdict("hung", "rank-absent", "Stuck.", [stuck]), Evidence(()))
    driver = Journal(Who("driver"), 0, time.time_ns(), "open")
    (tmp_path / f"node{saved.SUFFIX}").write_bytes(saved.with_clock(saved.packed([driver])))
    outcome.conclude(tmp_path, -11)
    verdict = outcome.of_folder(tmp_path)
    assert (verdict.cause, verdict.culprits) == ("rank-absent", [stuck]) and "SIGSEGV" in verdict.evidence[-1]
    assert summarise(tmp_path).notes[0].startswith("This run hung.")
