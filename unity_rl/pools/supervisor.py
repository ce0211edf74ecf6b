"""Keeps a pool's players running: launches them, waits for them, and replaces the failed."""

import contextlib
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from unity_rl.errors import PausedError, PlayerError, StoppedError
from unity_rl.limits import allow_files_for
from unity_rl.pools.base import count_restart
from unity_rl.pools.graphics import Graphics
from unity_rl.types import Statistic, Steps
from unity_rl.unity.event_loop import EventLoop
from unity_rl.unity.player import Player
from unity_rl.unity.process import PlayerProcess, make_log_folder
from unity_rl.unity.protocol import PlayerConfig
from unity_rl.unity.watchdog import Watchdog

EDITOR_PORT = 5004
_POLL_SECONDS = 0.1
_LONGEST_COUNTED_WAIT = 1.0  # a laptop's sleep must not look like a frozen player
_QUIT_GRACE_SECONDS = 3.0
_EXIT_POLL_SECONDS = 0.005
_SEEDS_PER_LAUNCH = 10_007  # more than there can be workers
_MOST_UNREAD_STATISTICS = 100_000

Calls = dict[Player, dict[str, Steps]]  # the entries of each, by behaviour name with team

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class PlayerSupervisor:
    config: PlayerConfig
    program: Sequence[str] | None  # with none, it serves the Editor
    graphics: Graphics
    log_folder: Path
    check_stop: Callable[[], None]  # may raise to end a wait
    wait_for_play: bool
    first_worker: int

    def __post_init__(self) -> None:
        self.wait_for_play = self.wait_for_play and self.program is None
        self.restarts = 0
        self.waited_seconds = 0.0
        self.lost_workers: list[int] = []
        self.statistics: deque[Statistic] = deque(maxlen=_MOST_UNREAD_STATISTICS)
        self._settings = self.config.settings
        self._workers = range(self.first_worker, self.first_worker + self._settings.worker_count)
        allow_files_for(len(self._workers))
        self._owner = os.getpid()
        self._watchdog: Watchdog | None = None
        self._loop = EventLoop()
        self._inbox: deque[tuple[Player, bytes]] = deque()
        self._failures: dict[int, list[float]] = {index: [] for index in self._workers}  # times
        self._headless_crashes: set[float] = set()  # among those
        self._uncounted: set[float] = set()  # those that do not count toward max_restarts
        self._calls: Calls = {}
        self._last_poll = time.perf_counter()
        self.players: list[Player] = []
        self._listen(launch_number=0)

    def start(self) -> None:
        if self.program is None:
            port = self.players[0].server.port
            logger.info("Listening on port %d. Press Play in the Unity Editor.", port)
            return
        make_log_folder(self.log_folder)
        self._watchdog = self._watchdog or Watchdog()
        self.graphics.start(self._workers)
        for player in self.players:
            self._start(player)

    def wait(self, for_all: bool = False) -> Calls:
        """The next call of at least one player, and in lockstep of all, in their order.

        One that is starting again holds up no other, even then. If ``check_stop`` ends the wait,
        the next takes it up again.
        """
        self._loop.refuse_forked_child()
        is_optional = self._is_rejoining if for_all else self._is_optional
        calls = self._calls
        while awaited := [player for player in self.players if not player.holds_call]:
            must_wait = not calls or not all(map(is_optional, awaited))
            call = self._next_call(awaited, _POLL_SECONDS if must_wait else 0)
            if call is None:
                self.check_stop()
            for player in call[:1] if call else self.players:
                try:
                    if call is None:
                        player.check_health()
                    elif player in self.players:  # and not one that has been replaced since
                        entries = player.receive(call[1])
                        if entries is not None:
                            calls[player] = entries
                except (PlayerError, StoppedError) as error:
                    calls.pop(player, None)
                    is_silent = call is None  # it crashed or froze
                    if is_silent and self._retry_with_graphics(player, error):
                        break
                    self._replace(player, error, is_silent)
            if call is None and calls and not must_wait:
                break
        self._calls = {}
        return {player: calls[player] for player in self.players if player in calls}

    def relaunch_with_graphics(self, image_sensors: Sequence[str]) -> bool:
        """Whether the players were replaced, so that their last calls are void."""
        if not self.graphics.turn_on_for_images(image_sensors, self._workers):
            return False
        have_graphics = [bool(each.process and each.process.has_graphics) for each in self.players]
        if any(have_graphics):  # tried after crashes, and now a camera explains the crashes
            self._uncounted |= self._headless_crashes
        if all(have_graphics):
            return False
        self._relaunch_all()
        return True

    def close(self) -> None:
        if os.getpid() != self._owner:  # a forked child is exiting, and its parent plays on
            return
        with contextlib.ExitStack() as cleanup:  # runs last to first, whatever fails
            cleanup.callback(self._loop.close)
            if self._watchdog:
                cleanup.callback(self._watchdog.close)
            cleanup.callback(self.graphics.close)
            self._watchdog = None
            self._close_players()

    def _is_rejoining(self, player: Player) -> bool:
        return not player.is_playing and bool(self._failures[player.index])

    def _is_optional(self, player: Player) -> bool:
        """All are awaited until their first decision, so that a bad start is reported at once."""
        runs_freely = self._has_started(player) and not self._settings.lockstep
        return self._is_rejoining(player) or runs_freely

    def _has_started(self, player: Player) -> bool:
        return player.has_decided or bool(self._failures[player.index])

    def _next_call(self, awaited: list[Player], timeout: float) -> tuple[Player, bytes] | None:
        if self._inbox:  # one wait often brings several
            return self._inbox.popleft()
        started = time.perf_counter()  # on Windows, monotonic() moves in steps of 16 ms
        self._loop.run_until(lambda: self._inbox, timeout)
        call = self._inbox.popleft() if self._inbox else None
        now = time.perf_counter()
        self.waited_seconds += now - started
        # Updates do not count toward a timeout, unless the player is one that nothing waits for.
        for player in awaited:
            if player.has_connected or not self.wait_for_play:
                since = self._last_poll if self._is_optional(player) else started
                player.add_wait(min(now - since, _LONGEST_COUNTED_WAIT))
        self._last_poll = now
        return call

    def _retry_with_graphics(self, player: Player, error: Exception) -> bool:
        """Whether all the players were replaced, after this one's first launch came to nothing."""
        process = player.process
        if not process or process.has_graphics or self._has_started(player):
            return False
        if not self.graphics.can_turn_on():
            return False
        process.close()
        self.graphics.turn_on_after_bad_start(_first_line(error) + _set_log_aside(process))
        player.process = None
        self._relaunch_all()
        return True

    def _relaunch_all(self) -> None:
        """This is no restart: the seeds stay, and so does the quota."""
        launch_number = 1 + max(player.launch for player in self.players)
        self.lost_workers += [player.index for player in self.players if player.has_decided]
        self._calls.clear()
        self._close_players()
        self._listen(launch_number)
        for player in self.players:
            self._start(player)

    def _replace(self, player: Player, error: PlayerError | StoppedError, is_silent: bool) -> None:
        """Raises the error, unless a new launch is in order."""
        failures, process = self._failures[player.index], player.process
        if process and is_silent:
            error.args = (f"{error}{self.graphics.advice(player.index, process.has_graphics)}",)
        if process is None:
            if not self.wait_for_play:
                raise error
        elif not self._has_started(player):
            raise error
        else:
            counted = [each for each in failures if each not in self._uncounted]
            count = count_restart(self._settings, counted, error)

        failures.append(time.monotonic())
        if process and is_silent and not process.has_graphics:
            self._headless_crashes.add(failures[-1])
        self.lost_workers.append(player.index)
        player.server.tell_to_quit()
        if process:
            process.close()
        player.server.close()
        replacement = self._new_player(player.index, player.launch + 1)
        self.players[self.players.index(player)] = replacement
        if process is None:
            raise PausedError(str(error)) from error
        self.restarts += 1
        notes = _set_log_aside(process)
        if is_silent:
            notes += self.graphics.choose_for_restart(player.index, process.has_graphics, failures)
        logger.warning("%s Launching it again (%s).%s", _first_line(error), count, notes)
        self._start(replacement)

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
        base_port = settings.base_port or (None if self.program else EDITOR_PORT)
        # With its old seed, a player would repeat its episodes, and perhaps its crash.
        seed = (settings.seed or 0) + index + _SEEDS_PER_LAUNCH * len(self._failures[index])
        return Player(
            index,
            launch_number,
            base_port + index if base_port else None,
            seed % 2**31,
            self.config,
            self._loop,
            deliver=lambda player, request: self._inbox.append((player, request)),
            report=self.statistics.extend,
        )

    def _start(self, player: Player) -> None:
        assert self.program and self._watchdog
        log = self.log_folder / f"Player-{player.index}.log"
        player.process = PlayerProcess(
            self.program,
            self._settings.env_args,
            player.server.port,
            log,
            self._watchdog,
            self.graphics.is_on(player.index),
            self.graphics.display_variables,
        )

    def _close_players(self) -> None:
        players, self.players = self.players, []
        with contextlib.ExitStack() as cleanup:
            for player in players:
                player.server.tell_to_quit()
                cleanup.callback(player.server.close)
            deadline = time.monotonic() + _QUIT_GRACE_SECONDS
            for player in players:
                if player.process:
                    if player.responsive:
                        self._wait_for_exit(player.process, deadline)
                    player.process.close()

    def _wait_for_exit(self, process: PlayerProcess, deadline: float) -> None:
        """A player that is still simulating hears that it must quit only at its next call."""
        while not process.exit_description() and time.monotonic() < deadline:
            self._loop.run_until(process.exit_description, _EXIT_POLL_SECONDS)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _set_log_aside(process: PlayerProcess) -> str:
    """Returns a sentence that says where it is, if there is one."""
    log = process.set_log_aside()
    return f" Its log is {log}." if log else ""
