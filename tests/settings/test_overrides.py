"""What the user types reaches the setting and the behaviour that it is meant for."""

import random
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from scripted_pool import STILL, Behavior, config, curriculum

import unity_rl
from unity_rl import InputError
from unity_rl.runner import factory, hardware
from unity_rl.runner.trainer import BehaviorTrainer
from unity_rl.settings.explaining import is_typo
from unity_rl.settings.loading import load_settings, parse_assignment
from unity_rl.types import Sensor, Spec

OWN = {"max_steps": 500, "evaluation": {"interval": 50, "episodes": 2}, "self_play": {"window": 3}}
MIXED = {
    "per_behavior": {
        "Same": OWN | {"algorithm": {"gamma": 0.5, "tau": 0.5}},
        "Other": {"algorithm": {"name": "ppo"}, "self_play": None},
    }
}


def with_flags(settings, *flags):
    return load_settings(settings, dict(map(parse_assignment, flags)))


def test_a_flag_beats_each_behaviours_own_value(caplog):
    flags = "max_steps=100", "evaluation.episodes=7", "algorithm.gamma=0.9", "algorithm.tau=0.1"
    same, other = with_flags(MIXED, *flags, "self_play.window=9").per_behavior.values()
    for each in (same, other):
        assert (each.max_steps, each.evaluation.episodes, each.algorithm.gamma) == (100, 7, 0.9)
    assert (same.evaluation.interval, same.algorithm.tau, same.self_play.window) == (50, 0.1, 9)
    assert (other.algorithm.name, other.self_play) == ("ppo", None)
    assert caplog.messages == [
        "'algorithm.tau' has no effect on 'Other': its algorithm, ppo, has no tau."
    ]


def test_a_flag_changes_every_algorithm_and_turns_parts_off():
    settings = with_flags(MIXED, "algorithm.tau=0.1", "algorithm.name=td3", "self_play=null")
    for each in settings.per_behavior.values():
        assert (each.algorithm.name, each.algorithm.tau, each.self_play) == ("td3", 0.1, None)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "file",
    [{"per_behavior": {"A": OWN, "B": OWN}}, {"behaviors": {n: {"max_steps": 5} for n in "AB"}}],
)
def test_a_flag_that_names_a_behaviour_beats_one_that_does_not(file, order):
    settings = with_flags(file, *["max_steps=100", "per_behavior.A.max_steps=7"][::order])
    assert [each.max_steps for each in settings.per_behavior.values()] == [7, 100]


def test_a_behaviour_keeps_its_own_source_of_weights():
    own = {"A": {"initialize_from": "a.pt"}, "B": {"initialize_from": None}, "C": {}}
    behaviors = with_flags({"per_behavior": own}, "initialize_from=old").per_behavior
    assert [each.initialize_from for each in behaviors.values()] == ["a.pt", None, "old"]


@pytest.mark.slow
def test_max_steps_beats_per_behavior_in_a_new_run_and_a_resumed_one(scene, caplog):
    caplog.set_level("INFO")
    file = config(per_behavior={"A": {"max_steps": 400}})
    assert unity_rl.train(file, max_steps=40)["behaviors"]["A"]["steps"] == 40
    own = {"per_behavior.A.max_steps": 60}
    assert unity_rl.train(file, overrides=own, resume=True)["behaviors"]["A"]["steps"] == 60
    assert unity_rl.train(file, max_steps=80, resume=True)["behaviors"]["A"]["steps"] == 80
    assert "per_behavior.A.max_steps from 40 to 60" in caplog.text
    assert "max_steps from 40 to 80" in caplog.text


def test_any_name_can_be_overridden_whatever_dots_it_has():
    generator = random.Random(0)
    words = ["wall", "height", "seed", "value", "v1", "0", "Agent", "my game", "name", "gamma"]
    for _ in range(40):
        name = ".".join(generator.choices(words, k=generator.randint(1, 4)))
        file = {"environment_parameters": {name: 1}, "per_behavior": {name: {"max_steps": 5}}}
        flags = {
            "environment_parameters": 2,
            "per_behavior": {"max_steps": 9},
            "renamed_sensors": "x",
        }
        nested = {section: {name: value} for section, value in flags.items()}
        typed = [f"environment_parameters.{name}=2", f"per_behavior.{name}.max_steps=9"]
        for settings in (
            load_settings(file, nested),
            load_settings({}, nested),
            with_flags(file, *typed, f"renamed_sensors.{name}=x"),
        ):
            assert {key: settings.to_dict()[key] for key in nested} == nested


def test_dotted_names_in_a_file_for_mlagents_learn():
    uniform = {"sampler_type": "uniform", "sampler_parameters": {"min_value": 1, "max_value": 2}}
    file = {"default_settings": {}, "environment_parameters": {"wall.height": uniform}}
    flag = "environment_parameters.wall.height.sampler_parameters.max_value=5"
    settings = with_flags(file, flag, "per_behavior.My.Agent.algorithm.learning_rate=0.5")
    assert settings.environment_parameters["wall.height"].sampler_parameters.max_value == 5
    assert settings.per_behavior["My.Agent"].algorithm.critic_learning_rate == 0.5


def test_an_option_with_a_dot_can_be_overridden():
    file = {"algorithm": {"name": "mine", "options": {"loss.weight": 1}}}
    settings = load_settings(file, {"algorithm.options.loss.weight": 2})
    assert settings.algorithm.options == {"loss.weight": 2}


@pytest.mark.parametrize(
    ("flag", "meant"),
    [
        ("environment_parameters.mass.min_value=2", "mass.sampler_parameters.min_value"),
        ("per_behavior.A.max_step=2", "per_behavior.A.max_steps"),
        ("per_behavior.My.Agent.gamma=0.5", "per_behavior.My.Agent.algorithm.gamma"),
    ],
)
def test_a_misplaced_key_is_not_taken_for_part_of_a_name(flag, meant):
    with pytest.raises(InputError, match=f"Did you mean '.*{meant}'"):
        with_flags({"environment_parameters": {"mass": 1}}, flag)


def test_a_misspelt_parameter_is_found_by_its_whole_name():
    file, new = (
        {"environment_parameters": {"wall.height": 1}},
        "environment_parameters.wall.weight=2",
    )
    with pytest.raises(InputError, match=r"'wall\.weight'\. Did you mean 'wall\.height'"):
        with_flags(file, new)
    both = with_flags(file, new, "environment_parameters.wall.height=1").to_dict()
    assert both["environment_parameters"] == {"wall.height": 1, "wall.weight": 2}


def test_a_fault_that_behaviours_inherit_is_reported_once():
    with pytest.raises(InputError) as raised:
        with_flags(MIXED, "algorithm.gamma=2", "per_behavior.Same.max_steps=-1")
    keys = [line.split("'")[1] for line in str(raised.value).splitlines()]
    assert keys == ["algorithm.gamma", "per_behavior.Same.max_steps"]


@pytest.mark.parametrize(
    ("file", "flag", "opening"),
    [
        (
            "ppo",
            "algorithm.batch_size=4096",
            "--set algorithm.batch_size=4096 (with the preset 'ppo')",
        ),
        ("sac", "algorithm.name=ppo", "--set algorithm.name=ppo (with the preset 'sac')"),
        ("sac", "algorithm.name=ppx", "--set algorithm.name=ppx (with the preset 'sac')"),
        ("sac", "algorithm.noise.sigma=1", "--set algorithm.noise.sigma=1 (with the preset 'sac')"),
        (
            "algorithm: {name: ppo}",
            "algorithm.rollout_size=8",
            "--set algorithm.rollout_size=8 (with mine.yaml)",
        ),
        ("algorithm: {replay_size: 8}", "algorithm.gamma=0.5", "mine.yaml, line 1"),
        ("algorithm:\n  gama: 1", "algorithm.name=ppo", "mine.yaml, line 2"),
    ],
)
def test_a_problem_is_blamed_on_the_flag_or_the_line_that_caused_it(file, flag, opening):
    if ":" in file:
        Path("mine.yaml").write_text(file)
    with pytest.raises(InputError) as raised:
        with_flags("mine.yaml" if ":" in file else file, flag)
    assert {line.partition(": ")[0] for line in str(raised.value).splitlines()} == {opening}


@pytest.mark.parametrize(
    ("flags", "key"),
    [
        (["env_args=[--level, 3, --max-steps=5]"], "--max-steps"),
        (["initialize_from=old", "algorithm.warmup.table=a.csv"], "algorithm.warmup.table"),
        (
            ["deterministic=true", "algorithm.name=td3", "algorithm.noise.sigma=1"],
            "algorithm.noise",
        ),
        (["max_restarts=null", "restart_period=5"], "restart_period"),
    ],
)
def test_a_setting_that_another_cancels_is_pointed_out(flags, key):
    assert list(with_flags({"env": "Game"}, *flags).unused()) == [key]


def test_a_sensor_may_take_the_name_that_another_had():
    old, new = (Spec(tuple(Sensor(name, (1,)) for name in names), 1, ()) for names in ("BC", "AB"))
    renamed = {"B": "A", "C": "B"}
    assert new.sensor_order(old, renamed) == (0, 1)
    assert new.sensor_order(new, renamed) == (0, 1)  # the run keeps the setting after a resume


@pytest.mark.parametrize("typed", ["agent", "AGENT", "Agnet", "Agents"])
@pytest.mark.parametrize("place", ["per_behavior", "behaviors", "curriculum"])
def test_a_misspelt_behaviour_stops_the_run_before_it_trains(typed, place, scene, tmp_path):
    scene["Agent"] = scene.pop("A")
    file = {
        "per_behavior": config(per_behavior={typed: {"algorithm": {"name": "dqn"}}}),
        "behaviors": {"default_settings": {}, "behaviors": {typed: {"trainer_type": "sac"}}},
        "curriculum": config(environment_parameters=curriculum(0, 1, behavior=typed)),
    }[place]
    with pytest.raises(InputError, match=f"'{typed}', but the scene's behaviour is 'Agent'"):
        unity_rl.train(file, env="standin:nim", max_steps=40)
    assert not list(tmp_path.rglob("*.pt"))


def test_a_flag_with_the_wrong_letter_case_stops_a_run_whose_config_has_the_right_one(scene):
    with pytest.raises(InputError, match="'a', but the scene's behaviour is 'A'"):
        unity_rl.train(
            config(per_behavior={"A": {}}, max_steps=9), overrides={"per_behavior.a.max_steps": 9}
        )


def test_two_behaviours_with_like_names_train_once_both_are_listed(scene, caplog):
    scene["Archer"] = scene.pop("A")
    listed = {"Archer": {}, "Archers": {}}
    file = config(per_behavior=listed, environment_parameters=curriculum(0, 1, behavior="Archers"))
    assert unity_rl.train(file, max_steps=40)["behaviors"]["Archer"]["steps"] == 40
    assert caplog.text.count("lists 'Archers', which has not appeared. Is 'Archer' meant?") == 1


@pytest.mark.slow
def test_like_names_are_no_typo_if_the_scene_has_both(scene):
    scene.update(Agent1=scene.pop("A"), Agent2=Behavior())
    summary = unity_rl.train(config(max_steps=40, per_behavior={"Agent2": {"max_steps": 80}}))
    assert summary["behaviors"]["Agent2"]["steps"] == 80


@pytest.mark.slow
def test_a_run_that_was_trained_with_a_misspelt_name_resumes(scene, monkeypatch, caplog):
    file = config(per_behavior={"a": {"algorithm": {"name": "dqn"}}})
    with monkeypatch.context() as patch:
        patch.setattr(factory, "refuse_misspelt_behavior", lambda *_: None)
        unity_rl.train(file, max_steps=40)
    caplog.clear()
    assert unity_rl.train(file, max_steps=80, resume=True)["behaviors"]["A"]["steps"] == 80
    assert "It does list 'a'" in caplog.text


class Pictures(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (20, 20, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return np.zeros((20, 20, 3), np.uint8), {}

    def step(self, action):
        return np.zeros((20, 20, 3), np.uint8), 0.0, False, False, {}


gymnasium.register("ThreadedPictures-v0", Pictures)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "programs", "setting", "used"),
    [
        ({}, 2, None, 2),
        ({"OMP_NUM_THREADS": "1"}, 2, None, 1),
        ({"MKL_NUM_THREADS": "1", "OMP_NUM_THREADS": "many"}, 2, None, 1),
        ({}, 1, None, 1),
        ({"OMP_NUM_THREADS": "1"}, 1, 2, 2),
    ],
)
def test_torch_keeps_to_the_threads_asked_for(variables, programs, setting, used, monkeypatch):
    monkeypatch.setattr("unity_rl.runner.exporting.Exporter.export", lambda *_, **__: None)
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.setenv(name, variables.get(name, ""))
    monkeypatch.setattr(hardware, "usable_cores", lambda: 2)
    seen, learn = set(), BehaviorTrainer.learn
    monkeypatch.setattr(
        BehaviorTrainer, "learn", lambda *given: seen.add(torch.get_num_threads()) or learn(*given)
    )
    file = config(
        env="gym:ThreadedPictures-v0",
        num_envs=1,
        threads=setting,
        algorithm=STILL | {"rollout_size": 256},
    )
    with hardware.torch_configured(programs, 0):
        unity_rl.train(file, max_steps=2)
    assert seen == {used}


@pytest.mark.parametrize(
    ("typos", "name", "others"),
    [
        ("goalsize Goal-Size gaol_size goal_sizee goal_sise", "goal_size", "goal_speed goal_size2"),
        ("ofset_x", "offset_x", "offset_y offset"),
        ("enemy1 Enemi1", "Enemy1", "Enemy2 Enemy10 Enemy"),
        ("TaemA", "TeamA", "TeamB"),
        ("a", "A", "B AB"),
    ],
)
def test_a_typo_is_told_from_a_name_of_its_own(typos, name, others):
    assert [each for each in f"{typos} {others}".split() if is_typo(each, name)] == typos.split()


UNIFORM = {"sampler_type": "uniform", "sampler_parameters": {"min_value": 0.5, "seed": 4}}
LESSONS = {"curriculum": [{"name": "Only", "value": 3, "completion_criteria": None}]}


@pytest.mark.parametrize(
    ("written", "given", "numbers"),
    [
        (UNIFORM, {"sampler_type": "gaussian"}, {"mean": 1, "st_dev": 1, "seed": 4}),
        (UNIFORM, {"sampler_type": "Uniform"}, {"min_value": 0.5, "max_value": 1, "seed": 4}),
        (LESSONS, UNIFORM, {"min_value": 0.5, "max_value": 1, "seed": 4}),
        (UNIFORM, LESSONS, None),
    ],
)
def test_an_override_can_give_a_parameter_another_form(written, given, numbers):
    file, flags = ({"environment_parameters": {"mass": each}} for each in (written, given))
    mass = load_settings(file, flags).to_dict()["environment_parameters"]["mass"]
    assert mass.get("sampler_parameters") == numbers
    assert mass.get("curriculum") == given.get("curriculum")
