"""The variables that hide GPUs from a worker. For AMD's, Ray 2.44 uses ROCr's and later versions HIP's."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import NamedTuple

from raygpu.runtime import ray_internals
from raygpu.runtime.config.settings import NOSET

_CUDA, _HIP, _ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
NOSETS = tuple(f"RAY_EXPERIMENTAL_NOSET_{variable}" for variable in (_CUDA, _HIP, _ROCR))


class Mask(NamedTuple):
    variable: str = _CUDA
    noset: str = NOSET

    @property
    def is_amd(self) -> bool:
        return self.noset != NOSET

    def read(self) -> tuple[str, ...] | None:
        """The GPUs in view, as Ray names them. None is all."""
        # HIP takes CUDA's variable where its own is unset, and frameworks move the list there.
        inner = _listed(_HIP if self.is_amd and _HIP in os.environ else _CUDA)
        outer = _listed(_ROCR) if self.variable == _ROCR else None
        if inner is None or outer is None:
            return outer if inner is None else inner
        return tuple(outer[int(at)] for at in inner if at.isdecimal() and int(at) < len(outer))

    def write(self, ids: Sequence[str]) -> None:
        os.environ[self.variable] = ",".join(ids)
        if self.is_amd and self.variable != _ROCR:  # Ray, vLLM and verl refuse two lists that differ
            os.environ.update({name: ",".join(ids) for name in (_CUDA, _HIP) if name in os.environ})

    def set_noset(self, on: bool) -> None:
        """Frameworks take any vendor's NOSET for their own, so CUDA's goes along."""
        for name in {self.noset, NOSET}:
            if on:
                os.environ[name] = "1"
            else:
                os.environ.pop(name, None)  # never 0, which older Ray and the frameworks take as on


def _listed(variable: str) -> tuple[str, ...] | None:
    value = os.environ.get(variable)
    return None if value is None else tuple(filter(None, map(str.strip, value.split(","))))


def mask() -> Mask:
    return _of_this_node() if ray_internals.is_worker() else Mask()


@functools.cache
def _of_this_node() -> Mask:
    return Mask(*ray_internals.amd_variables() or ())
