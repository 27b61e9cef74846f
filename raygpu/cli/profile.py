"""`raygpu profile`: record a job that is running, and let it run on."""

from __future__ import annotations

import argparse
import os
import shlex
from collections.abc import Callable
from pathlib import Path

from raygpu.on_demand import orders
from raygpu.on_demand.window import Window
from raygpu.report import flames
from raygpu.runtime.artifacts import manifest, places
from raygpu.runtime.cluster.discovery import attached
from raygpu.runtime.config import values
from raygpu.runtime.config.profile_config import BadField, ProfileConfig
from raygpu.runtime.errors import SettingError, say
from raygpu.runtime.files import replacing
from raygpu.runtime.profiling.on_demand import Order
from raygpu.runtime.waits import complete
from raygpu.runtime.wording import some
from raygpu.store.reading import fetched

MOST_SECONDS, MOST_STEPS = 3600, 10_000


def configure(parser: argparse.ArgumentParser) -> None:
    length = parser.add_mutually_exclusive_group()  # if it were required, a mistyped flag would get no hint
    length.add_argument(
        "--seconds", metavar="N", type=_up_to(MOST_SECONDS, values.seconds), help="Record from now, for so long."
    )
    length.add_argument(
        "--steps", metavar="N", type=_up_to(MOST_STEPS, values.positive), help="Record the next N whole steps."
    )
    parser.add_argument("--profile", metavar="TOOLS", default="torch", help="torch (default), memory, stacks or nsys.")
    parser.add_argument("--workers", metavar="PATTERNS", help="Class or actor names, in any letter case. Unset: all.")
    parser.add_argument("--ranks", metavar="RANKS", help="Ranks, such as 0,4-7. Unset: all.")
    parser.add_argument(
        "--step-on", metavar="METHODS", help="Actor methods whose every call is one step. Unset: found."
    )
    parser.add_argument("--out", metavar="DIR", help="The report folder or URL. Unset: a new one in ./raygpu-reports/.")
    parser.add_argument("--share", action="store_true", help="Let the folder's group read it.")
    parser.add_argument("--address", help="The cluster's HOST:PORT. Unset: that of the job on this machine.")
    parser.add_argument("--job", help="A job's id or its driver's pid, where several run.")


def _up_to(most: int, parse: Callable[[str], float]) -> Callable[[str], float]:
    def checked(text: str) -> float:
        try:
            if (number := parse(text)) <= most:
                return number
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(
            f"expected one number (how many from now), above 0 and at most {most}, got {text!r}"
        )

    return checked


def main(args: argparse.Namespace) -> int:
    if not (args.seconds or args.steps):
        args.parser.error("one of the arguments --seconds --steps is required")
    config = _config(args)
    out = places.chosen(config.out, args.share)
    manifest.check_output_folder(out)
    if "nsys" in config.tools:
        places.warn_of_nsys_reports(out, args.share, {})
    order = Order(os.urandom(4).hex(), config.tools, args.seconds, args.steps)
    with attached(args.address, args.job) as job:
        window = Window(job.client, out, order.id)
        chosen, notes = orders.choose(job, config, window)
        if args.steps:
            given, quiet_seconds = orders.for_steps(job, chosen, order, config.step_on)
        else:
            given, quiet_seconds = orders.for_seconds(job, chosen, order, config.step_on), None
        window.order([(one.worker, own) for one, own in zip(chosen, given, strict=True)])
        if window.workers:
            length = f"{args.steps} step{'s' * (args.steps > 1)}" if args.steps else f"{args.seconds:g} s"
            roles = some(sorted({worker.class_name for worker in window.workers.values()}))
            say(f"recording {length} of {roles} with {' and '.join(config.tools)}")
        window.wait(
            max((own.seconds or 0 for own in given), default=0),
            quiet_seconds if any(own.steps for own in given) else None,
        )
        notes += _notes(window)
        delivery = window.deliver(notes, lists_idle=bool(config.workers or config.ranks))
    for note in notes:
        say(note)
    delivery.say_summary()
    lines = list(delivery.lines.values())
    if sampled := [line for line in lines if line.tool == "stacks" and line.path]:
        with fetched(out, {line.path for line in sampled}.__contains__) as folder:
            stacks = [flames.read(folder / str(one.path), one.role or one.worker, one.rank, one.pid) for one in sampled]
        _show_stacks(places.folder(out), stacks)
        complete(places.publish(out))
    if any(line.path and line.tool != "stacks" for line in lines):
        say(f"`raygpu report {shlex.quote(out)}` summarises them")
    return int(any(line.status == "missing" for line in lines))


def _config(args: argparse.Namespace) -> ProfileConfig:
    try:
        config = ProfileConfig(
            tools=args.profile, workers=args.workers, ranks=args.ranks, step_on=args.step_on, out=args.out
        )
    except BadField as error:
        flag = error.fields[0].replace("tools", "profile").replace("_", "-")
        raise SettingError(f"--{flag}: {error.problem}") from None
    if not config.tools:
        raise SettingError("--profile: name a profiler, such as torch or stacks")
    return config


def _notes(window: Window) -> list[str]:
    def names(keys: list[str]) -> str:
        workers = (window.workers[key] for key in keys)
        return some(
            [f"{one.class_name} {f'pid {one.pid}' if one.rank is None else f'rank {one.rank}'}" for one in workers]
        )

    idle = [key for key, one in window.progress.items() if one.was_idle]
    still = [
        key for key, one in window.progress.items() if one.stood_still and window.workers[key].tools != ("stacks",)
    ]
    notes = [f"nothing to record ran in {names(idle)}"] if idle else []
    if still:
        notes.append(f"no call began or ended in {names(still)}. `--profile stacks` shows where such a worker stands")
    return notes


def _show_stacks(out: Path, workers: list[flames.Samples]) -> None:
    print("\n".join(flames.summary(workers)))
    path = next(
        path
        for number in range(1, 1 << 30)
        if not (path := out / f"flamegraph{f'-{number}' * (number > 1)}.html").exists()
    )
    with replacing(path) as stream:
        stream.write(flames.page(workers).encode())
    print(f"Flame graph: {places.shown(path)}")
