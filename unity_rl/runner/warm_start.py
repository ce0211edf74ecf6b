"""The checkpoints that ``initialize_from`` names, who takes which, and what is kept of it."""

import copy
import dataclasses
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from unity_rl.algorithms.base import Algorithm
from unity_rl.algorithms.transfer import Kept, Source, transfer
from unity_rl.errors import InputError
from unity_rl.models.naming import match_sensors, may_be_scrambled
from unity_rl.runner import converting
from unity_rl.runner.context import RunContext
from unity_rl.runner.resuming import refuse_other_networks, warn_of_starting_values
from unity_rl.runner.selection import load_source
from unity_rl.runner.trainer import BehaviorTrainer
from unity_rl.settings.algorithms import MLAGENTS_TRAINERS, AutoSettings, LearningSettings
from unity_rl.settings.following import actor_norm_key, chosen_settings, following, normalizes_actor
from unity_rl.settings.run import AutoChoice, BehaviorSettings, RunSettings
from unity_rl.settings.yaml_text import assign, dotted
from unity_rl.storage import mlagents
from unity_rl.storage.checkpoints import Checkpoint
from unity_rl.storage.folder import CONFIGURATION, INITIAL
from unity_rl.storage.run_settings import record_in, store_changed_settings, stored_settings
from unity_rl.types import Spec
from unity_rl.unity.images import choose_order, order_matters, package_order

# So many rounds of decisions may pass before a behaviour appears that the source has weights for.
_EXCHANGES_TO_FIND_A_USE = 200
_STARTING_VALUES = {"temperature", "initial_deviation"}

logger = logging.getLogger(__name__)


class WarmStart(NamedTuple):
    path: Path
    checkpoint: Checkpoint
    source: Source
    spec: Spec  # the scene's, with the roles that the new networks give its sensors
    is_guess: bool  # it is another behaviour's, which seems to have been renamed


class WarmStarts:
    def __init__(self, context: RunContext, resumed: Mapping[str, Checkpoint]) -> None:
        """A new run's sources are read here, so that a bad one is refused before any launch."""
        self.unused: str | None = None  # why, while no behaviour has had a use for the source
        self.is_refused = False
        self._context, self._settings, self._folder = context, context.settings, context.folder
        self._resumed = set(resumed)
        self._is_used = context.folder.resumed
        self._sources: dict[str, dict[Path, Checkpoint]] = {}
        self._guesses: dict[str, tuple[str, dict[str, Any]]] = {}  # whose weights, and its own
        for each in () if resumed else self._settings.every_behavior:
            if each.initialize_from:
                self._source(each.initialize_from)

    @property
    def source_paths(self) -> list[Path]:
        """Of the checkpoints that ``initialize_from`` names."""
        return [path for found in self._sources.values() for path in found]

    def trained_settings(self, name: str) -> LearningSettings | None:
        """Of the weights that the behaviour is likely to start from."""
        given = self._settings.for_behavior(name).initialize_from
        if given is None or self._resumed:
            return None
        found = {each.behavior: each.settings for each in self._source(given).values()}
        other, *others = found
        is_own = given != self._settings.initialize_from or self._settings.kind == "gym"
        may_be_renamed = not others and (is_own or not self._is_expected(other, name))
        return found[other] if may_be_renamed else found.get(name)

    def find(self, name: str, spec: Spec) -> WarmStart | None:
        """The behaviour's settings then follow those weights, and are stored with the run."""
        settings, given = self._settings, self._settings.for_behavior(name).initialize_from
        if given is None:
            return None
        kept = self._folder.behavior_path(name) / INITIAL  # from the run that this one replaced
        is_kept = self._folder.resumed and kept.is_file()
        found = self._source(str(kept) if is_kept else given)
        # No other behaviour can be the one that this source is meant for.
        is_own = is_kept or given != settings.initialize_from or settings.kind == "gym"
        paths = {each.behavior: path for path, each in found.items()}
        reason = f"{given} has weights for {', '.join(map(repr, paths))}, and none for '{name}'."
        start, (other, *others) = None, paths
        if name in paths or (is_own and not others):
            path = paths.get(name, paths[other])
            start = self._fit(name, spec, path, found[path])
        elif is_own:
            raise InputError(f"{reason} Give a checkpoint file as its initialize_from.")
        elif not (others or self._is_expected(other, name)):
            try:
                start = self._fit(name, spec, paths[other], found[paths[other]])
                start = start._replace(is_guess=True)
                if _has_other_sizes(start):
                    start, reason = None, f"{reason} Their sensors or actions differ too."
            except InputError as error:
                reason = str(error)
        if start is None:
            logger.info("'%s' starts afresh. %s", name, reason)
            if not (self._is_used or any(self._is_expected(each, name) for each in paths)):
                self.unused = reason
            return None
        self.unused, self._is_used = None, True
        self._follow(name, start)
        return start

    def load(self, name: str, start: WarmStart, algorithm: Algorithm) -> None:
        checkpoint, own = start.checkpoint, self._settings.for_behavior(name).algorithm
        if start.is_guess:
            self._guesses[name] = checkpoint.behavior, copy.deepcopy(algorithm.state_dict())
        # Their networks for reward signals fit only an algorithm that has those signals' settings.
        is_theirs = mlagents.is_from_mlagents(start.path)
        modules = mlagents.read_checkpoint(start.path).modules if is_theirs else None
        if _is_unchanged(start, own):
            if modules:
                algorithm.load_mlagents(modules)
                for optimizer in algorithm.optimizers.values():
                    optimizer.reset()
            else:
                algorithm.load_weights(checkpoint.algorithm)
            account, losses = "Everything is kept.", []
        else:
            kept = transfer(start.source, algorithm)
            if modules and algorithm.signals:
                algorithm.signals.load_mlagents(modules)
            losses = _losses(start, own, is_unity=self._settings.kind != "gym")
            account = _describe(start, own, kept)
        whose = "" if checkpoint.behavior == name else f" of '{checkpoint.behavior}'"
        logger.info("'%s' starts from the weights%s in %s. %s", name, whose, start.path, account)
        for loss in losses + _other_meanings(checkpoint.settings, own):
            logger.warning("'%s' may not play as before, since %s", name, loss)
        if whose and _has_other_sizes(start):
            logger.warning(
                "Check that this is the source you meant: '%s' had %s.",
                *(checkpoint.behavior, checkpoint.spec),
            )

    def correct_guesses(self, appeared: str, trainers: Mapping[str, BehaviorTrainer]) -> None:
        """A behaviour that took the weights of the one that has now appeared is a new one."""
        for name in [each for each, (whose, _) in self._guesses.items() if whose == appeared]:
            (_, untrained), trainer = self._guesses.pop(name), trainers[name]
            if trainer.steps >= trainer.settings.checkpoint_interval:
                logger.warning(
                    "'%s' was taken for '%s' under a new name, and keeps what it has learned "
                    "since. To start it afresh, set per_behavior.%s.initialize_from to null.",
                    *(name, appeared, name),
                )
                continue
            trainer.critic_warmup.is_due = False
            trainer.algorithm.load_weights(untrained)
            trainer.algorithm.release_experience()
            for optimizer in trainer.algorithm.optimizers.values():
                optimizer.reset()
            logger.info("'%s' starts afresh after all, since '%s' has appeared.", name, appeared)

    def refuse_unused(self, exchange: float, trainers: Mapping[str, BehaviorTrainer]) -> None:
        """Once no further behaviour is to be expected."""
        is_over = all(each.finished and not each.is_frozen for each in trainers.values())
        if is_over or exchange >= _EXCHANGES_TO_FIND_A_USE:
            self.is_refused = True
            raise InputError(
                f"No behaviour of this scene starts from {self._settings.initialize_from}. "
                f"{self.unused} If a behaviour was renamed or appears late, give the run or a "
                "checkpoint file as its own initialize_from, under per_behavior."
            )

    def _is_expected(self, other: str, name: str) -> bool:
        """Whether a behaviour of that other name is known to be in the scene beside this one."""
        known = {*self._context.pool.specs, *self._resumed, *self._context.curriculum.watched}
        return other in known or {other, name} <= self._settings.per_behavior.keys()

    def _fit(self, name: str, spec: Spec, path: Path, checkpoint: Checkpoint) -> WarmStart:
        settings = self._settings
        normalizes = settings.for_behavior(name).algorithm.normalize_observations
        checkpoint = converting.for_scene(path, checkpoint, spec, normalizes)
        matches = match_sensors(checkpoint.spec, spec, settings.renamed_sensors)
        if not matches:
            raise InputError(
                f"Nothing in {path} fits: it was trained with {checkpoint.spec}, and '{name}' has "
                f"{spec}. If a sensor was renamed, give its new name in renamed_sensors."
            )
        if checkpoint.settings.encoder:
            _refuse_other_sensors(checkpoint.spec, spec, matches, path)
        trained = stored_settings(path.parent.parent, checkpoint.settings_files.get(CONFIGURATION))
        frames = None
        if settings.kind == "gym" and trained:
            frames = trained.frame_stack, settings.frame_stack
        source = Source(checkpoint.spec, checkpoint.settings, checkpoint.algorithm, matches, frames)
        if settings.kind == "gym" and settings.gym_image_layout != "legacy":
            _refuse_other_units(source, trained, spec, path)
        if trained:
            _warn_of_image_order(checkpoint, trained, spec, settings.float_image_order, path)
        return WarmStart(path, checkpoint, source, _with_roles(spec, source, path), False)

    def _follow(self, name: str, start: WarmStart) -> None:
        settings, folder, trained = self._settings, self._folder, start.checkpoint
        own = settings.for_behavior(name)
        chosen = chosen_settings(record_in(folder), name, own.algorithm)
        algorithm = following(own, start.spec, trained.settings, trained.spec, chosen)
        if algorithm.architecture != trained.settings.architecture:
            fix = "Leave that setting out"
            if algorithm.name not in MLAGENTS_TRAINERS:
                fix = f"{algorithm.name.upper()} has no such networks. Use ppo, poca or sac"
            raise InputError(
                f"Nothing in {start.path} fits: its weights need algorithm.architecture "
                f"{trained.settings.architecture}. {fix}, or else train afresh."
            )
        if algorithm.name == trained.settings.name and chosen & _STARTING_VALUES:
            warn_of_starting_values(trained, algorithm)
        before, after = (
            dotted(x.model_dump(mode="json").items()) for x in (own.algorithm, algorithm)
        )
        if changes := [f"{k}: {v}".lower() for k, v in after.items() if before.get(k) != v]:
            logger.info("To suit its starting weights, '%s' gets %s.", name, ", ".join(changes))
        if before == after:
            return
        if isinstance(settings.per_behavior.get(name, settings).algorithm, AutoSettings):
            choice = settings.auto_choices[name].model_dump()
            for key in (key for key in after if before.get(key) != after[key]):
                assign(choice["algorithm"], key, after[key])
            settings.auto_choices[name] = AutoChoice(**choice)
        else:
            values = {key: getattr(own, key) for key in BehaviorSettings.model_fields}
            values["algorithm"] = algorithm
            settings.per_behavior[name] = BehaviorSettings(**values)  # for every part of the run
        store_changed_settings(settings, folder)

    def _source(self, source: str) -> dict[Path, Checkpoint]:
        if source not in self._sources:
            path = Path(source)
            if not os.path.exists(path):  # noqa: PTH110 (never raises)
                owners = (
                    f"per_behavior.{name}."
                    for name, own in self._settings.per_behavior.items()
                    if own.initialize_from == source != self._settings.initialize_from
                )
                key = f"{next(owners, '')}initialize_from"
                advice = "A file's name is enough if --initialize-from gives its run."
                if self._folder.resumed:
                    advice = (
                        "A behaviour that has saved no checkpoint yet still needs it. To start "
                        f"that afresh, add --set {key}=null."
                    )
                raise InputError(
                    f"{key} is {path}, which does not exist. Give a run's folder, its ID, or the "
                    f"path of a checkpoint file. {advice}"
                )
            self._sources[source] = load_source(path)
        return self._sources[source]


def _with_roles(spec: Spec, source: Source, path: Path) -> Spec:
    """The rows of a further BufferSensor would shift the attention whatever their weights."""
    trained = {place: source.spec.sensors[index] for place, index in source.matches.items()}
    attends = source.settings.entity_encoder == "attention"
    attends &= any(each.role == "entities" for each in trained.values())
    sensors = list(spec.sensors)
    for place, sensor in enumerate(spec.sensors):
        is_further = attends and sensor.role == "entities"
        role = trained[place].role if place in trained else "plain" if is_further else sensor.role
        if role != sensor.role:
            sensors[place] = dataclasses.replace(sensor, role=role)
            logger.warning(
                "The sensor '%s' has the role '%s', but is read as '%s', so that the weights in %s "
                "play as before. To change that, train afresh.",
                *(sensor.name, sensor.role, role, path),
            )
    return dataclasses.replace(spec, sensors=tuple(sensors))


def _refuse_other_sensors(old: Spec, new: Spec, matches: Mapping[int, int], path: Path) -> None:
    """Nothing tells what the weights of a user's encoder read, so they cannot be moved."""
    is_in_order = all(matches.get(place) == place for place in range(len(new.sensors)))
    if not is_in_order or [x.shape for x in old.sensors] != [x.shape for x in new.sensors]:
        raise InputError(
            f"{path} has an encoder of your own, which fits only the same sensors in the same "
            f"order. It was trained with {old}, and this scene has {new}. Train afresh."
        )


def _has_other_sizes(start: WarmStart) -> bool:
    """Whatever the names and the order of its sensors."""
    old, new = (
        (sorted(each.shape for each in x.sensors), x.continuous_actions, x.discrete_branches)
        for x in (start.source.spec, start.spec)
    )
    return old != new


def _is_unchanged(start: WarmStart, settings: LearningSettings) -> bool:
    try:
        refuse_other_networks(start.checkpoint, settings, start.path)
    except InputError:
        return False
    source, places = start.source, range(len(start.spec.sensors))
    is_in_order = all(source.matches.get(place) == place for place in places)
    return is_in_order and start.spec.has_shapes_of(source.spec)


def _describe(start: WarmStart, settings: LearningSettings, kept: Kept) -> str:
    """What was kept, what starts afresh, and what was dropped."""
    old, new, matches = start.source.spec, start.spec, start.source.matches
    parts: dict[str, list[str]] = {"Kept": [], "Afresh": [], "Dropped": []}
    same, afresh, dropped = parts.values()
    for what, count, total in (
        ("policy", kept.policy, kept.policy_total),
        ("critic", kept.critic, kept.critic_total),
    ):
        if count:
            same.append(
                f"the {what}" if count == total else f"{count} of the {what}'s {total} layers"
            )
        is_part = what == "critic" and settings.policy_is_critic
        if (count < total or not count) and not is_part:
            afresh.append(f"the {what}'s other layers" if count else f"the {what}")
    same += ["the normaliser"] * kept.statistics

    def note(change: int, what: str, whose: str = "") -> None:
        if change:
            text = f"{abs(change)} {what}{'s' * (abs(change) > 1)}{whose}"
            (afresh if change > 0 else dropped).append(text)

    for place, sensor in enumerate(new.sensors):
        if place not in matches:
            afresh.append(f"the sensor '{sensor.name}'")
        else:
            note(sensor.size - old.sensors[matches[place]].size, "value", f" of '{sensor.name}'")
    gone = (each for index, each in enumerate(old.sensors) if index not in matches.values())
    dropped += [f"the sensor '{each.name}'" for each in gone]
    note(new.continuous_actions - old.continuous_actions, "continuous action")
    note(sum(new.discrete_branches) - sum(old.discrete_branches), "discrete choice")
    note(bool(settings.memory_settings) - bool(start.source.settings.memory_settings), "memory")
    return " ".join(f"{title}: {', '.join(items)}." for title, items in parts.items() if items)


def _losses(start: WarmStart, own: LearningSettings, is_unity: bool) -> list[str]:
    """Reasons for a change of play that the user may not have foreseen."""
    losses, source = [], start.source
    if own.hidden_sizes != source.settings.hidden_sizes:
        losses.append(
            f"its layers had the widths {list(source.settings.hidden_sizes)}, and now have "
            f"{list(own.hidden_sizes)}. Leave out algorithm.hidden_sizes to keep them all."
        )
    for place, index in source.matches.items():
        old, new = source.spec.sensors[index], start.spec.sensors[place]
        if is_unity and may_be_scrambled(old, new):
            losses.append(
                f"'{new.name}' went from {old.size} values to {new.size}, which is taken as a "
                "change at its end. If it is a ray sensor with other rays or tags, the weights "
                "read the wrong values. Put it back as it was, and add a second one for the rest."
            )
    return losses


def _other_meanings(trained: LearningSettings, own: LearningSettings) -> list[str]:
    keys = ["normalize_observations", *["activation"] * (own.architecture == "standard")]
    pairs = {key: (getattr(trained, key), getattr(own, key)) for key in keys}
    pairs[actor_norm_key(own)] = normalizes_actor(trained), normalizes_actor(own)
    return [
        f"its weights were trained with algorithm.{key} {str(before).lower()}. Leave that setting "
        "out to keep theirs."
        for key, (before, now) in pairs.items()
        if before != now
    ]


def _refuse_other_units(
    source: Source, trained: RunSettings | None, spec: Spec, path: Path
) -> None:
    """A board of small numbers has the same shape under either reading."""
    is_legacy = trained is None or trained.gym_image_layout == "legacy"
    for place, index in source.matches.items():
        old, new = source.spec.sensors[index], spec.sensors[place]
        if is_legacy and (old.dtype, new.dtype) == ("uint8", "float32"):
            raise InputError(
                f"The weights in {path} expect '{new.name}' divided by 255, and a new run keeps "
                "its values. Add --set gym_image_layout=legacy, or train afresh."
            )


def _warn_of_image_order(
    checkpoint: Checkpoint, trained: RunSettings, spec: Spec, setting: str, path: Path
) -> None:
    """A new run reads images rightly, which weights that saw them scrambled do not expect."""
    if not any(map(order_matters, spec.sensors)):
        return
    then = trained.float_image_order, checkpoint.spec.package_version or spec.package_version
    was_right, is_right = (
        choose_order(order, version) == package_order(version)
        for order, version in (then, (setting, spec.package_version))
    )
    if was_right != is_right:
        logger.warning(
            "%s was trained with float_image_order %s, and this run reads uncompressed images in "
            "the other order. Those weights will have to learn to see again.",
            *(path, choose_order(*then)),
        )
