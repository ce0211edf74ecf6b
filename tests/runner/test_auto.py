"""What auto chooses, that its choice lasts, and --preset."""

import logging
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from probes import Probe
from shared_files import shared_file

import unity_rl
from unity_rl import InputError
from unity_rl.envs import firstperson, overhead, pellets
from unity_rl.runner import auto, metrics
from unity_rl.settings.algorithms import AutoSettings, DQNSettings, PPOSettings, SoftQSettings
from unity_rl.settings.auto import MANY_OBJECTS, Survey, choose
from unity_rl.settings.loading import load_settings
from unity_rl.storage.checkpoints import load_checkpoint
from unity_rl.storage.ranking import ranked
from unity_rl.types import Sensor, Spec

RAYS = (Sensor("rays", (200,)),)
DISCRETE, CONTINUOUS, HYBRID = Spec(RAYS, 0, (3, 2)), Spec(RAYS, 2), Spec(RAYS, 2, (2,))
CAMERA = Spec((Sensor("camera", (3, 84, 84), "uint8"),), 0, (4,))
LOST_GROUP = {"has_groups": True, "found_reward": False}
TWO_ACTIONS = gymnasium.spaces.Discrete(2)
CARTPOLE = {"env": "gym:CartPole-v1", "num_envs": 8, "seed": 0, "max_steps": 1200}
THEIR_FILE = """
behaviors:
  CartPole-v1:
    trainer_type: ppo
    hyperparameters: {batch_size: 64, buffer_size: 256, learning_rate: 0.0003}
    network_settings: {hidden_units: 8, memory: {memory_size: 4, sequence_length: 2}}
    max_steps: 1200
"""


def latest(run):
    (folder,) = {path.parent for path in Path("results", run).glob("*/checkpoint-*.pt")}
    return load_checkpoint(max(ranked(folder), key=lambda path: path.stat().st_mtime))


def chosen_for(make, copies, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("P-v0", make)
    monkeypatch.setitem(gymnasium.registry, "P-v0", spec)
    unity_rl.train("auto", env="gym:P-v0", num_envs=copies, max_steps=8, seed=0)
    return latest("auto").settings


def weights(run):
    return latest(run).algorithm["policy"]["actor.head.weight"]


@pytest.mark.parametrize(
    ("spec", "survey", "given", "trained", "name"),
    [
        (DISCRETE, {}, {}, None, "softq"),
        (DISCRETE, {}, {"memory": {"sequence_length": 512}}, None, "softq"),
        (CONTINUOUS, {}, {}, None, "sac"),
        (HYBRID, {}, {}, None, "sac"),
        (HYBRID, {"has_groups": True}, {}, None, "sac"),
        (DISCRETE, LOST_GROUP, {"memory": {"sequence_length": 512}}, None, "poca"),
        (CONTINUOUS, {"found_reward": False}, {}, None, "ppo"),
        (CONTINUOUS, {"found_reward": False}, {"batch_size": 4096}, None, "ppo"),
        (DISCRETE, {}, {"cloning": {"path": "a.demo"}}, None, "ppo"),
        (DISCRETE, {}, {"rnd": {}}, None, "ppo"),
        (DISCRETE, {}, {}, PPOSettings(), "ppo"),
        (DISCRETE, {"found_reward": False}, {}, DQNSettings(), "softq"),
        (HYBRID, {}, {}, SoftQSettings(), "sac"),
    ],
)
def test_the_algorithm_follows_the_scene_and_suits_what_was_given(
    spec, survey, given, trained, name
):
    choice, _ = choose(spec, Survey(**survey), AutoSettings(**given), trained)
    config = {"algorithm": {"name": "auto"} | given, "auto_choices": {"A": choice.model_dump()}}
    algorithm = load_settings(config).for_behavior("A").algorithm
    assert algorithm.name == name
    assert bool(algorithm.curiosity) == ("found_reward" in survey and not trained)
    assert all(getattr(algorithm, key) for key in given)
    assert name == "poca" or "has_groups" not in survey or algorithm.group_credit


@pytest.mark.parametrize(
    ("spec", "most", "warms_up"),
    [(DISCRETE, 16, True), (CONTINUOUS, 16, True), (CAMERA, 8, True), (Spec(RAYS, 6), 4, False)],
)
def test_a_slower_game_gets_more_updates_within_limits(spec, most, warms_up):
    choices = [
        choose(spec, Survey(seconds_per_step=1 / speed), AutoSettings())[0].algorithm
        for speed in (1, 100, 1000, 3000, 10**4, 10**7)
    ]
    rates = [each.steps_per_update for each in choices]
    assert rates == sorted(rates)
    assert (rates[0], rates[-1]) == (2, most)
    assert bool(choices[0].gamma_warmup_steps) == warms_up


@pytest.mark.parametrize(
    ("scene_type", "is_busy"),
    [(overhead.Overhead, False), (firstperson.FirstPerson, False), (pellets.Pellets, True)],
)
def test_objects_are_counted_apart_from_the_background(scene_type, is_busy):
    scene = scene_type(32, np.random.default_rng(0), None)
    scene.reset(np.arange(32))
    (images,) = scene.observe()
    count = auto.count_objects(images)
    assert (count >= MANY_OBJECTS) == is_busy
    assert count == 3 or scene_type is not overhead.Overhead
    encoder = choose(CAMERA, Survey(objects=count), AutoSettings())[0].algorithm.visual_encoder
    assert encoder == ("keypoints_and_map" if is_busy else "keypoints")


@pytest.mark.parametrize(
    ("rule", "name"),
    [
        (lambda s, a: (s + 1, -0.1, False, s == 9), "ppo"),
        # The game's own timer ends each episode, after a short last step.
        (lambda s, a: (s + 1, -0.1 if s < 9 else -0.02, s == 9, False), "ppo"),
        (lambda s, a: (s + 1, -0.1 if s < 9 else float(a), s == 9, False), "softq"),
        (lambda s, a: (s + 1, 1.0, bool(a), False), "softq"),
        (lambda s, a: (s + 1, float(s == 150), False, False), "softq"),
        (lambda s, a: (0, float(a), True, False), "softq"),
    ],
)
def test_curiosity_is_for_a_scene_in_which_chance_changes_nothing(rule, name, monkeypatch):
    monkeypatch.setattr(auto, "_MOST_STEPS", 400)  # which 4 agents pass before the reward at 150
    settings = chosen_for(lambda: Probe(rule, action_space=TWO_ACTIONS), 4, monkeypatch)
    assert (settings.name, bool(settings.curiosity)) == (name, name == "ppo")


def test_a_behaviour_that_has_hardly_acted_is_not_taken_to_lack_a_reward(monkeypatch):
    monkeypatch.setattr(auto, "_MOST_ROUNDS", 200)
    barren = Probe(lambda s, a: (s + 1, 0.0, False, False), action_space=TWO_ACTIONS)
    assert chosen_for(lambda: barren, 1, monkeypatch).name == "softq"


def test_one_agent_among_objects_that_stand_still_sees_that_there_are_many(monkeypatch):
    class Still(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(0, 255, (48, 48, 3), np.uint8)
        action_space = TWO_ACTIONS

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.image = np.zeros((48, 48, 3), np.uint8)
            self.image[tuple(self.np_random.integers(48, size=(2, 30)))] = 255
            return self.image, {}

        def step(self, action):
            return self.image, float(action), False, False, {}

    assert chosen_for(Still, 1, monkeypatch).visual_encoder == "keypoints_and_map"


@pytest.mark.slow
def test_the_choice_is_explained_and_a_repeat_or_a_resume_keeps_it(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    unity_rl.train("auto", **CARTPOLE, overrides={"algorithm.gamma": 0.9})
    first, second = next(m for m in caplog.messages if "auto chose" in m).splitlines()
    assert "softq" in first and "steps/s" in second
    chosen = latest("auto").settings
    assert (chosen.name, chosen.gamma) == ("softq", 0.9)

    monkeypatch.setattr(auto, "choose", None)
    unity_rl.train("results/auto/configuration.yaml", run_id="again")
    assert torch.equal(weights("again"), weights("auto"))
    rate = "auto_choices.CartPole-v1.algorithm.steps_per_update"
    changes = {"algorithm.learning_rate": 1e-4, rate: 7}
    unity_rl.train("auto", resume=True, max_steps=1300, overrides=changes)
    unity_rl.train("auto", resume=True, max_steps=1400)
    assert latest("auto").steps == 1400
    expected = chosen.model_copy(update={"learning_rate": 1e-4, "steps_per_update": 7})
    assert latest("auto").settings == expected
    with pytest.raises(InputError, match=r"auto chose softq for 'CartPole-v1'.*cloning"):
        unity_rl.train("auto", resume=True, overrides={"algorithm.cloning.path": "a.demo"})


@pytest.mark.slow
def test_each_behaviour_gets_a_choice_and_a_model_even_if_it_is_late(build):
    arguments = ["--actions", "0", "--branches", "3", "--masks", "--late-behavior", "150"]
    summary = unity_rl.train("auto", env=build, env_args=arguments, max_steps=1200, seed=0)
    stored = load_settings("results/auto/configuration.yaml")
    assert len(summary["models"]) == 2
    assert stored.auto_choices.keys() == summary["models"].keys()
    assert unity_rl.evaluate("results/auto", episodes=2)["complete"]


@pytest.mark.slow
@pytest.mark.parametrize(("env", "has_teams"), [("nim", True), ("gate", False)])
def test_teams_play_each_other_and_groups_are_noticed(env, has_teams, caplog):
    caplog.set_level(logging.INFO)
    for arguments in {"max_steps": 200}, {"max_steps": 400, "resume": True}:
        summary = unity_rl.train("auto", env=f"standin:{env}", seed=0, **arguments)
        (behavior,) = summary["behaviors"].values()
        assert ("elo" in behavior) == has_teams
    assert ("in groups" in caplog.text) != has_teams


@pytest.mark.slow
def test_chosen_self_play_refuses_patience_and_can_be_turned_off_later():
    run = {"env": "standin:nim", "seed": 0, "max_steps": 50}
    patience = {"evaluation.interval": 1000, "evaluation.patience": 3}
    with pytest.raises(InputError, match=r"chose self-play.*evaluation\.patience"):
        unity_rl.train("auto", **run, overrides=patience)
    unity_rl.train("auto", **run)
    stored = "results/auto/configuration.yaml"
    assert load_settings(stored).has_self_play
    settings = load_settings(stored, patience | {"algorithm.teams_compete": False})
    (name,) = settings.auto_choices
    assert not (settings.has_self_play or settings.for_behavior(name).self_play)


@pytest.mark.slow
def test_a_new_behaviour_does_not_take_the_algorithm_of_anothers_weights(build):
    run = {"env": build, "seed": 0, "max_steps": 50}
    (old,) = unity_rl.train("ppo", **run)["behaviors"]
    unity_rl.train("auto", **run, env_args=["--late-behavior", "2"], initialize_from="ppo")
    choices = load_settings("results/auto/configuration.yaml").auto_choices
    assert choices.pop(old).algorithm.name == "ppo"
    assert [each.algorithm.name for each in choices.values()] == ["sac"]


def test_a_preset_gives_no_behaviour_what_it_did_not_inherit_before():
    shared = {"name": "ppo", "cloning": {"path": "a.demo"}, "memory": {}, "reward_scale": 2}
    own = {"Same": {"max_steps": 5}, "Other": {"algorithm": {"name": "sac"}}}
    settings = load_settings({"algorithm": shared, "per_behavior": own}, {"preset": "auto"})
    same, other = (settings.for_behavior(name).algorithm for name in own)
    assert same == settings.algorithm and same.cloning
    assert other == AutoSettings()


@pytest.mark.slow
@pytest.mark.parametrize("config", ["auto", "theirs.yaml"])
def test_starting_weights_keep_their_algorithm_and_their_network(config):
    Path("theirs.yaml").write_text(THEIR_FILE.replace(", memory: {", "}\n#"))
    unity_rl.train("softq", **CARTPOLE, overrides={"algorithm.hidden_sizes": [5]})
    start = {"initialize_from": "softq", "preset": "auto", "run_id": "next"}
    unity_rl.train(config, **CARTPOLE | start | {"max_steps": 8})
    assert torch.equal(weights("next"), weights("softq"))
    unity_rl.train(config, **CARTPOLE | {"max_steps": 16}, run_id="next", resume=True)
    settings = latest("next").settings
    assert (settings.hidden_sizes, settings.gamma_warmup_steps) == ((5,), 0)


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "name"), [("auto", "softq"), ("SAC", "sac")])
@pytest.mark.parametrize("is_theirs", [True, False])
def test_a_preset_replaces_the_learning_settings_for_the_whole_run(preset, name, is_theirs, cli):
    ours = "max_steps: 1200\nalgorithm: {name: ppo, learning_rate: 0.0003, memory: {size: 4}}"
    text, place = THEIR_FILE if is_theirs else ours, ["--run-id", "a", "--env", "gym:CartPole-v1"]
    Path("a.yaml").write_text(text)
    assert cli("train", "a.yaml", *place, "--preset", preset)[0] == 0
    first = latest("a")
    assert (first.settings.name, first.settings.memory.size, first.steps) == (name, 4, 1200)
    assert first.settings.learning_rate != 0.0003

    Path("a.yaml").write_text(text.replace("1200", "1300").replace("0.0003", "0.0004"))
    for words, steps in [
        (["a.yaml"], 1300),
        (["a.yaml", "--preset", preset, "--max-steps", 1400], 1400),
        (["--max-steps", 1500], 1500),
    ]:
        status, _, errors = cli("train", *words, *place, "--resume")
        assert status == 0, errors
        assert (latest("a").settings, latest("a").steps) == (first.settings, steps)
    status, _, errors = cli("train", "a.yaml", *place, "--resume", "--preset", "ppo")
    assert status == 2 and f"began with --preset {preset}" in errors


@pytest.mark.parametrize("preset", ["auto", "ppo"])
def test_a_preset_keeps_all_else_in_each_of_unitys_files(preset):
    paths = sorted(shared_file("unity/configs_official").glob("*.yaml"))
    kept = {"memory", "cloning", "gail", "curiosity", "rnd", "reward_scale"}
    assert paths
    for path in paths:
        before, after = (load_settings(path, each) for each in ({}, {"preset": preset}))
        assert after.environment_parameters == before.environment_parameters
        assert after.per_behavior.keys() == before.per_behavior.keys()
        for name, old in before.per_behavior.items():
            new = after.per_behavior[name]
            assert new.model_dump(exclude={"algorithm"}) == old.model_dump(exclude={"algorithm"})
            assert new.algorithm.model_dump(include=kept) == old.algorithm.model_dump(include=kept)
            assert new.algorithm.name == preset
            assert not getattr(new.algorithm, "teams_compete", False)


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--preset", "atuo"], "Did you mean 'auto'"),
        (["--preset", "dqn"], "not a setting of dqn"),
        (["--preset", "auto", "--set", "hyperparameters.beta=0.1"], "which --preset auto replaces"),
        (["--preset", "auto", "--set", "algorithm.tau=0.1"], "auto_choices"),
        (["--preset", "auto", "--set", "auto_choices.A.algorithm.tau=0.1"], "has chosen nothing"),
    ],
)
def test_what_a_preset_cannot_honour_is_refused(flags, problem, cli):
    Path("a.yaml").write_text(THEIR_FILE)
    status, _, errors = cli("check", "a.yaml", *flags)
    assert status == 2 and problem in errors


def test_messages_name_only_keys_that_can_be_given_beside_a_preset(cli, monkeypatch):
    Path("a.yaml").write_text(THEIR_FILE)
    advice = "lower algorithm.hidden_sizes, algorithm.gamma or algorithm.memory.size"
    monkeypatch.setattr(metrics, "_advice", lambda *_: advice)
    _, output, errors = cli(
        *("train", "a.yaml", "--preset", "auto", "--env", "gym:CartPole-v1", "--run-id", "a"),
        *("--max-steps", 20),
    )
    expected = advice.replace("algorithm.memory.size", "network_settings.memory.memory_size")
    assert expected in output + errors


def test_check_prints_a_config_that_reads_back(cli):
    Path("a.yaml").write_text(THEIR_FILE)
    status, output, errors = cli("check", "a.yaml", "--preset", "auto")
    assert status == 0 and "warning" not in errors
    assert load_settings(yaml.safe_load(output)) == load_settings("a.yaml", {"preset": "auto"})


@pytest.mark.parametrize("name", ["auto", "softq"])
def test_a_released_run_whose_own_algorithm_had_one_of_the_new_names_opens(name):
    settings = load_settings(
        {"format_version": 1, "algorithm": {"name": name, "options": {"a": 1}}}
    )
    assert (settings.algorithm.name, settings.algorithm.options) == (f"my_{name}", {"a": 1})
