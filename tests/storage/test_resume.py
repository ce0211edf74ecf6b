"""Saving everything, and carrying on from it."""

import copy
import dataclasses
import errno
import itertools
import os
import shutil
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from support import (
    TINY,
    TINY_FLAGS,
    logged_scalars,
    player_notes,
    read_summary,
    track,
    train_pendulum,
    vector_spec,
)

import unity_rl
from unity_rl import InputError, RunError
from unity_rl.algorithms.base import Context
from unity_rl.algorithms.registry import ALGORITHMS
from unity_rl.buffers.replay import ReplayBuffer
from unity_rl.pools.gym import GymPool
from unity_rl.rollout.collector import Collector
from unity_rl.rollout.tracker import Tracker
from unity_rl.runner.trainer import BehaviorTrainer
from unity_rl.settings.loading import load_settings
from unity_rl.storage import saving
from unity_rl.storage.checkpoints import load_checkpoint, serialize
from unity_rl.storage.folder import RunFolder
from unity_rl.storage.ranking import ranked
from unity_rl.storage.saving import ReplayFiles

VARIANTS = [
    *((name, "Pendulum-v1", {}) for name in ("sac", "ppo", "ddpg", "td3", "cacla")),
    *((name, "CartPole-v1", {}) for name in ("sac", "ppo", "dqn", "softq")),
    ("sac", "Pendulum-v1", {"algorithm.value_network": True, "algorithm.optimizer": "radam"}),
    ("dqn", "CartPole-v1", {"algorithm.prioritized_replay.enabled": True}),
]


def small(name):
    common = {"algorithm.hidden_sizes": [8], "algorithm.batch_size": 16}
    schedule = {"algorithm.learning_rate_schedule": "linear"}
    if name == "ppo":
        return common | schedule | {"algorithm.rollout_size": 64}
    return TINY | common | schedule | {"algorithm.replay_size": 100}


def latest(run):
    (folder,) = {path.parent for path in run.glob("*/*.pt")}
    return load_checkpoint(ranked(folder)[-1])


def rewrite(path, change):
    contents = torch.load(path, weights_only=True)
    change(contents)
    torch.save(contents, path)


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "env", "more"), VARIANTS)
def test_one_seed_gives_identical_weights_however_it_is_watched(name, env, more):
    def weights(seed, **watching):
        overrides = small(name) | more | watching
        options = {"num_envs": 4, "max_steps": 240, "seed": seed, "force": True}
        summary = unity_rl.train(name, env=f"gym:{env}", overrides=overrides, **options)
        return latest(Path(summary["run"])).algorithm

    first = weights(1)
    evaluation = {"interval": 120, "episodes": 1, "max_episode_steps": 5}
    assert_same(first, weights(1, histograms=True, checkpoint_interval=70, evaluation=evaluation))
    with pytest.raises(AssertionError):
        assert_same(first, weights(2))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "env", "more"), VARIANTS)
def test_a_save_and_load_gives_identical_next_updates(name, env, more, tmp_path):
    settings = load_settings(name, small(name) | more | {"max_steps": 1000})

    def pool():
        return GymPool("A", lambda: gymnasium.make(env, max_episode_steps=13), 4, seed=0)

    def make_trainer(seed, folder, resumed=None):
        context = Context(pool().specs["A"], torch.device("cpu"), 1000, seed, seed, seed)
        algorithm = ALGORITHMS[name](context, settings.algorithm)
        return BehaviorTrainer("A", algorithm, settings, RunFolder(folder, bool(resumed)), resumed)

    def play(trainer, exchanges, first_number=0):
        collector = Collector(pool(), lambda *_: trainer.algorithm.controller())
        collector.reset()
        for _ in range(exchanges):
            experience = collector.collect()["A"]
            batch = experience.transitions  # one tracker would have gone on counting
            previous = np.where(batch.previous < 0, -1, batch.previous + first_number)
            batch = dataclasses.replace(
                batch, numbers=batch.numbers + first_number, previous=previous
            )
            trainer.learn(dataclasses.replace(experience, transitions=batch))

    original = make_trainer(0, tmp_path)
    play(original, 43)
    path = original.save()
    original.saver.wait()
    updates = original.algorithm.updates
    play(original, 30, first_number=10_000)
    assert original.algorithm.updates > updates > 0

    torch.manual_seed(99)
    resumed = make_trainer(5, tmp_path, load_checkpoint(path))
    play(resumed, 30)
    assert_same(resumed.algorithm.state_dict(), original.algorithm.state_dict())
    assert resumed.summary() == original.summary()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_replay_saved_in_parts_comes_back_whole_at_any_capacity(seed, tmp_path):
    random = np.random.default_rng(seed)
    capacity, new_capacity = random.integers(20, 90, size=2).tolist()
    tracker, replay = Tracker(vector_spec()), ReplayBuffer(vector_spec(), capacity, 0)
    files, saved, serial = ReplayFiles(tmp_path), 0, itertools.count(1)
    for exchange in range(60):
        endings = random.choice([None, None, None, "terminal", "truncated"], size=4)
        agents = np.flatnonzero(random.random(4) < 0.8).tolist() or [0]
        entries = [(key, next(serial), random.random(), endings[key]) for key in agents]
        replay.add(track(tracker, entries)[0])
        if (random.random() < 0.15 or exchange == 59) and replay.held.stop > saved:
            rows = range(max(saved, replay.held.start), replay.held.stop)
            files.write(rows, replay.copy_rows(rows))
            saved = rows.stop

    def transitions(replay):
        sample = replay.sample(3000, n_step=3, gamma=0.9)
        columns = (*sample.observations, sample.continuous_actions, *sample.next_observations)
        rows = np.column_stack([*columns, sample.rewards, sample.steps, sample.terminated])
        return set(map(tuple, rows.tolist()))

    for size in (capacity, new_capacity):
        restored = ReplayBuffer(vector_spec(), size, 0)
        assert restored.restore(replay.held, files.read(replay.held), None) == 0
        assert len(restored.held) == min(size, len(replay.held))
        assert transitions(restored) <= transitions(replay)
        assert len(transitions(restored)) == restored.transition_count
        if size >= capacity:
            assert restored.transition_count == replay.transition_count


def test_resuming_keeps_earlier_flags_and_has_no_burst_of_updates(cli, build, run):
    flags = ["--env", build, "--seed", 3, *TINY_FLAGS, "--set", "log_interval=1000"]
    assert cli("train", "sac", *flags, "--max-steps", 5000, "--env-args", "--agents", 20)[0] == 0
    before = read_summary(run)["behaviors"]["Fake"]
    status, _, errors = cli("train", "sac", "--resume", "--max-steps", 5200)
    after = read_summary(run)["behaviors"]["Fake"]
    assert (status, after["steps"], after["updates"] - before["updates"]) == (0, 5200, 18)
    assert "Resuming with changes: max_steps from 5000 to 5200." in errors
    assert "warning" not in errors
    assert player_notes(run)[0]["seed"] != 3
    sizes = logged_scalars(run / "Fake")["Policy/Replay Size"]
    assert (list(sizes), sizes[5200]) == ([1000, 2000, 3000, 4000, 5000, 5200], 5200 - 2 * 20)


@pytest.mark.slow
def test_an_edit_to_the_config_applies_and_an_earlier_flag_stays(tmp_path):
    config = tmp_path / "mine.yaml"
    text = "env: gym:Pendulum-v1\nnum_envs: 2\nlog_interval: 7\nalgorithm: {tau: 0.5, gamma: 0.5}\n"
    config.write_text(text + "max_steps: 60\nkeep_checkpoints: 9\n")
    unity_rl.train(config, overrides=TINY | {"algorithm.gamma": 0.9, "log_interval": 50})
    stored = tmp_path / "results" / "mine" / "configuration.yaml"
    unity_rl.train(stored, resume=True, max_steps=70)
    config.write_text(text.replace("tau: 0.5", "tau: 0.25") + "max_steps: 80\n")
    summary = unity_rl.train(config, resume=True)
    settings = unity_rl.check(stored)
    assert summary["behaviors"]["Pendulum-v1"]["steps"] == 80
    assert (settings["log_interval"], settings["keep_checkpoints"]) == (50, 9)
    assert (settings["algorithm"]["tau"], settings["algorithm"]["gamma"]) == (0.25, 0.9)


@pytest.mark.slow
def test_without_replay_the_temperature_goes_on_and_updates_wait_for_a_refill(run, observed):
    overrides = TINY | {"algorithm.temperature": 0.5, "save_replay": False}
    overrides |= {"algorithm.warmup.steps": 200, "algorithm.replay_size": 200}
    train_pendulum(overrides=overrides, max_steps=600)
    before = latest(run).algorithm
    assert before["log_temperatures"]["Continuous"].exp() < 0.49
    assert not list(run.glob("*/replay"))

    unity_rl.train("sac", resume=True, max_steps=790)
    assert latest(run).algorithm["updates"] == before["updates"]
    assert_same(latest(run).algorithm["log_temperatures"], before["log_temperatures"])
    unity_rl.train("sac", resume=True, max_steps=790 + 302)
    assert latest(run).algorithm["updates"] - before["updates"] in (10, 11)


@pytest.mark.slow
def test_a_fixed_temperature_follows_its_setting(run):
    train_pendulum()
    fixed = {"algorithm.learn_temperature": False, "algorithm.temperature": 0.25}
    unity_rl.train("sac", resume=True, max_steps=120, overrides=fixed)
    assert latest(run).algorithm["log_temperatures"]["Continuous"].exp() == pytest.approx(0.25)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sac", "ppo", "td3"])
def test_counts_stay_exact_past_two_to_the_31(name, tmp_path):
    def age(contents):
        contents["steps"] = contents["algorithm"]["transitions"] = 2**31 - 1

    unity_rl.train(name, env="gym:Pendulum-v1", num_envs=2, max_steps=100, overrides=small(name))
    folder = tmp_path / "results" / name / "Pendulum-v1"
    rewrite(folder / "checkpoint-100.pt", age)
    summary = unity_rl.train(name, resume=True, max_steps=2**31 + 99)
    assert summary["behaviors"]["Pendulum-v1"]["steps"] == 2**31 + 99
    assert np.isfinite(logged_scalars(folder)["Losses/Policy Loss"][2**31 + 99])


def test_weights_that_hold_nan_are_blamed_and_never_act(train_fake, run):
    train_fake()
    (path,) = run.glob("Fake/*.pt")
    rewrite(path, lambda saved: saved["algorithm"]["policy"]["actor.head.bias"].fill_(np.nan))
    sent = player_notes(run)
    for attempt in (
        lambda: train_fake(resume=True, max_steps=400),
        lambda: train_fake(initialize_from=path, run_id="other"),
        lambda: unity_rl.evaluate(run, checkpoint="latest"),
        lambda: unity_rl.export(run),
    ):
        with pytest.raises(InputError, match=r"The policy in .* hold NaN"):
            attempt()
    assert player_notes(run) == sent


def flip_a_weight(path):
    weights = load_checkpoint(path).algorithm["policy"]["actor.head.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weights, bytes([weights[0] ^ 1]) + weights[1:]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [flip_a_weight, lambda path: os.truncate(path, 0), lambda path: os.truncate(path, 5000)],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage, run, caplog):
    train_pendulum(overrides=TINY | {"checkpoint_interval": 100, "log_interval": 50}, max_steps=300)
    folder = run / "Pendulum-v1"
    damage(folder / "checkpoint-300.pt")
    assert unity_rl.export(run)["models"]
    caplog.clear()
    unity_rl.train("sac", resume=True, max_steps=250)
    assert "checkpoint-300.pt is damaged" in caplog.text
    assert "Falling back to checkpoint-200.pt" in caplog.text
    assert (folder / "checkpoint-300.pt.damaged").is_file()
    assert latest(run).steps == 250
    sizes = logged_scalars(folder)["Policy/Replay Size"]
    assert sizes == {50: 48, 100: 98, 150: 148, 200: 198, 250: 246}


@pytest.mark.slow
def test_damaged_replay_costs_only_its_own_rows(run, caplog):
    train_pendulum(overrides=TINY | {"checkpoint_interval": 100}, max_steps=300)
    os.truncate(run / "Pendulum-v1" / "replay" / "rows-100-200.npz", 300)
    unity_rl.train("sac", resume=True, max_steps=302)
    assert "100 steps of replay are missing or damaged" in caplog.text
    assert logged_scalars(run / "Pendulum-v1")["Policy/Replay Size"][302] == 2 * 98


@pytest.mark.slow
def test_replay_is_written_in_small_parts_and_old_ones_go(run, monkeypatch):
    monkeypatch.setattr(saving, "PART_BYTES", 20 * 62)
    settings = {"algorithm.replay_size": 100, "checkpoint_interval": 100}
    train_pendulum(overrides=TINY | settings, max_steps=400)
    parts = {path.stem for path in run.glob("*/replay/*")}
    assert parts == {f"rows-{start}-{start + 20}" for start in range(200, 400, 20)}


def test_training_goes_on_while_a_checkpoint_is_written(run, monkeypatch, observed):
    has_gone_on, fsync, learn = threading.Event(), os.fsync, BehaviorTrainer.learn

    def slow_fsync(descriptor):
        assert threading.current_thread() is threading.main_thread() or has_gone_on.wait(20)
        fsync(descriptor)

    def learn_and_tell(self, experience):
        learn(self, experience)
        if self.steps > 80:
            has_gone_on.set()

    monkeypatch.setattr(os, "fsync", slow_fsync)
    monkeypatch.setattr(BehaviorTrainer, "learn", learn_and_tell)
    train_pendulum(overrides=TINY | {"checkpoint_interval": 60})
    assert len(ranked(run / "Pendulum-v1")) == 2


def test_a_slow_scene_is_saved_by_the_clock(run):
    train_pendulum(overrides=TINY | {"checkpoint_seconds": 1e-9}, max_steps=10)
    assert [load_checkpoint(path).steps for path in ranked(run / "Pendulum-v1")] == [8, 10]


@pytest.mark.slow
def test_after_a_full_disk_the_previous_checkpoint_resumes(run, monkeypatch):
    train_pendulum(overrides=TINY | {"checkpoint_interval": 50})
    fsync = os.fsync

    def full(descriptor):
        if os.fstat(descriptor).st_size > 6000:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"No space.*resume=True"):
        patch.setattr(os, "fsync", full)
        patch.setattr(saving, "RETRY_SECONDS", 0.05)
        patch.setattr(saving, "GIVE_UP_SECONDS", 0.1)
        patch.setattr("unity_rl.runner.trainer._RETRY_PAUSES", (0,))
        unity_rl.train("sac", resume=True, max_steps=10**6)
    assert (latest(run).steps, list(run.rglob("*.partial"))) == (100, [])
    assert unity_rl.train("sac", resume=True, max_steps=200)["status"] == "finished"
    assert logged_scalars(run / "Pendulum-v1")["Policy/Replay Size"][200] == 196


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm.hidden_sizes": [32, 8]}, r"hidden_sizes \[16\].*\[32, 8\]"),
        ({"algorithm.activation": "relu"}, "silu.*relu"),
        ({"env": "gym:MountainCarContinuous-v0"}, r"3 values.*2 values"),
        ({"algorithm.name": "td3"}, "sac.*td3"),
    ],
)
def test_what_does_not_match_names_both_and_changes_nothing(changes, message, run):
    def contents():
        return {path: path.read_bytes() for path in run.rglob("*.*") if path.name != ".lock"}

    train_pendulum()
    before = contents()
    with pytest.raises(InputError, match=message):
        unity_rl.train("sac", resume=True, overrides=changes)
    assert contents() == before


@pytest.mark.slow
def test_a_run_starts_from_another_runs_weights(run, observed):
    train_pendulum(max_steps=300)
    source = latest(run)
    observed.clear()
    train_pendulum(run_id="next", initialize_from="sac", max_steps=30)
    started = latest(run.with_name("next"))
    assert (started.steps, started.algorithm["updates"]) == (30, 0)
    for part in ("critics", "target", "log_temperatures"):
        assert_same(started.algorithm[part], source.algorithm[part])
    weights = "actor.head.weight"
    assert_same(started.algorithm["policy"][weights], source.algorithm["policy"][weights])
    assert not any(map(torch.any, started.algorithm["actor_optimizer"]["means"]))

    shutil.rmtree(run)
    assert unity_rl.train("sac", run_id="next", resume=True, max_steps=60)["status"] == "finished"


@pytest.mark.slow
def test_a_run_that_was_killed_before_any_checkpoint_starts_again(run, caplog):
    train_pendulum()
    (run / "Pendulum-v1" / "checkpoint-100.pt").unlink()
    (run / "Pendulum-v1.onnx").unlink()
    unity_rl.train("sac", resume=True, max_steps=60)
    assert "holds no checkpoint" in caplog.text
    assert logged_scalars(run / "Pendulum-v1")["Policy/Replay Size"] == {60: 58}


def test_each_behaviour_resumes_and_one_that_stays_away_keeps_its_results(train_fake, monkeypatch):
    monkeypatch.setattr("unity_rl.runner.episodes.ABSENT_EXCHANGES", 100)
    train_fake("--late-behavior 5")
    behaviors = train_fake("--late-behavior 3", resume=True, max_steps=240)["behaviors"]
    assert [each["steps"] for each in behaviors.values()] == [240, 240]
    again = train_fake(resume=True, max_steps=280)["behaviors"]
    del behaviors["Late"]["shipped"]
    assert (again["Fake"]["steps"], again["Late"]) == (280, behaviors["Late"])


def test_weights_that_are_not_finite_are_never_saved(run):
    train_pendulum()
    checkpoint = copy.deepcopy(latest(run))
    checkpoint.algorithm["critic_optimizer"]["means"][0].fill_(np.inf)
    with pytest.raises(RunError, match="diverged"):
        serialize(checkpoint)


@pytest.mark.slow
def test_a_copy_of_a_behaviours_folder_is_neither_resumed_nor_removed(run, caplog):
    train_pendulum()
    backup = shutil.copytree(run / "Pendulum-v1", run / "backup")
    before = sorted(backup.rglob("*"))
    unity_rl.train("sac", resume=True, max_steps=120)
    assert (run / "Pendulum-v1" / "checkpoint-120.pt").is_file()
    assert "Ignoring" in caplog.text
    assert unity_rl.export(run)["models"] == {"Pendulum-v1": str(run / "Pendulum-v1.onnx")}
    train_pendulum(force=True)
    assert sorted(backup.rglob("*")) == before


def test_a_finished_behaviour_does_not_end_a_resume_before_another_appears(train_fake, run):
    train_fake("--late-behavior 5", {"per_behavior.Fake.max_steps": 80})
    longer = {"per_behavior.Late.max_steps": 240}
    behaviors = unity_rl.train("sac", resume=True, overrides=longer)["behaviors"]
    assert [each["steps"] for each in behaviors.values()] == [80, 240]
    assert list(unity_rl.export(run, checkpoint=ranked(run / "Late")[0])["models"]) == ["Late"]

    train_pendulum(run_id="other")
    with pytest.raises(InputError, match=r"Pendulum-v1.*Fake"):
        unity_rl.evaluate(run, checkpoint=ranked(run.with_name("other") / "Pendulum-v1")[0])


@pytest.mark.slow
def test_a_copied_run_resumes_in_place_with_flags_that_fit_only_its_own_settings(run, tmp_path):
    train_pendulum()
    copied = shutil.copytree(run, tmp_path / "elsewhere" / "copied")
    flags = {"algorithm.replay_size": 50, "noise_free_worker": True}
    unity_rl.train(copied / "configuration.yaml", resume=True, max_steps=120, overrides=flags)
    assert (latest(run).steps, latest(copied).steps) == (100, 120)
    unity_rl.train("sac", resume=True, max_steps=110, overrides=flags)
    assert latest(run).steps == 110


@pytest.mark.slow
def test_resuming_a_finished_run_saves_nothing_and_warns_of_idle_settings(run, caplog):
    train_pendulum(overrides=TINY | {"evaluation": {"interval": 100, "episodes": 1}})
    before = {path: path.read_bytes() for path in run.glob("*/*.pt")}
    idle = {"algorithm.temperature": 0.9, "initialize_from": "sac", "save_replay": False}
    unity_rl.train("sac", resume=True, overrides=idle)
    assert {path: path.read_bytes() for path in run.glob("*/*.pt")} == before
    assert list(run.glob("*/replay/*"))
    for text in ("already done", "temperature' has no effect", "initialize_from has no effect"):
        assert text in caplog.text


@pytest.mark.slow
def test_replay_gives_way_to_a_checkpoint_on_a_full_disk(run, monkeypatch):
    train_pendulum()
    write = RunFolder.write_checkpoint

    def full_until_rows_go(folder, path, contents):
        if len(list(run.glob("*/replay/*"))) > 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(folder, path, contents)

    monkeypatch.setattr(RunFolder, "write_checkpoint", full_until_rows_go)
    assert unity_rl.train("sac", resume=True, max_steps=200)["status"] == "finished"
    assert latest(run).steps == 200
