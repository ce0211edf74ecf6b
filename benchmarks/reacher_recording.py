"""Read ExpertReacher.demo and measure how well the stand-in's physics predicts it."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from google.protobuf.proto import parse_length_prefixed

from unity_rl.envs.arms import TICK, Engine
from unity_rl.envs.reacher import Reacher
from unity_rl.envs.settings import Parameters

# isort: split
from mlagents_envs.communicator_objects.agent_info_action_pair_pb2 import AgentInfoActionPairProto
from mlagents_envs.communicator_objects.brain_parameters_pb2 import BrainParametersProto
from mlagents_envs.communicator_objects.demonstration_meta_pb2 import DemonstrationMetaProto

BRAIN_OFFSET = 33
DECISION_PERIOD = Reacher.behavior.decision_period


@dataclass(frozen=True)
class Episode:
    observations: np.ndarray  # [records, 33]
    actions: np.ndarray  # [records, 4]
    rewards: np.ndarray  # [records], earned on the way to the record


@dataclass(frozen=True)
class Comparison:
    """Where a replay ended and where the recording did, one row per starting record."""

    start: np.ndarray  # observations
    recorded: np.ndarray
    predicted: np.ndarray
    recorded_reward: np.ndarray  # of the last decision
    predicted_reward: np.ndarray


def read_episodes(path: Path) -> list[Episode]:
    file = io.BytesIO(path.read_bytes())
    metadata = parse_length_prefixed(DemonstrationMetaProto, file)
    file.seek(BRAIN_OFFSET)
    parse_length_prefixed(BrainParametersProto, file)
    episodes: list[list[tuple]] = [[]]
    for _ in range(metadata.number_steps):
        pair = parse_length_prefixed(AgentInfoActionPairProto, file)
        info, action = pair.agent_info, pair.action_info.vector_actions_deprecated[:]
        # In this file a done record already holds the next episode's first observation.
        if info.done:
            episodes.append([])
        if action:
            episodes[-1].append((info.observations[0].float_data.data[:], action, info.reward))
    return [Episode(*map(np.array, zip(*rows, strict=True))) for rows in episodes if rows]


def replay(
    episodes: list[Episode], decisions: int, engine: Engine | None = None, action_shift: int = 0
) -> Comparison:
    """From every recorded state, apply the next `decisions` recorded actions without feedback."""
    observations = np.concatenate([episode.observations for episode in episodes])
    actions = np.concatenate([episode.actions for episode in episodes])
    rewards = np.concatenate([episode.rewards for episode in episodes])
    labels = np.repeat(range(len(episodes)), [len(episode.rewards) for episode in episodes])
    starts = np.flatnonzero(labels[:-decisions] == labels[decisions:])
    ends = starts + decisions

    scene = scene_at(observations[starts], engine)
    for decision in range(decisions):
        reward = np.zeros(len(starts))
        for _ in range(DECISION_PERIOD):
            scene.act(actions[starts + decision + action_shift])
            reward += scene.simulate()
    (predicted,) = scene.observe()
    return Comparison(observations[starts], observations[ends], predicted, rewards[ends], reward)


def scene_at(observations: np.ndarray, engine: Engine | None = None) -> Reacher:
    """Build a scene with one arm in the state of each of these [arms, 33] observations."""
    count = len(observations)
    scene = Reacher(count, np.random.default_rng(0), Parameters(()), engine)
    scene.reset(np.arange(count))
    scene.arms.restore(observations[:, :26])
    scene.goal_angle = np.degrees(np.arctan2(observations[:, 26], observations[:, 28]))
    scene.goal_speed = observations[:, 32]
    return scene


def hand_errors(comparison: Comparison, decisions: int) -> dict[str, np.ndarray]:
    """Distances from the recorded hand, for the stand-in and for two guesses without physics."""
    truth = scene_at(comparison.recorded).arms.hand_positions()
    arms = scene_at(comparison.start).arms
    hand = arms.hand_positions()
    speed = arms.velocity[:, 1] + np.cross(arms.angular_velocity[:, 1], hand - arms.position[:, 1])
    guesses = {
        "stand-in": scene_at(comparison.predicted).arms.hand_positions(),
        "hand stays still": hand,
        "hand keeps its velocity": hand + speed * decisions * DECISION_PERIOD * TICK,
    }
    return {name: np.linalg.norm(guess - truth, axis=1) for name, guess in guesses.items()}
