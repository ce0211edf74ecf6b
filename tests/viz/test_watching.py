"""Evaluation during training, TensorBoard, videos, windows and plots."""

import base64
import json
import random
import re
import shutil
import struct
import warnings

import av
import gymnasium
import numpy as np
import pytest
from conftest import FAKE_PLAYER
from PIL import Image
from probes import Probe
from scripted_pool import ScriptedPool, config
from shared_files import shared_file
from support import TINY, TINY_FLAGS, logged_scalars, player_notes, read_summary, train_pendulum

import unity_rl
from unity_rl.envs.pictures import PICTURES
from unity_rl.runner import callbacks
from unity_rl.runner.metrics import describe_time
from unity_rl.settings.loading import load_settings
from unity_rl.settings.run import EngineSettings
from unity_rl.storage.events import EventLog, read_events, read_scalars
from unity_rl.storage.folder import RunFolder
from unity_rl.unity import codec, protocol
from unity_rl.unity.side_channels import read_statistics
from unity_rl.viz import plotting, rendering
from unity_rl.viz.outputs import Frame, Video
from unity_rl.viz.rendering import sensor_picture


@pytest.fixture
def screen(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("DISPLAY", ":unused")


def video_frames(path):
    with av.open(path) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def test_evaluation_has_its_own_player_and_leaves_trainings_episodes_whole(train_fake, run):
    evaluation = {"interval": 60, "episodes": 4}
    summary = train_fake("--reward 0.5", {"evaluation": evaluation, "log_interval": 10**6})
    result, scalars = summary["behaviors"]["Fake"], logged_scalars(run / "Fake")
    assert (result["steps"], result["episodes"], result["evaluation_return"]) == (200, 20, 5)
    assert scalars["Evaluation/Mean Return"] == {60: 5, 120: 5, 180: 5}
    assert scalars["Evaluation/Best Return"].keys() == scalars["Evaluation/Mean Value"].keys()
    assert (run / "Fake" / "checkpoint-180_eval5.pt").is_file()
    assert (run / "run_logs" / "evaluation" / "Player-0.log").is_file()


@pytest.mark.extended
@pytest.mark.parametrize("name", ["sac", "ppo", "ddpg", "cacla", "dqn"])
def test_the_mean_value_is_in_the_scenes_own_rewards(name, tmp_path):
    def make():
        space = gymnasium.spaces.Discrete(2) if name == "dqn" else None
        return Probe(lambda state, action: (0, 50.0, True, False), action_space=space)

    gymnasium.register(f"Fifty{name}-v0", make)
    settings = {"algorithm.hidden_sizes": [16], "algorithm.batch_size": 32, "algorithm.gamma": 0.5}
    settings |= {"algorithm.rollout_size": 64} if name == "ppo" else {"algorithm.warmup.steps": 0}
    settings |= {"evaluation.interval": 2000, "algorithm.learning_rate": 0.01}
    unity_rl.train(name, env=f"gym:Fifty{name}-v0", max_steps=2000, seed=0, overrides=settings)
    scalars = logged_scalars(tmp_path / "results" / name / f"Fifty{name}-v0")
    assert scalars["Evaluation/Mean Value"][2000] == pytest.approx(50, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stopping", "status", "evaluations"),
    [
        ({"target_return": 4}, "solved", 3),
        ({"patience": 2}, "finished", 7),
        ({"patience": 2, "min_improvement": 1}, "finished", 5),
    ],
)
def test_a_run_stops_on_a_target_or_a_plateau(stopping, status, evaluations, run, monkeypatch):
    scores, describe = iter([1, 3, 4.5, 2, 5, 5, 1, 99]), callbacks.describe
    monkeypatch.setattr(
        "unity_rl.runner.callbacks.describe",
        lambda played: describe(played) | {"mean_return": next(scores)},
    )
    evaluation = {"interval": 20, "episodes": 1, "max_episode_steps": 3} | stopping
    train_pendulum(overrides=TINY | {"evaluation": evaluation}, max_steps=40)
    summary = unity_rl.train("sac", resume=True, max_steps=1000)
    assert summary["status"] == status
    assert summary["behaviors"]["Pendulum-v1"]["steps"] == 20 * evaluations
    assert set(logged_scalars(run / "Pendulum-v1")["Evaluation/Episode Length"].values()) == {3}


def test_the_scenes_statistics_and_histograms_reach_tensorboard(train_fake, run):
    train_fake("--statistics --branches 3", {"log_interval": 100, "histograms": True})
    scalars = logged_scalars(run / "Fake")  # each point covers 25 of the player's steps
    assert [scalars[tag][200] for tag in ("Mean", "Latest", "Sum")] == [37, 49, 37 * 25]
    (path,) = run.glob("Fake/events.*")
    values = [value for event in read_events(path) for value in event.summary.value]
    histograms = {value.tag: value.histo for value in values if value.HasField("histo")}
    assert (histograms["Histogram_hist"].min, histograms["Histogram_hist"].num) == (25, 25)
    assert (histograms["Actions/Branch 0"].min, histograms["Actions/Branch 0"].max) == (0, 2)
    assert {"Actions/Continuous 1", "Policy/Values", "Weights/actor.head.bias"} <= histograms.keys()


def test_recorded_statistics_read_as_the_official_client_read_them():
    kinds, count = ["mean", "latest", "sum", "histogram"], 0
    for line in shared_file("wire/both.jsonl").read_text().splitlines():
        row = json.loads(line)
        message = codec.Envelope.FromString(base64.b64decode(row["player"]))
        found = {}
        for name, value, kind in read_statistics(message.unity_output.rl_output.side_channel):
            found.setdefault(name, []).append([pytest.approx(value), kinds.index(kind)])
            count += 1
        assert found == row.get("stats", {})
    assert count


def test_malformed_statistics_are_skipped():
    channel = bytes.fromhex("b7f7d8a1c8cef950b78bd3e165a78520")
    good = channel + struct.pack("<ii1sfi", 13, 1, b"A", 2.5, 2)
    assert read_statistics(bytes(16) + struct.pack("<i", 2) + b"hi" + good) == [("A", 2.5, "sum")]
    generator = random.Random(0)
    for _ in range(2000):
        frame = bytearray(good)
        frame[generator.randrange(16, len(frame))] = generator.randrange(256)
        assert read_statistics(good + frame[: generator.randrange(10, 50)])[0] == ("A", 2.5, "sum")


def test_no_statistic_of_the_scene_vanishes(scene, monkeypatch, tmp_path, caplog):
    reported = [(f"Level/{number}", number, "mean") for number in range(1500)]
    reported += [("Hits", 1, "sum"), ("Hits", 3, "mean"), ("Time/Seconds", -1, "latest")]
    reported += [("Ratio", np.nan, "mean"), ("Ratio", 2, "mean")]
    monkeypatch.setattr(ScriptedPool, "take_statistics", lambda _: reported)
    unity_rl.train(config(max_steps=8, log_interval=8))
    scalars = {tag: each[8] for tag, each in logged_scalars(tmp_path / "results/x/A").items()}
    assert [scalars[f"Level/{number}"] for number in range(1500)] == list(range(1500))
    tags = "Hits", "Hits (mean)", "Time/Seconds (latest)", "Ratio"
    assert [scalars[tag] for tag in tags] == [2, 3, -1, 2]  # Hits is summed over two exchanges
    assert caplog.text.count("gave StatsRecorder nan for 'Ratio'") == 1


def test_event_files_are_those_that_tensorboardx_writes(tmp_path):
    from tensorboardX.record_writer import RecordWriter

    EventLog(RunFolder(tmp_path), tmp_path, 0).write(5, {"A b": 1.5})
    (path,) = tmp_path.iterdir()
    writer = RecordWriter(str(tmp_path / "theirs"))
    for event in read_events(path):
        writer.write(event.SerializeToString())
    writer.close()
    assert path.read_bytes() == (tmp_path / "theirs").read_bytes()
    path.write_bytes(path.read_bytes() * 2 + path.read_bytes()[:30])
    assert [point[:2] for point in read_scalars(tmp_path)["A b"]] == [(5, 1.5)]


def test_one_line_says_where_the_time_went(cli, build, run):
    options = ["--max-steps", 80, *TINY_FLAGS, "--env-args", "--sleep", 0.05]
    errors = cli("train", "sac", "--env", build, *options)[2]
    assert re.search(r"Time spent: \d+% waiting for the game, .*\d+% learning", errors)
    assert read_summary(run)["time"].keys() >= {"players", "bridge", "policy", "learning"}
    seconds = {"players": 1, "bridge": 0, "policy": 1, "learning": 8, "saving": 0}
    assert describe_time(seconds, load_settings("sac")) == (
        "Time spent: 10% waiting for the game, 0% passing observations and actions, "
        "10% choosing actions, 80% learning. To go faster, raise "
        "algorithm.steps_per_update or lower algorithm.hidden_sizes."
    )
    assert "--num-envs" in describe_time(seconds | {"players": 9}, load_settings("reacher"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["out/a b é.mp4", "a.GIF"])
def test_a_gymnasium_video_holds_the_frames_that_the_pngs_do(name, cli, run, tmp_path):
    train_pendulum()
    options = ["--episodes", 2, "--set", "max_episode_steps=6", "--frames", "frames"]
    assert cli("eval", run, "--video", name, *options)[0] == 0
    pictures = sorted(tmp_path.glob("frames/*/*"))
    expected = [f"episode-00{e}/step-0000{s}.png" for e in (1, 2) for s in range(6)]
    assert [path.relative_to(tmp_path / "frames").as_posix() for path in pictures] == expected
    for frame, path in zip(video_frames(tmp_path / name), pictures, strict=True):
        assert np.abs(frame - np.asarray(Image.open(path), float)).mean() < 3
    assert "already holds frames" in cli("eval", run, *options)[2]


def film(path, count, rate, size=(4, 4)):
    video = Video(path)
    for step in range(count):
        video.add(Frame(1, step, np.full((*size, 3), step % 256, np.uint8), rate))
    video.close()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.gif", "a.mp4"])
@pytest.mark.parametrize("rate", [0.5, 29.97, 60, 125, 1000])
def test_a_video_plays_at_the_games_own_speed(name, rate, tmp_path):
    count = round(2 * rate)
    film(tmp_path / name, count, rate)
    with av.open(name) as video:
        seconds = [packet.duration * packet.time_base for packet in video.demux() if packet.size]
    assert sum(seconds) == pytest.approx(count / rate, abs=0.02)
    assert min(seconds) >= (0.0199 if name == "a.gif" else 0.004)  # or players slow it down


@pytest.mark.parametrize("name", ["a.gif", "a.mp4"])
@pytest.mark.parametrize(("size", "filmed"), [((1, 3), (2, 4)), ((2, 70_000), (2, 8192))])
def test_a_video_of_any_size(name, size, filmed, tmp_path):
    film(tmp_path / name, 1, 30, size)
    assert [frame.shape[:2] for frame in video_frames(tmp_path / name)] == [filmed]


def test_a_video_with_no_frames_leaves_the_earlier_one(tmp_path):
    (tmp_path / "a.mp4").write_text("earlier")
    film(tmp_path / "a.mp4", 0, 30)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.slow
def test_a_render_fps_of_any_type_of_number_and_no_other(cli, run, monkeypatch):
    train_pendulum()
    metadata = gymnasium.make("Pendulum-v1").unwrapped.metadata
    options = "--video", "a.gif", "--episodes", 1, "--set", "max_episode_steps=2"
    for rate, status in [(np.float32(125), 0), (np.inf, 2), (-1, 2), ("fast", 2)]:
        monkeypatch.setitem(metadata, "render_fps", rate)
        found, _, errors = cli("eval", run, *options)
        assert (found, "The render_fps in" in errors) == (status, bool(status))


@pytest.mark.slow
def test_a_render_of_floats_is_not_black(run, monkeypatch):
    train_pendulum()
    pendulum = type(gymnasium.make("Pendulum-v1").unwrapped)
    monkeypatch.setattr(pendulum, "render", lambda _: np.full((4, 4, 3), 0.2))
    with warnings.catch_warnings(action="ignore"):  # Gymnasium's checker remarks on the type
        unity_rl.evaluate(run, episodes=1, frames="out", overrides={"max_episode_steps": 2})
    assert Image.open("out/episode-001/step-00000.png").getpixel((0, 0)) == (51, 51, 51)


def test_a_camera_sensor_is_filmed_and_a_blind_build_says_so(train_fake, run, tmp_path):
    train_fake("--camera", {"engine.graphics": False})
    unity_rl.evaluate(run, episodes=4, video="a.mp4")
    frames = video_frames(tmp_path / "a.mp4")
    assert (len(frames), frames[0].shape) == (11, (336, 336, 3))
    assert np.abs(frames[5] - 128.0).max() <= 3

    train_fake(force=True)
    with pytest.raises(unity_rl.InputError, match="no camera sensor"):
        unity_rl.evaluate(run, video="a.mp4")
    assert len(video_frames(tmp_path / "a.mp4")) == 11
    assert not list(tmp_path.glob("*.partial"))


def test_sensors_of_any_depth_become_pictures():
    stack = np.arange(6, dtype=np.uint8)[:, None, None].repeat(2, 2)
    assert sensor_picture(stack).shape == (128, 256, 3)
    assert sensor_picture(stack)[0, 0].tolist() == [3, 4, 5]
    assert sensor_picture(np.array([0.2, np.nan])[:, None, None])[0, 0].tolist() == [51] * 3


def test_the_drawing_of_reacher_shows_a_touched_goal():
    hanging = np.zeros((1, 33))
    hanging[0, [1, 14, 3, 16]] = -4, -10, 1, 1
    green = []
    for goal in [(0, -11, 0), (0, -1, 8)]:
        hanging[0, 26:29] = goal
        green.append((PICTURES["Reacher"][0](hanging) == (70, 190, 110)).all(axis=2).any())
    assert green == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("env", ["standin:3dball", "gym:Pendulum-v1"])
def test_a_window_shows_frames_until_it_is_closed(env, screen, run, monkeypatch, caplog):
    import pygame

    shown = []

    def flip():
        shown.append(pygame.surfarray.array3d(pygame.display.get_surface()))
        if len(shown) == 3:
            pygame.event.post(pygame.event.Event(pygame.QUIT))

    train_pendulum(env=env, num_envs=1)
    monkeypatch.setattr(pygame.display, "flip", flip)
    result = unity_rl.evaluate(run, render=True)
    assert (result["behaviors"], result["complete"]) == ({}, False)
    assert "The window was closed" in caplog.text
    assert len(shown) == 3
    assert (shown[0] != shown[2]).any()


def test_render_runs_a_build_with_graphics_at_normal_speed(train_fake, run, screen, monkeypatch):
    train_fake()
    monkeypatch.setattr("tempfile.mkdtemp", lambda prefix: run / "run_logs")
    monkeypatch.setattr("shutil.rmtree", lambda *_, **__: None)
    closing = ["--fail", "quit", "--at", "15"]
    assert (
        unity_rl.evaluate(run, render=True, env_args=closing)["behaviors"]["Fake"]["episodes"] == 4
    )
    facts, _ = player_notes(run)
    engine = EngineSettings(
        time_scale=1, width=1280, height=720, capture_frame_rate=0, target_frame_rate=60
    )
    assert facts["side_channel"] == protocol.engine_side_channel(engine).hex()
    assert "-nographics" not in facts["arguments"]

    monkeypatch.setattr(rendering, "has_display", lambda: False)
    with pytest.raises(unity_rl.InputError, match="`video"):
        unity_rl.evaluate(run, render=True)


def test_smoothing_does_not_lag():
    assert plotting.smoothed(np.array([4.0, 1, 2, 10]), 0.5).tolist() == [4, 2, 3.75, 10]
    ramp = np.linspace(1, 37, 50)
    assert plotting.smoothed(ramp, 0.9) == pytest.approx(ramp)
    noise = np.random.default_rng(0).normal(size=200)
    assert plotting.smoothed(noise, 0) == pytest.approx(noise)
    assert plotting.smoothed(noise, 0.6)[100] == pytest.approx(
        np.average(noise, weights=0.6 ** abs(np.arange(200) - 100))
    )


@pytest.mark.parametrize(("has_ended", "last_median"), [(False, 5), (True, 4)])
def test_seeds_by_hand(has_ended, last_median):
    three = [
        tuple(map(np.array, c)) for c in [([0, 2], [0, 2]), ([0, 1], [4, 4]), ([1, 2], [9, 8])]
    ]
    x, lowest, median, highest = plotting.across_seeds(three, [has_ended] * 3)
    assert [each.tolist() for each in (x, lowest, median, highest)] == [
        *([0, 1, 2], [0, 1, 2], [2, 4, last_median], [4, 9, 8])
    ]


def legend(*runs):
    figure = plotting.draw([plotting.read_run(run, "steps") for run in runs], "steps", 0.6)
    return [text.get_text().partition(" (")[0] for text in figure.legends[0].get_texts()]


def test_plot_takes_only_runs_of_one_build_for_seeds(train_fake, build, tmp_path, caplog, program):
    caplog.set_level("INFO", "unity_rl")
    a, b, c = (tmp_path / "results" / name for name in "abc")
    for seed, run in enumerate((a, b, c)):
        if run == c:
            program(build.with_suffix(""), shutil.copy(FAKE_PLAYER, tmp_path / "rebuilt.py"))
        train_fake(run_id=run.name, seed=seed, max_steps=80)
    assert legend(a, b, c, a) == ["a, b", "c"]
    assert "a, c have the same settings" in caplog.text

    copy = shutil.copytree(c, tmp_path / "copies" / "c")
    settings = copy / "configuration.yaml"
    settings.write_text(settings.read_text().replace("parameters: {}", "parameters: {x: 1}"))
    assert legend(c, copy) == ["results/c", "copies/c"]

    for unfinished in (b, c):
        (unfinished / "summary.json").unlink()
    assert legend(a, b, c) == ["a, b", "c"]
    for older in (a, c):
        (older / "summary.json").write_text('{"status": "finished"}')
    assert legend(a, b, c) == ["a", "b", "c"]


@pytest.mark.slow
def test_plot_groups_seeds_and_draws_what_was_logged(cli, tmp_path):
    settings = TINY | {"max_episode_steps": 10, "log_interval": 40}
    for name, seed, more in [("a", 1, {}), ("b", 2, {}), ("$c_", 1, {"algorithm.tau": 0.5})]:
        train_pendulum(run_id=name, seed=seed, overrides=settings | more, max_steps=120)
    runs = [tmp_path / "results" / name for name in ("a", "b", "$c_")]
    figure = plotting.draw([plotting.read_run(run, "steps") for run in runs], "steps", 0.6)
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert labels == ["a, b (median and range of 2 seeds)", "$c_"]
    titles = [axes.get_title().removeprefix("Pendulum-v1: ") for axes in figure.axes]
    assert titles == ["Return", "Episode length", "Policy Loss", "Q1 Loss", "Q2 Loss"]
    logged = logged_scalars(runs[0] / "Pendulum-v1")["Environment/Cumulative Reward"]
    assert dict(figure.axes[0].lines[0].get_xydata()) == logged
    *_, thin, bold = figure.axes[0].lines
    assert bold.get_xydata()[-1] == pytest.approx(thin.get_xydata()[-1])

    assert cli("plot", "results/*", "--against", "time", "--out", "new/all.svg")[0] == 0
    assert "Seconds" in (tmp_path / "new" / "all.svg").read_text(encoding="utf-8")
    assert cli("plot", runs[0])[1] == f"{runs[0] / 'plot.png'}\n"
    assert Image.open(runs[0] / "plot.png").width > 1000
    assert cli("plot", runs[0], "--out", "a.docx")[0] == 2


@pytest.mark.parametrize(
    ("name", "env", "settings", "tag", "level"),
    [
        ("ddpg", "Pendulum-v1", {"noise.sigma": 0.25}, "Policy/Noise", 0.25),
        (
            "dqn",
            "CartPole-v1",
            {"exploration": {"end": 0, "steps": 160}},
            "Policy/Exploration",
            0.5,
        ),
    ],
)
def test_the_level_of_exploration_reaches_tensorboard(name, env, settings, tag, level, tmp_path):
    overrides = {f"algorithm.{key}": value for key, value in settings.items()}
    unity_rl.train(name, env=f"gym:{env}", max_steps=100, overrides=overrides)
    assert logged_scalars(tmp_path / "results" / name / env)[tag] == {100: level}
