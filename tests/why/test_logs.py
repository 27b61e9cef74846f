"""`raygpu why` on logs: what it reads, what it prints, and what it refuses."""

import gzip
import json
import subprocess

import pytest

from raygpu.cli import main
from raygpu.why.logs import files, judge_logs, scan
from tests.harness import RAYGPU
from tests.why.messages import (
    OOM,
    PEER_GONE,
    TORCH,
    actor,
    each,
    log,
    nccl,
    rank,
    steps,
    task_error,
    timeout,
    torchrun,
    traceback,
    worker_died,
)

RAISES = log(rank(1, traceback("KeyError: 'labels'")), rank(0, traceback(PEER_GONE, TORCH)), torchrun(1, 1))


@pytest.fixture
def why(tmp_path, capsys, monkeypatch):
    """Writes the files, and gives the exit code with the JSON, or with the complaint."""
    monkeypatch.chdir(tmp_path)

    def run(contents, *paths):
        for name, content in contents.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        code = main(["why", "--json", *(paths or contents)])
        out, err = capsys.readouterr()
        return code, json.loads(out) if out else err

    return run


def blamed(answer):
    return answer[1]["cause"], [party["rank"] for party in answer[1]["culprits"]]


def test_the_first_failure_is_set_apart_from_its_victims(why):
    code, verdict = why({"job.log": RAISES})
    assert (code, verdict["state"]) == (1, "failed")
    assert verdict["culprits"] == [
        {"rank": 1, "worker": None, "host": "node-a", "pid": 701, "where": "fit (loop.py:41)"}
    ]
    assert [(party["rank"], party["doing"]) for party in verdict["victims"]] == [(0, "lost a peer")]
    assert verdict["evidence"][0] == "line 7: [rank1] KeyError: 'labels'"


def test_a_workers_error_in_the_drivers_log_is_the_workers(why):
    _, verdict = why({"job.log": log(actor(40, "[rank9]: ready", ip="10.0.0.2"), task_error(40, OOM, ip="10.0.0.2"))})
    assert verdict["culprits"] == [
        {"rank": 9, "worker": "Trainer", "host": "10.0.0.2", "pid": 40, "where": "fit (loop.py:41)"}
    ]


def test_ranks_that_raise_in_a_collective_show_their_line(why):
    call = "Rank {} is running collective: CollectiveFingerPrint(OpType={})"
    error = f"RuntimeError: Detected mismatch between collectives on ranks. {call}, but {call}."
    text = log(
        *(
            rank(own, traceback(error.format(own, op, other, its), TORCH))
            for own, op, other, its in [(0, "A", 2, "B"), (1, "A", 2, "B"), (2, "B", 0, "A")]
        )
    )
    assert [(party["rank"], party["where"]) for party in why({"a.log": text})[1]["culprits"]] == [
        (2, "fit (loop.py:41)")
    ]
    text = log(rank(0, traceback("RuntimeError: Timed out waiting 2000ms for recv operation to complete", TORCH)))
    assert [(party["rank"], party["where"]) for party in why({"b.log": text})[1]["victims"]] == [
        (0, "fit (loop.py:41)")
    ]


def test_a_healthy_log_exits_with_zero(why):
    code, verdict = why({"job.log": log(steps(1, 3), "Training finished")})
    assert (code, verdict["state"], verdict["cause"]) == (0, "finished", "none")


def test_a_log_that_only_ends_is_not_shown_as_ok(tmp_path):
    (tmp_path / "job.log").write_text(log(steps(1, 3)))
    verdict = judge_logs([str(tmp_path / "job.log")])
    assert (verdict.state, verdict.cause) == ("unknown", "none")
    assert "hang" in verdict.summary and not str(verdict).lower().startswith("ok")


@pytest.mark.parametrize(("stamp", "is_doubted"), [("[881.5]", True), ("[Thu Jan  2 03:04:05 2025]", False)])
def test_a_kernels_line_without_a_date_is_named_with_a_doubt(why, stamp, is_doubted):
    kernel = f"{stamp} NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus."
    _, verdict = why({"job.log": log(timeout(0), torchrun(0, -6)), "dmesg.txt": kernel})
    assert (verdict["cause"], "from this run" in verdict["summary"]) == ("gpu-hardware", is_doubted)


def test_standard_input_plain_and_gzip():
    for data in (RAISES.encode(), gzip.compress(RAISES.encode())):
        result = subprocess.run([*RAYGPU, "why", "-"], input=data, capture_output=True)
        assert result.returncode == 1
        assert result.stdout.startswith(b"FAIL  Rank 1 (node-a, pid 701) raised KeyError: 'labels'\n")


def test_one_log_for_each_rank(why):
    logs = {f"out/rank{number}.log": log(timeout(number, old=True)) for number in (0, 1, 3)}
    assert blamed(why({**logs, "out/rank2.log": log(traceback("KeyError: 1"))}, "out")) == ("exception", [2])
    assert blamed(why({"out/rank2.log": log(steps(1, 2))}, "out")) == ("rank-absent", [2])


def test_a_nodes_number_is_no_rank(why):
    assert blamed(why({"node_rank1.log": log(traceback("KeyError: 1"))})) == ("exception", [None])


def test_logs_of_several_nodes_are_merged_by_time(why):
    late = each("2025-01-02T03:04:09Z ", rank(0, traceback("KeyError: 1")))
    early = each("2025-01-02T03:04:05Z ", rank(9, traceback(OOM)))
    assert blamed(why({"a.log": late, "b.log": early})) == ("cuda-oom", [9])
    assert blamed(why({"pods.log": log(each("[pod/a/c] ", late), each("[pod/b/c] ", early))})) == ("cuda-oom", [9])


def test_another_pods_steps_do_not_undo_a_failure(why):
    text = log(each("[pod/a/c] ", rank(9, traceback(OOM))), each("[pod/b/c] ", steps(1, 5)))
    assert blamed(why({"pods.log": text})) == ("cuda-oom", [9])


def test_only_the_latest_job_of_a_session_counts(why):
    session = {
        "session/logs/raylet.out": log(worker_died(40)),
        "session/logs/worker-aa-01000000-40.err": log(traceback(OOM)),
        "session/logs/worker-bb-02000000-41.err": log(":actor_name:Critic", "Fatal Python error: Bus error"),
        "session/logs/dashboard.log": log(traceback("OSError: port in use")),
    }
    _, verdict = why(session, "session")
    assert (verdict["cause"], verdict["culprits"][0]["worker"], verdict["culprits"][0]["pid"]) == (
        "crash",
        "Critic",
        41,
    )


@pytest.mark.parametrize("error", ["OSError: [Errno 98] Address already in use", "ray.exceptions.GetTimeoutError: x"])
def test_an_error_that_one_of_rays_services_caught_is_not_the_jobs(why, error):
    said = "2025-01-02 03:04:05,000 ERROR monitor.py:223 -- An exception occurred while starting the metrics server."
    session = {"s/logs/raylet.out": "", "s/logs/monitor.log": log(said, traceback(error, caught=True))}
    worker = "s/logs/worker-aa-01000000-40.err"
    assert why({**session, worker: log(steps(1, 9), "Training finished")}, "s")[1]["state"] == "finished"
    verdict = why({**session, worker: log("Fatal Python error: Bus error")}, "s")[1]
    assert (verdict["cause"], [party["pid"] for party in verdict["culprits"]]) == ("crash", [40])


def test_an_error_in_one_stream_of_a_worker_that_goes_on_in_the_other(why):
    logs = {"job.err": log(traceback("KeyError: 1", caught=True)), "job.out": log(steps(1, 9))}
    assert why(logs)[1]["cause"] == "unknown"
    assert why({**logs, "job.out": log(steps(1, 9), "Training finished")})[1]["cause"] == "none"


def test_no_secret_and_no_control_character_is_quoted(why):
    error = "OSError: {x} \x07\x1b]0;title https://me:hunter2@hub.example/a?token=abcdef123456 HF_TOKEN=hf_" + "a" * 34
    shown = json.dumps(why({"job.log": log(traceback(error))})[1])
    assert "hub.example" in shown and "{x}" in shown
    assert not any(part in shown for part in ("hunter2", "abcdef123456", "hf_aaaa", "\\u0007", "\\u001b"))


@pytest.mark.parametrize(
    ("contents", "path", "complaint"),
    [
        ({}, "gone.log", "gone.log: cannot be read: No such file"),
        ({"a.log": " \n"}, "a.log", "no text"),
        ({"a.log": RAISES.encode("utf-16")}, "a.log", "UTF-16"),
        ({"a.out": b"\x7fELF\2\1\1" + bytes(9) + b"text"}, "a.out", "binary"),
        ({"a.gz": b"\x1f\x8b" + b"x" * 99}, "a.gz", "a.gz: cannot be read"),
        ({"empty/.keep": ""}, "empty", "holds no log"),
    ],
)
def test_what_is_no_log_is_refused(why, contents, path, complaint):
    code, message = why(contents, path)
    assert code == 2 and complaint in message


def test_a_gzip_file_that_is_cut_off_is_read_as_far_as_it_goes(why):
    assert blamed(why({"a.gz": gzip.compress(RAISES.encode())[:-8]})) == ("exception", [1])


def test_lines_keep_their_numbers_across_chunks(why, monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", 50_000)
    _, verdict = why({"job.log": "a shard was read\n" * 20_000 + RAISES + "a shard was read\n" * 3000})
    assert verdict["evidence"][0].startswith("line 20007: ")


def test_an_xid_deep_in_a_long_kernel_log(why):
    noise = "[12.5] eth0: renamed from veth1\n" * 3000
    kernel = noise + "[881.5] NVRM: Xid (PCI:0000:3b:00): 95, pid=7, Uncontained: FBHUB\n" + noise
    assert blamed(why({"dmesg.txt": kernel})) == ("gpu-hardware", [None])


def test_a_message_at_the_end_of_a_huge_line(why):
    assert blamed(why({"job.log": "word " * 700_000 + log(timeout(0))})) == ("collective-timeout", [])


def test_a_flood_of_warnings_does_not_hide_the_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "MOST_EVENTS", 50)
    path = tmp_path / "job.log"
    path.write_text(log(*(nccl("a remark", pid=pid) for pid in range(200)), rank(3, traceback(OOM))))
    assert judge_logs([str(path)]).cause == "cuda-oom"


def test_the_doctor_points_to_why(tmp_path, capsys):
    (tmp_path / "job.log").write_text(RAISES)
    assert main(["doctor", "--from", str(tmp_path / "job.log")]) == 2
    assert "`raygpu why`" in capsys.readouterr().err
