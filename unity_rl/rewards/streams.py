"""The reward streams: the rewards that a critic estimates apart, each with a head of its own."""

from typing import NamedTuple

from unity_rl.settings.algorithms import LearningSettings

SCENE = "extrinsic"
_NOVELTY = ("curiosity", "rnd")


class RewardStream(NamedTuple):
    name: str  # as mlagents-learn names its head: extrinsic, curiosity, rnd or gail
    gamma: float
    ignores_endings: bool  # it bootstraps through true endings, so that they cost no novelty
    weight: float  # its share in the mean over the streams' advantages or values

    def tag(self, what: str) -> str:
        return reward_tag(self.name, what)


def reward_tag(name: str, what: str = "Reward") -> str:
    return f"Policy/{name.capitalize()} {what}"


def reward_streams(settings: LearningSettings) -> tuple[RewardStream, ...]:
    """The scene's comes first, and includes each signal whose ``gamma`` is ``shared``.

    If nothing is in it while there are others, its weight is 0.
    """
    own = {
        name: settings.gamma if each.gamma is None else each.gamma
        for name, each in settings.signals.items()
        if each.gamma != "shared"
    }
    has_scene = bool(settings.reward_scale or not own or len(own) < len(settings.signals))
    weight = 1 / (len(own) + has_scene)
    return (
        RewardStream(SCENE, settings.gamma, False, weight * has_scene),
        *(RewardStream(name, gamma, name in _NOVELTY, weight) for name, gamma in own.items()),
    )
