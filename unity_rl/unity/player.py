"""One running copy of the game, as the trainer sees it: its handshake, calls and timeouts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import DecodeError

from unity_rl.errors import PlayerError, PlayerQuitError, StoppedError
from unity_rl.types import Actions, Statistic, Steps
from unity_rl.unity.codec import STATUS_CONTINUE
from unity_rl.unity.event_loop import EventLoop
from unity_rl.unity.legacy import LegacyProtocol, legacy_version
from unity_rl.unity.process import PlayerProcess
from unity_rl.unity.protocol import ModernProtocol, PlayerConfig
from unity_rl.unity.server import PlayerServer
from unity_rl.unity.side_channels import read_statistics

_EXIT_WAIT_SECONDS = 2.0


@dataclass(eq=False)
class Player:
    """Answers the two calls of the handshake itself; every later call waits for the pool."""

    index: int
    launch: int
    port: int | None  # None picks a free one
    seed: int
    config: PlayerConfig
    loop: EventLoop
    deliver: Callable[["Player", bytes], None]
    report: Callable[[list[Statistic]], None]

    def __post_init__(self) -> None:
        known = self.index, self.launch, self.seed, self.config
        self.protocol: ModernProtocol | LegacyProtocol = ModernProtocol(*known)
        self.process: PlayerProcess | None = None  # stays None for the Editor
        self.holds_call = False  # it is waiting for actions or a reset
        self.has_decided = False
        self._timeout = self.config.settings.timeout_wait
        self._calls = 0
        self._silent_seconds = 0.0
        self._seconds_without_decision = 0.0
        self.server = PlayerServer(
            self.loop, self.port, lambda request: self.deliver(self, request)
        )

    @property
    def has_connected(self) -> bool:
        return self._calls > 0

    @property
    def is_playing(self) -> bool:
        return self._calls > 2

    @property
    def responsive(self) -> bool:
        """Whether it can be expected to quit when told to. It ignores that during the handshake."""
        return self.is_playing and self._silent_seconds < self._timeout

    def receive(self, request: bytes) -> dict[str, Steps] | None:
        """The entries in a call, or None if it was part of the handshake."""
        output = self._parse(request)
        self._calls += 1
        self._silent_seconds = 0.0
        if self._calls == 1:
            if version := legacy_version(output.rl_initialization_output.communication_version):
                known = self.index, self.launch, self.seed, self.config
                self.protocol = LegacyProtocol(version, *known)
                output = self._parse(request)
            self.server.reply(self.protocol.handshake(output))
            self._seconds_without_decision = 0.0
            return None
        decoded = self.protocol.decode(output)
        if frames := output.rl_output.side_channel:
            self.report(read_statistics(frames))
            self.config.channels.deliver(frames)
        if self._calls == 2:
            self.reset()
            return None
        self.holds_call = True
        if any(steps.decision_count for steps in decoded.values()):
            self.has_decided = True
            self._seconds_without_decision = 0.0
        elif self._seconds_without_decision > self._timeout:
            raise self._no_decision_error()
        return decoded

    def send(self, actions: Mapping[str, Actions]) -> None:
        self.holds_call = False
        self.server.reply(self.protocol.encode(actions))

    def reset(self) -> None:
        self.holds_call = False
        self.server.reply(self.protocol.reset())

    def add_wait(self, seconds: float) -> None:
        self._silent_seconds += seconds
        self._seconds_without_decision += seconds

    def check_health(self) -> None:
        if self.process and (ending := self.process.exit_description()):
            when = "before it connected" if self._calls == 0 else "while connected"
            raise self._error(f"{ending} {when}.")
        if self._silent_seconds < self._timeout:
            return
        if self._calls == 0:
            advice = (
                "Check that the scene has an active Agent whose Behavior Type is Default"
                if self.process
                else f"Press Play in the Editor, with its ML-Agents port set to {self.server.port}"
            )
            raise self._timeout_error("never connected", advice)
        if not self.has_decided:
            raise self._no_decision_error()
        raise self._timeout_error(
            "stopped answering", "It is frozen or paused, or its agents no longer ask for decisions"
        )

    def _parse(self, request: bytes) -> Any:
        try:
            message = self.protocol.envelope.FromString(request)
        except DecodeError as error:
            raise self._error("sent something that is not an ML-Agents message.") from error
        if message.header.status != STATUS_CONTINUE:
            raise self._quit_error()
        return message.unity_output

    def _no_decision_error(self) -> PlayerError:
        return self._timeout_error(
            "connected, but no agent asked for a decision",
            "Add a Decision Requester to the agent or call RequestDecision(), and set its "
            "Behavior Type to Default",
        )

    def _quit_error(self) -> Exception:
        self.server.tell_to_quit()
        if self.process is None:
            return StoppedError("Play mode was stopped in the Editor.")
        ending = self.process.exit_description(wait=_EXIT_WAIT_SECONDS)
        return self._error(
            f"closed the connection{f' and {ending}' if ending else ''}. "
            "Look for a call to Application.Quit, or a closed window.",
            PlayerQuitError,
        )

    def _timeout_error(self, stage: str, advice: str) -> PlayerError:
        return self._error(
            f"{stage} (waited {self._timeout:g} s). {advice}. "
            "If it only needs more time, raise --timeout-wait."
        )

    def _error(self, what: str, kind: type[PlayerError] = PlayerError) -> PlayerError:
        if self.process is None:
            return kind(f"The Editor {what}")
        return kind(f"Player {self.index} {what}\n{self.process.log_tail()}")
