"""A new release may change keys, presets and translations. Only the user's edits change a run."""

import itertools
import logging
import re
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from shared_files import ROOT

import unity_rl
from unity_rl import InputError
from unity_rl.settings import loading
from unity_rl.settings.algorithms import SIGNAL_SENSOR_KEYS
from unity_rl.settings.explaining import setting_paths
from unity_rl.settings.loading import load_settings, presets, read_config
from unity_rl.settings.migration import CHANGES, Added, Removed, Renamed, migrate
from unity_rl.settings.mlagents import translating
from unity_rl.settings.resuming import changed_keys, log_changes, record_of, resumed_settings
from unity_rl.settings.run import FORMAT_VERSION, RunSettings
from unity_rl.settings.yaml_text import dotted
from unity_rl.storage.checkpoints import load_checkpoint
from unity_rl.storage.folder import CONFIGURATION, GIVEN_CONFIG
from unity_rl.storage.run_settings import read_record, read_run_config, settings_files

STORED = ROOT / "tests" / "stored" / "format_4"
CONFIGURATIONS = sorted(STORED.glob(f"*/{CONFIGURATION}"))
RUN = Path("results/x")
THEIRS = """\
default_settings: {max_steps: 70000}
behaviors:
  A:
    hyperparameters: {learning_rate: 0.01, epsilon: 0.3}
    reward_signals: {extrinsic: {}, gail: {demo_path: a.demo}}
"""


@pytest.fixture
def future(monkeypatch):
    """Make up the changes of the formats to come, one list for each."""

    def add(*formats):
        for number, changes in enumerate(formats, FORMAT_VERSION + 1):
            monkeypatch.setitem(CHANGES, number, changes)

    return add


def write(text, name="mine.yaml"):
    Path(name).write_text(text)
    return name


def store(settings, record):
    (RUN / GIVEN_CONFIG).parent.mkdir(parents=True, exist_ok=True)
    for name, text in settings_files(settings, record).items():
        (RUN / name).write_text(text)


def start(config, flags={}):  # noqa: B006
    given = read_config(config)
    store(load_settings(given, flags | {"seed": 1}), record_of(given, flags))


def resume(config, flags={}):  # noqa: B006
    """The settings that change, with their new values. Behaviours inherit the run's."""
    old = load_settings(loading.read_stored_config(RUN / CONFIGURATION))
    earlier = read_run_config(RUN)
    new, record = resumed_settings(earlier, read_record(RUN), read_config(config), flags)
    store(new, record)
    values = dotted(new.to_dict().items())
    return {key: values.get(key) for key in changed_keys(old, new)}


def test_the_table_accounts_for_every_setting_since_the_first_release():
    """If this fails, a setting was added, renamed or removed with no line in CHANGES."""
    assert max(CHANGES) == FORMAT_VERSION
    for path in CONFIGURATIONS:
        migrated = migrate(yaml.safe_load(path.read_text()))
        resolved = load_settings(migrated).to_dict()
        if migrated["env"].startswith("gym:"):
            assert resolved.pop("float_image_order") == "auto"
        assert resolved == migrated, path
    names = {".".join(path) for path in setting_paths(RunSettings)}
    for changes in CHANGES.values():
        gone = {each.key for each in changes if isinstance(each, Renamed | Removed)}
        assert not gone & names


def test_a_stored_run_keeps_its_image_order_and_a_users_file_gets_the_default():
    assert load_settings(STORED / "ppo_camera" / CONFIGURATION).float_image_order == "hwc"
    assert load_settings(write("format_version: 1")).float_image_order == "auto"
    assert (
        load_settings(write("format_version: 1\nfloat_image_order: chw")).float_image_order == "chw"
    )


def test_an_old_file_takes_another_algorithm_from_a_flag():
    file = write("format_version: 1\nalgorithm: {name: ppo}")
    assert load_settings(file, {"algorithm.name": "sac"}).algorithm.name == "sac"


def test_a_new_key_gets_its_old_value_wherever_it_is_not_inherited(future):
    future([Added("algorithm.tau", 0.5, ("sac",)), Added("self_play.window", 3)])
    text = """
algorithm: {name: ppo}
per_behavior:
  Same: {max_steps: 9999}
  Other: {algorithm: {name: SAC}, self_play: {}}
  Chosen: {algorithm: {name: sac, tau: 0.25}}
"""
    old = load_settings(write(f"format_version: {FORMAT_VERSION}{text}"))
    same, other, chosen = old.per_behavior.values()
    assert (other.algorithm.tau, chosen.algorithm.tau, other.self_play.window) == (0.5, 0.25, 3)
    assert (old.self_play, same.self_play) == (None, None)
    unversioned = load_settings(write(text)).for_behavior("Other")
    assert (unversioned.algorithm.tau, unversioned.self_play.window) == (0.02, 10)

    text = "format_version: 1\nalgorithm: {tau: 0.25}\nper_behavior: {A: {algorithm: {name: sac}}}"
    assert load_settings(write(text)).for_behavior("A").algorithm.tau == 0.25


def test_changes_apply_in_order_and_only_to_earlier_formats(future):
    future([Added("a.b", 1), Renamed("c", "d.e")], [Renamed("a.b", "f"), Removed("d.e")])
    now, later = FORMAT_VERSION, FORMAT_VERSION + 1
    migrated = migrate({"format_version": now, "c": 2})
    assert migrated == {"format_version": now, "a": {}, "d": {}, "f": 1}
    assert migrate({"format_version": later, "c": 2}) == {"format_version": later, "c": 2}


@pytest.mark.parametrize("version", ["", "format_version: 1"])
def test_a_users_file_with_old_names_is_read(version, future, caplog):
    future([Renamed("algorithm.discount", "algorithm.gamma"), Removed("turbo")])
    text = "turbo: true\nalgorithm: {discount: 0.5}\nper_behavior: {A: {algorithm: {discount: 0}}}"
    file = write(f"{version}\n{text}")
    settings = load_settings(file)
    assert (settings.algorithm.gamma, settings.for_behavior("A").algorithm.gamma) == (0.5, 0)
    assert caplog.messages == ["'turbo' is no longer a setting, so training goes on without it."]
    assert load_settings(file, {"algorithm.gamma": 0.25}).algorithm.gamma == 0.25


@pytest.mark.slow
@pytest.mark.parametrize("value", ["null", "false", "true"])
@pytest.mark.parametrize("key", ["bf16", "compile"])
def test_a_removed_accelerator_is_mentioned_only_if_it_was_on(key, value, caplog):
    told = [f"'{key}' is no longer a setting, so training goes on without it."] * (value == "true")
    for version in ("", "format_version: 1", f"format_version: {FORMAT_VERSION}"):
        assert load_settings(write(f"{version}\n{key}: {value}")) == load_settings({})
        assert caplog.messages == told
        caplog.clear()

    stored = Path(shutil.copytree(STORED / "sac_reacher", RUN), CONFIGURATION)
    stored.write_text(stored.read_text().replace(f"{key}: null", f"{key}: {value}"))
    for _ in range(2):  # the second finds it gone
        assert resume(STORED / "sac_reacher.yaml") == {}
        assert (caplog.messages, key in stored.read_text()) == (told, False)


@pytest.mark.slow
def test_a_run_outlives_the_removal_and_renaming_of_its_settings(future, caplog):
    run = Path(shutil.copytree(STORED / "sac_reacher", RUN))
    (path,) = run.glob("*/*.pt")
    before, contents = load_checkpoint(path).settings, torch.load(path, weights_only=True)
    contents["settings"] |= {"turbo": True, "widths": contents["settings"].pop("hidden_sizes")}
    torch.save(contents, path)
    for file in (run / CONFIGURATION, run / GIVEN_CONFIG):
        file.write_text(file.read_text().replace("hidden_sizes", "widths"))
    with (run / CONFIGURATION).open("a") as file:
        file.write("fp8: false\n")
    with pytest.raises(InputError):
        load_checkpoint(path)

    widths = Renamed("algorithm.widths", "algorithm.hidden_sizes")
    future([Removed("fp8"), Removed("algorithm.turbo"), widths])
    assert load_checkpoint(path).settings == before
    summary = unity_rl.train(STORED / "sac_reacher.yaml", run_id="x", resume=True, max_steps=110)
    assert summary["behaviors"]["Reacher"]["steps"] == 110
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]


def test_renaming_a_key_or_raising_the_version_in_a_file_is_no_edit(future):
    future([Renamed("algorithm.discount", "algorithm.gamma"), Added("algorithm.tau", 0.5)])
    start(write("format_version: 1\nalgorithm: {discount: 0.9}"), {"algorithm.gamma": 0.25})
    assert resume(write("algorithm: {gamma: 0.9}")) == {}
    assert resume(write("algorithm: {discount: 0.8}")) == {"algorithm.gamma": 0.8}


@pytest.mark.parametrize("name", presets())
def test_a_preset_is_always_of_the_present_format(name):
    written = read_config(name).document.data
    assert "format_version" not in written
    assert migrate(written) == written


@pytest.mark.slow
@pytest.mark.parametrize("record", ["format 1", "format 2", "lost"])
def test_a_retuned_preset_is_no_edit(record, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "unity_rl")
    if record == "format 2":
        start("ddpg")
        assert (resume("ddpg"), caplog.text) == ({}, "")
    else:
        shutil.copytree(STORED / "ddpg", RUN)
    if record == "lost":
        (RUN / GIVEN_CONFIG).unlink()
    retuned = Path(write("algorithm: {name: ddpg, hidden_sizes: [7]}", "ddpg.yaml"))
    monkeypatch.setattr(loading, "presets", lambda: presets() | {"ddpg": retuned})
    assert resume("ddpg") == {}
    assert "The run keeps its own settings" in caplog.text
    assert resume("ddpg", {"algorithm.tau": 0.5}) == {"algorithm.tau": 0.5}
    with pytest.raises(InputError, match="trained with ddpg, so it cannot resume with ppo"):
        resume("ppo")
    # As a file it is the user's, unless its value may be one that a flag replaced.
    assert resume(retuned).get("algorithm.hidden_sizes") == (None if record == "lost" else [7])


def test_a_preset_resumes_with_the_algorithm_that_a_flag_gave_it(monkeypatch):
    preset = Path(write("algorithm: {name: sac}"))
    monkeypatch.setattr(loading, "presets", lambda: {"task": preset})
    start("task", {"algorithm.name": "ppo"})
    assert resume("task") == {}


def test_edits_made_before_a_resume_by_preset_still_apply_after_it():
    start(write("algorithm: {tau: 0.5}\nlog_interval: 7"), {"log_interval": 9})
    write("algorithm: {tau: 0.25}\nlog_interval: 7")
    assert resume("sac") == {}
    assert resume("mine.yaml") == {"algorithm.tau": 0.25}


PARAMETERS = {
    "number": {"mass": 2},
    "uniform": {"mass": {"sampler_type": "uniform", "sampler_parameters": {"min_value": 0.5}}},
    "gaussian": {"mass": {"sampler_type": "gaussian"}},
    "curriculum": {"mass": {"curriculum": [{"value": 3}]}},
    "none": {},
}
BEHAVIORS = {
    "inherits": {"A": {"algorithm": {"gamma": 0.5}}},
    "ppo": {"A": {"algorithm": {"name": "ppo", "gamma": 0.5}}},
    "dqn": {"A": {"algorithm": {"name": "dqn", "gamma": 0.5}}},
    "renamed": {"B": {}},
}


@pytest.mark.parametrize(
    ("key", "versions"), [("environment_parameters", PARAMETERS), ("per_behavior", BEHAVIORS)]
)
def test_a_section_that_is_replaced_or_removed_leaves_nothing_behind(key, versions):
    for names in itertools.permutations(versions, 2):
        before, now = ({"algorithm": {"gamma": 0.5}, key: versions[name]} for name in names)
        start(before)
        resume(now)
        resumed = load_settings(RUN / CONFIGURATION)
        assert getattr(resumed, key) == getattr(load_settings(now), key), names


def test_an_edit_of_a_sampler_keeps_a_flag_for_its_other_end():
    def config(low):
        sampler = {"sampler_type": "uniform", "sampler_parameters": {"min_value": low}}
        return {"environment_parameters": {"mass": sampler}}

    place = "environment_parameters.mass.sampler_parameters"
    start(config(0.5), {f"{place}.max_value": 9})
    assert resume(config(2)) == {f"{place}.min_value": 2}


@pytest.mark.slow
def test_a_changed_translation_is_no_edit_and_real_edits_apply(monkeypatch):
    start(write(THEIRS), {"engine.width": 5, "float_image_order": "chw"})
    assert read_record(RUN)["config"] == read_config("mine.yaml").document.data

    ppo = translating._ppo
    monkeypatch.setattr(translating, "_ATTENTION_SIZE", 32)
    monkeypatch.setattr(
        translating, "_ppo", lambda *given: ppo(*given) | {"clip": 2 * given[1].epsilon}
    )
    assert resume("mine.yaml") == {"engine.width": 84}  # flags lapse, as with that tool
    assert resume(write(THEIRS + "  B: {}")) == {}  # it inherits all that it had
    own = "per_behavior.A.algorithm"
    edited = THEIRS.replace("0.01", "0.02").replace("0.3", "0.25") + "  B: {}"
    rates = {f"{own}.learning_rate": 0.02, f"{own}.critic_learning_rate": 0.02}
    assert resume(write(edited)) == rates | {f"{own}.clip": 0.5}
    assert resume("mine.yaml", {"algorithm.attention_size": 32}) == {"algorithm.attention_size": 32}
    assert (
        resume(write(edited.replace(", gail: {demo_path: a.demo}", "")))[f"{own}.gail.path"] is None
    )


def test_their_file_finds_its_recording_in_a_project_that_has_moved():
    start(write(THEIRS))
    stored = RUN / CONFIGURATION
    stored.write_text(re.sub(r"private:\w+:a.demo", "/before/a.demo", stored.read_text()))
    assert resume("mine.yaml") == {"per_behavior.A.algorithm.gail.path": "a.demo"}


@pytest.mark.slow
def test_a_released_run_of_their_file_keeps_its_meaning_and_takes_edits(monkeypatch):
    shutil.copytree(STORED / "mlagents", RUN)
    monkeypatch.setattr(translating, "_ATTENTION_SIZE", 32)
    text = (STORED / "mlagents.yaml").read_text().replace("0.0005", "0.001")
    rates = {"algorithm.learning_rate": 0.001, "algorithm.critic_learning_rate": 0.001}
    assert resume(write(text)) == rates
    assert resume("mine.yaml") == resume(RUN / CONFIGURATION) == resume("mine.yaml") == {}
    kept = load_settings(RUN / CONFIGURATION)
    assert (kept.float_image_order, kept.algorithm.action_ratios) == ("hwc", "joint")

    moved = {"algorithm.action_ratios": "separate", "float_image_order": "auto"}
    assert resume("mine.yaml", moved) == moved
    assert resume("mine.yaml") == {}


@pytest.mark.slow
def test_a_released_run_of_their_file_keeps_its_summed_reward():
    text = """
default_settings:
  reward_signals:
    gail: {demo_path: a.demo, gamma: 0.8, network_settings: {normalize: true}}
  behavioral_cloning: {demo_path: a.demo}
behaviors: {A: {}}
"""
    start(write(text))
    (RUN / GIVEN_CONFIG).unlink()  # the release's holds no file to compare with
    stored = yaml.safe_load((RUN / CONFIGURATION).read_text()) | {"format_version": 1}
    own = stored["algorithm"]
    own["gamma"] = own["gail"]["gamma"]
    del own["cloning"]["schedule"]
    for key in ("gamma", "formula", *SIGNAL_SENSOR_KEYS):
        del own["gail"][key]
    (RUN / CONFIGURATION).write_text(yaml.safe_dump(stored))

    for _ in range(2):
        resume("mine.yaml")
        kept = load_settings(RUN / CONFIGURATION).for_behavior("A").algorithm
        assert (kept.gamma, kept.gail.gamma, kept.gail.formula) == (0.8, "shared", "standard")
        assert (kept.gail.normalize_observations, kept.cloning.schedule) == (False, "standard")
    edited = resume(write(text.replace("0.8", "0.7")))
    assert edited == {"algorithm.gail.gamma": 0.7}


def test_a_record_of_a_later_format_is_refused():
    start("sac")
    (RUN / GIVEN_CONFIG).write_text('{"format_version": 99}')
    with pytest.raises(InputError, match=r"given_config.json has format_version 99.*Upgrade"):
        resume("sac")


def test_a_resume_lists_each_change_on_a_short_line(caplog):
    caplog.set_level(logging.INFO, "unity_rl")

    def settings(*thresholds, mass, **others):
        criteria = [{"behavior": "A", "threshold": each} for each in thresholds]
        lessons = [{"value": 1, "completion_criteria": each} for each in criteria]
        parameters = {"wall": {"curriculum": lessons}, "mass": mass}
        return load_settings({"environment_parameters": parameters} | others)

    old = settings(0.5, mass=2, per_behavior={"A": {}}, self_play={})
    own = {"A": {}, "B": {"algorithm": {"hidden_sizes": [8, 8], "layer_norm": False}}}
    log_changes(old, settings(0.7, 1, mass={"sampler_type": "uniform"}, per_behavior=own, seed=1))
    assert caplog.messages[0].splitlines() == [
        "Resuming with changes:",
        "  seed from unset to 1",
        "  environment_parameters.wall.curriculum.0.completion_criteria.threshold from 0.5 to 0.7",
        "  environment_parameters.wall.curriculum.1 is added",
        "  environment_parameters.mass from 2.0 to a uniform sampler",
        "  self_play is removed",
        "  per_behavior.B.algorithm.hidden_sizes from [128, 128] to [8, 8]",
        "  per_behavior.B.algorithm.layer_norm from true to false",
    ]


def test_a_flag_that_reaches_every_behaviour_is_listed_once(caplog):
    caplog.set_level(logging.INFO, "unity_rl")
    file = {"behaviors": {"A": {"max_steps": 10}, "B": {"max_steps": 20}}}
    for each in (file | {"default_settings": {"max_steps": 10}}, file):
        log_changes(load_settings(each), load_settings(each, {"max_steps": 30}))
    shared, listed_only = caplog.messages
    assert shared == "Resuming with changes: max_steps from 10 to 30."
    assert listed_only.endswith(
        "A.max_steps from 10 to 30\n  per_behavior.B.max_steps from 20 to 30"
    )
