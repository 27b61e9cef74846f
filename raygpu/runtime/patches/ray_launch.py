"""Wherever jobs, actors and tasks are created: sends raygpu along, and nsys where it is wanted."""

from __future__ import annotations

import inspect
import json
import os
import sys
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any

from raygpu.runtime import hooks, ray_internals
from raygpu.runtime.artifacts import places
from raygpu.runtime.cluster import job, registry
from raygpu.runtime.cluster.client import HELPER_CLASS
from raygpu.runtime.cluster.job import Job
from raygpu.runtime.cluster.rendezvous import GROUP_VARIABLE
from raygpu.runtime.config import frameworks
from raygpu.runtime.config.patterns import matches
from raygpu.runtime.config.profile_config import ProfileConfig
from raygpu.runtime.errors import SettingError, harmless
from raygpu.runtime.patches import ray_waits
from raygpu.runtime.profiling.nsys import args as nsys_args, launch as nsys_launch
from raygpu.runtime.ray_internals import NSIGHT_KEYS, SETUP_HOOK_VARIABLE
from raygpu.runtime.shipping import shipped
from raygpu.runtime.waits import complete
from raygpu.runtime.worker import ranks, sigterm
from raygpu.runtime.worker.process import this_process

SEAMS = ("connect", "upload_hook", "create_actor", "submit_task", "show_runtime_env")
_NSIGHT_VARIABLE = "RAYGPU_NSIGHT"  # Ray's `nsight` option, in a form that children inherit and Ray ignores
_Names = tuple[str, str | None, str]  # an actor's class, name and module

# Flags that a framework passes to nsys on the user's explicit behalf. They are never filtered.
users_nsys_flags: list[Callable[[], nsys_args.Flags]] = []


class _Connection:
    """What holds from one `ray.init` to the next."""

    def __init__(self) -> None:
        self.hooks: dict[str | None, str] = {}  # the job's own setup hook, or raygpu's, to the one that runs both
        self.inherited: dict[str, str] | None = None
        self.job_config: Any = None  # while a driver connects
        self.reaches_plain_workers = False  # the hook is in the job's config, and so needs no runtime_env

    def inherited_variables(self) -> dict[str, str]:
        if self.inherited is None:
            self.inherited = dict(ray_internals.inherited_runtime_env().get("env_vars") or {})
        return self.inherited

    def hook_around(self, users_hook: str | None) -> str:
        if users_hook not in self.hooks:
            assert this_process.job is not None
            hook = shipped("raygpu.runtime.activation:enter_worker", this_process.job.to_json(), users_hook)
            self.hooks[users_hook] = key = ray_internals.export_setup_hook(hook)
            self.hooks[key] = key
        return self.hooks[users_hook]


_connection = _Connection()


def install() -> None:
    wrappers = (_connecting, _uploading, _creating_actors, _submitting_tasks, _showing_the_jobs_own)
    for name, wrapper in zip(SEAMS, wrappers, strict=True):
        hooks.wrap(*ray_internals.seam(name), wrapper)


def know_own_hook(users_hook: str | None) -> None:
    """In a worker: its children can use the hook that brought raygpu here."""
    # A cluster that this worker starts would inherit the key, and its workers would look for the hook in vain.
    key = os.environ.pop(SETUP_HOOK_VARIABLE)
    if users_hook:
        os.environ[SETUP_HOOK_VARIABLE] = users_hook
    _connection.hooks |= {users_hook: key, key: key}
    _connection.reaches_plain_workers = ray_internals.HookAsLoggingConfig.has_brought_raygpu()


def join_running_job() -> None:
    """Activation came after `ray.init`, so each actor and task from now on gets the hook by itself."""
    global _connection
    _connection = _Connection()
    if not ray_internals.is_worker():
        from raygpu.runtime.worker import driving

        sigterm.take_over_from_ray()
        driving.before_connection(_connection.inherited_variables())
        driving.after_connection(_connection.inherited_variables())


def _connecting(connect: Any) -> Any:
    def connect_with_hook(*args: Any, **kwargs: Any) -> Any:
        global _connection
        ray = sys.modules["ray"]
        call = inspect.signature(connect).bind(*args, **kwargs)
        if call.arguments.get("mode") != ray.SCRIPT_MODE or this_process.job is None:
            return connect(*args, **kwargs)
        from raygpu.runtime.worker import driving

        _connection = _Connection()
        config = call.arguments["job_config"] = call.arguments.get("job_config") or ray.job_config.JobConfig()
        users_own = config.runtime_env
        variables = dict((users_own or {}).get("env_vars") or {})
        driving.before_connection(variables)
        if this_process.job.job_wide:
            # A copy, and never empty: Ray uploads no hook for an empty runtime_env.
            config.runtime_env = {name: value for name, value in (users_own or {}).items() if name not in NSIGHT_KEYS}
            if nsight := _nsight_option(users_own or {}):
                variables[_NSIGHT_VARIABLE] = job.as_variable(nsight)
            config.runtime_env["env_vars"] = variables
            _connection.job_config = config
        try:
            result = connect(*call.args, **call.kwargs)
        finally:
            if this_process.job.job_wide:
                config.set_runtime_env(users_own)  # the job may use its JobConfig again
            if _connection.reaches_plain_workers:
                config.py_logging_config = None
        driving.after_connection(variables)
        return result

    return connect_with_hook


def _uploading(upload: Any) -> Any:
    def upload_with_hook(runtime_env: Any, worker: Any, *args: Any, **kwargs: Any) -> Any:
        runtime_env = upload(runtime_env, worker, *args, **kwargs)
        if this_process.job and this_process.job.job_wide:
            variables = runtime_env.get("env_vars") or {}
            hook = _connection.hook_around(variables.get(SETUP_HOOK_VARIABLE))
            if not any(runtime_env.values()) and ray_internals.HookAsLoggingConfig.fits(_connection.job_config):
                _connection.job_config.py_logging_config = ray_internals.HookAsLoggingConfig(hook)
                _connection.reaches_plain_workers = True
                return {}
            runtime_env["env_vars"] = {**variables, SETUP_HOOK_VARIABLE: hook}
        return runtime_env

    return upload_with_hook


def _creating_actors(create: Any) -> Any:
    def create_with_raygpu(actor_class: Any, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        if _connect_as_ray_would():
            class_name = ray_internals.class_name(actor_class).rpartition(".")[2]
            if options.get("name") and this_process.endings.doomed:
                complete(this_process.endings.passed_on())  # the name may be that of an actor whose kill is on its way
            with harmless("tell new actors who owns them"):
                registry.become_owner()
            module = ray_internals.module_name(actor_class)
            if changed := _runtime_env_for(options.get("runtime_env"), (class_name, options.get("name"), module)):
                options["runtime_env"] = sys.modules["ray"].runtime_env.RuntimeEnv(**changed)
        return create(actor_class, args, kwargs, **options)

    return create_with_raygpu


def _submitting_tasks(submit: Any) -> Any:
    submit = ray_waits.noting_submission(submit)

    def submit_with_raygpu(function: Any, *args: Any, **options: Any) -> Any:
        if _connect_as_ray_would() and len(args) < 3 and (changed := _runtime_env_for(options.get("runtime_env"))):
            options["serialized_runtime_env_info"] = ray_internals.serialized_runtime_env(changed)
        return submit(function, *args, **options)

    return submit_with_raygpu


def _showing_the_jobs_own(show: Any) -> Any:
    """A job may hand its runtime_env to another Ray, whose workers would look for raygpu's hook in vain."""

    def show_without_raygpu(context: Any) -> Any:
        shown = json.loads((text := show(context)) or "{}")
        variables = shown.get("env_vars") or {}
        if (hook := variables.get(SETUP_HOOK_VARIABLE)) is None or hook not in _connection.hooks.values():
            return text
        variables[SETUP_HOOK_VARIABLE] = next(
            (own for own, key in _connection.hooks.items() if own != key == hook), None
        )
        ours = (nsys_launch.LAUNCHER_VARIABLE, GROUP_VARIABLE)
        shown["env_vars"] = {name: value for name, value in variables.items() if value is not None and name not in ours}
        return json.dumps({name: value for name, value in shown.items() if value or name != "env_vars"})

    return show_without_raygpu


def _connect_as_ray_would() -> bool:
    if not ray_internals.is_connected():
        owner, auto_init = ray_internals.seam("auto_init")
        getattr(owner, auto_init)()
    return this_process.job is not None and ray_internals.is_connected()


def _nsight_option(runtime_env: Mapping[str, Any]) -> Any:
    return next(filter(None, map(runtime_env.get, NSIGHT_KEYS)), None)


def _runtime_env_for(given: Any, names: _Names | None = None) -> dict[str, Any] | None:
    """The runtime_env of a new actor, which has `names`, or task. None if the given one will do."""
    assert this_process.job is not None
    given = given or {}
    own, inherited = given.get("env_vars") or {}, _connection.inherited_variables()
    variables = {**inherited, **own}
    changes = ranks.mark_for_actor(own, inherited) if names else {}
    group = (
        job.from_variable(own.get(GROUP_VARIABLE)) if own.get(GROUP_VARIABLE) != inherited.get(GROUP_VARIABLE) else None
    )
    if variables.get(GROUP_VARIABLE) and not group:
        changes[GROUP_VARIABLE] = ""  # the children of a group's member are not members
    managed = group or this_process.job.job_wide or inherited.get(SETUP_HOOK_VARIABLE) in _connection.hooks
    if not managed:
        return None
    if (hook := _connection.hook_around(variables.get(SETUP_HOOK_VARIABLE))) != variables.get(SETUP_HOOK_VARIABLE):
        changes[SETUP_HOOK_VARIABLE] = hook
    if asked := _nsight_option(given):
        changes[_NSIGHT_VARIABLE] = job.as_variable(asked)
    nsight = asked or job.from_variable(variables.get(_NSIGHT_VARIABLE))
    of = Job.from_json(group["job"]) if group else this_process.job
    is_helper = names and names[0] == HELPER_CLASS
    launcher = "" if is_helper else _launcher(of.settings.profile, nsight, names, own.get("RANK"))
    if launcher:
        places.warn_of_nsys_reports(of.out, of.settings.share, ChainMap(variables, os.environ))
    if launcher != variables.get(nsys_launch.LAUNCHER_VARIABLE, ""):
        changes[nsys_launch.LAUNCHER_VARIABLE] = launcher
    is_plain = (
        _connection.reaches_plain_workers and not (given or inherited) and changes.keys() == {SETUP_HOOK_VARIABLE}
    )
    if is_plain or not changes:
        return None
    return {**{name: value for name, value in given.items() if name not in NSIGHT_KEYS}, "env_vars": {**own, **changes}}


def _launcher(profile: ProfileConfig, nsight: Any, names: _Names | None, rank: str | None) -> str:
    selected = bool(names and frameworks.selects(profile, names[2], *names[:2]))
    if rank and rank.isdecimal():
        selected = selected and profile.selects_rank(int(rank))
    if nsight and names and selected and "torch" in profile.tools:
        raise SettingError(
            f"--profile torch selects {names[0]}, which the job also runs under nsys. CUDA serves one profiler at a "
            "time: narrow --workers, or turn one of the two off."
        )
    is_ready = profile.nsys_ready and bool(names and (not profile.workers or matches(profile.workers, names)))
    selected = is_ready or (selected and "nsys" in profile.tools)
    if not nsight and not selected:
        return ""
    users_own = {name: value for read in users_nsys_flags for name, value in read().items()}
    users_own |= nsys_args.parse_arguments(profile.nsys_args)
    supplied = nsys_args.parse_ray_option(nsight) if nsight else {}
    return nsys_launch.for_ray_worker(nsys_args.plan(supplied, users_own, has_windows=selected))
