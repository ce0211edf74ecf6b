"""Reading the config files of mlagents-learn."""

import contextlib
import copy
import random
import re
from pathlib import Path

import pytest
import yaml
from shared_files import SHARED, shared_file

import unity_rl
from unity_rl import InputError
from unity_rl.settings.explaining import setting_paths
from unity_rl.settings.loading import load_settings, read_config
from unity_rl.settings.mlagents import schema
from unity_rl.settings.resolving import warn_of_unused_in_scene
from unity_rl.settings.yaml_text import assign, merged, to_yaml
from unity_rl.types import Sensor, Spec

REAL_FILES = sorted(str(path.relative_to(SHARED)) for path in SHARED.glob("unity/configs_*/*"))
PARTS = ("memory", "curiosity", "rnd", "gail", "cloning")
PPO = """\
behaviors:  # réglages, 設定
  Walker:
    trainer_type: ppo
    hyperparameters:
      batch_size: 32
      buffer_size: 640
      learning_rate: 1e-4
      beta: 0.02
      epsilon: 0.3
      epsilon_schedule: constant
      lambd: 0.9
      num_epoch: 5
      shared_critic: True
    network_settings: {normalize: true, hidden_units: 48, num_layers: 3, vis_encode_type: match3}
    reward_signals:
      extrinsic: {gamma: 0.95, strength: 2}
    max_steps: 5e5
    time_horizon: 17
    summary_freq: 700
    keep_checkpoints: 4
    even_checkpoints: true
"""


def load(content, **overrides):
    path = Path("their réglages.yaml")
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_settings(path, overrides)


def assert_has(section, **expected):
    assert {key: getattr(section, key) for key in expected} == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL_FILES or ["none"])
def test_a_real_file_translates_unless_its_trainer_is_a_plugin(name):
    path = shared_file(name)
    text = path.read_text(encoding="utf-8-sig")
    if "trainer_type: ControlVAE" in text:
        with pytest.raises(InputError, match=r"line \d+: .*ControlVAE"):
            unity_rl.check(path)
        return
    resolved = unity_rl.check(path)
    assert unity_rl.check(resolved) == resolved == load(to_yaml(resolved)).to_dict()
    file = yaml.safe_load(text)
    for behavior, theirs in file.get("behaviors", {}).items():
        theirs = merged(file.get("default_settings"), theirs)
        ours, network = load_settings(path).for_behavior(behavior), theirs["network_settings"]
        assert ours.max_steps == float(theirs["max_steps"])
        assert ours.algorithm.name == theirs["trainer_type"]
        assert ours.algorithm.batch_size == theirs["hyperparameters"]["batch_size"]
        assert ours.algorithm.hidden_sizes[0] == network["hidden_units"]
        signals = {name: each["strength"] for name, each in theirs["reward_signals"].items()}
        assert ours.algorithm.reward_scale == signals.pop("extrinsic", 0)
        assert {name: each.strength for name, each in ours.algorithm.signals.items()} == signals
        assert bool(ours.algorithm.memory) == bool(network.get("memory"))
        assert bool(ours.algorithm.cloning) == bool(theirs.get("behavioral_cloning"))
        assert bool(ours.self_play) == bool(theirs.get("self_play"))


def test_each_part_keeps_its_meaning_and_stays_with_its_behaviour():
    settings = load("""
behaviors:
  Full:
    trainer_type: poca
    network_settings:
      memory: {memory_size: 32, sequence_length: 8}
      goal_conditioning_type: none
    reward_signals:
      extrinsic: {gamma: 0.9}
      curiosity: {strength: 0.1, encoding_size: 24}
      rnd: {strength: 0.2, network_settings: {hidden_units: 9, num_layers: 3}}
      gail: {demo_path: a.demo, use_actions: true, use_vail: true, learning_rate: 0.01}
    behavioral_cloning:
      {demo_path: b.demo, strength: 0.5, steps: 70, samples_per_update: 6, num_epoch: 2}
    self_play: {save_steps: 10, swap_steps: 3, window: 4, play_against_latest_model_ratio: 0.2}
  Bare: {trainer_type: poca}
  Imitator:
    trainer_type: sac
    hyperparameters: {reward_signal_steps_per_update: 7}
    reward_signals: {gail: {demo_path: c.demo, gamma: 0.8}}
""")
    full, bare, imitator = (each.algorithm for each in settings.per_behavior.values())
    assert_has(full, name="poca", gamma=0.9, reward_scale=1, goal_conditioning="none")
    assert_has(full.memory, size=32, sequence_length=8)
    assert_has(full.curiosity, strength=0.1, hidden_sizes=(24, 24), learning_rate=3e-4)
    assert_has(full.rnd, strength=0.2, hidden_sizes=(9, 9, 9), learning_rate=1e-4)
    assert_has(full.gail, path="a.demo", strength=1, use_actions=True, use_vail=True)
    assert_has(full.cloning, path="b.demo", strength=0.5, steps=70, samples_per_epoch=6, epochs=2)
    self_play = settings.for_behavior("Full").self_play
    assert_has(self_play, save_steps=10, steps_per_turn=50, swap_steps=3, window=4)
    assert_has(self_play, play_against_latest_model_ratio=0.2, initial_elo=1200)

    assert_has(bare, gamma=0.99, **dict.fromkeys(PARTS))
    assert_has(imitator, gamma=0.99, reward_scale=0, steps_per_signal_update=7, cloning=None)
    assert_has(imitator.gail, path="c.demo", use_actions=False, gamma=0.8, formula="mlagents")
    assert list(filter(settings.plays_itself, settings.per_behavior)) == ["Full"]
    assert load(to_yaml(settings.to_dict())) == settings


@pytest.mark.parametrize(
    ("text", "scale"),
    [
        ("behaviors: {A: {reward_signals: {rnd: {}}}}", 0),
        ("behaviors: {A: {reward_signals: {rnd: {}, extrinsic: }}}", 1),
        ("default_settings: {max_steps: 9}\nbehaviors: {A: {reward_signals: {rnd: {}}}}", 1),
        ("default_settings: {reward_signals: {rnd: {}}}\nbehaviors: {A: {}}", 0),
        ("default: {use_curiosity: true}\nA: {}", 1),
        ("default: {}\nA: {reward_signals: {curiosity: {}}}", 0),
    ],
)
def test_the_scenes_reward_is_off_only_where_mlagents_learn_has_it_off(text, scale):
    algorithm = load(text).for_behavior("A").algorithm
    assert (algorithm.reward_scale, len(algorithm.signals)) == (scale, 1)


def test_the_flat_switches_turn_on_memory_and_curiosity():
    settings = load("""
default: {memory_size: 64, sequence_length: 8, curiosity_strength: 0.01, curiosity_enc_size: 32}
A: {use_recurrent: true, use_curiosity: true, gamma: 0.9}
B: {}
""")
    algorithm = settings.for_behavior("A").algorithm
    assert_has(algorithm, reward_scale=1, gamma=0.9)
    assert_has(algorithm.memory, size=64, sequence_length=8)
    assert_has(algorithm.curiosity, strength=0.01, hidden_sizes=(32, 32))
    assert_has(settings.for_behavior("B").algorithm, **dict.fromkeys(PARTS))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_each_key_of_ppo_keeps_its_meaning(encoding, newline):
    settings = load(PPO.replace("\n", newline).encode(encoding))
    assert_has(settings, env="editor", run_id="ppo", seed=None, listed_behaviors_only=True)
    own = settings.for_behavior("Walker")
    assert_has(own, max_steps=500_000, log_interval=700, checkpoint_interval=125_000)
    assert_has(own.algorithm, batch_size=32, rollout_size=640, actor_epochs=5, critic_epochs=5)
    assert_has(own.algorithm, learning_rate=1e-4, critic_learning_rate=1e-4, gamma=0.95)
    assert_has(own.algorithm, learning_rate_schedule="linear", final_learning_rate=1e-10)
    assert_has(own.algorithm, entropy_weight=0.02, final_entropy_weight=1e-5, gae_lambda=0.9)
    assert_has(own.algorithm, clip=0.3, clip_schedule="constant", horizon=17, shared_body=True)
    assert_has(own.algorithm, hidden_sizes=(48, 48, 48), visual_encoder="match3")
    assert_has(own.algorithm, reward_scale=2, normalize_rewards=False, normalize_observations=True)


def test_sac_beneath_ppo_defaults_inherits_what_it_can():
    settings = load("""
default_settings:
  hyperparameters: {batch_size: 8, beta: 0.5}
  network_settings: {hidden_units: 7, num_layers: 1}
behaviors:
  A:
    trainer_type: sac
    hyperparameters: {buffer_init_steps: 50, init_entcoef: 0.2, save_replay_buffer: false}
    network_settings: {num_layers: 2}
  B: {hyperparameters: {learning_rate_schedule: constant}}
""")
    sac = settings.for_behavior("A")
    assert_has(sac.algorithm, batch_size=8, hidden_sizes=(7, 7), temperature=0.2, tau=0.005)
    assert_has(sac.algorithm, replay_size=50_000, steps_per_update=1, normalize_rewards=False)
    assert_has(sac.algorithm.warmup, steps=50, distribution="policy")
    assert not sac.save_replay
    assert_has(settings.for_behavior("B").algorithm, entropy_schedule="constant")
    assert_has(settings.for_behavior("Unlisted").algorithm, name="ppo", entropy_weight=0.5)


def test_a_flag_reaches_every_behaviour():
    text = "behaviors: {A.v2: {max_steps: 5}, B: {max_steps: 6, trainer_type: sac}}"
    settings = load(text, max_steps=9, deterministic=True, **{"algorithm.gamma": 0.5})
    for own in settings.per_behavior.values():
        assert (own.max_steps, own.deterministic, own.algorithm.gamma) == (9, True, 0.5)


def test_only_their_files_clip_each_actions_ratio_apart():
    for name in ("ppo", "poca"):
        theirs = load(f"behaviors: {{A: {{trainer_type: {name}}}}}").for_behavior("A").algorithm
        assert theirs.action_ratios == "separate"
        assert load_settings(name).algorithm.action_ratios == "joint"


CONSTANT = {"hyperparameters": {"learning_rate_schedule": "constant"}}
SAC, EVEN = {"trainer_type": "sac"}, {"even_checkpoints": True}


@pytest.mark.parametrize(
    ("behavior", "ours", "theirs", "value"),
    [
        ({}, "algorithm.learning_rate", "hyperparameters.learning_rate", "0.02"),
        (SAC, "algorithm.learning_rate", "hyperparameters.learning_rate", "0.02"),
        ({}, "algorithm.actor_epochs", "hyperparameters.num_epoch", 7),
        (
            {},
            "algorithm.learning_rate_schedule",
            "hyperparameters.learning_rate_schedule",
            "constant",
        ),
        (
            SAC,
            "algorithm.learning_rate_schedule",
            "hyperparameters.learning_rate_schedule",
            "linear",
        ),
        (CONSTANT, "algorithm.clip_schedule", "hyperparameters.epsilon_schedule", "linear"),
        (CONSTANT, "algorithm.entropy_schedule", "hyperparameters.beta_schedule", "linear"),
        ({}, "algorithm.rollout_size", "hyperparameters.buffer_size", 64),
        (SAC, "algorithm.batch_size", "hyperparameters.batch_size", 40_000),
        (SAC, "algorithm.warmup.steps", "hyperparameters.buffer_init_steps", 100),
        ({}, "algorithm.reward_scale", "reward_signals.extrinsic.strength", 3),
        ({}, "algorithm.name", "trainer_type", "POCA"),
        ({}, "algorithm.name", "trainer_type", "sac"),
        (EVEN, "max_steps", "max_steps", "1e4"),
        (EVEN, "keep_checkpoints", "keep_checkpoints", 2),
    ],
)
def test_an_override_acts_like_editing_the_file(behavior, ours, theirs, value):
    edited = copy.deepcopy(behavior)
    assign(edited, theirs, value)
    for file in (lambda own: {"behaviors": {"A": own}}, lambda own: {"default_settings": own}):
        assert load_settings(file(behavior), {ours: value}) == load_settings(file(edited))

    file = {"default_settings": behavior, "behaviors": {"A": {}, "B": {}}}
    one = load_settings(file, {f"per_behavior.{name}.{ours}": value for name in ("A", "Unlisted")})
    expected = load_settings({"behaviors": {"A": edited, "B": behavior}})
    assert one.for_behavior("A") == one.for_behavior("Unlisted") == expected.for_behavior("A")
    assert one.for_behavior("B") == expected.for_behavior("B")


def test_a_setting_that_would_follow_an_override_can_be_overridden_too():
    rates = {"algorithm.critic_learning_rate": 0.5, "algorithm.learning_rate": 0.25}
    algorithm = (
        load(PPO, **rates, **{"algorithm.critic_epochs": 9}).for_behavior("Walker").algorithm
    )
    assert_has(algorithm, learning_rate=0.25, critic_learning_rate=0.5)
    assert_has(algorithm, actor_epochs=5, critic_epochs=9)


@pytest.mark.parametrize(
    ("key", "value"),
    [("algorithm.learning_rate", "fast"), ("results_dir", ["a"]), ("initialize_from", ["a"])],
)
def test_a_bad_override_is_reported_in_its_own_words(key, value):
    with pytest.raises(InputError, match=re.escape(f"'{key}' is {value!r}")) as error:
        load(PPO, **{key: value})
    assert "line" not in str(error.value)


@pytest.mark.parametrize(
    "text",
    [
        """
default_settings: {trainer_type: <ppo>, hyperparameters: {beta: 0.5, beta_schedule: <constant>}}
behaviors:
  A:
    trainer_type: <sac>
    hyperparameters: {learning_rate_schedule: <linear>}
    behavioral_cloning: {demo_path: A.demo}
  B: {network_settings: {vis_encode_type: <simple>, goal_conditioning_type: <none>}}
environment_parameters:
  x:
    curriculum:
    - value: {sampler_type: <uniform>, sampler_parameters: {max_value: 2}}
      completion_criteria: {behavior: A, measure: <progress>}
    - value: 1
torch_settings: {device: <cpu>}
""",
        "default: {trainer: <sac>, tau: 0.5, vis_encode_type: <nature_cnn>}",
    ],
)
def test_choices_in_any_letter_case(text):
    def spelt(case):
        return load(re.sub("<(.*?)>", lambda choice: case(choice[1]), text))

    assert spelt(str.upper) == spelt(str.title) == spelt(str.lower)


@pytest.mark.parametrize("run_id", ["walk/first/", "walk\\first\\", ".\\walk\\first\\"])
def test_a_run_id_as_tab_completion_gives_it(run_id):
    assert_has(load(PPO, run_id=run_id), run_id="first", results_dir=str(Path("results/walk")))
    assert_has(load(PPO, run_id=run_id[-6:]), run_id="first", results_dir="results")


def test_the_sections_about_players():
    text = """
env_settings: {env_path: My Game, env_args: [-a, 1], base_port: 6000, num_envs: 3, num_areas: 4,
               seed: 5, restarts_rate_limit_n: -1, max_lifetime_restarts: 2}
engine_settings: {width: 10, time_scale: 3, no_graphics: yes}
checkpoint_settings: {run_id: walk/1, results_dir: out}
torch_settings: {device: cpu}
"""
    settings = load(text)
    assert_has(settings, env="My Game", env_args=("-a", "1"), base_port=6000, num_envs=3, seed=5)
    assert_has(settings, max_restarts=None, restart_period=60, max_lifetime_restarts=2)
    assert_has(settings, run_id="1", results_dir=str(Path("out/walk")), device="cpu", num_areas=4)
    assert_has(settings.engine, width=10, time_scale=3, graphics=False)
    assert load(text, env="editor", num_envs=1).base_port is None


def test_the_flat_format_converts_with_the_same_values(caplog):
    old = load("""
default:
    trainer: ppo
    batch_size: 1024
    buffer_size: 10240
    gamma: 0.9
    hidden_units: 128
    max_steps: 5.0e4
    use_recurrent: false
    memory_size: 256
    use_curiosity: false
Platformer:
    batch_size: 64
    max_steps: 5.0e5
    normalise: true
""")
    new = load("""
default_settings: {max_steps: 50000, reward_signals: {extrinsic: {gamma: 0.9}}}
behaviors: {Platformer: {max_steps: 500000, hyperparameters: {batch_size: 64}}}
""")
    assert old == new
    assert "line 15: unknown setting 'normalise'. The nearest is 'normalize'" in caplog.text


def test_a_behaviours_own_gamma_beats_an_inherited_flat_one():
    settings = load("default: {gamma: 0.9}\nA: {reward_signals: {extrinsic: {gamma: 0.5}}}")
    assert (settings.algorithm.gamma, settings.for_behavior("A").algorithm.gamma) == (0.9, 0.5)


def test_the_curricula_and_samplers_of_0_17():
    parameters = load("""
behaviors: {A: {}}
curriculum:
  A: {measure: progress, thresholds: [0.1], parameters: {height: [1, 2]}}
parameter_randomization:
  mass: {sampler-type: multirange_uniform, intervals: [[1, 2], [4, 5]]}
""").environment_parameters
    first, second = parameters["height"].lessons
    assert_has(first.completion_criteria, behavior="A", threshold=0.1, min_lesson_length=1)
    assert second.value.sampler_parameters.value == 2
    assert parameters["mass"].sampler_parameters.intervals == ((1, 2), (4, 5))


def test_lessons_under_the_headings_that_unitys_converter_writes():
    text = "behaviors: {A: {}}\nenvironment_parameters:\n  x:\n    curriculum:\n"
    (lesson,) = (
        load(text + "    - Lesson0: {name: a, value: 3}").environment_parameters["x"].lessons
    )
    assert lesson.name == "a"


@pytest.mark.slow
def test_any_misspelt_key_is_reported_with_its_line_and_the_right_one(caplog):
    generator = random.Random(0)
    need_a_recording = {"gail", "behavioral_cloning"}
    lenient = ("network_settings", "memory", "self_play", "behavioral_cloning", "torch_settings")
    paths = [("behaviors", "A", *path) for path in setting_paths(schema.Behavior)]
    paths += [("default_settings", "hyperparameters", key) for key in schema.PPO.model_fields]
    for *sections, name in [*paths, *setting_paths(schema.File)]:
        place = generator.randrange(1, len(name))
        wrong = name[:place] + "q" + name[place:]
        lines = ["  " * depth + f"{key}:" for depth, key in enumerate([*sections, wrong])]
        other = "torch_settings: {}" if sections[:1] == ["env_settings"] else "env_settings: {}"
        text, message = "\n".join([other, *lines]) + " 1", f"line {len(lines) + 1}: .*'{name}'"
        if sections and sections[-1] in lenient:
            caplog.clear()
            with contextlib.suppress(*[InputError] * bool(need_a_recording & set(sections))):
                load(text)
            assert re.search(message, caplog.text)
        else:
            with pytest.raises(InputError, match=message):
                load(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("behaviors:\n  A:\n    trainer_type: dqn", "line 3: there is no trainer type 'dqn'"),
        ("behaviors:\n  A:\n    batch_size: 1", "line 3.*belongs under the hyperparameters"),
        ("behaviors: {A: {trainer_type: sac, hyperparameters: {beta: 1}}}", "of ppo"),
        ("behaviours:\n  A:\n    trainer_type: ppo", "line 1.*nearest here is 'behaviors'"),
        ("behaviors:\n  A:\n    max_steps: lots", "line 3.*whole number"),
        ("default_settings:\n  max_steps: -1\nbehaviors:\n  A:", "line 2.*greater than 0"),
        ("behaviors:\n  A:\n    trainer_type:", "line 3: trainer_type is empty"),
        ("behaviors: [A]", "must be a section"),
        ("env_settings:\n  num_areas: 0", "line 2: 'num_areas'"),
        ("default:\n  use_recurrent: true\n  batch_size: 8", "line 2.*at most batch_size"),
        ("default:\n  trainer: offline_bc", "line 2.*'offline_bc'"),
        ("default: {}\nA: 3", "line 2: 'A' must be a section"),
        ("behaviors: {A: {self_play: {window: 0}}}", "window.*greater than 0"),
        ("behaviors: {A: {reward_signals: {gail: {}}}}", "demo_path"),
        (
            "behaviors: {}\ncurriculum: {A: {thresholds: [1], parameters: {x: [1]}}}",
            "one value more",
        ),
        ("behaviors: !!python/object/apply:os.getcwd []", "not allowed"),
        ("behaviors: &a {A: *a}", "expands past"),
        ("behaviors: {}\nenvironment_parameters: {x: {curriculm: []}}", "nearest here is 'curric"),
        ("behaviors: {}\nenvironment_parameters: {x: {value: 3}}", "unknown setting 'value'"),
    ],
)
def test_bad_files_name_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        load(text)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (
            "behaviors:\n  A:\n    max_steps: 1\n    max_steps: 2",
            "line 4: 'max_steps' is set twice",
        ),
        ("behaviors: {A: {framework: tensorflow}}", "'framework' has no effect"),
        ("behaviors: {A: {hyperparameters: {buffer_size: 3}}}", "below batch_size"),
        ("behaviors: {'A?team=1': {}}", "serves 'A'"),
        ("engine_settings: {time_scale: 0.5}", "raises a time_scale"),
        (
            "behaviors: {A: {}}\nenvironment_parameters:\n  x:\n    curriculum:\n    - value: 1\n"
            "      completion_criteria:\n        behavior: A\n        treshold: 1\n    - value: 2",
            "line 8: unknown setting 'treshold'. The nearest here is 'threshold'",
        ),
        (
            "behaviors: {}\nenvironment_parameters:\n  x:\n    curriculum:\n"
            "    - {value: 1, completion_criteria: {behavior: A, extra: 1}}",
            "unknown setting 'extra'",
        ),
    ],
)
def test_what_mlagents_learn_accepts_is_only_warned_of(text, warning, caplog):
    load(text)
    assert warning in caplog.text


@pytest.mark.slow
def test_damaged_files_are_read_or_refused_but_never_crash():
    generator = random.Random(2)
    lessons = "environment_parameters:\n  x:\n    curriculum:\n    - name: a\n      value: 1\n"
    old = "default:\n  gamma: 1\nA:\n  reward_signals:\n    extrinsic:\n      gamma: 1\n"
    refused = 0
    for original in [PPO + lessons, old] * 200:
        lines = original.splitlines()
        place = generator.randrange(len(lines))
        key = lines[place].partition(":")[0]
        value = generator.choice(["", "[]", "[1]", "{}", "{a: 1}", "-1", "x", "[{a: 1}]"])
        end = place + 1
        while end < len(lines) and lines[end].startswith(" " * (len(key) - len(key.lstrip()) + 1)):
            end += 1
        lines[place:end] = [f"{key}: {value}"]
        try:
            load("\n".join(lines))
        except InputError:
            refused += 1
    assert 100 < refused < 400


def test_their_default_for_normalize_gets_no_warning_in_a_scene_of_images(caplog):
    settings = load_settings(read_config({"behaviors": {"A": {"trainer_type": "ppo"}}}))
    warn_of_unused_in_scene(settings, "A", Spec((Sensor("Camera", (3, 40, 40)),), 1))
    assert "no effect" not in caplog.text
