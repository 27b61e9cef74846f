"""The one place that names Ray's private API. Checked against Ray 2.44 to 2.61."""

from __future__ import annotations

import functools
import importlib
import inspect
import json
import os
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from raygpu.runtime.errors import Unsupported

SETUP_HOOK_VARIABLE = "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR"
NSIGHT_KEYS = ("nsight", "_nsight")
NSIGHT_FOLDER = "logs/nsight"
WORKER_SCRIPT = "default_worker.py"
_KV_NAMESPACE = b"raygpu"
_KV_SECONDS = 10
_NEWEST_CHECKED = (2, 61)
_PLANNED_DEATHS = (1, 3, 4)  # NodeDeathInfo.Reason: stopped on purpose, or drained by the autoscaler

# What the patches wrap: where it lives, and the parameters that they rely on.
_SEAMS = {
    "init": ("ray", "init", ("address",)),
    "connect": ("ray._private.worker", "connect", ("mode", "job_config")),
    "upload_hook": ("ray._private.worker", "upload_worker_process_setup_hook_if_needed", ("runtime_env", "worker")),
    "show_runtime_env": ("ray.runtime_context:RuntimeContext", "get_runtime_env_string", ()),
    "set_sigterm_handler": ("ray._private.utils", "set_sigterm_handler", ("sigterm_handler",)),
    "disconnect": ("ray._private.worker", "disconnect", ()),
    "auto_init": ("ray._private.auto_init_hook", "auto_init_ray", ()),
    "kill": ("ray", "kill", ("actor",)),
    "exit_actor": ("ray.actor", "exit_actor", ()),
    "get_actor": ("ray", "get_actor", ()),
    "list_named_actors": ("ray.util", "list_named_actors", ()),
    "placement_group": ("ray.util", "placement_group", ("name",)),
    "get_placement_group": ("ray.util", "get_placement_group", ()),
    "placement_group_table": ("ray.util", "placement_group_table", ()),
    "remove_placement_group": ("ray.util", "remove_placement_group", ("placement_group",)),
    "create_actor": ("ray.actor:ActorClass", "_remote", ("args", "kwargs")),
    "call_actor": ("ray.actor:ActorHandle", "_actor_method_call", ("method_name",)),
    "submit_task": ("ray.remote_function:RemoteFunction", "_remote", ("serialized_runtime_env_info",)),
    "load_actor": (
        "ray._private.function_manager:FunctionActorManager",
        "load_actor_class",
        ("job_id", "actor_creation_function_descriptor"),
    ),
    "make_executor": (
        "ray._private.function_manager:FunctionActorManager",
        "_make_actor_method_executor",
        ("method_name", "method"),
    ),
    "load_task": ("ray._private.function_manager:FunctionActorManager", "get_execution_info", ("function_descriptor",)),
}


def seam(name: str) -> tuple[Any, str]:
    """The owner and attribute of a function to wrap, if this Ray still has it in the expected shape."""
    place, attribute, parameters = _SEAMS[name]
    module, _, holder = place.partition(":")
    try:
        owner = importlib.import_module(module)
        owner = getattr(owner, holder) if holder else owner
        if set(parameters) <= set(inspect.signature(getattr(owner, attribute)).parameters):
            return owner, attribute
    except (ImportError, AttributeError, TypeError, ValueError):
        pass
    version = getattr(sys.modules.get("ray"), "__version__", "?")
    raise Unsupported(f"{place.replace(':', '.')}.{attribute} has moved or changed in Ray {version}")


def _worker() -> Any:
    return importlib.import_module("ray._private.worker").global_worker


def is_connected() -> bool:
    return "ray._private.worker" in sys.modules and bool(_worker().connected)


def is_worker() -> bool:
    return is_connected() and _worker().mode == sys.modules["ray"].WORKER_MODE


def is_client() -> bool:
    return bool(importlib.import_module("ray._private.client_mode_hook").is_client_mode_enabled)


def is_submitted_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def is_rays_own_process(argv: list[str]) -> bool:
    """Whether a command line is that of a worker, one of Ray's daemons or the `ray` command."""

    def is_rays(word: str) -> bool:
        inside = re.match(r"((?:.*/)?ray)/(_private|dashboard|autoscaler|scripts|util/client)/", word)
        if inside:  # or is it the job's? In Ray's images the home folder is /home/ray.
            return os.path.exists(f"{inside[1]}/_private/worker.py")
        return bool(re.search(r"(^|/)bin/ray$|^ray\.(scripts|util\.client)", word))

    return any(map(is_rays, argv[:5]))


def is_rays_own_actor(module: str, class_name: str) -> bool:
    """Whether Ray starts it for its own book-keeping. Its libraries' workers and replicas run the job's code."""
    runs_the_jobs_code = re.search(r"^ray\.(rllib|tune)\.|Worker|Replica|PoolActor", f"{module}.{class_name}")
    return module.startswith("ray.") and not runs_the_jobs_code


def session_dir() -> str:
    return str(_worker().node.get_session_dir_path())


def cluster_address() -> str:
    return str(_worker().node.gcs_address)


def node_id() -> str:
    return str(_worker().current_node_id.hex())


def node_ip() -> str:
    return str(_worker().node.node_ip_address)


def job_id() -> str:
    return str(_worker().current_job_id.hex())


def worker_id() -> str:
    return bytes(_worker().worker_id).hex()


def actor_id() -> str | None:
    own = _worker().actor_id
    return None if own.is_nil() else str(own.hex())


def actor_name() -> str | None:
    return _worker().actor_name or None


def inherited_runtime_env() -> dict[str, Any]:
    """What the tasks and actors that this process creates start from."""
    return dict(json.loads(_worker().runtime_env or "{}"))


def serialized_runtime_env(runtime_env: dict[str, Any]) -> str:
    import ray

    convert = importlib.import_module("ray._private.utils").get_runtime_env_info
    return str(convert(ray.runtime_env.RuntimeEnv(**runtime_env), is_job_runtime_env=False, serialize=True))


def class_name(actor_class: Any) -> str:
    return str(actor_class.__ray_metadata__.class_name)


def module_name(actor_class: Any) -> str:
    return str(actor_class.__ray_metadata__.actor_creation_function_descriptor.module_name)


def default_options(actor_class: Any) -> dict[str, Any]:
    return dict(actor_class._default_options)


def id_of(actor: Any) -> str:
    return str(actor._ray_actor_id.hex())


def is_from_earlier_session(actor: Any) -> bool:
    return bool(actor._ray_cluster_and_job != _worker().current_cluster_and_job)


def function_being_auto_initialised() -> str:
    """The name of the Ray function whose call has led to auto-init."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "auto_init_wrapper":
        frame = frame.f_back
    return str(getattr(frame.f_locals.get("fn"), "__qualname__", "")) if frame else ""


def export_setup_hook(hook: Callable[[], object]) -> str:
    """Store a hook in the cluster. Workers with the result in SETUP_HOOK_VARIABLE run it."""
    exported = _setup_hooks().export_setup_func_callable({}, hook, _worker())
    return str(exported["env_vars"][SETUP_HOOK_VARIABLE])


def run_setup_hook(key: str) -> None:
    if error := _setup_hooks().load_and_execute_setup_hook(key):
        raise RuntimeError(error)


class HookAsLoggingConfig:
    """A setup hook that also reaches the workers that Ray has started ahead of time, as no runtime_env can.

    Ray unpickles a job's logging config in each worker, before its first task, and applies it. In the driver this
    unpickles to None, or Ray would stop prefixing what the workers print.
    """

    _SOURCE = f"""
import os, types
from ray._private.worker import global_worker, WORKER_MODE
from ray._private.runtime_env.setup_hook import load_and_execute_setup_hook

def enter():
    if vars(global_worker).setdefault("raygpu_came_by", "config") != "config":
        return
    os.environ[{SETUP_HOOK_VARIABLE!r}] = key
    if error := load_and_execute_setup_hook(key):
        raise RuntimeError(error)

config = types.SimpleNamespace(_apply=enter) if global_worker.mode == WORKER_MODE else None
"""

    def __init__(self, key: str) -> None:
        self._key = key

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, ("exec(source, globals()) or config", {"source": self._SOURCE, "key": self._key})

    @staticmethod
    def has_brought_raygpu() -> bool:
        """In the hook. The job's config must not be read there: Ray would keep the empty one that it has so far."""
        return bool(vars(_worker()).setdefault("raygpu_came_by", "runtime_env") == "config")

    @staticmethod
    def fits(job_config: Any) -> bool:
        """A later Ray that had dropped this would start its workers without raygpu, and nobody would notice."""
        version = tuple(map(int, re.findall(r"\d+", sys.modules["ray"].__version__)[:2]))
        return version <= _NEWEST_CHECKED and getattr(job_config, "py_logging_config", "absent") is None


def _setup_hooks() -> Any:
    return importlib.import_module("ray._private.runtime_env.setup_hook")


def _is_gpu(resource: str) -> bool:
    return resource == "GPU" or resource.startswith("GPU_group_")  # its name inside a placement group


def gpu_slots() -> tuple[int, ...]:
    """The raylet's own numbers for the GPUs of the running task or actor. No variable can disturb them."""
    held = _worker().core_worker.resource_ids()
    gpus = [ids for resource, ids in held.items() if _is_gpu(resource)]
    return tuple(sorted({slot for ids in gpus for slot, _ in ids}))


def gpu_share() -> float:
    """How many GPUs the running task or actor has been given; a fraction where it shares one."""
    held = _worker().core_worker.resource_ids()
    return float(sum({slot: share for name, ids in held.items() if _is_gpu(name) for slot, share in ids}.values()))


def gpu_list_at_start() -> tuple[str, ...] | None:
    """CUDA_VISIBLE_DEVICES as it was before Ray masked it."""
    ids = _worker().original_visible_accelerator_ids.get("GPU")
    return None if ids is None else tuple(str(gpu).strip() for gpu in ids)


def amd_variables() -> tuple[str, str] | None:
    """On a node with AMD GPUs: the variable that Ray masks them with, and the one that stops it. Both vary with Ray."""
    manager = importlib.import_module("ray._private.accelerators").get_accelerator_manager_for_resource("GPU")
    if not manager.__name__.startswith("AMD"):
        return None
    noset = next(value for name, value in vars(sys.modules[manager.__module__]).items() if name.startswith("NOSET_"))
    return manager.get_visible_accelerator_ids_env_var(), noset


def gpu_count_of_node() -> int:
    import ray

    here = node_id()
    return next((int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["NodeID"] == here), 0)


def vendored_nvml() -> Any:
    return importlib.import_module("ray._private.thirdparty.pynvml")


def tables() -> Any:
    state = importlib.import_module("ray._private.state").state
    if hasattr(state, "_connect_and_get_accessor"):
        return state._connect_and_get_accessor()
    state._check_connected()
    return state.global_state_accessor


@functools.cache
def message(family: str, name: str) -> Any:
    """One of the protobuf classes that the tables' rows are of."""
    return getattr(importlib.import_module(f"ray.core.generated.{family}_pb2"), name)


def _actor_row(data: bytes) -> Any:
    return message("gcs", "ActorTableData").FromString(data)


def node_of(address: Any) -> bytes:
    return bytes(address.node_id if hasattr(address, "node_id") else address.raylet_id)


def node_rows() -> list[Any]:
    found = _worker().gcs_client.get_all_node_info(timeout=_KV_SECONDS)
    return list(found.values())


def lost_nodes() -> dict[str, int]:
    """By id, when Ray found that each had gone, in nanoseconds."""
    return {row.node_id.hex(): int(row.end_time_ms) * 10**6 for row in node_rows() if row.state == row.DEAD}


def end_of_worker(worker: str | None) -> tuple[str, str] | None:
    """How a worker has ended, as a journal would say it, and Ray's own words. None if it lives."""
    data = worker and tables().get_worker_info(sys.modules["ray"].WorkerID(bytes.fromhex(worker)))
    if not data or (row := message("gcs", "WorkerTableData").FromString(data)).is_alive:
        return None
    kind = message("common", "WorkerExitType").Name(row.exit_type)
    ending = "stopped" if kind.startswith("INTENDED") else "evicted" if kind == "NODE_OUT_OF_MEMORY" else "open"
    return ending, row.exit_detail


def detached_actors(job: str) -> tuple[str, ...]:
    rows = tables().get_actor_table(sys.modules["ray"].JobID(bytes.fromhex(job)), "ALIVE")
    return tuple(row.actor_id.hex() for row in map(_actor_row, rows) if row.is_detached)


def autoscaler_status() -> tuple[Any, bytes | None]:
    """The newer autoscaler's, which also has the cluster's demand; and the older one's JSON."""
    client = _worker().gcs_client
    status = message("autoscaler", "GetClusterStatusReply").FromString(client.get_cluster_status(timeout_s=_KV_SECONDS))
    return status, client.internal_kv_get(b"__autoscaling_status", None, _KV_SECONDS)


class ActorTies(NamedTuple):
    owner_worker: str | None  # None for a detached actor
    placement_group: str | None
    restarted: bool


@functools.cache
def actor_ties() -> ActorTies:
    row = _actor_row(tables().get_actor_info(_worker().actor_id))
    group = _worker().placement_group_id
    return ActorTies(
        owner_worker=None if row.is_detached else row.owner_address.worker_id.hex(),
        placement_group=None if group.is_nil() else group.hex(),
        restarted=row.num_restarts > 0,
    )


def actors_of_job() -> list[tuple[str, str]]:
    """The class and name of every actor that this job has made."""
    rows = importlib.import_module("ray._private.state").actors(job_id=_worker().current_job_id)
    return [(row["ActorClassName"], row["Name"]) for row in rows.values()]


def live_actors() -> list[dict[str, Any]]:
    """From the GCS alone, which also knows each actor's GPU slots. The public state API needs the dashboard."""
    # One that is stuck in its constructor is not yet alive, but already has a process and its GPUs.
    states = ("ALIVE", "PENDING_CREATION", "RESTARTING")
    rows = [row for state in states for row in tables().get_actor_table(None, state)]
    return [_described(actor) for actor in map(_actor_row, rows) if actor.pid]


def _described(actor: Any) -> dict[str, Any]:
    gpus = [entry for entry in actor.resource_mapping if _is_gpu(entry.name)]
    node = node_of(actor.address)  # the row's own node_id is filled in only after the constructor
    return {
        "actor_id": actor.actor_id.hex(),
        "job_id": actor.job_id.hex(),
        "node_id": node.hex(),
        "pid": actor.pid,
        "class_name": actor.class_name,
        "name": actor.name,
        "slots": sorted({slot.index for entry in gpus for slot in entry.resource_ids}),
        "env_vars": json.loads(actor.serialized_runtime_env or "{}").get("env_vars") or {},
    }


def left_on_purpose(node: dict[str, Any]) -> bool:
    """For an entry of `ray.nodes()`."""
    return not node["Alive"] and node.get("DeathReason") in _PLANNED_DEATHS


def live_nodes() -> dict[str, float]:
    """By id, the `time.time()` at which each will be stopped; 0 for one that has been given no such notice.

    Unlike `ray.nodes`, this has a time-out, and so does not wait for ever for a head that has gone.
    """
    rows = node_rows()
    nodes = {row.node_id.hex(): 0.0 for row in rows if row.state == row.ALIVE}
    if any(row.state_snapshot.state == row.state_snapshot.DRAINING for row in rows):
        notices = importlib.import_module("ray._private.state").state.get_draining_nodes()
        nodes |= {node: deadline_ms / 1000 for node, deadline_ms in notices.items() if node in nodes}
    return nodes


def default_address() -> str | None:
    """The HOST:PORT that "auto" stands for; a ConnectionError if no cluster is found."""
    address: str | None = importlib.import_module("ray._private.services").canonicalize_bootstrap_address("auto")
    return address


def ended_jobs() -> set[str]:
    return {row["JobID"] for row in importlib.import_module("ray._private.state").jobs() if row["IsDead"]}


def kv_put(key: str, value: Any, overwrite: bool = True) -> bool:
    """Store JSON in the cluster, and tell whether the key is new."""
    data = json.dumps(value).encode()
    return bool(_worker().gcs_client.internal_kv_put(key.encode(), data, overwrite, _KV_NAMESPACE, _KV_SECONDS))


def kv_get(key: str, seconds: float = _KV_SECONDS) -> Any:
    data = _worker().gcs_client.internal_kv_get(key.encode(), _KV_NAMESPACE, seconds)
    return None if data is None else json.loads(data)


def kv_keys(prefix: str) -> list[str]:
    return [key.decode() for key in _worker().gcs_client.internal_kv_keys(prefix.encode(), _KV_NAMESPACE, _KV_SECONDS)]


def kv_values(keys: Iterable[str]) -> list[Any]:
    wanted = [key.encode() for key in keys]
    found = _worker().gcs_client.internal_kv_multi_get(wanted, _KV_NAMESPACE, _KV_SECONDS) if wanted else {}
    return [json.loads(found[key]) for key in wanted if key in found]


def kv_delete(key: str, as_prefix: bool = False) -> None:
    _worker().gcs_client.internal_kv_del(key.encode(), as_prefix, _KV_NAMESPACE, _KV_SECONDS)
