"""The commands as functions. Each returns the plain data that its command prints or stores.

What is slow to import is imported where it is used, so that bad input is refused at once.
"""

import functools
import importlib.util
import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unity_rl.errors import InputError, install_command, naming_arguments, worded_by
from unity_rl.files import user_path
from unity_rl.onnx_export.packages import check_package_version
from unity_rl.pools.opening import player_program
from unity_rl.runner.context import RunOptions, load_demonstrations
from unity_rl.settings.algorithms import CustomSettings
from unity_rl.settings.loading import PRESET, Config, load_settings, read_config, warn_of_unused
from unity_rl.settings.mlagents.curricula import parameter_files
from unity_rl.settings.mlagents.describing import (
    as_mlagents_file,
    suits_mlagents,
    warn_of_edited_description,
)
from unity_rl.settings.mlagents.lasting import locating_overrides, wording_of_run
from unity_rl.settings.mlagents.reading import Switches
from unity_rl.settings.private import remember_launch, without_references
from unity_rl.settings.resolving import (
    env_settings,
    evaluation_settings,
    refuse_if_all_frozen,
    register,
    registered_with_options,
    take_epsilon,
)
from unity_rl.settings.resuming import NO_CONFIG, folder_to_resume, record_of
from unity_rl.settings.run import EnvSettings, RaySettings, RunSettings
from unity_rl.settings.search import parse_duration
from unity_rl.settings.yaml_text import dotted
from unity_rl.storage.folder import CONFIGURATION, existing_run, is_run
from unity_rl.storage.ranking import ActionChoice
from unity_rl.storage.run_settings import (
    checkpoints_with_lost_config,
    find_run,
    is_left_by_mlagents,
    settings_to_resume,
)
from unity_rl.unity.side_channels import SideChannelRouter

if TYPE_CHECKING:
    from unity_rl.runner.loading import TrainedPolicy

PathLike = str | os.PathLike[str]

logger = logging.getLogger(__name__)


@naming_arguments
def train(
    config: Config,
    *,
    preset: str | None = None,
    env: PathLike | None = None,
    env_args: Sequence[str] | None = None,
    num_envs: int | None = None,
    max_steps: int | None = None,
    seed: int | None = None,
    run_id: str | None = None,
    results_dir: PathLike | None = None,
    timeout_wait: float | None = None,
    initialize_from: PathLike | None = None,
    curriculum: PathLike | None = None,
    sampler: PathLike | None = None,
    lesson: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    resume: bool = False,
    force: bool = False,
    inference: bool = False,
    ray: str | None = None,
    side_channels: Sequence[Any] = (),
    callbacks: Sequence[Any] = (),
    encoder: Callable[..., Any] | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Train, and return the run's summary; its ``run`` is the run's folder.

    ``config`` is a preset's name, a YAML file or a mapping, in our format or in that of
    mlagents-learn. ``preset`` replaces its learning settings. ``overrides`` changes any setting by
    its dotted key, as ``--set`` does. The named arguments beat both. Ctrl+C saves and then raises
    ``KeyboardInterrupt``, and ``resume`` carries on from there. ``callbacks`` are ``Callback``s.
    """
    from unity_rl.runner.launch import run_training

    _refuse_both(resume, force)
    if callbacks:
        from unity_rl.runner.user_callbacks import check_callbacks

        check_callbacks(callbacks)
    if lesson is not None and (not isinstance(lesson, int) or lesson < 0):
        raise InputError(f"--lesson is {lesson!r}, but must be a lesson's number, counted from 0.")
    named = _given(
        preset=preset,
        env=env,
        env_args=env_args,
        num_envs=num_envs,
        max_steps=max_steps,
        seed=seed,
        run_id=run_id,
        results_dir=results_dir,
        timeout_wait=timeout_wait,
        initialize_from=initialize_from,
    )
    changes = {**(overrides or {}), **named, **parameter_files(curriculum, sampler)}
    if resume and not isinstance(config, Mapping) and user_path(config).name == CONFIGURATION:
        run = user_path(config).absolute().parent
        place = {"results_dir": run.parent, "run_id": run.name}
        if checkpoints_with_lost_config(run):
            config, changes = NO_CONFIG, place | changes
        elif is_left_by_mlagents(run):  # its file names the folder that the run had at first
            changes = place | changes
    given = read_config(config)
    warn_of_edited_description(given)
    in_file = given.switches or Switches()
    resume = resume or (in_file.resume and not force and not changes.get("initialize_from"))
    force, inference = force or (in_file.force and not resume), inference or in_file.inference
    earlier = None
    if resume:
        folder = folder_to_resume(given, locating_overrides(given, changes), CONFIGURATION)
        if not is_run(folder):
            raise InputError(
                f"There is no run to resume in {folder}. Check --run-id and --results-dir, or "
                "leave out --resume to start one."
            )
        settings, record, earlier = settings_to_resume(folder, given, changes)
    else:
        settings, record = load_settings(given, changes), record_of(given, changes)
        settings = settings.model_copy(update={"run_id": settings.run_id or given.default_run_id})
    unneeded = ["initialize_from"] * resume + ["path", "table"] * inference
    if (own := without_references(settings.to_dict(), unneeded)) != settings.to_dict():
        settings = load_settings(own)
    _check_registered(settings)
    limit = settings.max_steps if "max_steps" in changes else None
    if inference and limit == 0:
        raise InputError("--max-steps is 0, so nothing would be played. Give 1 or more.")
    if ray is None and settings.ray != RaySettings():
        logger.warning("The settings under 'ray' have no effect without --ray.")
    if lesson and not any(each.curriculum for each in settings.environment_parameters.values()):
        logger.warning("--lesson has no effect, since there is no curriculum.")
    options = RunOptions(
        resume=resume,
        force=force,
        inference=inference,
        inference_steps=limit,
        channels=SideChannelRouter(side_channels),
        show_progress=progress,
        ray=ray,
        lesson=lesson,
        callbacks=callbacks,
        encoder=encoder,
    )
    with worded_by(wording_of_run(settings, record, given, changes)):
        if not inference:
            refuse_if_all_frozen(settings)
            warn_of_unused(settings)
        return run_training(settings, record, earlier, options)


@naming_arguments
def evaluate(
    run: PathLike,
    *,
    env: PathLike | None = None,
    env_args: Sequence[str] | None = None,
    num_envs: int | None = None,
    episodes: int = 20,
    min_return: float | None = None,
    checkpoint: PathLike | int | None = None,
    deterministic: bool | None = None,
    opponent: PathLike | None = None,
    lesson: int | str | Mapping[str, int | str] | Sequence[int | str] | None = None,
    seed: int | None = None,
    timeout_wait: float | None = None,
    overrides: Mapping[str, Any] | None = None,
    render: bool = False,
    video: PathLike | None = None,
    frames: PathLike | None = None,
    side_channels: Sequence[Any] = (),
) -> dict[str, Any]:
    """Score a run's shipped policies, by default in the environment that trained them.

    ``run`` may also be a behaviour's folder, a checkpoint or an ``.onnx`` file, of ours or of
    mlagents-learn. ``deterministic`` forces the best action or a drawn one, in place of what the
    model does in Unity. ``video`` is an MP4 or GIF, and ``frames`` a folder.
    Returns ``{"behaviors": {name: {"episodes", "mean_return", ...}}, ...}``. ``checkpoint="all"``
    plays every kept checkpoint, and adds ``{"checkpoints": {name: [such scores, best first]}}``.
    ``min_return`` adds ``passed``, which says whether every behaviour scored at least that.
    """
    from unity_rl.runner.evaluation import find_source, run_evaluation
    from unity_rl.runner.ranking import rank_checkpoints
    from unity_rl.viz.rendering import RenderOptions

    _check_count("episodes", episodes)
    if min_return is not None and not (isinstance(min_return, Real) and math.isfinite(min_return)):
        raise InputError(f"--min-return is {min_return!r}, but must be a number.")
    rendering = RenderOptions(render, _path(video), _path(frames))
    ranks = isinstance(checkpoint, str) and checkpoint.lower() == "all"
    if ranks and (render or video or frames):
        raise InputError("Only one policy can be watched. Choose it by its file with --checkpoint.")
    rendering.validate()
    named = _given(env=env, env_args=env_args, seed=seed, timeout_wait=timeout_wait)
    changes = dotted((overrides or {}).items()) | named | _given(num_envs=num_envs)
    source = find_source(user_path(run), _text(checkpoint), changes)
    epsilon = take_epsilon(changes)
    settings = evaluation_settings(source.trained, changes, episodes, render, bool(video or frames))
    if isinstance(lesson, Mapping):
        lesson = [f"{name}={each}" for name, each in lesson.items()]
    play = functools.partial(
        run_evaluation,
        settings=settings,
        episodes=episodes,
        actions=_actions(deterministic),
        epsilon=epsilon,
        opponent=_text(opponent),
        lessons=list(map(str, [lesson] if isinstance(lesson, int | str) else lesson or ())),
        inherits_limit="max_episode_steps" not in changes,
        rendering=rendering,
        channels=SideChannelRouter(side_channels),
        keeps_partial=not ranks,
    )
    result = rank_checkpoints(user_path(run), source, play) if ranks else play(source)
    _remember(source.as_stored, settings, changes)
    if min_return is not None:
        scores = (each["score"] for each in result["behaviors"].values())
        result["passed"] = result["complete"] and all(each >= min_return for each in scores)
    return result


@naming_arguments
def tournament(
    *policies: PathLike,
    env: PathLike | None = None,
    env_args: Sequence[str] | None = None,
    num_envs: int | None = None,
    episodes: int = 40,
    seed: int | None = None,
    timeout_wait: float | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Let checkpoints and ``.onnx`` files play each other. A run stands for all that it has kept.

    The game is by default that of the first. Returns ``{"standings", "matches", "levels"}``.
    """
    from unity_rl.runner.evaluation import find_source
    from unity_rl.runner.tournament import find_entrants, run_tournament

    if not policies:
        raise InputError("Give tournament a run's folder, or some checkpoints or .onnx files.")
    _check_count("episodes", episodes)
    named = _given(env=env, env_args=env_args, seed=seed, timeout_wait=timeout_wait)
    changes = dotted((overrides or {}).items()) | named | _given(num_envs=num_envs)
    given = [user_path(each) for each in policies]
    source, entrants = find_source(given[0], None, changes), find_entrants(given)
    settings = evaluation_settings(source.trained, changes, episodes, False, False)
    result = run_tournament(entrants, source, settings, episodes)
    _remember(source.as_stored, settings, changes)
    return result


@naming_arguments
def load(
    run: PathLike,
    *,
    behavior: str | None = None,
    checkpoint: PathLike | int | None = None,
    deterministic: bool | None = None,
) -> "TrainedPolicy":
    """The policy that a run ships, to call with observations. Its ``curves`` are the run's."""
    folder, choice = find_run(user_path(run), _text(checkpoint))
    from unity_rl.runner.loading import load_trained

    return load_trained(folder, choice, behavior, _actions(deterministic))


@naming_arguments
def export(
    run: PathLike,
    *,
    checkpoint: PathLike | int | None = None,
    package_version: str | None = None,
    deterministic: bool | None = None,
    out: PathLike | None = None,
) -> dict[str, Any]:
    """Write the shipped policies, by default as ``<Behavior>.onnx`` in the run's folder.

    ``package_version`` is that of ML-Agents in Unity. ``deterministic`` says whether the model
    gives its best action or draws one. Returns ``{"models": {name: path}}``.
    """
    (folder, choice), path = find_run(user_path(run), _text(checkpoint)), _path(out)
    version = None if package_version is None else check_package_version(str(package_version))
    if path and not (path.is_dir() or path.suffix.lower() == ".onnx"):
        raise InputError(f"--out is {path}. End its name with .onnx, or give a folder that exists.")
    from unity_rl.runner.exporting import run_export

    return {"models": run_export(folder, choice, version, _actions(deterministic), path)}


@naming_arguments
def plot(
    *runs: PathLike,
    out: PathLike | None = None,
    against: str = "steps",
    smoothing: float = 0.6,
    tags: Sequence[str] = (),
) -> dict[str, Any]:
    """Draw runs' returns, lengths and losses, or else those ``tags`` of TensorBoard, by default
    to ``plot.png`` in the first folder. A folder of runs stands for them all.

    ``against`` is ``steps``, ``time`` or ``episodes``. Returns ``{"plot": path}``, and against
    episodes also ``solved_at_episode``, by run and then by behaviour's folder.
    """
    if not runs:
        raise InputError("Give plot at least one run's folder, such as results/reacher.")
    if against not in ("steps", "time", "episodes"):
        raise InputError(f"against must be steps, time or episodes, not {against!r}.")
    if not 0 <= smoothing < 1:
        raise InputError(f"smoothing must be at least 0 and below 1, not {smoothing!r}.")
    if against == "episodes" and smoothing != 0.6:
        raise InputError(
            "smoothing has no effect against episodes, where the thick line is the mean of the "
            "run's target_window. Leave it out."
        )
    from unity_rl.viz.plotting import write_plot

    folders = [user_path(run) for run in runs]
    path = (_path(out) or folders[0] / "plot.png").absolute()
    drawn = write_plot(folders, path, against, smoothing, [tags] if isinstance(tags, str) else tags)
    solved = {str(run.path): run.solved_at for run in drawn}
    return {"plot": str(path)} | ({"solved_at_episode": solved} if against == "episodes" else {})


@naming_arguments
def runs(*folders: PathLike) -> dict[str, Any]:
    """List the runs of either trainer in these folders, by default in ``results``.

    Returns ``{"runs": [a row for each behaviour]}``, with only the ``settings`` that differ.
    """
    from unity_rl.storage.listing import differing_keys, find_runs, list_runs

    rows = list_runs(find_runs(map(user_path, folders or ["results"])))
    keys = differing_keys(rows)
    for row in rows:
        row["settings"] = {key: row["settings"][key] for key in keys if key in row["settings"]}
    return {"runs": rows}


@naming_arguments
def report(
    *runs: PathLike, out: PathLike | None = None, clip: bool = True, env: PathLike | None = None
) -> dict[str, Any]:
    """Write one HTML page on these runs, by default as ``report.html`` in the first folder.

    For its ``clip``, a run with a camera is played briefly. Returns ``{"report": path}``.
    """
    from unity_rl.runner.reporting import CLIP_DECISIONS, run_report
    from unity_rl.storage.listing import find_runs

    folders = [user_path(each) for each in runs or ["results"]]
    path = (_path(out) or folders[0] / "report.html").absolute()
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out is {path}. End its name with .html.")
    if env is not None and not clip:
        logger.warning("--env has no effect, since no clip is played.")

    def record(run: Path, video: Path) -> None:
        limit = {"max_episode_steps": CLIP_DECISIONS // 3}
        evaluate(run, env=env, episodes=3, video=video, overrides=limit)

    run_report(find_runs(folders), path, record if clip else None, has_env=env is not None)
    return {"report": str(path)}


@naming_arguments
def tune(
    config: Config,
    *,
    env: PathLike | None = None,
    env_args: Sequence[str] | None = None,
    num_envs: int | None = None,
    budget: str | float = "1h",
    trial_time: str | float | None = None,
    parallel: int | None = None,
    search: Sequence[str] = (),
    seed: int | None = None,
    run_id: str | None = None,
    results_dir: PathLike | None = None,
    timeout_wait: float | None = None,
    overrides: Mapping[str, Any] | None = None,
    ray: str | None = None,
    resume: bool = False,
    force: bool = False,
    out: PathLike | None = None,
) -> dict[str, Any]:
    """Search for the learning settings that score best, and write the config with them.

    A time is in seconds, or a text such as ``"20m"``. Returns ``{"config": the new file, "values",
    "checked": {"tuned": scores on fresh seeds, "original": likewise}, "is_better", "trials"}``.
    """
    _refuse_both(resume, force)
    if parallel is not None:
        _check_count("parallel", parallel)
    times = (
        parse_duration(budget, "--budget"),
        None if trial_time is None else parse_duration(trial_time, "--trial-time"),
    )
    if not all(map(importlib.util.find_spec, ("optuna", "ruamel"))):
        raise InputError(f"tune needs Optuna. Run: {install_command('optuna ruamel.yaml')}")
    from unity_rl.integrations.tuning import TuneOptions, run_tuning

    named = _given(env=env, env_args=env_args, num_envs=num_envs, timeout_wait=timeout_wait)
    named |= _given(seed=seed, run_id=run_id, results_dir=results_dir)
    search = [search] if isinstance(search, str) else search
    options = TuneOptions(*times, parallel, search, ray, resume, force, _path(out))
    return run_tuning(read_config(config), dotted((overrides or {}).items()) | named, options)


@naming_arguments
def check(
    config: Config,
    *,
    preset: str | None = None,
    curriculum: PathLike | None = None,
    sampler: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    translated: bool = True,
) -> dict[str, Any]:
    """Return a config's resolved settings. Nothing is started; a missing build is a warning.

    With ``translated=False``, those of a file of mlagents-learn's come in that tool's names.
    """
    given = read_config(config)
    warn_of_edited_description(given)
    changes = {**(overrides or {}), **_given(preset=preset), **parameter_files(curriculum, sampler)}
    settings = load_settings(given, changes)
    for name, is_on in (given.switches or Switches())._asdict().items():
        if is_on:
            logger.info("The file also asks for --%s.", name)
    with worded_by(wording_of_run(settings, record_of(given, changes), given, changes)):
        _check_inputs(settings)
    is_theirs = given.mlagents_file and not (translated or PRESET in changes)
    if is_theirs and suits_mlagents(settings):
        return as_mlagents_file(settings)
    return settings.to_dict()


def _check_inputs(settings: RunSettings) -> None:
    _check_registered(settings)
    refuse_if_all_frozen(settings)
    warn_of_unused(settings)
    try:
        without_references(settings.to_dict(), ())
    except InputError as problem:
        logger.warning("%s", problem)
        return
    try:
        if settings.env is not None:
            player_program(settings)
    except InputError as problem:
        if settings.kind != "build":
            raise
        logger.warning("%s", problem)
    for source in {each.initialize_from or "" for each in settings.every_behavior} - {""}:
        if not any(user_path(Path(place, source)).exists() for place in ("", settings.results_dir)):
            logger.warning("initialize_from is %s, which is missing.", source)
    pools = filter(None, (each.self_play for each in settings.every_behavior))
    for model in sorted({path for each in pools for path in each.fixed_opponents}):
        if not user_path(model).is_file():
            logger.warning("self_play.fixed_opponents has %s, which is missing.", model)
    load_demonstrations(settings, may_be_missing=True)


@naming_arguments
def inspect(
    env: PathLike,
    *,
    env_args: Sequence[str] | None = None,
    seconds: float | None = None,
    frames: PathLike | None = None,
    timeout_wait: float | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Describe a game, which is played briefly at random, or ``.demo`` files, or an ``.onnx`` file.

    ``frames`` is the folder for a picture from each camera.
    """
    from unity_rl.runner.evaluation import is_model
    from unity_rl.runner.inspection import describe_model, describe_recording, run_inspection
    from unity_rl.unity.demonstrations import holds_recordings

    path = user_path(env)
    if is_model(path) or holds_recordings(path):
        if env_args or timeout_wait or overrides or seconds is not None or frames:
            kind = "model" if is_model(path) else "recording"
            logger.warning("Settings have no effect on a %s: no player is launched.", kind)
        return describe_model(path) if is_model(path) else describe_recording(path)
    named = _given(env=env, env_args=env_args, timeout_wait=timeout_wait)
    settings = env_settings({"num_envs": 1}, {**(overrides or {}), **named})
    if seconds is not None and not (isinstance(seconds, Real) and 0 <= seconds < math.inf):
        raise InputError(f"--seconds is {seconds!r}, but must be a number of 0 or more.")
    return run_inspection(settings, seconds, _path(frames))


@naming_arguments
def push(
    run: PathLike,
    repo_id: str,
    *,
    private: bool = False,
    commit_message: str = "Push a run",
    configfile_name: str = CONFIGURATION,
) -> dict[str, Any]:
    """Publish a run on the Hugging Face Hub as ``USER/NAME``, without replay, logs or paths.

    Returns ``{"url": the repository's, "files": [paths in it]}``.
    """
    from unity_rl.integrations import hub

    if not commit_message.strip():
        raise InputError("The commit message is empty. Say what you push, or leave it out.")
    return hub.push(existing_run(run), repo_id, commit_message, private, configfile_name)


@naming_arguments
def pull(
    repo_id: str,
    *,
    results_dir: PathLike = "results",
    run_id: str | None = None,
    revision: str | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Download a run from the Hugging Face Hub. Its ``run_id`` is by default the repository's name.

    Returns ``{"run": its folder, "files": [paths in it]}``.
    """
    from unity_rl.integrations import hub

    return hub.pull(repo_id, user_path(results_dir), run_id, revision, force)


def register_algorithm(name: str, algorithm: type) -> None:
    """Let configs choose a class of your own as ``algorithm.name``. See docs/python.md."""
    register(name, algorithm)


def _check_registered(settings: RunSettings) -> None:
    for behavior in settings.every_behavior:
        if isinstance(behavior.algorithm, CustomSettings):
            registered_with_options(behavior.algorithm)


def _refuse_both(resume: bool, force: bool) -> None:
    if resume and force:
        raise InputError("--resume carries a run on, and --force overwrites it. Choose one.")


def _check_count(name: str, count: int) -> None:
    if not isinstance(count, int) or count < 1:
        raise InputError(f"{name} must be a whole number of 1 or more, not {count!r}.")


def _remember(stored: Mapping[str, Any], settings: EnvSettings, changes: Mapping[str, Any]) -> None:
    if remember_launch(stored, settings, changes):
        logger.info("This is now remembered as the run's game, so later commands need no --env.")


def _given(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else user_path(path)


def _text(path: PathLike | int | None) -> str | None:
    return None if path is None else str(path) if isinstance(path, Real | int) else os.fspath(path)


def _actions(deterministic: bool | None) -> ActionChoice | None:
    return None if deterministic is None else "deterministic" if deterministic else "sampled"
