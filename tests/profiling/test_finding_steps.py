"""What `raygpu profile --steps` takes for a step, from journals alone."""

from raygpu.on_demand import steps
from raygpu.runtime.artifacts.journal.model import Journal, Span, Who
from raygpu.runtime.profiling.on_demand import Lap

SECOND = 10**9


def journal(role, pid, iterations, *calls, kind="call", now=None):
    """Iterations of ten seconds. Each call is a name, its start within one and its length."""
    counts, spans = {}, []
    for number in range(iterations):
        for name, at, length in calls:
            counts[name] = counts.get(name, 0) + 1
            start = int((1000 + 10 * number + at) * SECOND)
            spans.append(Span(kind, name, counts[name], start, start + int(length * SECOND), "ok", 1))
    seen = int((1000 + (now or 10 * iterations + 1)) * SECOND)
    return Journal(Who(role, host="h", pid=pid), 990 * SECOND, seen, alive=True, spans=spans)


def loop(now=None):
    updates = [("train", 5 + index, 0.9) for index in range(4)]
    return [
        journal("Rollout", 1, 6, ("generate", 0, 4), ("load", 9, 0.5), now=now),
        journal("Trainer", 2, 6, *updates, now=now),
    ]


def test_all_roles_begin_with_the_same_iteration_however_often_they_are_called():
    assert steps.laps(loop(), (), lead=0.5) == {
        ("h", 1): Lap("call", "generate", number=8, step=8),
        ("h", 2): Lap("call", "train", number=29, step=8, stride=4),
    }


def test_an_iteration_that_begins_before_the_order_can_arrive_is_passed_over():
    assert {lap.step for lap in steps.laps(loop(now=69.3), (), lead=0.5).values()} == {9}


def test_a_worker_whose_journal_was_read_earlier_than_the_others_has_the_same_steps():
    def planned(iterations, now):
        late_read = [journal("Rollout", 1, 8, ("generate", 0, 4), ("load", 9, 0.5)), trainer(2, 8)]
        return steps.laps([*late_read, trainer(3, iterations, now)], (), lead=0.5)

    def trainer(pid, iterations, now=None):
        return journal("Trainer", pid, iterations, ("train", 5, 1), ("train", 7, 1), now=now)

    assert planned(5, now=51) == planned(8, now=81) and len(planned(8, now=81)) == 3
    assert ("h", 3) not in planned(5, now=81)  # it is no longer called


def test_step_on_comes_before_the_loop():
    assert steps.laps(loop(), ["TRAIN"], lead=0) == {("h", 2): Lap("call", "train", number=25, step=26, at_end=True)}


def test_ranks_that_mark_their_steps_take_the_same_ones():
    ranks = [journal("Trainer", pid, done, ("step", 0, 10), kind="step", now=61) for pid, done in [(1, 5), (2, 6)]]
    assert set(steps.laps(ranks, (), lead=0.5).values()) == {Lap("step", "step", number=7, step=8, at_end=True)}


def test_workers_far_apart_do_not_wait_for_each_others_numbers():
    servers = [journal("Server", pid, done, ("serve", 0, 9)) for pid, done in [(1, 5), (2, 50)]]
    assert [lap.step for lap in steps.laps(servers, ["serve"], lead=0.5).values()] == [7, 52]


def test_a_job_that_has_only_begun_has_no_steps():
    assert steps.laps([journal("Trainer", 1, 1, ("train", 0, 5))], (), lead=0.5) == {}
