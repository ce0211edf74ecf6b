"""Memory and work follow what is held, and a run that cannot fit is refused before it starts."""

import dataclasses
import io
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from probes import make_algorithm, write_recording
from scripted_pool import Behavior, config
from support import make_steps, vector_spec

import unity_rl
from unity_rl import InputError, RunError, limits
from unity_rl.algorithms.ppo import PPO
from unity_rl.algorithms.sac import SAC
from unity_rl.buffers import capacity
from unity_rl.buffers.lists import filled_slots
from unity_rl.buffers.replay import ReplayBuffer
from unity_rl.buffers.rollout import RolloutBuffer
from unity_rl.limits import MemoryLimit
from unity_rl.rollout.demonstrations import Recordings
from unity_rl.rollout.tracker import Tracker
from unity_rl.settings.algorithms import RecordingSettings
from unity_rl.storage import checkpoints
from unity_rl.storage.checkpoints import Checkpoint, load_checkpoint, serialize
from unity_rl.storage.ranking import ranked
from unity_rl.tape import FastStep, tensors_in
from unity_rl.types import Actions, Sensor, Spec

# isort: split
from google.protobuf.proto import serialize_length_prefixed
from mlagents_envs.communicator_objects.agent_info_action_pair_pb2 import AgentInfoActionPairProto
from mlagents_envs.communicator_objects.brain_parameters_pb2 import BrainParametersProto
from mlagents_envs.communicator_objects.demonstration_meta_pb2 import DemonstrationMetaProto

AGENTS = 8
LONG = 10**10
CAMERA = Spec((Sensor("camera", (3, 64, 64), "uint8"),), 1)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these limits")


def list_spec(slots):
    return Spec((Sensor("rows", (slots, 3), role="entities"), Sensor("own", (2,))), 1)


def scattered(slots, counts, seed=0):
    """The values do not depend on the number of slots, and the places do."""
    values = np.random.default_rng(seed).random((sum(counts) + len(counts), 3), np.float32) + 1
    is_filled = np.arange(slots) < np.array(counts)[:, None]
    rows = np.zeros((len(counts), slots, 3), np.float32)
    rows[np.random.default_rng(seed).permuted(is_filled, axis=1)] = values[len(counts) :]
    return rows, values[: len(counts), :2].copy()


def rounds(spec, observe, count):
    tracker, blank = Tracker(spec), make_steps([(key, 0, key, None) for key in range(AGENTS)])
    for number in range(count + 1):
        steps = dataclasses.replace(blank, observations=observe(number))
        yield tracker.record(steps, tracker.match(steps), Actions.zeros(AGENTS, spec))[0]


def pictures(number):
    return (np.full((AGENTS, 3, 64, 64), number, np.uint8),)


def traced(call):
    """Its result, and the most bytes that Python and NumPy held for it."""
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def checkpoint_of(algorithm):
    counts = algorithm.context.spec, algorithm.settings, 0, 0, []
    return Checkpoint("A", *counts, algorithm.state_dict(), experience=algorithm.experience_state())


def fail(*_, **__):
    raise MemoryError


@pytest.fixture
def megabytes(monkeypatch):
    def allow(count):
        limit = MemoryLimit("this machine has", int(count * 1e6), 0)
        monkeypatch.setattr(capacity, "tightest_limit", lambda: limit)

    return allow


@pytest.fixture
def start(monkeypatch):
    """Begins a long run, and stops it at its first update. A short run would fill no rollout."""

    class StartedError(Exception):
        pass

    def stop(self):
        raise StartedError

    def begin(settings, **options):
        with monkeypatch.context() as patch, pytest.raises(StartedError):
            patch.setattr(PPO, "update", stop)
            patch.setattr(SAC, "update", stop)
            unity_rl.train(settings, max_steps=LONG, **options)

    return begin


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "key"), [("ppo", "rollout_size"), ("poca", "rollout_size"), ("sac", "replay_size")]
)
def test_a_run_too_large_is_refused_at_once_with_advice_that_works(
    name, key, scene, megabytes, observed, start
):
    megabytes(100)
    with pytest.raises(InputError, match=r"this machine has 100 MB.* of 'A'") as refusal:
        unity_rl.train(config(algorithm={"name": name, key: 10**9}), max_steps=LONG)
    assert not observed
    advised = int(re.search(rf"set algorithm\.{key} to (\d+) or less\.$", str(refusal.value))[1])
    start(config(algorithm={"name": name, key: advised}, run_id="y"))
    with pytest.raises(InputError, match=key):
        start(config(algorithm={"name": name, key: 2 * advised}, run_id="z"))


@pytest.mark.slow
def test_behaviours_share_the_memory_and_playing_needs_none(scene, megabytes, start):
    megabytes(100)
    settings = config(algorithm={"name": "ppo", "rollout_size": 200_000})
    start(settings)
    scene["B"] = Behavior()
    with pytest.raises(
        InputError, match=r"per_behavior\.A\.algorithm\.rollout_size.*per_behavior\.B"
    ):
        start(settings, run_id="both")
    unity_rl.train(settings, run_id="played", inference=True, max_steps=8)


def test_advice_names_the_keys_of_an_mlagents_file(scene, megabytes):
    megabytes(100)
    sizes = "{buffer_size: 100000000, batch_size: 1000000}"
    Path("theirs.yaml").write_text(
        f"behaviors: {{A: {{max_steps: {LONG}, hyperparameters: {sizes}}}}}"
    )
    keys = r"behaviors\.A\.hyperparameters\.buffer_size to \d+ .*\.hyperparameters\.batch_size to"
    with pytest.raises(InputError, match=keys):
        unity_rl.train("theirs.yaml", env="standin:nim")


def test_a_default_replay_shrinks_to_fit(scene, megabytes):
    megabytes(40)  # a million steps would take 64
    assert unity_rl.train(config(algorithm={"name": "sac"}), max_steps=8)["status"] == "finished"


def test_lists_count_as_full_as_they_turn_out_to_be(megabytes):
    def observe(filled):
        algorithm = make_algorithm("ppo", list_spec(500), rollout_size=20_000)
        algorithm.context = dataclasses.replace(algorithm.context, budget=capacity.MemoryBudget())
        for batch in rounds(list_spec(500), lambda _: scattered(500, [filled] * AGENTS), 1):
            algorithm.observe(batch)

    megabytes(100)
    observe(5)
    with pytest.raises(InputError, match="rollout_size"):
        observe(500)


@pytest.mark.parametrize(
    ("own", "folder", "limit", "counters"),
    [
        ("0::/jobs/mine", "jobs", "memory.max", "anon 30\nfile 500\nshmem 10"),
        ("0::/", ".", "memory.max", "anon 40"),
        ("4:memory:/docker/abc\n0::/", "memory", "memory.limit_in_bytes", "rss 1\ntotal_rss 40"),
    ],
)
def test_a_containers_limit_is_found(own, folder, limit, counters, monkeypatch):
    Path("jobs/mine").mkdir(parents=True)
    Path("jobs/mine/memory.max").write_text("max\n")
    Path(folder).mkdir(exist_ok=True)
    for path, text in {
        f"{folder}/{limit}": "1000\n",
        f"{folder}/memory.stat": counters,
        "own": own,
    }.items():
        Path(path).write_text(text)
    monkeypatch.setattr(limits, "_OWN_CGROUPS", Path("own"))
    monkeypatch.setattr(limits, "_CGROUPS", Path())
    assert limits.tightest_limit() == ("this container or job may use", 1000, 40)


@pytest.mark.slow
@on_linux
@pytest.mark.parametrize("flag", "vd")
def test_ulimit_is_a_limit(flag):
    code = "from unity_rl.limits import tightest_limit; print(tightest_limit())"
    command = ["sh", "-c", f'ulimit -{flag} 1953125; exec "$0" -c "$1"', sys.executable, code]
    assert subprocess.check_output(command, text=True).startswith(f"ulimit -{flag} allows 2.0 GB")


def test_a_container_that_fills_up_ends_the_run_with_a_save(scene, monkeypatch, observed):
    monkeypatch.setattr(capacity, "_SECONDS_BETWEEN_CHECKS", 0)
    monkeypatch.setattr(
        capacity, "container_limits", lambda: [MemoryLimit("", 100, 90 + len(observed))]
    )
    with pytest.raises(RunError, match="out of memory"):
        unity_rl.train(config(), max_steps=1000)
    assert load_checkpoint(ranked(Path("results/x/A"))[-1]).steps == 7 * 4


def test_a_recording_too_large_is_refused(monkeypatch):
    limit = MemoryLimit("this machine has", 100, 0)
    monkeypatch.setattr("unity_rl.unity.demonstrations.tightest_limit", lambda: limit)
    with pytest.raises(InputError, match=r"a\.demo needs about .* shorter recordings"):
        unity_rl.inspect(write_recording("a.demo", [30]))


@pytest.mark.slow
def test_a_save_copies_no_rollout_and_later_steps_do_not_change_it(monkeypatch):
    algorithm = make_algorithm("ppo", CAMERA, rollout_size=1024, hidden_sizes=[4])
    batches = list(rounds(CAMERA, pictures, 100))
    _, without = traced(lambda: serialize(checkpoint_of(algorithm)))
    for batch in batches:
        algorithm.observe(batch)
    parts, peak = traced(lambda: serialize(checkpoint_of(algorithm)))
    assert peak - without < 0.05 * 2 * 800 * CAMERA.sensors[0].size
    held = algorithm.rollout.transitions().observations[0]
    assert np.shares_memory(algorithm.experience_state()["observations"][0].numpy(), held)
    algorithm.rollout.clear()
    algorithm.observe(batches[-1])

    Path("saved.pt").write_bytes(b"".join(parts))
    for threshold in (0, 2**40):
        monkeypatch.setattr(checkpoints, "_MAPPED_FROM_BYTES", threshold)
        (images,) = load_checkpoint(Path("saved.pt")).experience["observations"]
        assert images[:, 2, 63, 63].tolist() == np.arange(100).repeat(AGENTS).tolist()
    monkeypatch.setattr(torch, "load", fail)  # which must not pass for damage
    with pytest.raises(RunError, match="too little memory"):
        load_checkpoint(Path("saved.pt"))


def test_a_rollout_holds_what_it_was_given_as_it_grows():
    spec, buffer = list_spec(40), RolloutBuffer(16, lists=[0])
    batches = list(rounds(spec, lambda number: scattered(40, range(number, number + AGENTS)), 9))
    for batch in batches:
        buffer.add(batch)
    held, given = buffer.transitions(), batches[0].concatenate(batches)
    assert held.observations[0].shape == (72, 15, 3)
    for name, value in given.to_dict().items():
        own = getattr(held, name)
        if name.endswith("observations"):
            own, value = ((*filled_slots(each[0]), each[1]) for each in (own, value))
        np.testing.assert_equal(own, value)


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_a_failed_allocation_while_storing_leaves_a_state_that_resumes(name, monkeypatch):
    spec = list_spec(40)
    *earlier, last = rounds(spec, lambda number: scattered(40, [number + 1] * AGENTS), 3)
    algorithm, resumed = (make_algorithm(name, spec) for _ in range(2))
    for batch in earlier:
        algorithm.observe(batch)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr("unity_rl.buffers.lists.filled_slots", fail)
        patch.setattr(np, "zeros", fail)
        algorithm.observe(last)
    saved = checkpoint_of(algorithm)
    resumed.load_state_dict(saved.algorithm)
    resumed.load_experience(saved.experience, lambda rows: [(0, algorithm.replay.copy_rows(rows))])
    if name == "ppo":
        seen = resumed.rollout.transitions()
        assert len(seen) == resumed.transitions == 16
    else:
        seen = resumed.replay.sample(100, 1, 0.9)
        assert resumed.replay.transition_count == resumed.transitions == 16
    before, after = (
        np.asarray(each[0]).any(axis=2).sum(axis=1)
        for each in (seen.observations, seen.next_observations)
    )
    assert set(zip(before, after, strict=True)) == {(1, 2), (2, 3)}


@pytest.mark.slow
def test_a_failed_update_keeps_the_weights_and_the_run_resumes(scene, monkeypatch):
    learn, calls = PPO.learn, []

    def learn_twice(*arguments, **keywords):
        calls.append(None)
        return (
            learn(*arguments, **keywords)
            if len(calls) <= 2
            else torch.empty(2**60, dtype=torch.uint8)
        )

    settings = config(algorithm={"name": "ppo", "rollout_size": 16, "batch_size": 8}, max_steps=40)
    with monkeypatch.context() as patch, pytest.raises(RunError, match="out of memory"):
        patch.setattr(PPO, "learn", learn_twice)
        unity_rl.train(settings)
    saved = load_checkpoint(ranked(Path("results/x/A"))[-1]).algorithm
    assert saved["updates"] == saved["actor_optimizer"]["steps"][0] == 2
    assert unity_rl.train(settings, resume=True)["behaviors"]["A"]["updates"] > 2


def test_a_stored_rollout_that_no_longer_fits_does_not_stop_a_resume(monkeypatch, caplog):
    algorithm, resumed = (make_algorithm("ppo", vector_spec()) for _ in range(2))
    for batch in rounds(vector_spec(), lambda _: (np.ones((AGENTS, 1), np.float32),), 2):
        algorithm.observe(batch)
    monkeypatch.setattr("unity_rl.buffers.rollout.tightest_limit", lambda: MemoryLimit("", 100, 0))
    resumed.load_experience(algorithm.experience_state(), read_rows=None)
    assert resumed.steps_until_update == 64
    assert "The 16 steps" in caplog.text


def trained_with_lists(name, slots, counts, tape=False):
    torch.manual_seed(0)
    spec, sizes = list_spec(slots), {"attention_size": 8, "batch_size": 16, "rollout_size": 16}
    epochs = {"actor_epochs": 2, "critic_epochs": 2} if name == "ppo" else {"warmup": {"steps": 0}}
    if name == "sac":
        del sizes["rollout_size"]
    algorithm = make_algorithm(name, spec, rnd={"hidden_sizes": [4]}, **sizes | epochs)
    for part in (algorithm, algorithm.policy, algorithm.signals):
        part.fast_step = FastStep(tape)
    for batch in rounds(spec, lambda number: scattered(slots, counts, number), 10 if tape else 4):
        if len(batch):
            algorithm.policy.act(batch.observations, batch.forbidden, explore=False)
        algorithm.observe(batch)
        algorithm.update()
    assert algorithm.updates
    return algorithm


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_empty_slots_change_nothing_and_stay_off_the_tape(name):
    few, many = (trained_with_lists(name, slots, range(5, 13), tape=True) for slots in (12, 300))
    assert torch.equal(few.policy.flat_weights(), many.policy.flat_weights())
    for part in (many, many.policy, many.signals):
        recorded = [each.inputs for each in part.fast_step._recorded.values()]
        assert max(each.shape[1] for each in tensors_in(recorded) if each.ndim == 3) == 12


@pytest.mark.slow
def test_long_lists_go_without_a_tape_and_without_a_warning(caplog):
    algorithm = trained_with_lists("ppo", 300, [1, 2, 3, 4, 5, 6, 7, 40], tape=True)
    assert algorithm.fast_step.tapes
    assert not (algorithm.fast_step._recorded or caplog.records)


def test_one_full_list_slows_no_other_and_all_read_as_if_padded():
    encoder = make_algorithm("ppo", list_spec(200), attention_size=8).policy.encoder.entities
    rows, own = map(torch.from_numpy, scattered(200, [3, 200, 0, 17, 40, *[5] * 59]))
    results, work = [], []

    def count_pairs(layer, inputs):
        work[-1] += len(inputs[0]) * inputs[0].shape[1] ** 2

    encoder.attention.register_forward_pre_hook(count_pairs)
    for read in (encoder, encoder._attend):
        work.append(0)
        features = read([rows], own)
        results.append(
            [features, *torch.autograd.grad(features[:, 0].sum(), [*encoder.parameters()])]
        )
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert work[0] < work[1] / 30


@pytest.mark.slow
def test_replay_holds_only_filled_slots():
    def filled(slots):
        replay = ReplayBuffer(list_spec(slots), 2000, seed=0, lists=[0])
        for batch in rounds(list_spec(slots), lambda n: scattered(slots, range(AGENTS), n), 300):
            replay.add(batch)
        return replay

    few, (many, peak) = filled(8), traced(lambda: filled(400))
    assert peak < 0.1 * 2000 * 400 * 3 * 4
    assert torch.equal(*(each.sample(50, 2, 0.9).next_observations[0] for each in (few, many)))
    assert many.copy_rows(many.held)["sensor_0"].shape == (2000, 7, 3)


def write_repeated(path, observation, count):
    pair = AgentInfoActionPairProto(
        agent_info={"observations": [observation]}, action_info={"continuous_actions": [0.5]}
    )
    file = io.BytesIO()
    serialize_length_prefixed(DemonstrationMetaProto(number_steps=count), file)
    file.seek(33)
    serialize_length_prefixed(
        BrainParametersProto(brain_name="A", action_spec={"num_continuous_actions": 1}), file
    )
    for _ in range(min(count, 5000)):
        serialize_length_prefixed(pair, file)
    Path(path).write_bytes(file.getvalue())
    return Path(path).stat().st_size


@pytest.mark.slow
@pytest.mark.parametrize("spec", [vector_spec(100), CAMERA], ids=["vector", "camera"])
def test_a_recording_takes_under_three_times_its_size(spec):
    (sensor,), count = spec.sensors, 3000
    observation = {"shape": sensor.shape, "float_data": {"data": [1.0] * sensor.size}}
    expected = np.ones(sensor.shape)
    if sensor.is_image:
        blocks = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
        image, png, count = blocks.repeat(4, axis=0).repeat(4, axis=1), io.BytesIO(), 500
        Image.fromarray(image).save(png, "PNG")
        observation = {
            "shape": sensor.shape,
            "compression_type": 1,
            "compressed_data": png.getvalue(),
        }
        expected = image.transpose(2, 0, 1)
    write_repeated("first.demo", observation, 3)
    Recordings().load(RecordingSettings(path="first.demo"), spec)  # which imports the decoder
    size = write_repeated("a.demo", observation, count)
    recording, peak = traced(lambda: Recordings().load(RecordingSettings(path="a.demo"), spec))
    assert peak < 3 * size
    assert np.array_equal(recording[np.array([count - 2])].next_observations[0][0], expected)


def test_a_recording_that_claims_more_steps_than_it_holds_is_only_cut_short():
    write_repeated("a.demo", {"shape": [100], "float_data": {"data": [1.0] * 100}}, 2**31 - 1)
    with pytest.raises(InputError, match="cut short"):
        unity_rl.inspect("a.demo")


def test_rows_of_several_files_come_in_the_order_asked_for():
    for number, lengths in enumerate([[3], [1, 2], [300]]):
        write_recording(f"demos/{number}.demo", lengths, first=100 * number)
    recording = Recordings().load(RecordingSettings(path="demos"), vector_spec(1, 0, (3,)))
    steps = recording[np.array([305, 0, 4, 6, 2, 3, 4])]
    assert steps.observations[0][:, 0].tolist() == [499, 0, 110, 200, 2, 100, 110]
    assert np.array_equal(steps.next_observations[0], steps.observations[0] + 1)
    assert np.array_equal(steps.discrete_actions, steps.observations[0] % 3)
