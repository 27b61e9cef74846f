"""Questions about CUDA in this process. None of them starts it, or imports torch."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from typing import Any

from raygpu.runtime.placement.mask import mask


def visible_ids() -> tuple[str, ...] | None:
    return mask().read()


def running_cuda() -> Any:
    """`torch.cuda` once torch has initialised it, else None."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    is_initialized = getattr(cuda, "is_initialized", None)
    return cuda if is_initialized and is_initialized() else None


def has_read_its_list() -> bool:
    """Whether it is too late to change CUDA_VISIBLE_DEVICES. `torch.cuda.is_available()` is enough for that."""
    if running_cuda():
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
    except (OSError, AttributeError):
        return False


def devices_with_memory() -> list[int]:
    with contextlib.suppress(Exception):
        if cuda := running_cuda():
            return [device for device in range(cuda.device_count()) if cuda.memory_reserved(device)]
    return []


def uuid_of_device(device: int) -> str | None:
    try:
        uuid = str(running_cuda().get_device_properties(device).uuid)
    except Exception:  # older torch has no UUID
        return None
    return uuid if uuid.startswith("GPU-") else f"GPU-{uuid}"


def synchronize() -> None:
    """Wait for the GPUs in use. Waiting on any other would leave a context on another worker's GPU."""
    for device in devices_with_memory():
        running_cuda().synchronize(device)


def is_nccl_switch_on(name: str, default: bool = False) -> bool:
    """As torch reads its own."""
    value = os.environ.get(f"TORCH_NCCL_{name}", os.environ.get(f"NCCL_{name}", str(default)))
    return value.lower() in ("1", "y", "yes", "t", "true")


def may_query_nccl_events() -> bool:
    """If so, this thread can now do it without spoiling a graph capture that another has under way."""
    # With a blocking wait, the flight recorder keeps pointers to old events, and only torch's cache keeps those alive.
    if is_nccl_switch_on("BLOCKING_WAIT") and not is_nccl_switch_on(
        "CUDA_EVENT_CACHE", default=sys.modules["torch"].__version__ >= (2, 8)
    ):
        return False
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        return bool(driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(2))) == 0)  # "relaxed"
    except (OSError, AttributeError):
        return False
