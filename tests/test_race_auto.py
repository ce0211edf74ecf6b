"""The arithmetic of benchmarks/race_auto.py. No trainer is run."""

import sys
from pathlib import Path

import pytest
import race_auto
from comparisons.auto_results import AUTO, HELD, PACE, Comparison
from comparisons.race_results import PEER, Results


def runs(scene, trainer, seconds, *means, seeds=5, **more):
    """Each mean is that of a save, and they are so many seconds and 10,000 steps apart."""
    curve = [
        {"step": 10_000 * number, "seconds": seconds * number, "scores": [[mean, 1, 100]] * 3}
        for number, mean in enumerate(means, 1)
    ]
    run = {"scene": scene, "trainer": trainer, "curve": curve, "final": [means[-1], 1, 100]}
    return [run | more | {"seed": seed} for seed in range(seeds)]


def comparison(theirs, ours):
    made = Comparison(Results(Path("auto.json"), 1), Results(Path("race.json"), 1))
    made.recorded.runs, made.results.runs = theirs, ours
    return made


def rows(table):
    return [line.strip("| ").split(" | ") for line in table.splitlines()[2:] if "|" in line]


@pytest.mark.parametrize(("pace", "theirs", "ratio"), [(20, "60", "15.0"), (80, "240", "60.0")])
def test_the_peers_seconds_are_scaled_to_the_machine_of_our_runs(pace, theirs, ratio):
    made = comparison(
        runs("3dball", PEER, 40, 0, 50, 95),
        runs("3dball", PACE, pace, 0, seeds=1) + runs("3dball", AUTO, 2, 0, 99),
    )
    for _ in range(2):  # the record stays as it is
        assert rows(made.times()) == [
            ["3DBall", "90", theirs, "4", ratio, "95.00", "99.00", "15 s"]
        ]
    assert "unscaled, the first mean is 30.0." in made.times()


def test_steps_include_those_of_random_play_and_a_scene_needs_all_its_seeds():
    made = comparison(
        runs("3dball", PEER, 1, 0, 0, 95) + runs("pushblock", PEER, 1, 5),
        runs("3dball", HELD, 1, 95, random_steps=2000) + runs("pushblock", HELD, 1, 5, seeds=4),
    )
    assert rows(made.steps()) == [["3DBall", "90", "30", "12", "2.5"]]


def test_the_mean_takes_a_scenes_lower_ratio_and_names_the_scenes_that_were_missed():
    theirs = {"3dball": (0, 0, 0, 50), "pushblock": (5,), "foodcollector": (0,) * 7 + (70,)}
    ours = {"3dball": (60, 95), "pushblock": (1,), "foodcollector": (80,)}
    theirs["sorter"], ours["sorter"] = (-1.2,) * 31 + (-1,), (-1,)
    made = comparison(
        [run for scene, means in theirs.items() for run in runs(scene, PEER, 1, *means)],
        [r for scene, means in ours.items() for r in runs(scene, HELD, 1, *means, random_steps=0)],
    )
    text = made.steps()
    assert [(row[1], row[-1]) for row in rows(text)] == [
        ("50\\*", "4.0"),
        ("90", "Over 2.0"),
        ("4.5", "never"),
        ("-1\\*", "32.0"),
        ("70\\*", "8.0"),
    ]
    assert "mean of the ratios is 4.0** over 2 of Unity's scenes, and the lowest is 2.0" in text
    assert "It is 8.0 over those that were left out of tuning" in text
    assert "marked § as well, it is 8.0." in text
    assert "No mean counts PushBlock, where `auto` missed the target" in text


@pytest.mark.parametrize(("flags", "started"), [("", [(PACE, 0), (AUTO, 3)]), ("--budget 0", [])])
def test_no_run_starts_after_the_budget(flags, started, monkeypatch):
    Path("configs_official").mkdir()
    calls = []
    monkeypatch.setattr(race_auto.AutoRace, "run", lambda self, name, *run: calls.append(run))
    command = f"race_auto Sorter --seeds 3 --results auto.json --unity . --peers . {flags}"
    monkeypatch.setattr(sys, "argv", command.split())
    race_auto.main()
    assert calls == started


def test_nothing_is_forgotten_without_unitys_files(monkeypatch, capsys):
    comparison([], runs("3dball", AUTO, 1, 95)).results.save()
    monkeypatch.setattr(sys, "argv", ["race_auto", "--forget", "--results=auto.json", "--unity=."])
    with pytest.raises(SystemExit):
        race_auto.main()
    assert "has no configs_official" in capsys.readouterr().err
    assert len(Results(Path("auto.json"), 1).runs) == 5
