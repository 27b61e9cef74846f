"""Folders of flight-recorder dumps: both flavours, older formats, and damage."""

import json
import os
import pickle

import pytest
from hypothesis import given, settings, strategies as st

from raygpu.runtime.errors import RaygpuError
from raygpu.why.dumps import is_dump, judge_dumps
from tests.verdicts.simulation import Job


def absent_rank_2():
    job = Job(2, 1, 2)
    job.break_rank(2, "busy", lambda options: options[5])
    job.run()
    return [job.dump(rank) for rank in range(4)]


def saved(folder, dumps, encode=lambda dump: pickle.dumps(dump, 2), name="nccl_trace_rank_{}"):
    paths = [folder / name.format(rank) for rank in range(len(dumps))]
    for path, dump in zip(paths, dumps, strict=True):
        path.write_bytes(encode(dump))
    return paths


def named(paths):
    verdict = judge_dumps(paths)
    return verdict.cause, [party.rank for party in verdict.culprits]


def as_format_1(dump):
    def entry(new):
        kept = ("profiling_name", "input_sizes", "state", "retired", "time_created_ns")
        return {"pg_id": int(new["process_group"][0]), "seq_id": new["collective_seq_id"]} | {
            key: new[key] for key in kept
        }

    config = {name: json.loads(group["ranks"]) for name, group in dump["pg_config"].items()}
    return pickle.dumps({"version": "1.4", "pg_config": config, "entries": [entry(new) for new in dump["entries"]]}, 2)


@pytest.mark.parametrize(
    ("encode", "name"),
    [
        (pickle.dumps, "comm_lib_trace_rank_{}"),
        (as_format_1, "run7-{}.pkl"),
        (lambda dump: json.dumps(dump).encode(), "rank{}_20260101.json"),
        (lambda dump: json.dumps(dump, indent=2).replace("\n", "\r\n").encode("utf-8-sig"), "{}.json"),
    ],
)
def test_flavours(tmp_path, encode, name):
    paths = saved(tmp_path, absent_rank_2(), encode, name)
    assert all(map(is_dump, paths))
    assert named(paths) == ("rank-absent", [2])


def test_a_pickle_runs_no_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(RaygpuError, match=r"would run \w+\.mkdir"):
        judge_dumps(saved(tmp_path, [{"pg_config": MakesFolder()}]))
    assert not (tmp_path / "made").exists()


def test_a_cut_dump_is_named_and_the_rest_are_judged(tmp_path):
    paths = saved(tmp_path, absent_rank_2())
    paths[0].write_bytes(paths[0].read_bytes()[:300])
    assert named(paths) == ("rank-absent", [2])
    assert "nccl_trace_rank_0 is no whole" in judge_dumps(paths).evidence[0]


def test_the_dumps_of_one_node_blame_nobody_on_the_other(tmp_path):
    assert named(saved(tmp_path, absent_rank_2()[:2])) == ("collective-timeout", [])


def test_names_that_do_not_tell_the_rank_are_refused(tmp_path):
    with pytest.raises(RaygpuError, match="must end in its rank"):
        judge_dumps(saved(tmp_path, absent_rank_2()[:1], name="trace"))
    finished = Job(2, 1, 2).run()
    with pytest.raises(RaygpuError, match="different dumps of one rank"):
        judge_dumps(saved(tmp_path, absent_rank_2()) + saved(tmp_path, [finished.dump(0)], name="old_{}"))


def batched(rank, finished, only_unfinished):
    """As `batch_isend_irecv` is recorded: its parts never change state."""
    common = {"pg_id": 0, "process_group": ["0", "default_pg"], "collective_seq_id": 0, "p2p_seq_id": 1, "is_p2p": True}
    common |= {"state": "scheduled", "retired": False}
    names = [f"nccl:send {rank}->{1 - rank}", f"nccl:recv {rank}<-{1 - rank}", "nccl:coalesced"]
    entries = [common | {"record_id": index, "profiling_name": name} for index, name in enumerate(names)]
    entries[-1] |= {"is_p2p": False} | ({"state": "completed", "retired": True} if finished else {})
    return {
        "pg_config": {"0": {"desc": "default_pg", "ranks": "[0, 1]"}},
        "pg_status": {"0": {"last_enqueued_collective": 1, "last_completed_collective": 1 if finished else -1}},
        "entries": entries[:-1] if finished and only_unfinished else entries,
    }


@pytest.mark.parametrize("only_unfinished", [False, True])
@pytest.mark.parametrize(("finished", "cause"), [(True, "none"), (False, "collective-timeout")])
def test_batched_transfers_are_no_deadlock(tmp_path, finished, cause, only_unfinished):
    assert named(saved(tmp_path, [batched(rank, finished, only_unfinished) for rank in range(2)])) == (cause, [])


def dump_of(*rows, enqueued=1, backend="nccl"):
    """A row has the name, the number among collectives and that among transfers, and the state."""
    entries = [
        {"record_id": index, "pg_id": 0, "process_group": ["0", "default_pg"], "profiling_name": f"{backend}:{name}"}
        | {"collective_seq_id": number, "p2p_seq_id": transfer, "is_p2p": name[:4] in ("send", "recv")}
        | {"state": state, "retired": state == "completed" and enqueued > 0}
        for index, (name, number, transfer, state) in enumerate(rows)
    ]
    return {
        "pg_config": {"0": {"desc": "default_pg", "ranks": "[0, 1, 2]"}},
        "pg_status": {"0": {"last_enqueued_collective": enqueued, "last_completed_collective": -1}},
        "entries": entries,
    }


@pytest.mark.parametrize(
    ("last", "verdict"), [("all_reduce", ("collective-timeout", [])), ("broadcast", ("collective-mismatch", [2]))]
)
def test_a_batch_between_two_ranks_leaves_the_collectives_comparable(tmp_path, last, verdict):
    def after_batch(transfer):
        return dump_of(
            (transfer, 0, 1, "scheduled"), ("coalesced", 0, 1, "completed"), ("all_reduce", 1, 1, "scheduled")
        )

    dumps = [after_batch("send 0->1"), after_batch("recv 1<-0"), dump_of((last, 1, 0, "scheduled"))]
    assert named(saved(tmp_path, dumps)) == verdict


def test_in_older_torch_a_batch_takes_a_collectives_number_and_that_is_no_mismatch(tmp_path):
    def ring(rank, batches):
        parts = [(f"send {rank}->{(rank + 1) % 3}", "scheduled"), ("coalesced", "completed")]
        rows = [(name, number, 0, state) for number in range(1, batches + 1) for name, state in parts]
        names = ("all_reduce", "broadcast")
        return dump_of(*rows, *((name, batches + at, 0, "completed") for at, name in enumerate(names, 1)))

    assert named(saved(tmp_path, [ring(0, 1), ring(1, 2), ring(2, 1)])) == ("none", [])


def test_under_a_blocking_wait_only_the_newest_entry_can_be_unfinished(tmp_path):
    stale = [("send 0->1", 0, 1, "scheduled"), *(("all_reduce", number, 1, "scheduled") for number in range(1, 11))]
    waiting = dump_of(*stale, enqueued=-1)
    absent = dump_of(*(("all_reduce", number, 0, "completed") for number in range(1, 10)), enqueued=-1)
    assert judge_dumps(saved(tmp_path, [waiting, waiting, absent])).summary.endswith("2 never entered all_reduce 10.")


def test_a_gloo_collective_that_timed_out_is_not_called_healthy(tmp_path):
    rows = [("all_reduce", number, 0, "completed") for number in (1, 2)]
    verdict = judge_dumps(saved(tmp_path, [dump_of(*rows[: 2 - rank % 2], backend="gloo") for rank in range(3)]))
    assert (verdict.cause, verdict.evidence) == ("unknown", ["Group 0: rank 1 got to collective 1, others to 2."])


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_a_damaged_field_never_gives_a_traceback(tmp_path_factory, data):
    dumps = absent_rank_2()
    target = dumps[0]
    while isinstance(target, dict | list) and target:
        parent = target
        key = data.draw(st.sampled_from(list(target) if isinstance(target, dict) else range(len(target))))
        target = target[key] if data.draw(st.integers(0, 3)) else None
    parent[key] = data.draw(st.sampled_from([None, -1, 10**30, "", "x", [], [[]], {}, [1, "a"], 1.5]))
    assert str(judge_dumps(saved(tmp_path_factory.mktemp("dumps"), dumps)))
