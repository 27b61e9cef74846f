"""Draws a snapshot. When the workers do not fit, those of a role that do the same share a row."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from rich.console import Group
from rich.text import Text

from raygpu.report.printing import STYLES, plain_table
from raygpu.report.wording import duration
from raygpu.runtime.wording import printable, runs

Worker = dict[str, Any]

_HEADS = ("role", "rank", "host", "GPU", "doing", "for", "step", "busy", "GiB", "late by")
_TROUBLE = ("dead", "silent")
_MOST_SINGLED_OUT = 8
_LONG_QUIET_SECONDS, _USUAL_SECONDS = 5, 20  # the latter for a job whose steps are not known


def screen(snapshot: dict[str, Any], width: int, height: int) -> Group:
    lines = [(_headline(snapshot), "bold")]
    usual = snapshot["iteration"]["median_ms"] / 1e3 if snapshot["iteration"] else _USUAL_SECONDS
    if (quiet := snapshot["quiet_seconds"] or 0) > max(_LONG_QUIET_SECONDS, 3 * usual):
        lines.append((f"No call or collective has ended for {_seconds(quiet)}. `raygpu why` looks into it.", "yellow"))
    for finding in [finding for finding in snapshot["stragglers"] if finding["late_ranks"]][:2]:
        lines += [(finding["summary"], STYLES[finding["status"]]), (finding["evidence"], "")]
    lines += [(note, "yellow") for note in snapshot.get("notes", [])[:3]]
    room = max(4, height - sum(-(-len(text) // width) for text, _ in lines) - 4)
    workers = [*filter(None, [snapshot["driver"]]), *snapshot["workers"]]
    groups = _fitting(workers, room)
    rows = [_row(group) for group in groups[:room]]
    used = [at for at in range(len(_HEADS)) if at < 6 or any(row[at].plain for row in rows)]
    table = plain_table([_HEADS[at] for at in used], ([row[at] for at in used] for row in rows), range(5), width)
    hidden = sum(map(len, groups[room:]))
    more = [Text(f"... and {hidden} more workers; --json lists all.", "dim")] if hidden else []
    return Group(*(Text(printable(text), style) for text, style in lines), "", table, *more)


def _headline(snapshot: dict[str, Any]) -> str:
    workers = snapshot["workers"]
    hosts = len({worker["host"] for worker in workers})
    parts = [
        snapshot.get("job"),
        f"{len(workers):,} worker{'s' * (len(workers) != 1)} on {hosts} host{'s' * (hosts != 1)}",
    ]
    if iteration := snapshot["iteration"]:
        latest, usual = (duration(iteration[key] * 1e3) for key in ("latest_ms", "median_ms"))
        parts.append(f"step {iteration['step']}; the last took {latest}, the median {usual}")
    return "  ".join(filter(None, parts))


def _stands_out(worker: Worker) -> bool:
    return bool(worker["late"] or worker["state"] in _TROUBLE or set(worker["throttled"]) - {"power cap"})


def _fitting(workers: list[Worker], room: int) -> list[list[Worker]]:
    if len(workers) <= room:
        return [[worker] for worker in workers]
    odd = [worker for worker in workers if _stands_out(worker)]
    alone = {id(worker) for worker in odd} if len(odd) <= _MOST_SINGLED_OUT else set()
    keys: tuple[Callable[[Worker], object], ...] = (_doing, lambda worker: worker["state"])
    for key in keys:
        groups = defaultdict(list)
        for worker in workers:
            groups[worker["role"], key(worker), _stands_out(worker), id(worker) in alone and id(worker)].append(worker)
        if len(groups) <= room:
            break
    return sorted(groups.values(), key=lambda group: not _stands_out(group[0]))


def _doing(worker: Worker) -> str:
    where = " > ".join(filter(None, [worker["method"], worker["stage"]]))
    if worker["state"] in _TROUBLE:
        return str(worker["state"]).upper() + (f" in {where}" if where else "")
    if worker["waits_in"]:
        return f"{where}: waits" if where else f"waits in {worker['waits_in']}"
    return where or ("own code" if worker["role"] == "driver" else "idle")


def _row(group: list[Worker]) -> list[Text]:
    first, count = group[0], len(group)
    ranks, hosts = [worker["rank"] for worker in group], {worker["host"] for worker in group}
    listed = "" if None in ranks else runs(ranks)
    doing = {_doing(worker) for worker in group}
    throttled = sorted({reason for worker in group for reason in worker["throttled"]} - {"power cap"})
    late = max(worker["late_ms"] or 0 for worker in group)
    cells = [
        first["role"],
        listed if count == 1 or 0 < len(listed) <= 16 else f"({count})",
        first["host"] if len(hosts) == 1 else f"({len(hosts)})",
        ",".join(first["gpus"]) if count == 1 else "",
        (doing.pop() if len(doing) == 1 else first["state"])
        + (f" x{first['calls']}" if count == 1 and first["calls"] > 1 else "")
        + (f", throttled by {', '.join(throttled)}" if throttled else ""),
        _span(group, "seconds", _seconds),
        _span(group, "step", str),
        _span(group, "gpu_busy_percent", str, "%"),
        _span(
            group, "gpu_memory_bytes", lambda size: f"{size / 2**30:.0f}" if size >> 30 > 9 else f"{size / 2**30:.1f}"
        ),
        duration(late * 1e3) if first["late"] and late > 0 else "",
    ]
    style = "red" if _stands_out(first) else "dim" if first["state"] in ("idle", "waiting") else ""
    return [Text(cell, style) for cell in cells]


def _span(group: list[Worker], key: str, text: Callable[[Any], str], unit: str = "") -> str:
    values = [worker[key] for worker in group if worker[key] is not None]
    return "-".join(dict.fromkeys([text(min(values)), text(max(values))])) + unit if values else ""


def _seconds(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes = int(seconds // 60)
    return f"{minutes}m{int(seconds % 60):02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"
