"""``runs``, the tags and lessons of ``plot``, and ``report`` in a real browser."""

import csv
import dataclasses
import json
import re
import shutil
from pathlib import Path

import pytest
from scripted_pool import STILL, Behavior
from shared_files import ROOT

import unity_rl
from unity_rl import InputError
from unity_rl.viz.plotting import draw, read_run

THEIRS = ROOT / "tests" / "stored" / "mlagents"
CRITERIA = {"measure": "progress", "behavior": "A", "threshold": 0.5}
LESSONS = {"size": {"curriculum": [{"value": 1, "completion_criteria": CRITERIA}, {"value": 2}]}}


@pytest.fixture
def results(scene):
    """Three runs. Each episode of the last scores its lesson's value."""
    scene["A"] = Behavior(reward=lambda turn: turn.parameters.get("size", 5))
    for run_id, more in {
        "plain": {},
        "far": {"algorithm.gamma": 0.999},
        "lessons": {"environment_parameters": LESSONS},
    }.items():
        config = {"algorithm": STILL, "log_interval": 100, "seed": 0, "max_steps": 800}
        unity_rl.train(config, env="standin:nim", run_id=run_id, overrides=more)
    return Path("results")


def test_runs_lists_scores_and_only_the_settings_that_differ(results, cli):
    (results / "notes").mkdir()
    (results / "plain" / "summary.json").unlink()  # as after a kill
    far, lessons, plain = unity_rl.runs()["runs"]
    assert (far["score"], far["steps"], far["settings"]) == (5, 800, {"algorithm.gamma": 0.999})
    assert (lessons["score"], lessons["lessons"], plain["lessons"]) == (2, {"size": 1}, {})
    assert (plain["status"], plain["score"], plain["steps"]) == ("unfinished", 5, 800)
    header, *lines = cli("runs")[1].splitlines()
    assert header.split()[:4] == ["run", "behavior", "status", "score"]
    assert ["algorithm.gamma" in line for line in lines] == [True, False, False]
    assert ["environment_parameters.size" in line for line in lines] == [False, True, False]
    assert json.loads(cli("runs", "results/*a*", "--json")[1])["runs"][0] == far
    rows = list(csv.DictReader(cli("runs", "--csv")[1].splitlines()))
    assert [row["algorithm.gamma"] for row in rows] == ["0.999", "0.99", "0.99"]


def test_runs_of_mlagents_learn_are_listed_in_their_own_names():
    nim, ball = unity_rl.runs(THEIRS / "nim", THEIRS / "ppo_ball")["runs"]
    assert (nim["trainer"], nim["steps"], ball["steps"]) == ("mlagents-learn", 12_007, 50_001)
    assert [each["settings"]["hyperparameters.learning_rate"] for each in (nim, ball)] == [
        3e-3,
        1e-3,
    ]


def test_a_damaged_run_does_not_hide_the_others(results, caplog):
    (results / "far" / "summary.json").write_text('{"behaviors": {"A": 3}}')
    (results / "plain" / "configuration.yaml").write_text("{")
    assert [Path(each["run"]).name for each in unity_rl.runs()["runs"]] == ["lessons", "plain"]
    assert "far is left out" in caplog.text
    with pytest.raises(InputError, match="no run that has trained in nowhere"):
        unity_rl.runs("nowhere")


def test_a_name_is_no_formula_in_a_spreadsheet(scene, cli):
    scene["=1+1"] = scene.pop("A")._replace(reward=lambda turn: -1)
    unity_rl.train({"algorithm": STILL}, env="standin:nim", max_steps=100, progress=False)
    for command in ["runs"], ["eval", "results/run"]:
        row = next(csv.DictReader(cli(*command, "--csv")[1].splitlines()))
        assert (row["behavior"], row.get("score") or row["return"]) == ("'=1+1", "-1.0")


@pytest.mark.slow
def test_plot_takes_a_folder_and_any_tag_and_marks_lessons(results):
    assert unity_rl.plot(results, tags=["seconds"])["plot"] == str(results.absolute() / "plot.png")
    figure = draw(
        [read_run(results / "lessons", "steps")], "steps", 0, ["episode length", "Time/*"]
    )
    assert [each.get_title() for each in figure.axes] == ["A: Episode length", "A: Time/Seconds"]
    assert [(text.get_text(), text.get_position()[0]) for text in figure.axes[0].texts] == [
        ("lesson 1", 500)
    ]
    with pytest.raises(InputError, match=r"No curve has the tag 'speed'.*Time/Seconds"):
        unity_rl.plot(results, tags=["speed"])


@pytest.fixture
def browser(tmp_path):
    webdriver = pytest.importorskip("selenium.webdriver")
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs Chromium and its driver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in "headless", "no-sandbox", "no-proxy-server", "host-resolver-rules=MAP * ~NOTFOUND":
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def test_the_report_stands_alone_in_a_browser_and_names_stay_text(train_fake, run, browser):
    name = "<img/src=x/onerror=document.title='owned'></td><b>&amp;"
    train_fake(f"--camera --behavior {name}", max_steps=60)
    train_fake(run_id="other", max_steps=100)
    summary = json.loads((run / "summary.json").read_text())
    summary["warnings"] = [{"behavior": name, "kind": "no_reward", "message": f"'{name}' is odd"}]
    (run / "summary.json").write_text(json.dumps(summary))
    page = shutil.move(unity_rl.report()["report"], Path("moved.html").absolute())
    shutil.rmtree("results")
    assert "builds" not in Path(page).read_text("utf-8")

    browser.get(Path(page).as_uri())

    def texts(selector):
        return [each.text for each in browser.find_elements("css selector", selector)]

    assert browser.title == "Report on other, sac" and name in texts("#runs td")
    assert texts(".warning") == [f"sac: '{name}' is odd"] and "max_steps" in texts("#differing td")
    assert (
        browser.execute_script("return [...document.images].map(e => e.naturalWidth > 0)")
        == [True] * 2
    )
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    play = (
        "const v = document.querySelector('video'); v.play().then(() => arguments[0](v.videoWidth))"
    )
    assert browser.execute_async_script(play) >= 84


def test_a_report_needs_no_game(train_fake, build, run, caplog):
    train_fake("--camera", max_steps=60)
    build.unlink()
    page = Path(unity_rl.report(run)["report"]).read_text("utf-8")
    assert "There is no clip of sac" in page and "There is no clip" in caplog.text
    assert "clip of" not in Path(unity_rl.report(run, clip=False)["report"]).read_text("utf-8")


@pytest.mark.slow
def test_a_run_of_the_editor_gets_a_clip_only_from_a_game_that_is_named():
    game = "standin:camera"
    run = Path(unity_rl.train({"algorithm": STILL}, env=game, max_steps=16)["run"])
    path = run / "configuration.yaml"
    path.write_text(re.sub(r"(?m)^env: .*", "env: editor", path.read_text("utf-8")), "utf-8")
    assert "trained in the Editor" in Path(unity_rl.report(run)["report"]).read_text("utf-8")
    assert "<video" in Path(unity_rl.report(run, env=game)["report"]).read_text("utf-8")


def test_each_of_many_runs_has_a_colour_of_its_own(results):
    run = read_run(results / "plain", "steps")
    runs = [dataclasses.replace(run, path=Path(str(n)), game=str(n)) for n in range(12)]
    (legend,) = draw(runs, "steps", 0.6).legends
    assert len({line.get_color() for line in legend.get_lines()}) == 12
