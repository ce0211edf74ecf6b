"""What the trainer and an actor send each other: requests, weights, transitions and logs."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from unity_rl._version import __version__
from unity_rl.errors import UnityRLError
from unity_rl.rollout.collector import Controller, Experience
from unity_rl.settings.parameters import Sampler
from unity_rl.settings.run import RunSettings
from unity_rl.types import Spec, Statistic
from unity_rl.unity.process import LOG_NAME, MAX_LOG_BYTES, create_log
from unity_rl.unity.side_channels import RemoteRouter

if TYPE_CHECKING:
    from unity_rl.models.policy import Policy


_MOST_BYTES_AT_ONCE = 1024**2  # of one file, in one report
_COMPARED_BYTES = 4096
_NOISE_LEVELS = ("episodes", "epsilon")  # of ContinuousNoise, and of the other kinds


@dataclass(frozen=True)
class ActorConfig:
    settings: RunSettings  # with this actor's num_envs and seed
    first_worker: int
    channels: RemoteRouter
    log_folder: str  # on the trainer's machine
    version: str = __version__


@dataclass(frozen=True)
class Request:
    """One call to an actor, which it answers with a ``Report``."""

    exchanges: int  # with 0, it only launches its players and awaits their decisions
    controllers: Mapping[str, Controller]  # of the behaviours that it has none for yet
    samplers: Mapping[str, Sampler]
    resets: int  # how many the run has asked for so far
    frames: bytes  # of the user's side channels
    learning_team: int | None = None  # under self-play


@dataclass
class Report:
    experience: dict[str, Experience] = field(default_factory=dict)
    exchanges: int = 0
    is_playing: bool = False  # its players have started
    specs: dict[str, Spec] = field(default_factory=dict)
    teams: dict[str, dict[int, int]] = field(default_factory=dict)
    statistics: list[Statistic] = field(default_factory=list)
    frames: bytes = b""
    restarts: int = 0  # since the last report
    logs: list["LogPiece"] = field(default_factory=list)
    # Each has a logging level, a text, and a topic if it is to be logged once in a run.
    messages: list[tuple[int, str, str]] = field(default_factory=list)
    error: UnityRLError | None = None


class CallResult(NamedTuple):
    """How a call to an actor ended."""

    actor: int
    report: bytes | None  # pickled
    error: str = ""  # Ray's, if there is no report
    cause: str = ""  # its most telling line


class Weights(NamedTuple):
    values: np.ndarray  # the policy's parameters and buffers, end to end
    noise: dict[str, Any]  # its level follows the whole run's episodes and steps


def replicate(controller: Controller, seed: list[int], share: float) -> Controller:
    """With random numbers of its own, and a ``share`` of the warm-up that is left."""
    policy = cast("Policy", controller.policy).replica().cpu()
    warmup, noise = copy.copy(controller.warmup), copy.copy(controller.noise)
    if warmup:
        warmup.remaining = math.ceil(warmup.remaining * share)
        warmup.random = np.random.default_rng([*seed, 0])
    if noise:
        noise.random = np.random.default_rng([*seed, 1])
    return dataclasses.replace(controller, policy=policy, warmup=warmup, noise=noise)


def weights_of(controller: Controller) -> Weights:
    noise = controller.noise
    levels = {name: getattr(noise, name) for name in _NOISE_LEVELS if hasattr(noise, name)}
    return Weights(cast("Policy", controller.policy).flat_weights().numpy(), levels)


def load_weights(replica: Controller, weights: Weights) -> None:
    import torch  # not at the top: the driver never loads it, and players launch before it

    cast("Policy", replica.policy).load_flat_weights(torch.tensor(weights.values))
    for name, level in weights.noise.items():
        setattr(replica.noise, name, level)


class LogPiece(NamedTuple):
    name: str
    offset: int  # the file ends where this piece does
    content: bytes


class LogReader:
    """Follows the players' logs on a node, for ``write_pieces`` to copy into the run folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._ends: dict[str, tuple[int, bytes]] = {}  # how far each is read, and its last bytes

    def read(self, whole: bool = False) -> list[LogPiece]:
        pieces = []
        for path in filter(lambda path: LOG_NAME.fullmatch(path.name), self._folder.glob("*")):
            with contextlib.suppress(OSError), path.open("rb") as file:
                offset, last = self._ends.get(path.name, (0, b""))
                file.seek(offset - len(last))
                if is_new := file.read(len(last)) != last:  # a new launch has written it afresh
                    offset, last = file.seek(0), b""
                room = max(0, MAX_LOG_BYTES - offset)  # the rest comes once the log has been cut
                content = file.read(room if whole else min(room, _MOST_BYTES_AT_ONCE))
                if content or is_new:
                    pieces.append(LogPiece(path.name, offset, content))
                    last = (last + content)[-_COMPARED_BYTES:]
                    self._ends[path.name] = offset + len(content), last
        return pieces


def write_pieces(folder: Path, pieces: Iterable[LogPiece]) -> None:
    for name, offset, content in pieces:
        if LOG_NAME.fullmatch(name):
            path = folder / name
            with contextlib.suppress(OSError):
                is_new = not offset or path.is_symlink()
                with create_log(path) if is_new else path.open("ab") as file:
                    file.truncate(offset)
                    file.seek(offset)
                    file.write(content)


def set_logs_aside(folder: Path, workers: range) -> None:
    for worker in workers:
        with contextlib.suppress(OSError):
            (folder / f"Player-{worker}.log").replace(folder / f"Player-{worker}-failed.log")
