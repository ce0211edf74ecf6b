"""A user's own encoder: its trace, its ONNX form, and runs that have one."""

import dataclasses
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import yaml
from onnx_contract import OPERATORS, check_contract, open_session, run_model
from scripted_pool import Behavior, config, curriculum
from torch import nn
from torch.nn import functional

import unity_rl
from unity_rl.errors import InputError
from unity_rl.models import trace, traced_encoder
from unity_rl.models.policy import Policy
from unity_rl.models.traced_encoder import weights_in
from unity_rl.models.tracing import trace_encoder
from unity_rl.onnx_export.graph import Graph
from unity_rl.onnx_export.model import build_model
from unity_rl.onnx_export.traced import encode_traced
from unity_rl.runner.selection import load_policy
from unity_rl.settings.algorithms import PPOSettings
from unity_rl.storage.checkpoints import load_checkpoint
from unity_rl.storage.ranking import ranked
from unity_rl.types import Sensor, Spec

SPEC = Spec(
    (
        Sensor("Rays", (12,)),
        Sensor("Camera", (3, 8, 12), "uint8"),
        Sensor("People", (5, 4), role="entities"),
        Sensor("Goal", (2,), role="goal"),
        Sensor("Nothing", (0,)),
    ),
    2,
)
PAGE = Path(__file__).parents[2] / "docs" / "encoder.md"


class Module(nn.Module):
    """``function`` gets the layers, and then the observations."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)
        self.gain = nn.Parameter(torch.randn(12))
        self.register_buffer("offset", torch.randn(12))

    def forward(self, observations):
        return self.function(self, *observations).flatten(1)


def on_rays(function, *layers):
    return lambda _: Module(lambda m, rays, *_: function(m, rays), *layers)


def on_people(function, *layers):
    return lambda _: Module(lambda m, _, __, people, *___: function(m, people), *layers)


def stack_on(index, *layers):
    return lambda _: Module(lambda m, *seen: m.layers[0](seen[index]), nn.Sequential(*layers))


def residual_in_place(m, x):
    hidden = m.layers[0](x)
    hidden += x
    hidden *= 2
    return m.layers[0](hidden.relu_())


def frozen_start(m, x):
    with torch.no_grad():
        hidden = m.layers[0](x)
    return m.layers[1](hidden) + (x * m.gain).detach() + x * m.gain


def masked_without_gradient(m, x):
    hidden = x * m.gain
    with torch.no_grad():
        mask = hidden.float() > 0
    return hidden * mask


def attention(m, people):
    queries, keys, values = m.layers[0](people).chunk(3, dim=-1)
    is_empty = people.abs().sum(-1) == 0
    scores = (queries @ keys.transpose(1, 2) / 2).masked_fill(is_empty[:, None], -1e9)
    return torch.bmm(scores.softmax(dim=-1), values).mean(1)


def masked_mean(m, people):
    mask = (people != 0).any(-1, keepdim=True).float()
    return (m.layers[0](people) * mask).sum(1) / mask.sum(1).clamp(min=1)


def every_sensor(m, rays, image, people, goal, nothing):
    own = torch.cat([rays, goal, nothing], dim=1)
    rows = torch.cat([people, goal.unsqueeze(1).expand(-1, 5, -1)], dim=2)
    return torch.cat([own, m.layers[0](image), m.layers[1](rows).max(dim=1).values], 1)


def small_cnn():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(60, 3)
    )


def frozen_batch_norm():
    layer = nn.BatchNorm2d(3)
    layer(torch.rand(4, 3, 2, 2))
    return layer.eval()


def randomized(layer):
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer


def without_bias(layer):
    nn.init.zeros_(layer.bias)
    return layer


ACTIVATIONS = [
    *(nn.ReLU(), nn.ReLU(inplace=True), nn.LeakyReLU(0.2), nn.ReLU6(), nn.ELU(0.5), nn.GELU()),
    *(nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.Softplus(), nn.Tanh(), nn.Hardtanh()),
    *(nn.Sigmoid(), nn.Softmax(1), nn.Identity(), nn.Dropout(0), nn.Dropout().eval()),
]
IMAGE_LAYERS = [
    nn.Conv2d(3, 4, (3, 2), stride=(1, 2), padding=(1, 0)),
    nn.Conv2d(3, 6, 3, padding="same", dilation=2, groups=3, bias=False),
    *(nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2), nn.AvgPool2d((3, 2), 2, 1)),
    *(nn.AdaptiveAvgPool2d(1), nn.AdaptiveMaxPool2d((2, 3)), nn.Softmax(1), frozen_batch_norm()),
    *map(randomized, (nn.GroupNorm(1, 3), nn.LayerNorm((8, 12), eps=0.1))),
]
ROW_LAYERS = [
    *(nn.Conv1d(5, 3, 2, 2, 1), nn.MaxPool1d(2), nn.AvgPool1d(3, 1), nn.AdaptiveAvgPool1d(2)),
    *(nn.Linear(4, 3, bias=False), randomized(nn.LayerNorm(4)), nn.Softmax(1)),
]
ENCODERS = {
    **{f"rays {x}": stack_on(0, randomized(nn.Linear(12, 9)), x) for x in ACTIVATIONS},
    **{f"image {x}": stack_on(1, x) for x in IMAGE_LAYERS},
    **{f"rows {x}": stack_on(2, x) for x in ROW_LAYERS},
    "arithmetic": on_rays(lambda m, x: (1 - x) * m.gain.exp() / (2 + x**2) - m.offset + -x),
    "reflected": on_rays(lambda m, x: 2 / (x.square() + 1).sqrt() + (x.abs() + 1).log().exp()),
    "bounds": on_rays(lambda m, x: torch.max(x, m.gain) + torch.minimum(x.clamp(max=0.3), -x)),
    "masks": on_rays(lambda m, x: torch.where((x > 0) & ~(x >= 1) | (x < -1), x * m.gain, 0.5)),
    "sums of masks": on_rays(lambda m, x: ((x > 0) + (x > 1)) * 1.0 + ((x > 0) + 1) * x),
    "where as a method": on_rays(lambda m, x: x.where(x > 0, m.gain)),
    "any and all of numbers": on_people(lambda m, x: x.any(2) + 2.0 * x.relu().all(dim=2)),
    "a mask made without gradient": on_rays(masked_without_gradient),
    "empty rows at a bound": stack_on(2, without_bias(nn.Linear(4, 3)), nn.ReLU6()),
    "a weight in a comparison": on_rays(lambda m, x: (x <= m.gain).float()),
    "slices": on_rays(lambda m, x: torch.cat([x[:, 1::3], x[..., -2:], x[:, [7, 0]]], -1)),
    "pieces": on_rays(lambda m, x: torch.stack([x[:, 3], *x.split([2, 10], 1)[0].unbind(1)], 1)),
    "rays as a sequence": on_rays(
        lambda m, x: m.layers[0](x.view(x.size(0), 4, 3).permute(0, 2, 1)), nn.Conv1d(3, 2, 3)
    ),
    "products with weights": on_rays(
        lambda m, x: x @ m.layers[0].weight.T + (x @ m.gain)[:, None], nn.Linear(12, 3)
    ),
    "a shared layer, in place": on_rays(residual_in_place, nn.Linear(12, 12)),
    "no gradient": on_rays(frozen_start, nn.Linear(12, 12), nn.Linear(12, 12)),
    "reductions": on_people(lambda m, x: x.amin(1) + x.min(1)[0] + x.mean((1, 2)).unsqueeze(1)),
    "rows in the batch": on_people(
        lambda m, x: m.layers[0](x.reshape(-1, 4)).view(len(x), 5, -1).repeat(1, 2, 1),
        nn.Linear(4, 2),
    ),
    "equal rows": on_people(
        lambda m, x: (x + m.gain[:5, None] - m.gain[:5, None].detach()).max(1)[0]
    ),
    "attention": on_people(attention, nn.Linear(4, 12)),
    "masked mean": on_people(masked_mean, nn.Linear(4, 3)),
    "every sensor": lambda _: Module(every_sensor, small_cnn(), nn.Linear(6, 3)),
}


def policy_with(make, spec=SPEC, **settings):
    traced = trace_encoder(make, spec)
    policy = Policy(spec, PPOSettings(encoder=traced.trace.lines(), **settings), "clipped")
    policy.encoder.module.load_state_dict(traced.weights)
    return policy.requires_grad_(False)


def observe(batch):
    """As the trainer gets them, and as Unity gives them to a model."""
    random = np.random.default_rng(batch)
    ours = [random.normal(size=(batch, *each.shape)).astype(np.float32) for each in SPEC.sensors]
    ours[1] = random.integers(256, size=ours[1].shape, dtype=np.uint8)
    ours[2][0, 2:] = 0
    return ours, [ours[0], ours[1] / np.float32(255), *ours[2:]]


@pytest.mark.parametrize("name", ENCODERS)
def test_the_module_its_trace_and_its_onnx_form_agree(name):
    module = ENCODERS[name](SPEC)
    encoder = policy_with(lambda _: module, normalize_observations=False).encoder
    graph = Graph()
    inputs = {i: graph.input(f"obs_{i}", each.shape) for i, each in enumerate(SPEC.sensors)}
    graph.output("features", encode_traced(graph, encoder, SPEC, inputs), [encoder.size])
    assert {node.op_type for node in graph.model().graph.node} <= OPERATORS
    session = open_session(graph.model())
    for batch in 1, 4:
        ours, floats = observe(batch)
        expected = module(list(map(torch.tensor, floats))).detach()
        exported = run_model(session, dict(zip(inputs.values(), floats, strict=True)))["features"]
        for result in encoder(list(map(torch.tensor, ours))), torch.tensor(exported):
            torch.testing.assert_close(result, expected, atol=2e-5, rtol=1e-5)


def test_those_cases_cover_every_operator():
    traces = [trace_encoder(make, SPEC).trace for make in ENCODERS.values()]
    assert {each.name for operations in traces for each in operations} >= trace.OPERATORS.keys()


def test_a_mask_made_without_gradient_leaves_its_source_learning():
    module = policy_with(ENCODERS["a mask made without gradient"]).encoder.module
    assert len(list(module.parameters())) == 1


def test_a_whole_model_normalizes_its_vectors_and_suits_unity():
    policy = policy_with(ENCODERS["every sensor"])
    ours, floats = observe(6)
    for _ in range(30):
        policy.encoder.update_normalizers([3 * ours[0] + 5, *ours[1:]])
    rays = policy.encoder(list(map(torch.tensor, ours)))[:, :12]
    assert rays.mean() < -1
    model = build_model(policy, SPEC)
    check_contract(model, deterministic=True)
    outputs = run_model(open_session(model), {f"obs_{i}": x for i, x in enumerate(floats)})
    as_under_ray = pickle.loads(pickle.dumps(policy.replica()))
    actions = as_under_ray.act(tuple(ours), np.zeros((6, 0), bool), explore=False).continuous
    np.testing.assert_allclose(outputs["deterministic_continuous_actions"], actions, atol=1e-5)


def through_a_view(m, x):
    hidden = x * m.gain
    hidden[:, :2].mul_(2)
    return hidden


def counting(m, x):
    m.offset += 1e-5
    return x + m.offset


def counting_in_python(m, x):
    m.calls = getattr(m, "calls", 0) + 1
    return x + torch.tensor(1e-5 * m.calls)


def clipping_its_weight(m, x):
    with torch.no_grad():
        m.gain.clamp_(-9, 9)
    return x * m.gain


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: 2 * gradient)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (on_rays(lambda m, x: x.cumsum(1)), r"'cumsum' \(.*test_own_encoder.py, line \d+\).* relu"),
        (on_rays(lambda m, x: x.sort().values), "'sort'"),
        (on_rays(lambda m, x: x / x.abs().sum()), "'sum'.*mix the agents"),
        (on_rays(lambda m, x: torch.where(x != 0, 1 / x, 0)), "NaN"),
        (on_rays(lambda m, x: x * 2 if m.gain[0] > 0 else x), "'bool'.*`if`"),
        (on_rays(lambda m, x: torch.tensor(x.tolist())), "'tolist'"),
        (on_rays(lambda m, x: x - x.mean(0)), "'mean'.*mix the agents"),
        (on_rays(lambda m, x: x - x[0]), "'getitem'.*mix the agents"),
        (on_rays(lambda m, x: x.softmax(0)), "'softmax'.*mix the agents"),
        (on_rays(lambda m, x: x @ x.T @ x), "'T'.*mix the agents"),
        (on_rays(lambda m, x: x.view(12, -1).reshape(x.shape)), "'view'.*first axis"),
        (on_rays(lambda m, x: x + torch.randn(12)), "'randn'.*random"),
        (on_rays(lambda m, x: x.long().float()), "'long'"),
        (on_rays(lambda m, x: x.to(torch.int64).float()), "'to'.*float32"),
        (on_rays(lambda m, x: torch.add(x, x, alpha=2)), "'add'.*alpha"),
        (on_rays(lambda m, x: x.masked_fill(x > 0, -torch.inf)), "'masked_fill'.*finite"),
        (on_rays(lambda m, x: x.log()), "NaN"),
        (on_rays(lambda m, x: x / len(x)), "the same at every call"),
        (on_rays(counting), "the same at every call"),
        (on_rays(lambda m, x: Doubled.apply(x * m.gain) * m.gain), "custom autograd"),
        (on_rays(lambda m, x: Doubled.apply(x * m.gain)), "custom autograd"),
        (on_rays(counting_in_python), "keep state"),
        (on_rays(clipping_its_weight), "change a weight"),
        (on_rays(lambda m, x: x * m.gain.max(0).indices), "indices of max"),
        (on_rays(lambda m, x: x * ((x == 1).sum(1, keepdim=True) & 1)), "'and'.*takes masks"),
        (on_rays(lambda m, x: x * x.bool()), "'bool'.*can use only"),
        (on_rays(lambda m, x: x.clamp(1, -1)), "'clamp'.*lower bound"),
        (on_rays(through_a_view), "through a view"),
        (stack_on(0, nn.Dropout()), "'dropout'"),
        (stack_on(0, nn.BatchNorm1d(12)), "'batch_norm'.*LayerNorm"),
        (stack_on(1, nn.MaxPool2d(3, ceil_mode=True)), "'max_pool2d'.*ceil_mode"),
        (stack_on(1, nn.Conv2d(3, 3, 3, padding=1, padding_mode="reflect")), "'pad'"),
        (stack_on(2, nn.GRU(4, 4)), "'GRU'.*memory"),
        (stack_on(0, *[nn.Tanh()] * 500), "more than 500 operations"),
        (stack_on(0, nn.Linear(11, 2)), r"failed on .*\[3, 12\]"),
        (on_rays(lambda m, x: x.view(-1, 4)), r"\[batch, features\]"),
        (nn.Linear(2, 2), "without brackets"),
        (lambda spec: None, "must give a torch.nn.Module"),
    ],
)
def test_what_unity_could_not_run_is_refused_by_name(make, message):
    with pytest.raises(InputError, match=message):
        trace_encoder(make, SPEC)


@pytest.mark.parametrize(
    ("make", "version", "operator"),
    [
        (stack_on(1, small_cnn()), "1.0.8", None),
        (ENCODERS["a shared layer, in place"], "1.0.8", None),
        (stack_on(0, nn.LayerNorm(12)), "1.0.8", "layer_norm"),
        (stack_on(0, nn.LayerNorm(12)), "2.0.1", None),
        (on_people(lambda m, x: m.layers[0](x).mean(1), nn.Linear(4, 2)), "2.0.1", None),
        (ENCODERS["rays as a sequence"], "2.0.1", "permute"),
        (stack_on(1, nn.Conv2d(3, 2, 3)), "2.0.1", "reshape"),
        (stack_on(1, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(72, 2)), "2.0.1", "avg_pool2d"),
    ],
)
def test_barracuda_gets_only_the_forms_of_the_built_in_layers(make, version, operator):
    sensors = SPEC.sensors[: 2 if version < "2" else 4]
    spec = dataclasses.replace(SPEC, sensors=sensors, package_version=version)
    policy = policy_with(make, spec)
    if operator:
        with pytest.raises(InputError, match=f"Barracuda.*'{operator}'"):
            build_model(policy, spec)
    else:
        session = open_session(build_model(policy, spec, deterministic=True))
        feed = {x.name: np.ones((2, *x.shape[1:]), np.float32) for x in session.get_inputs()}
        seen = tuple(np.ones((2, *each.shape), np.float32) for each in sensors)
        actions = policy.act(seen, np.zeros((2, 0), bool), explore=False).continuous
        outputs = run_model(session, feed)
        exported = outputs["action" if version < "2" else "continuous_actions"]
        np.testing.assert_allclose(exported, actions, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "packages"), [("slices", "2.0 and later"), ("rays as a sequence", "3.0 and later")]
)
def test_a_model_says_which_packages_can_run_its_encoder(name, packages):
    spec = dataclasses.replace(SPEC, sensors=SPEC.sensors[:1])
    onnx.save(build_model(policy_with(ENCODERS[name], spec), spec), path := Path("model.onnx"))
    assert unity_rl.inspect(path)["model"]["packages"] == packages


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        (["v1 = system(v0)"], "no such operator"),
        (["v1 = relu(__import__('os'))"], "could not convert"),
        (["v7 = relu(v0)"], "not of the form"),
        (["v1 = relu(v1)"], "no earlier value"),
        (["v1 = relu(v-1)"], "no earlier value"),
        (["v1 = relu()"], "other inputs"),
        (["v1 = sensor(9)"], "no such sensor"),
        (["v1 = elu(v0, nan)"], "finite"),
        (["v1 = weight(100000, 100000)", "v2 = relu(v0)"], "exceed"),
        (["v1 = weight(-4)"], "empty"),
        (["v1 = weight(2, 12)"], r"not \[batch, features\]"),
        (["v1 = weight(2, 11)", "v2 = weight(2)", "v3 = linear(v0, v1, v2)"], "do not fit"),
        (["v1 = slice(v0, 1, 0, 12, 0)"], "do not fit"),
        (["v1 = sum(v0, 0)"], "mix the agents"),
        (["v1 = sensor(1)", "v2 = max_pool2d(v1, 2, 2, 0, 0, 0, 0)"], "do not fit"),
        (["v1 = sensor(1)", "v2 = avg_pool2d(v1, 3e4, 3e4, 99, 99, 15e3, 15e3)"], "windows exceed"),
        (
            [
                "v1 = sensor(1)",
                *(f"v{i} = avg_pool2d(v1, 6e3, 6e3, 99, 99, 3e3, 3e3)" for i in (2, 3)),
            ],
            "results exceed",
        ),
        (
            [
                *("v1 = weight(4e6, 12)", "v2 = weight(4e6)"),
                *(f"v{i} = linear(v0, v1, v2)" for i in (3, 4)),
                "v5 = relu(v0)",
            ],
            "results exceed",
        ),
    ],
)
def test_a_stored_trace_is_checked_before_anything_is_built(lines, reason):
    with pytest.raises(InputError, match=f"stored encoder.*{reason}"):
        Policy(SPEC, PPOSettings(encoder=["v0 = sensor(0)", *lines]), "clipped")


def test_a_batch_that_would_take_too_much_memory_is_taken_in_parts(monkeypatch):
    encoder = policy_with(ENCODERS["attention"]).encoder
    observations = list(map(torch.tensor, observe(5)[0]))
    whole, sizes, values = encoder(observations), [], encoder.module.values
    monkeypatch.setattr(traced_encoder, "MOST_VALUES", 2 * encoder.module.values_per_agent)
    monkeypatch.setattr(encoder.module, "values", lambda x: sizes.append(len(x[0])) or values(x))
    torch.testing.assert_close(encoder(observations), whole)
    assert sizes == [2, 2, 1]


class Small(nn.Module):
    def __init__(self, spec, width=6):
        super().__init__()
        self.first = nn.Linear(sum(each.size for each in spec.sensors), width).requires_grad_(False)
        self.second, self.unused = nn.Linear(width, width), nn.Linear(1, 1)
        nn.init.constant_(self.first.bias, 0.25)
        nn.init.constant_(self.second.bias, 0.5)

    def forward(self, observations):
        hidden = self.first(torch.cat([each.flatten(1) for each in observations], 1))
        return functional.gelu(self.second(hidden)) * (hidden > -9)


ON_POLICY = {"rollout_size": 64, "batch_size": 32, "hidden_sizes": [8]}
OFF_POLICY = {"warmup": {"steps": 32}, "batch_size": 16, "hidden_sizes": [8], "steps_per_update": 8}
PPO = {"name": "ppo", **ON_POLICY}
MEMORY = {"memory": {"size": 4, "sequence_length": 4}}


def train(algorithm=PPO, run_id="x", max_steps=200, settings={}, **arguments):  # noqa: B006
    own = config(algorithm=algorithm, run_id=run_id, **settings)
    return unity_rl.train(own, max_steps=max_steps, progress=False, **arguments)


def latest(summary):
    (folder,) = (each for each in Path(summary["run"]).glob("*/") if ranked(each))
    return ranked(folder)[-1]


def biases(summary):
    """Of the frozen layer, and of the one that learns."""
    module = load_policy(load_checkpoint(latest(summary))).encoder.module
    first = next(each for each in module.buffers() if each.dim() == 1)
    return first, next(each.detach() for each in module.parameters() if each.dim() == 1)


def assert_learned_from_its_first_weights(summary):
    frozen, learned = biases(summary)
    assert (frozen == 0.25).all()
    assert 0 < (learned - 0.5).abs().max() < 0.25


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm",
    [
        PPO | MEMORY | {"curiosity": {}, "rnd": {"formula": "mlagents"}},
        PPO | {"shared_body": True},
        {"name": "poca", **ON_POLICY},
        {"name": "sac", **OFF_POLICY, **MEMORY, "rnd": {}},
        *({"name": name, **OFF_POLICY} for name in ("softq", "dqn", "ddpg", "td3", "cacla")),
    ],
    ids=lambda each: each["name"],
)
def test_every_algorithm_trains_it_on_a_tape_and_resumes(algorithm, request, caplog):
    env = "gym:Pendulum-v1" if algorithm["name"] in ("ddpg", "td3", "cacla") else None
    if not env:
        request.getfixturevalue("scene")
    assert_learned_from_its_first_weights(train(algorithm, env=env, encoder=Small))
    resumed = train(algorithm, env=env, max_steps=300, resume=True)
    assert_learned_from_its_first_weights(resumed)
    assert resumed["models"]
    assert "'tape'" not in caplog.text


@pytest.mark.slow
def test_the_tape_changes_nothing_and_a_seed_repeats_the_run(scene):
    runs = [train(run_id=f"{x}", settings={"tape": x}, encoder=Small) for x in (True, False)]
    assert torch.equal(*(biases(each)[1] for each in runs))


@pytest.mark.slow
def test_a_curriculum_advances_and_a_changed_encoder_cannot_resume(scene):
    lessons = {"environment_parameters": curriculum(0, 1, threshold=0.1)}
    summary = train(max_steps=400, settings=lessons, encoder=Small)
    assert scene.pools[0].parameters == {"level": 1}
    before = latest(summary).read_bytes()
    with pytest.raises(InputError, match="trained with another encoder"):
        train(max_steps=500, settings=lessons, resume=True, encoder=lambda spec: Small(spec, 7))
    assert latest(summary).read_bytes() == before
    train(max_steps=500, settings=lessons, resume=True, encoder=Small)
    assert scene.pools[-1].parameters == {"level": 1}


@pytest.mark.slow
def test_self_play_has_it_on_both_teams(scene):
    scene.update(A=Behavior(), B=Behavior(team=1))
    self_play = {"self_play": {"save_steps": 50, "swap_steps": 20, "team_change": 100}}
    summary = train(settings=self_play, encoder=Small)
    for name in "AB":
        assert load_checkpoint(ranked(Path(summary["run"], name))[-1]).settings.encoder


@pytest.mark.slow
def test_auto_chooses_no_built_in_encoder_and_settings_for_one_get_a_warning(caplog):
    auto = {"name": "auto", "entity_encoder": "flat"}
    assert biases(train(auto, env="standin:crowd", max_steps=50, encoder=Small))[0].max() == 0.25
    (warning,) = (each for each in caplog.messages if "no effect" in each)
    assert re.search("entity_encoder.*no encoder of your own", warning)


@pytest.mark.slow
def test_initialize_from_keeps_the_encoder_or_refuses(scene):
    source, built_in = train(encoder=Small), train(run_id="built_in", max_steps=20)
    for name, algorithm in {"same": PPO, "other": {"name": "dqn", **OFF_POLICY}}.items():
        summary = train(algorithm, name, 8, initialize_from=source["run"])
        assert torch.equal(biases(summary)[1], biases(source)[1])
    summary = train(
        {"name": "dqn", **OFF_POLICY},
        "given",
        8,
        {"seed": 1},
        initialize_from=source["run"],
        encoder=Small,
    )
    state = load_checkpoint(latest(summary)).algorithm
    for key, tensor in weights_in(state["policy"]).items():
        assert torch.equal(state["target_encoder"]["network"][f"module.{key}"], tensor)
    with pytest.raises(InputError, match="trained with the built-in encoder"):
        train(run_id="mixed", initialize_from=built_in["run"], encoder=Small)


@pytest.mark.slow
def test_initialize_from_refuses_other_sensors():
    source = train(env="gym:CartPole-v1", max_steps=20, encoder=Small)
    with pytest.raises(InputError, match="only the same sensors"):
        train(run_id="y", env="gym:Acrobot-v1", initialize_from=source["run"])


@pytest.mark.slow
def test_a_refusal_comes_before_training_and_spares_an_earlier_run(scene):
    bad = lambda _: Module(lambda m, x: x.cumsum(1))  # noqa: E731
    with pytest.raises(InputError, match="'cumsum'"):
        train(encoder=bad)
    with pytest.raises(InputError, match="architecture mlagents"):
        train(PPO | {"architecture": "mlagents"}, encoder=Small)
    path = latest(train(max_steps=20, encoder=Small))
    with pytest.raises(InputError, match="'cumsum'"):
        train(encoder=bad, force=True)
    assert path.exists()


@pytest.mark.slow
def test_a_file_of_mlagents_learn_resumes_with_it(scene):
    sizes = {"hyperparameters": {"batch_size": 32, "buffer_size": 64}}
    file = {"behaviors": {"A": {"trainer_type": "ppo", "max_steps": 100, **sizes}}}
    common = {"env": "standin:nim", "run_id": "x", "progress": False}
    unity_rl.train(file, encoder=Small, **common)
    summary = unity_rl.train(file, max_steps=200, resume=True, **common)
    assert_learned_from_its_first_weights(summary)


@pytest.mark.slow
def test_edited_files_are_refused_and_a_config_alone_starts_nothing(scene):
    summary = train(max_steps=20, encoder=Small)
    stored = Path(summary["run"], "configuration.yaml")
    with pytest.raises(InputError, match="neither its code nor its weights"):
        unity_rl.train(stored, run_id="repeat", progress=False)

    text = stored.read_text()
    assert any("gelu" in line for line in yaml.safe_load(text)["encoders"]["A"])
    stored.write_text(text.replace("gelu", "relu"))
    with pytest.raises(InputError, match="another encoder"):
        train(resume=True)

    contents = torch.load(path := latest(summary), weights_only=True)
    lines = contents["settings"]["encoder"]
    for old, new, message in ("gelu", "eval", "no such operator"), ("(6", "(5", "do not fit"):
        edited = [line.replace(old, new).replace("(5, 6)", "(5, 5)") for line in lines]
        torch.save(contents | {"settings": contents["settings"] | {"encoder": edited}}, path)
        with pytest.raises(InputError, match=message):
            unity_rl.export(path, out="edited.onnx")


WITHOUT_THE_CLASS = """
from unity_rl.cli.main import main
for command in (
    "train results/ppo/configuration.yaml --resume --max-steps 26000 "
    "--set final_evaluation_seconds=0",
    "eval results/ppo --episodes 5",
    "export results/ppo --out again.onnx",
):
    assert not main(command.split())
"""


@pytest.mark.slow
def test_the_example_learns_and_its_run_needs_no_class_afterwards():
    example = re.search(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[1]
    exec(example, names := {"__name__": "example"})
    subprocess.run([sys.executable, "-c", WITHOUT_THE_CLASS], check=True)
    assert load_checkpoint(latest(names["summary"])).steps >= 26_000
    scores = unity_rl.evaluate("again.onnx", env="standin:crowd", episodes=200)["behaviors"]
    assert [each["mean_return"] > 0.8 for each in scores.values()] == [True]
