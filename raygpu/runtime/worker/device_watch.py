"""Looks at a worker's GPU after its constructor and its first calls, and acts on what it finds."""

from __future__ import annotations

import importlib.util
import os
import shlex
import sys

from raygpu.runtime import ray_internals
from raygpu.runtime.artifacts.records import WorkerRecord
from raygpu.runtime.cluster import job
from raygpu.runtime.config.settings import EnvPolicy
from raygpu.runtime.errors import PlacementError, harmless, warn
from raygpu.runtime.node import workers
from raygpu.runtime.placement import cuda_state, verification
from raygpu.runtime.placement.binding import binder
from raygpu.runtime.placement.seat import FORWARDED_MASK, Seat, history
from raygpu.runtime.worker import ranks
from raygpu.runtime.worker.process import this_process

_LOOKS = 8  # some frameworks select a device only in a later method


def _on_this_node() -> list[WorkerRecord]:
    return workers.live_records(ray_internals.session_dir(), ray_internals.node_id())


class DeviceWatch:
    def __init__(self, seat: Seat, name: str, devices: EnvPolicy) -> None:
        self.seat, self._name, self._devices = seat, name, devices
        self.looks_left = _LOOKS
        self._status = "unverified"

    def after_constructor(self) -> None:
        clash = None
        with harmless("compare this worker's GPU with its neighbours'"):
            clash = self._clash()
        if clash and self.seat.placement.mode != "leave":
            raise PlacementError(clash)
        if clash:
            warn(clash)
        self.after_call()
        if self.seat.placement.needs_binding:
            no_torch = "torch" not in sys.modules and not importlib.util.find_spec("torch")
            if obstacle := "torch is not installed" if no_torch else binder.obstacle:
                job.say_once_per_job(
                    f"warning: {self._name} is {self.seat.placement.mode} but not bound, and so unverified: "
                    f"{obstacle}. Its own GPU is device LOCAL_RANK."
                )

    def after_call(self) -> None:
        if not cuda_state.running_cuda():
            return
        verdict, placement, rule = None, self.seat.placement, self.seat.rule
        with harmless("verify this worker's GPU"):
            history.look()
            verdict = verification.verify(placement, history.list, bool(rule and rule.chooses_later))
            if verdict and verdict.status == "wrong" and rule and rule.trades_gpus and self._has_traded():
                verdict = verification.Verdict("unverified")
        if verdict is None:
            return
        if verdict.status != self._status and this_process.endpoint:
            this_process.endpoint.update(verdict=verdict.status)
        self._status = verdict.status
        if verdict.status == "wrong":
            row = (ranks.rank(), self._name, os.uname().nodename, verdict.expected, verdict.actual)
            message = f"{self._name} is not on the GPU that Ray gave it:\n{verification.table([row])}"
            if placement.mode != "leave":
                cure = shlex.quote(f"{self._name}=masked,{self._devices.modes}")  # the first pattern that fits wins
                raise PlacementError(
                    f"devices={placement.mode}: {message}\nIts code has selected another device. Have it use "
                    f"LOCAL_RANK, or keep its mask with --devices {cure} (or in RAYGPU_DEVICES or EnvPolicy)."
                )
            warn(message)
            self.looks_left = 0
        self.looks_left = max(0, self.looks_left - 1)

    def _has_traded(self) -> bool:
        kind = (self._name, ray_internals.job_id())
        gpus = [gpu for one in _on_this_node() if (one.class_name, one.job_id) == kind for gpu in one.gpu_ids]
        verdict = verification.verify(self.seat.placement._replace(assigned=tuple(gpus)), history.list)
        return bool(verdict and verdict.status != "wrong")

    def _clash(self) -> str | None:
        """Two workers in different slots of the raylet that believe they have the same GPU."""
        own = self.seat.assignment
        for other in _on_this_node():
            others = dict(zip(other.gpu_ids, other.slots, strict=False))
            for gpu, slot in zip(own.ids, own.slots, strict=False):
                if others.get(gpu, slot) != slot:
                    both = (ranks.rank(), self._name, slot), (other.rank, other.class_name, others[gpu])
                    rows = [
                        (rank, name, other.host, f"the node's GPU number {number}", f"GPU {gpu}")
                        for rank, name, number in both
                    ]
                    table = verification.table(rows)
                    return f"devices: two workers with different GPUs are on the same one:\n{table}\n{FORWARDED_MASK}"
        return None
