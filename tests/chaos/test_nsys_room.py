"""A temp disk that fills up under nsys, which left alone crashes the process that it records."""

import shlex
import sys

import pytest

from tests.harness import RAYGPU, nsys_path, wait_until
from tests.runtime.reports import lines_of, ranges_in

WORK = """
    import contextlib, glob, sys, time, raygpu

    def work(megabytes):  # of nsys's events, at about 15 MB a second
        for _ in range(megabytes):
            for _ in range(2200):
                with nvtx.annotate("work"):
                    pass
            time.sleep(0.06)

    def fill(leaving=0):
        with open(os.environ["TMPDIR"] + "/filler", "ab", 0) as filler:
            with contextlib.suppress(OSError):
                while True:
                    filler.write(bytes(1 << 20))
            filler.truncate(filler.tell() - leaving)

    def is_open():
        return any(entry.state == "open" for entry in this_process.endpoint.report_list.entries())

    def await_stop():
        while is_open():
            time.sleep(0.1)

    def await_reserve(pattern, megabytes):  # it follows within a moment
        while not any(os.stat(path).st_blocks >> 11 >= megabytes for path in glob.glob(f"{nsys['scratch']}/{pattern}")):
            time.sleep(0.1)

    def free():
        os.remove(os.environ["TMPDIR"] + "/filler")
"""


@pytest.fixture
def lines_after(sandbox, run, small_disk):
    def run_to_its_end(job, *options):
        result = run(f"{WORK}\n    {job}; sys.exit(5)", *small_disk, options=options)
        assert result.code == 5, result
        return lines_of(sandbox.cwd / "out")

    return run_to_its_end


def assert_cut_short(sandbox, line):
    assert line["status"] == "truncated" and "running out of space" in line["reason"], line
    assert ranges_in(sandbox.cwd / "out" / line["path"])["event"] == 1


@pytest.mark.parametrize("options", [[], ["--nsys-args=--duration=600"]], ids=["launch", "profile"])
def test_a_disk_that_fills_at_once_costs_the_rest_of_the_window_and_not_the_job(sandbox, lines_after, options):
    job = "await_reserve('*/*/*/*/*.dat', 32); fill(); work(8); await_stop(); fill(); work(8); free()"
    [line] = lines_after(job, *options)
    assert_cut_short(sandbox, line)


def test_a_disk_that_fills_while_nsys_starts_costs_the_window_and_not_the_job(lines_after):
    filling_first = "lambda verb, *rest: (yield from (fill() if verb == 'start' else None) or command(verb, *rest))"
    job = f"command = this_process.endpoint.nsys._command; this_process.endpoint.nsys._command = {filling_first}"
    [line] = lines_after(f"{job}; raygpu.step(); work(8)", "--steps", "2")
    assert line["status"] == "truncated" and "running out of space" in line["reason"], line


def test_a_window_too_long_for_the_disk_keeps_its_beginning(sandbox, lines_after):
    [line] = lines_after("[work(1) for _ in range(280) if is_open()]")
    assert_cut_short(sandbox, line)
    assert ranges_in(sandbox.cwd / "out" / line["path"])["work"] > 2200


def test_a_disk_that_fills_late_has_room_for_events_that_do_not_compress(sandbox, lines_after):
    record = "[(nvtx.mark(os.urandom(2000).hex()), time.sleep(0.001)) for _ in range(3000)]"
    [line] = lines_after(f"{record}; await_reserve('*.qdstrm', 8); fill(); await_stop(); free()")
    assert_cut_short(sandbox, line)
    assert (sandbox.cwd / "out" / line["path"]).stat().st_size > 5e6


def test_a_child_has_a_reserve_until_it_ends(lines_after):
    job = """child = subprocess.Popen("cat", stdin=subprocess.PIPE); name = f"*/*/*/*/*_{child.pid}_*storage.dat"
    await_reserve(name, 2); child.communicate()
    while os.stat(glob.glob(f"{nsys['scratch']}/{name}")[0]).st_blocks >> 11 >= 2:
        time.sleep(0.1)
    pass"""
    assert [line["status"] for line in lines_after(job)] == ["complete"]


def test_a_window_that_fits_is_left_alone(sandbox, lines_after):
    [line] = lines_after("work(8)")
    assert line["status"] == "complete" and ranges_in(sandbox.cwd / "out" / line["path"])["work"] == 8 * 2200


def test_a_window_on_a_full_disk_is_listed_and_the_next_with_room_is_whole(sandbox, lines_after):
    job = "fill(); await_stop(); raygpu.step(); fill(); raygpu.step(); work(4); free(); raygpu.step(); raygpu.step()"
    first, second, third = sorted(lines_after(job, "--steps", "1,3,5"), key=lambda line: line["window"])
    assert_cut_short(sandbox, first)
    assert second["status"] == "missing" and "MiB free" in second["reason"], second
    assert (third["window"], third["status"]) == ("5", "complete")


def test_the_exit_code_passes_through_a_full_disk(lines_after):
    [line] = lines_after("fill(); os._exit(5)")
    assert line["status"] != "complete"


def test_a_window_that_closes_on_a_full_disk_is_not_called_complete(lines_after):
    [line] = lines_after("this_process.endpoint.nsys._room.extend = lambda: True; fill(leaving=6 << 20)")
    assert line["status"] == "truncated" and "was full" in line["reason"], line


@pytest.mark.ray
def test_a_disk_that_fills_as_a_worker_starts_gets_it_refused_and_leaves_no_nsys(sandbox, small_disk):
    fill = f"head -c 300M /dev/zero >{shlex.quote(str(sandbox.tmp / 'filler'))}"
    python = sandbox.write("python", f'#!/bin/sh\n{fill}; exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    job = f"""
        import os, ray
        session = ray.init(num_cpus=1).address_info
        homes = f"{{session['session_dir']}}/raygpu/{{session['node_id']}}"
        os.rename(homes, homes + ".before")  # it holds the driver's record
        os.symlink(os.environ["TMPDIR"], homes)

        @ray.remote(runtime_env={{"py_executable": {str(python)!r}}})
        class Worker:
            pass

        ray.get((worker := Worker.remote()).__ray_ready__.remote())
    """
    command = [*RAYGPU, "run", "--profile", "nsys", "--out", "out", "--", sys.executable, sandbox.script(job)]
    result = sandbox.run([*small_disk, *command], {"RAYGPU_NSYS": nsys_path()})
    assert result.code == 2 and "is nearly full" in result.stderr, result
    wait_until(lambda: not sandbox.processes(), 60, "nsys to end")
