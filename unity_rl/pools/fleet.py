"""A pool's players through their lives: launching, waiting, replacing the failed, and closing."""

import contextlib
import dataclasses
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from queue import Empty, SimpleQueue

from unity_rl.bridge.dialects import Briefing
from unity_rl.bridge.display import VirtualDisplay
from unity_rl.bridge.guardian import Guardian
from unity_rl.bridge.player import Player
from unity_rl.bridge.process import Launch, PlayerProcess
from unity_rl.errors import PausedError, PlayerError, StoppedError
from unity_rl.pools.graphics import launch_with_graphics, with_a_display
from unity_rl.pools.quota import count_restart
from unity_rl.settings.run import EnvSettings
from unity_rl.steps import Statistic, Steps

EDITOR_PORT = 5004
_POLL_SECONDS = 0.1
_LONGEST_COUNTED_WAIT = 1.0  # a laptop's sleep must not look like a frozen player
_QUIT_GRACE_SECONDS = 3.0
_SEEDS_PER_LAUNCH = 10_007  # more than there can be workers
_MOST_UNREAD_STATISTICS = 100_000

Calls = dict[Player, dict[str, Steps]]  # the entries of each, by behaviour name with team

logger = logging.getLogger(__name__)


class Fleet:
    def __init__(
        self,
        settings: EnvSettings,
        launch: Launch | None,
        log_folder: Path,
        check_stop: Callable[[], None],
        briefing: Briefing,
        wait_for_play: bool = False,
        first_worker: int = 0,
    ) -> None:
        """With no ``launch``, serve the Editor. ``check_stop`` may raise to end a wait."""
        self.size = settings.worker_count
        self.briefing = briefing
        self._workers = range(first_worker, first_worker + self.size)
        self.restarts = 0
        self.waited_seconds = 0.0
        self.lost_workers: list[int] = []
        self.statistics: deque[Statistic] = deque(maxlen=_MOST_UNREAD_STATISTICS)
        self._settings = settings
        self._launch = launch
        self._log_folder = log_folder
        self._check_stop = check_stop
        self._wait_for_play = wait_for_play and launch is None
        self._display: VirtualDisplay | None = None
        self._guardian: Guardian | None = None
        self._inbox: SimpleQueue[tuple[Player, bytes]] = SimpleQueue()
        self._failures: dict[int, list[float]] = {index: [] for index in self._workers}  # times
        self._calls: Calls = {}
        self._last_look = time.monotonic()
        self.players: list[Player] = []
        self._listen(launch_number=0)

    def start(self) -> None:
        if self._launch is None:
            port = self.players[0].server.port
            logger.info("Listening on port %d. Press Play in the Unity Editor.", port)
            return
        self._log_folder.mkdir(parents=True, exist_ok=True)
        self._guardian = self._guardian or Guardian()
        if (self._launch.graphics or self._has_monitor) and self._display is None:
            self._launch, self._display = with_a_display(self._launch, self._guardian)
            if self._display and self._display.name is None:
                logger.warning("Graphics are asked for, but there is no display. Install xvfb.")
        for player in self.players:
            self._start(player)

    def wait(self, for_all: bool = False) -> Calls:
        """The next call of at least one player, and in lockstep of all, in their order.

        One that is starting again holds up no other, even then. If ``check_stop`` ends the wait,
        the next takes it up again.
        """
        is_optional = self._is_rejoining if for_all else self._is_optional
        calls = self._calls
        while awaited := [player for player in self.players if not player.holds_call]:
            must_wait = not calls or not all(map(is_optional, awaited))
            call = self._next_call(awaited, _POLL_SECONDS if must_wait else 0)
            if call is None:
                self._check_stop()
            for player in call[:1] if call else self.players:
                try:
                    self._attend(player, call[1] if call else None, calls)
                except (PlayerError, StoppedError) as error:
                    calls.pop(player, None)
                    self._replace(player, error)
            if call is None and calls and not must_wait:
                break
        self._calls = {}
        return {player: calls[player] for player in self.players if player in calls}

    def relaunch_with_graphics(self, image_sensors: Sequence[str]) -> bool:
        """Whether the players were replaced, so that their last calls are void."""
        launch = self._launch
        if not (image_sensors and self._guardian and launch and launch.watch_for_cameras):
            return False
        self._launch = launch = dataclasses.replace(launch, watch_for_cameras=False)
        if self._settings.engine.monitor:
            if self._workers != range(1):
                logger.warning("With engine.monitor, cameras see nothing but in player 0.")
            return False
        relaunch, self._display = launch_with_graphics(
            launch, self._settings.engine.graphics, image_sensors, self._guardian
        )
        if relaunch is None:
            return False
        launch_number = 1 + max(player.launch for player in self.players)
        self._close_players()
        self._launch = relaunch
        self.lost_workers += self._workers
        self._listen(launch_number)
        self.start()
        return True

    def close(self) -> None:
        with contextlib.ExitStack() as cleanup:  # runs last to first, whatever fails
            for part in (self._guardian, self._display):
                if part:
                    cleanup.callback(part.close)
            self._guardian = self._display = None
            self._close_players()

    @property
    def _has_monitor(self) -> bool:
        engine = self._settings.engine
        is_wanted = engine.monitor and engine.graphics is not False
        return is_wanted and self._settings.kind == "build" and 0 in self._workers

    def _is_rejoining(self, player: Player) -> bool:
        return not player.is_playing and bool(self._failures[player.index])

    def _is_optional(self, player: Player) -> bool:
        """All are awaited until their first decision, so that a bad start is reported at once."""
        has_started = player.has_decided or bool(self._failures[player.index])
        return self._is_rejoining(player) or (has_started and not self._settings.lockstep)

    def _next_call(self, awaited: list[Player], timeout: float) -> tuple[Player, bytes] | None:
        started = time.monotonic()
        try:
            call = self._inbox.get(timeout=timeout)
        except Empty:
            call = None
        now = time.monotonic()
        self.waited_seconds += now - started
        # Updates do not count toward a timeout, unless the player is one that nothing waits for.
        for player in awaited:
            if player.has_connected or not self._wait_for_play:
                since = self._last_look if self._is_optional(player) else started
                player.add_wait(min(now - since, _LONGEST_COUNTED_WAIT))
        self._last_look = now
        return call

    def _attend(self, player: Player, request: bytes | None, calls: Calls) -> None:
        if request is None:
            player.check_health()
        elif player in self.players:  # not the last words of one since replaced
            entries = player.receive(request)
            if entries is not None:
                calls[player] = entries

    def _replace(self, player: Player, error: PlayerError | StoppedError) -> None:
        """Raises the error, unless a new launch is in order."""
        failures = self._failures[player.index]
        if player.process is None:
            if not self._wait_for_play:
                raise error
        elif not (player.has_decided or failures):
            raise error
        else:
            count = count_restart(self._settings, failures, error)

        failures.append(time.monotonic())
        self.lost_workers.append(player.index)
        player.server.dismiss()
        if player.process:
            player.process.close(grace=0)
        player.server.close()
        successor = self._new_player(player.index, player.launch + 1)
        self.players[self.players.index(player)] = successor
        if player.process is None:
            raise PausedError(str(error)) from error
        self.restarts += 1
        log = player.process.set_log_aside()
        logger.warning(
            "%s Launching it again (%s).%s",
            *(str(error).partition("\n")[0], count, f" Its log is {log}." if log else ""),
        )
        self._start(successor)

    def _listen(self, launch_number: int) -> None:
        try:
            for index in self._workers:
                self.players.append(self._new_player(index, launch_number))
        except BaseException:
            self.close()
            raise

    def _new_player(self, index: int, launch_number: int) -> Player:
        """A new launch number gives the agents new keys, so that no episode spans two launches."""
        settings = self._settings
        base_port = settings.base_port or (None if self._launch else EDITOR_PORT)
        # With its old seed, a player would repeat its episodes, and perhaps its crash.
        seed = (settings.seed or 0) + index + _SEEDS_PER_LAUNCH * len(self._failures[index])
        return Player(
            index,
            launch_number,
            base_port + index if base_port else None,
            seed % 2**31,
            settings,
            self.briefing,
            deliver=lambda player, request: self._inbox.put((player, request)),
            report=self.statistics.extend,
        )

    def _start(self, player: Player) -> None:
        assert self._launch and self._guardian
        log = self._log_folder / f"Player-{player.index}.log"
        launch = self._launch
        if self._settings.engine.monitor:
            launch = dataclasses.replace(launch, graphics=self._has_monitor and player.index == 0)
        player.process = PlayerProcess(launch, player.server.port, log, self._guardian)

    def _close_players(self) -> None:
        players, self.players = self.players, []
        with contextlib.ExitStack() as cleanup:
            for player in players:
                player.server.dismiss()
                cleanup.callback(player.server.close)
            deadline = time.monotonic() + _QUIT_GRACE_SECONDS
            for player in players:
                if player.process:
                    grace = max(0.0, deadline - time.monotonic()) if player.responsive else 0.0
                    player.process.close(grace)
