"""SAC with the networks of mlagents-learn, and going on from its checkpoints."""

import copy
import dataclasses
import json
import math
from pathlib import Path

import numpy as np
import peer
import pytest
import torch
from probes import make_algorithm, set_linear
from pytest import approx
from support import track, vector_spec

import unity_rl
from unity_rl.buffers.replay import ReplayBatch, ReplayBuffer
from unity_rl.buffers.sequences import pack
from unity_rl.models.critics import Observed
from unity_rl.rollout.tracker import Tracker
from unity_rl.storage.checkpoints import load_checkpoint
from unity_rl.types import Sensor, Spec

ROWS, LENGTH, TEMPERATURE = 12, 4, 0.3
VECTOR, GOAL = Sensor("vector", (3,)), Sensor("goal", (2,), role="goal")
CAMERA, LIST = Sensor("camera", (3, 20, 20)), Sensor("list", (4, 3), role="entities")
CASES = {  # the spec, whether there is memory, and the reward signals
    "continuous": (Spec((VECTOR,), 2), False, ()),
    "discrete": (Spec((VECTOR,), 0, (3, 2)), False, ()),
    "hybrid": (Spec((VECTOR,), 2, (3, 2)), False, ()),
    "streams": (Spec((VECTOR,), 2), False, ("curiosity", "rnd")),
    "memory": (Spec((VECTOR,), 0, (3,)), True, ("rnd",)),
    "sensors": (Spec((CAMERA, VECTOR, LIST, GOAL), 2), True, ()),
}
GAMMAS = {"extrinsic": 0.9, "curiosity": 0.7, "rnd": 0.5}


def make(spec, **settings):
    return make_algorithm("sac", spec, architecture="mlagents", **settings)


def describe(folder, spec, memory, signals):
    """Writes a batch of whole sequences, and returns what the peer is told of the case."""
    random, branches = np.random.default_rng(0), spec.discrete_branches
    arrays = {
        "allowed": np.ones((ROWS, sum(branches))),
        "done": np.arange(ROWS) % (2 * LENGTH) == LENGTH - 1,
        "continuous": random.uniform(-1, 1, (ROWS, spec.continuous_actions)),
        "discrete": random.integers(2, size=(ROWS, len(branches))),
        "noise": random.normal(size=(ROWS, spec.continuous_actions)),
        "rewards": random.normal(size=(1 + len(signals), ROWS)),
    }
    arrays["allowed"][::2, 2:3] = 0
    for index, sensor in enumerate(spec.sensors):
        seen = random.uniform(size=(ROWS // LENGTH, LENGTH + 1, *sensor.shape))
        for name, part in ("now", seen[:, :-1]), ("next", seen[:, 1:]):
            arrays[f"{name}_{index}"] = part.reshape(ROWS, *sensor.shape)
    folder.mkdir()
    np.savez(folder / "batch.npz", **{key: np.float32(each) for key, each in arrays.items()})
    network = {"hidden_units": 8, "num_layers": 2, "normalize": True}
    if memory:
        network["memory"] = {"memory_size": 6, "sequence_length": LENGTH}
    config = {
        "trainer_type": "sac",
        "hyperparameters": {"learning_rate": 0.005, "tau": 0.2, "init_entcoef": TEMPERATURE},
        "network_settings": network,
        "reward_signals": {name: {"gamma": GAMMAS[name]} for name in ("extrinsic", *signals)},
    }
    sensors = [(each.shape, each.role) for each in spec.sensors]
    actions = {"continuous": spec.continuous_actions, "branches": branches}
    return {"config": config, "sensors": sensors, **actions}


@pytest.fixture(scope="module")
def from_peer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sac")
    cases = {name: describe(folder / name, *case) for name, case in CASES.items()}
    (folder / "cases.json").write_text(json.dumps(cases))
    peer.run_in_peer(
        peer.ROOT / "tests" / "peer_programs" / "sac_optimizer.py", folder / "cases.json"
    )
    return folder


def loaded(case, modules):
    spec, memory, signals = CASES[case]
    algorithm = make(
        spec,
        hidden_sizes=[8, 8],
        gamma=GAMMAS["extrinsic"],
        # It has a coefficient for each branch, and takes the mean of their bonuses.
        temperature=TEMPERATURE / max(len(spec.discrete_branches), 1),
        memory={"size": 6, "sequence_length": LENGTH} if memory else None,
        **{name: {"gamma": GAMMAS[name]} for name in signals},
    )
    algorithm.load_mlagents(modules)
    return algorithm


def batch_of(arrays, spec, memory):
    blank = [torch.zeros(ROWS, 6)] * memory
    now, following = (
        [arrays[f"{name}_{index}"] for index in range(len(spec.sensors))] + blank
        for name in ("now", "next")
    )
    forbidden, steps = arrays["allowed"] == 0, torch.ones(ROWS, dtype=torch.int64)
    windows = pack(np.arange(ROWS) % LENGTH == 0, LENGTH, torch.device("cpu")) if memory else None
    return ReplayBatch(
        *(now, forbidden, arrays["continuous"], arrays["discrete"].long(), arrays["rewards"]),
        *(steps, arrays["done"] > 0, following, forbidden, steps, None, windows),
    )


@pytest.mark.mlagents
@pytest.mark.parametrize("case", CASES)
def test_values_losses_and_the_next_update_are_theirs(case, from_peer, monkeypatch):
    folder, (spec, memory, _) = from_peer / case, CASES[case]
    arrays = {key: torch.tensor(each) for key, each in np.load(folder / "batch.npz").items()}
    algorithm = loaded(case, torch.load(folder / "saved.pt", weights_only=True))
    theirs, batch = (
        torch.load(folder / "results.pt", weights_only=True),
        batch_of(arrays, spec, memory),
    )

    seen = Observed(torch.zeros(0), batch.observations, batch.windows)
    values = {
        "critics": algorithm.critics.estimate(seen, batch.continuous_actions),
        "value": algorithm.value.estimate(seen),
        "target": algorithm.target.network.estimate(seen),
    }
    for name, ours in values.items():
        torch.testing.assert_close(ours.squeeze(3), theirs[name], rtol=0, atol=1e-5)

    monkeypatch.setattr(torch, "randn_like", lambda like: arrays["noise"])
    soft = algorithm.soft_values(
        algorithm.critics,
        seen._replace(features=algorithm.policy.encode(batch.observations, batch.windows)[0]),
        batch.forbidden,
    )
    if case == "hybrid":  # there it subtracts the continuous actions' bonus, where SAC adds it
        bonus = soft.entropies["Continuous"] * (TEMPERATURE + TEMPERATURE / 2)
        soft = soft._replace(values=soft.values - bonus)
    value_loss = (values["value"].squeeze(3) - soft.values).square().mean().item()
    assert value_loss / 2 == approx(theirs["losses"]["Losses/Value Loss"], rel=1e-4)

    metrics, _ = algorithm.learn(batch)
    for tag in "Losses/Q1 Loss", "Losses/Q2 Loss":
        assert metrics[tag].item() / 2 == approx(theirs["losses"][tag], rel=1e-4)
    after = loaded(case, theirs["after"])
    for ours, expected in zip(
        algorithm.critics.parameters(), after.critics.parameters(), strict=True
    ):
        torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)  # a step is 5e-3


@pytest.mark.mlagents
def test_a_real_run_that_needs_memory_keeps_its_score():
    rates = {"learning_rate": 3e-3, "tau": 0.03, "steps_per_update": 10, "init_entcoef": 0.05}
    behavior = {
        "trainer_type": "sac",
        "hyperparameters": {"batch_size": 256, **rates},
        "network_settings": {
            "hidden_units": 32,
            "memory": {"memory_size": 32, "sequence_length": 16},
        },
        "reward_signals": {"extrinsic": {"gamma": 0.9}},
        "max_steps": 7500,
    }
    config, build = (
        peer.write_config({"behaviors": {"Recall": behavior}}),
        peer.make_build("recall"),
    )
    peer.mlagents_learn(config, "--env", build, "--run-id", "a", "--seed", 1)
    peer.write_config({"behaviors": {"Recall": behavior | {"max_steps": 15_000}}})
    unity_rl.train(config, env=build, run_id="a", resume=True, progress=False)
    saved = load_checkpoint(max(Path("results/a/Recall").glob("checkpoint-15*.pt")))
    assert not saved.algorithm["critics"]["is_imported"]
    assert saved.algorithm["log_temperatures"]["Discrete"].exp() < 0.025
    assert np.mean(saved.recent_returns) > 0.9  # chance gives 0.25


def stored_recall(**settings):
    spec = Spec((Sensor("SignAndDoors", (5,)),), 0, (4,))
    memory = {"size": 32, "sequence_length": 16}
    algorithm = make(spec, hidden_sizes=[32, 32], memory=memory, **settings)
    path = peer.STORED / "sac_recall" / "Recall" / "checkpoint.pt"
    return algorithm, torch.load(path, weights_only=True)


def test_a_stored_checkpoint_gives_its_heads_and_adams_averages():
    algorithm, modules = stored_recall(rnd={}, normalize_observations=False)
    algorithm.load_mlagents(modules)
    bias = modules["Optimizer:q_network"]["q2_network.value_heads.value_heads.extrinsic.bias"]
    assert torch.equal(algorithm.critics.layers[0].bias[1, 0], bias)
    assert not algorithm.critics.signal_heads["rnd"].weight.any()
    *_, last = modules["Optimizer:value_optimizer"]["state"].values()  # the value head's bias
    ours = algorithm.optimizers["value_optimizer"].state_dict()
    assert ours["squares"][1].item() == approx(4 * last["exp_avg_sq"].item())
    assert ours["steps"][0] == last["step"] > 0


def fill(algorithm, rounds, reward=1):
    """Eight agents, whose episodes never end."""
    tracker = Tracker(vector_spec())
    for step in range(rounds + 1):
        steps = track(tracker, [(key, (step + key) % 5, reward, None) for key in range(8)])[0]
        if len(steps) and algorithm.context.spec.discrete_branches:
            allowed = np.zeros((8, 3), bool)
            steps = dataclasses.replace(
                steps,
                forbidden=allowed,
                next_forbidden=allowed,
                discrete_actions=np.zeros((8, 1), np.int64),
                continuous_actions=np.zeros((8, 0), np.float32),
            )
        if len(steps):
            algorithm.observe(steps)
    return algorithm


def fixed_choice(**settings):
    """Its critics value three actions at 0, 0.2 and 0.4. Its policy is the best at α = 0.1."""
    settings = {"batch_size": 8, "warmup": {"steps": 0}, "learning_rate": 1e-9} | settings
    algorithm = make(vector_spec(1, 0, (3,)), hidden_sizes=[1], max_steps=100, **settings)
    set_linear(algorithm.critics.layers[0], [0.0] * 6, [[0, 0.2, 0.4]] * 2)
    set_linear(algorithm.policy.actor.head, [0.0] * 3, [0.0, 2, 4])
    return algorithm


@pytest.mark.parametrize(("normalize", "start"), [(False, 1), (True, 1), (False, 0.05)])
def test_imported_weights_wait_for_replay_and_then_set_the_temperature(normalize, start):
    settings = {"learn_temperature": True, "temperature": start, "normalize_rewards": normalize}
    source, algorithm = fixed_choice(), fixed_choice(**settings)
    source.critics.is_imported.fill_(True)
    algorithm.load_weights(source.state_dict())
    fill(algorithm, 19, reward=6).update()
    assert algorithm.updates == 0
    fill(algorithm, 1, reward=6).update()
    assert algorithm.updates == 2
    scale = 0.1 if normalize else 1  # a unit is 6 / √(1 − 0.8²)
    assert algorithm.critics.layers[0].bias[0, 0, 2].item() == approx(0.4 * scale, rel=0.02)
    temperature = algorithm.metrics()["Policy/Discrete Entropy Coeff"]
    assert temperature == approx(min(0.1 * scale, start), rel=0.02)


def test_the_temperature_that_continuous_actions_imply():
    torch.manual_seed(0)
    algorithm = fill(make(vector_spec(), hidden_sizes=[1], batch_size=256), 40)
    set_linear(algorithm.policy.actor.head, [0.0, 0], [0, math.log(0.05)])
    algorithm.critics.estimate = lambda seen, actions: -4 * actions.square().expand(2, 1, -1, 1)
    # Where tanh is straight, the best σ² for Q = −k a² is α / 2k.
    assert algorithm.implied_temperatures()["Continuous"] == approx(8 * 0.05**2, rel=0.08)


def test_a_return_includes_the_entropy_of_the_steps_in_between():
    algorithm = fixed_choice(n_step=3, gamma=0.5, temperature=2, batch_size=64)
    set_linear(algorithm.policy.actor.head, [0.0] * 3, [0.0] * 3)
    batch = fill(algorithm, 3).sample()
    bonus = 2 * math.log(3)
    expected = {1: 1, 2: 1.5 + 0.5 * bonus, 3: 1.75 + 0.75 * bonus}
    assert batch.rewards[0].tolist() == approx([expected[each] for each in batch.steps.tolist()])
    assert set(batch.steps.tolist()) == {1, 2, 3}


def test_the_actor_alone_trains_the_policys_body():
    algorithm = fill(make(vector_spec(), hidden_sizes=[4], batch_size=8), 2)
    body = algorithm.policy.body_parameters()
    before = copy.deepcopy(body)
    algorithm.actor_optimizer.set_learning_rate(0)
    algorithm.learn(algorithm.sample())
    assert all(map(torch.equal, body, before))
    algorithm.actor_optimizer.set_learning_rate(0.1)
    algorithm.learn(algorithm.sample())
    assert not any(map(torch.equal, body, before))


@pytest.mark.parametrize("capacity", [40, 400])
def test_aligned_sequences_begin_at_multiples_of_their_length(capacity):
    replay, tracker = ReplayBuffer(vector_spec(), capacity, 0), Tracker(vector_spec())
    for step in range(45):  # each observation is its place in an episode of 11 steps
        entries = [(key, step % 12, 0, "terminal" if step % 12 == 11 else None) for key in (0, 1)]
        replay.add(track(tracker, entries)[0])
        if step % 5 == 4:
            batch = replay.sample_sequences(200, 4, 1, 0.9, aligned=True)
    places = batch.observations[0][batch.windows.starts.flatten()[batch.windows.places], 0]
    oldest = replay.observations[0][replay.held.start % capacity, 0]
    assert set(places.tolist()) == {0, 4, 8, oldest}
