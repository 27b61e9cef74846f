"""`raygpu completion`."""

from __future__ import annotations

import argparse

import shtab

from raygpu.cli import COMMANDS, build_parser
from raygpu.runtime.config import options, results
from raygpu.runtime.config.profilers import TOOLS
from raygpu.runtime.config.settings import MODES

_VALUES = {
    "TOOLS": list(TOOLS),
    "ACTION": list(options.ACTIONS),
    "MODE": [mode for mode in MODES if mode != "shared"],
    "PLACES": list(results.PLACES),
}
_PATHS = ("PATH", "DIR", "FILE", "FOLDER", "OLD", "COMMAND")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh"), help='as in: eval "$(raygpu completion bash)"')


def main(args: argparse.Namespace) -> int:
    parser = build_parser(load=list(COMMANDS))
    _add_values(parser)
    print(shtab.complete(parser, args.shell))
    return 0


def _add_values(parser: argparse.ArgumentParser) -> None:
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for command in action.choices.values():
                _add_values(command)
        elif action.metavar in _PATHS:
            vars(action)["complete"] = shtab.FILE
        elif action.metavar in _VALUES:
            action.choices = _VALUES[str(action.metavar)]
