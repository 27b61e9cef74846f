"""What the watch takes for movement, whom it asks, and how it tells worlds apart."""

import os
import socket
import threading
import time
import types
from dataclasses import replace

import pytest

from raygpu.runtime import processes
from raygpu.runtime.artifacts.journal.model import Who
from raygpu.runtime.artifacts.journal.writer import Writer
from raygpu.runtime.config.options import read_settings
from raygpu.runtime.errors import SettingError
from raygpu.runtime.files import private_folder
from raygpu.runtime.node import control, workers
from raygpu.runtime.placement import cuda_state
from raygpu.runtime.verdicts.evidence import Group, Process, Recording
from raygpu.runtime.verdicts.worlds import settled
from raygpu.runtime.waits import complete
from raygpu.runtime.watch import hardware, on_node
from raygpu.runtime.watch.stillness import Stillness
from tests.harness import wait_until

JOINED = Recording((Group("0", "default_pg", 2),))


def test_the_pulse_tells_a_loop_that_is_always_at_one_line_from_a_blocked_call(sandbox):
    job = """
        import threading, time
        from raygpu.runtime.watch.inside import pulse

        turns, arrivals = threading.Semaphore(0), threading.Semaphore(0)

        def step():
            arrivals.release()
            turns.acquire()

        def train():
            while True:
                step()

        def look():
            arrivals.acquire()
            time.sleep(0.5)
            first, again = pulse(), pulse()
            turns.release()
            arrivals.acquire()
            time.sleep(0.5)
            emit([first == again, first == pulse()])

        threading.Thread(target=train, daemon=True).start()
        (looker := threading.Thread(target=look, name="raygpu-request")).start()
        looker.join()
    """
    assert sandbox.python(job).value == [True, False]


def enlisted(session, **who):
    process = processes.identity(os.getpid())
    home = private_folder(workers.node_folder(session, "node") / process)
    own = Writer(home, Who("Trainer", pid=os.getpid(), process=process, job_id="job", **who))
    return own, on_node.Site(str(session), "node", "job")


def test_a_worker_too_busy_to_answer_moves_for_as_long_as_its_heart_beats(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "bytes_moved", lambda _: 0)
    monkeypatch.setattr(processes, "ticks_of_children", lambda *_: 0)
    own, site = enlisted(tmp_path)
    (own.home / control.SOCKET).touch()
    stillness = Stillness()

    def has_moved():
        before = dict(stillness.since)
        stillness.note(complete(on_node.pulses(site)))
        return stillness.since != before

    assert [has_moved(), has_moved()] == [True, False]
    own.beat()
    assert [has_moved(), has_moved()] == [True, False]


@pytest.mark.parametrize("keeps_books", [False, True])
def test_calls_of_rays_own_actors_are_no_progress(tmp_path, keeps_books):
    own, site = enlisted(tmp_path, keeps_books=keeps_books)
    time.sleep(0.05)
    before = time.time()
    own.end(own.begin(own.name("call", "request_resources")))
    assert (on_node.activity(site, 0).quiet_seconds > time.time() - before + 0.01) == keeps_books


def test_ras_is_asked_only_if_the_job_itself_listens():
    with socket.create_server(("127.0.0.1", 0)) as server:
        asked = []

        def answer():
            with server.accept()[0] as connection:
                asked.append(connection.recv(100))
                connection.sendall(b"Job summary")

        threading.Thread(target=answer, daemon=True).start()
        port = hardware.ras_port(f"localhost:{server.getsockname()[1]}")
        assert hardware.ras_report(port, [], 10) is None
        time.sleep(0.1)
        assert not asked
        assert hardware.ras_report(port, [os.getpid()], 10) == "Job summary"
        assert wait_until(lambda: asked) == [b"verbose status\n"]


def worlds_of(*processes):
    found = settled(processes)
    names = list(dict.fromkeys(process.world for process in found))
    return [(process.pid, names.index(process.world)) for process in found]


def test_worlds():
    first = Process(0, "head:29500", "Trainer", pid=1, recording=JOINED)
    second = replace(first, rank=1, pid=2, world="10.0.0.1:29500")
    assert worlds_of(first, second) == [(1, 0), (2, 0)], "one host, spelled in two ways"
    assert worlds_of(first, replace(second, rank=0)) == [(1, 0), (2, 1)], "two replicas with one port"
    silent = Process(1, "", "Trainer", pid=3, condition="frozen")
    assert worlds_of(first, silent) == [(1, 0), (3, 0)]
    assert worlds_of(first, replace(silent, role="Critic")) == [(1, 0), (3, 1)]
    dead = replace(second, pid=4, condition="dead", recording=None)
    assert worlds_of(dead, first, second) == [(1, 0), (2, 0)], "it has been replaced"


def test_the_options():
    assert read_settings({}).hang_after < 300 and read_settings({}).on_hang == "report"
    assert read_settings({"RAYGPU_HANG_AFTER": "OFF"}).hang_after is None
    for text, seconds in {"90": 90, "90s": 90, " 5m ": 300, "1.5h": 5400}.items():
        assert read_settings({"RAYGPU_HANG_AFTER": text}).hang_after == seconds
    for wrong, words in [
        ({"RAYGPU_HANG_AFTER": "500ms"}, "RAYGPU_HANG_AFTER: expected off or seconds"),
        ({"RAYGPU_HANG_AFTER": "0"}, "RAYGPU_HANG_AFTER: expected off or seconds"),
        ({"RAYGPU_ON_HANG": "kill"}, "RAYGPU_ON_HANG: .*report"),
        ({"RAYGPU_HANG_AFTER": "off", "RAYGPU_ON_HANG": "stop"}, "with the watch off"),
    ]:
        with pytest.raises(SettingError, match=words):
            read_settings(wrong)


@pytest.mark.parametrize(
    ("version", "variables", "is_safe"),
    [
        ("2.6.0", {}, True),
        ("2.6.0", {"NCCL_BLOCKING_WAIT": "1"}, False),
        ("2.11.0+cu130", {"TORCH_NCCL_BLOCKING_WAIT": "1"}, True),
        ("2.11.0+cu130", {"TORCH_NCCL_BLOCKING_WAIT": "true", "TORCH_NCCL_CUDA_EVENT_CACHE": "0"}, False),
    ],
)
def test_events_that_torch_may_have_freed_are_not_queried(monkeypatch, version, variables, is_safe):
    import torch

    driver = types.SimpleNamespace(cuThreadExchangeStreamCaptureMode=lambda _: 0)
    monkeypatch.setattr(cuda_state.ctypes, "CDLL", lambda *_, **__: driver)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert cuda_state.may_query_nccl_events() == is_safe
