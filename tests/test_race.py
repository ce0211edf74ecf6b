"""The arithmetic and the records of benchmarks/race.py. No trainer is run."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import race
import yaml
from comparisons import race_scoring as scoring
from comparisons.race_results import OURS, PEER, SCENES, Results, table, write_page
from shared_files import shared_file


def curve(*evaluations, seconds=10):
    """A tuple of means for each point."""
    return [
        {
            "step": 1000 * number,
            "seconds": seconds * number,
            "scores": [[mean, 1, n] for mean, n in zip(means, scoring.EPISODES, strict=False)],
        }
        for number, means in enumerate(evaluations, 1)
    ]


def results_of(scene, **curves):
    results = Results(Path("race.json"), 1800)
    for trainer, each in ((PEER, curves.get("peer", [])), (OURS, curves.get("ours", []))):
        results.runs += (
            {"scene": scene, "trainer": trainer, "seed": seed, "curve": points, "ended": "limit"}
            | {"final": points[-1]["scores"][-1], "matches": {}, "behavior": "A"}
            | {"machine": {"cpu": "Z80", "cores": 2}, "seconds_with_scoring": 600}
            for seed, points in enumerate(each)
        )
    results.save()
    return Results(results.path, 1)


def test_both_trainers_have_the_same_saves_played():
    theirs = scoring.steps_to_play([n * 1000 - 7 for n in range(1, 201)], 1000)
    ours = scoring.steps_to_play([n * 1000 + 5 for n in range(1, 201)], 1000)
    assert [step + 12 for step in theirs] == ours
    assert (ours[:3], ours[12:15], ours[-1]) == ([1005, 2005, 3005], [13005, 15005, 17005], 200005)


def test_only_models_near_the_target_are_played_in_full_and_luck_does_not_count():
    true = curve((0, 0, 0), (95, 80, 99), (85, 92, 88), (83, 91, 93), (99, 99, 99))
    points = [point | {"scores": point["scores"][:1]} for point in true]

    def play(chosen, count):
        for point in chosen:
            point["scores"] = true[points.index(point)]["scores"][:count]

    scoring.play_near(points, 90, play)
    assert [len(point["scores"]) for point in points] == [1, 2, 3, 3, 2]
    assert scoring.first_to_reach(points, 90)["step"] == 4000
    assert scoring.best_score(points) == 91
    assert scoring.mean_score(points[1]) == (95 * 20 + 80 * 100) / 120
    scoring.play_finalists(points, play)
    assert ([len(p["scores"]) for p in points], scoring.best_score(points)) == ([1, 2, 3, 3, 3], 99)


@pytest.mark.parametrize(
    ("targets", "played"),
    [([10], [0, 1, 2, 3, 7, 11, 15]), ([10, 50], [*range(8), 11, 15]), ([500], range(16))],
)
def test_models_are_played_until_each_target_is_reached_and_then_a_few_more(targets, played):
    points = [{"step": number, "scores": []} for number in range(16)]

    def play(chosen, count):
        for point in chosen:
            point["scores"] = [[10 * point["step"], 0, 100]] * max(count, len(point["scores"]))

    assert [point["step"] for point in scoring.play_until(points, targets, play)] == list(played)


def test_a_model_that_was_played_once_needs_the_next_to_agree():
    assert scoring.first_to_reach(curve((95,), (10,), (91,), (92,)), 90)["step"] == 3000
    assert scoring.first_to_reach(curve((10,), (95,)), 90) is None


def test_the_target_falls_to_the_best_of_the_peers_median_seed():
    curves = [curve((0,), (best, best + 5, best)) for best in (40, 95, 70)]
    assert [scoring.target_of(score, curves) for score in (60, 90, None)] == [60, 70, 70]
    assert [scoring.target_of(score, []) for score in (90, None)] == [90, None]


def test_a_run_is_safely_past_after_three_points_and_three_saves():
    returns = [(10, 95), (20, 80), (30, 91), (40, 92), (50, 93), (60, 91)]
    assert [scoring.is_safely_past(returns, 90, saves) for saves in (10, 11)] == [True, False]
    assert not scoring.is_safely_past(returns[:4], 90, 1)
    assert not scoring.is_safely_past([], 90, 1)


@pytest.mark.parametrize(
    ("scene", "peers", "ours"),
    [
        ("3dball", (90, 0), (60, 2000)),
        ("pushblock", (4.5, 0), (4.5, 2000)),
        ("foodcollector", None, (60, 2000)),
        ("sorter", None, None),
        ("soccertwos", None, None),
    ],
)
def test_ours_stops_early_only_with_the_peers_steps_and_past_its_best(scene, peers, ours):
    results = results_of(scene, peer=[curve((0,), (50, 50, 50)), curve((60, 60, 60))])
    runs = [(PEER, 0), (OURS, 0), (OURS, 2)]
    goals = [results.early_goal({"scene": scene, "trainer": t, "seed": s}) for t, s in runs]
    assert [goal and (goal.score, goal.steps) for goal in goals] == [peers, ours, None]


def test_each_point_gets_the_evaluations_that_it_lacks_in_their_order(monkeypatch):
    def evaluate(self, run, step, episodes, number):
        return {"score": step + number, "error": 1, "episodes": episodes}

    monkeypatch.setattr(race, "ProcessPoolExecutor", lambda **_: ThreadPoolExecutor())
    monkeypatch.setattr(race.Race, "_evaluate", evaluate)
    points = curve((7,), (), (7, 8, 9))
    for _ in range(2):  # the second time, nothing is missing
        race.Race(None, None, Path(), Path(), False)._play({}, points, 3)
        assert points == curve((7, 1001, 1002), (2000, 2001, 2002), (7, 8, 9))


def test_no_run_starts_on_a_busy_machine(monkeypatch):
    monkeypatch.setattr(race.psutil, "cpu_percent", lambda *_, **__: [3.0, 96.0])
    with pytest.raises(SystemExit, match="take 99% of a core"):
        race.Race(None, None, Path(), Path(), False).run("3dball", OURS, 0)


def test_the_table_gives_medians_and_ranges():
    low, past, short = (0,), (95, 95, 94), (50, 50, 50)
    results = results_of(
        "3dball",
        peer=[curve(low, past, seconds=30), curve(low, low, past, seconds=30), curve(low, short)],
        ours=[curve(past), curve(low, past), curve(low, low, low, past)],
    )
    assert table(results).splitlines()[2:4] == [
        "| 3DBall | 90 | `mlagents-learn` | 2 of 3 | 3 (2 to never) | 90 (60 to never) |  "
        "| 94.00 (50.00 to 94.00) |",
        "| 3DBall | 90 | `unity-rl` | 3 of 3 | 2 (1 to 4) | 20 (10 to 40) | 4.5 | 94.00 |",
    ]
    assert "at most 1,800 seconds, on Z80 with 2 cores" in table(results)


@pytest.mark.parametrize(
    ("best", "more"),
    [(89, []), (94, [["90", "0 of 1", "never", ""], ["90", "1 of 1", "30", ""]])],
)
def test_a_score_that_the_peer_missed_has_rows_too_if_ours_reached_it(best, more):
    results = results_of(
        "3dball", peer=[curve((2, 2, 2))], ours=[curve((1,), (3, 3, 3), (best,) * 3)]
    )
    rows = [line.split(" | ") for line in table(results).splitlines() if "| 3DBall" in line]
    assert [[row[1], row[3], row[5], row[6]] for row in rows] == [
        ["2\\*", "1 of 1", "10", ""],
        ["2\\*", "1 of 1", "20", "0.5"],
        *more,
    ]


@pytest.mark.slow
def test_the_page_is_rewritten_only_between_its_marks():
    results = results_of("soccertwos", peer=[curve((0.5, 0.5, 0.4))] * 3, ours=[curve((0.1,))] * 3)
    results.runs += [run | {"scene": "3dball"} for run in results.runs]  # which needs five seeds
    results.of("soccertwos", OURS)[0]["matches"]["unity"] = {"wins": 50, "draws": 20, "losses": 130}
    (page := Path("page.md")).write_text("Before\n<!-- race -->\nOld\n<!-- end -->\nAfter\n")
    write_page(results, page)
    text = page.read_text(encoding="utf-8")
    assert (text[:7], "Old" in text, text[-6:]) == ("Before\n", False, "After\n")
    assert "| 0.4\\* | `unity-rl` | 0 of 3 | never | never |" in text
    assert "| 3DBall |" not in text and "raced in full:** 3DBall, GridWorld," in text
    assert "against Unity's model, `unity-rl` won 25 and drew 10 of 100" in text
    assert Path("images/race.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "started"),
    [
        ("", [(OURS, 1), (PEER, 2), (OURS, 2)]),
        ("--budget 9", []),
        ("--trainers unity-rl --forget", [(OURS, 0), (OURS, 1), (OURS, 2)]),
    ],
)
def test_only_missing_runs_that_fit_the_budget_are_started(flags, started, monkeypatch):
    results_of("3dball", peer=[curve((1,))] * 2, ours=[curve((1,))])
    Path("configs_official").mkdir()
    runs = []
    monkeypatch.setattr(race.Race, "run", lambda self, name, *run: runs.append(run))
    command = f"race 3DBall --seeds 0 1 2 --results race.json --unity . --peers . {flags}"
    monkeypatch.setattr(sys, "argv", command.split())
    with pytest.raises(SystemExit):
        race.main()
    assert runs == started
    assert len(Results(Path("race.json"), 1).of("3dball", PEER)) == 2


def test_unitys_files_change_only_in_how_they_save():
    unity = shared_file("unity")
    for name in (name for name, scene in SCENES.items() if scene.config):
        config = race.Race(None, None, unity, None, False).config(name)
        original = yaml.safe_load((unity / "configs_official" / SCENES[name].config).read_bytes())
        for each in (*config["behaviors"].values(), *original["behaviors"].values()):
            each |= {"checkpoint_interval": None, "keep_checkpoints": None}
        assert config == original
