"""Applies the policy inside a worker, after Ray has assigned its GPUs and before the job's code runs."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NamedTuple

from raygpu.runtime import ray_internals
from raygpu.runtime.config.settings import is_on
from raygpu.runtime.errors import PlacementError
from raygpu.runtime.placement import cuda_state, policy
from raygpu.runtime.placement.binding import binder
from raygpu.runtime.placement.mask import mask
from raygpu.runtime.placement.node_gpus import node_gpus
from raygpu.runtime.placement.policy import Candidate, GpuIds, Placement, Rule

FORWARDED_MASK = (
    "A CUDA_VISIBLE_DEVICES passed through runtime_env makes Ray name the wrong GPU. Remove it from env_vars."
)


class Assignment(NamedTuple):
    """What Ray gave to the running actor or task."""

    slots: tuple[int, ...]
    ids: GpuIds

    @classmethod
    def read(cls) -> Assignment:
        slots, listed = ray_internals.gpu_slots(), ray_internals.gpu_list_at_start()
        if listed is None:
            return cls(slots, tuple(map(str, slots)))
        return cls(slots, tuple(listed[slot] for slot in slots if slot < len(listed)))

    def node_list(self) -> GpuIds:
        if (listed := ray_internals.gpu_list_at_start()) is not None:
            return listed
        count = len(node_gpus().uuids)
        return tuple(map(str, range(count if count > max(self.slots) else ray_internals.gpu_count_of_node())))

    def uuids_for_order(self) -> tuple[str, ...]:
        return () if all(gpu.isdecimal() for gpu in self.ids) else node_gpus().uuids

    def position(self) -> int:
        """Of its first GPU among the node's, in the order of the hardware."""
        if not self.ids or ray_internals.gpu_list_at_start() is None:
            return min(self.slots, default=0)
        return policy.place("unmasked", self.ids, self.node_list(), uuids=self.uuids_for_order()).local_rank

    def ray_masked(self) -> bool:
        # Older Ray takes any NOSET that is not empty as on, even 0.
        noset = os.environ.get(mask().noset)
        return not noset or (not is_on(noset) and set(cuda_state.visible_ids() or ()) == set(self.ids))


class Wish(NamedTuple):
    module: str
    class_name: str
    actor_name: str | None
    mode: str
    job_exports_noset: bool
    export_noset: bool
    sets_noset: bool
    group_gpus: GpuIds = ()


class Seat(NamedTuple):
    assignment: Assignment
    placement: Placement
    rule: Rule | None


class CudaHistory:
    """Remembers which list of GPUs CUDA read, as the variable stops telling once it is changed."""

    def __init__(self) -> None:
        self.started = False
        self.list: GpuIds | None = None  # None: the variable was not set

    def look(self) -> None:
        if not self.started and cuda_state.has_read_its_list():
            self.started, self.list = True, cuda_state.visible_ids()


history = CudaHistory()


def take(assignment: Assignment, wish: Wish, say: Callable[[str], None]) -> Seat:
    ray_masked = assignment.ray_masked()
    exported = wish.job_exports_noset or not (ray_masked or wish.sets_noset)
    mode = policy.resolve(wish.mode, exported, lambda: node_gpus().has_nvswitch)
    candidate = Candidate(wish.module, wish.class_name, wish.actor_name, mode, ray_masked, wish.sets_noset)
    rule = policy.rule_for(candidate, assignment.ids)
    if rule and rule.mode != mode:
        outcome = "left alone" if rule.mode == "leave" else rule.mode
        say(f"{wish.class_name} is {outcome}, not {'left alone' if mode == 'leave' else mode}: {rule.reason}")
        mode = rule.mode
    elif wish.mode == "auto":
        choice = "unmasked, as a precaution on an NVSwitch node" if mode != "leave" and not exported else "as with keep"
        say(f"devices=auto: {wish.class_name} is {choice}{'' if node_gpus().has_nvswitch else ' (no NVSwitch seen)'}")
    if len(assignment.ids) != len(assignment.slots):
        fault = f"Ray gave {wish.class_name} a GPU that is past the end of its list. {FORWARDED_MASK}"
        if mode != "leave":
            raise PlacementError(f"devices={mode}: {fault}")
        say(f"warning: {fault}")
    node = assignment.node_list() if mode == "unmasked" else ()
    placement = policy.place(mode, assignment.ids, node, wish.group_gpus, assignment.uuids_for_order())
    placement = _allowing_for_cuda(placement, assignment, wish, ray_masked, say)
    _apply(placement, wish.export_noset, rule)
    return Seat(assignment, placement, rule)


def _allowing_for_cuda(
    wanted: Placement, assignment: Assignment, wish: Wish, ray_masked: bool, say: Callable[[str], None]
) -> Placement:
    if not history.started:
        return wanted
    read = assignment.node_list() if history.list is None else history.list
    if wanted.mode == "leave":
        if ray_masked and set(read) != set(assignment.ids):
            say(
                f"warning: CUDA was already initialized in {wish.class_name} before Ray set {mask().variable}, so "
                f"it sees GPUs [{','.join(read)}] and may use another worker's. {policy.EARLY_CUDA_ADVICE}"
            )
        return wanted
    possible = policy.after_cuda_started(wanted, read)
    if wanted.needs_binding and binder.device is None:
        say(
            f"warning: CUDA was already initialized in {wish.class_name} before it had a GPU, so it is bound within "
            f"the list that CUDA read. {policy.EARLY_CUDA_ADVICE}"
        )
    return possible


def _apply(placement: Placement, export_noset: bool, rule: Rule | None) -> None:
    binder.choose(placement.local_rank if placement.needs_binding else None)
    if placement.mode == "leave":
        return
    mask().write(placement.visible)
    os.environ["LOCAL_RANK"] = str(placement.local_rank)
    noset = rule.noset if rule else None
    if noset is False or placement.mode == "masked":
        mask().set_noset(False)
    elif noset or export_noset:
        mask().set_noset(True)
