"""Teams that take turns to learn, against their own past selves."""

import json
import logging
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scripted_pool import STILL, Behavior, curriculum
from support import logged_scalars, make_steps, read_summary, vector_spec

import unity_rl
from unity_rl import InputError
from unity_rl.algorithms.registry import ALGORITHMS
from unity_rl.rollout.collector import Experience, TeamSplitter, opponents_of
from unity_rl.rollout.transitions import Episode
from unity_rl.runner.selection import select_checkpoints
from unity_rl.runner.self_play import OpponentPool, SelfPlay, elo_change
from unity_rl.settings.algorithms import PPOSettings
from unity_rl.settings.run import SelfPlaySettings
from unity_rl.storage.checkpoints import load_checkpoint
from unity_rl.storage.ranking import ranked
from unity_rl.types import Actions, agent_keys

RUN = Path("results/x")
PPO = {"name": "ppo", "hidden_sizes": [8], "batch_size": 64, "rollout_size": 256}
SAC = {"name": "sac", "hidden_sizes": [8], "batch_size": 16, "warmup": {"steps": 50}}
TURNS = {"save_steps": 100, "team_change": 300, "swap_steps": 50}


def config(player="", **settings):
    defaults = {"env": "standin:nim", "env_args": player.split(), "run_id": "x", "seed": 0}
    return defaults | {"max_steps": 700, "algorithm": PPO, "self_play": TURNS} | settings


def latest(name):
    return load_checkpoint(ranked(RUN / name)[-1])


def turns(caplog):
    return [int(team) for team in re.findall(r"team (\d) learns now", caplog.text)]


def make_pool(**settings):
    policy = ALGORITHMS["ppo"].make_policy(vector_spec(), PPOSettings(hidden_sizes=(2,)))
    return policy, OpponentPool(policy, vector_spec(), SelfPlaySettings(**settings), [0])


@pytest.fixture(autouse=True)
def _hear_of_team_changes(caplog):
    caplog.set_level(logging.INFO, "unity_rl")


@pytest.mark.parametrize(
    ("rating", "opponent", "reward", "change"),
    [
        (1200, 1200, 1, 0.5),
        (1200, 1200, 0, 0),
        (1200, 1200, -0.01, -0.5),
        (1600, 1200, 7, 1 / 11),
        (1200, 1600, 1, 10 / 11),
        (1200, 1600, 0, 9 / 22),
        (0, 1e9, 1, 1),
    ],
)
def test_elo_moves_by_the_result_less_its_expectation(rating, opponent, reward, change):
    assert elo_change(rating, opponent, reward) == pytest.approx(change)


def test_only_whole_games_are_rated_and_the_loser_pays():
    pools = {name: make_pool()[1] for name in "AB"}
    trainers = {name: SimpleNamespace(opponents=pools[name], finished=False) for name in "AB"}
    workers = SimpleNamespace(teams={"A": {0: 0}, "B": {1: 1}})
    self_play = SelfPlay(TeamSplitter(workers, lambda _: True), workers, trainers)
    kinds = [{}, {"truncated": True}, {"left_early": True}]
    games = Experience(3, None, [Episode(0, 0, -5, 0, 1, final_reward=1, **k) for k in kinds])
    assert self_play.record_games({"A": games, opponents_of("B"): games}, 0) == {"A": games}
    assert [each.elo for each in pools.values()] == [1200.5, 1199.5]
    assert pools["B"].has_unsaved_games


def test_opponents_come_from_the_window_and_hold_still_between_swaps():
    policy, pool = make_pool(
        save_steps=10, swap_steps=4, window=3, play_against_latest_model_ratio=0.25
    )

    def become(version):
        policy.load_flat_weights(torch.full_like(policy.flat_weights(), version))

    for version in range(1, 6):
        become(version)
        pool.count_own_steps(10)
    become(6)
    opponent, met = pool.controller().policy, []
    for _ in range(800):
        pool.count_opponent_steps(2)
        met.append(opponent.flat_weights()[0].item())
    assert met[1:-1:2] == met[2::2]
    versions, counts = np.unique(met[1::2], return_counts=True)
    assert versions.tolist() == [3, 4, 5, 6]
    assert counts == pytest.approx([100] * 4, abs=30)


@pytest.mark.parametrize("seed", range(20))
def test_sides_part_the_teams_and_each_action_returns_to_its_agent(seed):
    random = np.random.default_rng(seed)
    teams = {"A": dict(enumerate([0, 1, 2, 0])), "B": {4: 1}, "Apart": {5: 0, 6: 7}}
    workers = SimpleNamespace(teams=teams, specs=dict.fromkeys(teams, vector_spec()))
    splitter = TeamSplitter(workers, lambda name: name != "Apart")
    assert (splitter.teams, splitter.learning_team) == ([0, 1, 2], 0)
    for _ in range(20):
        team = splitter.chosen_team = int(random.integers(3))
        batches, expected = {}, {}
        for name in random.choice(list(teams), 2).tolist():
            entries = []
            for stream in random.choice(list(teams[name]), random.integers(1, 6)).tolist():
                (key,) = agent_keys(0, stream, random.integers(-3, 3, 1))
                ending = "terminal" if random.random() < 0.3 else None
                entries.append((key, random.random(), teams[name][stream], ending))
            steps = batches[name] = make_steps(entries)
            expected[name] = steps.observations[0][~steps.ended].tolist()

        parted, actions = splitter.split(batches), {}
        assert sum(map(len, parted.values())) == sum(map(len, batches.values()))
        for side, steps in parted.items():
            if side != "Apart":  # each entry's reward tells its team
                assert set(steps.rewards == team) == {side in teams}
            seen = steps.observations[0][~steps.ended]
            actions[side] = Actions(seen, np.zeros((len(seen), 0), np.int64))
        assert {
            n: each.continuous.tolist() for n, each in splitter.merge(actions).items()
        } == expected


@pytest.mark.slow
def test_a_progress_lesson_does_not_count_the_opponents_steps(observed, caplog):
    criteria = {"behavior": "Nim", "measure": "progress", "threshold": 0.5}
    lessons = {"curriculum": [{"value": 1, "completion_criteria": criteria}, {"value": 2}]}
    settings = config("--areas 16", max_steps=2000, log_interval=20, self_play={})
    unity_rl.train(settings | {"environment_parameters": {"x": lessons}})
    numbers = logged_scalars(RUN / "Nim")["Environment/Lesson Number/x"]
    assert 1000 < min(step for step, number in numbers.items() if number) < 1036
    assert sum(map(len, observed)) == pytest.approx(2000, abs=16)
    # A game has one winner, and each move takes two stones on average.
    learned = read_summary(RUN)["behaviors"]["Nim"]
    assert 4 < learned["steps"] / learned["episodes"] < 6
    assert not turns(caplog)


@pytest.mark.slow
def test_elo_and_snapshots_survive_a_resume(monkeypatch, caplog):
    def wins(rating, opponent, final_reward):
        return elo_change(rating, opponent, 1)

    self_play = {"save_steps": 300, "team_change": 500, "play_against_latest_model_ratio": 0}
    settings = config(self_play=self_play | {"swap_steps": 20}, max_steps=750)
    with monkeypatch.context() as patch:
        patch.setattr("unity_rl.runner.self_play.elo_change", wins)
        elo = unity_rl.train(settings)["behaviors"]["Nim"]["elo"]
    before = latest("Nim").self_play
    assert before["elo"] == elo > 1210
    weights = [each["weights"] for each in before["snapshots"]]
    assert len({each.numpy().tobytes() for each in weights}) == 3

    monkeypatch.setattr("unity_rl.runner.self_play.elo_change", lambda *_: 0)
    assert unity_rl.train(settings, resume=True, max_steps=1100)["behaviors"]["Nim"]["elo"] == elo
    after = latest("Nim").self_play
    assert len(after["snapshots"]) == 4
    torch.testing.assert_close(after["snapshots"][:3], before["snapshots"], rtol=0, atol=0)
    assert turns(caplog) == [1, 0]  # the second turn went on where it had stopped

    plain = {key: value for key, value in settings.items() if key != "self_play"}
    assert "elo" not in unity_rl.train(plain, resume=True, max_steps=1200)["behaviors"]["Nim"]

    unity_rl.train(settings, run_id="new", initialize_from="x", max_steps=1)
    assert read_summary(Path("results/new"))["behaviors"]["Nim"]["elo"] == 1200


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [PPO, SAC | {"memory": {"size": 4, "sequence_length": 4}}])
def test_teams_take_turns_in_every_worker(algorithm, observed, caplog):
    evaluation = {"interval": 400, "episodes": 2}
    summary = unity_rl.train(
        config("--areas 8", num_envs=2, algorithm=algorithm, evaluation=evaluation)
    )
    assert turns(caplog) == [1, 0]
    assert summary["behaviors"]["Nim"]["updates"] > 0
    assert {worker for batch in observed for worker in batch.workers} == {0, 1}
    for batch in observed:  # no step spans a reset, which would fill the pile again
        piles = [each[0].argmax(axis=1) for each in (batch.observations, batch.next_observations)]
        assert (piles[1] < piles[0]).all()
    shipped = summary["behaviors"]["Nim"]["shipped"]
    assert (shipped["checkpoint"], shipped["actions"]) == (ranked(RUN / "Nim")[-1].name, "sampled")
    assert Path(summary["models"]["Nim"]).exists()


@pytest.mark.slow
def test_a_score_from_before_self_play_does_not_make_a_checkpoint_the_best():
    unity_rl.train(config(self_play=None, max_steps=300))
    assert "_return" in ranked(RUN / "Nim")[-1].name
    result = unity_rl.train(config(), resume=True)["behaviors"]["Nim"]
    name = f"checkpoint-{result['steps']}_elo{result['elo']:.5g}.pt"
    assert result["shipped"]["checkpoint"] == name
    assert [each.path.name for each in select_checkpoints(RUN, "best")] == [name]


@pytest.mark.slow
def test_two_behaviours_both_finish_and_each_saves_its_last_rating(caplog):
    first = {"max_steps": 80, "checkpoint_interval": 80, "algorithm": {"rollout_size": 64}}
    settings = config(
        "--asymmetric --areas 1",  # so the second team is heard from late
        per_behavior={"First": first, "Second": {"algorithm": SAC}},
        max_steps=180,
        self_play={"save_steps": 20, "team_change": 60, "swap_steps": 10},
    )
    results = unity_rl.train(settings)["behaviors"]
    assert {name: each["steps"] for name, each in results.items()} == {"First": 80, "Second": 180}
    assert turns(caplog)[-2:] == [0, 1]
    for name, result in results.items():
        assert result["updates"] > 0
        assert latest(name).self_play["elo"] == result["elo"] != 1200

    results = unity_rl.train(settings, resume=True, max_steps=190)["behaviors"]
    assert results["Second"]["steps"] == 190


@pytest.mark.slow
def test_a_team_beside_a_behaviour_without_self_play_learns_alone(cli):
    settings = {"self_play": None, "per_behavior": {"First": {"self_play": {}}}}
    Path("x.yaml").write_text(json.dumps(config("--asymmetric --areas 8", **settings)))
    status, output, errors = cli("train", "x.yaml")
    assert status == 0
    assert "self_play has met only team 0" in output + errors
    assert "'First' on team 0, 'Second' on team 1. Give" in output + errors
    assert all(each["updates"] for each in read_summary(RUN)["behaviors"].values())


def scripted(**settings):
    return config(algorithm=STILL, self_play=TURNS | {"team_change": 100}) | settings


def test_one_team_learns_and_is_warned_of_while_it_is_alone(scene, caplog):
    scene["A"] = Behavior(agents=1)
    summary = unity_rl.train(scripted(max_steps=510, algorithm=PPO))
    assert summary["behaviors"]["A"]["updates"]
    assert summary["behaviors"]["A"]["elo"] == 1200
    assert "met only team 0" in summary["unmet"][0]
    assert caplog.text.count("met only team 0") == 2  # early, and at the end
    assert not turns(caplog)


def test_a_team_that_comes_late_after_every_reset_gets_its_turns(scene, caplog, monkeypatch):
    monkeypatch.setattr("unity_rl.runner.self_play.EXCHANGES_TO_FIND_TEAMS", 20)
    scene["B"] = Behavior(team=1, arrives=60)
    summary = unity_rl.train(scripted(max_steps=600))
    assert turns(caplog)[:3] == [1, 0, 1]
    assert [each["steps"] for each in summary["behaviors"].values()] == [600, 600]
    assert caplog.text.count("met only team 0") == 1
    assert not summary["unmet"]


def test_a_resume_without_the_team_whose_turn_it_was_trains_the_other(scene, caplog, monkeypatch):
    monkeypatch.setattr("unity_rl.runner.self_play.EXCHANGES_TO_FIND_TEAMS", 20)
    monkeypatch.setattr("unity_rl.runner.episodes.ABSENT_EXCHANGES", 20)
    scene["B"] = Behavior(team=1)
    unity_rl.train(scripted(max_steps=60))
    assert turns(caplog) == [1]
    del scene["B"]
    summary = unity_rl.train(scripted(max_steps=400), resume=True)
    assert turns(caplog) == [1, 0]
    assert summary["behaviors"]["A"]["steps"] == 400


def test_a_team_that_leaves_in_its_turn_gives_the_turn_up(scene, caplog, monkeypatch):
    monkeypatch.setattr("unity_rl.runner.self_play.EXCHANGES_TO_FIND_TEAMS", 20)
    monkeypatch.setattr("unity_rl.runner.episodes.ABSENT_EXCHANGES", 20)
    scene["B"] = Behavior(team=1)
    monkeypatch.setattr(OpponentPool, "swap", lambda _: turns(caplog) and scene.pop("B", None))
    summary = unity_rl.train(scripted(max_steps=600))
    assert turns(caplog) == [1, 0]
    assert summary["behaviors"]["A"]["steps"] == 600


def test_a_lesson_ends_once_the_rating_passes_its_threshold(scene):
    scene |= {"A": Behavior(reward=lambda _: 1), "B": Behavior(team=1, reward=lambda _: -1)}
    lessons = curriculum(0, 1, measure="Elo", threshold=1250, min_lesson_length=0)
    turn = TURNS | {"team_change": 10_000, "play_against_latest_model_ratio": 0}
    limits = {"max_steps": 1000, "log_interval": 40, "per_behavior": {"B": {"max_steps": 4}}}
    unity_rl.train(scripted(environment_parameters=lessons, self_play=turn, **limits))
    scalars = logged_scalars(RUN / "A")
    ratings, numbers = scalars["Self-play/ELO"], scalars["Environment/Lesson Number/level"]
    assert set(numbers.values()) == {0, 1}
    assert all(ratings[step] > 1250 if n else ratings[step] < 1252 for step, n in numbers.items())


def test_an_elo_lesson_without_self_play_is_refused():
    lessons = curriculum(0, 1, measure="elo", threshold=1250)
    with pytest.raises(InputError, match="'A' has no rating without self_play"):
        unity_rl.train(config(environment_parameters=lessons, self_play=None))


def test_gymnasium_is_refused():
    with pytest.raises(InputError, match="Gymnasium has none"):
        unity_rl.train(config(env="gym:CartPole-v1"))
    assert not RUN.exists()


@pytest.mark.slow
def test_their_file_prints_elo_and_inference_leaves_the_pool_alone(cli):
    hyperparameters = {"batch_size": 64, "buffer_size": 128}
    nim = {"max_steps": 400, "summary_freq": 200, "hyperparameters": hyperparameters}
    Path("x.yaml").write_text(json.dumps({"behaviors": {"Nim": nim | {"self_play": TURNS}}}))
    status, output, errors = cli("train", "x.yaml", "--env", "standin:nim", "--run-id", "x")
    assert status == 0
    assert re.search(
        r"Nim\. Step: 400\. .* Training\. ELO: 1\d{3}\.\d{3}\. Time Left", output + errors
    )
    assert re.search(r"Elo 1\d{3}", output)
    assert 400 in logged_scalars(RUN / "Nim")["Self-play/ELO"]

    saved = {path: path.read_bytes() for path in RUN.glob("*/*.pt")}
    flags = "--env", "standin:nim", "--run-id", "x", "--resume", "--inference", "--max-steps", 400
    status, output, errors = cli("train", "x.yaml", *flags)
    assert status == 0
    assert "Not Training. Time Left" in output + errors
    assert saved == {path: path.read_bytes() for path in RUN.glob("*/*.pt")}


@pytest.mark.extended
def test_each_team_is_scored_against_an_opponent_that_means_something(cli):
    settings = config("--areas 32", max_steps=15_000, self_play={"save_steps": 2000})
    unity_rl.train(settings | {"algorithm": {"name": "ppo", "rollout_size": 512}})
    scores = unity_rl.evaluate(RUN, episodes=64)["behaviors"]["Nim"]
    assert (scores["episodes"], list(scores["teams"])) == (64, ["0", "1"])
    for team in scores["teams"].values():
        assert (team["opponent"], team["wins"] + team["losses"]) == ("random play", 32)
        assert team["mean_return"] == (team["wins"] - team["losses"]) / 32 > 0.3

    # Each team's 32 episodes are the same 32 games, seen from either side.
    both = unity_rl.evaluate(RUN, episodes=64, opponent="self")["behaviors"]["Nim"]["teams"]
    assert both["0"]["wins"] == pytest.approx(both["1"]["losses"], abs=6)

    unity_rl.train(settings, run_id="novice", max_steps=1)
    status, output, _ = cli("eval", "results/novice", "--opponent", RUN, "--episodes", 64)
    lost = re.findall(r"team \d against .*Nim.onnx: \d+ won, 0 drawn, (\d+) lost", output)
    assert (status, [int(each) > 20 for each in lost]) == (0, [True, True])


@pytest.mark.slow
def test_a_model_meets_the_other_behaviour_of_its_folder():
    unity_rl.train(config("--asymmetric --areas 4", max_steps=40, self_play={"team_change": 20}))
    scores = unity_rl.evaluate(RUN / "First.onnx", episodes=4)["behaviors"]
    assert (list(scores), scores["First"]["teams"]["0"]["opponent"]) == (["First"], "Second.onnx")
    (RUN / "Second.onnx").unlink()
    scores = unity_rl.evaluate(RUN / "First.onnx", episodes=4)["behaviors"]
    assert scores["First"]["teams"]["0"]["opponent"] == "random play"


@pytest.mark.slow
def test_a_team_keeps_its_turn_until_it_has_seen_its_games_end():
    result = unity_rl.train(config("--areas 16", max_steps=400, self_play={"team_change": 10}))
    assert result["behaviors"]["Nim"]["episodes"] >= 48
    assert result["behaviors"]["Nim"]["mean_return"] is not None


def test_a_team_of_two_behaviours_that_always_wins_gains_rating():
    pools = {name: make_pool(play_against_latest_model_ratio=1)[1] for name in "ABC"}
    trainers = {name: SimpleNamespace(opponents=pools[name], finished=False) for name in "ABC"}
    workers = SimpleNamespace(teams={"A": {0: 0}, "B": {1: 0}, "C": {2: 1}})
    self_play = SelfPlay(TeamSplitter(workers, lambda _: True), workers, trainers)
    win = Experience(1, None, [Episode(0, 0, 1, 0, 1, final_reward=1)])
    for exchange in range(10):
        self_play.record_games({"A": win, "B": win}, exchange)
    assert pools["C"].elo < 1191 < 1204 < min(pools["A"].elo, pools["B"].elo)

    # Both behaviours on both teams, as strikers and goalies are.
    workers.teams = {"A": {0: 0, 1: 1}, "B": {2: 0, 3: 1}}
    for each in pools.values():
        each.elo, each.settings = 1200, SelfPlaySettings(play_against_latest_model_ratio=0)
    pools["A"].swap()  # to a snapshot, while B plays its latest weights
    for exchange in range(10):
        self_play.record_games({"A": win, "B": win}, exchange)
    assert min(pools["A"].elo, pools["B"].elo) > 1204


def test_patience_is_refused():
    with pytest.raises(InputError, match=r"evaluation\.patience would end self_play"):
        unity_rl.check(config(evaluation={"interval": 100, "patience": 2}))
