"""What the user asked for, as frozen values. `options.py` reads them from flags and variables."""

from __future__ import annotations

from dataclasses import dataclass, field

from raygpu.runtime.config.patterns import matches
from raygpu.runtime.config.profile_config import ProfileConfig
from raygpu.runtime.errors import SettingError
from raygpu.runtime.wording import did_you_mean

MODES = ("keep", "auto", "masked", "unmasked", "shared")
NOSET = "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"
NEMO_KEEP_NOSET = "NEMO_RL_KEEP_RAY_NOSET_CVD"


def is_on(value: str | None) -> bool:
    return (value or "").strip().lower() not in ("", "0", "false", "no", "off")


@dataclass(frozen=True)
class EnvPolicy:
    """Which GPUs a worker sees: one mode, or modes by class as in `EnvPolicy("unmasked,*Vllm*=masked")`.

    A pattern is matched against the class name and the actor name, and the first that fits wins.
    """

    modes: str = "auto"

    def __post_init__(self) -> None:
        self._rules()

    def mode_for(self, *names: str | None) -> str:
        rules = self._rules()
        by_pattern = (mode for pattern, mode in rules if pattern and matches([pattern], names))
        return next(by_pattern, dict(rules).get(None, "keep"))

    def uses(self, mode: str) -> bool:
        return any(mode == used for _, used in self._rules())

    def _rules(self) -> list[tuple[str | None, str]]:
        if not isinstance(self.modes, str):
            raise SettingError(f"devices: expected text such as 'unmasked', got {self.modes!r}")
        rules: list[tuple[str | None, str]] = []
        for item in filter(None, map(str.strip, self.modes.split(","))):
            pattern, equals, mode = (part.strip() for part in item.rpartition("="))
            mode = mode.lower()
            if mode not in MODES:
                hint = did_you_mean(mode, MODES) or f" The modes are {', '.join(MODES)}."
                raise SettingError(f"devices: {mode!r} in {self.modes!r} is not a mode.{hint}")
            if equals and not pattern:
                raise SettingError(f"devices: {item!r} has no pattern before '='")
            if not equals and any(earlier is None and used != mode for earlier, used in rules):
                raise SettingError(f"devices: {self.modes!r} has two default modes; write PATTERN=MODE for one")
            rules.append((pattern or None, mode))
        if not rules:
            raise SettingError(f"devices: no mode given. The modes are {', '.join(MODES)}.")
        return rules


KEEP = EnvPolicy("keep")


@dataclass(frozen=True)
class Settings:
    devices: EnvPolicy = KEEP
    export_noset: bool = False  # unmasked workers also get NOSET=1 in their environment
    profile: ProfileConfig = field(default_factory=ProfileConfig)
    shutdown_timeout: float = 60.0  # seconds without visible progress
    hang_after: float | None = 120.0  # None: no watch
    on_hang: str = "report"
    share: bool = False
    log_to: str = ""
    notify: str = field(default="", repr=False)  # may hold a key, so it stays in the driver
