"""`raygpu run`: an unchanged job with the patches on. What the job could not collect itself is collected after it."""

from __future__ import annotations

import argparse
import importlib.util
import os
import shlex
import shutil
import signal
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from raygpu import runtime
from raygpu.cli import child, run_options
from raygpu.runtime.artifacts import manifest, places, run_folder, run_notes
from raygpu.runtime.cluster.record import outcome
from raygpu.runtime.config import file, options, results, slips
from raygpu.runtime.config.settings import KEEP, Settings, is_on
from raygpu.runtime.errors import SettingError, harmless, warn
from raygpu.runtime.profiling.nsys import args as nsys_args, leftovers, tool as nsys_tool
from raygpu.runtime.waits import Patience, complete, run_command

_BOOTSTRAP = Path(runtime.__file__).with_name("bootstrap")
_OUT = "RAYGPU_OUT"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "raygpu run [OPTIONS] -- COMMAND..."
    run_options.configure(parser)
    parser.add_argument("--dry-run", action="store_true", help="Print the settings, their origins and the patches.")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="The job, as you would start it.")


def main(args: argparse.Namespace) -> int:
    try:
        return child.end_as(_run(args))
    except KeyboardInterrupt:  # before the job has started
        return child.end_as(-signal.SIGINT)


def _run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    flags = run_options.as_variables(args)
    env = {**os.environ, **flags}
    disabled = is_on(env.get("RAYGPU_DISABLE"))
    if args.dry_run:
        _refuse_launches_out_of_reach(command, env)
        run_options.print_plan(env, flags, command, disabled)
        _read_settings(env, flags)
        return 0
    if not command:
        raise SettingError("run: no command given. Write it after `--`, as in `raygpu run -- python train.py`.")
    if disabled:
        return child.run_job(command, os.environ, after=lambda code: code)
    settings, from_file = _read_settings(env, flags)
    flags |= {**from_file, file.VARIABLE: "none"}
    env |= flags
    _refuse_launches_out_of_reach(command, env)
    env[_OUT] = places.chosen(settings.profile.out, settings.share)
    if not shutil.which(command[0]):
        hint = f". Write `python {shlex.quote(command[0])}`" * command[0].endswith(".py")
        raise SettingError(f"run: {command[0]!r} was not found, or is not executable{hint}")
    _check_output(settings, env[_OUT])
    _check_profilers(settings, env)
    env["RAYGPU_AUTO"] = "1"  # a second way in, for a launch script that replaces PYTHONPATH
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_BOOTSTRAP), env.get("PYTHONPATH")]))
    with (notes := tempfile.TemporaryDirectory(prefix="raygpu-run-", ignore_cleanup_errors=True)):

        def after(code: int) -> int:
            with notes:  # the keeper, which may run this in our place, never leaves the outer block
                return _after_job(code, Path(notes.name), env[_OUT], settings, flags)

        return child.run_job(command, {**env, run_notes.FOLDER_VARIABLE: notes.name}, after)


def _read_settings(env: Mapping[str, str], flags: Mapping[str, str]) -> tuple[Settings, dict[str, str]]:
    """They come with the variables that stand for what the settings file has added."""
    settings = options.read_settings(env, flags, found := file.find(env))
    for slip in slips.found_in(env, settings.profile):
        warn(slip)
    return settings, options.variables_from(found, env)


def _after_job(code: int, notes: Path, out: str, settings: Settings, flags: Mapping[str, str]) -> int:
    """All that follows the job. Takes its code, or minus its signal, and returns the one for `run` to end with.

    No signal but SIGKILL interrupts this, so nothing here may wait long. Standard output is closed by now.
    """
    if run_notes.unfinished_jobs(notes):
        # In a process of its own: Ray aborts one whose cluster dies under it, and the job's code must survive.
        collect = [sys.executable, "-m", "raygpu", "collect", "--after-run", str(notes)]
        if child.run_helper(collect, {**os.environ, **flags, "RAYGPU_DISABLE": "1"}):
            warn("the reports were not all collected. `raygpu collect` saves what is left.")
    if not run_notes.runs(notes):
        run_folder.note_false_start(0 if code in outcome.STOP_CODES else code)
    if code and run_notes.was_refused(notes):
        return 2
    if settings.devices != KEEP and not run_notes.any_job_started(notes):
        warn(f"devices={settings.devices.modes} was not applied: no process that raygpu reached connected to Ray")
    with harmless("write the manifest"):  # on a full disk, that is why there is none
        if settings.profile.tools and manifest.read(places.folder(out)) == manifest.Manifest(()):
            note = "nothing was profiled: no Ray actor of the command came up, and no process with a chosen RANK"
            manifest.update(places.folder(out), [], notes=[note])
            warn(note)
    with harmless("say how the job ended"):
        outcome.close(run_notes.runs(notes), code, settings, places.folder(out))
        complete(places.publish(out))
    return code


def _refuse_launches_out_of_reach(command: list[str], env: Mapping[str, str]) -> None:
    words = [os.path.basename(word) for word in command]
    if any(words[index : index + 3] == ["ray", "job", "submit"] for index in range(len(words))):
        cut = command.index("--") if "--" in command else len(command)
        inside = [*command[:cut], "--", "raygpu", "run", "--", *(command[cut + 1 :] or ["python", "job.py"])]
        raise SettingError(
            "a submitted job runs on the cluster, where nothing of this shell reaches it. Put raygpu, with its "
            f"options, into the entry point:\n  {shlex.join(inside)}"
        )
    if env.get("RAY_ADDRESS", "").startswith("ray://"):
        raise SettingError(
            "RAY_ADDRESS names a Ray Client server (ray://), which runs the real driver out of raygpu's reach. Use:\n"
            f"  ray job submit -- raygpu run -- {shlex.join(command)}"
        )


def _check_output(settings: Settings, out: str) -> None:
    if settings.profile.tools or settings.profile.nsys_ready or places.is_url(out):
        manifest.check_output_folder(out)
    if store := places.store(out):
        store.close()  # the job starts its own
    elif settings.share:
        run_folder.open_the_way(Path(out))
    run_folder.warn_if_doomed(out)
    for place in results.by_place(settings.log_to):
        if not importlib.util.find_spec(place):
            raise SettingError(f"--log-to {place} needs its library. Install raygpu with its `{place}` extra.")


def _check_profilers(settings: Settings, env: Mapping[str, str]) -> None:
    profile = settings.profile
    if not (profile.tools or profile.nsys_ready):
        return
    manifest.check_room(env.get("TMPDIR") or "/tmp", "the temp folder")
    if "nsys" not in profile.tools and not profile.nsys_ready:
        return
    plan = nsys_args.plan({}, nsys_args.parse_arguments(profile.nsys_args), has_windows=True)
    if (nsys := nsys_tool.find_nsys(env)) is None:
        # The head of a cluster need not have nsys. Each worker's node is checked as the worker starts.
        in_cluster = env.get("RAY_ADDRESS") or (leftovers.default_ray_folder() / "ray_current_cluster").exists()
        if env.get("RAYGPU_NSYS") or not in_cluster:
            named = f" (RAYGPU_NSYS={env['RAYGPU_NSYS']})" if env.get("RAYGPU_NSYS") else ""
            raise SettingError(f"--profile nsys: {nsys_tool.NOT_FOUND}{named}")
    elif profile.nsys_args:
        with tempfile.TemporaryDirectory(prefix="raygpu-") as scratch:
            trial = [nsys, "profile", *plan.launch, *plan.start, f"--output={scratch}/trial", "true"]
            code, said = complete(run_command(trial, Patience(60), nsys_tool.environment(scratch)))
        if code:
            raise SettingError(
                f"--nsys-args: nsys refuses {shlex.join(profile.nsys_args)}: {nsys_tool.last_words(said)}"
            )
