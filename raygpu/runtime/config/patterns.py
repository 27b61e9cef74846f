"""The one way in which a user's pattern is matched against the names of a worker or a method."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable


def matches(patterns: Iterable[str], names: Iterable[str | None]) -> bool:
    """Whether any glob fits any name, in any letter case."""
    known = [name.lower() for name in names if name]
    return any(_fits(name, pattern) for pattern in map(str.lower, patterns) for name in known)


def _fits(name: str, pattern: str) -> bool:
    # Compiling the frameworks' dozens of patterns would show in a worker's start, so most are ruled out without that.
    may_fit = "?" in pattern or "[" in pattern or all(part in name for part in pattern.split("*"))
    return name == pattern or (may_fit and fnmatch.fnmatchcase(name, pattern))
