"""Where a behaviour's networks run: on the device that is named, or else on the faster one."""

import contextlib
import dataclasses
import functools
import logging
import math
import shutil
import subprocess
import time
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import torch

from unity_rl.algorithms.base import Algorithm
from unity_rl.errors import InputError
from unity_rl.rollout.tracker import Tracker
from unity_rl.runner.hardware import UpdateKernels
from unity_rl.settings.algorithms import (
    CustomSettings,
    LearningSettings,
    OffPolicySettings,
    WarmupSettings,
)
from unity_rl.settings.run import RunSettings
from unity_rl.tape import CALLS_BEFORE_RECORDING
from unity_rl.types import Spec, Steps, group_keys

logger = logging.getLogger(__name__)

CPU = torch.device("cpu")
GPU = torch.device("cuda")  # the one that auto tries. Apple's has never been run, so it is not.
GET_CUDA = "Install torch's CUDA build, as https://pytorch.org/get-started/locally shows."
_LEAST_GAIN = 1.2  # for less, the CPU is better: it repeats exactly, and leaves the GPU to the game
_TRIAL_UPDATES = CALLS_BEFORE_RECORDING + 6
_TRIAL_SECONDS = 1.5  # after the first update, in which a GPU loads its kernels
_TRIAL_ROUNDS_PER_BATCH = 8
_AGENTS_UNDER_RAY = 64
_PARTS_OF_AN_ALGORITHM = "algorithms", "buffers", "runner.hardware"

MakeAlgorithm = Callable[[LearningSettings, torch.device], tuple[Algorithm, UpdateKernels]]


class DeviceChooser(contextlib.ExitStack):
    """Until it is closed, the GPU that a behaviour has taken stays set up for the run."""

    def __init__(self, settings: RunSettings, store_settings: Callable[[], None]) -> None:
        super().__init__()
        self._settings = settings
        self._store_settings = store_settings
        self._is_gpu_set_up = False
        self._has_gpu: bool | None = None

    def choose(
        self, name: str, spec: Spec, learns: bool, first: Steps | None, make: MakeAlgorithm
    ) -> torch.device:
        """``first`` are the behaviour's first steps, unless they are on another machine."""
        settings = self._settings
        if settings.device != "auto":
            device = torch.device(settings.device)
        elif not learns or settings.device_choices.get(name) == "cpu" or not self._finds_gpu():
            device = CPU
        elif name in settings.device_choices:
            device = GPU
        else:
            device = self._faster_device(name, _trial_steps(spec, first), make)
        if device != CPU and not self._is_gpu_set_up:
            self.enter_context(gpu_configured(device, settings.seed or 0))
            self._is_gpu_set_up = True
        return device

    def _finds_gpu(self) -> bool:
        """If there is reason to expect one, it says once why not."""
        if self._has_gpu is None:
            problem = device_problem(GPU)
            self._has_gpu = problem is None
            if problem and (self._settings.device_choices or has_nvidia_card()):
                logger.info("Training uses the CPU, because %s", problem)
        return self._has_gpu

    def _faster_device(self, name: str, steps: Steps, make: MakeAlgorithm) -> torch.device:
        settings = self._settings.for_behavior(name).algorithm
        if isinstance(settings, CustomSettings):
            logger.info(
                "'%s' uses the CPU, because a trial of the GPU would call your algorithm with "
                "made-up steps. To use the GPU, add --set device=cuda.",
                name,
            )
            return CPU
        try:
            with gpu_configured(GPU, 0):
                on_gpu = seconds_per_step(settings, GPU, steps, make)
        except Exception as error:
            reason = _first_line(error)
            logger.info("'%s' uses the CPU, because its trial on the GPU failed: %s", name, reason)
            return self._stored(name, CPU)
        finally:
            with contextlib.suppress(RuntimeError):
                torch.cuda.empty_cache()
        try:
            gain = seconds_per_step(settings, CPU, steps, make) / on_gpu
        except InputError:  # its updates do not fit in the machine's memory
            gain = math.inf
        device = GPU if gain >= _LEAST_GAIN else CPU
        if math.isfinite(gain):
            logger.info(
                "In a short trial with '%s', the GPU was %.1f times as fast as the CPU, so it "
                "uses the %s.",
                *(name, gain, "CPU" if device == CPU else "GPU"),
            )
        return self._stored(name, device)

    def _stored(self, name: str, device: torch.device) -> torch.device:
        self._settings.device_choices[name] = "cpu" if device == CPU else "cuda"
        self._store_settings()
        return device


def refuse_unusable(name: str) -> None:
    if name not in ("auto", "cpu") and (problem := device_problem(torch.device(name))):
        raise InputError(f"'device' is {name}, but {problem} Or use --set device=cpu.")


def device_problem(device: torch.device) -> str | None:
    """Why that GPU cannot be used, if it cannot."""
    with warnings.catch_warnings(record=True) as caught:  # where torch says what it has against one
        warnings.simplefilter("always")
        module = torch.get_device_module(device)
        count = module.device_count() if module.is_available() else 0
        if (device.index or 0) < count:
            try:
                torch.ones(1, device=device).add_(1).item()
                return None
            except Exception as error:  # as when this torch has no kernels for its generation
                return f"the GPU cannot run torch {torch.__version__}: {_first_line(error)}"
    if device.type == "mps":
        return "torch finds no Apple GPU. It needs Apple silicon and a recent macOS."
    if not torch.backends.cuda.is_built():
        cards = " and ".join(nvidia_cards()) or "NVIDIA GPU"
        return (
            f"torch {torch.__version__} is built for the CPU alone, and cannot use your {cards}. "
            f"A GPU helps with cameras and large batches. {GET_CUDA}"
        )
    reason = "".join(f" {_first_line(each.message)}" for each in caught[:1])
    return f"torch {torch.__version__} sees {count} CUDA devices (NVIDIA GPUs).{reason}"


def has_nvidia_card() -> bool:
    return bool(torch.cuda.device_count() or nvidia_cards())


@functools.cache
def nvidia_cards() -> list[str]:
    """As their driver's own program names them. A CPU build of torch cannot see them."""
    if program := shutil.which("nvidia-smi"):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            names = subprocess.check_output(
                [program, "--query-gpu=name", "--format=csv,noheader"],
                stderr=subprocess.DEVNULL,
                timeout=5,
                errors="replace",
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
            return list(dict.fromkeys(filter(None, map(str.strip, names.splitlines()))))
    return []


@contextlib.contextmanager
def gpu_configured(device: torch.device, seed: int) -> Iterator[None]:
    """Seed it. Unless it is told not to, cuDNN also rounds to 10 bits (TF32), which the exported
    model does not, and adds gradients in an order that differs from run to run."""
    module, cudnn = torch.get_device_module(device), torch.backends.cudnn
    with contextlib.ExitStack() as stack:
        stack.callback(module.set_rng_state, module.get_rng_state(device), device)
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))  # which manual_seed goes by
            stack.enter_context(cudnn.flags(cudnn.enabled, deterministic=True, allow_tf32=False))
        module.manual_seed(seed)
        yield


def seconds_per_step(
    settings: LearningSettings, device: torch.device, steps: Steps, make: MakeAlgorithm
) -> float:
    """Of choosing actions and learning, with networks of its own, as these steps come again and
    again."""
    memory = settings.memory_settings
    rounds = max(_TRIAL_ROUNDS_PER_BATCH, memory.sequence_length if memory else 0)
    many = _repeated(steps, math.ceil(settings.batch_size / rounds / len(steps)))
    with torch.random.fork_rng(devices=[]), _quiet():
        algorithm, kernels = make(_for_trial(settings, rounds, len(many)), device)
        policy, spec = algorithm.policy, algorithm.context.spec
        tracker = Tracker(spec, policy.memory_size, algorithm.controller().tracks_groups)
        learning: list[float] = []
        waiting, deadline = 0, math.inf
        # The least time of each is that of a recorded step which nothing has disturbed.
        while len(learning) < 2 or (
            len(learning) < _TRIAL_UPDATES and time.perf_counter() < deadline
        ):
            slots = tracker.match(many)
            seen = tracker.with_memory(many, slots) if policy.memory_size else many
            actions = policy.act(seen.observations, seen.forbidden, algorithm.stochastic)
            transitions, _ = tracker.record(seen, slots, actions)
            algorithm.observe(transitions)
            waiting += len(transitions)
            updates, started = algorithm.updates, time.perf_counter()
            with kernels.applied():
                algorithm.update()
            algorithm.metrics()  # which waits for the GPU
            if updates := algorithm.updates - updates:
                served = updates * getattr(settings, "steps_per_update", 0) or waiting
                learning.append((time.perf_counter() - started) / served)
                waiting, deadline = 0, min(deadline, time.perf_counter() + _TRIAL_SECONDS)
        acting, few = [], seen[np.arange(len(steps))]
        for _ in learning:
            started = time.perf_counter()
            policy.act(few.observations, few.forbidden, algorithm.stochastic)
            acting.append((time.perf_counter() - started) / len(few))
    return min(learning) + min(acting)


def _for_trial(settings: LearningSettings, rounds: int, agents: int) -> LearningSettings:
    """Updates come soon and often, and each does the work that it would do in the run."""
    changes: dict[str, object] = {"rollout_size": settings.batch_size}
    if isinstance(settings, OffPolicySettings):
        changes = {"warmup": WarmupSettings(steps=0), "steps_per_update": agents}
        changes["replay_size"] = 4 * rounds * agents
        if interval := settings.steps_per_signal_update:
            changes["steps_per_signal_update"] = interval * agents / settings.steps_per_update
    if cloning := getattr(settings, "cloning", None):  # an epoch reads the whole recording
        changes["cloning"] = cloning.model_copy(update={"epochs": None})
    return settings.model_copy(update=changes)


def _trial_steps(spec: Spec, first: Steps | None) -> Steps:
    """Real ones show how many agents decide at once, their groups, and how full lists are."""
    if first is not None and first.decision_count:
        first = first[~first.ended]
        places = spec.sensor_places or range(len(spec.sensors))
        observations = tuple(np.nan_to_num(first.observations[i], False, 0, 0, 0) for i in places)
        groups = group_keys(first.keys, first.group_ids)
        groups = np.where(groups, 1 + np.unique(groups, return_inverse=True)[1], 0)
    else:
        groups = np.zeros(_AGENTS_UNDER_RAY)
        observations = tuple(np.ones((len(groups), *s.shape), s.dtype) for s in spec.sensors)
    count, branches = len(groups), spec.discrete_branches
    no, rewards = np.zeros(count, bool), np.linspace(0, 1, count, dtype=np.float32)
    forbidden = np.zeros((count, sum(branches)), bool)
    steps = Steps(
        np.arange(count), observations, rewards, no, no, forbidden, groups.astype(np.int32), rewards
    )
    if first is not None and first.branch_rewards is not None:
        return dataclasses.replace(steps, branch_rewards=rewards[:, None].repeat(len(branches), 1))
    return steps


def _repeated(steps: Steps, times: int) -> Steps:
    """As if from so many copies of the scene."""
    copies, rows = np.divmod(np.arange(times * len(steps)), len(steps))
    steps = steps[rows]
    groups = np.where(steps.group_ids, steps.group_ids + copies * (1 + rows.max()), 0)
    return dataclasses.replace(steps, keys=np.arange(len(rows)), group_ids=groups.astype(np.int32))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """What an algorithm has to say, it says again when it is made for the run. What is said
    of a recording is said only once, so that is let through."""
    loggers = [logging.getLogger(f"unity_rl.{each}") for each in _PARTS_OF_AN_ALGORITHM]
    with contextlib.ExitStack() as stack:
        for each in loggers:
            stack.callback(each.setLevel, each.level)
            each.setLevel(logging.ERROR)
        yield


def _first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") + "."
