"""The scores that training reports, and what it decides by them."""

import itertools
import logging

import numpy as np
import pytest
from scripted_pool import Behavior, config, curriculum
from support import TINY, track, train_pendulum, vector_spec

import unity_rl
from unity_rl.rollout.tracker import Tracker
from unity_rl.runner import episodes
from unity_rl.runner.scores import Score

# One agent in five succeeds, and ends its episode early by that.
EARLY_WINS = Behavior(
    agents=1000,
    length=lambda agent: 20 if agent % 5 else 2,
    reward=lambda turn: turn.agent % 5 == 0,
)


def level(scene):
    return scene.pools[-1].parameters["level"]


def test_the_standard_error_and_a_clear_difference():
    assert Score.of([1, 2, 3, 6]) == pytest.approx((3, (14 / 3 / 4) ** 0.5))
    assert Score(3.01, 0.3).is_clearly_above(Score(2, 0.4))
    assert not Score(2.99, 0.3).is_clearly_above(Score(2, 0.4))
    assert not Score(500.1).is_clearly_above(Score(500))


@pytest.mark.parametrize("seed", range(10))
def test_episodes_are_scored_once_each_in_the_order_that_they_started(seed):
    random, tracker = np.random.default_rng(seed), Tracker(vector_spec())
    finished, scored = [], []
    for now in range(60):
        entries = []
        for key in range(6):
            if now and random.random() < (0.5 if key else 0.1):
                entries.append((key, 0, 1, "terminal"))
            entries.append((key, 0, 0, None))
        finished += track(tracker, entries)[1]
        scored += tracker.take_scored()
    finished += track(tracker, [(key, 0, 1, "terminal") for key in range(6)])[1]
    scored += tracker.take_scored()
    assert scored == sorted(finished, key=lambda each: each.number) != finished


@pytest.mark.slow
def test_the_first_episodes_to_finish_neither_solve_a_run_nor_end_a_lesson(scene):
    scene["A"] = EARLY_WINS
    assert unity_rl.train(config(max_steps=15_000, target_return=0.9))["status"] == "finished"
    settings = config(max_steps=15_000, run_id="y", environment_parameters=curriculum(1, 2))
    unity_rl.train(settings)
    assert level(scene) == 1


@pytest.mark.slow
def test_a_score_is_that_of_all_episodes_once_the_long_ones_are_in(scene):
    scene["A"] = EARLY_WINS
    summary = unity_rl.train(config(max_steps=60_000, target_return=0.95))
    # In 20 decisions, one agent wins 10 episodes while four lose one each.
    assert summary["status"] == "finished"
    assert summary["behaviors"]["A"]["mean_return"] == pytest.approx(10 / 14, abs=0.1)


@pytest.mark.slow
def test_the_episodes_that_end_on_the_last_step_count():
    result = train_pendulum(
        num_envs=4, max_steps=800, overrides=TINY | {"algorithm.warmup.steps": 790}
    )
    assert result["behaviors"]["Pendulum-v1"]["episodes"] == 4
    assert result["behaviors"]["Pendulum-v1"]["mean_return"] < -100


@pytest.mark.slow
def test_an_endless_episode_does_not_hold_the_scores_back(scene, chances):
    scene["A"] = Behavior(length=lambda agent: 5 if agent else 10**9)
    chances[0] = 1.0
    summary = unity_rl.train(config(max_steps=2000, target_return=0.9))
    assert (summary["status"], summary["behaviors"]["A"]["steps"] < 1100) == ("solved", True)


@pytest.mark.slow
def test_a_rare_large_penalty_counts(scene):
    episodes = itertools.count()
    scene["A"] = Behavior(reward=lambda turn: 2 if next(episodes) % 50 else -2000)
    summary = unity_rl.train(config(max_steps=5000, target_return=1.5))
    assert summary["status"] == "finished"
    assert summary["behaviors"]["A"]["mean_return"] == pytest.approx(-38, abs=1)


@pytest.mark.slow
def test_the_closing_score_is_of_the_run_s_end(scene, chances):
    chances |= {0: 0.0, 200: 1.0}
    assert unity_rl.train(config(max_steps=400))["behaviors"]["A"]["mean_return"] == 1


@pytest.mark.slow
def test_a_target_counts_only_in_the_last_lesson(scene, chances, caplog):
    scene["A"] = Behavior(reward=lambda turn: 1 / turn.parameters["level"])
    goals = {"target_return": 0.9, "evaluation": {"interval": 300, "target_return": 0.9}}
    lessons = curriculum(1, 4, min_lesson_length=150)
    summary = unity_rl.train(config(max_steps=2000, environment_parameters=lessons, **goals))
    assert (summary["status"], summary["behaviors"]["A"]["steps"]) == ("finished", 2000)
    assert summary["behaviors"]["A"]["best_evaluation_return"] == 0.25
    assert (
        "target_return of 0.9: its mean return over the last 100 episodes was 0.25" in caplog.text
    )
    assert "evaluation.target_return of 0.9: its last evaluation scored 0.25" in summary["unmet"][1]


@pytest.mark.slow
def test_patience_starts_again_with_each_lesson(scene, chances):
    scene["A"] = Behavior(reward=lambda turn: 5 if turn.parameters["level"] == 1 else turn.action)
    chances |= {0: 0.0, 1100: 1.0}
    evaluation, lessons = {"interval": 200, "patience": 2}, curriculum(1, 2, min_lesson_length=140)
    summary = unity_rl.train(
        config(max_steps=5000, evaluation=evaluation, environment_parameters=lessons)
    )
    result = summary["behaviors"]["A"]
    assert (result["steps"], result["shipped"]["score"]) == (1600, 1)


@pytest.mark.slow
def test_episodes_of_an_easy_lesson_do_not_end_the_next(scene):
    scene["A"] = Behavior(agents=50, reward=lambda turn: turn.parameters["level"] == 1)
    summary = unity_rl.train(config(max_steps=3000, environment_parameters=curriculum(1, 2, 3)))
    assert (level(scene), summary["behaviors"]["A"]["mean_return"]) == (2, 0)
    assert summary["unmet"] == [
        "The run ended with 'level' in lesson 1 ('Level C'), and the last is lesson 2. The mean "
        "reward of 'A' was 0, and the threshold is 0.5."
    ]


@pytest.mark.slow
@pytest.mark.parametrize("edited", [(0, 1, 2, 3), (2, 3), (1, 4, 2, 3)])
@pytest.mark.parametrize("has_names", [True, False])
def test_a_resume_finds_its_lesson_in_an_edited_curriculum(edited, has_names, scene):
    def settings(values):
        lessons = curriculum(*values)
        for each in () if has_names else lessons["level"]["curriculum"]:
            del each["name"]
        return config(environment_parameters=lessons)

    scene["A"] = Behavior(reward=lambda turn: turn.parameters["level"] == 1)
    unity_rl.train(settings((1, 2, 3)), max_steps=400)
    unity_rl.train(settings(edited), max_steps=420, resume=True)
    assert level(scene) == 2


@pytest.mark.slow
def test_a_behaviour_that_seldom_decides_gets_all_its_steps(scene, monkeypatch):
    """A planner that decides once in 5,200 exchanges, with everything a hundredth as long."""
    assert episodes.ABSENT_EXCHANGES > 5200
    monkeypatch.setattr(episodes, "ABSENT_EXCHANGES", episodes.ABSENT_EXCHANGES // 100)
    for period in (52, 400):
        scene["Planner"] = Behavior(agents=300, period=period)
        settings = config(max_steps=100, run_id=str(period))
        summary = unity_rl.train(settings | {"per_behavior": {"Planner": {"max_steps": 900}}})
        assert (summary["behaviors"]["Planner"]["steps"], summary["unmet"]) == (900, [])


@pytest.mark.slow
def test_a_lesson_that_group_rewards_can_never_end_is_pointed_out_early(scene, caplog):
    scene["A"] = Behavior(reward=lambda turn: 1, is_of_group=True)
    poca = {"name": "poca", "hidden_sizes": [4], "attention_size": 8, "rollout_size": 1000}
    lessons = curriculum(1, 2, threshold=0.3)
    with caplog.at_level(logging.WARNING):
        unity_rl.train(config(max_steps=120, algorithm=poca, environment_parameters=lessons))
    assert caplog.text.count("can never advance past lesson 0") == 1
    assert "only group reward" in caplog.text
