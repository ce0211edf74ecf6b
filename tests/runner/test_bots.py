"""The spread of checkpoints, tournaments, fixed opponents, and what ``eval`` adds for CI."""

import csv
import json
import math
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from scripted_pool import STILL, Behavior
from shared_files import ROOT
from support import TINY_FLAGS, read_summary

import unity_rl
from unity_rl import InputError
from unity_rl.adapters import Pool, UnityParallelEnv, UnityVectorEnv
from unity_rl.onnx_export.runtime import OnnxModel, OnnxPolicy
from unity_rl.runner.converting import for_scene
from unity_rl.runner.fixed_opponents import MixedOpponent
from unity_rl.runner.scores import SceneStatistics, Score, confidence_interval
from unity_rl.runner.selection import load_latest, load_policy, select_checkpoints
from unity_rl.runner.self_play import OpponentPool
from unity_rl.runner.tournament import ratings
from unity_rl.settings.run import SelfPlaySettings
from unity_rl.storage.ranking import prune_checkpoints, ranked, step_of
from unity_rl.types import Statistic

NIM = ROOT / "tests" / "stored" / "mlagents" / "nim" / "Nim.onnx"


@pytest.mark.parametrize("saves", [5, 9, 40, 400])
def test_a_thin_spread_covers_the_whole_run(saves, tmp_path):
    for step in range(1, saves + 1):
        (tmp_path / f"checkpoint-{step}.pt").touch()
        prune_checkpoints(tmp_path, keep=3, spread=5)
    steps = list(map(step_of, ranked(tmp_path)))
    assert len(steps) == min(saves, 8) and steps[-3:] == [saves - 2, saves - 1, saves]
    assert np.diff(np.sqrt([0, *steps])).max() <= max(1, 0.3 * saves**0.5)


@pytest.mark.parametrize(("games", "t"), [(2, 12.706), (3, 4.303), (20, 2.093), (10**5, 1.960)])
def test_the_interval_is_students(games, t):
    assert confidence_interval(Score(10, 2), games) == pytest.approx([10 - 2 * t, 10 + 2 * t], 2e-3)
    assert confidence_interval(Score(10, 2), 1) is confidence_interval(Score(1, 0), 5) is None


def test_statistics_are_summed_up_as_the_scene_asks():
    first, second = SceneStatistics(), SceneStatistics()
    for own, values in (first, [1, math.nan]), (second, [2, 6]):
        own.add(
            Statistic(kind, each, kind) for kind in ("mean", "sum", "latest") for each in values
        )
    first.merge(second)
    assert first.values() == {"mean": 3, "sum": 9, "latest": 6}


def test_ratings_recover_those_that_made_the_results():
    true = {"random": 0, "a": 150, "b": 500}
    matches = []
    for own, other in ("a", "random"), ("b", "random"), ("b", "a"):
        wins = 10**6 / (1 + 10 ** ((true[other] - true[own]) / 400))
        matches.append(
            {"policy": own, "opponent": other, "wins": wins, "losses": 10**6 - wins, "draws": 0}
        )
    assert ratings(list(true), matches) == pytest.approx(list(true.values()), abs=0.01)
    unbeaten = {"policy": "a", "opponent": "random", "wins": 40, "draws": 0, "losses": 0}
    assert ratings(["random", "a"], [unbeaten])[1] == pytest.approx(400 * math.log10(81))


@pytest.fixture
def stepped(scene, chances):
    """A run whose policy scores 0 until step 400, and then 1."""
    chances |= {0: 0.0, 400: 1.0}
    config = {"algorithm": STILL | {"weight_averaging": 0}, "checkpoint_interval": 100}
    return unity_rl.train(config, env="standin:nim", max_steps=1000)["run"]


def test_any_kept_step_can_be_played_and_exported(stepped, cli):
    first = step_of(ranked(Path(stepped, "A"))[0])
    for step, score in (first, 0), ("1e3", 1), ("1,000", 1), (995, 1):
        assert unity_rl.evaluate(stepped, checkpoint=step)["behaviors"]["A"]["score"] == score
    assert cli("export", stepped, "--checkpoint", first, "--out", "easy.onnx")[0] == 0
    assert OnnxModel(Path("easy.onnx")).metadata["step"] == str(first)
    with pytest.raises(InputError, match=rf"no checkpoint of step 50\. .* steps {first}, .*1000"):
        unity_rl.evaluate(stepped, checkpoint=50)


def test_a_step_that_only_one_behaviour_has_kept_needs_that_ones_folder(scene):
    scene["B"] = Behavior()
    own = {"B": {"checkpoint_interval": 300}}
    config = {"algorithm": STILL, "checkpoint_interval": 200, "per_behavior": own}
    run = Path(unity_rl.train(config, env="standin:nim", max_steps=600)["run"])
    with pytest.raises(InputError, match="B has kept no checkpoint of step 200"):
        unity_rl.evaluate(run, checkpoint=200)
    assert unity_rl.evaluate(run / "A", checkpoint=200)["behaviors"]["A"]["step"] == 200


def test_min_return_sets_the_exit_status(stepped, cli, scene):
    assert cli("eval", stepped, "--min-return", 1)[0] == 0
    status, output, errors = cli("eval", stepped, "--min-return", 1.5, "--json")
    assert (status, json.loads(output)["passed"]) == (3, False)
    assert "'A' scored 1, which is below the --min-return of 1.5" in errors
    assert cli("eval", stepped, "--min-return", "nan")[0] == 2
    scene["A"] = Behavior(reward=lambda turn: (_ for _ in ()).throw(KeyboardInterrupt))
    assert cli("eval", stepped, "--min-return", -5)[0] == 3


def test_eval_gives_each_episode_and_the_scenes_statistics(train_fake, run, cli):
    summary = train_fake("--statistics", progress=False)
    result = unity_rl.evaluate(run, episodes=16, num_envs=2)
    scores = result["behaviors"]["Fake"]
    assert np.mean([row["return"] for row in scores["rows"]]) == pytest.approx(scores["score"])
    assert {row["worker"] for row in scores["rows"]} == {0, 1}
    assert scores["interval"][0] <= scores["score"] <= scores["interval"][1]
    assert result["statistics"] and summary["behaviors"]["Fake"]["statistics"]
    rows = list(csv.DictReader(cli("eval", run, "--episodes", 3, "--csv")[1].splitlines()))
    assert [(row["behavior"], row["episode"]) for row in rows] == [("Fake", n) for n in "123"]
    assert f"Statistic '{min(result['statistics'])}'" in cli("eval", run, "--episodes", 2)[1]


@pytest.mark.slow
def test_a_tournament_rates_a_run_and_names_three_levels(cli):
    changes = {"checkpoint_interval": 1500, "self_play.save_steps": 1500}
    run = unity_rl.train("softq", env="standin:nim", max_steps=18_000, seed=0, overrides=changes)[
        "run"
    ]
    result = unity_rl.tournament(run, NIM, episodes=60)
    rows = {each["policy"]: each for each in result["standings"]}
    assert len(rows) == 9 and len(result["matches"]) == 9 + 36
    assert all(each["wins"] + each["draws"] + each["losses"] == 9 * 60 for each in rows.values())
    easy, medium, hard = (rows[result["levels"]["Nim"][n]] for n in ("easy", "medium", "hard"))
    assert easy["elo"] < medium["elo"] < hard["elo"] == result["standings"][0]["elo"]
    assert hard["elo"] > 1200 and min(rows.values(), key=lambda row: row["step"] or 1e9) != hard
    checkpoints = ranked(Path(run, "Nim"))
    status, output, _ = cli("tournament", checkpoints[0], checkpoints[-1])
    command = shlex.split(re.search(r"hard: unity-rl (.*)", output)[1].replace("\\", "/"))
    assert (status, cli(*command)[0], Path("hard.onnx").exists()) == (0, 0, True)


@pytest.mark.slow
def test_in_a_tournament_of_two_behaviours_each_plays_only_the_other():
    config = {"algorithm": STILL, "self_play": {"team_change": 100}, "checkpoint_interval": 150}
    game = {"env": "standin:nim", "env_args": ["--asymmetric"]}
    result = unity_rl.tournament(unity_rl.train(config, max_steps=300, **game)["run"], episodes=4)
    sides = {each["policy"]: each["behavior"] for each in result["standings"]}
    pairs = [
        (sides[e["policy"]], sides[e["opponent"]])
        for e in result["matches"]
        if e["opponent"] in sides
    ]
    assert len(result["levels"]) == 2 and pairs and all(own != other for own, other in pairs)


def test_a_tournament_needs_two_teams(stepped):
    with pytest.raises(InputError, match=r"two teams.*--checkpoint all"):
        unity_rl.tournament(stepped)


@pytest.mark.slow
@pytest.mark.parametrize("memory", [None, {"size": 4}])
def test_a_fixed_model_joins_the_opponents(memory, monkeypatch):
    steps, act = [], OnnxPolicy.act
    monkeypatch.setattr(
        OnnxPolicy, "act", lambda *given: steps.append(len(given[2])) or act(*given)
    )
    Path("old bot.onnx").write_bytes(NIM.read_bytes())
    self_play = {"fixed_opponents": ["old bot.onnx"], "fixed_opponent_ratio": 0.5, "swap_steps": 50}
    config = {"algorithm": STILL | {"memory": memory}, "self_play": self_play}
    run = Path(unity_rl.train(config, env="standin:nim", max_steps=4000, seed=0)["run"])
    assert 1000 < sum(steps) < 3000
    (checkpoint,) = load_latest(run).values()
    assert checkpoint.self_play["fixed"]["old bot.onnx"] > 1200
    assert str(Path.cwd()) not in (run / "configuration.yaml").read_text()
    unity_rl.train(config, max_steps=4100, resume=True)
    monkeypatch.setenv("UNITY_RL_PRIVATE_DIR", "stranger")
    with pytest.raises(InputError, match=r"fixed_opponents' is 'old bot\.onnx'"):
        unity_rl.train(run / "configuration.yaml", max_steps=4200, resume=True)

    mixed = MixedOpponent(load_policy(checkpoint), ["old bot.onnx"], checkpoint.spec, 0)
    replica, mixed.choice = mixed.replica(), 0
    replica.load_flat_weights(mixed.flat_weights())
    assert replica.choice == 0 and "_models" not in vars(replica)


def test_fixed_opponents_of_one_name_keep_their_own_ratings():
    (selection,) = select_checkpoints(NIM.parent, None)
    checkpoint = for_scene(selection.path, selection.checkpoint, None)
    settings = SelfPlaySettings(fixed_opponents=[str(NIM), shutil.copy(NIM, "Nim.onnx")])
    saved, resumed = (
        OpponentPool(load_policy(checkpoint), checkpoint.spec, settings, [0]) for _ in range(2)
    )
    saved.fixed[0].elo, saved.fixed[1].elo = 900, 1500
    resumed.load_state_dict(saved.state_dict())
    assert [each.elo for each in resumed.fixed] == [900, 1500]


@pytest.mark.slow
def test_a_fixed_opponent_of_another_game_is_refused():
    config = {"self_play": {"fixed_opponents": [str(NIM.parents[1] / "ppo_ball" / "3DBall.onnx")]}}
    with pytest.raises(InputError, match=r"fixed_opponents has .*3DBall\.onnx, which was made for"):
        unity_rl.train(config, env="standin:nim")


@pytest.mark.slow
def test_the_adapters_give_each_agents_team():
    with Pool("standin:soccertwos", env_args=["--areas", "1"]) as pool:
        ((name, steps),) = pool.recv().items()
        teams = pool.teams(name, steps.keys).tolist()
    assert sorted(teams) == [0, 0, 1, 1]
    for adapter in UnityVectorEnv, UnityParallelEnv:
        game = adapter("standin:soccertwos", env_args=["--areas", "1"])
        own = game.teams
        game.close()
        assert sorted(own.values() if isinstance(own, dict) else own) == [0, 0, 1, 1]


@pytest.mark.slow
def test_the_pendulum_recipe_passes(cli):
    page = (ROOT / "docs" / "bots.md").read_text(encoding="utf-8")
    commands = re.findall(r"(?m)^unity-rl (.*pendulum.*)$", page)
    assert [cli(*each.split())[0] for each in commands] == [0, 0]


def test_the_scenes_statistics_reach_the_console(cli, build):
    flags = "--env", build, "--max-steps", 200, "--set", "log_interval=40", *TINY_FLAGS
    output = cli("train", "sac", *flags, "--env-args", "--statistics")[1]
    first = next(iter(read_summary(Path("results/sac"))["behaviors"]["Fake"]["statistics"]))
    assert f"steps/s, {first} " in output and f"Statistic '{first}'" in output


def test_two_models_that_meet_do_not_draw_the_same_actions(scene):
    actions = {"A": [], "B": []}
    for team, name in enumerate(actions):
        scene[name] = Behavior(reward=lambda t, n=name: actions[n].append(t.action) or 0, team=team)
    run = unity_rl.train({"algorithm": STILL}, env="standin:nim", max_steps=8, seed=0)["run"]
    models = unity_rl.export(run, deterministic=False)["models"].values()
    for play in (
        lambda: unity_rl.evaluate(run, episodes=200),
        lambda: unity_rl.tournament(*models, episodes=200),
    ):
        play()
        assert np.mean(np.equal(*(each[-200:] for each in actions.values()))) < 0.7
