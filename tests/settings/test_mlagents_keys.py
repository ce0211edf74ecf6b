"""A file of mlagents-learn's is changed, checked and spoken of in its own names."""

import copy
import json
import random
import re
from pathlib import Path

import pytest
import yaml
from shared_files import SHARED, shared_file

import unity_rl
from unity_rl import InputError
from unity_rl.errors import DivergedError, worded_by
from unity_rl.settings.explaining import setting_paths
from unity_rl.settings.loading import (
    load_settings,
    parse_assignment,
    read_config,
    read_stored_config,
)
from unity_rl.settings.mlagents import schema
from unity_rl.settings.mlagents.lasting import resumed_with_edits
from unity_rl.settings.mlagents.names import OF_A_BEHAVIOR, OF_THE_RUN, Wording
from unity_rl.settings.resuming import parse_record
from unity_rl.settings.yaml_text import assign, dotted, to_yaml
from unity_rl.storage.folder import GIVEN_CONFIG

REAL_FILES = sorted(str(path.relative_to(SHARED)) for path in SHARED.glob("unity/configs_*/*"))
TWO = {
    "default_settings": {"hyperparameters": {"beta": 0.1}},
    "behaviors": {"Racer": {"hyperparameters": {"beta": 0.2}}, "My.Hunter 2": {}},
}
FLAT = {
    "default": {"trainer": "ppo", "beta": 0.1, "use_recurrent": False, "memory_size": 32},
    "Racer": {"beta": 0.2},
    "My.Hunter 2": {},
}
SMALL = {
    "hyperparameters": {"batch_size": 8, "buffer_size": 16, "num_epoch": 1},
    "network_settings": {"hidden_units": 4, "num_layers": 1},
    "max_steps": 20,
}


def with_flags(config, *flags):
    return load_settings(config, dict(map(parse_assignment, flags)))


def saved(content, name="their.yaml"):
    Path(name).write_text(content if isinstance(content, str) else yaml.safe_dump(content))
    return name


def another_value(key):
    name = key.rpartition(".")[2]
    choices = {
        **{"trainer_type": "poca", "vis_encode_type": "nature_cnn", "device": "cpu"},
        **{"goal_conditioning_type": "none", "env_args": ["-a"], "max_lifetime_restarts": 4},
        **dict.fromkeys(("demo_path", "init_path", "env_path", "initialize_from"), "b"),
        **dict.fromkeys(("run_id", "results_dir"), "b"),
        **dict.fromkeys(("memory", "curiosity", "rnd", "gail", "behavioral_cloning"), None),
        **{"self_play": {}, "save_replay_buffer": False, "buffer_size": 4000, "batch_size": 200},
    }
    if name.startswith(("use_", "no_", "even_", "shared_", "normalize", "deterministic")):
        return True
    if name.endswith("schedule"):
        return "constant"
    is_small = name in ("gamma", "lambd", "tau")
    return choices.get(name, 0.5 if is_small else 6)


@pytest.mark.slow
@pytest.mark.parametrize("key", [*OF_A_BEHAVIOR, *OF_THE_RUN])
def test_each_key_sets_what_the_table_says_and_acts_as_an_edit(key):
    is_of_sac = key.rpartition(".")[2] in schema.SAC.model_fields.keys() - schema.PPO.model_fields
    behavior = {
        "trainer_type": "sac" if is_of_sac else "ppo",
        "network_settings": {"memory": {}},
        "reward_signals": {"extrinsic": {}, "curiosity": {}, "rnd": {}, "gail": {"demo_path": "a"}},
        "behavioral_cloning": {"demo_path": "a"},
    }
    file = {"default_settings": behavior, "env_settings": {"env_path": "a"}}
    edited, value = copy.deepcopy(file), another_value(key)
    assign(edited, key if key in OF_THE_RUN else f"default_settings.{key}", value)
    before, after = load_settings(file), load_settings(edited)
    assert load_settings(file, {key: value}) == after
    old, new = (dotted(each.to_dict().items()) for each in (before, after))
    changed = {each for each in old | new if old.get(each, "none") != new.get(each, "none")}
    row = {*(OF_A_BEHAVIOR | OF_THE_RUN)[key]} - {"algorithm.replay_size"}
    assert row <= changed


def test_the_table_lacks_no_key_that_has_an_effect():
    paths = {".".join(path) for path in setting_paths(schema.Behavior)}
    paths |= {f"hyperparameters.{key}" for x in (schema.PPO, schema.SAC) for key in x.model_fields}
    same = r"self_play\..*|reward_signals(\.extrinsic.*|.*\.(network_settings|memory.*|determ.*))?"
    missing = {each for each in paths - OF_A_BEHAVIOR.keys() if not re.fullmatch(same, each)}
    assert missing == {"hyperparameters", "network_settings", "threaded", "framework"}


@pytest.mark.parametrize(
    ("file", "flags", "betas"),
    [
        (TWO, ["behaviors.Racer.hyperparameters.beta=5e-1"], [0.5, 0.1, 0.1, 0.1]),
        (TWO, ["behaviors.My.Hunter 2.hyperparameters.beta=0.5"], [0.2, 0.5, 0.1, 0.1]),
        (TWO, ["behaviors.New.v2.hyperparameters.beta=0.5"], [0.2, 0.1, 0.5, 0.1]),
        (TWO, ["default_settings.hyperparameters.beta=0.5"], [0.2, 0.5, 0.5, 0.5]),
        (TWO, ["hyperparameters.beta=0.5"], [0.5] * 4),
        (TWO, ["hyperparameters={beta: 0.5}"], [0.5] * 4),
        (TWO, ["behaviors.Racer.hyperparameters.beta=1", "hyperparameters.beta=2"], [1, 2, 2, 2]),
        (TWO | {"algorithm": {"entropy_weight": 3}}, ["hyperparameters.beta=2"], [2] * 4),
        (FLAT, ["beta=0.5"], [0.5] * 4),
        (FLAT, ["default.beta=0.5"], [0.2, 0.5, 0.5, 0.5]),
        (FLAT, ["My.Hunter 2.beta=0.5"], [0.2, 0.5, 0.1, 0.1]),
        (FLAT, ["New.v2.lambd=0.5", "behaviors.Racer.hyperparameters.beta=1"], [1, 0.1, 0.1, 0.1]),
    ],
)
def test_an_override_reaches_the_behaviours_that_it_names(file, flags, betas):
    settings = with_flags(file, *flags)
    names = "Racer", "My.Hunter 2", "New.v2", "Other"
    assert [settings.for_behavior(name).algorithm.entropy_weight for name in names] == betas


def test_a_flat_switch_takes_the_keys_that_the_file_has_for_it():
    settings = with_flags(FLAT, "Racer.use_recurrent=true")
    assert (settings.for_behavior("Racer").algorithm.memory.size, settings.algorithm.memory) == (
        32,
        None,
    )


def test_a_short_form_passes_over_another_trainer_and_keeps_the_scenes_reward(caplog):
    file = {"behaviors": {"A": {}, "B": {"trainer_type": "sac"}}}
    flags = "hyperparameters.tau=0.5", "reward_signals.rnd.strength=0.1"
    ppo, sac = (each.algorithm for each in with_flags(file, *flags).per_behavior.values())
    assert (sac.tau, ppo.rnd.strength, ppo.reward_scale, sac.reward_scale) == (0.5, 0.1, 1, 1)
    assert "'hyperparameters.tau' has no effect on 'A'" in caplog.text


def test_check_uses_our_names_for_an_algorithm_that_their_file_cannot_say():
    overrides = {"per_behavior.New.algorithm.name": "dqn"}
    printed = unity_rl.check({"behaviors": {"A": {}}}, overrides=overrides, translated=False)
    assert printed["per_behavior"]["New"]["algorithm"]["name"] == "dqn"


def test_a_frozen_behaviour_stays_so_under_a_flag_and_gets_no_warning(caplog):
    ours = with_flags({"per_behavior": {"A": {"max_steps": 0}, "B": {}}}, "max_steps=9000")
    assert [each.is_frozen for each in ours.per_behavior.values()] == [True, False]
    theirs = {"behaviors": {"A": {"frozen": True, "max_steps": 5}, "B": {}}}
    assert unity_rl.check(theirs, translated=False)["behaviors"]["A"]["frozen"]
    assert "learn nothing" not in caplog.text


def test_a_named_behaviour_beats_a_flag():
    settings = with_flags(TWO, "behaviors.Racer.max_steps=7", "max_steps=100")
    assert [each.max_steps for each in settings.per_behavior.values()] == [7, 100]


@pytest.mark.parametrize(
    ("config", "key", "meant"),
    [
        (TWO, "algorithm.buffer_size", "hyperparameters.buffer_size"),
        (TWO, "beta", "hyperparameters.beta"),
        (TWO, "hyperparameters.entropy_weight", "hyperparameters.beta"),
        (TWO, "network_settings.hiden_units", "network_settings.hidden_units"),
        (TWO, "behaviors.My.Hunter 2.beta", "behaviors.My.Hunter 2.hyperparameters.beta"),
        (TWO, "behaviours.Racer.summary_freq", "behaviors.Racer.summary_freq"),
        (TWO, "behaviors.racer.max_steps", "Racer"),
        (TWO, "behaviors.Racer.num_envs", "env_settings.num_envs"),
        (TWO, "behaviors.Racer.evaluation.intervl", "behaviors.Racer.evaluation.interval"),
        (TWO, "time_scale", "engine_settings.time_scale"),
        (FLAT, "algoritm.n_step", "algorithm"),
        ("ppo", "algorithm.buffer_size", "algorithm.rollout_size"),
        ("sac", "algorithm.buffer_size", "algorithm.replay_size"),
        ("ppo", "beta", "algorithm.entropy_weight"),
        ("sac", "beta", "algorithm.temperature"),
        ("ppo", "behaviors.A.hyperparameters.lambd", "per_behavior.A.algorithm.gae_lambda"),
        ("ppo", "env_settings.env_path", "env"),
    ],
)
def test_a_wrong_key_gets_the_one_that_is_meant(config, key, meant):
    ending = "" if config is FLAT else re.escape(f"{meant}'?")
    with pytest.raises(InputError, match=f"^[^:]*'{re.escape(key)}'.* Did you mean '{ending}"):
        load_settings(config, {key: 1})


def test_a_bad_value_is_blamed_on_the_override_and_not_on_a_line():
    for flag in ("hyperparameters.beta=x", "engine_settings.width=0"):
        with pytest.raises(InputError, match=flag.partition("=")[0]) as raised:
            with_flags(saved(TWO | {"engine_settings": {"width": 3}}), flag)
        assert "line" not in str(raised.value)


OURS = """\
evaluation: {interval: 100, episodes: 3}
algorithm: {n_step: 5, architecture: mlagents}
max_steps: 900
ray: {players_per_actor: 2}
default_settings:
  target_return: 7
behaviors:
  A:
    max_steps: 800
    evaluation: {episodes: 4}
  B:
    trainer_type: sac
    reward_signals: {rnd: {}}
    algorithm:
      rnd: {gamma: shared}
"""


def test_our_settings_may_stand_in_their_file_and_the_nearest_wins():
    settings = load_settings(saved(OURS))
    a, b = settings.per_behavior.values()
    assert [each.evaluation.episodes for each in (settings, a, b)] == [3, 4, 3]
    assert [each.max_steps for each in (settings, a, b)] == [900, 800, 900]
    for each in (settings, a, b):
        assert (each.evaluation.interval, each.target_return) == (100, 7)
        assert each.algorithm.architecture == "mlagents"
    assert (b.algorithm.n_step, b.algorithm.rnd.gamma, a.algorithm.rnd) == (5, "shared", None)
    assert settings.ray.players_per_actor == 2

    flat = load_settings(FLAT | {"threads": 1, "Racer": {"target_return": 2}})
    assert [flat.threads, flat.target_return, flat.for_behavior("Racer").target_return] == [
        *(1, None, 2)
    ]
    first = load_settings({"behaviors": {"A": {"target_return": 1}, "B": {}}})
    assert first.for_behavior("B").target_return is None


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("interval", "intervl", "line 1: .*Did you mean 'evaluation.interval'"),
        ("evaluation: {int", "evalution: {int", "line 1: .*nearest here is 'evaluation'"),
        ("n_step: 5", "n_step: 0", "line 2: 'behaviors.B.algorithm.n_step' is '?0"),
        ("n_step: 5", "double: true", "line 2: 'algorithm.double' is not a setting of ppo"),
        ("n_step: 5", "name: dqn", "line 2: .*trainer_type chooses"),
        ("actor: 2", "actor: x", "line 4: 'ray.players_per_actor'"),
        ("return: 7", "return: x", "line 6: 'target_return'"),
        ("episodes: 4", "episodes: 0", "line 10: 'behaviors.A.evaluation.episodes'"),
        ("max_steps: 800", "hyperparameters: {n_step: 1}", "line 9: .*belongs under algorithm"),
        ("max_steps: 800", "hyperparameters: {clip: 1}", "line 9: .*'hyperparameters.epsilon'"),
        ("ray:", "per_behavior:", "line 4: .*under 'behaviors'"),
    ],
)
def test_our_settings_in_their_file_are_checked_by_line(old, new, message):
    with pytest.raises(InputError, match=message):
        load_settings(saved(OURS.replace(old, new)))


def test_a_setting_that_is_written_in_both_names_gets_a_warning(caplog):
    text = "behaviors:\n  A:\n    summary_freq: 5\n    log_interval: 6\n"
    assert load_settings(saved(text)).for_behavior("A").log_interval == 6
    assert "line 3: 'summary_freq' has no effect, since 'log_interval' is set too" in caplog.text


def assert_check_can_be_used_again(config, overrides=None):
    printed = unity_rl.check(config, overrides=overrides, translated=False)
    again, first = load_settings(saved(printed, "again.yaml")), load_settings(config, overrides)
    assert again.per_behavior == first.per_behavior
    if first.listed_behaviors_only:  # the run's own then serve no behaviour
        again = again.model_copy(update={key: each for key, each in first if key in OF_RUN_ALONE})
    assert again == first
    return printed


OF_RUN_ALONE = ("algorithm", "evaluation", "target_return", "max_steps", "frozen")


@pytest.mark.extended
@pytest.mark.parametrize("name", [x for x in REAL_FILES if "plugin" not in x] or ["none"])
def test_check_prints_a_real_file_without_our_names(name):
    printed = assert_check_can_be_used_again(shared_file(name))
    assert not any("algorithm" in key for key in dotted(printed.items()))


@pytest.mark.extended
def test_what_check_prints_gives_the_same_settings():
    generator = random.Random(0)
    flags = {
        **{"algorithm.hidden_sizes": [3, 5], "algorithm.gamma": 0.5, "engine.graphics": True},
        **{"hyperparameters.learning_rate": 0.1, "base_port": 6000, "self_play.window": 2},
        **{"evaluation.patience": None, "reward_signals.curiosity.gamma": 0.5, "seed": 3},
        **{"network_settings.memory.memory_size": 8, "save_replay": False, "max_restarts": None},
        **{"initialize_from": "old", "environment_parameters.x": 2, "even_checkpoints": True},
    }
    for config in [TWO, FLAT, saved(OURS), {"behaviors": TWO["behaviors"]}] * 3:
        assert_check_can_be_used_again(config, dict(generator.sample([*flags.items()], 6)))


def test_the_command_prints_their_names_and_python_keeps_ours(cli):
    file, flag = saved(TWO), ("--set", "behaviors.Racer.hyperparameters.beta=1e-2")
    printed = yaml.safe_load(cli("check", file, *flag)[1])
    assert printed["behaviors"]["Racer"]["hyperparameters"]["beta"] == 0.01
    assert yaml.safe_load(cli("check", file, "--translated")[1]) == unity_rl.check(file)
    assert unity_rl.check(file)["algorithm"]["entropy_weight"] == 0.1


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("Lower algorithm.learning_rate.", "Lower hyperparameters.learning_rate."),
        (
            "lower algorithm.actor_epochs and critic_epochs, or algorithm.rollout_size or "
            "algorithm.replay_size",
            "lower hyperparameters.num_epoch, or hyperparameters.buffer_size",
        ),
        (
            "set per_behavior.My.Agent 2.algorithm.replay_size to 9",
            "set behaviors.My.Agent 2.hyperparameters.buffer_size to 9",
        ),
        ("'per_behavior.A.evaluation.episodes'", "'behaviors.A.evaluation.episodes'"),
        ("per_behavior.A.initialize_from is", "behaviors.A.init_path is"),
        ("a larger log_interval", "a larger summary_freq"),
        ("algorithm.visual_encoder to small.", "network_settings.vis_encode_type to simple."),
        (
            "A:\n  algorithm.actor_epochs from 1 to 2\n  algorithm.critic_epochs from 1 to 2",
            "A:\n  hyperparameters.num_epoch from 1 to 2",
        ),
        ("/a/log_interval and log_interval.txt\n    the game's algorithm.tau", None),
        ("algorithm.n_step, algorithm.gamma, the env, num_envs, engine.graphics=true", None),
    ],
)
def test_messages_take_their_names(ours, theirs):
    assert Wording(typed=["algorithm.gamma"])(ours) == (theirs or ours)


def test_an_error_takes_their_names():
    with (
        pytest.raises(DivergedError, match="Lower learning_rate"),
        worded_by(Wording((), flat=True)),
    ):
        raise DivergedError("A", "its loss is NaN")


def train(config, **more):
    more.setdefault("overrides", {})["final_evaluation_seconds"] = 0
    unity_rl.train(config, env="standin:nim", run_id="x", progress=False, **more)
    return load_settings("results/x/configuration.yaml")


@pytest.mark.slow
def test_an_override_lasts_through_resumes_until_it_is_replaced(scene, cli, caplog):
    caplog.set_level("INFO")
    file, key = {"behaviors": {"A": copy.deepcopy(SMALL)}}, "behaviors.A.hyperparameters.beta"

    def resumed(config, **overrides):
        return train(config, resume=True, overrides=overrides).for_behavior("A")

    train(saved(file), overrides={key: 0.1})
    assert resumed("their.yaml").algorithm.entropy_weight == 0.1
    assert re.search(f"keeps what it was given earlier: .*{key}", caplog.text)

    flags = "--set", "hyperparameters.beta=0.2", "--set", "hyperparameters.learning_rate=0.01"
    status, _, errors = cli("train", "--run-id", "x", "--resume", *flags)
    assert status == 0, errors
    assert "hyperparameters.beta from 0.1 to 0.2" in errors
    assert "algorithm." not in errors
    for config in ("results/x/configuration.yaml", "their.yaml"):
        algorithm = resumed(config).algorithm
        assert (algorithm.entropy_weight, algorithm.critic_learning_rate) == (0.2, 0.01)

    file["behaviors"]["A"]["hyperparameters"]["beta"] = 0.3
    algorithm = resumed(saved(file), **{"behaviors.A.max_steps": 30}).algorithm
    assert (algorithm.entropy_weight, algorithm.learning_rate) == (0.3, 0.01)
    assert resumed("their.yaml", max_steps=40).max_steps == 40
    own = resumed("results/x/configuration.yaml", **{"behaviors.A.max_steps": 20})
    assert own.max_steps == 20  # which is the file's own value


@pytest.mark.slow
def test_a_run_that_recorded_no_file_takes_their_names(scene, cli):
    sac = {"trainer_type": "sac", **SMALL, "hyperparameters": {"batch_size": 8}, "max_steps": 4}
    train({"behaviors": {"A": sac}})
    Path("results/x", GIVEN_CONFIG).write_text(json.dumps({"format_version": 1, "config": {}}))
    flag = "--set", "behaviors.A.hyperparameters.tau=0.5"
    status, _, errors = cli("train", "--run-id", "x", "--resume", *flag)
    assert (status, "hyperparameters.tau from 0.005 to 0.5" in errors) == (0, True), errors
    errors = cli("train", "--run-id", "x", "--resume", "--set", "replay_size=9")[2]
    assert "'replay_size'. Did you mean 'hyperparameters.buffer_size'" in errors
    assert train({"behaviors": {"A": sac}}, resume=True).for_behavior("A").algorithm.tau == 0.5


@pytest.mark.slow
def test_an_override_ends_with_the_behaviour_or_the_part_that_leaves_the_file(scene):
    signals = {"reward_signals": {"extrinsic": {}, "rnd": {}}}
    flags = {"reward_signals.rnd.strength": 0.5, "behaviors.B.summary_freq": 9}
    train({"behaviors": {"A": SMALL | signals, "B": SMALL}}, overrides=flags)
    behaviors = train({"behaviors": {"A": SMALL}}, resume=True).per_behavior
    assert (list(behaviors), behaviors["A"].algorithm.rnd) == (["A"], None)


@pytest.mark.extended
def test_a_runs_folder_cannot_choose_the_game_through_an_earlier_override(scene):
    file = saved({"behaviors": {"A": SMALL}, "env_settings": {"env_path": "standin:nim"}})
    unity_rl.train(file, overrides={"env_settings.env_args": ["--asymmetric"]}, run_id="x")
    unity_rl.train(file, run_id="x", resume=True, max_steps=30)
    assert load_settings("results/x/configuration.yaml").env_args == ()


def test_a_whole_section_among_a_runs_flags_cannot_choose_the_game_either():
    file = {"behaviors": {"A": SMALL}, "env_settings": {"env_path": "standin:nim"}}
    flags = {"env_settings": {"env_path": "Other", "env_args": ["-x"]}}
    record = parse_record(json.dumps({"format_version": 2, "config": file, "flags": flags}), "")
    stored = read_stored_config(Path("configuration.yaml"), to_yaml(load_settings(file).to_dict()))
    settings, _ = resumed_with_edits(stored, record, read_config(file), {})
    assert (settings.env, settings.env_args) == ("standin:nim", ())


LESSONS = {
    **{"measure": "progress", "thresholds": [0.1, 0.9], "min_lesson_length": 0},
    **{"signal_smoothing": True, "parameters": {"wall.height": [1, 2.5, 4e0]}},
}
SAMPLERS = """\
resampling-interval: 5000
mass: {sampler-type: "uniform", min_value: 0.5, max_value: 10}
gravity: {sampler-type: multirange_uniform, intervals: [[7, 10], [15, 20]]}
scale: {sampler-type: gaussian, mean: 2, st_dev: 0.5}
"""


def test_a_curriculum_is_the_same_from_a_folder_a_json_file_and_a_yaml_file():
    Path("my lessons").mkdir()
    Path("my lessons/A.JSON").write_text(json.dumps(LESSONS, indent="\t"), "utf-8-sig")
    Path("my lessons/A.JSON.meta").write_text("guid: 1")
    sources = "my lessons", "my lessons/A.JSON", saved({"A": LESSONS})
    first, *others = (
        unity_rl.check(config, curriculum=source)["environment_parameters"]
        for config in (FLAT, "ppo")
        for source in sources
    )
    assert others == [first] * 5
    lessons = first["wall.height"]["curriculum"]
    assert [each["value"] for each in lessons] == [1, 2.5, 4]
    expected = {"behavior": "A", "measure": "progress", "threshold": 0.9, "require_reset": True}
    assert lessons[1]["completion_criteria"].items() >= expected.items()


def test_a_sampler_file_gives_way_to_a_curriculum(caplog):
    lessons = saved({"A": LESSONS | {"parameters": {"mass": [1, 2, 3]}}}, "lessons.yaml")
    found = unity_rl.check(FLAT, sampler=saved(SAMPLERS), curriculum=lessons)
    mass, gravity, scale = found["environment_parameters"].values()
    assert gravity["sampler_parameters"]["intervals"] == [[7, 10], [15, 20]]
    assert (scale["sampler_type"], scale["sampler_parameters"]["st_dev"]) == ("gaussian", 0.5)
    assert len(mass["curriculum"]) == 3
    assert "sampler of 'mass' has no effect" in caplog.text


@pytest.mark.parametrize(
    ("flag", "text", "message"),
    [
        ("curriculum", yaml.safe_dump({"A": LESSONS | {"thresholds": []}}), "line 5.*value more"),
        (
            "curriculum",
            yaml.safe_dump({"A": LESSONS | {"measure": 1}}),
            "line 2: 'measure'[^\\n]*$",
        ),
        ("curriculum", "A: {thresholds: []}", "'measure' of 'A' is missing"),
        ("curriculum", "behaviors: {}", "not a curriculum file"),
        ("curriculum", "", "not a curriculum file"),
        (
            "sampler",
            "a: {sampler-type: uniform}\nb: {min_value: 1}",
            "line 2.*needs a sampler-type",
        ),
        ("sampler", "a: {sampler-type: uniform}\nb: {sampler-type: beta}", "line 2.*gaussian"),
    ],
)
def test_a_bad_curriculum_or_sampler_file_names_the_cause(flag, text, message):
    with pytest.raises(InputError, match=rf"old\.yaml.*{message}"):
        unity_rl.check(FLAT, **{flag: saved(text, "old.yaml")})


@pytest.mark.slow
@pytest.mark.parametrize("is_theirs", [True, False])
def test_a_resume_needs_neither_the_flags_nor_their_files(is_theirs, scene):
    file = {"behaviors": {"A": SMALL}}
    config = saved(file if is_theirs else {"max_steps": 20, "algorithm": {"name": "ppo"}})
    old = {"curriculum": saved({"A": LESSONS}, "a.yaml"), "sampler": saved(SAMPLERS, "b.yaml")}
    parameters = train(config, **old).environment_parameters
    assert list(parameters) == ["mass", "gravity", "scale", "wall.height"]
    for name in old.values():
        Path(name).unlink()
    for given in (config, "results/x/configuration.yaml", config):
        assert train(given, resume=True).environment_parameters == parameters


@pytest.mark.slow
def test_the_flag_lesson_says_where_to_start_and_a_resume_goes_on_from_there(scene, cli):
    never = LESSONS | {"measure": "reward", "thresholds": [1e9, 1e9]}
    command = "train", saved({"behaviors": {"A": SMALL}}), "--env", "standin:nim"
    for steps, flags, lesson in [
        (20, ["--curriculum", saved({"A": never}, "a.yaml"), "--lesson", 7], "2 ('Lesson2'): 4.0"),
        (30, ["--resume", "--lesson", 1], "1 ('Lesson1'): 2.5"),
        (40, ["--resume"], "1 ('Lesson1'): 2.5"),
    ]:
        errors = cli(*command, "--max-steps", steps, *flags)[2]
        assert re.findall(r"'wall\.height' is in lesson (.*)\.", errors) == [lesson]


def test_the_file_of_mlagents_run_experiment_is_a_config():
    options = {
        "behaviors": {"A": {"trainer_type": "ppo", "hyperparameters": {"beta": 1e-2}}},
        "env_settings": {"env_path": "Builds/A", "num_envs": 2, "env_args": None},
        "checkpoint_settings": {"run_id": "first", "resume": False},
        "debug": False,
    }
    settings = load_settings(saved(json.dumps(options, indent="\t"), "experiment.json"))
    assert (settings.env, settings.num_envs, settings.run_id) == ("Builds/A", 2, "first")
    assert settings.for_behavior("A").algorithm.entropy_weight == 0.01
