"""Which policy a run ships. In these scenes, action 1 wins unless a test says otherwise."""

import itertools
import json
import random
import signal
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import pytest
from probes import Probe
from scripted_pool import Behavior, config, curriculum
from support import read_summary, vector_spec

import unity_rl
from unity_rl.algorithms.registry import ALGORITHMS
from unity_rl.runner.final_evaluation import FinalEvaluation, _OutOfTimeError
from unity_rl.runner.selection import select_checkpoints
from unity_rl.runner.trainer import BehaviorTrainer
from unity_rl.settings.loading import load_settings

RUN = Path("results/x")
FOUR_SAVES = {"max_steps": 2000, "checkpoint_interval": 500, "keep_checkpoints": 4}


def shipped(**settings):
    arguments = {key: settings.pop(key) for key in ["resume"] if key in settings}
    return unity_rl.train(config(**FOUR_SAVES | settings), **arguments)["behaviors"]["A"]["shipped"]


def step_of(choice):
    (selection,) = select_checkpoints(RUN, choice)
    return selection.checkpoint.steps


def score(**arguments):
    return unity_rl.evaluate(RUN, **arguments)["behaviors"]["A"]["mean_return"]


@pytest.mark.slow
def test_a_kept_policy_ships_when_the_last_has_collapsed_unseen(scene, chances, final_evaluation):
    chances |= {0: 0.0, 900: 1.0, 1100: 0.4, 1600: 1.0, 2000: 0.0}  # training's last returns are 1
    result = shipped()
    assert (result["step"], result["score"]) == (1000, 1)
    assert "It scored 1, and the last policy 0." in result["reason"]
    assert (step_of(None), step_of("best"), step_of("latest")) == (1000, 1000, 2000)
    assert (score(), score(checkpoint="latest")) == (1, 0)

    (RUN / "A.onnx").unlink()
    assert score() == 1
    unity_rl.export(RUN)
    metadata = unity_rl.inspect(RUN / "A.onnx")["model"]["metadata"]
    assert [metadata[key] for key in ("run", "step", "score")] == ["x", "1000", "1"]
    # Training, then every candidate on one seed, which eval does not use.
    seeds = [seed for seed, _ in itertools.groupby(pool.seed for pool in scene.pools)]
    assert len(seeds) == len(set(seeds)) == 3


@pytest.mark.slow
def test_a_gain_within_the_noise_does_not_unseat_the_last_policy(scene, chances, final_evaluation):
    noise = random.Random(0)  # which the scene's seed does not repeat
    scene["A"] = Behavior(reward=lambda turn: noise.gauss(0, 1) + 0.02 * turn.action)
    chances |= {0: 1.0, 2000: 0.0}
    assert shipped()["step"] == 2000
    played = json.loads((RUN / "A" / "shipped.json").read_text())["played"]
    assert max(each["score"] for each in played[2:]) > max(each["score"] for each in played[:2])


@pytest.mark.extended
@pytest.mark.parametrize(("actions", "wins"), [("deterministic", 1), ("sampled", 0)])
def test_the_better_way_of_acting_is_what_the_model_does(
    actions, wins, scene, chances, final_evaluation
):
    scene["A"] = Behavior(reward=lambda turn: turn.action == wins)
    chances[0] = 0.6
    result, expected = shipped(), {"deterministic": wins, "sampled": 0.2 + 0.2 * (wins + 1)}
    assert (result["actions"], result["score"]) == (actions, pytest.approx(expected[actions], 0.2))
    played = unity_rl.evaluate(RUN / "A.onnx", episodes=400)["behaviors"]["A"]
    assert (played["actions"], played["mean_return"]) == (
        actions,
        pytest.approx(result["score"], 0.2),
    )

    for way, mean in expected.items():
        flag = way == "deterministic"
        assert score(episodes=400, deterministic=flag) == pytest.approx(mean, 0.2)
        unity_rl.export(RUN, deterministic=flag)
        assert score(episodes=400) == pytest.approx(mean, 0.2)


@pytest.mark.extended
def test_the_final_evaluation_keeps_to_its_time(scene, monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(
        "unity_rl.runner.final_evaluation.time",
        SimpleNamespace(monotonic=lambda: next(clock) / 100),
    )
    scene["A"] = Behavior(agents=20, length=lambda agent: 400)
    assert (
        "cut short before it had scored any policy" in shipped(final_evaluation_seconds=3)["reason"]
    )
    assert 300 < next(clock) < 320
    result = shipped(final_evaluation_seconds=10**6, resume=True, keep_checkpoints=4)
    assert ("cut short" in result["reason"], "run's end" in result["score_source"]) == (False, True)
    launches = len(scene.pools)
    shipped(final_evaluation_seconds=0, run_id="y")
    assert len(scene.pools) == launches + 1


@pytest.mark.slow
def test_a_shipped_policy_keeps_its_score_when_there_is_no_time_to_play_it(
    scene, chances, final_evaluation, monkeypatch
):
    chances |= {0: 1.0, 2500: 0.0}  # training's returns do not show the collapse
    assert shipped()["step"] == 2000
    play = FinalEvaluation._play

    def play_only_the_last(self, name, policies, *more):
        if policies[name].checkpoint.steps < 2500:
            raise _OutOfTimeError
        return play(self, name, policies, *more)

    monkeypatch.setattr(FinalEvaluation, "_play", play_only_the_last)
    result = shipped(max_steps=2500, resume=True)
    assert (result["step"], result["score"], score()) == (2000, 1, 1)


@pytest.mark.slow
def test_training_s_players_serve_when_another_cannot_be_launched(
    scene, chances, final_evaluation, monkeypatch
):
    def refuse(*_, **__):
        raise unity_rl.RunError("Another instance is already running.")

    monkeypatch.setattr("unity_rl.runner.final_evaluation.open_pool", refuse)
    chances |= {0: 1.0, 2000: 0.0}
    assert shipped()["step"] < 2000


@pytest.mark.slow
def test_after_ctrl_c_nothing_is_played_and_the_measured_best_ships(
    scene, chances, final_evaluation, monkeypatch
):
    def log_and_stop(self, original=BehaviorTrainer.log_and_save):
        original(self)
        if self.steps == 1800:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(BehaviorTrainer, "log_and_save", log_and_stop)
    chances |= {0: 0.3, 600: 1.0, 1100: 0.0}
    with pytest.raises(KeyboardInterrupt):
        shipped(keep_checkpoints=1)
    assert read_summary(RUN)["behaviors"]["A"]["shipped"]["step"] == 1000
    assert (read_summary(RUN)["status"], len(scene.pools), score()) == ("stopped", 1, 1)


@pytest.mark.slow
def test_patience_ships_the_best_that_it_measured(scene, chances):
    chances |= {0: 1.0, 700: 0.0}
    result = shipped(evaluation={"interval": 500, "patience": 1})
    assert (result["step"], result["score"], step_of("latest")) == (500, 1, 1000)


@pytest.mark.slow
def test_an_evaluated_checkpoint_does_not_beat_a_later_one_for_that_alone(scene, chances):
    chances |= {0: 0.6, 600: 0.0, 1100: 1.0}
    assert shipped(evaluation={"interval": 500}, max_steps=1480)["step"] == step_of("best") == 1480


@pytest.mark.slow
def test_an_earlier_lesson_is_never_the_best(scene, chances):
    scene["A"] = Behavior(reward=lambda turn: turn.action / turn.parameters["level"])
    chances[0] = 1.0
    lessons = curriculum(1, 5, measure="progress", threshold=0.6)
    assert shipped(environment_parameters=lessons)["step"] == step_of("best") == 2000


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [{"env_args": ["--harder"]}, {"environment_parameters": {"gravity": 2}}]
)
def test_the_old_game_is_never_the_best(change, scene, chances):
    chances[0] = 1.0
    shipped()
    scene["A"] = Behavior(reward=lambda turn: 0.1)
    assert shipped(resume=True, max_steps=2100, **change)["step"] == step_of("best") == 2100
    assert read_summary(RUN)["behaviors"]["A"]["mean_return"] == pytest.approx(0.1)


@pytest.mark.extended
def test_a_resume_goes_on_from_the_latest_and_keeps_the_shipped_one(
    scene, chances, final_evaluation
):
    chances |= {0: 0.0, 1500: 1.0, 1501: 0.0}
    assert shipped()["step"] == 1500
    assert shipped(resume=True, max_steps=4000, keep_checkpoints=1)["step"] == 1500

    unity_rl.export(RUN, checkpoint="latest")
    model, launches = (RUN / "A.onnx").read_bytes(), len(scene.pools)
    idle = unity_rl.train(config(**FOUR_SAVES), resume=True, max_steps=4000)
    assert "shipped" not in idle["behaviors"]["A"]  # the file is another policy now
    assert ((RUN / "A.onnx").read_bytes(), len(scene.pools)) == (model, launches + 1)
    assert (score(), score(checkpoint="A.onnx")) == (1, 0)

    chances.clear()
    for arguments in ({"run_id": "y", "initialize_from": "x"}, {"resume": True, "inference": True}):
        summary = unity_rl.train(config(), max_steps=200, **arguments)
        assert summary["behaviors"]["A"]["mean_return"] == 1


@pytest.mark.extended
def test_a_policy_that_won_in_play_stands_until_training_catches_up(
    scene, chances, final_evaluation
):
    chances |= {0: 1.0, 2000: 0.0, 2100: 0.1, 3000: 1.0}
    step = shipped()["step"]
    assert step < 2000
    for max_steps, expected in [(2020, step), (2400, step), (3600, 3600)]:
        result = shipped(resume=True, max_steps=max_steps, final_evaluation_seconds=0)
        assert result["step"] == expected


@pytest.mark.slow
def test_a_collapsed_policy_does_not_choose_how_a_kept_one_acts(scene, chances, final_evaluation):
    scene["A"] = Behavior(reward=lambda turn: turn.action == 0)
    chances |= {0: 0.6, 1900: 1.0}  # the best action never wins
    result = shipped()
    assert (result["step"] < 2000, result["actions"], result["score"] > 0.3) == (
        True,
        "sampled",
        True,
    )


@pytest.mark.extended
def test_a_policy_that_never_fails_is_scored_as_it_stands(final_evaluation, chances, monkeypatch):
    def rule(state, action):
        return 0, 1.0, action == 0, False

    monkeypatch.setattr("unity_rl.runner.final_evaluation._LEAST_EPISODE_LIMIT", 100)
    space = gymnasium.spaces.Discrete(2)
    copies = iter([Probe(rule, action_space=space) for _ in range(20)])  # only training's
    gymnasium.register("Survive-v0", lambda: next(copies))
    chances[0] = 0.6
    summary = unity_rl.train(config(env="gym:Survive-v0", max_steps=200))
    result = summary["behaviors"]["Survive-v0"]["shipped"]
    assert (result["actions"], result["score"]) == ("deterministic", 100)
    assert "cut at 100 decisions" in result["score_source"]


@pytest.mark.slow
def test_a_model_ships_whatever_the_environment_raises(scene, final_evaluation, monkeypatch):
    monkeypatch.setattr("unity_rl.runner.final_evaluation.open_pool", lambda *_, **__: 1 / 0)
    assert (shipped()["step"], (RUN / "A.onnx").is_file()) == (2000, True)


@pytest.mark.slow
def test_a_lost_choice_falls_back_with_a_warning(scene, chances, caplog):
    chances |= {0: 1.0, 600: 0.0}
    (RUN / "A" / shipped()["checkpoint"]).write_text("damaged")
    assert (step_of(None), "is gone" in caplog.text) == (2000, True)
    record = RUN / "A" / "shipped.json"
    record.write_text(json.dumps({"format_version": 2}))
    with pytest.raises(unity_rl.InputError, match="Upgrade"):
        unity_rl.export(RUN)
    record.write_text("{")
    assert step_of(None) == 2000


def test_real_players_get_the_same_episodes(train_fake, run, final_evaluation):
    unchanging = {"algorithm.warmup.steps": 1000, "algorithm.normalize_observations": False}
    train_fake("--agents 50", unchanging | {"checkpoint_interval": 100}, max_steps=200)
    played = json.loads((run / "Fake" / "shipped.json").read_text())["played"]
    assert [each["actions"] for each in played[:3]] == ["sampled", *["deterministic"] * 2]
    assert played[1]["score"] == played[2]["score"]
    assert played[1]["error"] > 0.05


@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_algorithm_says_whether_its_policy_can_draw_actions(name):
    algorithm = ALGORITHMS[name]
    spec = vector_spec() if algorithm.continuous else vector_spec(actions=0, branches=(2,))
    policy = algorithm.make_policy(spec, load_settings({"algorithm": {"name": name}}).algorithm)
    assert algorithm.stochastic == (policy.form != "deterministic")
