"""A tape gives what eager mode gives, or steps aside."""

import collections
import copy
import cProfile
import dataclasses
import functools
import itertools
import sys
import types
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from probes import make_algorithm, write_recording
from support import make_steps

import unity_rl
from unity_rl.buffers.replay import DeviceReplay
from unity_rl.models import optimizers
from unity_rl.pools.gym import GymPool
from unity_rl.rollout.collector import Collector
from unity_rl.rollout.tracker import Tracker
from unity_rl.runner import hardware
from unity_rl.settings.loading import load_settings
from unity_rl.tape import CALLS_BEFORE_RECORDING, FastStep, Tape, record, tensors_in
from unity_rl.types import Sensor, Spec

CPU = torch.device("cpu")
COURIERS = "unity_rl.envs.couriers:Couriers-v0"
SCHEDULES = {"clip_schedule": "linear", "entropy_schedule": "linear", "critic_epochs": 2}
CASES = [
    *((name, "Pendulum-v1", {}) for name in ("sac", "ppo", "ddpg", "td3", "cacla")),
    *((name, COURIERS, {}) for name in ("sac", "ppo", "dqn", "softq")),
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
THEIRS = {name: own | {"formula": "mlagents", "hidden_sizes": [4]} for name, own in SIGNALS.items()}
PARTS = [
    ("ppo", "CartPole-v1", THEIRS | {"gail": THEIRS["gail"] | {"use_vail": True}}),
    *((name, "Pendulum-v1", MEMORY) for name in ("sac", "ppo")),
    ("poca", COURIERS, MEMORY),
    ("ppo", "Pendulum-v1", {"curiosity": {}, "rnd": {}, "shared_body": True} | MEMORY),
    ("ppo", "CartPole-v1", SIGNALS | {"cloning": RECORDING}),
    ("sac", "CartPole-v1", MEMORY | {"cloning": RECORDING, "gail": RECORDING | {"use_vail": True}}),
    ("softq", "CartPole-v1", SIGNALS | MEMORY),
    ("dqn", "CartPole-v1", SIGNALS | {"n_step": 3, "replay_recording": RECORDING}),
]

LINEAR = {"learning_rate_schedule": "linear", "hidden_sizes": [8], "batch_size": 16}
OFF_POLICY = LINEAR | {"warmup": {"steps": 20}, "prioritized_replay": {"enabled": True}}
OFF_POLICY |= {"steps_per_update": 4, "max_gradient_norm": 1}
ON_POLICY = LINEAR | SCHEDULES | {"rollout_size": 32}
IMITATION = {name: each | {"hidden_sizes": [4]} for name, each in SIGNALS.items()}
IMITATION |= {"cloning": RECORDING | {"steps": 400}}
EVERY_SCHEDULE = [
    ("sac", "Pendulum-v1", OFF_POLICY),
    ("td3", "Pendulum-v1", OFF_POLICY),
    ("ddpg", "Pendulum-v1", OFF_POLICY),
    ("cacla", "Pendulum-v1", OFF_POLICY),
    ("dqn", "CartPole-v1", OFF_POLICY | {"exploration": {"kind": "softmax", "steps": 200}}),
    ("softq", "CartPole-v1", OFF_POLICY | {"gamma_warmup_steps": 500, "epsilon_steps": 200}),
    ("ppo", "CartPole-v1", ON_POLICY | IMITATION),
    ("poca", "Pendulum-v1", ON_POLICY | {"attention_size": 8}),
]
RECORDED = CALLS_BEFORE_RECORDING + 1  # the calls until a tape exists


@pytest.fixture
def plays(monkeypatch):
    """How often each tape was played. Eager calls would pass a test of results alone."""
    counts, play = collections.Counter(), Tape.play
    monkeypatch.setattr(Tape, "play", lambda tape: counts.update([tape]) or play(tape))
    return counts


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


@pytest.mark.slow
@pytest.mark.parametrize(("name", "env", "settings"), EVERY_SCHEDULE)
def test_tape_and_eager_agree_while_every_schedule_moves(name, env, settings, plays, caplog):
    write_recording(RECORDING["path"], [20, 20], size=4, choices=2)
    config = {"env": f"gym:{env}", "num_envs": 4, "seed": 1, "max_steps": 240}
    config["algorithm"], states = settings | {"name": name}, []
    for tape in (False, True):
        unity_rl.train(config | {"tape": tape}, run_id=f"tape-{tape}", progress=False)
        (path,) = Path("results", f"tape-{tape}").glob("*/checkpoint-*.pt")
        states.append(tensors_in(torch.load(path, weights_only=True)["algorithm"]))
    torch.testing.assert_close(*states, rtol=0, atol=0)
    # Acting and the update, and then the signals' update and cloning.
    assert sum(count >= 10 for count in plays.values()) >= (4 if "cloning" in settings else 2)
    assert "'tape'" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("name", "env", "settings"), CASES)
def test_a_run_on_tape_is_the_eager_run_bit_for_bit(name, env, settings):
    eager, taped = (trained(name, env, settings, tape=tape) for tape in (False, True))
    torch.testing.assert_close(taped.state_dict(), eager.state_dict(), rtol=0, atol=0)
    assert taped.metrics() == eager.metrics()
    for fast_step in (taped.fast_step, taped.policy.fast_step):
        assert fast_step.tapes and fast_step._recorded


def numbers_of(algorithm):
    state = algorithm.state_dict()
    for signal in state.get("signals", {}).values():
        del signal["structure"]
    return state


@pytest.mark.slow
@pytest.mark.parametrize(("name", "env", "settings"), PARTS)
def test_the_optional_parts_are_on_tape_too(name, env, settings, caplog):
    write_recording(RECORDING["path"], [9, 5], size=4, choices=2)
    eager, taped = (trained(name, env, settings, 50, tape=tape) for tape in (False, True))
    torch.testing.assert_close(numbers_of(eager), numbers_of(taped), rtol=0, atol=0)
    assert taped.metrics() == eager.metrics()
    for part in filter(None, (taped, taped.policy, taped.signals, taped.cloning)):
        assert part.fast_step.tapes and part.fast_step._recorded
    assert "'tape'" not in caplog.text


@pytest.mark.slow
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
    assert algorithm.fast_step._recorded and algorithm.policy.fast_step._recorded


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(25))
def test_a_tape_of_random_operations_gives_what_they_give(seed, plays):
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
        return [*values[-3:], values[-1] + given]

    outcomes = []
    for tape in (False, True):
        torch.manual_seed(seed)
        state, repeat = torch.randn(3, 3), FastStep(tape)
        call = functools.partial(function, state)
        outcomes.append([copy.deepcopy(repeat(call, torch.randn(3, 3))) for _ in range(13)])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert plays.total() == 13 - RECORDED


def test_a_tape_leaves_out_views_constants_and_what_nothing_reads():
    given = torch.ones(2, 2)
    tape = Tape(record(lambda: (given.exp(), given.t() + torch.ones(2).cos())[1]))
    given += 1
    assert (tape.play().tolist()[0], len(tape._steps)) == (pytest.approx([2 + np.cos(1)] * 2), 1)


@pytest.mark.parametrize(
    "read", [torch.Tensor.item, torch.Tensor.tolist, lambda x: float(np.asarray(x))]
)
def test_a_function_that_looks_at_its_values_stays_eager(read, plays, caplog):
    def scaled(x):
        return x * read(x)

    values = [2.0] * 12 + [3.0]  # so no two recordings differ
    for function, replayed in ((torch.square, 13 - RECORDED), (scaled, 0)):
        step = FastStep(tapes=True)
        assert [step(function, torch.tensor(x)).item() for x in values] == [x * x for x in values]
        assert plays.total() == replayed
        plays.clear()
    assert "turns tensors into Python values" in caplog.text


RATE = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    rate: float = 1.0


class Scheduled(torch.nn.Module):
    """Holds a number in each of the places where code might keep one."""

    shared = 1.0

    def __init__(self):
        super().__init__()
        self.rate, self.slotted = 1.0, Slotted()
        self.nested = types.SimpleNamespace(rate=1.0)
        self.table, self.history, self.array = {"a": [1.0]}, [1.0], np.ones(1)
        self.register_buffer("buffer", torch.ones(2))
        self.activation, self.unread = torch.nn.LeakyReLU(1.0), 0
        enclosed = 1.0

        def set_enclosed(value):
            nonlocal enclosed
            enclosed = value

        self.get_enclosed, self.set_enclosed = lambda: enclosed, set_enclosed

    @property
    def doubled(self):
        return 2 * self.nested.rate


PLACES = {
    "rate": (lambda it, x: x * it.rate, lambda it: setattr(it, "rate", 3.0)),
    "branch": (lambda it, x: x * 2 if it.rate > 2 else x * 3, lambda it: setattr(it, "rate", 3.0)),
    "property": (lambda it, x: x * it.doubled, lambda it: setattr(it.nested, "rate", 3.0)),
    "slot": (lambda it, x: x * it.slotted.rate, lambda it: setattr(it.slotted, "rate", 3.0)),
    "class": (lambda it, x: x * it.shared, lambda it: setattr(Scheduled, "shared", it.shared + 1)),
    "global": (lambda it, x: x * RATE, lambda it: globals().update(RATE=RATE + 1)),
    "dict": (lambda it, x: x * it.table["a"][0], lambda it: it.table["a"].insert(0, 3.0)),
    "list": (lambda it, x: x * sum(it.history), lambda it: it.history.append(3.0)),
    "array": (lambda it, x: x * float(it.array[0]), lambda it: it.array.fill(3)),
    "closure": (lambda it, x: x * it.get_enclosed(), lambda it: it.set_enclosed(3.0)),
    "new tensor": (lambda it, x: x * it.buffer, lambda it: setattr(it, "buffer", it.buffer * 3)),
    "layer": (
        lambda it, x: it.activation(-x),
        lambda it: setattr(it.activation, "negative_slope", 3.0),
    ),
}


@pytest.mark.parametrize(("read", "change"), PLACES.values(), ids=PLACES)
def test_a_number_that_changes_after_the_recording_is_never_stale(read, change, plays, caplog):
    holder, step = Scheduled(), FastStep(tapes=True)
    function = functools.partial(read, holder)
    for call in range(RECORDED + 5):
        holder.unread += 1
        if call == RECORDED + 3:
            change(holder)
        given = torch.full((2,), call + 1.0)
        assert torch.equal(step(function, given), function(given))
    assert (plays.total(), len(caplog.messages)) == (3, 1)
    assert "speed-up is now off, because the code reads" in caplog.text


@pytest.mark.parametrize(
    "call",
    [
        lambda step, x, rate: step(lambda x: x * rate, x),
        lambda step, x, rate: step(lambda x, rate=rate: x * rate, x),
        lambda step, x, rate: step(functools.partial(torch.mul, other=rate), x),
        lambda step, x, rate: step(lambda pair: pair[0] * pair[1], (x, rate)),
    ],
    ids=["closure", "default", "partial", "input"],
)
def test_each_value_of_an_argument_has_a_tape_of_its_own(call, plays):
    step = FastStep(tapes=True)
    for number, rate in enumerate([2.0] * (RECORDED + 2) + [3.0] * (RECORDED + 2)):
        assert call(step, torch.tensor(float(number)), rate) == number * rate
    assert list(plays.values()) == [2, 2]


@pytest.mark.parametrize("convert", [float, torch.tensor])
def test_a_number_that_is_drawn_in_each_call_is_never_stale(convert, caplog):
    step, numbers = FastStep(tapes=True), itertools.count()
    results = [step(lambda x: x * convert(next(numbers)), torch.ones(())) for _ in range(12)]
    assert results == list(range(12))
    assert "differs at each call" in caplog.text


def test_a_function_that_counts_its_calls_goes_on_counting():
    step, state = FastStep(tapes=True), types.SimpleNamespace(calls=0)

    def counted(x):
        state.calls += 1
        return x + 1

    for _ in range(12):
        step(counted, torch.ones(()))
    assert state.calls == 12


def test_recording_leaves_a_profiler_running(plays):
    step = FastStep(tapes=True)
    with cProfile.Profile():
        before = sys.getprofile()
        for _ in range(RECORDED + 1):
            step(torch.neg, torch.ones(()))
        assert (sys.getprofile(), plays.total()) == (before, 1)


@pytest.mark.slow
def test_ever_new_shapes_take_bounded_memory(monkeypatch, plays):
    monkeypatch.setattr("unity_rl.tape.CALLS_BEFORE_RECORDING", 0)
    step = FastStep(tapes=True)
    for size, value in itertools.product(range(1, 1100), (1.0, 2.0, 3.0)):
        assert step(torch.sum, torch.full((size,), value)) == size * value
    assert (len(plays), len(step._calls) < 1002) == (32, True)


@pytest.mark.parametrize("name", ["torch._foreach_copy_", "unity_rl.tape.TorchDispatchMode"])
def test_without_a_private_part_of_torch_calls_are_eager(name, monkeypatch, plays, caplog):
    if name.startswith("torch"):
        monkeypatch.delattr(name)
    else:
        monkeypatch.setattr(name, object)
    step = FastStep(tapes=True)
    assert [step(torch.neg, torch.tensor(n)) for n in range(12)] == [-n for n in range(12)]
    assert (plays.total(), len(caplog.messages)) == (0, 1)
    assert "lacks a function" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adam", "radam", "rmsprop"])
def test_without_torchs_private_kernels_the_updates_are_the_same(optimizer, monkeypatch):
    settings = {"optimizer": optimizer, "critic_weight_decay": 0.1, "max_gradient_norm": 0.1}
    run = functools.partial(trained, "ddpg", "Pendulum-v1", settings, 40)
    fused = run()
    monkeypatch.setattr(optimizers, "_HAS_KERNELS", False)
    for name in optimizers._KERNELS:
        monkeypatch.delattr(torch, name)
    plain = run(tape=optimizer == "adam")
    assert plain.updates > RECORDED and plain.fast_step.tapes == (optimizer == "adam")
    torch.testing.assert_close(plain.state_dict(), fused.state_dict(), rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_replay_kept_on_the_device_gives_the_same_run_on_tape(plays):
    def copy_to_device(algorithm):
        algorithm.replay.device_copy = DeviceReplay(algorithm.replay, CPU)

    settings = {"replay_size": 150}  # the ring wraps
    runs = (
        trained("sac", "Pendulum-v1", settings),
        trained("sac", "Pendulum-v1", settings, prepare=copy_to_device, tape=True),
    )
    torch.testing.assert_close(*(run.state_dict() for run in runs), rtol=0, atol=0)
    assert len(plays) == 2  # acting and the update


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


@pytest.mark.parametrize(("side", "chosen"), [(40, True), (84, False)])
def test_only_small_batches_of_images_are_taped(side, chosen):
    spec = Spec((Sensor("a", (3, side, side)),), 1)
    settings = load_settings("ppo", {"algorithm.batch_size": 32})
    assert hardware.choose_tape(settings, "A", spec, torch.device("cpu")) == chosen


@pytest.mark.slow
def test_a_tape_that_cannot_be_bound_leaves_the_run_as_it_was(monkeypatch, caplog):
    bind, calls = unity_rl.tape._play_and_bind, itertools.count()

    def fail_midway(operation):
        if operation.kernel.overloadpacket is torch.ops.aten._fused_adam_ and next(calls):
            raise NotImplementedError("no such kernel")
        return bind(operation)

    monkeypatch.setattr(unity_rl.tape, "_play_and_bind", fail_midway)
    runs = [trained("sac", "Pendulum-v1", {}, 45, tape=tape) for tape in (False, True)]
    torch.testing.assert_close(*(run.state_dict() for run in runs), rtol=0, atol=0)
    assert runs[1].policy.fast_step._recorded  # it has no optimiser, and keeps its tape
    assert ["no such kernel" in each for each in caplog.messages] == [True]
