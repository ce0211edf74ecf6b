"""The ``eval`` command: scoring saved policies as they would play in Unity."""

import contextlib
import functools
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from unity_rl.errors import InputError, PlayerQuitError, RunError, StoppedError
from unity_rl.files import user_path
from unity_rl.pools.base import EnvPool
from unity_rl.rollout.collector import Controller, TeamSplitter, behavior_of
from unity_rl.rollout.exploration import RandomPolicy
from unity_rl.rollout.transitions import Episode
from unity_rl.runner.context import open_env
from unity_rl.runner.curriculum import describe_lessons, find_lessons, lesson_title
from unity_rl.runner.episodes import EpisodeRunner, count_results, describe, interleave, score_of
from unity_rl.runner.policies import LoadedPolicy, PolicyLoader, reached_lessons
from unity_rl.runner.scores import SceneStatistics, confidence_interval
from unity_rl.settings.loading import load_settings
from unity_rl.settings.parameters import Parameter, samplers_at
from unity_rl.settings.private import LAUNCH_KEYS, trusted_launch
from unity_rl.settings.run import EnvSettings, RunSettings
from unity_rl.storage.folder import is_run
from unity_rl.storage.ranking import ActionChoice
from unity_rl.storage.run_settings import find_run, read_run_config
from unity_rl.types import Spec
from unity_rl.unity.side_channels import SideChannelRouter
from unity_rl.viz.rendering import Renderer, RenderOptions, listen_for_pictures

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 10.0
OVERDUE_DECISIONS = 5000  # after which an episode is taken to have no end


# "auto" is random play against a behaviour's own other team, and otherwise the run's own policies.
Opponent = Literal["auto", "self", "random"] | Mapping[str, LoadedPolicy]


class EvalSource(NamedTuple):
    """The run or the model that is to be scored."""

    folder: Path
    model: Path | None  # if an ONNX file is meant
    checkpoint: str | None
    trained: RunSettings | None  # the settings of its run, if they are known
    as_stored: Mapping[str, Any]  # and as its folder has them


def find_source(run: Path, checkpoint: str | None, overrides: Mapping[str, Any]) -> EvalSource:
    model = run if is_model(run) else None
    folder, checkpoint = (run.parent, checkpoint) if model else find_run(run, checkpoint)
    if model and checkpoint not in (None, "latest"):
        raise InputError(f"--checkpoint chooses within a run folder, and {run} is a model.")
    chosen = {key: overrides[key] for key in LAUNCH_KEYS if key in overrides}
    try:
        config = read_run_config(folder, lambda: load_settings({}, chosen).to_dict())
        trained = load_settings(config)
    except InputError:
        if not model and (folder == run or is_run(folder)):
            raise
        return EvalSource(folder, model, None if model else checkpoint, None, {})  # it is alone
    trained = trained.model_copy(update=trusted_launch(config.as_stored, chosen))
    if checkpoint and is_model(named := user_path(checkpoint)):
        model = named if named.exists() else run / named
    return EvalSource(folder, model, None if model else checkpoint, trained, config.as_stored)


def is_model(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def run_evaluation(
    source: EvalSource,
    settings: EnvSettings,
    *,
    episodes: int,
    actions: ActionChoice | None,
    epsilon: float | None,
    opponent: str | None,
    lessons: Sequence[str],
    inherits_limit: bool,
    rendering: RenderOptions,
    channels: SideChannelRouter,
    keeps_partial: bool = True,
) -> dict[str, Any]:
    """After Ctrl+C, ``keeps_partial`` gives the score so far in place of ``StoppedError``."""
    trained, parameters = source.trained, settings.environment_parameters
    numbers = choose_lessons(source, parameters, lessons)
    is_watched = rendering.render or rendering.video or rendering.frames
    # Teams that were trained together, without self-play, need not be opponents at all.
    default: Opponent = "self" if is_watched or (trained and not trained.has_self_play) else "auto"
    with contextlib.ExitStack() as stack:
        loader = PolicyLoader(stack, settings.seed or 0, settings.renamed_sensors)
        policies = _load_policies(loader, source, actions, epsilon)
        other_teams = default if opponent is None else _load_opponent(loader, opponent)
        sibling = functools.partial(loader.sibling, source.folder)
        limit = trained.max_episode_steps if trained and inherits_limit else None
        draws = rendering.needs_frames(settings)
        pictures = listen_for_pictures(settings, channels) if draws else None
        pool, check_stop = stack.enter_context(open_env(settings, draws=draws, channels=channels))
        renderer = Renderer(rendering, settings, pool, episodes, pictures)
        stack.callback(renderer.close)
        pool.set_parameters(samplers_at(parameters, numbers))
        evaluation = Evaluation(
            policies, other_teams, sibling, episodes, limit, settings, pool, renderer, check_stop
        )
        is_complete = False
        try:
            evaluation.play()
            if other_teams not in ("auto", "self") and not evaluation.has_opponents:
                raise InputError("--opponent needs a scene with two teams, and this has one.")
            renderer.check_has_camera()
            is_complete = evaluation.check_counts()
        except (StoppedError, PlayerQuitError) as stop:
            if not keeps_partial or (isinstance(stop, PlayerQuitError) and not rendering.render):
                raise
            reason = stop if isinstance(stop, StoppedError) else "The game was closed."
            logger.warning("%s The result covers only the episodes that had finished.", reason)
        played = describe_lessons(parameters, numbers)
        return {
            "behaviors": evaluation.results(),
            "parameters": played["values"],
            "lessons": {
                name: {"number": played["lessons"][name], "name": played["names"][name]}
                for name, parameter in parameters.items()
                if parameter.curriculum
            },
            "statistics": evaluation.statistics.values(),
            "complete": is_complete,
            "restarts": pool.restarts,
            "dropped_episodes": evaluation.dropped_episodes,
        }


def _load_policies(
    loader: PolicyLoader, source: EvalSource, actions: ActionChoice | None, epsilon: float | None
) -> Mapping[str, LoadedPolicy]:
    if source.model:
        if epsilon is not None:
            logger.warning("evaluation_epsilon has no effect on an ONNX model.")
        return loader.model(source.model, actions)
    behaviors = source.trained.every_behavior if source.trained else []
    explorations = (getattr(each.algorithm, "exploration", None) for each in behaviors)
    is_greedy = not any(getattr(each, "evaluation_epsilon", 0) for each in explorations)
    return loader.run(source.folder, source.checkpoint, actions, epsilon, is_greedy)


def _load_opponent(loader: PolicyLoader, opponent: str) -> Opponent:
    if opponent.lower() in ("self", "random"):
        return "self" if opponent.lower() == "self" else "random"
    if is_model(path := user_path(opponent)):
        return loader.model(path)
    if path.is_file():
        return loader.checkpoint(path)
    if path.is_dir():
        return loader.run(*find_run(path, None))
    raise InputError(
        f"--opponent is '{opponent}', which does not exist. Give random, self, a run's folder, a "
        "checkpoint or an .onnx file."
    )


class _WrongBehaviorError(Exception):
    """A policy was given to another behaviour before its own appeared."""


@dataclass
class Evaluation:
    """Teams show only once play has begun. If they need an opponent, it then begins again, once
    for each team."""

    policies: Mapping[str, LoadedPolicy]  # by the behaviour that each was trained as
    opponent: Opponent
    sibling: Callable[[str, Spec], LoadedPolicy | None]  # for a behaviour that has none of those
    episode_count: int
    training_episode_limit: int | None  # in case the scene ends no episodes by itself
    settings: EnvSettings
    pool: EnvPool
    renderer: Renderer
    check_stop: Callable[[], None]

    def __post_init__(self) -> None:
        self.dropped_episodes = 0
        self.statistics = SceneStatistics()
        self._limit = self.settings.max_episode_steps
        self._next_report = time.monotonic() + _REPORT_SECONDS
        # These are by the scene's names for its behaviours.
        self._episodes: dict[str, dict[int, list[Episode]]] = defaultdict(dict)
        self._faced_by: dict[int, set[str]] = defaultdict(set)  # by the team that faced them
        self._forget_assignments()

    def _forget_assignments(self) -> None:
        self._scored: dict[str, LoadedPolicy] = {}
        self._controllers: dict[str, Controller | None] = {}
        self._titles: dict[str, str] = {}  # who plays each, in words
        self._remarks: dict[str, tuple[int, str]] = {}  # on that, to log if no opponent takes over
        self._opponent_controllers: dict[str, tuple[str, Controller]] = {}
        self._awaited = dict.fromkeys(self.policies, self.episode_count)

    @property
    def has_opponents(self) -> bool:
        return len(self._teams()) > 1

    def play(self) -> None:
        while not self._play_episodes(self._awaited, None) and not self._needs_opponent():
            pass
        if not self._needs_opponent():
            return
        for team in self._teams():
            counts = {
                name: math.ceil(self.episode_count / len(self._teams(name)))
                for name in self._awaited
                if team in self._teams(name)
            }
            splitter = TeamSplitter(self.pool, lambda name: True)
            splitter.chosen_team = team
            while counts and not self._play_episodes(counts, splitter):
                pass

    def check_counts(self) -> bool:
        """Whether every policy has played all its episodes."""
        counts = {name: sum(map(len, self._episodes[name].values())) for name in self._awaited}
        if not any(counts.values()):
            raise RunError(
                f"No episode of {', '.join(map(repr, counts))} finished, so there is no score. "
                "Check that the scene ends its episodes, or add --set max_episode_steps=1000."
            )
        for name, count in counts.items():
            if name in self._scored and not self._scored[name].is_for(name):
                logger.warning("Played '%s' with the policy of '%s'.", name, *self.policies)
            if name not in self._scored:
                logger.warning("'%s' never appeared in the scene, so it has no score.", name)
            elif count < self.episode_count:
                logger.warning("'%s' left the scene after %d episodes.", name, count)
        return min(counts.values()) >= self.episode_count

    def results(self) -> dict[str, dict[str, Any]]:
        results = {}
        for name, policy in self._scored.items():
            if not (episodes := interleave(self._episodes[name], self.episode_count)):
                continue
            played = {"policy": str(policy.path), "step": policy.step, "actions": policy.actions}
            results[name] = describe(episodes) | _score(episodes) | played
            if self.has_opponents:
                results[name] |= _outcomes(episodes)
                results[name]["teams"] = {
                    str(team): describe(own) | _outcomes(own) | {"opponent": self._faced(team)}
                    for team, own in self._by_team(name, episodes).items()
                }
            teams = self.pool.teams.get(name, {})
            results[name]["rows"] = [_row(each, teams.get(each.stream, 0)) for each in episodes]
        return results

    def _play_episodes(self, counts: Mapping[str, int], splitter: TeamSplitter | None) -> bool:
        """Returns false if it has to begin again, in another way."""
        make_controller = functools.partial(self._controller, splitter)
        runner = EpisodeRunner(self.pool, make_controller, counts, self._limit, splitter)
        is_void = False
        try:
            for _ in runner.exchanges():
                is_void = (not splitter and self._needs_opponent()) or self._needs_limit(runner)
                if is_void:
                    break
                self.renderer.watch(runner.collector.batches)
                if time.monotonic() > self._next_report:
                    self._next_report += _REPORT_SECONDS
                    done = [f"{len(each)} of '{name}'" for name, each in runner.episodes().items()]
                    logger.info("Episodes finished: %s.", ", ".join(done) or "none yet")
                self.check_stop()
        except _WrongBehaviorError:
            is_void = True
            self._forget_assignments()
        finally:
            for tracker in runner.collector.trackers.values():
                self.dropped_episodes += tracker.dropped_episodes
            for name, episodes in () if is_void else runner.episodes().items():
                self._episodes[name] |= self._by_team(name, episodes)
            if not is_void:
                self.statistics.merge(runner.statistics)
        return not is_void

    def _needs_opponent(self) -> bool:
        if self.opponent == "auto":
            return any(len(self._teams(name)) > 1 for name in self._scored)
        return self.opponent != "self" and self.has_opponents

    def _needs_limit(self, runner: EpisodeRunner) -> bool:
        limit = self.training_episode_limit
        if self._limit or not limit or runner.collector.exchanges % 100:
            return False
        longest = max(OVERDUE_DECISIONS, limit)
        for name, tracker in runner.collector.trackers.items():
            if name in self._scored and tracker.slots.lengths.max() > longest:
                self._limit = limit
                logger.info(
                    "An episode of '%s' did not end in %s decisions, so episodes are cut at "
                    "max_episode_steps, %d, as in training.",
                    *(name, f"{longest:,}", limit),
                )
        return bool(self._limit)

    def _controller(
        self, splitter: TeamSplitter | None, side: str, spec: Spec
    ) -> Controller | None:
        name = behavior_of(side)
        if name not in self._controllers:
            self._add_behavior(name, spec)
        plays_on = self.opponent in ("auto", "self") or (splitter and side == name)
        if plays_on and name in self._remarks:
            logger.log(*self._remarks.pop(name))
        if not splitter or side == name:
            return self._controllers[name]
        if name not in self._opponent_controllers:
            self._opponent_controllers[name] = self._choose_opponent(name, spec)
        self._faced_by[splitter.chosen_team or 0].add(self._opponent_controllers[name][0])
        return self._opponent_controllers[name][1]

    def _add_behavior(self, name: str, spec: Spec) -> None:
        policies = self.policies
        if name in policies and name not in self._awaited:  # another, that came first, was given it
            raise _WrongBehaviorError
        sibling = None if name in policies else self.sibling(name, spec)
        # A lone policy, which was trained as another, is not meant for one with its own model.
        has_own = sibling is not None and not any(each.is_for(name) for each in policies.values())
        is_taken = bool(self._scored) or has_own
        if trained_as := _choose(name, self.pool.specs, policies, is_taken):
            self._scored[name] = policies[trained_as]
            self._awaited[name] = self._awaited.pop(trained_as)
        lack = f"There is no policy for '{name}', so its agents"
        if policy := self._scored.get(name) or sibling:
            self._titles[name] = _title(policy.path)
            self._controllers[name] = policy.controller(spec)
            if name not in self._scored:
                self._remarks[name] = logging.INFO, f"'{name}' is played by {policy.path}."
        elif self.has_opponents:  # an opponent that stands still would be no test
            self._remarks[name] = logging.WARNING, f"{lack} act at random."
            self._titles[name], self._controllers[name] = self._random(spec)
        else:
            self._remarks[name] = logging.WARNING, f"{lack} stand idle."
            self._titles[name], self._controllers[name] = "idle agents", None

    def _choose_opponent(self, name: str, spec: Spec) -> tuple[str, Controller]:
        opponent, own = self.opponent, self._controllers[name]
        if isinstance(opponent, str):
            is_own = opponent == "auto" and len(self._teams(name)) == 1
            return (self._titles[name], own) if is_own and own else self._random(spec)
        lone = next(iter(opponent.values())) if len(opponent) == 1 else None
        if (policy := opponent.get(name, lone)) is None or not policy.fits(spec):
            raise InputError(
                f"--opponent has no policy that fits '{name}', which has {spec}. Give a run or a "
                "model that was trained in this scene."
            )
        return str(policy.path), policy.controller(spec)

    def _random(self, spec: Spec) -> tuple[str, Controller]:
        return "random play", Controller(RandomPolicy(spec, self.settings.seed or 0), explore=False)

    def _faced(self, team: int) -> str:
        others = (each for name, each in self._titles.items() if set(self._teams(name)) - {team})
        return " and ".join(sorted(self._faced_by[team] or set(others)))

    def _teams(self, behavior: str | None = None) -> list[int]:
        chosen = (each for name, each in self.pool.teams.items() if behavior in (None, name))
        return sorted({team for each in chosen for team in each.values()})

    def _by_team(self, name: str, episodes: list[Episode]) -> dict[int, list[Episode]]:
        teams = defaultdict(list)
        for episode in episodes:
            teams[self.pool.teams.get(name, {}).get(episode.stream, 0)].append(episode)
        return dict(sorted(teams.items()))


def _score(episodes: list[Episode]) -> dict[str, Any]:
    score = score_of(episodes)
    interval = confidence_interval(score, len({each.game for each in episodes}))
    return {"score": score.mean, "error": score.error, "interval": interval}


def _row(episode: Episode, team: int) -> dict[str, Any]:
    return {
        "worker": episode.worker,
        "agent": episode.agent,
        "team": team,
        "return": episode.total_reward,
        "group_return": episode.total_group_reward if episode.in_group else None,
        "length": episode.length,
        "truncated": episode.truncated,
    }


def _outcomes(episodes: list[Episode]) -> dict[str, float]:
    counts = count_results(episodes)
    return {**counts, "win_rate": counts["wins"] / max(sum(counts.values()), 1)}


def _title(path: Path) -> str:
    return path.name if path.suffix != ".pt" else f"{path.parent.name}/{path.name}"


def _choose(
    name: str, scene: dict[str, Spec], policies: Mapping[str, LoadedPolicy], is_taken: bool
) -> str | None:
    """Which policy plays a behaviour: that of its name, or else a lone one, if it is the first
    behaviour that this fits."""
    chosen = name
    if name not in policies:
        if is_taken or policies.keys() & scene.keys():
            return None
        if len(policies) > 1:
            raise InputError(
                f"The scene has the behaviour '{name}', and the run has policies only for "
                f"{', '.join(map(repr, policies))}. Use the environment that it was trained on."
            )
        ((chosen, policy),) = policies.items()
        fitting = [each for each, spec in scene.items() if policy.fits(spec)]
        fitting.sort(key=lambda each: not policy.is_for(each))
        if fitting and fitting[0] != name:
            return None
    if not policies[chosen].fits(scene[name]):
        raise InputError(
            f"The policy of '{chosen}' was trained with {policies[chosen].made_for}, but '{name}' "
            f"in this environment has {scene[name]}. Use the environment that it was trained on."
        )
    return chosen


def choose_lessons(
    source: EvalSource, parameters: Mapping[str, Parameter], wanted: Sequence[str]
) -> dict[str, int]:
    """Those that the run reached, whichever of its policies plays, so that all can be compared."""
    curricula = {name: each for name, each in parameters.items() if each.curriculum}
    numbers = {name: len(each.lessons) - 1 for name, each in curricula.items()}
    if (
        curricula
        and source.trained
        and (state := reached_lessons(source.folder, source.trained.environment_parameters))
    ):
        known = {name: each for name, each in curricula.items() if name in state["lessons"]}
        numbers |= find_lessons(known, state)
    for text in wanted:
        if not curricula:
            raise InputError(
                "--lesson needs a curriculum, and none is known here. Set the parameter itself, "
                "as in --set environment_parameters.NAME=2."
            )
        name, _, lesson = text.partition("=")
        if name.strip() in curricula and lesson:
            meant = {name.strip(): curricula[name.strip()]}
        else:
            meant, lesson = curricula, text
        found = {name: _lesson_number(each, lesson.strip()) for name, each in meant.items()}
        if all(number is None for number in found.values()):
            listed = "; ".join(
                f"'{name}' has "
                + ", ".join(lesson_title(each, n) for n in range(len(each.lessons)))
                for name, each in curricula.items()
            )
            raise InputError(
                f"There is no lesson '{text}': {listed}. Give a number, a name or last, alone "
                "or as PARAMETER=LESSON."
            )
        numbers |= {name: number for name, number in found.items() if number is not None}
    return numbers


def _lesson_number(parameter: Parameter, text: str) -> int | None:
    names = [lesson.name.casefold() for lesson in parameter.lessons]
    if text in map(str, range(len(names))):
        return int(text)
    if text and text.casefold() in names:
        return names.index(text.casefold())
    return len(names) - 1 if text.lower() == "last" else None
