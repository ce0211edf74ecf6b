"""The example in docs/python.md, as it stands there."""

import re
from pathlib import Path

import numpy as np
import pytest
from shared_files import ROOT

import unity_rl
from unity_rl import InputError
from unity_rl.settings.algorithms import REGISTERED

PAGE = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
(EXAMPLE,) = [code for code in re.findall(r"(?s)```python\n(.*?)```", PAGE) if "Greedy" in code]


@pytest.fixture
def greedy():
    names = {}
    exec(EXAMPLE.rpartition("unity_rl.train(")[0], names)
    yield names["Greedy"]
    REGISTERED.clear()


def test_it_learns_resumes_and_then_plays_without_its_code(greedy, build):
    config = {"algorithm": {"name": "greedy", "hidden_sizes": [16], "options": {"rate": "1e-2"}}}
    arguments = {"env": build, "env_args": ["--agents", "32"], "seed": 0}
    unity_rl.train(config, max_steps=3200, **arguments)
    summary = unity_rl.train(config, max_steps=9600, resume=True)
    assert summary["behaviors"]["Fake"]["updates"] == 298
    REGISTERED.clear()
    for played in (summary["run"], summary["models"]["Fake"]):
        assert unity_rl.evaluate(played)["behaviors"]["Fake"]["mean_return"] > 8  # 6 when idle
    with pytest.raises(InputError, match="register_algorithm"):
        unity_rl.train(Path(summary["run"], "configuration.yaml"), resume=True)


def test_mistakes_are_named(greedy, caplog):
    for options, message in [({"speed": 1}, "options are: rate"), ({"rate": "x"}, "valid number")]:
        with pytest.raises(InputError, match=message):
            unity_rl.check({"algorithm": {"name": "greedy", "options": options}})
    with pytest.raises(InputError, match="name of its own"):
        unity_rl.register_algorithm("sac", greedy)
    with pytest.raises(InputError, match="needs the methods learn"):
        unity_rl.register_algorithm("other", object)
    unity_rl.check({"algorithm": {"name": "greedy", "gamma": 0.5}})
    assert "'algorithm.gamma' has no effect" in caplog.text


def test_numpys_numbers_and_arrays_are_saved(greedy, build):
    greedy.state_dict = lambda self: {"baseline": np.float32(2), "reversed": np.zeros(2)[::-1]}
    assert unity_rl.train({"algorithm": {"name": "greedy"}}, env=build, max_steps=20)["models"]


@pytest.mark.parametrize(
    ("value", "kind"),
    [(Path(), "Path"), (np.array(["a"]), "ndarray"), (np.datetime64("2020-01-01"), "datetime64")],
)
def test_a_state_that_could_not_be_loaded_is_not_saved(value, kind, greedy, build):
    greedy.state_dict = lambda self: {"value": value}
    with pytest.raises(InputError, match=f"{kind}.*, which a checkpoint could not load"):
        unity_rl.train({"algorithm": {"name": "greedy"}}, env=build, max_steps=20)


def test_a_class_may_gain_a_generator_before_a_resume(greedy, build):
    config = {"algorithm": {"name": "greedy"}}
    unity_rl.train(config, env=build, max_steps=20)
    greedy.random = np.random.default_rng(0)
    assert unity_rl.train(config, max_steps=40, resume=True)["status"] == "finished"
