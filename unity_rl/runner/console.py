"""What a run prints: its progress, and where its time went."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Protocol, Self

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from unity_rl.files import printable
from unity_rl.settings.algorithms import OffPolicySettings
from unity_rl.settings.run import RunSettings

_BAR_SECONDS = 0.25
_LINE_SECONDS = 10.0
_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {n:,}/{total:,}{postfix}"
_ENDLESS_FORMAT = "{desc} {n:,}{postfix}"
# The parts of a run's time, by their keys in summary.json.
_ALWAYS_SHOWN = {
    "players": "waiting for the game",
    "bridge": "passing observations and actions",
    "policy": "choosing actions",
    "learning": "learning",
}
_PARTS = _ALWAYS_SHOWN | {"saving": "saving and logging", "evaluation": "evaluating"}


class Standing(Protocol):
    steps: int
    max_steps: int | None
    lines: list[str]  # that have yet to be shown

    @property
    def mean_return(self) -> float | None: ...

    @property
    def seconds_left(self) -> float | None: ...

    @property
    def lessons(self) -> str: ...

    @property
    def elo(self) -> float | None: ...


class Progress:
    def __init__(
        self, behaviors: Mapping[str, Standing], enabled: bool, is_like_mlagents: bool
    ) -> None:
        self._is_like_mlagents = is_like_mlagents
        self._behaviors = behaviors
        self._enabled = enabled and sys.stdout is not None
        self._use_bars = self._enabled and sys.stdout.isatty()
        self._bars: dict[str, tqdm] = {}
        self._marks: dict[str, tuple[float, int]] = {}  # the time and steps when last shown
        self._rates: dict[str, float] = {}
        self._next_time = 0.0
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        logger = logging.getLogger("unity_rl")
        if self._use_bars and logger.handlers:
            self._cleanup.enter_context(logging_redirect_tqdm([logger]))
        return self

    def __exit__(self, *exception: object) -> None:
        self._show()
        with contextlib.suppress(OSError):
            self._cleanup.close()

    def refresh(self) -> None:
        for standing in self._behaviors.values():
            while standing.lines:
                self._print(standing.lines.pop(0))
        if time.monotonic() >= self._next_time:
            self._show()

    def _print(self, line: str) -> None:
        if self._enabled:
            with contextlib.suppress(OSError):
                tqdm.write(printable(line), sys.stdout)
                sys.stdout.flush()

    def _show(self) -> None:
        now = time.monotonic()
        self._next_time = now + (_BAR_SECONDS if self._use_bars else _LINE_SECONDS)
        try:
            for name, standing in (
                self._behaviors.items() if self._enabled and not self._is_like_mlagents else ()
            ):
                then, steps_then = self._marks.get(name, (now, standing.steps))
                self._marks[name] = now, standing.steps
                if now > then and standing.steps > steps_then:
                    self._show_one(name, standing, (standing.steps - steps_then) / (now - then))
        except OSError:  # a closed pipe or terminal is no reason to lose the run
            self._enabled = False

    def _show_one(self, name: str, standing: Standing, rate: float) -> None:
        score = standing.mean_return
        left, elo = standing.seconds_left, standing.elo
        facts = [
            "" if left is None else f"{tqdm.format_interval(left)} left",
            "no episode has ended yet" if score is None else f"mean return {score:.2f}",
            "" if elo is None else f"Elo {elo:.0f}",
            standing.lessons,
        ]
        status = printable(", ".join(filter(None, facts)))
        if not self._use_bars:
            total = f" of {standing.max_steps:,}" if standing.max_steps else ""
            print(
                f"{printable(name)}: step {standing.steps:,}{total}, {status}, {rate:,.0f} steps/s",
                flush=True,
            )
            return
        if name not in self._bars:
            self._bars[name] = tqdm(
                desc=printable(name),
                total=standing.max_steps,
                bar_format=_BAR_FORMAT if standing.max_steps else _ENDLESS_FORMAT,
                dynamic_ncols=True,
                file=sys.stdout,
            )
            self._cleanup.callback(self._bars[name].close)
        self._rates[name] = rate = 0.8 * self._rates.get(name, rate) + 0.2 * rate
        self._bars[name].n = min(standing.steps, standing.max_steps or standing.steps)
        self._bars[name].set_postfix_str(f"{status}, {rate:,.0f} steps/s")


_ADVICE_UNDER_RAY = {
    "players": "raise --num-envs, and add nodes for them",
    "bridge": "raise ray.batch_exchanges or ray.players_per_actor",
    "policy": "raise ray.batch_exchanges or ray.players_per_actor",
}


class Stopwatch:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(_PARTS, 0.0)

    def add(self, seconds: Mapping[str, float]) -> None:
        for part, duration in seconds.items():
            self.seconds[part] += duration

    @contextlib.contextmanager
    def timing(self, part: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[part] += time.perf_counter() - started


def describe_time(
    seconds: Mapping[str, float], settings: RunSettings, uses_ray: bool = False
) -> str:
    total = sum(seconds.values())
    shares = [
        f"{duration / total:.0%} {_PARTS[part]}"
        for part, duration in seconds.items()
        if part in _ALWAYS_SHOWN or duration >= 0.01 * total
    ]
    largest = max(seconds, key=seconds.__getitem__)
    advice = _advice(largest, settings)
    if uses_ray and largest in _ADVICE_UNDER_RAY:
        advice = _ADVICE_UNDER_RAY[largest]
    return f"Time spent: {', '.join(shares)}. To go faster, {advice}."


def _advice(part: str, settings: RunSettings) -> str:
    if part == "learning":
        if isinstance(settings.algorithm, OffPolicySettings):
            return "raise algorithm.steps_per_update or lower algorithm.hidden_sizes"
        return "lower algorithm.actor_epochs and critic_epochs, or algorithm.hidden_sizes"
    if (
        part == "players"
        and settings.kind != "gym"
        and settings.worker_count > 1
        and settings.lockstep
    ):
        return "set lockstep to false, or raise --num-envs while cores are free"
    if part == "players":
        return {
            "build": "raise --num-envs while cores are free, or engine.time_scale",
            "standin": "raise --num-envs while cores are free",
            "editor": "train a build with --num-envs, or raise engine.time_scale",
            "gym": "speed up the environment's step, which runs in the trainer's process",
        }[settings.kind]
    more_agents = "raise --num-envs" if settings.kind == "gym" else "put more agents in the scene"
    return {
        "bridge": f"{more_agents}, or make the observations smaller",
        "policy": f"{more_agents}, or lower algorithm.hidden_sizes",
        "saving": "raise checkpoint_interval and log_interval, or set save_replay to false",
        "evaluation": "raise evaluation.interval or lower evaluation.episodes",
    }[part]
