"""critics.py CASES.json: mlagents-learn's PPO and POCA judge the episodes in each case's folder.

It holds inputs.npz, of [steps, agents, ...], and gains checkpoint.pt and outputs.npz. Each episode
reaches the trainer as two trajectories.
"""

import collections
import json
import sys
from pathlib import Path

import numpy as np
import torch
from mlagents.trainers.buffer import BufferKey, RewardSignalUtil
from mlagents.trainers.settings import RunOptions
from mlagents.trainers.torch_entities.action_log_probs import LogProbsTuple
from mlagents.trainers.trajectory import AgentExperience, AgentStatus, Trajectory
from mlagents_envs.base_env import ActionTuple
from networks import TRAINERS, behavior_spec

KEYS = {
    "baselines": RewardSignalUtil.baseline_estimates_key,
    "rewards": RewardSignalUtil.rewards_key,
    "returns": RewardSignalUtil.returns_key,
}


def trajectory(inputs, case, agent, steps):
    groups, ending = inputs["groups"], case["endings"][agent]
    mates = [i for i, group in enumerate(groups) if group == groups[agent] and i != agent]

    def seen(step, who):
        return [inputs[f"seen_{i}"][step, who] for i in range(len(case["spec"]["sensors"]))]

    def status(step, who):
        action = ActionTuple(inputs["continuous"][step, who], inputs["discrete"][step, who])
        is_done = bool(ending) and step == len(inputs["rewards"]) - 1
        return AgentStatus(seen(step, who), inputs["rewards"][step, who], action, is_done)

    experiences = []
    for step in steps:
        own = status(step, agent)
        experiences.append(
            AgentExperience(
                **own._asdict(),
                action_probs=LogProbsTuple(own.action.continuous, own.action.discrete),
                action_mask=None,
                prev_action=own.action.discrete,
                interrupted=own.done and ending == "truncated",
                memory=None,
                group_status=[status(step, each) for each in mates],
                group_reward=0.0,
            )
        )
    later = [seen(steps.stop, each) for each in mates]
    return Trajectory(experiences, seen(steps.stop, agent), later, str(agent), "A")


def run_case(folder, case):
    torch.manual_seed(0)
    settings = RunOptions.from_dict({"behaviors": {"A": case["config"]}}).behaviors["A"]
    trainer = TRAINERS[settings.trainer_type]("A", 1, settings, True, False, 0, str(folder))
    trainer.add_policy(Identifiers("A"), trainer.create_policy(None, behavior_spec(case["spec"])))
    optimizer, inputs = trainer.optimizer, dict(np.load(folder / "inputs.npz"))
    for each in optimizer.critic.parameters():
        if each.requires_grad:
            each.data += torch.randn_like(each) * (0.5 / each.shape[-1] ** 0.5)
    buffers, length = [], len(inputs["rewards"])
    trainer._append_to_update_buffer = buffers.append
    trainer._process_trajectory(trajectory(inputs, case, 0, range(length)))  # for the normalisers
    trainer.is_training = False
    modules = trainer.model_saver.modules
    torch.save({key: each.state_dict() for key, each in modules.items()}, folder / "checkpoint.pt")

    # A buffer's values are overwritten by its returns, so they are noted as they are made.
    middle = "_and_baseline" * (settings.trainer_type == "poca")
    method, estimates = f"get_trajectory{middle}_value_estimates", []
    estimate = getattr(optimizer, method)
    setattr(optimizer, method, lambda *given: estimates.append(estimate(*given)) or estimates[-1])

    outputs = collections.defaultdict(list)
    for agent in range(len(inputs["groups"])):
        # It keeps one state of the critic's LSTM for all agents.
        for name in "critic", "value", "baseline":
            getattr(optimizer, f"{name}_memory_dict", {}).clear()
        buffers.clear()
        for steps in range(length // 2), range(length // 2, length):
            trainer._process_trajectory(trajectory(inputs, case, agent, steps))
        for name in optimizer.reward_signals:
            outputs[f"values/{name}"].append([x for each in estimates[-2:] for x in each[0][name]])
        keys = {f"{a}/{b}": key(b) for a, key in KEYS.items() for b in optimizer.reward_signals}
        for name, key in (keys | {"advantages": BufferKey.ADVANTAGES}).items():
            if key in buffers[0]:
                outputs[name].append([float(x) for each in buffers for x in each[key]])
    np.savez(folder / "outputs.npz", **{k: np.float32(each).T for k, each in outputs.items()})


Identifiers = collections.namedtuple("Identifiers", "behavior_id")
for name, case in json.loads(Path(sys.argv[1]).read_text()).items():
    run_case(Path(sys.argv[1]).parent / name, case)
