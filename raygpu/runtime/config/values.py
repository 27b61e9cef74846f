"""Reads values as people type them: `[1,2]` or `1,2`, `True` or `true`. A bad one raises ValueError."""

from __future__ import annotations

import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from raygpu.runtime.wording import did_you_mean

Window = tuple[int, int]  # the first step, and the one after the last
MAX_ITEMS = 10_000
NO_END = sys.maxsize
_UNITS = {"s": 1, "m": 60, "h": 3600}


def items(value: Any) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, str):
        text = value.strip()
        if text[:1] + text[-1:] in ("[]", "()") and text[0] not in text[1:]:
            text = text[1:-1]
        value = [part for part in (part.strip().strip("'\"") for part in text.split(",")) if part]
    if not isinstance(value, Iterable):
        return [value]
    found: list[Any] = []
    for item in value:
        found.append(item)
        if len(found) > MAX_ITEMS:
            raise ValueError(f"more than {MAX_ITEMS} items")
    return found


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("", "null", "none"))


def switch(value: Any) -> bool:
    text = str(value).strip().lower()
    if text not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError(f"expected true or false, got {value!r}")
    return text in ("1", "true", "yes", "on")


def count(value: Any, least: int = 0) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text := str(value).strip()) or int(text) < least:
        raise ValueError(f"expected a whole number from {least} up, got {value!r}")
    return int(text)


def positive(value: Any) -> int:
    return count(value, 1)


def optional_count(value: Any) -> int | None:
    return None if is_null(value) else count(value)


def seconds(value: Any) -> float:
    text = str(value).strip()
    unit = _UNITS.get(text[-1:])
    try:
        if 0 < (number := float(text[:-1]) * unit if unit else float(text)) <= 1e6:
            return number
    except ValueError:
        pass
    raise ValueError(f"expected seconds, above 0 and at most 1000000, such as 90, 5m or 2h, got {value!r}")


def one_of(*choices: str) -> Callable[[Any], str]:
    def choose(value: Any) -> str:
        if (text := str(value).strip().lower()) in choices:
            return text
        raise ValueError(f"{value!r} is not one of {', '.join(choices)}.{did_you_mean(text, choices)}")

    return choose


def some_of(*choices: str) -> Callable[[Any], tuple[str, ...]]:
    return lambda value: () if is_null(value) else tuple(dict.fromkeys(map(one_of(*choices), items(value))))


def patterns(value: Any) -> tuple[str, ...]:
    found = items(value)
    if not all(isinstance(item, str) and item for item in found):
        raise ValueError(f"expected names or patterns, got {value!r}")
    return tuple(found)


def stage_rules(value: Any) -> tuple[str, ...]:
    rules = patterns(value)
    for rule in rules:
        if not all(part.strip() for part in rule.split("=", 1)):
            raise ValueError(f"expected METHOD or METHOD=STAGE, got {rule!r}")
    return rules


def ranks(value: Any) -> tuple[int, ...]:
    if is_null(value) or str(value).strip().lower() == "all":
        return ()
    return tuple(sorted(set(items(rank for item in items(value) for rank in _run_of_ranks(item)))))


def _run_of_ranks(item: Any) -> range:
    if not (ends := re.fullmatch(r"\s*([0-9]{1,18})(?:\s*-\s*([0-9]{1,18}))?\s*", str(item))):
        raise ValueError(f"expected a whole number from 0 up, or a range such as 4-7, got {item!r}")
    first, last = int(ends[1]), int(ends[2] or ends[1])
    if last < first:
        raise ValueError(f"{item!r} holds no rank. Write {last}-{first}")
    return range(first, last + 1)


def windows(value: Any) -> tuple[Window, ...]:
    """Windows in order. Ranges that overlap are joined, and so are single steps that follow each other."""
    if isinstance(value, range) and value.step == 1:
        value = [(value.start, value.stop)]
    joined: list[Window] = []
    after_single = False
    for start, end, single in sorted(map(_window, [] if is_null(value) else items(value))):
        if joined and (start < joined[-1][1] or (start == joined[-1][1] and single and after_single)):
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((start, end))
        after_single = single
    return tuple(joined)


def _window(item: Any) -> tuple[int, int, bool]:
    ends = item if isinstance(item, (list, tuple)) else str(item).split(":")
    try:
        numbers = [NO_END if at and str(end) in ("", str(NO_END)) else count(end) for at, end in enumerate(ends)]
    except ValueError:
        numbers = []
    if len(numbers) not in (1, 2):
        raise ValueError(f"{item!r} is not a step or a range. Write 3:5 for steps 3 and 4, 10: for all from 10, or 3,7")
    start, end = numbers[0], numbers[-1] + (len(numbers) == 1)
    if start == 0:
        raise ValueError(f"steps are counted from 1, got {item!r}")
    if end <= start:
        raise ValueError(f"{item!r} holds no step. The end is left out: {start}:{start + 1} is step {start}")
    return start, end, len(numbers) == 1


def folder(value: Any) -> str | None:
    if value is None or value == "":
        return None
    if not isinstance(value, (str, os.PathLike)) or "\0" in os.fsdecode(value):
        raise ValueError(f"expected the path of a folder, got {value!r}")
    if not (url := re.match(r"(?s)\s*([A-Za-z][A-Za-z0-9]+)://?(.*)", os.fsdecode(value))):  # pathlib drops a slash
        return os.path.expanduser(os.fsdecode(value))
    scheme, rest = url[1].lower(), url[2].strip()
    if scheme == "file":
        return "/" + rest.lstrip("/")
    if re.match(r"[^/]*:.*@", rest) or "?" in rest:
        raise ValueError("a URL cannot hold a login or a query, as it is recorded. Use the store's usual variables")
    if not rest.strip("/"):
        raise ValueError(f"{value!r} names no bucket")
    return f"{scheme}://{rest.rstrip('/')}"


def arguments(value: Any) -> tuple[str, ...]:
    found = shlex.split(value) if isinstance(value, str) else value or ()
    if not isinstance(found, Sequence) or not all(isinstance(item, str) for item in found):
        raise ValueError("expected command-line arguments, as text or as a list")
    return tuple(found)


def keywords(value: Any) -> dict[str, Any]:
    try:
        found = json.loads(value if isinstance(value, str) else json.dumps(dict(value or {})))
    except (TypeError, ValueError, RecursionError):
        found = None
    if not isinstance(found, Mapping):
        raise ValueError('expected a JSON object of plain values, such as {"with_flops": true}')
    return dict(found)
