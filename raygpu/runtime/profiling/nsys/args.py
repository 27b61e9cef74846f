"""Works out a worker's nsys arguments: lean defaults, then what a framework supplies, then the user's own."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from raygpu.runtime.errors import SettingError

Flags = dict[str, str]

LEAN: Flags = {"trace": "cuda,nvtx", "sample": "none", "cpuctxsw": "none", "backtrace": "none"}
_RAY_DEFAULT: Flags = {"trace": "cuda,cudnn,cublas,nvtx"}
_LONG_NAMES = {
    "b": "backtrace",
    "c": "capture-range",
    "d": "duration",
    "e": "env-var",
    "f": "force-overwrite",
    "n": "inherit-environment",
    "o": "output",
    "p": "nvtx-capture",
    "s": "sample",
    "t": "trace",
    "w": "show-output",
    "x": "stop-on-exit",
    "y": "delay",
    "Y": "start-later",
}
# `nsys launch` refuses these; they belong to each `nsys start`.
_OF_START = (
    *("backtrace", "cpu", "debug-symbols", "event-sampl", "export", "flush-on", "force-overwrite", "ftrace", "gpu"),
    *("after-", "ib-", "nic-", "os-events", "sampl", "stats", "stop-on-exit"),
)
# Only `nsys profile` knows these, so with one of them raygpu cannot open the windows.
_OF_PROFILE = ("cuda-trace-scope", "delay", "duration", "duration-frames", "start-frame-index", "start-later")
_OURS = ("session", "session-new")


class NsysPlan(NamedTuple):
    verb: str  # "launch" where raygpu opens the windows, "profile" where the job or nsys does
    launch: tuple[str, ...]
    start: tuple[str, ...] = ()
    output: str | None = None  # the name that was asked for


def parse_arguments(arguments: Sequence[str]) -> Flags:
    flags: Flags = {}
    rest = list(arguments)
    while rest:
        word = rest.pop(0)
        if word.startswith("--") and len(word) > 2:
            name, has_value, value = word[2:].partition("=")
        elif word.startswith("-") and len(word) > 1 and word[1].isalpha():
            name, has_value, value = word[1], word[2:], word[2:].removeprefix("=")
        else:
            raise SettingError(f"nsys arguments: expected an option such as --trace=cuda, got {word!r}")
        if not has_value:
            if not rest or rest[0].startswith("--"):
                raise SettingError(f"nsys arguments: {word} needs a value")
            value = rest.pop(0)
        flags[_LONG_NAMES.get(name, name)] = value
    return flags


def parse_ray_option(option: object) -> Flags:
    """The flags in `runtime_env={"nsight": option}`, whose values Ray would have handed to a shell."""
    if option == "default":
        return dict(_RAY_DEFAULT)
    if not isinstance(option, Mapping):
        raise SettingError(f"runtime_env: nsight must be 'default' or a dictionary of options, not {option!r}")
    return {_LONG_NAMES.get(name) or name: _unquoted(value) for name, value in option.items() if value is not None}


def _unquoted(value: object) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    try:
        words = shlex.split(text)
    except ValueError:
        return text
    return words[0] if len(words) == 1 else text


def plan(supplied: Flags, users_own: Flags, has_windows: bool) -> NsysPlan:
    """`has_windows` says that raygpu's own profile selects the worker."""
    supplied = dict(supplied)
    if "capture-range" in supplied and supplied.get("cuda-graph-trace") == "node":
        del supplied["cuda-graph-trace"]  # the frameworks' boilerplate, which slows CUDA graphs by a tenth
    chosen = {**supplied, **users_own}
    defaults = dict(LEAN)
    if chosen.get("sample", "none") != "none":
        del defaults["backtrace"], defaults["cpuctxsw"]  # sampling needs both
    # The default, `all`, would hold the report back until the worker's last child has ended.
    flags = {**defaults, "wait": "primary", **chosen}
    output = flags.pop("output", None)
    if taken := [name for name in _OURS if name in flags]:
        raise SettingError(f"nsys arguments: --{taken[0]} is set by raygpu, which needs it to save the report")
    has_range = flags.get("capture-range", "none") != "none"
    if has_range:
        flags.setdefault("capture-range-end", "repeat")  # the default ends the worker after the first range
    if has_range or any(name in flags for name in _OF_PROFILE) or not has_windows:
        return NsysPlan("profile", _words({"kill": "none", **flags}), output=output)
    flags = {name: value for name, value in flags.items() if not name.startswith(("capture-range", "kill"))}
    of_start = {name: value for name, value in flags.items() if name.startswith(_OF_START)}
    of_launch = {name: value for name, value in flags.items() if name not in of_start}
    return NsysPlan("launch", _words(of_launch), _words(of_start), output)


def _words(flags: Flags) -> tuple[str, ...]:
    return tuple(f"--{name}={value}" for name, value in flags.items())
