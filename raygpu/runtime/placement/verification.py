"""Checks a worker's device against what Ray assigned, without starting CUDA."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from raygpu.runtime.placement import cuda_state
from raygpu.runtime.placement.node_gpus import node_gpus
from raygpu.runtime.placement.policy import GpuIds, Placement


class Verdict(NamedTuple):
    status: str  # "verified", "unverified" or "wrong"
    expected: str = ""
    actual: str = ""


def verify(placement: Placement, read_by_cuda: GpuIds | None, by_memory_only: bool = False) -> Verdict | None:
    """None while there is nothing to look at."""
    cuda = cuda_state.running_cuda()
    if cuda is None:
        return None
    # A worker that places itself may compute on another thread, whose current device is not ours to see.
    devices = cuda_state.devices_with_memory() if placement.mode == "leave" else []
    if not devices and by_memory_only:
        return None
    verdicts = [_judge(device, placement.assigned, read_by_cuda) for device in devices or [cuda.current_device()]]
    return next((verdict for verdict in verdicts if verdict.status != "wrong"), verdicts[0])


def _judge(device: int, assigned: GpuIds, read_by_cuda: GpuIds | None) -> Verdict:
    gpus = node_gpus()
    expected = [gpus.uuid_of(gpu) for gpu in assigned]
    actual = cuda_state.uuid_of_device(device)
    if actual and all(expected):
        right = any(actual.lower().startswith(str(uuid).lower()) for uuid in expected)
        named = ", ".join(_name(gpu, uuid) for gpu, uuid in zip(assigned, expected, strict=True))
        index = str(gpus.uuids.index(actual)) if actual in gpus.uuids else actual
        return Verdict("verified" if right else "wrong", named, _name(index, actual))
    # Without UUIDs the list can still show a worker to be wrong. It cannot show it right: CUDA may have read another.
    listed = str(device) if read_by_cuda is None else read_by_cuda[device] if device < len(read_by_cuda) else "?"
    return Verdict("unverified" if listed in assigned else "wrong", f"GPU {','.join(assigned)}", f"GPU {listed}")


def _name(gpu: str, uuid: str | None) -> str:
    return f"GPU {gpu} ({uuid})" if gpu.isdecimal() else gpu


def table(rows: Sequence[tuple[object, str, str, str, str]]) -> str:
    """Rows of rank, worker, node, expected and actual."""
    cells = [("rank", "worker", "node", "expected", "actual")]
    cells += [("-" if rank is None else str(rank), *rest) for rank, *rest in rows]  # type: ignore[misc]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
