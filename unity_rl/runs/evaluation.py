"""The ``eval`` command: playing saved policies without exploration."""

import contextlib
import logging
import time
from typing import Any

from unity_rl.bridge.channels import Switchboard
from unity_rl.errors import InputError, PlayerQuitError, StoppedError
from unity_rl.experience.collector import Controller
from unity_rl.runs.entrants import Entrant
from unity_rl.runs.playing import Trial, describe
from unity_rl.runs.visiting import visit
from unity_rl.settings.parameters import Sampler, samplers_at
from unity_rl.settings.run import EnvSettings
from unity_rl.steps import Spec
from unity_rl.watching.audience import Audience, Wishes

_REPORT_SECONDS = 10.0

logger = logging.getLogger(__name__)


def run_evaluation(
    entrants: dict[str, Entrant],
    settings: EnvSettings,
    count: int,
    wishes: Wishes,
    channels: Switchboard,
) -> dict[str, Any]:
    """``entrants`` are by the behaviour that each was trained as."""
    playing: set[str] = set()

    def cast(name: str, spec: Spec) -> tuple[str, Controller] | None:
        chosen = _choose(name, pool.specs, entrants, playing)
        if chosen is None:
            logger.warning("There is no policy for '%s', so its agents stand idle.", name)
            return None
        playing.add(chosen)
        return chosen, entrants[chosen].controller(spec)

    with (
        visit(settings, draws=wishes.needs_frames(settings), channels=channels) as (
            pool,
            check_stop,
        ),
        contextlib.closing(Audience(wishes, settings, pool, count)) as audience,
    ):
        pool.set_parameters(_samplers(settings, entrants))
        trial = Trial(pool, cast, dict.fromkeys(entrants, count), settings.max_episode_steps)
        next_report = time.monotonic() + _REPORT_SECONDS
        try:
            for _ in trial.exchanges():
                audience.watch(trial.collector.batches)
                if time.monotonic() > next_report:
                    next_report += _REPORT_SECONDS
                    done = {name: len(episodes) for name, episodes in trial.episodes().items()}
                    logger.info("Episodes finished: %s", done or "none yet")
                check_stop()
            audience.refuse_if_blind()
            for name in entrants.keys() - playing:
                logger.warning("'%s' never appeared in the scene, so it has no score.", name)
        except (StoppedError, PlayerQuitError) as stop:
            if isinstance(stop, PlayerQuitError) and not wishes.render:
                raise
            reason = stop if isinstance(stop, StoppedError) else "The game was closed."
            logger.warning("%s The result covers only the episodes that had finished.", reason)
    return {"behaviors": {name: describe(played) for name, played in trial.episodes().items()}}


def _samplers(settings: EnvSettings, entrants: dict[str, Entrant]) -> dict[str, Sampler]:
    """At the lessons that training had reached, or else at the last."""
    known = [each.lessons or {} for each in entrants.values()]
    lessons = {
        name: max((each[name] for each in known if name in each), default=len(parameter.lessons))
        for name, parameter in settings.environment_parameters.items()
    }
    return samplers_at(settings.environment_parameters, lessons)


def _choose(
    name: str, scene: dict[str, Spec], entrants: dict[str, Entrant], playing: set[str]
) -> str | None:
    """A behaviour gets its namesake. A lone policy with none plays the first that it fits."""
    chosen = name
    if name not in entrants:
        if playing or entrants.keys() & scene.keys():
            return None
        if len(entrants) > 1:
            raise InputError(
                f"The scene has the behaviour '{name}', and the run has policies only for "
                f"{', '.join(map(repr, entrants))}. Use the environment that it was trained on."
            )
        ((chosen, entrant),) = entrants.items()
        fitting = [each for each, spec in scene.items() if entrant.fits(spec)]
        # mlagents-learn adds the step to the names of a behaviour's earlier models.
        fitting.sort(key=lambda each: not chosen.startswith(f"{each}-"))
        if fitting and fitting[0] != name:
            return None
        if fitting:
            logger.warning("Playing '%s' with the policy of '%s'.", name, chosen)
    if not entrants[chosen].fits(scene[name]):
        raise InputError(
            f"The policy of '{chosen}' was trained with {entrants[chosen].made_for}, but '{name}' "
            f"in this environment has {scene[name]}. Use the environment that it was trained on."
        )
    return chosen
