"""What the learner and an actor send each other."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from unity_rl import __version__
from unity_rl.bridge.channels import Relay
from unity_rl.cluster.logs import LogPiece
from unity_rl.errors import UnityRLError
from unity_rl.experience.collector import Controller, Experience
from unity_rl.settings.parameters import Sampler
from unity_rl.settings.run import RunSettings
from unity_rl.steps import Spec, Statistic


@dataclass(frozen=True)
class Assignment:
    settings: RunSettings  # with this actor's num_envs and seed
    first_worker: int
    relay: Relay
    log_folder: str  # at the learner
    version: str = __version__


@dataclass(frozen=True)
class Orders:
    exchanges: int  # with 0, it only launches its players and hears their first decisions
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
    logs: list[LogPiece] = field(default_factory=list)
    # Each has a logging level, a text, and a topic if it is to be said once in a run.
    messages: list[tuple[int, str, str]] = field(default_factory=list)
    error: UnityRLError | None = None


class Answer(NamedTuple):
    """How a call to an actor ended."""

    actor: int
    report: bytes | None  # pickled
    error: str = ""  # Ray's, if there is no report
    cause: str = ""  # its most telling line
