"""The example scenes as processes: under eval with Unity's models, and under mlagents-learn."""

import json
from pathlib import Path

import peer
import pytest
import yaml
from shared_files import shared_file


@pytest.fixture
def evaluate(cli):
    def evaluate(scene, model, *flags):
        path, env = shared_file(f"unity/onnx/{model}.onnx"), f"standin:{scene}"
        _, output, _ = cli("eval", path, "--env", env, "--episodes", 100, "--json", *flags)
        (scores,) = json.loads(output)["behaviors"].values()
        return scores

    return evaluate


def train_with_unitys_file(file, buffer_size=None, **changes):
    """Returns the behaviour's name, and what mlagents-learn printed."""
    config = yaml.safe_load(shared_file(f"unity/configs_official/{file}.yaml").read_text())
    ((name, behavior),) = config["behaviors"].items()
    behavior.update(changes)
    if buffer_size:
        behavior["hyperparameters"]["buffer_size"] = buffer_size
    build = peer.make_build(f"scenes.{name.lower()}")
    output = peer.mlagents_learn(peer.write_config(config), "--env", build, "--run-id", "run")
    assert Path(f"results/run/{name}.onnx").exists()
    return name, output


@pytest.mark.extended
@pytest.mark.parametrize(
    ("scene", "model", "key", "score"),
    [
        ("pushblock", "PushBlock", "mean_return", 4.5),
        ("hallway", "Hallway", "mean_return", 0.6),
        ("pyramids", "Pyramids", "mean_return", 1.4),
        ("sorter", "Sorter", "mean_return", 7),
        ("foodcollector", "GridFoodCollector", "mean_return", 10),
        ("pushblockcollab", "PushBlockCollab", "mean_group_return", 11),
        ("dungeonescape", "DungeonEscape", "mean_group_return", 0.9),
    ],
)
def test_unitys_model_reaches_the_score(evaluate, scene, model, key, score):
    assert evaluate(scene, model)[key] >= score


@pytest.mark.extended
def test_unitys_gridworld_model_reaches_the_score(evaluate):
    assert evaluate("gridworldcolab", "GridWorldColab", "--seed", 0)["mean_return"] >= 0.8


@pytest.mark.extended
def test_unitys_soccer_model_wins_from_both_sides(evaluate):
    teams = evaluate("soccertwos", "SoccerTwos", "--opponent", "random")["teams"]
    assert min(teams[team]["win_rate"] for team in "01") >= 0.8


@pytest.mark.mlagents
@pytest.mark.parametrize("file", ["ppo_PushBlock", "ppo_Hallway"])
def test_mlagents_learn_connects_with_unitys_file(file):
    name, output = train_with_unitys_file(file, max_steps=1000)
    assert f"Connected new brain: {name}?team=0" in output


@pytest.mark.mlagents
@pytest.mark.parametrize("file", ["ppo_Sorter_curriculum", "poca_SoccerTwos"])
def test_mlagents_learn_trains_with_unitys_file(file):
    short = {"max_steps": 3000, "summary_freq": 1000, "time_horizon": 64}
    name, output = train_with_unitys_file(file, buffer_size=2048, **short)
    assert f"{name}. Step: 3000." in output
