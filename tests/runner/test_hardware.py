"""The threads and the matrix kernels that a run and its updates get."""

import contextlib

import pytest
import torch
from probes import make_algorithm
from support import vector_spec

import unity_rl
from unity_rl.algorithms.ppo import PPO
from unity_rl.runner import hardware
from unity_rl.runner.hardware import UpdateKernels
from unity_rl.tape import FastStep

needs_onednn = pytest.mark.skipif(not hardware.choose_onednn(10**9, False), reason="needs Zen 4")


@pytest.mark.parametrize(
    ("cores", "players", "work", "threads"),
    [(2, 1, 10**9, 1), (8, 4, 10**9, 4), (4, 16, 10**9, 1), (64, 0, 256 * 64 * 64, 1)],
)
def test_threads_leave_the_players_their_cores(cores, players, work, threads):
    assert hardware.choose_threads(cores, players, work) == threads


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "programs", "used"), [(None, 2, 2), (1, 2, 1), (None, 1, 1)])
def test_ppo_takes_the_players_core_only_while_it_learns(setting, programs, used, monkeypatch):
    monkeypatch.setattr(hardware, "usable_cores", lambda: 2)
    monkeypatch.setattr(hardware, "thread_limit", lambda: programs)
    seen = {"store": set(), "learn": set()}
    monkeypatch.setattr(PPO, "store", noting_threads(PPO.store, seen["store"]))
    monkeypatch.setattr(PPO, "learn", noting_threads(PPO.learn, seen["learn"]))
    algorithm = {"hidden_sizes": [256, 256], "batch_size": 128, "rollout_size": 128}
    overrides = {"threads": setting, "algorithm": algorithm, "final_evaluation_seconds": 0}
    unity_rl.train("ppo", env="standin:3dball", max_steps=400, overrides=overrides)
    assert seen == {"store": {1}, "learn": {used}}


def noting_threads(function, seen):
    def call(*arguments, **keywords):
        seen.add(torch.get_num_threads())
        return function(*arguments, **keywords)

    return call


@pytest.mark.parametrize(("work", "has_memory"), [(10**5, False), (10**9, True)])
def test_small_products_stay_with_torchs_usual_kernels(work, has_memory):
    assert not hardware.choose_onednn(work, has_memory)


@pytest.mark.parametrize("name", ["Intel Xeon", "AMD EPYC"])
def test_onednn_is_not_taken_on_an_intel_or_where_it_rounds(name, monkeypatch):
    cpu = {"cpu_name": name, "avx512_bf16": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu, raising=False)
    if "AMD" in name:
        monkeypatch.setattr(hardware, "_products_by_onednn", contextlib.nullcontext)
        monkeypatch.setattr(torch.Tensor, "__matmul__", lambda left, _: left.bfloat16().float())
    assert not hardware._onednn_is_faster.__wrapped__()


@needs_onednn
def test_kernels_are_put_back_after_an_update_that_fails():
    products = torch.backends.mkldnn.matmul
    before = torch.get_num_threads(), products.fp32_precision
    with pytest.raises(KeyboardInterrupt), UpdateKernels(before[0] + 1, True).applied():
        assert (torch.get_num_threads(), products.fp32_precision) == (before[0] + 1, "bf16")
        raise KeyboardInterrupt
    assert (torch.get_num_threads(), products.fp32_precision) == before


@needs_onednn
def test_onednn_keeps_the_precision_and_the_tapes_results():
    torch.manual_seed(0)
    actor = make_algorithm("sac", vector_spec(64), hidden_sizes=[256, 256]).policy.actor
    inputs, step = torch.randn(256, 64), FastStep(tapes=True)

    def gradients(values):
        return torch.autograd.grad(actor(values).square().sum(), list(actor.parameters()))

    usual = gradients(inputs)
    with UpdateKernels(uses_onednn=True).applied():
        eager = gradients(inputs)
        taped = [step(gradients, inputs) for _ in range(12)][-1]
        stacked = inputs.view(2, 128, 64)
        batched = stacked @ stacked.mT
    torch.testing.assert_close(eager, usual, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(batched, stacked @ stacked.mT, atol=1e-4, rtol=1e-5)
    assert step.tapes and all(map(torch.equal, taped, eager))
