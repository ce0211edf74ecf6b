"""sac_optimizer.py CASES.json: mlagents-learn's SAC optimiser makes some updates on a batch, is
saved, and makes one more. A case's folder holds batch.npz, and gains saved.pt and results.pt."""

import copy
import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from mlagents.plugins.trainer_type import register_trainer_plugins
from mlagents.trainers.buffer import AgentBuffer, BufferKey, RewardSignalUtil
from mlagents.trainers.sac.trainer import SACTrainer
from mlagents.trainers.settings import RunOptions
from mlagents.trainers.trajectory import ObsUtil
from mlagents_envs import base_env

PROPERTIES = {1: (1,), 2: (4, 1), 3: (1, 2, 2)}  # of a vector, a BufferSensor and an image


def make_optimizer(folder, case):
    sensors = [
        base_env.ObservationSpec(
            tuple(shape),
            tuple(map(base_env.DimensionProperty, PROPERTIES[len(shape)])),
            base_env.ObservationType(role == "goal"),
            "",
        )
        for shape, role in case["sensors"]
    ]
    actions = base_env.ActionSpec(case["continuous"], tuple(case["branches"]))
    settings = RunOptions.from_dict({"behaviors": {"A": case["config"]}}).behaviors["A"]
    trainer = SACTrainer("A", 1, settings, True, False, 0, str(folder))
    trainer.policy = trainer.create_policy(None, base_env.BehaviorSpec(sensors, actions))
    return trainer.create_optimizer()


def make_buffer(arrays, optimizer, sensors):
    count, size = len(arrays["done"]), optimizer.policy.m_size
    columns = {
        BufferKey.ACTION_MASK: arrays["allowed"],
        BufferKey.DONE: arrays["done"],
        BufferKey.MASKS: np.ones(count),
        BufferKey.CONTINUOUS_ACTION: arrays["continuous"],
        BufferKey.DISCRETE_ACTION: arrays["discrete"],
    }
    if size:
        columns[BufferKey.MEMORY] = columns[BufferKey.CRITIC_MEMORY] = np.zeros((count, size))
    for index in range(sensors):
        columns[ObsUtil.get_name_at(index)] = arrays[f"now_{index}"]
        columns[ObsUtil.get_name_at_next(index)] = arrays[f"next_{index}"]
    for name, rewards in zip(optimizer.stream_names, arrays["rewards"], strict=True):
        columns[RewardSignalUtil.rewards_key(name)] = rewards
    buffer = AgentBuffer()
    for key, values in columns.items():
        buffer[key].set(list(values))
    return buffer


def run_case(folder, case):
    torch.manual_seed(0)
    optimizer, arrays = make_optimizer(folder, case), np.load(folder / "batch.npz")
    policy, sensors = optimizer.policy, len(case["sensors"])
    buffer = make_buffer(arrays, optimizer, sensors)
    sequences = buffer.num_experiences // policy.sequence_length
    policy.actor.update_normalization(buffer)

    def modules():
        both = policy.get_modules() | optimizer.get_modules()
        return copy.deepcopy({name: each.state_dict() for name, each in both.items()})

    for _ in range(5):
        optimizer.update(buffer, sequences)
    if policy.m_size:  # it starts the target's LSTM with a step of the value network's
        optimizer.target_network.load_state_dict(optimizer.critic.state_dict())
    for coefficient in optimizer._log_ent_coef.parameters():
        coefficient.data.fill_(np.log(case["config"]["hyperparameters"]["init_entcoef"]))
    torch.save(modules(), folder / "saved.pt")

    observations = [torch.tensor(arrays[f"now_{index}"]) for index in range(sensors)]
    blank = torch.zeros(1, sequences, policy.m_size)
    memory = {"memories": blank, "sequence_length": policy.sequence_length}
    outputs = {
        "critics": optimizer.q_network(observations, torch.tensor(arrays["continuous"]), **memory),
        "value": optimizer.critic(observations, **memory)[:1],
        "target": optimizer.target_network(observations, **memory)[:1],
    }
    results = {
        name: torch.stack([torch.stack(list(heads.values())) for heads in networks]).detach()
        for name, networks in outputs.items()
    }
    with mock.patch("torch.randn_like", return_value=torch.tensor(arrays["noise"])):
        losses = optimizer.update(buffer, sequences)
    torch.save(results | {"losses": losses, "after": modules()}, folder / "results.pt")


register_trainer_plugins()
for name, case in json.loads(Path(sys.argv[1]).read_text()).items():
    run_case(Path(sys.argv[1]).parent / name, case)
