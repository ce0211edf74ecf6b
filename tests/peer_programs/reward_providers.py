"""What mlagents-learn's reward providers make of some steps: reward_providers.py CASES RESULTS.

Each has learned a little, so that its normalisers and VAIL's beta have moved. Random draws are then
fixed, at a quarter for a uniform one and a half for a normal one.
"""

import copy
import sys
from unittest import mock

import numpy as np
import torch
from mlagents.trainers.buffer import AgentBuffer, BufferKey
from mlagents.trainers.settings import RewardSignalSettings, RewardSignalType
from mlagents.trainers.torch_entities.components import reward_providers
from mlagents.trainers.trajectory import ObsUtil
from mlagents_envs.base_env import (
    ActionSpec,
    BehaviorSpec,
    DimensionProperty,
    ObservationSpec,
    ObservationType,
)

PROPERTIES = {
    1: (DimensionProperty.NONE,),
    2: (DimensionProperty.VARIABLE_SIZE, DimensionProperty.NONE),
    3: (DimensionProperty.NONE, *[DimensionProperty.TRANSLATIONAL_EQUIVARIANCE] * 2),
}


def buffer_of(steps):
    buffer = AgentBuffer()
    for index, (before, after) in enumerate(zip(steps["before"], steps["after"], strict=True)):
        buffer[ObsUtil.get_name_at(index)].extend(before.numpy())
        buffer[ObsUtil.get_name_at_next(index)].extend(after.numpy())
    buffer[BufferKey.CONTINUOUS_ACTION].extend(steps["continuous"].numpy())
    buffer[BufferKey.DISCRETE_ACTION].extend(steps["discrete"].numpy())
    buffer[BufferKey.DONE].extend(steps["ended"].numpy())
    buffer[BufferKey.MASKS].extend(np.ones(len(steps["ended"])))
    return buffer


def run(case):
    sensors = [
        ObservationSpec(shape, PROPERTIES[len(shape)], ObservationType(int(is_goal)), "")
        for shape, is_goal in case["sensors"]
    ]
    spec = BehaviorSpec(sensors, ActionSpec(*case["actions"]))
    kind = RewardSignalType(case["name"])
    settings = RewardSignalSettings.structure({kind.value: case["settings"]}, dict)[kind]
    steps, expert = buffer_of(case["steps"]), buffer_of(case["expert"])
    expert.sample_mini_batch = lambda *_: expert
    with mock.patch.object(
        reward_providers.gail_reward_provider, "demo_to_buffer", return_value=(spec, expert)
    ):
        provider = reward_providers.create_reward_provider(kind, spec, settings)
    modules = provider.get_modules()
    spreads = {key: each.state_dict() for key, each in copy.deepcopy(modules).items()}
    for _ in range(3):
        provider.update(steps)
    result = {"first": spreads}
    result["modules"] = {key: each.state_dict() for key, each in copy.deepcopy(modules).items()}
    # Plain descent, so that the step shows the size of the gradient too.
    provider.optimizer = torch.optim.SGD(provider.optimizer.param_groups[0]["params"], case["rate"])
    with (
        mock.patch("torch.rand", lambda shape: torch.full(shape, 0.25)),
        mock.patch("torch.randn_like", lambda like: torch.full_like(like, 0.5)),
        mock.patch("mlagents.trainers.torch_entities.encoders.Normalizer.update"),
    ):
        result["rewards"] = torch.tensor(provider.evaluate(steps) * provider.strength)
        result["metrics"] = {tag: float(each) for tag, each in provider.update(steps).items()}
        result["rewards_after"] = torch.tensor(provider.evaluate(steps) * provider.strength)
    return result | {"ignores_endings": provider.ignore_done}


torch.manual_seed(0)
torch.save({key: run(case) for key, case in torch.load(sys.argv[1]).items()}, sys.argv[2])
