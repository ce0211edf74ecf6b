"""The stand-in as a process, driven by Unity's own Python client."""

import ast
import contextlib
import os
import re
import subprocess
import sys

import grpc
import numpy as np
import pytest
from shared_files import ROOT
from support import free_port, loopback_servers

import unity_rl  # noqa: F401  (makes mlagents_envs importable)

# isort: split
from mlagents_envs.base_env import ActionTuple
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.rpc_communicator import RpcCommunicator
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel

NAME = "Reacher?team=0"
COMMAND = [sys.executable, "-m", "unity_rl.envs.reacher"]


@pytest.fixture
def connect(monkeypatch, tmp_path):
    """Start a stand-in under the official client, which is kept to the loopback interface."""
    cleanup = contextlib.ExitStack()

    def start(*arguments, variables=None, **options):
        port, processes = free_port(), []
        command = [*COMMAND, "-nographics", "-batchmode", "--mlagents-port", str(port)]
        command += ["-logFile", str(tmp_path / "player.log"), *arguments]

        def launch():
            processes.append(subprocess.Popen(command, env=os.environ | (variables or {})))
            cleanup.enter_context(processes[0])
            cleanup.callback(processes[0].kill)

        with monkeypatch.context() as patch:
            patch.setattr(grpc, "server", loopback_servers(port, launch))
            patch.setattr(RpcCommunicator, "check_port", lambda *_: None)
            client = UnityEnvironment(base_port=port, timeout_wait=30, **options)
        cleanup.callback(client._close)
        return client, processes[0]

    with cleanup:
        yield start


def first_observations(client):
    client.reset()
    return client.get_steps(NAME)[0].obs[0]


@pytest.mark.extended
def test_whole_episode(connect, tmp_path):
    parameters, engine = EnvironmentParametersChannel(), EngineConfigurationChannel()
    # A goal this large always holds the hand, which makes every reward known.
    parameters.set_float_parameter("goal_size", 100.0)
    engine.set_configuration_parameters(time_scale=20.0)
    client, process = connect(seed=5, side_channels=[parameters, engine])
    first = first_observations(client)

    (sensor,), action_spec = client.behavior_specs[NAME]
    assert (sensor.shape, sensor.name) == ((33,), "VectorSensor_size33")
    assert (action_spec.continuous_size, action_spec.discrete_size) == (4, 0)
    assert first.shape == (20, 33)

    random = np.random.default_rng(0)
    for step in range(1, 1001):
        client.set_actions(NAME, ActionTuple(random.uniform(-1, 1, (20, 4))))
        client.step()
        decisions, terminals = client.get_steps(NAME)
        assert decisions.agent_id.tolist() == list(range(20))
        if step < 1000:
            assert len(terminals) == 0
            np.testing.assert_allclose(decisions.reward, 0.04)

    assert terminals.agent_id.tolist() == list(range(20))
    assert terminals.interrupted.all()
    # The episode ends before its last tick is simulated, so that tick opens the next episode.
    np.testing.assert_allclose(terminals.reward, 0.03)
    np.testing.assert_allclose(decisions.reward, 0.01)
    final, fresh = terminals.obs[0], decisions.obs[0]
    assert np.abs(final[:, :26] - first[:, :26]).max(axis=1).min() > 0.1
    assert (final[:, 32] == first[:, 32]).all()
    np.testing.assert_allclose(fresh[:, :26], first[:, :26], atol=1e-3)
    assert (fresh[:, 32] != first[:, 32]).all()

    client.close()
    assert process.wait(30) == 0
    log = (tmp_path / "player.log").read_text().splitlines()
    assert {"seed: 5", "engine time_scale: 20", "parameter goal_size: 100"} <= set(log)


@pytest.mark.slow
def test_the_seed_decides_the_goals(connect):
    one, again, other = (first_observations(connect(seed=seed)[0]) for seed in (1, 1, -1))
    assert (one == again).all()
    assert (one[:, 32] != other[:, 32]).all()


def test_one_agent_and_a_proxy_in_the_environment(connect):
    proxy = f"http://127.0.0.1:{free_port()}"
    variables = {"grpc_proxy": proxy, "http_proxy": proxy, "no_proxy": "", "no_grpc_proxy": ""}
    client, _ = connect("--agents", "1", variables=variables)
    assert first_observations(client).shape == (1, 33)


@pytest.mark.slow
def test_exits_when_the_trainer_goes_away(connect, tmp_path):
    client, process = connect()
    client.reset()
    client._communicator.server.stop(None)
    assert process.wait(30) == 1
    assert "no trainer at" in (tmp_path / "player.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [(["--agent", "3"], "unrecognized arguments: --agent"), (["--agents", "0"], "at least 1")],
)
def test_bad_arguments_are_refused(arguments, complaint):
    command = [*COMMAND, "--mlagents-port", str(free_port()), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert result.returncode == 2
    assert complaint in result.stderr


@pytest.mark.slow
def test_imports_nothing_heavy():
    script = "import sys, unity_rl.envs.reacher; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert not modules & {"torch", "scipy", "gymnasium", "pydantic", "unity_rl.unity.codec"}


def test_the_stand_ins_import_nothing_of_the_trainer():
    """lint-imports cannot see them, since they lie outside the package's folder."""
    for path in (*ROOT.glob("envs/*.py"), *ROOT.glob("envs/scenes/*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                leaves_envs = getattr(node, "level", 0) >= len(path.relative_to(ROOT).parts)
                assert not leaves_envs and not re.search(r" unity_rl\b", ast.unparse(node)), path
