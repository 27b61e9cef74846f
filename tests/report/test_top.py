import dataclasses
import io

import pytest
from rich.console import Console

from raygpu.report.top.screen import screen
from raygpu.report.top.snapshot import snapshot
from raygpu.runtime.artifacts.journal.model import Span
from tests.report.journals import EPOCH_NS, grpo, widened

NOW = 14_000


def ns(milliseconds):
    return EPOCH_NS + milliseconds * 10**6


def in_step_seven(trainers):
    """Six iterations are over. The trainers have begun another call, and the last of many is frozen."""
    job = grpo(6, 3, delay=lambda rank, step: 400 * (rank == 1))
    for process in job.processes[1:4]:
        process.sample(NOW - 500, busy=88)
    for journal in widened(job, "Trainer", trainers - 3):
        running = [Span("call", "[red]train\x1b[2J", 7, ns(NOW - 1500), ns(NOW), "running", 1)]
        seen = ns(NOW - 9000 * (journal.who.rank == 1023))
        yield dataclasses.replace(journal, alive=True, seen=seen, running=running * (journal.who.role == "Trainer"))


def drawn(view, width, height):
    console = Console(file=io.StringIO(), width=width)
    console.print(screen(view, width, height))
    return console.file.getvalue().splitlines()


@pytest.mark.parametrize(("window", "named"), [([0], None), ([0, NOW], None), ([0, 1], 1)])
def test_a_rank_that_a_profiler_slows_is_no_straggler(window, named):
    journals = list(in_step_seven(3))
    for journal in journals:
        if (journal.who.role, journal.who.rank) == ("Trainer", 1):
            journal.who.profiled.append([ns(moment) // 1000 for moment in window])
    assert snapshot(journals, ns(NOW) / 1e3)["slowest_rank"] == named


def test_each_worker_has_what_it_does_for_how_long_and_its_gpu():
    view = snapshot(in_step_seven(3), ns(NOW) / 1e3)
    assert (view["slowest_rank"], [worker["role"] for worker in view["workers"]]) == (1, ["Rollout", *["Trainer"] * 3])
    wanted = {"rank": 1, "host": "node-1", "pid": 102, "gpus": ["1"], "state": "running", "seconds": 1.5, "late": True}
    assert view["workers"][2].items() >= (wanted | {"gpu_busy_percent": 88}).items()
    assert (view["workers"][0]["state"], view["workers"][0]["step"]) == ("idle", 6)
    rows = [line.split() for line in drawn(view, 120, 24)]
    assert ["Trainer", "0", "node-1", "0", r"[red]train\x1b[2J", "1.5s", "6", "88%", "40"] in rows


@pytest.mark.parametrize("width", [80, 160])
def test_a_thousand_workers_fit_one_screen_with_the_odd_ones_first(width):
    view = snapshot(in_step_seven(1024), ns(NOW) / 1e3)
    lines = drawn(view, width, 24)
    assert len(view["workers"]) == 1025 and len(lines) <= 16 and max(map(len, lines)) <= width
    rows = [line.split() for line in lines if line.startswith("Trainer")]
    assert [row[1] for row in rows] == ["1", "1023", "0,"] and "SILENT" in rows[1]


@pytest.mark.parametrize(("quiet", "is_told"), [(2_000, False), (40_000, True)])
def test_a_job_that_stands_still_says_so(quiet, is_told):
    journals = [dataclasses.replace(one, progressed=ns(NOW - quiet)) for one in in_step_seven(3)]
    lines = drawn(snapshot(journals, ns(NOW) / 1e3), 120, 24)
    assert ("No call or collective has ended for 40.0s. `raygpu why` looks into it." in lines) == is_told
