"""What torch.distributed knows in this process. Torch is never imported for it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from raygpu.runtime.placement import cuda_state
from raygpu.runtime.verdicts.evidence import Group, Recording
from raygpu.runtime.verdicts.recorder import recording_of

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def address(host: str, port: object) -> str:
    """The name of the world whose ranks meet there."""
    return f"{os.uname().nodename if host in _LOOPBACK else host}:{port}"


def seat() -> tuple[str | None, int | None]:
    """The default group's world, and this process's rank in it."""
    with contextlib.suppress(Exception):
        default = _world().default_pg
        return _address_of(default), int(default.rank())
    return None, None


def arguments_of(frame: FrameType) -> tuple[str | None, int | None]:
    """The group that a function of torch.distributed was called with, and the peer's place in it."""
    with contextlib.suppress(Exception):
        names, world = frame.f_locals, _world()
        if frame.f_code.co_name == "_new_process_group_helper":  # a group that is not listed yet
            return None, None
        group = names.get("group") or names.get("process_group") or world.default_pg
        place = names.get("group_src", names.get("group_dst"))
        if place is None:
            place = world.pg_group_ranks[group].get(names.get("src", names.get("dst")))
        return str(world.pg_names[group]), place if isinstance(place, int) else None
    return None, None


def recording(history: int, prepare_cuda: Callable[[], None]) -> Recording:
    """Both flight recorders. To be called on a thread of its own."""
    groups = tuple(_groups())
    found = recording_of(_dumps(prepare_cuda), history) if groups else Recording()
    names = {group.name for group in groups}
    operations = tuple(operation for operation in found.operations if operation.group in names)
    return dataclasses.replace(found, groups=groups, operations=operations)


def _world() -> Any:
    return sys.modules["torch.distributed.distributed_c10d"]._world


def _address_of(group: Any) -> str | None:
    store = _world().pg_map[group][1]
    store = getattr(store, "_underlying_non_prefix_store", store)
    return address(store.host, store.port) if hasattr(store, "port") else getattr(store, "path", None)


def _groups() -> Iterator[Group]:
    """From torch's own tables, as the recorders list a group late or, with gloo, never."""
    if not hasattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world"):
        return
    world, (home, _) = _world(), seat()
    for group, name in list(world.pg_names.items()):
        size, met_at = int(group.size()), _address_of(group)
        ranks = tuple(world.pg_group_ranks.get(group, ()))
        description = str(getattr(group, "group_desc", ""))
        if met_at == home:
            yield Group(str(name), description, size, () if ranks == tuple(range(size)) else ranks)
        else:
            yield Group(str(name), description, size, (), met_at, int(group.rank()))


def _dumps(prepare_cuda: Callable[[], None]) -> Iterator[Any]:
    c10d = sys.modules["torch._C._distributed_c10d"]
    with_frames = "torch._inductor.codecache" in sys.modules  # or torch would import it now, which takes many seconds
    names = ["_dump_fr_trace"]
    if cuda_state.may_query_nccl_events():
        prepare_cuda()
        names.append("_dump_nccl_trace")
    for name in names:
        with contextlib.suppress(AttributeError, TypeError):  # an older torch
            yield pickle.loads(getattr(c10d, name)(True, with_frames, False))
