"""Unity players, or the Editor, served from this process."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from queue import Empty, SimpleQueue

from unity_rl.bridge.codec import behavior_name
from unity_rl.bridge.display import VirtualDisplay
from unity_rl.bridge.guardian import Guardian
from unity_rl.bridge.player import Player
from unity_rl.bridge.process import Launch, PlayerProcess
from unity_rl.errors import InputError
from unity_rl.pools.graphics import launch_with_graphics, with_a_display
from unity_rl.settings.run import EnvSettings
from unity_rl.steps import Actions, Spec, Steps

EDITOR_PORT = 5004
_POLL_SECONDS = 0.1
_QUIT_GRACE_SECONDS = 3.0

logger = logging.getLogger(__name__)


class UnityPool:
    def __init__(
        self,
        settings: EnvSettings,
        launch: Launch | None,
        log_folder: Path,
        check_stop: Callable[[], None],
    ) -> None:
        """With no ``launch``, wait for the Editor. ``check_stop`` may raise to end a wait."""
        self.specs: dict[str, Spec] = {}
        self.process_count = settings.worker_count
        self._settings = settings
        self._launch = launch
        self._launches = 0
        self._display: VirtualDisplay | None = None
        self._log_folder = log_folder
        self._check_stop = check_stop
        self._inbox: SimpleQueue[tuple[int, bytes]] = SimpleQueue()
        self._guardian: Guardian | None = None
        self._started = False
        self._names: dict[tuple[int, str], str] = {}  # (worker, name with team) to name
        self._unanswered: list[dict[str, Steps]] = []  # per worker, by name with team
        self._players: list[Player] = []
        self._listen()

    def reset(self) -> None:
        if not self._started:
            self._started = True
            self._start_players()  # the handshake ends with a reset of its own
            return
        self._wait_for_all()
        for player in self._players:
            player.reset()

    def recv(self) -> dict[str, Steps]:
        self._unanswered = self._wait_for_all()
        parts = defaultdict(list)
        known = len(self.specs)
        for player, decoded in zip(self._players, self._unanswered, strict=True):
            for wire_name, steps in decoded.items():
                name = self._names.get((player.index, wire_name))
                parts[name or self._register(player, wire_name)].append(steps)
        if len(self.specs) > known and self._relaunched_with_graphics():
            return self.recv()
        return {name: Steps.concatenate(steps) for name, steps in parts.items()}

    def send(self, actions: Mapping[str, Actions]) -> None:
        used: dict[str, int] = defaultdict(int)
        for player, decoded in zip(self._players, self._unanswered, strict=True):
            reply = {}
            for wire_name, steps in decoded.items():
                if count := steps.decision_count:
                    name = self._names[player.index, wire_name]
                    reply[wire_name] = actions[name][used[name] : used[name] + count]
                    used[name] += count
            player.send(reply)

    def close(self) -> None:
        with contextlib.ExitStack() as cleanup:  # runs last to first, whatever fails
            for part in (self._guardian, self._display):
                if part:
                    cleanup.callback(part.close)
            self._guardian = self._display = None
            self._close_players()

    def _close_players(self) -> None:
        players, self._players = self._players, []
        with contextlib.ExitStack() as cleanup:
            for player in players:
                player.server.dismiss()
                cleanup.callback(player.server.close)
            deadline = time.monotonic() + _QUIT_GRACE_SECONDS
            for player in players:
                if player.process:
                    grace = max(0.0, deadline - time.monotonic()) if player.responsive else 0.0
                    player.process.close(grace)

    def _listen(self) -> None:
        base_port = self._settings.base_port or (None if self._launch else EDITOR_PORT)
        try:
            for index in range(self._settings.worker_count):
                port = base_port + index if base_port else None
                deliver = functools.partial(self._deliver, index)
                self._players.append(Player(index, self._launches, port, self._settings, deliver))
        except BaseException:
            self.close()
            raise

    def _relaunched_with_graphics(self) -> bool:
        launch = self._launch
        images = [s.name for spec in self.specs.values() for s in spec.sensors if s.is_image]
        if not (images and self._guardian and launch and launch.watch_for_cameras):
            return False
        self._launch = launch = dataclasses.replace(launch, watch_for_cameras=False)
        chosen = self._settings.engine.graphics
        relaunch, self._display = launch_with_graphics(launch, chosen, images, self._guardian)
        if relaunch is None:
            return False
        self._close_players()
        self._launch = relaunch
        self._launches += 1  # gives the agents new keys, so that no episode spans the two launches
        self._inbox = SimpleQueue()
        self._listen()
        self._start_players()
        return True

    def _deliver(self, index: int, request: bytes) -> None:
        self._inbox.put((index, request))

    def _start_players(self) -> None:
        if self._launch is None:
            port = self._players[0].server.port
            logger.info("Listening on port %d. Press Play in the Unity Editor.", port)
            return
        self._log_folder.mkdir(parents=True, exist_ok=True)
        self._guardian = self._guardian or Guardian()
        if self._launch.graphics and self._display is None:
            self._launch, self._display = with_a_display(self._launch, self._guardian)
            if self._display and self._display.name is None:
                logger.warning("engine.graphics is true, but there is no display. Install xvfb.")
        for player in self._players:
            log = self._log_folder / f"Player-{player.index}.log"
            player.process = PlayerProcess(self._launch, player.server.port, log, self._guardian)

    def _wait_for_all(self) -> list[dict[str, Steps]]:
        results: list[dict[str, Steps]] = [{} for _ in self._players]
        while waiting := [player for player in self._players if not player.holds_call]:
            started = time.monotonic()
            try:
                call = self._inbox.get(timeout=_POLL_SECONDS)
            except Empty:
                call = None
            # Only time spent here counts toward a timeout: not updates, nor a laptop's sleep.
            waited = min(time.monotonic() - started, 1.0)
            for player in waiting:
                player.add_wait(waited)
            if call is None:
                self._check_stop()
                for player in self._players:
                    player.check_health()
            else:
                index, request = call
                results[index] = self._players[index].receive(request) or {}
        return results

    def _register(self, player: Player, wire_name: str) -> str:
        name = behavior_name(wire_name)
        spec = player.codec.spec(wire_name)
        known = self.specs.setdefault(name, spec)
        if known.fits(spec) and [s.dtype for s in known.sensors] != [s.dtype for s in spec.sensors]:
            raise InputError(f"Give the image sensors of all '{name}' agents one compression type.")
        if not known.fits(spec):
            raise InputError(
                f"Behaviour '{name}' has {known}, but '{wire_name}' in player "
                f"{player.index} has {spec}. Agents that differ need different behaviour names."
            )
        self._names[player.index, wire_name] = name
        return name
