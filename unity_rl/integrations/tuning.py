"""The ``tune`` command: a search with Optuna, a check of its winner, and the file for it.

Trials run in other processes, and perhaps on other machines. Only this one knows Optuna, and each
trial is told at its start which scores would prune it. All that has ended is in ``tuning.json``,
from which the study is made again after a kill.
"""

import contextlib
import copy
import functools
import hashlib
import io
import itertools
import json
import logging
import math
import re
import secrets
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import optuna
import ruamel.yaml
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import TrialState
from pydantic import BaseModel

from unity_rl import windows
from unity_rl.distributed.trials import Job, LocalTrials, RayTrials
from unity_rl.errors import IS_COMMAND_LINE, InputError, RunError, StoppedError
from unity_rl.files import decode, user_path
from unity_rl.pools.fingerprint import game_fingerprint
from unity_rl.pools.opening import player_program
from unity_rl.runner.context import deferred_signals
from unity_rl.runner.hardware import usable_cores
from unity_rl.runner.launch import run_by_id
from unity_rl.settings.loading import (
    PRESET,
    LoadedConfig,
    load_settings,
    newer_format,
    read_quietly,
)
from unity_rl.settings.run import BehaviorSettings, RunSettings
from unity_rl.settings.search import Dimension, Range, SearchSpace, typed
from unity_rl.storage.folder import LOCK, RunFolder, write_bytes

FORMAT_VERSION = 1
STATE = "tuning.json"
CHECK_SEEDS = 3
_STAGES = 4
_TRIALS_IN_BUDGET = 30  # for each that runs at once, if none were pruned
_LEAST_TRIAL_SECONDS = 4.0
_LEAST_TO_COMPARE = 3  # earlier trials, before any is pruned
_RANDOM_TRIALS = 8
_MOST_FAILURES_IN_A_ROW = 5
_MOST_PARALLEL = 16  # by default
_USUAL_LAUNCH_SECONDS = 5.0

_Recorder = Callable[[Mapping[str, Any], float], None]  # of a job's result and its seconds
_Task = tuple[Job, _Recorder]

logger = logging.getLogger(__name__)


class Trial(BaseModel):
    values: dict[str, Any]  # by key; none for the config as it is
    state: Literal["complete", "pruned", "failed"] = "failed"
    stages: list[float | None] = []  # its scores at equal times
    score: float | None = None
    seconds: float = 0.0  # with its launch

    @property
    def objective(self) -> float:
        """Of two trials that end with the same score, the one that learned sooner wins."""
        earlier = statistics.fmean([each for each in self.stages if each is not None] or [0])
        return (self.score or 0) + 1e-6 * math.atan(earlier)


class Check(BaseModel):
    trial: int
    seed: int
    score: float | None  # None if it failed


class State(BaseModel):
    format_version: int = FORMAT_VERSION
    fingerprint: str  # of the config, the space and the game
    seed: int
    trial_seconds: float
    seconds: float = 0.0  # of the budget that are spent
    trials: list[Trial] = []
    checks: list[Check] = []


class TuneOptions(NamedTuple):
    budget: float
    trial_seconds: float | None
    parallel: int | None
    search: Sequence[str]
    ray: str | None
    resume: bool
    force: bool
    out: Path | None


def run_tuning(
    config: LoadedConfig, overrides: Mapping[str, Any], options: TuneOptions
) -> dict[str, Any]:
    settings = load_settings(config, overrides)
    if settings.kind == "editor":
        raise InputError("tune launches the game many times, so it needs a build. Add --env.")
    if overrides.get(PRESET):  # it would replace the values that are tried
        raise InputError("tune writes your config again, so give the preset as the config.")
    player_program(settings)
    space = SearchSpace(config, settings, options.search, list(overrides))
    run_id = overrides.get("run_id") and settings.run_id
    folder = user_path(settings.results_dir) / (run_id or f"{config.default_run_id}-tuning")
    out = (options.out or folder / f"{config.default_run_id}-tuned.yaml").absolute()
    if out.suffix.lower() not in (".yaml", ".yml") or _is_same(out, config.path):
        raise InputError(f"--out is {out}. Give a new file whose name ends with .yaml.")
    text = decode(config.path.read_bytes()) if config.path else None
    search = _Search(config, settings, overrides, space, folder / STATE)
    search.refuse_bad_space()
    _check_folder(folder, options)

    with contextlib.ExitStack() as stack:
        check_stop = stack.enter_context(deferred_signals())
        stack.enter_context(RunFolder(folder).locked())
        stack.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        players = 0 if settings.kind == "gym" else settings.worker_count
        cores = usable_cores()
        trials: LocalTrials | RayTrials = LocalTrials()
        room = min(max(1, cores // (1 + players)), _MOST_PARALLEL)
        if options.ray is not None:
            cpus = 1 + players * settings.ray.cpus_per_player
            local_cpus = math.ceil((options.parallel or room) * cpus - 1e-9)
            trials = RayTrials(options.ray, settings, cpus, local_cpus, check_stop)
            room = trials.room
        stack.callback(trials.close)
        parallel = options.parallel or room
        if options.ray is not None and parallel > room:
            logger.warning("The cluster has room for only %d trials at once.", room)
            parallel = room
        search.open(options, parallel)
        try:
            search.run(trials, options.budget, parallel, check_stop)
        except StoppedError as stop:
            logger.info("%s To go on, give the same command with --resume.", stop)
            return search.result() | {"status": "stopped", "config": None}
        finally:
            search.save()
    result = search.result()
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(out, _edited(text, config, space, result["values"]).encode())
    except OSError as error:
        problem = windows.explained(error, "Choose another --out, and add --resume.")
        raise RunError(f"Cannot write {out}: {problem}") from error
    return result | {"status": "finished", "config": str(out)}


class _Search:
    def __init__(
        self,
        config: LoadedConfig,
        settings: RunSettings,
        overrides: Mapping[str, Any],
        space: SearchSpace,
        path: Path,
    ) -> None:
        self._config, self._settings, self._space, self._path = config, settings, space, path
        own = ("seed", "run_id", "results_dir")
        self._overrides = {key: value for key, value in overrides.items() if key not in own}
        if settings.kind == "build":
            self._overrides["env"] = str(user_path(str(settings.env)).absolute())
        self._distributions = {each.key: _distribution(each) for each in space.dimensions}
        self._usual = {each.key: each.usual for each in space.dimensions if each.usual is not None}
        self._warned: set[tuple[str, str]] = set()
        self._failures = 0

    def refuse_bad_space(self) -> None:
        """A misspelt key, or an end of a range that is not allowed, would fail in every trial."""
        fields = set(BehaviorSettings.model_fields)
        for each in (each for each in self._space.dimensions if each.key not in self._usual):
            tried = (self._settings_with({each.key: value}).every_behavior for value in each.values)
            first, *others = ([own.model_dump(include=fields) for own in one] for one in tried)
            if all(other == first for other in others):
                raise InputError(
                    f"--search {each.key} changes no setting of a behaviour's learning."
                )

    def open(self, options: TuneOptions, parallel: int) -> None:
        described = self._config.document.data, self._space.dimensions, self._overrides
        text = json.dumps([*described, game_fingerprint(self._settings)], default=str)
        fingerprint = hashlib.sha256(text.encode()).hexdigest()
        if options.resume:
            self.state = _read_state(self._path)
            given = options.trial_seconds, self._settings.seed
            stored = self.state.trial_seconds, self.state.seed
            is_changed = any(a not in (None, b) for a, b in zip(given, stored, strict=True))
            if is_changed or self.state.fingerprint != fingerprint:
                raise InputError(
                    f"The search in {self._path.parent} had another config, game or flags, so its "
                    "scores cannot be compared. Give the same ones, of which only --budget, "
                    "--parallel and --ray may change, or start afresh with --force."
                )
        else:
            seconds = max(options.budget * parallel / _TRIALS_IN_BUDGET, _LEAST_TRIAL_SECONDS)
            seed = self._settings.seed
            self.state = State(
                fingerprint=fingerprint,
                seed=secrets.randbelow(1_000_000) if seed is None else seed,
                trial_seconds=options.trial_seconds or seconds,
            )
        self._started = time.monotonic() - self.state.seconds
        sampler = optuna.samplers.TPESampler(
            seed=self.state.seed + len(self.state.trials), n_startup_trials=_RANDOM_TRIALS
        )
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        self._at_random = optuna.create_study(
            sampler=optuna.samplers.RandomSampler(self.state.seed)
        )
        for trial in self.state.trials:
            self._tell(trial)
        self.save()

    def run(
        self,
        trials: LocalTrials | RayTrials,
        budget: float,
        parallel: int,
        check_stop: Callable[[], None],
    ) -> None:
        state = self.state
        logger.info(
            "Tuning %s. Each trial trains for %.0f s, and %d run at once. %d have ended so far.",
            *(", ".join(self._distributions), state.trial_seconds, parallel, len(state.trials)),
        )

        def run_all(tasks: Iterator[_Task]) -> None:
            running: dict[int, tuple[_Recorder, float]] = {}
            for number in itertools.count():
                if len(running) < parallel and (task := next(tasks, None)):
                    job, record = task
                    running[number] = record, time.monotonic()
                    trials.submit(number, self._job(parallel) | job)
                elif not running:
                    return
                elif ended := trials.receive():
                    check_stop()  # a signal to all processes fails the trials too
                    record, started = running.pop(ended[0])
                    record(ended[1], time.monotonic() - started)
                    self.save()
                check_stop()

        run_all(self._trials(budget, parallel))
        if self._best() is None:
            raise RunError(
                f"No trial finished an episode in its {state.trial_seconds:.0f} s. Check that the "
                "game ends its episodes, raise --trial-time or --budget, and add --force."
            )
        run_all(self._checks())

    def save(self) -> None:
        self.state.seconds = time.monotonic() - self._started
        try:
            write_bytes(self._path, self.state.model_dump_json(indent=2).encode() + b"\n")
        except OSError as error:
            logger.warning("Cannot write %s: %s", self._path, windows.explained(error))

    def result(self) -> dict[str, Any]:
        best, trials = self._best(), self.state.trials

        def checked(number: int | None) -> list[float | None]:
            return [each.score for each in self.state.checks if each.trial == number]

        own, original = checked(best), checked(self._original())
        medians = (
            statistics.median(-1e300 if score is None else score for score in each or [None])
            for each in (own, original)
        )
        return {
            "folder": str(self._path.parent.absolute()),
            "seconds": round(self.state.seconds, 1),
            "trial_seconds": self.state.trial_seconds,
            "trials": [each.model_dump() for each in trials],
            "values": {} if best is None else trials[best].values,
            "checked": {"tuned": own, "original": original},
            "is_better": next(medians) > next(medians),
        }

    def _trials(self, budget: float, parallel: int) -> Iterator[_Task]:
        """The config as it is, the usual values, and then what Optuna suggests."""
        state = self.state
        first = [{}, self._usual] if self._usual else [{}]
        tried = [each.values for each in state.trials]
        waiting = [each for each in first if each not in tried]
        owed = 2 - len(state.trials)  # one besides the config's own runs on any budget
        while True:
            whole = [each.seconds for each in state.trials if each.state == "complete"]
            each_takes = statistics.median(whole or [state.trial_seconds + _USUAL_LAUNCH_SECONDS])
            for_checks = math.ceil(2 * CHECK_SEEDS / parallel) * 1.1 * each_takes
            has_time = time.monotonic() - self._started + each_takes + for_checks <= budget
            if not (waiting or has_time or owed > 0):
                return
            owed -= 1
            if (values := waiting.pop(0) if waiting else self._suggest(tried)) is None:
                return
            tried.append(values)
            # The config as it is must be known whole, to be compared with.
            thresholds = [self._threshold(stage) if values else None for stage in range(_STAGES)]
            job = {"config": self._data_with(values), "seed": state.seed, "thresholds": thresholds}
            yield job, functools.partial(self._record, Trial(values=values))

    def _checks(self) -> Iterator[_Task]:
        """The best of many scores is partly luck, so it is trained again on other seeds."""
        state, numbers = self.state, dict.fromkeys([self._best(), self._original()])
        logger.info("Checking the best settings and your own on %d fresh seeds.", CHECK_SEEDS)
        for seed in ((state.seed + 1000 * n) % 2**31 for n in range(1, CHECK_SEEDS + 1)):
            for number in (each for each in numbers if each is not None):
                if any((each.trial, each.seed) == (number, seed) for each in state.checks):
                    continue
                config = self._data_with(state.trials[number].values)
                record = functools.partial(self._record_check, number, seed)
                yield {"config": config, "seed": seed}, record

    def _job(self, parallel: int) -> Job:
        quick: dict[str, Any] = {
            "final_evaluation_seconds": 0,
            "save_replay": False,
            "base_port": None,
        }
        quick |= {"threads": 1} if parallel > 1 else {}
        return {
            "overrides": quick | self._overrides | _sources_by_path(self._settings),
            "seconds": self.state.trial_seconds,
            "thresholds": [None] * _STAGES,
            "folder": str(Path.cwd()),
            "is_command_line": IS_COMMAND_LINE.get(),
        }

    def _suggest(self, tried: list[dict[str, Any]]) -> dict[str, Any] | None:
        """New values that go together, unlike a batch above its rollout. None if none are left."""
        for attempt in range(200):
            study = self._study if attempt < 5 else self._at_random
            asked = study.ask(self._distributions)
            study.tell(asked, state=TrialState.FAIL)  # Optuna ignores it, and _tell adds its result
            values = {e.key: _value(e, asked.params[e.key]) for e in self._space.dimensions}
            with contextlib.suppress(InputError):
                if values not in tried and self._settings_with(values):
                    return values
        return None

    def _threshold(self, stage: int) -> float | None:
        """The median of the earlier trials at that stage."""
        scores = [each.stages[stage] for each in self.state.trials if len(each.stages) > stage]
        known = [each for each in scores if each is not None]
        is_comparable = stage < _STAGES - 1 and len(known) >= _LEAST_TO_COMPARE
        # Such a lesson comes by steps alone, so it would favour speed over learning.
        for parameter in self._settings.environment_parameters.values():
            is_comparable &= all(each.measure != "progress" for each in parameter.criteria)
        return statistics.median(known) if is_comparable else None

    def _record(self, trial: Trial, result: Mapping[str, Any], seconds: float) -> None:
        trials, trial.seconds = self.state.trials, round(seconds, 1)
        if "error" in result:
            self._failures += 1
            if result.get("is_input") and not trial.values:
                raise InputError(result["error"])
            if self._failures >= _MOST_FAILURES_IN_A_ROW:
                raise RunError(f"{self._failures} trials in a row failed. {result['error']}")
            outcome = f"failed. {result['error'].rstrip('.')}"
        else:
            self._failures, trial.stages = 0, result["stages"]
            trial.state = "pruned" if result["is_pruned"] else "complete"
            trial.score = result.get("played")
            outcome = "finished no episode" if trial.score is None else f"scored {trial.score:.4g}"
            outcome = "was stopped early, since it lagged" if result["is_pruned"] else outcome
        for each in result.get("warnings", ()):
            is_of_game = each["kind"] not in ("stuck_action", "entropy_collapse")
            if is_of_game and (key := (each["behavior"], each["kind"])) not in self._warned:
                self._warned.add(key)
                logger.warning("Tuning will not cure this: %s", each["message"])
        trials.append(trial)
        self._tell(trial)
        best = self._best()
        logger.info(
            "Trial %d%s %s.%s",
            *(len(trials), "" if trial.values else ", your own settings,", outcome),
            "" if best is None else f" The best is {trials[best].score:.4g}.",
        )

    def _record_check(self, trial: int, seed: int, result: Mapping[str, Any], _: float) -> None:
        if "error" in result:
            logger.warning("A check failed. %s", result["error"])
        self.state.checks.append(Check(trial=trial, seed=seed, score=result.get("played")))

    def _tell(self, trial: Trial) -> None:
        if trial.values.keys() != self._distributions.keys():
            return
        is_complete = trial.state == "complete" and trial.score is not None
        self._study.add_trial(
            optuna.trial.create_trial(
                # A failure counts as the worst result, or the search would go back to it.
                state=TrialState.COMPLETE if is_complete else TrialState.PRUNED,
                value=trial.objective if is_complete else None,
                params={e.key: _parameter(e, trial.values[e.key]) for e in self._space.dimensions},
                distributions=self._distributions,
                intermediate_values={n: s for n, s in enumerate(trial.stages) if s is not None},
            )
        )

    def _best(self) -> int | None:
        scores = {
            number: each.objective
            for number, each in enumerate(self.state.trials)
            if each.state == "complete" and each.score is not None
        }
        return max(scores, key=scores.__getitem__, default=None)

    def _original(self) -> int | None:
        return next((n for n, each in enumerate(self.state.trials) if not each.values), None)

    def _data_with(self, values: Mapping[str, Any]) -> dict[str, Any]:
        data = copy.deepcopy(self._config.document.data)
        self._space.apply(data, values)
        return data

    def _settings_with(self, values: Mapping[str, Any]) -> RunSettings:
        data = self._data_with(values)
        config = read_quietly(data) if self._config.mlagents_file else data
        return load_settings(config, self._overrides)


def _sources_by_path(settings: RunSettings) -> dict[str, str]:
    """Overrides for ``initialize_from``: a trial has its own results_dir, where no run's ID is."""
    sections = {f"per_behavior.{name}.": own for name, own in settings.per_behavior.items()}
    paths = {}
    for prefix, own in {"": settings, **sections}.items():
        if source := own.initialize_from:
            paths[f"{prefix}initialize_from"] = str(run_by_id(settings, source) or source)
    return paths


def _distribution(dimension: Dimension) -> BaseDistribution:
    if not isinstance(values := dimension.values, Range):
        return CategoricalDistribution(range(len(values)))
    is_wide = values.low > 0 and values.high >= 10 * values.low
    if isinstance(values.low, int) and isinstance(values.high, int):
        return IntDistribution(values.low, values.high, log=is_wide)
    return FloatDistribution(values.low, values.high, log=is_wide)


def _value(dimension: Dimension, parameter: Any) -> Any:
    """With as few digits as a person would write, of which a narrow range needs more."""
    if not isinstance(values := dimension.values, Range):
        return copy.copy(values[parameter])
    if isinstance(parameter, int):
        return parameter
    narrowness = max(map(abs, values)) / (values.high - values.low)
    digits = 2 if narrowness <= 2 else max(3, 1 + math.ceil(math.log10(narrowness)))
    return min(max(float(f"{parameter:.{digits}g}"), values.low), values.high)


def _parameter(dimension: Dimension, value: Any) -> Any:
    return value if isinstance(dimension.values, Range) else dimension.values.index(value)


def _edited(
    text: str | None, config: LoadedConfig, space: SearchSpace, values: Mapping[str, Any]
) -> str:
    """The user's file with these values, and with its comments and order.

    Our reader forgives what YAML does not, such as a repeated key. Such a file loses its comments.
    """
    editor, edited = ruamel.yaml.YAML(), io.StringIO()
    editor.preserve_quotes, editor.default_flow_style, editor.width = True, None, 4096
    data = typed(json.loads(json.dumps(config.document.data, default=str)))
    if text is not None:
        step = len(indented[1]) if (indented := re.search(r"(?m)^( +)\w", text)) else 2
        editor.indent(mapping=step, sequence=step + 2, offset=step)
        with contextlib.suppress(ruamel.yaml.YAMLError):
            written = editor.load(text.replace("\r\n", "\n"))
            data = written if _keys(written) == _keys(data) else data
    space.apply(data, values)
    editor.dump(data, edited)
    return edited.getvalue()


def _keys(data: Any) -> Any:
    return {str(k): _keys(each) for k, each in data.items()} if isinstance(data, Mapping) else None


def _is_same(out: Path, path: Path | None) -> bool:
    return bool(path and out.exists() and out.samefile(path))


def _read_state(path: Path) -> State:
    try:
        data = json.loads(path.read_bytes())
        if data["format_version"] > FORMAT_VERSION:
            raise newer_format(str(path), data["format_version"], FORMAT_VERSION)
        return State.model_validate(data)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged. Start the search afresh with --force.") from error


def _check_folder(folder: Path, options: TuneOptions) -> None:
    has_search = (folder / STATE).exists()
    if options.resume and not has_search:
        raise InputError(
            f"There is no search to resume in {folder}. Check --run-id and --results-dir, or leave "
            "out --resume to start one."
        )
    if not has_search and any(each.name != LOCK for each in folder.glob("*")):
        raise InputError(f"{folder} holds other files than a search. Choose another --run-id.")
    if has_search and not (options.resume or options.force) and _read_state(folder / STATE).trials:
        raise InputError(
            f"There is a search in {folder} already. Add --resume to go on with it, choose "
            "another --run-id, or add --force to start it afresh."
        )
