"""Environment parameters, curricula and side channels."""

import itertools
import struct
import uuid

import pytest
import scripted_pool
from support import logged_scalars, parameters_told

import unity_rl
from unity_rl import InputError, RunError
from unity_rl.adapters import Pool
from unity_rl.runner.curriculum import Curriculum, RecentStatistic
from unity_rl.settings.loading import load_settings
from unity_rl.types import Statistic
from unity_rl.unity.side_channels import SideChannelRouter, split_frames

# isort: split
from mlagents_envs.side_channel import OutgoingMessage, SideChannel
from mlagents_envs.side_channel.float_properties_channel import FloatPropertiesChannel
from mlagents_envs.side_channel.raw_bytes_channel import RawBytesChannel


def sampler(kind, **parameters):
    return {"sampler_type": kind, "sampler_parameters": parameters}


def lessons(*thresholds, **criteria):
    curriculum = [
        {"value": n + 1, "completion_criteria": {"behavior": "Fake", "threshold": each} | criteria}
        for n, each in enumerate(thresholds)
    ]
    return {"curriculum": [*curriculum, {"value": len(thresholds) + 1}]}


def constants(run, worker=0):
    return [
        (step, reset, struct.unpack("<if", rest)[1])
        for step, reset, _, rest in parameters_told(run, worker)
    ]


def curriculum_of(**parameters):
    return Curriculum(load_settings({"environment_parameters": parameters}).environment_parameters)


def test_every_kind_is_sent_with_the_first_reset(train_fake, run):
    parameters = {
        "a": "2.5",
        "b": sampler("uniform", min_value=1, max_value=3),
        "c": sampler("gaussian", mean=4, st_dev=0.5, seed=9),
        "d": sampler("multirangeuniform", intervals=[[1, 2], [5, 6]]),
    }
    train_fake("", {"environment_parameters": parameters}, num_envs=2, seed=100)
    assert parameters_told(run, 1) == [
        (-1, True, "a", struct.pack("<if", 0, 2.5)),
        (-1, True, "b", struct.pack("<iiiff", 1, 102, 0, 1, 3)),
        (-1, True, "c", struct.pack("<iiiff", 1, 9, 1, 4, 0.5)),
        (-1, True, "d", struct.pack("<iiii4f", 1, 104, 2, 4, 1, 2, 5, 6)),
    ]


def test_the_first_reset_of_a_resume_carries_the_lesson_reached(train_fake, run):
    overrides = {"environment_parameters.x": lessons(0.2, 0.6, measure="progress")}
    # The player fails at 40%, and may not start again.
    with pytest.raises(RunError):
        train_fake("--fail exit --at 40", overrides | {"max_restarts": 0}, max_steps=400)
    assert constants(run) == [(-1, True, 1), (21, False, 2)]
    unity_rl.train("sac", resume=True, env_args=[])
    assert constants(run) == [(-1, True, 2), (21, False, 3)]
    assert logged_scalars(run / "Fake")["Environment/Lesson Number/x"] == {160: 1, 400: 2}


def test_a_relaunched_player_and_evaluation_get_the_present_lesson(train_fake, run):
    overrides = {
        "environment_parameters.x": lessons(5, 50, require_reset=True, signal_smoothing=False),
        "evaluation": {"interval": 200, "episodes": 1},
    }
    summary = train_fake("--reward 1 --fail exit --at 30 --launches 1", overrides)
    assert summary["restarts"] == 1
    assert constants(run) == [(-1, True, 2)]
    evaluation = (run / "run_logs/evaluation/Player-0.jsonl").read_text()
    assert struct.pack("<cif", b"x", 0, 2).hex() in evaluation


def test_a_lesson_can_reset_the_players(train_fake, run):
    overrides = {"environment_parameters.x": lessons(5, require_reset=True)}
    train_fake("--reward 1", overrides)
    assert constants(run) == [(-1, True, 1), (11, True, 2)]


@pytest.mark.slow
def test_eval_plays_the_lesson_that_training_reached():
    # Only a goal as large as the second always holds the hand.
    criteria = {"behavior": "Reacher", "measure": "progress"}
    curriculum = [
        {"value": 0.1, "completion_criteria": criteria | {"threshold": 0.5}},
        {"value": 100, "completion_criteria": criteria | {"threshold": 1}},
        {"value": 0.1},
    ]
    overrides = {"environment_parameters.goal_size.curriculum": curriculum}
    run = unity_rl.train("reacher", max_steps=100, overrides=overrides)["run"]
    scores = unity_rl.evaluate(run, overrides={"max_episode_steps": 10})["behaviors"]["Reacher"]
    assert scores["min_return"] == pytest.approx(0.4)


def test_a_reward_lesson_needs_enough_episodes_and_a_mean_above_its_threshold():
    curriculum = curriculum_of(x=lessons(1, 1, min_lesson_length=3, signal_smoothing=False))
    for returns, lesson in [([9, 1], 0), ([-7], 0), ([9], 0), ([2], 1), ([9, 9], 1), ([9], 2)]:
        curriculum.add_returns("Fake", returns)
        curriculum.advance({})
        assert curriculum.lessons == {"x": lesson}


def test_smoothing_keeps_a_quarter_of_the_past_across_a_save():
    curriculum, resumed = (curriculum_of(x=lessons(0.95)) for _ in range(2))
    curriculum.add_returns("Fake", [1])
    assert not curriculum.advance({})  # 0.75
    resumed.load([{}, curriculum.state_dict()])
    assert [bool(resumed.advance({})) for _ in range(2)] == [False, True]  # 0.9375, 0.984


def test_a_group_lesson_goes_by_the_groups_returns_alone():
    criteria = {"measure": "group_reward", "min_lesson_length": 2, "signal_smoothing": False}
    curriculum = curriculum_of(x=lessons(1, **criteria))
    for own, of_groups, lesson in [([9, 9], [], 0), ([9], [2], 0), ([9], [0], 0), ([0], [3], 1)]:
        curriculum.add_returns("Fake", own, of_groups)
        curriculum.advance({})
        assert curriculum.lessons == {"x": lesson}


@pytest.mark.parametrize(("aggregation", "value"), [("mean", 3), ("sum", 9), ("latest", 6)])
def test_a_statistic_covers_the_last_episodes_however_often_it_is_reported(aggregation, value):
    recent = RecentStatistic(window=2)
    assert recent.value is None
    for values in ([100], [1, 2], [6]):
        for each in values:
            recent.add(Statistic("Wins", each, aggregation))
        recent.end_episodes(1)
    assert recent.value == value


def test_a_huge_statistic_leaves_no_trace_once_it_is_out_of_the_window():
    recent = RecentStatistic(window=2)
    for value in (3.4e38, 4, 6):  # float.MaxValue, as a best time before the first lap
        recent.add(Statistic("Best lap", value, "mean"))
        recent.end_episodes(1)
    assert recent.value == 5


def wins(*thresholds, **criteria):
    criteria |= {"measure": "statistic", "statistic": "Wins", "signal_smoothing": False}
    return curriculum_of(x=lessons(*thresholds, **criteria))


def test_what_an_earlier_lessons_episodes_report_ends_no_later_lesson():
    curriculum = wins(0.5, 0.5)
    for value, scored, lesson in [(1, 1, 1), (1, 0, 1), (1, 1, 1), (0, 1, 1), (1, 1, 2)]:
        others = [Statistic("Other", 9, "mean"), Statistic("Wins", float("nan"), "mean")]
        curriculum.add_statistics([Statistic("Wins", value, "mean"), *others])
        curriculum.add_returns("Fake", [0] * scored)
        curriculum.advance({})
        assert curriculum.lessons == {"x": lesson}


def test_a_statistic_needs_no_episode_to_end():
    curriculum = wins(1, 2)
    for value, lesson in [(1, 0), (2, 1), (3, 2)]:
        curriculum.add_statistics([Statistic("Wins", value, "latest")])
        curriculum.advance({})
        assert curriculum.lessons == {"x": lesson}


def test_after_a_resume_one_lucky_statistic_ends_no_lesson():
    curriculum, resumed = (wins(0.5, min_lesson_length=3) for _ in range(2))
    curriculum.add_returns("Fake", [0, 0, 0])
    resumed.load([curriculum.state_dict()])
    for lesson in (0, 0, 0, 1):
        resumed.add_statistics([Statistic("Wins", 1, "mean")])
        resumed.add_returns("Fake", [0])
        resumed.advance({})
        assert resumed.lessons == {"x": lesson}


@pytest.mark.parametrize(
    ("criteria", "cause"),
    [
        ({"measure": "statistic", "statistic": "wins"}, "but it has given 'Wins'"),
        ({"measure": "group_reward"}, "'Fake' are in no group"),
    ],
)
def test_a_measure_that_never_comes_is_warned_of_once(criteria, cause, caplog):
    curriculum = curriculum_of(x=lessons(1, **criteria))
    for _ in range(3):
        curriculum.add_statistics([Statistic("Wins", 9, "mean"), Statistic("Laps", 9, "mean")])
        curriculum.add_returns("Fake", [9] * 10)
        assert not curriculum.advance({})
    assert caplog.text.count(cause) == 1


@pytest.mark.parametrize("criteria", [{"measure": "statistic"}, {"statistic": "Wins"}])
def test_the_measure_and_the_name_of_a_statistic_come_together(criteria):
    with pytest.raises(InputError, match="set measure to statistic, and also"):
        curriculum_of(x=lessons(1, **criteria))


def test_the_scenes_statistic_ends_a_lesson(scene, monkeypatch):
    def rounds_so_far(pool):
        return [Statistic("Rounds", next(rounds), "latest")]

    rounds = itertools.count(1)
    monkeypatch.setattr(scripted_pool.ScriptedPool, "take_statistics", rounds_so_far)
    levels = scripted_pool.curriculum(
        0, 1, 2, measure="statistic", statistic="Rounds", threshold=50
    )
    summary = unity_rl.train(scripted_pool.config(environment_parameters=levels, max_steps=280))
    assert scene.pools[0].parameters == {"level": 1}
    assert "The statistic 'Rounds' of 'A' was 71" in summary["unmet"][0]


def test_a_curriculum_for_an_absent_behaviour_is_warned_of(train_fake, caplog):
    train_fake("", {"environment_parameters.x": lessons(1, behavior="Boss")})
    assert "A curriculum waits for 'Boss', which never appeared" in caplog.text


@pytest.mark.parametrize(
    ("parameter", "message"),
    [
        ("heavy", "valid number"),
        (1e99, "less than or equal"),
        (sampler("poisson"), "'gaussian' or 'multirangeuniform'"),
        (sampler("uniform", min_value=2), "lower end to its higher"),
        (sampler("uniform", mean=2), "and not mean"),
        (sampler("uniform", minvalue=2), "Did you mean 'min_value'"),
        (lessons(2, measure="progress"), "threshold from 0 to 1"),
        (lessons(2, mesure="progress"), "Did you mean 'measure'"),
        ({"curriculum": [{"value": 1}, {"value": 2}]}, "needs completion_criteria"),
        ({"curriculum": [{"name": "a"}]}, "value' is missing"),
    ],
)
def test_bad_parameters_name_the_cause(parameter, message):
    with pytest.raises(InputError, match=message):
        unity_rl.check({"environment_parameters": {"x": parameter}})


class Conversation(SideChannel):
    """As Unity's guide has users write one. It answers the first thing that it hears."""

    def __init__(self):
        super().__init__(uuid.UUID("621f0a70-4f87-11ea-a6bf-784f4387d1f7"))
        self.heard = []

    def on_message_received(self, message):
        self.heard.append(message.read_string())
        if len(self.heard) == 1:
            self.say("and again")

    def say(self, text):
        message = OutgoingMessage()
        message.write_string(text)
        self.queue_message_to_send(message)


def test_a_users_channel_talks_with_every_player_and_with_a_relaunched_one(train_fake):
    channel = Conversation()
    channel.say("hello")
    options = "--echo --sleep 0.002 --fail exit --at 20 --launches 1 --worker 1"
    overrides = {"algorithm.steps_per_update": 1000}
    train_fake(options, overrides, num_envs=2, max_steps=3000, side_channels=[channel])
    assert sorted(channel.heard) == ["and again"] * 3 + ["hello"] * 3


def test_float_properties_raw_bytes_and_statistics(build):
    properties, raw = FloatPropertiesChannel(), RawBytesChannel(uuid.UUID(int=5))
    heard = []
    properties.on_message_received = lambda m: heard.append((m.read_string(), m.read_float32()))
    options = ["--echo", "--statistics", "--fail", "exit", "--at", "3", "--launches", "1"]
    with Pool(build, env_args=options, side_channels=[properties, raw]) as pool:
        for step in range(5):
            pool.recv()
            if step < 2:
                properties.set_property("speed", step + 0.5)
                raw.send_raw_data(bytes([step, 255]))
            pool.send({"Fake": [[0, 0]] * 4})
        assert pool.take_lost_workers() == [0]
        assert ("Sum", 2.0, "sum") in pool.take_statistics()
    assert heard == [("speed", 0.5), ("speed", 1.5), ("speed", 1.5)]
    assert raw.get_and_clear_received_messages() == [b"\0\xff", b"\1\xff"] * 2


@pytest.mark.parametrize(("size", "count", "kept"), [(4, 1200, 1000), (6 * 1024**2, 4, 2)])
def test_a_busy_channel_is_repeated_in_part_and_crowds_out_no_other(size, count, kept, caplog):
    busy, quiet = (RawBytesChannel(uuid.UUID(int=number)) for number in (1, 2))
    channels = SideChannelRouter([busy, quiet])
    first = channels.connect()
    later = [number.to_bytes(size) for number in range(count)]
    for channel, message in [(busy, b"setup"), (quiet, b"level"), *((busy, m) for m in later)]:
        channel.send_raw_data(message)
        channels.take(first)
    assert not caplog.text
    for _ in range(2):
        repeated = [payload for _, payload in split_frames(channels.take(channels.connect()))]
        assert repeated == [b"setup", b"level", *later[-kept:]]
    assert caplog.text.count(f"the last {kept} messages") == 1


def test_a_failing_channel_costs_no_training(train_fake, run):
    channel = Conversation()
    channel.say("hello")
    channel.on_message_received = lambda _: channel.say("more") if channel.heard.pop() else None
    channel.heard = [True] * 5
    with pytest.raises(RunError, match="Conversation failed on a message with IndexError"):
        train_fake("--echo", side_channels=[channel])
    assert list(run.glob("Fake/*.pt"))


@pytest.mark.parametrize(
    ("channels", "message"), [([Conversation(), Conversation()], "Two side"), (["x"], "instances")]
)
def test_bad_channels_are_refused(channels, message):
    with pytest.raises(InputError, match=message):
        unity_rl.train("reacher", side_channels=channels)
