"""networks.py CASES.json: mlagents-learn builds, disturbs, saves and runs each case's networks.

A case's folder holds inputs.npz, and gains a checkpoint with its model, fresh.pt and outputs.npz.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from mlagents.plugins.trainer_type import register_trainer_plugins
from mlagents.trainers.model_saver.torch_model_saver import TorchModelSaver
from mlagents.trainers.poca.trainer import POCATrainer
from mlagents.trainers.ppo.trainer import PPOTrainer
from mlagents.trainers.sac.trainer import SACTrainer
from mlagents.trainers.settings import RunOptions
from mlagents_envs import base_env

TRAINERS = {"ppo": PPOTrainer, "poca": POCATrainer, "sac": SACTrainer}
PROPERTIES = {1: (1,), 2: (4, 1), 3: (1, 2, 2)}  # of a vector, a BufferSensor and an image


def behavior_spec(spec):
    sensors = [
        base_env.ObservationSpec(
            tuple(each["shape"]),
            tuple(map(base_env.DimensionProperty, PROPERTIES[len(each["shape"])])),
            base_env.ObservationType(each["role"] == "goal"),
            each["name"],
        )
        for each in spec["sensors"]
    ]
    actions = base_env.ActionSpec(spec["continuous_actions"], tuple(spec["discrete_branches"]))
    return base_env.BehaviorSpec(sensors, actions)


def count_observations(actor, observations):
    for processor, values in zip(actor.network_body.processors, observations, strict=True):
        if values.ndim == 2:
            processor.update_normalization(values)


def run(actor, observations, inputs, length=1):
    """Rows are ``length`` steps of one agent, then those of the next."""
    memory = inputs["memory"][None, ::length]
    hidden, memory = actor.network_body(observations, memories=memory, sequence_length=length)
    continuous, discrete = actor.action_model._get_dists(hidden, inputs["allowed"])
    outputs = {"memory": memory[0]} if actor.memory_size else {}
    if continuous:
        outputs |= {"means": continuous.mean, "deviations": continuous.std}
    if discrete:
        outputs["probabilities"] = torch.cat([each.probs for each in discrete], dim=1)
    return outputs


def run_case(folder, case):
    torch.manual_seed(0)
    settings = RunOptions.from_dict({"behaviors": {"A": case["config"]}}).behaviors["A"]
    trainer = TRAINERS[settings.trainer_type]("A", 1, settings, True, False, 0, str(folder))
    trainer.policy = trainer.create_policy(None, behavior_spec(case["spec"]))
    saver, actor = TorchModelSaver(settings, str(folder)), trainer.policy.actor
    saver.register(trainer.policy)
    saver.register(trainer.create_optimizer())
    torch.save(actor.state_dict(), folder / "fresh.pt")

    inputs = {key: torch.tensor(each) for key, each in np.load(folder / "inputs.npz").items()}
    usual, odd, later = (
        [inputs[f"{kind}_{index}"] for index in range(len(case["spec"]["sensors"]))]
        for kind in ("usual", "odd", "later")
    )
    parameters = [each for each in actor.parameters() if each.requires_grad]
    for each in parameters:
        spread = 0.2 if each.std() == 0 or each.numel() == 1 else 0.5 * each.std().item()
        each.data += spread * torch.randn_like(each)
    for _ in range(20):
        count_observations(actor, usual)
    saver.save_checkpoint("A", 1)

    results = {"usual": run(actor, usual, inputs), "odd": run(actor, odd, inputs)}
    results["sequences"] = run(actor, usual, inputs, case["length"])
    for _ in range(8):
        count_observations(actor, later)
    results["counted"] = run(actor, later, inputs)
    sum(each.square().sum() for each in results["counted"].values()).backward()
    torch.optim.SGD(parameters, case["rate"]).step()
    results["trained"] = run(actor, later, inputs)
    arrays = {
        f"{stage}/{name}": each.detach().numpy()
        for stage, outputs in results.items()
        for name, each in outputs.items()
    }
    np.savez(folder / "outputs.npz", **arrays)


register_trainer_plugins()
if __name__ == "__main__":
    for name, case in json.loads(Path(sys.argv[1]).read_text()).items():
        run_case(Path(sys.argv[1]).parent / name, case)
