"""``tune``: its space, its file, the search, and going on after a kill."""

import contextlib
import json
import math
import time
from pathlib import Path

import psutil
import pytest
import yaml
from shared_files import ROOT
from support import is_running, start_command, wait_until

import unity_rl
from unity_rl import InputError
from unity_rl.distributed.trials import LocalTrials
from unity_rl.settings.loading import load_settings, presets, read_config
from unity_rl.settings.search import Range, SearchSpace, parse_duration
from unity_rl.storage.folder import RunFolder
from unity_rl.unity.watchdog import kill_tree

tuning = pytest.importorskip("unity_rl.integrations.tuning")

THEIRS = """\
# My racer
behaviors:
  Racer:
    trainer_type: ppo   # not sac
    hyperparameters:
      learning_rate: 1.0e-6
    max_steps: 1e6
"""
GAME = {"env": "standin:racer", "seed": 0}
FILES = sorted((ROOT.parent / "shared" / "unity").glob("configs_*/**/*.yaml"))


@pytest.fixture
def jobs(monkeypatch):
    """Trials take a second of a made-up clock, and score by how near their rate is to 0.003."""

    class Trials:
        def submit(self, number, job):
            jobs.append(job)
            algorithm = load_settings(job["config"]).every_behavior[-1].algorithm
            score = -abs(math.log10(algorithm.learning_rate / 3e-3))
            is_pruned = job["thresholds"][0] is not None and score < job["thresholds"][0]
            result = {"stages": [score] * (1 if is_pruned else 4), "is_pruned": is_pruned}
            results.append((number, result | ({} if is_pruned else {"played": score})))

        def receive(self):
            return results.pop(0)

        def close(self):
            pass

    jobs, results = [], []
    monkeypatch.setattr(tuning, "LocalTrials", Trials)
    monkeypatch.setattr(tuning, "time", type("Clock", (), {"monotonic": lambda: len(jobs)}))
    return jobs


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("1H", 3600), ("1h 30min", 5400), ("1.5 hours", 5400), (20, 20)],
)
def test_a_time_is_read(text, seconds):
    assert parse_duration(text, "--budget") == seconds


@pytest.mark.parametrize("text", ["60", "", "0s", "-1h", "1ms", math.inf, math.nan])
def test_an_unclear_time_is_refused(text):
    with pytest.raises(InputError, match="with its unit"):
        parse_duration(text, "--budget")


def test_the_search_finds_the_best_prunes_checks_and_keeps_the_files_form(jobs):
    Path("my.yaml").write_bytes(b"\xef\xbb\xbf" + THEIRS.replace("\n", "\r\n").encode())
    search = ["hyperparameters.learning_rate=1e-5..1e-1"]
    result = unity_rl.tune("my.yaml", budget=40, parallel=1, search=search, **GAME)
    rate = result["values"]["hyperparameters.learning_rate"]
    assert 2e-3 < rate < 4.5e-3 and result["is_better"] and 35 <= len(jobs) <= 40
    assert any(each["state"] == "pruned" for each in result["trials"])
    assert Path(result["config"]).read_text() == THEIRS.replace("1.0e-6", str(rate))
    seeds = [job["seed"] for job in jobs if job["seed"]]
    assert len(seeds) == 6 and len(set(seeds) - {0}) == 3


@pytest.mark.parametrize(
    "text", [THEIRS.replace("type: ", "type:\xa0"), f"{THEIRS}    max_steps: 1e6\n"]
)
def test_a_file_that_only_our_reader_takes_is_written_too(text, jobs):
    Path("my.yaml").write_text(text, "utf-8")
    result = unity_rl.tune("my.yaml", budget=1, **GAME)
    racer = yaml.safe_load(Path(result["config"]).read_text())["behaviors"]["Racer"]
    assert (racer["hyperparameters"]["learning_rate"], racer["max_steps"]) == (1e-3, 1e6)


def test_no_values_are_tried_twice(jobs):
    search = ["algorithm.gamma=0.8,0.9", "algorithm.n_step=1..2"]
    trials = unity_rl.tune("sac", budget=100, search=search, **GAME)["trials"]
    assert len(trials) == len({str(each["values"]) for each in trials}) == 5


def test_a_narrow_range_has_values_between_its_ends(jobs):
    result = unity_rl.tune("sac", budget=30, search="algorithm.gamma=0.999..0.9999", **GAME)
    assert len({each["values"].get("algorithm.gamma") for each in result["trials"]}) > 5


@pytest.mark.parametrize(
    "config",
    [
        {"initialize_from": "old"},
        {"per_behavior": {"Racer": {"initialize_from": "old"}}},
        {"initialize_from": "old", "per_behavior": {"Racer": {"max_steps": 9000}}},
        yaml.safe_load(THEIRS) | {"checkpoint_settings": {"initialize_from": "old"}},
    ],
)
def test_a_trial_finds_the_run_whose_id_it_starts_from(config, jobs):
    Path("runs/old").mkdir(parents=True)
    unity_rl.tune(config, budget=1, results_dir="runs", **GAME)
    settings = load_settings(jobs[0]["config"], jobs[0]["overrides"] | {"results_dir": "elsewhere"})
    assert Path(settings.for_behavior("Racer").initialize_from).samefile("runs/old")


def test_a_default_for_ppo_does_not_shrink_the_replay_of_a_behaviour_with_sac():
    behaviors = {"A": {"trainer_type": "ppo"}, "B": {"trainer_type": "sac"}}
    config = read_config(
        data := {"default_settings": {"trainer_type": "ppo"}, "behaviors": behaviors}
    )
    before = load_settings(config)
    SearchSpace(config, before, [], []).apply(data, {"hyperparameters.buffer_size": 1024})
    after = load_settings(data).per_behavior
    assert (after["A"].algorithm.rollout_size, after["B"]) == (1024, before.per_behavior["B"])


def test_a_larger_budget_goes_on_and_another_config_does_not(jobs):
    first = unity_rl.tune("sac", budget=12, parallel=1, **GAME)["trials"]
    with pytest.raises(InputError, match="There is a search in"):
        unity_rl.tune("sac", **GAME)
    with pytest.raises(InputError, match="another config, game or flags"):
        unity_rl.tune("sac", resume=True, overrides={"algorithm.tau": 0.1}, **GAME)
    later = unity_rl.tune("sac", budget=30, parallel=2, resume=True, **GAME)
    assert later["trials"][: len(first)] == first and len(later["trials"]) > len(first) + 5
    assert load_settings(later["config"]).algorithm.tau == later["values"]["algorithm.tau"]


def test_a_folder_that_is_in_use_is_refused(jobs):
    folder = RunFolder(Path("results/sac-tuning"))
    with folder.locked(), pytest.raises(InputError, match="Another trainer is writing"):
        unity_rl.tune("sac", **GAME)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"search": ["algorithm.gama=0.9..0.99"]}, "gamma"),
        ({"search": ["algorithm.gamma=0.9..2"]}, "gamma"),
        ({"search": ["algorithm.gamma=0.9"]}, "KEY=LOW..HIGH"),
        ({"search": ["algorithm.tau=0.1,0.2"], "overrides": {"algorithm.tau": 1}}, "Choose one"),
        ({"search": ["seed=1,2"]}, "changes no setting"),
        ({"overrides": {"algorithm.name": "sac"}}, "choose the algorithm there"),
        ({"overrides": {"preset": "ppo"}}, "give the preset as the config"),
        ({"env": "editor"}, "needs a build"),
        ({"out": "tuned.txt"}, "ends with .yaml"),
        ({"resume": True}, "no search to resume"),
    ],
)
def test_bad_input_is_refused_before_any_trial(arguments, message, jobs):
    with pytest.raises(InputError, match=message):
        unity_rl.tune("sac", **GAME | arguments)
    assert not jobs


@pytest.mark.slow
def test_every_file_takes_the_ends_of_its_space_and_is_written_as_it_was_tried():
    checked, game = 0, {"env": "standin:racer"}
    for path in [*presets().values(), *FILES[::3]]:
        try:
            config = read_config(path)
            settings = load_settings(config)
        except InputError:
            continue
        space = SearchSpace(config, settings, [], [])
        search = tuning._Search(config, load_settings(config, game), game, space, Path())
        values = {each.key: each.values[-1] for each in space.dimensions}
        Path("new.yaml").write_text(
            tuning._edited(path.read_text("utf-8"), config, space, values), "utf-8"
        )
        new = load_settings("new.yaml", game)
        assert new == search._settings_with(values), path
        learning = [e for e in new.every_behavior[new.listed_behaviors_only :] if not e.is_frozen]
        assert {each.algorithm.learning_rate for each in learning} == {5e-3}, path
        checked += 1
    assert checked >= len(presets())


def test_what_is_set_or_must_fit_earlier_weights_is_not_searched():
    Path("my.yaml").write_text(THEIRS + "    init_path: old.pt\n")
    config = read_config("my.yaml")
    space = SearchSpace(config, load_settings(config), [], ["behaviors.Racer.hyperparameters.beta"])
    keys = {each.key.rpartition(".")[2]: each.values for each in space.dimensions}
    assert keys["learning_rate"] == Range(1e-4, 5e-3)
    assert keys.keys().isdisjoint({"beta", "hidden_units", "num_layers", "normalize", "tau"})


@pytest.mark.slow
def test_a_killed_search_leaves_no_process_and_goes_on(monkeypatch):
    Path("p.yaml").write_text("{env: 'gym:Pendulum-v1', max_steps: 4000, algorithm: {name: ppo}}")
    flags = "--budget", "1h", "--parallel", 2, "--search", "algorithm.gamma=0.8,0.9"
    state = Path("results/p-tuning/tuning.json")
    with start_command("tune", "p.yaml", *flags) as search:
        wait_until(lambda: state.exists() and json.loads(state.read_text())["trials"], 120)
        time.sleep(1)  # so that the next trial is under way
        wait_until(children := lambda: psutil.Process(search.pid).children(recursive=True))
        trials = children()
        search.kill()
    wait_until(lambda: not any(is_running(each.pid) for each in trials))
    before = json.loads(state.read_text())["trials"]
    monkeypatch.setattr(tuning, "CHECK_SEEDS", 1)
    result = unity_rl.tune("p.yaml", budget=1, parallel=2, search=flags[-1:], resume=True)
    assert result["trials"][: len(before)] == before and before[0]["score"] < 0
    assert result["checked"]["tuned"][0] < 0
    assert yaml.safe_load(Path(result["config"]).read_text())["max_steps"] == 4000


STUBBORN_GAME = """
import pathlib, threading, time, gymnasium, __main__
from gymnasium.envs.classic_control import PendulumEnv

class Lingering(PendulumEnv):
    def __init__(self):
        super().__init__()
        threading.Thread(target=time.sleep, args=[600]).start()  # which Python's exit waits for

class Stuck(PendulumEnv):
    def step(self, action):
        __main__.CLOSING_SECONDS = 0.5
        pathlib.Path("stuck").touch()
        time.sleep(600)

class Dying(PendulumEnv):
    def step(self, action):
        print("my last words", flush=True)
        __main__.os._exit(3)

for game in Lingering, Stuck, Dying:
    gymnasium.register(f"{game.__name__}-v0", game, max_episode_steps=10)
"""


@contextlib.contextmanager
def one_trial(game):
    """Yields the trials, and the process of that one."""
    Path("stubborn.py").write_text(STUBBORN_GAME)
    config = {"env": f"gym:stubborn:{game}-v0", "max_steps": 400, "algorithm": {"name": "ppo"}}
    job = {"config": config, "seed": 0, "overrides": {"final_evaluation_seconds": 0}}
    job |= {"seconds": 60, "thresholds": [None], "folder": ".", "is_command_line": True}
    before = set(psutil.Process().children())
    with contextlib.closing(LocalTrials()) as trials:
        trials.submit(7, job)
        (process,) = set(psutil.Process().children()) - before
        try:
            yield trials, process
        finally:
            kill_tree(process)


def result_of(trials):
    results = []
    wait_until(lambda: results.append(trials.receive()) or results[-1])
    return results[-1][1]


@pytest.mark.slow
def test_a_trial_that_cannot_exit_still_gives_its_result(monkeypatch):
    monkeypatch.setattr("unity_rl.distributed.trials.CLOSING_SECONDS", 0.5)
    with one_trial("Lingering") as (trials, process):
        assert result_of(trials)["played"] < 0 and not is_running(process.pid)


@pytest.mark.slow
def test_a_trial_that_is_stuck_does_not_outlive_the_search():
    with one_trial("Stuck") as (trials, process):
        wait_until(Path("stuck").exists)
        trials.close()
        assert not is_running(process.pid)


@pytest.mark.slow
def test_a_trial_that_dies_shows_the_end_of_its_log():
    with one_trial("Dying") as (trials, _):
        assert result_of(trials)["error"].endswith("\n    my last words")
