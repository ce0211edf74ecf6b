"""What each algorithm stores: its keys, their shapes, and the order of parameters.

An optimiser's averages and self-play's snapshots are stored without names, in the order of the
parameters. ``stored_keys.yaml`` describes checkpoints that users have, so whatever changes an entry
there needs a migration.
"""

from pathlib import Path

import pytest
import torch
import yaml
from probes import make_algorithm, write_recording
from support import track, vector_spec

from unity_rl.rollout.tracker import Tracker
from unity_rl.types import Sensor, Spec

EXPECTED = Path(__file__).with_name("stored_keys.yaml")
COUNT, CAMERA = Sensor("count", (1,)), Sensor("camera", (3, 4, 4), "uint8")
GOAL, LIST = Sensor("goal", (2,), role="goal"), Sensor("list", (5, 3), role="entities")
HYBRID = Spec((COUNT,), 2, (3,))
# These give the policy's body parameters, which each algorithm hands to one of its optimisers.
DENSE = {"visual_encoder": "fully_connected"}
MEMORY = {"memory": {"size": 6, "sequence_length": 2}, "attention_size": 8}
SMALL, RECORDING = {"hidden_sizes": [4], "gamma": "shared"}, {"path": "a.demo"}
GAIL = SMALL | RECORDING | {"use_vail": True}
PARTS = {"curiosity": SMALL, "rnd": SMALL, "gail": GAIL, "cloning": RECORDING}
CASES = {
    "ppo": ("ppo", Spec((COUNT, GOAL, LIST, CAMERA), 2, (3,)), MEMORY),
    "ppo with a shared body": ("ppo", HYBRID, {"shared_body": True}),
    "ppo with signals and cloning": ("ppo", Spec((COUNT,), 0, (3,)), PARTS),
    "poca": ("poca", Spec((CAMERA,), 0, (3,)), DENSE | MEMORY),
    "sac": ("sac", HYBRID, {}),
    "sac with a value network": (
        "sac",
        Spec((CAMERA,), 2),
        DENSE | MEMORY | {"value_network": True},
    ),
    "ddpg": ("ddpg", Spec((CAMERA,), 2), DENSE),
    "td3": ("td3", Spec((COUNT,), 2), {}),
    "cacla": ("cacla", Spec((CAMERA,), 2), DENSE),
    "dqn": ("dqn", Spec((CAMERA,), 0, (3,)), DENSE),
    "softq": ("softq", Spec((CAMERA,), 0, (3,)), MEMORY | {"visual_encoder": "keypoints_and_map"}),
}


def shapes(value):
    """A tensor becomes its shape, and a plain value its type."""
    if isinstance(value, dict):
        return {key: shapes(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(shapes, value))
    if torch.is_tensor(value):
        return "x".join(map(str, value.shape)) or "scalar"
    return type(value).__name__


def named_tensors(state, prefix=""):
    for key, value in sorted(state.items()):
        if isinstance(value, dict):
            yield from named_tensors(value, f"{prefix}{key}/")
        elif torch.is_tensor(value) and value.numel():
            yield prefix + key, value


def optimizers_of(algorithm):
    optimizers = dict(algorithm.optimizers)
    if algorithm.signals:
        optimizers |= algorithm.signals._optimizers | {"cloning": algorithm.cloning._optimizer}
    return optimizers


def layout(name, spec, settings):
    write_recording("a.demo", [3])
    algorithm = make_algorithm(name, spec, hidden_sizes=[5], **settings)
    state, policy = algorithm.state_dict(), algorithm.policy
    keys = {tensor.data_ptr(): key for key, tensor in named_tensors(state)}
    policy.load_flat_weights(torch.arange(len(policy.flat_weights())))
    return {
        "state": shapes(state),
        "random": sorted(algorithm.random_state()),
        "order in optimizers": {
            key: [keys[each.data_ptr()] for each in optimizer.parameters]
            for key, optimizer in optimizers_of(algorithm).items()
        },
        "places in snapshots": {
            key: int(tensor.flatten()[0])
            for key, tensor in policy.state_dict().items()
            if torch.is_tensor(tensor) and tensor.numel()
        },
    }


def experience_layout(name):
    settings = {"prioritized_replay": {"enabled": True}} if name == "sac" else {}
    algorithm = make_algorithm(name, vector_spec(), **settings)
    tracker = Tracker(vector_spec(), tracks_groups=name == "poca")
    for value in range(3):
        algorithm.observe(track(tracker, [(0, value, 1, None)])[0])
    rows = algorithm.replay.copy_rows(range(3)) if name == "sac" else {}
    return shapes(algorithm.experience_state() | {key: torch.tensor(rows[key]) for key in rows})


@pytest.fixture(scope="module")
def expected():
    return yaml.safe_load(EXPECTED.read_text())


@pytest.mark.parametrize("case", CASES)
def test_keys_shapes_and_the_order_of_parameters_stay(case, expected):
    assert layout(*CASES[case]) == expected[case]


@pytest.mark.parametrize("name", ["ppo", "poca", "sac"])
def test_the_keys_of_stored_experience_stay(name, expected):
    assert experience_layout(name) == expected[f"experience of {name}"]
