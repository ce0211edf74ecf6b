"""Values, baselines, returns and advantages, against those of mlagents-learn's own trainers."""

import json

import numpy as np
import peer
import pytest
import torch
from models.test_mlagents import CAMERA, GOAL, ROWS, A
from probes import make_algorithm

from unity_rl.buffers.sequences import pack
from unity_rl.models.mlagents_weights import implied_settings
from unity_rl.rollout.transitions import Membership, Transitions
from unity_rl.types import Spec

pytestmark = pytest.mark.mlagents

STEPS, HALF, SIZE = 10, 5, 12
GROUPS = np.array([1, 1, 1, 2, 2, 3])
ENDINGS = np.array(["terminal"] * 3 + ["truncated"] * 2 + [""])
AGENTS = len(GROUPS)
MEMORY = {"memory": {"memory_size": SIZE, "sequence_length": 2}}
SIGNALS = {"curiosity": {"gamma": 0.7, "strength": 0.1}, "rnd": {"gamma": 0.95, "strength": 0.01}}
SCENE = {"extrinsic": {"gamma": 0.8}}
CASES = {
    "plain": ("ppo", (A,), {"normalize": True}, SCENE),
    "signals": ("ppo", (A, CAMERA), {}, SCENE | SIGNALS),
    "only_signals": ("ppo", (A,), {}, SIGNALS),
    "memory": ("ppo", (GOAL, A, ROWS), MEMORY, SCENE | SIGNALS),
    "shared": ("ppo", (A,), MEMORY, SCENE | SIGNALS),
    "groups": ("poca", (A, ROWS, GOAL, CAMERA), {"normalize": True}, SCENE),
    "groups_with_memory": ("poca", (A,), MEMORY, SCENE | SIGNALS),
}


def make_inputs(sensors, random):
    inputs = {
        "groups": GROUPS,
        "continuous": 2 * random.standard_normal((STEPS, AGENTS, 2), np.float32),
        "discrete": random.integers((3, 2), size=(STEPS, AGENTS, 2)),
        "rewards": random.standard_normal((STEPS, AGENTS), np.float32),
    }
    for index, sensor in enumerate(sensors):
        pixels = random.integers(256, size=(STEPS + 1, AGENTS, *sensor.shape))
        inputs[f"seen_{index}"] = np.float32(pixels / 255)
    return inputs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("critics"), {}
    for name, (trainer, sensors, network, signals) in CASES.items():
        config = {
            "trainer_type": trainer,
            "hyperparameters": {"lambd": 0.9}
            | ({"shared_critic": True} if name == "shared" else {}),
            "network_settings": {"hidden_units": 20} | network,
            "reward_signals": signals,
        }
        spec = Spec(sensors, 2, (3, 2)).to_dict()
        cases[name] = {"config": config, "spec": spec, "endings": ENDINGS.tolist()}
        (folder / name).mkdir()
        np.savez(folder / name / "inputs.npz", **make_inputs(sensors, np.random.default_rng(0)))
    (folder / "cases.json").write_text(json.dumps(cases))
    peer.run_in_peer(peer.ROOT / "tests" / "peer_programs" / "critics.py", folder / "cases.json")
    return folder


def transitions(inputs, policy, sensors):
    """Every agent's first step, then every agent's second..."""
    seen = [inputs[f"seen_{index}"] for index in range(len(sensors))]
    if policy.memory_size:
        states = [torch.zeros(AGENTS, SIZE)]
        for step in range(STEPS):
            states.append(policy.encode([*(torch.tensor(x[step]) for x in seen), states[-1]])[1])
        seen.append(torch.stack(states).detach().numpy())

    def rows(array):
        return array.reshape(STEPS * AGENTS, *array.shape[2:])

    numbers, rewards = np.arange(STEPS * AGENTS), rows(inputs["rewards"])
    times, forbidden = numbers // AGENTS, np.zeros((len(numbers), 5), bool)
    endings = np.where(times == STEPS - 1, np.tile(ENDINGS, STEPS), "")
    return Transitions(
        numbers=numbers,
        previous=np.maximum(numbers - AGENTS, -1),
        workers=0 * numbers,
        observations=tuple(rows(each[:-1]) for each in seen),
        forbidden=forbidden,
        continuous_actions=rows(inputs["continuous"]) / 3,
        discrete_actions=rows(inputs["discrete"]),
        log_probabilities=0 * rewards,
        rewards=rewards,
        branch_rewards=rewards[:, None],
        next_observations=tuple(rows(each[1:]) for each in seen),
        next_forbidden=forbidden,
        terminated=endings == "terminal",
        truncated=endings == "truncated",
        membership=Membership(np.tile(GROUPS, STEPS), times, times + 1, rewards),
    )


@pytest.mark.parametrize("name", CASES)
def test_a_loaded_critic_judges_two_rollouts_as_they_do(name, folder):
    trainer, sensors, _, signals = CASES[name]
    spec, theirs = Spec(sensors, 2, (3, 2)), np.load(folder / name / "outputs.npz")
    modules = torch.load(folder / name / "checkpoint.pt", weights_only=True)
    settings = implied_settings(modules, spec) | {k: SIGNALS[k] for k in signals if k in SIGNALS}
    settings |= {"gae_lambda": 0.9, "reward_scale": float("extrinsic" in signals)}
    algorithm = make_algorithm(spec=spec, **settings)
    algorithm.load_mlagents(modules)
    steps = transitions(np.load(folder / name / "inputs.npz"), algorithm.policy, sensors)
    columns = [i for i, stream in enumerate(algorithm.streams) if stream.name in signals]

    def check(ours, kind, part):
        expected = np.stack([theirs[f"{kind}/{each}"][part].ravel() for each in signals], axis=1)
        np.testing.assert_allclose(ours.detach()[:, columns], expected, 1e-5, 1e-5, err_msg=kind)

    for part in slice(0, HALF), slice(HALF, STEPS):
        rollout = algorithm.reward_scaler.shape(steps[part.start * AGENTS : part.stop * AGENTS])
        bonuses = [theirs[f"rewards/{each.name}"][part].ravel() for each in algorithm.streams[1:]]
        whole = algorithm.prepare(rollout, bonuses)
        check(whole.returns, "returns", part)
        mean = theirs["advantages"][part].ravel()
        np.testing.assert_allclose(whole.advantages, (mean - mean.mean()) / mean.std(), atol=2e-5)

        # As in an update, each agent's steps are a sequence that starts from its first state.
        order = torch.arange(len(rollout)).view(HALF, AGENTS).T.flatten()
        windows = pack(np.arange(len(rollout)) % HALF == 0, HALF, torch.device("cpu"))
        states = None if whole.critic_states is None else whole.critic_states[order]
        seen = [each[order] for each in whole.observations]
        if trainer == "poca":
            actions = whole.continuous_actions, whole.discrete_actions
            groups = algorithm._gather(whole.observations, *actions, whole.teammates[order])
            values, baselines = algorithm.evaluate_groups(groups, states, windows)
            check(baselines[order.argsort()], "baselines", part)
        elif algorithm.shared_body:
            values = algorithm.apply_heads(algorithm.policy.encode(seen, windows)[0])
        else:
            values = algorithm.apply_heads(algorithm.critic(seen, states, windows))
        check(values[order.argsort()], "values", part)
