"""The fast ways of running an update give what the plain way gives."""

import copy
import dataclasses
import functools
import itertools

import gymnasium
import numpy as np
import pytest
import torch
from probes import make_algorithm, write_recording
from support import make_steps

from unity_rl import tape as repeating
from unity_rl import tape as tape_module
from unity_rl.buffers.replay import DeviceReplay
from unity_rl.pools.gym import GymPool
from unity_rl.rollout.collector import Collector
from unity_rl.rollout.tracker import Tracker
from unity_rl.runner import hardware
from unity_rl.settings.loading import load_settings
from unity_rl.tape import FastStep, Tape, record
from unity_rl.types import Sensor, Spec

CPU = torch.device("cpu")
COURIERS = "unity_rl.envs.couriers:Couriers-v0"
SCHEDULES = {"clip_schedule": "linear", "entropy_schedule": "linear", "critic_epochs": 2}
CASES = [
    *((name, "Pendulum-v1", {}) for name in ("sac", "ppo", "ddpg", "td3", "cacla")),
    *((name, COURIERS, {}) for name in ("sac", "ppo", "dqn")),
    ("sac", "Pendulum-v1", {"value_network": True, "activation": "relu", "loss": "huber"}),
    ("ddpg", "Pendulum-v1", {"critic_weight_decay": 0.1, "max_gradient_norm": 0.1}),
    ("td3", "Pendulum-v1", {"prioritized_replay": {"enabled": True}, "target_update_interval": 3}),
    ("ppo", COURIERS, {"shared_body": True, "activation": "tanh"} | SCHEDULES),
    ("ppo", COURIERS, {"action_ratios": "separate"}),
    ("dqn", COURIERS, {"frozen_heads": [0], "exploration": {"kind": "softmax", "steps": 300}}),
]
MEMORY = {"memory": {"size": 8, "sequence_length": 4}, "attention_size": 8}
RECORDING = {"path": "expert.demo"}
SIGNALS = {"curiosity": {}, "rnd": {}, "gail": RECORDING | {"use_actions": True}}
PARTS = [
    *((name, "Pendulum-v1", MEMORY) for name in ("sac", "ppo")),
    ("poca", COURIERS, MEMORY),
    ("ppo", "Pendulum-v1", {"curiosity": {}, "rnd": {}, "shared_body": True} | MEMORY),
    ("ppo", "CartPole-v1", SIGNALS | {"cloning": RECORDING}),
    ("sac", "CartPole-v1", MEMORY | {"cloning": RECORDING, "gail": RECORDING | {"use_vail": True}}),
    ("dqn", "CartPole-v1", SIGNALS | {"n_step": 3, "replay_recording": RECORDING}),
]


def trained(name, env, settings, exchanges=90, prepare=lambda algorithm: None, **context):
    pool = GymPool("A", lambda: gymnasium.make(env), 4, seed=0)
    common = {"learning_rate_schedule": "linear"}
    common |= {"learn_temperature": True, "temperature": 0.1} if name == "sac" else {}
    plain = make_algorithm(name, pool.specs["A"], max_steps=400, **common | settings)
    torch.manual_seed(0)
    algorithm = type(plain)(dataclasses.replace(plain.context, **context), plain.settings)
    prepare(algorithm)
    algorithm.learn_from_recordings()
    collector = Collector(pool, lambda *_: algorithm.controller())
    collector.reset()
    for _ in range(exchanges):
        algorithm.observe(collector.collect()["A"].transitions)
        algorithm.update()
    return algorithm


@pytest.mark.parametrize(("name", "env", "settings"), CASES)
def test_a_run_on_tape_is_the_eager_run_bit_for_bit(name, env, settings):
    eager, taped = (trained(name, env, settings, tape=tape) for tape in (False, True))
    torch.testing.assert_close(taped.state_dict(), eager.state_dict(), rtol=0, atol=0)
    assert taped.metrics() == eager.metrics()
    for fast_step in (taped.fast_step, taped.policy.fast_step):
        assert fast_step.tapes and fast_step._programs


def numbers_of(algorithm):
    state = algorithm.state_dict()
    for signal in state.get("signals", {}).values():
        del signal["structure"]
    return state


@pytest.mark.parametrize(("name", "env", "settings"), PARTS)
def test_the_optional_parts_are_on_tape_too(name, env, settings, caplog):
    write_recording(RECORDING["path"], [9, 5], size=4, choices=2)
    eager, taped = (trained(name, env, settings, 50, tape=tape) for tape in (False, True))
    torch.testing.assert_close(numbers_of(eager), numbers_of(taped), rtol=0, atol=0)
    assert taped.metrics() == eager.metrics()
    for part in filter(None, (taped, taped.policy, taped.signals, taped.cloning)):
        assert part.fast_step.tapes and part.fast_step._programs
    assert "Going on" not in caplog.text


@pytest.mark.parametrize("name", ["sac", "ppo"])
def test_attention_and_goals_are_on_tape_too(name):
    sensors = Sensor("rows", (5, 2), role="entities"), Sensor("goal", (3,), role="goal")
    spec, outcomes = Spec(sensors, 1), []
    blank = make_steps([(key, 0, key, None) for key in range(16)])
    for tape in (False, True):
        torch.manual_seed(0)
        algorithm, tracker = make_algorithm(name, spec, attention_size=8), Tracker(spec)
        algorithm.fast_step, algorithm.policy.fast_step = FastStep(tape), FastStep(tape)
        for _ in range(11):
            rows = torch.randn(16, 5, 2) * (torch.rand(16, 5, 1) < 0.5)
            seen = rows.numpy(), torch.randn(16, 3).numpy()
            steps = dataclasses.replace(blank, observations=seen)
            actions = algorithm.policy.act(seen, steps.forbidden, explore=True)
            algorithm.observe(tracker.record(steps, tracker.match(steps), actions)[0])
            algorithm.update()
        outcomes.append(algorithm.state_dict())
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert algorithm.fast_step._programs and algorithm.policy.fast_step._programs


@pytest.mark.parametrize("seed", range(25))
def test_a_tape_of_random_operations_gives_what_they_give(seed):
    unary = [torch.tanh, torch.t, torch.clone, torch.ones_like, torch.zeros_like, torch.randn_like]
    unary += [lambda x: x * 0.3, lambda x: x[:1].expand(3, 3), lambda x: x.double().float()]
    binary = [torch.mm, torch.sub, torch.minimum, lambda x, y: x.clone().add_(y).relu_()]

    def function(state, given):
        random, values = np.random.default_rng(seed), [given, state]
        for _ in range(25):
            x, y = (values[index] for index in random.integers(len(values), size=2))
            choice = random.integers(len(unary) + len(binary))
            values.append(
                unary[choice](x) if choice < len(unary) else binary[choice - len(unary)](x, y)
            )
            if random.random() < 0.1:
                state.lerp_(values[-1].tanh(), 0.5)
        return values[-3:]

    outcomes = []
    for tape in (False, True):
        torch.manual_seed(seed)
        state, repeat = torch.randn(3, 3), FastStep(tape)
        call = functools.partial(function, state)
        outcomes.append([copy.deepcopy(repeat(call, torch.randn(3, 3))) for _ in range(13)])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_a_tape_leaves_out_views_constants_and_what_nothing_reads():
    given = torch.ones(2, 2)
    tape = Tape(record(lambda: (given.exp(), given.t() + torch.ones(2).cos())[1]))
    given += 1
    assert (tape.play().tolist()[0], len(tape._steps)) == (pytest.approx([2 + np.cos(1)] * 2), 1)


def test_a_function_that_looks_at_its_values_stays_eager(caplog):
    repeat = FastStep(tapes=True)
    results = [repeat(lambda x: x * x.item(), torch.tensor(float(n))).item() for n in range(12)]
    assert results == [n * n for n in range(12)]
    assert "eager mode" in caplog.text


def test_ever_new_shapes_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(repeating, "CALLS_BEFORE_RECORDING", 0)
    repeat = FastStep(tapes=True)
    assert all(repeat(torch.sum, torch.ones(size)) == size for size in [*range(1, 1100), 5])
    assert (len(repeat._programs), len(repeat._calls) < 1002) == (32, True)


def test_mirrored_observations_give_the_same_run():
    def mirror(algorithm):
        algorithm.replay.device_copy = DeviceReplay(algorithm.replay, CPU)

    settings = {"replay_size": 150}  # the ring wraps
    runs = (
        trained("sac", "Pendulum-v1", settings),
        trained("sac", "Pendulum-v1", settings, prepare=mirror),
    )
    torch.testing.assert_close(*(run.state_dict() for run in runs), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "device", "chosen", "warning"),
    [
        ({}, "cpu", True, None),
        ({"tape": False}, "cpu", False, None),
        ({}, "cuda", False, None),
        ({"tape": True}, "cuda", False, "only speeds up training on a CPU"),
        ({"algorithm.optimizer": "radam"}, "cpu", False, None),
        ({"algorithm.optimizer": "radam", "tape": True}, "cpu", False, "to be adam"),
    ],
)
def test_the_tape_is_for_adam_on_a_cpu(changes, device, chosen, warning, caplog):
    spec, settings = Spec((Sensor("a", (3,)),), 1), load_settings("sac", changes)
    assert hardware.choose_tape(settings, "A", spec, torch.device(device)) == chosen
    assert len(caplog.messages) == bool(warning)
    assert all("'tape' has no effect" in each and warning in each for each in caplog.messages)


def test_a_tape_that_cannot_be_bound_leaves_the_run_as_it_was(monkeypatch, caplog):
    bind, calls = tape_module._play_and_bind, itertools.count()

    def fail_midway(operation):
        if operation.kernel.overloadpacket is torch.ops.aten._fused_adam_ and next(calls):
            raise NotImplementedError("no such kernel")
        return bind(operation)

    monkeypatch.setattr(tape_module, "_play_and_bind", fail_midway)
    runs = [trained("sac", "Pendulum-v1", {}, 45, tape=tape) for tape in (False, True)]
    torch.testing.assert_close(*(run.state_dict() for run in runs), rtol=0, atol=0)
    assert "without a tape" in caplog.text
