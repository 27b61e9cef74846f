"""The device policy as pure functions: what Ray gave and what was asked for, to what the worker sees."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from raygpu.runtime.errors import PlacementError

GpuIds = tuple[str, ...]


class Candidate(NamedTuple):
    """A worker about to be placed, as the rule of a framework sees it."""

    module: str
    class_name: str
    actor_name: str | None
    mode: str  # what it gets if no rule objects: "leave", "masked", "unmasked" or "shared"
    ray_masked: bool
    sets_noset: bool  # in its own runtime_env, while the job as a whole does not


class Rule(NamedTuple):
    """What a framework needs for one of its workers. It comes before the mode that was asked for."""

    mode: str
    reason: str
    noset: bool | None = None  # whether the worker must find NOSET set, or unset
    chooses_later: bool = False  # it picks its device after the constructor, so CUDA must stay untouched until then
    trades_gpus: bool = False  # the framework may give it the GPU that Ray gave to another worker of its class
    ranked_by_engine: bool = False  # any RANK in its environment is a copy of another process's


framework_rules: list[Callable[[Candidate], Rule | None]] = []


class Placement(NamedTuple):
    mode: str
    assigned: GpuIds
    visible: GpuIds  # empty if the worker is left alone

    @property
    def local_rank(self) -> int:
        return min(self.visible.index(gpu) for gpu in self.assigned)

    @property
    def needs_binding(self) -> bool:
        return self.mode in ("unmasked", "shared")


def ascending(ids: Iterable[str], uuids_by_index: Sequence[str] = ()) -> GpuIds:
    """Each id once, in the order of the node's GPUs. A UUID that cannot be looked up sorts as text."""

    def position(gpu: str) -> tuple[float, str]:
        if gpu.isdecimal():
            return int(gpu), ""
        return next((index for index, uuid in enumerate(uuids_by_index) if uuid.startswith(gpu)), float("inf")), gpu

    return tuple(sorted(set(ids), key=position))


def resolve(mode: str, job_exports_noset: bool, has_nvswitch: Callable[[], bool]) -> str:
    """The mode without `keep` and `auto`."""
    if mode not in ("keep", "auto"):
        return mode
    return "unmasked" if job_exports_noset or (mode == "auto" and has_nvswitch()) else "leave"


def rule_for(candidate: Candidate, assigned: GpuIds) -> Rule | None:
    rule = next(filter(None, (framework(candidate) for framework in framework_rules)), None)
    if (rule or candidate).mode in ("unmasked", "shared") and any(gpu.startswith("MIG-") for gpu in assigned):
        return Rule("masked", "CUDA shows a process only one MIG instance of a GPU, so its own must be the one")
    return rule


def place(mode: str, assigned: GpuIds, node: GpuIds, group: GpuIds = (), uuids: Sequence[str] = ()) -> Placement:
    lists = {"leave": (), "masked": assigned, "unmasked": node, "shared": group}
    visible = ascending(lists[mode], uuids)
    if mode != "leave" and not set(assigned) <= set(visible):
        raise PlacementError(
            f"devices={mode}: Ray assigned GPU {','.join(assigned)}, which is not among {','.join(visible) or 'none'}"
        )
    return Placement(mode, ascending(assigned, uuids), visible)


def after_cuda_started(wanted: Placement, read_by_cuda: GpuIds | None) -> Placement:
    """The placement that is still possible in a process whose CUDA has already read its list of GPUs."""
    if read_by_cuda is not None and set(read_by_cuda) == set(wanted.visible):
        return Placement(wanted.mode, wanted.assigned, read_by_cuda)
    seen = "" if read_by_cuda is None else f" with GPUs [{','.join(read_by_cuda)}]"
    raise PlacementError(
        f"devices={wanted.mode} cannot be given: CUDA was already initialized in this worker{seen}, so "
        f"CUDA_VISIBLE_DEVICES={','.join(wanted.visible)} would have no effect. {EARLY_CUDA_ADVICE}"
    )


EARLY_CUDA_ADVICE = (
    "Look for a CUDA call, even torch.cuda.is_available(), in a worker_process_setup_hook, a sitecustomize, "
    "a module that they import, or an earlier task in the same worker."
)
