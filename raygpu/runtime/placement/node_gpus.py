"""The little that a worker must know of its node's GPUs, from the NVML binding inside Ray. It starts no CUDA."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
from typing import Any, NamedTuple

from raygpu.runtime import ray_internals
from raygpu.runtime.placement.mask import mask

_NVML_SECONDS = 10
_FAR_END_IS_SWITCH = 2


class NodeGpus(NamedTuple):
    uuids: tuple[str, ...] = ()  # in bus order
    mixed_models: bool = False
    has_nvswitch: bool = False

    def uuid_of(self, gpu: str) -> str | None:
        """The UUID behind an entry of CUDA_VISIBLE_DEVICES, where that is certain."""
        if gpu.startswith("GPU-"):
            return next((uuid for uuid in self.uuids if uuid.startswith(gpu)), gpu)
        # With mixed models CUDA puts the fastest first, and its numbers are no longer NVML's.
        same_order = not self.mixed_models or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        return self.uuids[int(gpu)] if same_order and gpu.isdecimal() and int(gpu) < len(self.uuids) else None


@functools.cache
def node_gpus() -> NodeGpus:
    """Empty where NVML is absent, fails or hangs, or describes other GPUs than those that Ray hands out."""
    if mask().is_amd:
        return NodeGpus()
    found: list[NodeGpus] = []

    def read() -> None:
        with contextlib.suppress(Exception):
            ctypes.CDLL("libnvidia-ml.so.1")  # without it, spare the worker the binding's slow import
            found.append(_read(ray_internals.vendored_nvml()))

    reader = threading.Thread(target=read, name="raygpu-nvml", daemon=True)
    reader.start()
    reader.join(_NVML_SECONDS)
    return found[0] if found else NodeGpus()


def _read(nvml: Any) -> NodeGpus:
    nvml.nvmlInit()
    try:
        handles = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
        return NodeGpus(
            uuids=tuple(os.fsdecode(nvml.nvmlDeviceGetUUID(handle)) for handle in handles),
            mixed_models=len({nvml.nvmlDeviceGetName(handle) for handle in handles}) > 1,
            has_nvswitch=any(_ends_in_switch(nvml, handle, link) for handle in handles for link in (0, 1)),
        )
    finally:
        nvml.nvmlShutdown()


def _ends_in_switch(nvml: Any, handle: Any, link: int) -> bool:
    try:
        return bool(nvml.nvmlDeviceGetNvLinkRemoteDeviceType(handle, link) == _FAR_END_IS_SWITCH)
    except (nvml.NVMLError, AttributeError):
        return False
