"""The one table of options, and how the variables behind them become settings."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

from raygpu.runtime.config import results, values
from raygpu.runtime.config.profile_config import BadField, ProfileConfig
from raygpu.runtime.config.profilers import TOOLS
from raygpu.runtime.config.settings import NEMO_KEEP_NOSET, EnvPolicy, Settings, is_on
from raygpu.runtime.errors import SettingError, describe

T = TypeVar("T")
ALL_RANKS = "PROFILE_RANKS_ALL"
ACTIONS = ("report", "stop")


class Option(NamedTuple):
    flag: str
    metavar: str  # empty for a switch, whose flag stands for 1 and whose `--no-` form stands for 0
    help: str
    aliases: tuple[str, ...] = ()  # other tools' variables, read only while a profiler is on

    @property
    def variable(self) -> str:
        return "RAYGPU_" + self.flag[2:].replace("-", "_").upper()

    @property
    def field(self) -> str:
        return "tools" if self.flag == "--profile" else self.flag[2:].replace("-", "_")

    @property
    def is_switch(self) -> bool:
        return not self.metavar


File = Mapping[Option, tuple[str, str]]  # the text and the origin of each option in a settings file
NO_FILE: File = {}


def _schedule(part: str, help: str) -> Option:
    name = part.replace("-", "_").upper()
    return Option(f"--schedule-{part}", "N", help, (f"PROFILE_SCHEDULE_{name}", f"PROFILE_SCHED_{name}"))


DEVICES = Option("--devices", "MODE", "Which GPUs a worker sees: keep, auto, masked or unmasked, or PATTERN=MODE.")
PROFILE = Option("--profile", "TOOLS", f"The profilers to run: {', '.join(TOOLS)}.")
TIMEOUT = Option("--shutdown-timeout", "SECONDS", "How long the shutdown waits for a worker that shows no progress.")
HANG_AFTER = Option("--hang-after", "SECONDS", "Seconds without progress before a hang is named, or off.")
ON_HANG = Option("--on-hang", "ACTION", "report leaves a hung job running; stop shuts it down, with exit code 124.")
SHARE = Option("--share", "", "Let the output's group read it. Unset: only you can.")
LOG_TO = Option("--log-to", "PLACES", "Where the verdict and the iteration also go: wandb, tensorboard[=DIR].")
NOTIFY = Option("--notify", "COMMAND", "Runs on a hang or a failure, with the verdict as JSON on its standard input.")
OPTIONS = (
    DEVICES,
    HANG_AFTER,
    ON_HANG,
    NOTIFY,
    LOG_TO,
    PROFILE,
    Option("--steps", "STEPS", "3:5 is steps 3 and 4; also 3,7,10:12,100:. Unset: the whole run.", ("PROFILE_STEPS",)),
    Option("--every", "N", "Repeat the steps every N steps. With no --steps, record each Nth."),
    Option("--step-on", "METHODS", "Actor methods whose every call is one step, such as train or *update_actor."),
    Option("--workers", "PATTERNS", "Class or actor names to profile, in any letter case. Unset: all."),
    Option("--ranks", "RANKS", "Ranks to profile, such as 0,4-7. Unset: all.", ("PROFILE_RANKS",)),
    Option("--out", "DIR", "The report folder or URL. Unset: a new one in ./raygpu-reports/.", ("PROFILE_SAVE_PATH",)),
    SHARE,
    Option("--discrete", "", "One report for each stage, not one timeline.", ("PROFILE_DISCRETE",)),
    Option(
        "--stage-on", "RULES", "Actor methods that are stages: METHOD or METHOD=STAGE. Unset: verl's and NeMo RL's."
    ),
    Option("--nsys-args", "ARGS", "Further arguments for nsys. They win over raygpu's own."),
    Option("--nsys-ready", "", "Start the workers under an idle nsys, for a later raygpu profile --profile nsys."),
    Option(
        "--contents",
        "LIST",
        "What torch and npu record: cpu, cuda, npu, shapes, memory, stack, module. Unset: the CPU and the device.",
        ("PROFILE_CONTENTS",),
    ),
    Option("--with-stack", "", "Add stack to the contents.", ("TORCH_PROFILER_WITH_STACK",)),
    Option("--warmup-steps", "N", "Steps before a window in which torch's profiler runs and keeps nothing."),
    _schedule("skip-first", "Mini-batches to pass over at the start of a window."),
    _schedule("wait", "Mini-batches to pass over in each cycle."),
    _schedule("warmup", "Mini-batches of warm-up in each cycle."),
    _schedule("active", "Mini-batches to record in each cycle. 0: no schedule, the whole window."),
    _schedule("repeat", "Cycles in each window. 0: until it ends."),
    Option("--torch-args", "JSON", "Further keyword arguments for torch.profiler.profile."),
    Option("--execution-trace", "", "Also write a Chakra execution trace with each torch trace."),
    Option("--detach-cupti", "", "After torch's last window, take CUPTI out of the worker."),
    Option("--memory-max-entries", "N", "Allocator events that a snapshot keeps.", ("TRACE_ALLOC_MAX_ENTRIES",)),
    Option("--memory-stack-depth", "N", "Frames that a snapshot keeps of each stack.", ("STACK_DEPTH",)),
    Option("--npu-level", "LEVEL", "level_none, level0, level1 or level2.", ("PROFILE_LEVEL",)),
    Option("--npu-analysis", "", "Have torch_npu analyse each report in the worker.", ("PROFILE_ANALYSIS",)),
    Option("--rollout", "", "With torch, also run vLLM's and SGLang's own profilers.", ("PROFILE_ROLLOUT",)),
    Option("--rollout-token-start", "N", "The first engine iteration to record.", ("PROFILE_ROLLOUT_TOKEN_START",)),
    Option("--rollout-token-end", "N", "The first engine iteration not to record.", ("PROFILE_ROLLOUT_TOKEN_END",)),
    TIMEOUT,
)


def read_settings(environ: Mapping[str, str], from_flags: Collection[str] = (), file: File = NO_FILE) -> Settings:
    """`from_flags` names the variables that were set from flags, so that an error names what the user typed."""
    given = _given(environ, from_flags, file)
    text = {option.field: value for option, (value, _) in given.items()}
    try:
        devices = _devices(text.pop(DEVICES.field, "keep"))
        timeout = _parsed(TIMEOUT, values.seconds, text)
        hang_after = _parsed(HANG_AFTER, _seconds_or_off, text)
        on_hang = _parsed(ON_HANG, _action, text)
        if hang_after is None and on_hang == "stop":
            raise BadField((HANG_AFTER.field, ON_HANG.field), "with the watch off, no hang can be stopped")
        share = _parsed(SHARE, values.switch, text)
        log_to, notify = _parsed(LOG_TO, results.places, text), _parsed(NOTIFY, results.command, text)
        profile = ProfileConfig.from_json(text)
    except BadField as error:
        origins = [origin for option, (_, origin) in given.items() if option.field in error.fields]
        raise SettingError(f"{' and '.join(origins)}: {error.problem}") from None
    noset = is_on(environ.get(NEMO_KEEP_NOSET))
    return Settings(devices, noset, profile, timeout, hang_after, on_hang, share, log_to, notify)


def explain(
    environ: Mapping[str, str], from_flags: Collection[str] = (), file: File = NO_FILE
) -> list[tuple[Option, str, str]]:
    """Each option, its value as text, and its origin: a flag, a variable, the file or "default"."""
    settings, given = read_settings(environ, from_flags, file), _given(environ, from_flags, file)
    own = {DEVICES: settings.devices.modes, TIMEOUT: f"{settings.shutdown_timeout:g}"}
    own |= {HANG_AFTER: f"{settings.hang_after:g}" if settings.hang_after else "off", ON_HANG: settings.on_hang}
    own |= {SHARE: str(settings.share).lower(), LOG_TO: settings.log_to or "none"}
    own |= {NOTIFY: "set" if settings.notify else "none"}  # the command may hold a key
    return [
        (option, own.get(option) or settings.profile.shown(option.field), given.get(option, ("", "default"))[1])
        for option in OPTIONS
    ]


def variables_for(config: ProfileConfig) -> dict[str, str]:
    """The variables that give `config` to another process."""
    default = ProfileConfig()
    return {
        option.variable: config.text_of(option.field)
        for option in OPTIONS
        if hasattr(default, option.field) and getattr(config, option.field) != getattr(default, option.field)
    }


def variables_from(file: File, environ: Mapping[str, str]) -> dict[str, str]:
    """What the file adds to `environ`, for processes that may not see the file."""
    given = _given(environ, (), file)
    return {option.variable: entry[0] for option, entry in file.items() if given[option] == entry}


def _given(environ: Mapping[str, str], from_flags: Collection[str], file: File) -> dict[Option, tuple[str, str]]:
    """The text and the origin of each option that is set."""
    # Names as generic as STACK_DEPTH may be another program's, so a job that profiles nothing never reads them.
    profiling = not values.is_null(environ.get(PROFILE.variable, "").strip() or file.get(PROFILE, [""])[0])
    given = dict(file)
    for option in OPTIONS:
        if environ.get(option.variable, "").strip():
            by_flag = option.variable in from_flags or option.flag in from_flags
            given[option] = environ[option.variable], option.flag if by_flag else option.variable
        elif option is DEVICES and is_on(environ.get(NEMO_KEEP_NOSET)):
            given[option] = "unmasked", NEMO_KEEP_NOSET
        elif profiling and option.field == "ranks" and _all_ranks(environ):
            given[option] = "all", ALL_RANKS
        elif profiling and (found := [name for name in option.aliases if not values.is_null(environ.get(name))]):
            given[option] = environ[found[0]], found[0]
    return given


def _all_ranks(environ: Mapping[str, str]) -> bool:
    try:
        return not values.is_null(environ.get(ALL_RANKS)) and values.switch(environ[ALL_RANKS])
    except ValueError as error:
        raise SettingError(f"{ALL_RANKS}: {error}") from None


def _devices(text: str) -> EnvPolicy:
    try:
        policy = EnvPolicy(text)
    except SettingError as error:
        raise BadField((DEVICES.field,), describe(error).removeprefix("devices: ")) from None
    if policy.uses("shared"):
        raise BadField((DEVICES.field,), "'shared' needs to know a whole group, so only raygpu.WorkerGroup has it")
    return policy


def _parsed(option: Option, parse: Callable[[Any], T], text: dict[str, str]) -> T:
    """Takes the option out of `text`."""
    try:
        return parse(text.pop(option.field, getattr(Settings, option.field)))
    except ValueError as error:
        raise BadField((option.field,), str(error)) from None


def _action(text: str) -> str:
    try:
        return values.one_of(*ACTIONS)(text)
    except ValueError as error:
        raise ValueError(f"{error} A command to run goes in --notify.") from None


def _seconds_or_off(text: str | float) -> float | None:
    try:
        return None if str(text).strip().lower() in ("off", "false") else values.seconds(text)
    except ValueError as error:
        raise ValueError(str(error).replace("expected", "expected off or")) from None
