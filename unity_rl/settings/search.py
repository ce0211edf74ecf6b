"""Which settings ``tune`` varies, over which values, and how they are put into a config."""

import copy
import math
import re
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from unity_rl.errors import InputError
from unity_rl.settings.loading import LoadedConfig, parse_assignment
from unity_rl.settings.mlagents.names import OF_A_BEHAVIOR
from unity_rl.settings.run import BehaviorSettings, RunSettings

_ON_POLICY = ("ppo", "poca")
_OFF_POLICY = ("sac", "softq", "ddpg", "td3", "dqn", "cacla")
_WITH_CRITIC_RATE = (*_ON_POLICY, "ddpg", "td3", "cacla")
_ALL = (*_ON_POLICY, *_OFF_POLICY, "auto")
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


class Range(NamedTuple):
    """Searched on a logarithmic scale if it spans a factor of ten, and in whole numbers if both
    ends are."""

    low: float
    high: float


class Dimension(NamedTuple):
    key: str  # in the config's own format, within a behaviour
    values: Range | tuple[Any, ...]
    usual: Any = None  # which the search tries first
    algorithms: tuple[str, ...] = _ALL
    followers: tuple[str, ...] = ()  # keys that get the same value


_GAMMAS = (0.9, 0.95, 0.98, 0.99, 0.995)
_RATES = Range(1e-4, 5e-3)
_ROLLOUTS = (1024, 2048, 4096, 8192, 16384)
_ENTROPY_WEIGHTS = Range(1e-4, 3e-2)
_OURS = [
    Dimension("algorithm.learning_rate", _RATES, 1e-3),
    Dimension("algorithm.critic_learning_rate", _RATES, 2e-3, _WITH_CRITIC_RATE),
    Dimension("algorithm.gamma", _GAMMAS, 0.99),
    Dimension("algorithm.hidden_sizes", ([64, 64], [128, 128], [256, 256]), [128, 128]),
    Dimension("algorithm.batch_size", (64, 128, 256, 512), 256),
    Dimension("algorithm.rollout_size", _ROLLOUTS, 2048, _ON_POLICY),
    Dimension("algorithm.entropy_weight", _ENTROPY_WEIGHTS, 3e-3, _ON_POLICY),
    Dimension("algorithm.clip", Range(0.1, 0.3), 0.2, _ON_POLICY),
    Dimension("algorithm.gae_lambda", Range(0.85, 0.98), 0.95, _ON_POLICY),
    Dimension("algorithm.actor_epochs", Range(2, 8), 4, _ON_POLICY, ("algorithm.critic_epochs",)),
    Dimension("algorithm.steps_per_update", Range(2, 64), 10, _OFF_POLICY),
    Dimension("algorithm.tau", Range(0.005, 0.1), 0.03, _OFF_POLICY),
    Dimension("algorithm.n_step", Range(1, 5), 3, _OFF_POLICY),
]
_THEIRS = [
    Dimension("hyperparameters.learning_rate", _RATES, 1e-3),
    Dimension("reward_signals.extrinsic.gamma", _GAMMAS, 0.99),
    Dimension("network_settings.hidden_units", (64, 128, 256), 128),
    Dimension("network_settings.num_layers", Range(1, 3), 2),
    Dimension("network_settings.normalize", (True, False), True),
    Dimension("hyperparameters.batch_size", (64, 128, 256, 512), 256),
    Dimension("hyperparameters.buffer_size", _ROLLOUTS, 2048, _ON_POLICY),
    Dimension("hyperparameters.beta", _ENTROPY_WEIGHTS, 3e-3, _ON_POLICY),
    Dimension("hyperparameters.epsilon", Range(0.1, 0.3), 0.2, _ON_POLICY),
    Dimension("hyperparameters.lambd", Range(0.85, 0.98), 0.95, _ON_POLICY),
    Dimension("hyperparameters.num_epoch", Range(2, 8), 4, _ON_POLICY),
    Dimension("time_horizon", (32, 128, 1000), 128, _ON_POLICY),
    Dimension("hyperparameters.steps_per_update", Range(2, 64), 10, _OFF_POLICY),
    Dimension("hyperparameters.tau", Range(0.005, 0.1), 0.02, _OFF_POLICY),
    Dimension("hyperparameters.init_entcoef", Range(0.01, 1.0), 0.05, _OFF_POLICY),
]
_SHAPES = ("algorithm.hidden_sizes", "algorithm.normalize_observations")


class SearchSpace:
    def __init__(
        self,
        config: LoadedConfig,
        settings: RunSettings,
        chosen: Sequence[str],
        overridden: Sequence[str],
    ) -> None:
        """``chosen`` are the values of ``--search``, which replace the usual space."""
        self._file, self._settings = config.mlagents_file, settings
        learning = [own for _, own in self._behaviors(config.document.data)]
        names = {own.algorithm.name for own in learning}
        if unknown := names - set(_ALL):
            raise InputError(f"tune knows only the built-in algorithms, and not '{min(unknown)}'.")
        fixed = {name for key in overridden for name in _our_names(key)}
        if "algorithm.name" in fixed:
            raise InputError("tune writes your config again, so choose the algorithm there.")
        self._names = names
        self.dimensions = list(map(_parse_dimension, chosen))
        for each in (each for each in self.dimensions if fixed & _our_names(each.key)):
            raise InputError(f"'{each.key}' is given to both --set and --search. Choose one.")
        if any(own.initialize_from for own in learning):  # whose weights must still fit
            fixed |= set(_SHAPES)
        self.dimensions = self.dimensions or [
            each
            for each in (_THEIRS if self._file else _OURS)
            if names & set(each.algorithms) and not fixed & _our_names(each.key)
            # A file without that section would gain the scene's rewards by it.
            if "extrinsic" not in each.key or all(own.algorithm.reward_scale for own in learning)
        ]

    def apply(self, data: MutableMapping[str, Any], values: Mapping[str, Any]) -> None:
        """Give every behaviour that learns these values, by their keys."""
        for section, own in self._behaviors(data):
            for each in (each for each in self.dimensions if each.key in values):
                # In their files, behaviours inherit the defaults whatever their trainer_type.
                is_inherited = self._file and own is self._settings
                if (self._names if is_inherited else {own.algorithm.name}) <= set(each.algorithms):
                    for key in (each.key, *each.followers):
                        self._assign(section, key, values[each.key])

    def _assign(self, section: Any, key: str, value: Any) -> None:
        *parents, last = key.split(".")
        if self._file and self._file.is_flat and parents[:1] != ["reward_signals"]:
            parents = []
        for name in parents:
            if not isinstance(section.get(name), MutableMapping):
                section[name] = {}
            section = section[name]
        section[last] = copy.copy(value)  # or YAML would write a list once, with aliases

    def _behaviors(self, data: Any) -> Iterator[tuple[Any, BehaviorSettings]]:
        """The sections of the config that hold a learning behaviour's settings."""
        if self._file and self._file.is_flat:
            parents = [(data, name) for name in data]
        elif self._file:
            parents = [(data, "default_settings")] if data.get("default_settings") else []
            parents += ((data["behaviors"], name) for name in data.get("behaviors") or ())
        else:
            parents = [({"": data}, "")]
            parents += ((data["per_behavior"], name) for name in data.get("per_behavior") or ())
        for parent, name in parents:
            own = self._settings.per_behavior.get(str(name), self._settings)
            if not own.is_frozen:
                parent[name] = parent[name] or {}
                yield parent[name], own


def _our_names(key: str) -> set[str]:
    """What that key sets, in either format and for any behaviour."""
    endings = (key.split(".", skipped)[-1] for skipped in range(key.count(".") + 1))
    return {name for each in endings for name in OF_A_BEHAVIOR.get(each, (each,)) if "." in name}


def _parse_dimension(text: str) -> Dimension:
    key, _, given = (part.strip() for part in text.partition("="))
    low, is_range, high = given.partition("..")
    if key and is_range:
        ends = typed(low.strip()), typed(high.strip())
        if all(type(each) in (int, float) for each in ends) and ends[0] < ends[1]:
            return Dimension(key, Range(*ends))
    elif key and given and len(choices := parse_assignment(f"{key}=[{given}]")[1]) > 1:
        return Dimension(key, tuple(map(typed, choices)))
    raise InputError(
        "--search takes KEY=LOW..HIGH or KEY=FIRST,SECOND, such as algorithm.gamma=0.9..0.999 or "
        f"algorithm.batch_size=64,256, and not '{text}'."
    )


def typed(value: Any) -> Any:
    """Our YAML reader leaves values as text, which would be written to the file in quotes."""
    if isinstance(value, dict):
        return {key: typed(each) for key, each in value.items()}
    if not isinstance(value, str):
        return list(map(typed, value)) if isinstance(value, list) else value
    if re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,2})?", value, re.IGNORECASE):
        return int(value) if value.lstrip("+-").isdecimal() else float(value)
    return {"true": True, "false": False}.get(value.lower(), value)


def parse_duration(given: str | float, flag: str) -> float:
    """Seconds, from a number of them or from a text such as 90s, 20min or 1h30m."""
    text = str(given).lower().replace(" ", "")
    part = r"(\d+\.?\d*|\.\d+)(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?)"
    seconds = given if isinstance(given, int | float) else 0
    if re.fullmatch(f"(?:{part})+", text):
        seconds = sum(float(n) * _SECONDS_IN[unit[0]] for n, unit in re.findall(part, text))
    if not 0 < seconds < math.inf:
        raise InputError(f"{flag} is '{given}'. Give a time with its unit, such as 90s, 20m or 1h.")
    return seconds
