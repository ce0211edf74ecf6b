"""eval ranks a run's checkpoints, and plays two models against each other."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from peer import STORED
from scripted_pool import Behavior, config, curriculum
from shared_files import shared_file
from support import make_steps, vector_spec

import unity_rl
from unity_rl import InputError
from unity_rl.errors import StoppedError
from unity_rl.rollout.tracker import Tracker
from unity_rl.runner import evaluation
from unity_rl.runner.episodes import count_results, describe, score_of
from unity_rl.runner.ranking import training_seconds
from unity_rl.runner.scores import Scores
from unity_rl.storage.checkpoints import load_checkpoint
from unity_rl.storage.ranking import ranked, read_shipped
from unity_rl.types import Actions

RUN = Path("results/x")


def train(**settings):
    unity_rl.train(config(max_steps=300, checkpoint_interval=100, **settings), progress=False)


def ranking(run=RUN, **options):
    tables = unity_rl.evaluate(run, checkpoint="all", **options)["checkpoints"]
    return {name: [(row["step"], row["score"]) for row in rows] for name, rows in tables.items()}


@pytest.mark.slow
def test_each_behaviour_is_ranked_with_its_group_reward_on_one_seed(scene, chances, cli):
    scene["B"] = Behavior(is_of_group=True, reward=lambda turn: -turn.action)
    chances.update({0: 0.0, 150: 1.0, 250: 0.0})
    train()
    scene.pools.clear()
    expected = {"A": [(200, 1), (300, 0), (100, 0)], "B": [(300, 0), (100, 0), (200, -1)]}
    assert ranking() == expected
    assert (len(scene.pools), len({pool.seed for pool in scene.pools})) == (6, 1)

    (RUN / "B/B-200.onnx").unlink()  # so its checkpoint plays
    assert ranking(RUN / "B") == {"B": expected["B"]}
    status, output, _ = cli("eval", RUN / "A", "--checkpoint", "ALL")
    title, header, best, *_ = map(str.split, output.splitlines())
    assert (status, title[0], header[:4]) == (0, "A,", ["step", "seconds", "score", "error"])
    assert (best[0], best[2:5], Path(best[5]).name) == (
        "200",
        ["1.000", "0.000", "20"],
        "A-200.onnx",
    )
    result = json.loads(cli("eval", RUN / "A", "--checkpoint", "all", "--json")[1])
    middle, last, first = result["checkpoints"]["A"]
    assert 0 < first["seconds"] <= middle["seconds"] <= last["seconds"]
    assert (result["behaviors"], result["complete"]) == ({"A": middle}, True)


@pytest.mark.slow
def test_all_play_in_one_lesson_and_a_failure_loses_no_score(scene, monkeypatch, caplog):
    scene["A"] = Behavior(reward=lambda turn: turn.parameters["level"])
    train(environment_parameters=curriculum(3, 2, 1, threshold=2.5, min_lesson_length=30))
    assert ranking() == {"A": [(300, 2), (200, 2), (100, 2)]}
    (RUN / "A/A-300.onnx").write_bytes(b"damaged")
    assert ranking(lesson="last") == {"A": [(200, 1), (100, 1)]}
    assert "A-300.onnx is left out" in caplog.text
    with pytest.raises(InputError, match="Only one policy can be watched"):
        ranking(video="x.mp4")
    with pytest.raises(InputError, match="There is no lesson"):
        ranking(lesson=7)

    def stop_in_the_second(self):
        play(self)
        if len(scene.pools) == 2:
            raise StoppedError("Received SIGINT.")

    play = evaluation.Evaluation.play
    scene.pools.clear()
    monkeypatch.setattr(evaluation.Evaluation, "play", stop_in_the_second)
    result = unity_rl.evaluate(RUN, checkpoint="all")
    assert ([row["step"] for row in result["checkpoints"]["A"]], result["complete"]) == (
        [200],
        False,
    )


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 5])
def test_every_error_is_that_of_the_games_whatever_their_size(scene, final_evaluation, size):
    scene["A"] = Behavior(
        4 * size, is_of_group=True, group_size=size, reward=lambda turn: turn.agent // size
    )
    unity_rl.train(config(max_steps=24 * size, evaluation={"interval": 24 * size, "episodes": 20}))

    def of_games(count):
        """They score 0, 1, 2 and 3 in turn."""
        return pytest.approx((1.5, (1.25 / (count - 1)) ** 0.5))

    played = unity_rl.evaluate(RUN, episodes=4 * size)["behaviors"]["A"]
    assert (played["score"], played["error"]) == of_games(4)
    scores = Scores.of(load_checkpoint(ranked(RUN / "A")[-1]))
    assert (scores.training, scores.evaluation) == (of_games(4), of_games(20 // size))
    final = read_shipped(RUN / "A").played[0]
    assert (final.score, final.error) == of_games(final.episodes / size)


def test_a_game_counts_once_however_many_survive_it():
    tracker, episodes = Tracker(vector_spec()), []

    def exchange(ids, ended, results=0):
        steps = make_steps([(each, 0, 0, "terminal" if ended else None) for each in ids])
        groups, results = np.int32(ids) // 3 + 1, np.float32(results) + steps.rewards
        steps = dataclasses.replace(steps, group_ids=groups, group_rewards=results)
        actions = Actions.zeros(steps.decision_count, vector_spec())
        episodes.extend(tracker.record(steps, tracker.match(steps), actions)[1])

    exchange(range(6), False)
    exchange([4, 5], True)
    exchange(range(4), True, [1, 1, 1, -1])
    assert count_results(episodes) == {"wins": 1, "draws": 0, "losses": 1}
    assert describe(episodes)["mean_group_return"] == 0
    # G is 3 with the two who left together, and the games deviate by 1/2, -1/2 and 0.
    assert score_of(episodes) == pytest.approx((0, (3 / 2 * (1 / 4 + 1 / 4)) ** 0.5))


def test_seconds_of_mlagents_learn_leave_out_the_pause_before_a_resume():
    (folder := Path("run/A")).mkdir(parents=True)
    saves = [{"steps": s, "creation_time": t} for s, t in ((1, 1030), (2, 1050), (3, 9020))]
    Path("run/run_logs").mkdir()
    Path("run/run_logs/training_status.json").write_text(json.dumps({"A": {"checkpoints": saves}}))
    assert training_seconds(folder, 1) is None
    for launch in (1000, 9000):
        (folder / f"events.out.tfevents.{launch}.host.12.0").touch()
    assert [training_seconds(folder, step) for step in (1, 2, 3, 4)] == [30, 50, 70, None]


@pytest.mark.extended
def test_a_run_of_mlagents_learn_is_ranked():
    shutil.copytree(STORED / "ppo_ball", RUN)
    rows = ranking(env="standin:3dball")["3DBall"]
    assert ({step for step, _ in rows}, rows[-1][0]) == ({24937, 49937, 50001}, 24937)


@pytest.mark.slow
def test_two_models_play_for_group_rewards(scene, cli):
    for team, name in enumerate("AB"):
        rewards = (0, 1, 1, -1) if team else (1, 1, 1, -1)
        scene[name] = Behavior(
            8,
            is_of_group=True,
            group_size=2,
            team=team,
            reward=lambda t, r=rewards: r[t.agent // 2],
        )
    unity_rl.train(config(max_steps=20))
    _, output, _ = cli("eval", RUN / "B.onnx", "--opponent", RUN / "A.onnx", "--episodes", 40)
    assert "in all: 10 won, 5 drawn, 5 lost, win rate 50%" in output

    alone = shutil.copy(RUN / "B.onnx", ".")
    for model, remark in ((RUN / "B.onnx", "'A' is played by"), (alone, "no policy for 'A'")):
        assert remark in cli("eval", model, "--env", "standin:nim")[2]
        status, _, said = cli("eval", model, "--env", "standin:nim", "--opponent", RUN / "A.onnx")
        assert (status, remark in said) == (0, False)


@pytest.mark.extended
def test_a_model_of_unitys_old_format_plays_one_of_ours_from_either_side():
    unitys = shared_file("unity/onnx/SoccerTwos.onnx")
    unity_rl.train(config(env="standin:soccertwos", max_steps=32))
    models = unitys, RUN / "SoccerTwos.onnx"
    theirs, ours = (
        unity_rl.evaluate(model, opponent=opponent, env="standin:soccertwos", episodes=64)[
            "behaviors"
        ]["SoccerTwos"]
        for model, opponent in (models, models[::-1])
    )
    assert [each["episodes"] for each in theirs["teams"].values()] == [32, 32]
    assert min(each["win_rate"] for each in theirs["teams"].values()) > 0.7
    assert (ours["win_rate"] < 0.3, ours["mean_return"], ours["score"] < 0) == (True, 0, True)
