"""Choosing by stored scores which checkpoint ships, and whether it draws its actions."""

import dataclasses
import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from unity_rl.algorithms.registry import algorithm_type
from unity_rl.errors import DamagedError, InputError
from unity_rl.files import user_path
from unity_rl.models.policy import Policy
from unity_rl.pools.fingerprint import game_fingerprint
from unity_rl.runner import converting
from unity_rl.runner.curriculum import describe_lessons
from unity_rl.runner.scores import IN_TRAINING, Score, Scores
from unity_rl.settings.run import RunSettings
from unity_rl.storage import mlagents
from unity_rl.storage.checkpoints import Checkpoint, load_checkpoint, load_checkpoints
from unity_rl.storage.folder import SUMMARY
from unity_rl.storage.ranking import (
    ActionChoice,
    Played,
    Shipped,
    evaluation_score,
    highest_scoring,
    is_current,
    ranked,
    read_shipped,
    result_of,
    step_of,
)
from unity_rl.storage.run_settings import STEP, is_behavior_folder, led_by_mlagents, stored_settings
from unity_rl.types import Spec
from unity_rl.unity.builds import built_files, find_executable

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    path: Path
    checkpoint: Checkpoint  # with the spec that the player last announced
    actions: ActionChoice
    reason: str
    last_step: int  # of the behaviour's latest checkpoint
    played: tuple[Played, ...] = ()
    is_final: bool = False  # see Shipped

    @property
    def can_draw(self) -> bool:
        return _can_draw(self.checkpoint)

    def score(self) -> dict[str, Any]:
        """What was measured of these weights, acting in this way. Empty if nothing was."""
        if played := result_of(self.played, self.path.name, self.actions):
            source = f"{played.episodes} episodes at the run's end"
            if played.cut_at:
                source += f", cut at {played.cut_at:,} decisions"
            return {"score": played.score, "score_source": source}
        evaluated, training = evaluation_score(self.path), Scores.of(self.checkpoint).training
        if evaluated is not None and self.actions == "deterministic":
            return {"score": evaluated, "score_source": "an evaluation during training"}
        if training and self.actions == "sampled" and not self.checkpoint.self_play:
            return {"score": training.mean, "score_source": IN_TRAINING}
        return {}

    def with_checkpoint(self, path: Path, checkpoint: Checkpoint) -> "Selection":
        """Another checkpoint of this behaviour, for the same player and acting in the same way."""
        checkpoint = dataclasses.replace(checkpoint, spec=self.checkpoint.spec)
        return dataclasses.replace(self, path=path, checkpoint=checkpoint, reason="")

    def acting(self, actions: ActionChoice | None) -> "Selection":
        if actions == "sampled" and not self.can_draw:
            raise InputError(
                f"'{self.checkpoint.behavior}' was trained with "
                f"{self.checkpoint.settings.name.upper()}, whose policy always takes its best "
                "action. Leave out --sampled."
            )
        return dataclasses.replace(self, actions=actions or self.actions)


def select_checkpoints(run: Path, choice: str | None) -> list[Selection]:
    """For each behaviour the shipped one, ``best`` or ``latest``; or the one of a step; or the
    file that is named.

    One of mlagents-learn's is an outline, which ``converting.for_scene`` completes.
    """
    if choice is not None and choice.lower() not in ("best", "latest"):
        return [_select_file(run, each) for each in _files_of_step(run, choice) or [choice]]
    if selections := _select_in(run, sorted(run.glob("*/")), choice):
        return selections
    mlagents.refuse_tensorflow(run)
    advice = "Its summary.json says how it ended."
    if not (run / SUMMARY).exists():
        advice = "Give the folder of a run that has saved one."
    raise InputError(f"{run} holds no checkpoint. {advice}")


def load_source(path: Path) -> dict[Path, Checkpoint]:
    """What ships of a run's folder or a behaviour's, or else that file, from either trainer."""
    if not path.is_dir():
        if path.suffix == ".pt" and mlagents.is_from_mlagents(path):
            return {path: converting.outline(mlagents.read_checkpoint(path))}
        return {path: load_checkpoint(path)}
    run, choice = (
        (path.absolute().parent, path.absolute().name) if is_behavior_folder(path) else (path, None)
    )
    return {each.path: each.checkpoint for each in select_checkpoints(run, choice)}


def _select_in(run: Path, folders: list[Path], choice: str | None) -> list[Selection]:
    ahead = [folder for folder in led_by_mlagents(run) if folder in folders]
    if ahead and choice and choice.lower() == "best":
        logger.warning("The checkpoints of mlagents-learn hold no scores, so the latest is used.")
    selections = [_of_mlagents(mlagents.read_latest(folder)) for folder in ahead]
    for path, checkpoint in load_latest(run, [f for f in folders if f not in ahead]).items():
        shipped = read_shipped(path.parent)
        best = select_best(path, checkpoint, shipped)
        # The first release shipped the latest, and its runs go on doing so until they are resumed.
        is_old = "steps" not in checkpoint.scoring and not shipped
        if choice is None and is_old:
            if best.path != path:
                logger.info("%s scored higher. To use it, add --checkpoint best.", best.path.name)
            best = best.with_checkpoint(path, checkpoint)
            best = best.acting("sampled" if best.can_draw else None)
        elif choice and choice.lower() == "latest":
            best = best.with_checkpoint(path, checkpoint)
        selections.append(best)
    return selections


def select_best(path: Path, latest: Checkpoint, shipped: Shipped | None) -> Selection:
    """The one that the run shipped or, if it has trained since, the best by stored scores."""
    if is_current(shipped, latest.steps):
        chosen = shipped.path_in(path.parent)
        if chosen and (checkpoint := latest if chosen == path else load_kept(chosen)):
            checkpoint = dataclasses.replace(checkpoint, spec=Spec.from_dict(shipped.spec))
            facts = shipped.actions, shipped.reason, latest.steps, tuple(shipped.played)
            return Selection(chosen, checkpoint, *facts, shipped.is_final)
        logger.warning(
            "The checkpoint that was chosen for the model, %s, is gone, so another is used.",
            shipped.checkpoint,
        )
    return select_by_scores(path, latest, shipped)


def select_by_scores(path: Path, latest: Checkpoint, shipped: Shipped | None) -> Selection:
    """The latest, unless another is clearly better by the same measure, in the same game and
    lesson."""
    if latest.self_play:
        reason = "Under self-play, returns depend on the opponent, so they cannot rank policies."
        return Selection(path, latest, _measured_actions(latest, None), reason, latest.steps)
    if shipped and (still_better := _still_better(shipped, path.parent, latest)):
        return still_better
    chosen, checkpoint, scores = path, latest, Scores.of(latest)
    reason = "No earlier checkpoint is known to be clearly better."
    for earlier in highest_scoring(path.parent, scores.since):
        kept = load_kept(earlier) if step_of(earlier) < latest.steps else None
        if kept and (why := _why_better(earlier, Scores.of(kept), path, scores)):
            chosen, checkpoint, reason = earlier, dataclasses.replace(kept, spec=latest.spec), why
            break
    actions = _measured_actions(checkpoint, shipped)
    return Selection(chosen, checkpoint, actions, reason, latest.steps)


def load_policy(checkpoint: Checkpoint) -> Policy:
    settings = checkpoint.settings
    with torch.random.fork_rng(devices=[]):
        policy = algorithm_type(settings.name).make_policy(checkpoint.spec, settings)
    policy.load_state_dict(checkpoint.algorithm["policy"])
    return policy


def load_kept(path: Path) -> Checkpoint | None:
    try:
        return load_checkpoint(path)
    except DamagedError as error:
        logger.warning("%s It is skipped.", error)
        return None


def load_latest(run: Path, folders: Iterable[Path] | None = None) -> dict[Path, Checkpoint]:
    """The latest of each behaviour, or of those with these folders."""
    latest = load_checkpoints(sorted(run.glob("*/")) if folders is None else folders)
    if all(each.scoring for each in latest.values()):
        return latest
    settings = stored_settings(run) or RunSettings()  # without them, its weights are still of use
    return {
        path: each if each.scoring else _completed(path, each, settings)
        for path, each in latest.items()
    }


def _completed(path: Path, latest: Checkpoint, settings: RunSettings) -> Checkpoint:
    """Format 4 says neither which game it played nor what its lessons were. Its run folder does."""
    lessons, scoring = latest.curriculum.get("lessons", {}), {"since": 0}
    if any(lessons.values()):
        scoring = {"since": latest.steps, "earlier_evaluations": len(latest.evaluations[:-1])}
        for earlier in reversed(ranked(path.parent)):
            if step_of(earlier) >= latest.steps:
                continue
            if not (kept := load_kept(earlier)) or kept.curriculum["lessons"] != lessons:
                break
            scoring["since"] = kept.steps
    curriculum = latest.curriculum | describe_lessons(settings.environment_parameters, lessons)
    shipped = read_shipped(path.parent)
    if is_current(shipped, latest.steps):  # the settings may have been edited since
        curriculum |= shipped.curriculum
    game = None if _was_rebuilt(settings, path) else game_fingerprint(settings)
    return dataclasses.replace(latest, scoring=scoring, curriculum=curriculum, game=game)


def _was_rebuilt(settings: RunSettings, checkpoint: Path) -> bool:
    if settings.kind != "build" or not settings.env:
        return False
    try:
        files = built_files(find_executable(settings.env)).values()
        return any(each.stat().st_mtime > checkpoint.stat().st_mtime for each in files)
    except (InputError, OSError):
        return True


def _files_of_step(run: Path, choice: str) -> list[str]:
    """For each behaviour, or for the one whose folder precedes the step. Empty if the choice is no
    step: a behaviour's folder may have a number for its name."""
    given = Path(choice)
    if not STEP.fullmatch(given.name) or (run / given).exists():
        return []
    step, found = float(re.sub("[,_]", "", given.name)), []
    for folder in [given.parent] if given.name != choice else sorted(run.glob("*/")):
        names = ((re.search(r"-(\d+)$", p.stem), p) for p in mlagents.checkpoint_paths(folder))
        kept = {int(match[1]): path for match, path in names if match}
        if kept := kept | {step_of(path): path for path in ranked(folder)}:
            # Saves come a few steps after a round number, when a round of decisions ends.
            if abs((closest := min(kept, key=lambda each: abs(each - step))) - step) > 0.01 * step:
                raise InputError(
                    f"{folder} has kept no checkpoint of step {given.name}. It has those of the "
                    f"steps {', '.join(map(str, sorted(kept)))}. To choose the step of only one "
                    "behaviour, give its folder in place of the run's."
                )
            found.append(str(kept[closest].absolute()))
    return found


def _select_file(run: Path, name: str) -> Selection:
    inside = (folder / name for folder in (run, *sorted(run.glob("*/"))))
    path = next((each for each in (user_path(name), *inside) if each.is_file()), None)
    if path is None:
        for selection in _select_in(run, [run / name], None) if Path(name).name == name else ():
            return selection  # it is a behaviour's folder
        raise InputError(f"There is no checkpoint '{name}'. Use best, latest, a step or a file.")
    if mlagents.is_from_mlagents(path) and path.suffix == ".pt":
        return _of_mlagents(mlagents.read_checkpoint(path))
    checkpoint = load_checkpoint(path)
    for latest_path, latest in load_latest(run).items():
        if latest_path.parent.samefile(path.parent) and latest.spec.sensor_order(checkpoint.spec):
            best = select_best(latest_path, latest, read_shipped(path.parent))
            return best.with_checkpoint(path, checkpoint)
    return Selection(path, checkpoint, _measured_actions(checkpoint, None), "", checkpoint.steps)


def _of_mlagents(saved: mlagents.MLAgentsCheckpoint) -> Selection:
    """Its own models draw their actions."""
    return Selection(saved.path, converting.outline(saved), "sampled", "", saved.steps)


def _why_better(earlier_path: Path, earlier: Scores, last_path: Path, last: Scores) -> str | None:
    """An evaluation outweighs training's returns, which include exploration and lag."""
    earlier_is_evaluated = evaluation_score(earlier_path) is not None
    last_is_evaluated = evaluation_score(last_path) is not None
    # The latest evaluation speaks for the steps after it too, unless those have done better.
    has_recovered = not last_is_evaluated and _is_above(last.training, earlier.training)
    measures = []
    if earlier_is_evaluated and not has_recovered:
        measures.append(("In evaluation", earlier.evaluation, last.evaluation))
    if not last_is_evaluated:
        measures.append(("In training", earlier.training, last.training))
    for name, theirs, ours in measures:
        if theirs and ours and theirs.is_clearly_above(ours):
            return f"{name} it scored {theirs.mean:.4g}, and the run ended at {ours.mean:.4g}."
    return None


def _still_better(shipped: Shipped, folder: Path, latest: Checkpoint) -> Selection | None:
    """A policy that has beaten the last one in play stands until training has caught up with it."""
    path, scores = shipped.path_in(folder), Scores.of(latest)
    played = result_of(shipped.played, shipped.checkpoint, shipped.actions)
    if not (path and played):
        return None
    if not step_of(path) < shipped.last_step >= scores.since or not (kept := load_kept(path)):
        return None
    training = scores.training_after(shipped.last_step)
    is_evaluated = any(
        step_of(each) > shipped.last_step and evaluation_score(each) is not None
        for each in ranked(folder)
    )
    since_then = filter(None, [training, scores.evaluation if is_evaluated else None])
    if not all(Score(played.score, played.error).is_clearly_above(each) for each in since_then):
        return None
    if _is_above(training, Scores.of(kept).training):
        return None
    reason = f"It scored {played.score:.4g} when it was chosen, and nothing since has caught up."
    kept = dataclasses.replace(kept, spec=latest.spec)
    return Selection(path, kept, shipped.actions, reason, latest.steps, (played,))


def _measured_actions(checkpoint: Checkpoint, earlier: Shipped | None) -> ActionChoice:
    """Training measures the drawn action. Evaluation and the noise-free worker measure the best."""
    if not _can_draw(checkpoint):
        return "deterministic"
    if checkpoint.self_play:  # an opponent can exploit a policy that never varies
        return "sampled"
    scores = Scores.of(checkpoint)
    if best_action := scores.evaluation or scores.noise_free.recent:
        return "sampled" if _is_above(scores.training, best_action) else "deterministic"
    return earlier.actions if earlier else "sampled"


def _can_draw(checkpoint: Checkpoint) -> bool:
    return algorithm_type(checkpoint.settings.name).stochastic


def _is_above(score: Score | None, other: Score | None) -> bool:
    return bool(score and other and score.is_clearly_above(other))
