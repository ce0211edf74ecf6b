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


def test_a_state_that_could_not_be_loaded_is_not_saved(greedy, build):
    greedy.state_dict = lambda self: {"baseline": np.float32(2), "table": np.zeros(2)}
    assert unity_rl.train({"algorithm": {"name": "greedy"}}, env=build, max_steps=20)["models"]
    greedy.state_dict = lambda self: {"where": Path()}
    with pytest.raises(InputError, match="Path, which a checkpoint could not load"):
        unity_rl.train({"algorithm": {"name": "greedy"}}, env=build, run_id="other")
