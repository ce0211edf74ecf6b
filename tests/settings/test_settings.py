import contextlib
import io
import random
import re
import runpy
from pathlib import Path

import pytest
from shared_files import ROOT

import unity_rl
from unity_rl import InputError
from unity_rl.cli.main import main
from unity_rl.settings.algorithms import SETTINGS_OF
from unity_rl.settings.explaining import setting_paths
from unity_rl.settings.loading import load_settings, parse_assignment, presets
from unity_rl.settings.resolving import warn_of_unused_in_scene
from unity_rl.settings.run import RunSettings
from unity_rl.settings.yaml_text import dotted, to_yaml
from unity_rl.types import Sensor, Spec

CONFIG = "# réglages\nmax_steps: 1e5\nrun_id: 007\nalgorithm:\n  learning_rate: 3e-4\n"
PATHS = list(setting_paths(RunSettings))


def check_file(content):
    path = Path("my réglages.yaml")
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return unity_rl.check(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(encoding, newline):
    settings = check_file(CONFIG.replace("\n", newline).encode(encoding))
    assert (settings["max_steps"], settings["run_id"]) == (100_000, "007")
    assert settings["algorithm"]["learning_rate"] == 3e-4


@pytest.mark.parametrize(
    "text", ["500000", "5e5", "5.0e+5", "5E5", "500_000", "'500000'", "0500000"]
)
def test_ways_to_write_a_whole_number(text):
    assert check_file(f"max_steps: {text}")["max_steps"] == 500_000


@pytest.mark.parametrize("name", presets())
def test_what_check_prints_reads_back_the_same(name):
    overrides = {"run_id": "null", "env_args": ["1e5", "no", "~", "", "é: #"]}
    resolved = unity_rl.check(name, overrides=overrides)
    assert check_file(to_yaml(resolved)) == resolved


@pytest.mark.parametrize("encoding", ["ascii", "cp1252", "utf-8"])
def test_what_check_prints_reads_back_whatever_the_consoles_encoding(encoding):
    output = io.TextIOWrapper(io.BytesIO(), encoding, "backslashreplace")
    with contextlib.redirect_stdout(output):
        assert main(["check", "sac", "--set", "run_id=é設定"]) == 0
    output.flush()
    assert check_file(output.buffer.getvalue())["run_id"] == "é設定"


@pytest.mark.parametrize("name", SETTINGS_OF)
def test_an_algorithms_preset_is_its_defaults(name):
    assert unity_rl.check(name) == unity_rl.check({"algorithm": {"name": name}})


@pytest.mark.parametrize("name", SETTINGS_OF)
def test_one_key_of_a_section_leaves_the_others_at_their_defaults(name):
    config = {"algorithm": {"name": name}}
    defaults = load_settings(config)
    for key, value in dotted(defaults.to_dict().items()).items():
        if key.count(".") > 1:
            assert load_settings(config, {key: value}) == defaults, key


@pytest.mark.parametrize("name", SETTINGS_OF)
def test_every_choice_takes_any_letter_case(name):
    """Each word among the defaults is a choice, but for the folder's name."""
    defaults = unity_rl.check(name)
    words = {key: each for key, each in dotted(defaults.items()).items() if isinstance(each, str)}
    del words["results_dir"]
    assert len(words) >= 8
    upper = {key: word.upper() for key, word in words.items()}
    assert unity_rl.check(name.upper(), overrides=upper) == defaults


def test_a_behaviour_inherits_from_its_algorithm_in_any_letter_case():
    text = "algorithm: {name: PPO, gamma: 0.5}\nper_behavior: {A: {algorithm: {name: Ppo}}}"
    assert check_file(text)["per_behavior"] == {"A": {}}


@pytest.mark.parametrize("text", ["First/", "First\\", "./First/", ".\\First\\"])
def test_a_run_id_as_tab_completion_gives_it(text):
    overrides = {"run_id": text, "initialize_from": text[-6:]}
    settings = unity_rl.check("sac", overrides=overrides)
    assert (settings["run_id"], settings["initialize_from"]) == ("First", "First")


def test_the_classic_preset():
    algorithm = unity_rl.check("reacher_classic")["algorithm"]
    expected = {
        "value_network": True,
        "temperature": 1e-5,
        "learn_temperature": False,
        "hidden_sizes": [400, 300],
        "batch_size": 64,
        "learning_rate": 1e-3,
        "tau": 0.005,
        "gamma": 0.99,
        "replay_size": 100_000,
        "steps_per_update": 100,
    }
    assert {key: algorithm[key] for key in expected} == expected
    warmup = algorithm["warmup"]
    assert (warmup["steps"], warmup["steps_per_update"]) == (2_000_000, 100)
    assert warmup["distribution"] == "gaussian"
    assert warmup["ou_sigma"] > 0


@pytest.mark.extended
def test_any_misspelt_key_names_the_right_one():
    generator = random.Random(0)
    for preset in SETTINGS_OF:
        for *sections, name in setting_paths(RunSettings, [preset]):
            place = generator.randrange(1, len(name))
            wrong = ".".join([*sections, name[:place] + "q" + name[place:]])
            message = re.escape(f"'{wrong}'. Did you mean '{'.'.join([*sections, name])}'?")
            with pytest.raises(InputError, match=message):
                unity_rl.check({"algorithm": {"name": preset}}, overrides={wrong: 1})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nalgorithm:\n  gama: 1", r"line 3: unknown setting 'algorithm.gama'.*\.gamma'"),
        ("learning_rate: 1", "Did you mean 'algorithm.learning_rate'"),
        ("seed: 1\nseed: 2", "line 2: 'seed' is set twice"),
        ("max_steps: 1.5", "line 1: 'max_steps' is '1.5', but must be a whole number"),
        ("max_steps: 1,000", "whole number"),
        ("max_steps: 1e999999999", "at most 18 digits"),
        ("max_steps: true", "whole number"),
        ("max_steps:", "'max_steps' is empty"),
        ("timeout_wait: nan", "finite"),
        ("algorithm: {gamma: 1.5}", "less than or equal to 1"),
        ("algorithm: {hidden_sizes: 64}", r"a list, written as \[a, b\]"),
        ("algorithm: {name: ppx}", "'ppx'. Did you mean 'ppo'"),
        ("algorithm: {name: ppo, tau: 1}", "not a setting of ppo, only of sac, softq, ddpg"),
        ("per_behavior:\n  A:\n    max_step: 1", "line 3.*mean 'per_behavior.A.max_steps'"),
        ("per_behavior: {A: {algorithm: {gama: 1}}}", "mean 'per_behavior.A.algorithm.gamma'"),
        ("per_behavior: {'A?team=0': {}}", "without its"),
        ("per_behavior: {A: 3}", "a section"),
        ("noise_free_worker: true", "only player from exploring"),
        ("algorithm: {replay_size: 10}", "at least twice batch_size"),
        ("algorithm: 3", "a section"),
        ("run_id: ../elsewhere", "plain folder name"),
        ("algorithm:\n  name:", "'algorithm.name' is empty"),
        ("```yaml\nseed: 1\n```", "line 1.*Remove the ``` lines"),
        ("run_id: /", "plain folder name"),
        ("run_id: ../", "plain folder name"),
        ("run_id: ..", "plain folder name"),
        ("device: tpu", "auto, cpu, mps, cuda"),
        ("env: editor\nnum_envs: 2", "single player"),
        ("env: standin:nothing", "Choose from: .*reacher"),
        ("format_version: 99\nnew_key: 1", "Upgrade unity-rl"),
        ("algorithm:\n\tgamma: 1", "line 2.*spaces, not tabs"),
        ('env: "C:\\Users\\me"', "single quotes"),
        ("env: !!python/object/apply:os.getcwd []", "tag .* is not allowed"),
        ("- a list", "holds no settings"),
        ("", "holds no settings"),
        ("\x00\x01", "not a text file"),
        pytest.param("a: " + "[" * 50_000, "levels deep", id="deep"),
        pytest.param("#" * 300_000, "too large", id="large"),
        ("a: &a [*a]", "expands past"),
        pytest.param(
            "a0: &a0 [x]\n" + "\n".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]" for n in range(30)),
            "expands past",
            id="aliases",
        ),
    ],
)
def test_bad_configs_name_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        check_file(text)


@pytest.mark.slow
def test_damaged_configs_are_read_or_refused_but_never_crash():
    generator = random.Random(1)
    original = to_yaml(unity_rl.check("reacher_classic")).encode()
    refused = 0
    for _ in range(300):
        content = bytearray(original)
        content[generator.randrange(len(content))] = generator.choice(b"\t\n :-[{&*!'\"?<%\xff0e.")
        try:
            check_file(bytes(content))
        except InputError:
            refused += 1
    assert 100 < refused < 300


def test_non_breaking_spaces_from_a_web_page():
    assert check_file("algorithm:\n\xa0\xa0gamma:\xa00.5")["algorithm"]["gamma"] == 0.5


def test_an_unknown_preset_names_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'reacher'"):
        unity_rl.check("raecher")


def test_an_override_changes_one_setting_of_a_section():
    overrides = dict(map(parse_assignment, ["algorithm={gamma: 0.5}", r"env=C:\a #b", "seed=null"]))
    settings = unity_rl.check("reacher_classic", overrides=overrides)
    assert (settings["algorithm"]["gamma"], settings["algorithm"]["batch_size"]) == (0.5, 64)
    assert (settings["env"], settings["seed"]) == (r"C:\a #b", None)


@pytest.mark.parametrize(
    ("preset", "key", "value"),
    [
        ("pendulum", "engine.time_scale", 5),
        ("pendulum", "env_args", ["-x"]),
        ("reacher", "engine.graphics", True),
        ("reacher", "frame_stack", 4),
        ("ppo", "algorithm.value_weight", 1),
        ("dqn", "algorithm.prioritized_replay.alpha", 1),
        ("ddpg", "algorithm.noise.floor", 0.2),
        ("sac", "algorithm.warmup.ou_theta", 0.5),
        ("sac", "algorithm.warmup.gaussian_sigma", 0.5),
        ("reacher_classic", "algorithm.target_entropy_per_action", -2),
    ],
)
def test_a_setting_without_effect_is_warned_of(preset, key, value, caplog):
    unity_rl.check(preset)
    assert not caplog.text
    unity_rl.check(preset, overrides={key: value})
    assert f"'{key}' has no effect" in caplog.text


@pytest.mark.parametrize(
    ("config", "steps", "key"),
    [
        ("ppo", 2048, "algorithm.rollout_size"),
        ({"algorithm": {"name": "sac"}}, 1000, "algorithm.warmup.steps"),
        ({"behaviors": {"A": {}}}, 10_240, "hyperparameters.buffer_size"),
    ],
)
def test_a_run_too_short_to_learn_is_warned_of_once(config, steps, key, caplog):
    unity_rl.check(config, overrides={"max_steps": steps + 1})
    assert not caplog.text
    unity_rl.check(config, overrides={"max_steps": 500})
    assert caplog.messages == [
        "This run will learn nothing, because the run ends at 500 steps, and learning begins only "
        f"after {steps:,}. Raise max_steps, or lower {key}."
    ]


def test_a_behaviour_too_short_to_learn_is_named(caplog):
    unity_rl.check({"per_behavior": {"A": {"max_steps": 500}, "B": {}}})
    assert [each.partition(",")[0] for each in caplog.messages] == [
        "Behaviour 'A' will learn nothing"
    ]


@pytest.mark.parametrize(
    ("algorithm", "unused"),
    [
        (
            {"name": "ppo", "initial_deviation": 1, "attention_size": 8},
            "attention_size initial_deviation",
        ),
        ({"name": "poca", "attention_size": 8, "visual_encoder": "nature"}, "visual_encoder"),
        ({"warmup": {"distribution": "gaussian"}}, "warmup.distribution"),
        ({"warmup": {"distribution": "policy"}, "target_entropy_fraction": 0.5}, ""),
    ],
)
def test_a_setting_that_the_scene_has_no_use_for_is_found(algorithm, unused, caplog):
    settings = load_settings({"algorithm": algorithm})
    assert not settings.unused()
    spec = Spec((Sensor("rays", (4,)),), 0, (3,))
    warn_of_unused_in_scene(settings, "A", spec)
    assert re.findall(r"'algorithm\.(\S+)' has no effect on 'A'", caplog.text) == unused.split()


def test_the_reference_is_current_and_has_every_setting():
    script = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))
    text = script["PATH"].read_text(encoding="utf-8")
    assert text == script["reference"](), "Run python docs/make_reference.py."
    assert [path for path in PATHS if not re.search(rf"\| `(\w+\.)?{path[-1]}` \|", text)] == []
