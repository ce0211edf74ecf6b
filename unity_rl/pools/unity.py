"""Unity players, or the Editor, as an ``EnvPool``, with checks that their agents agree."""

import logging
from collections import defaultdict
from collections.abc import Mapping

from unity_rl.errors import InputError
from unity_rl.pools.base import SharedState
from unity_rl.pools.supervisor import Calls, PlayerSupervisor
from unity_rl.settings.parameters import Sampler
from unity_rl.settings.run import EngineSettings
from unity_rl.types import Actions, Spec, Statistic, Steps, key_streams
from unity_rl.unity.codec import behavior_name, team_of
from unity_rl.unity.images import order_matters, package_order
from unity_rl.unity.player import Player


class UnityPool:
    """Joins the players' entries by behaviour, and splits the actions among them again."""

    def __init__(self, supervisor: PlayerSupervisor, shared: SharedState) -> None:
        self.specs: dict[str, Spec] = {}
        self.teams: dict[str, dict[int, int]] = {}
        self.process_count = supervisor.config.settings.worker_count
        self._supervisor = supervisor
        self._image_order = supervisor.config.settings.float_image_order
        self._shared = shared
        self._first_specs: dict[str, Spec] = {}  # by name with team
        self._started = self._was_reset = False
        self._names: dict[tuple[int, int, str], str] = {}  # by worker, launch and name with team
        self._unanswered: Calls = {}

    @property
    def restarts(self) -> int:
        return self._supervisor.restarts

    @property
    def waited_seconds(self) -> float:
        return self._supervisor.waited_seconds

    def start(self) -> None:
        if not self._started:
            self._started = True
            self._supervisor.start()

    def reset(self) -> None:
        self.start()
        if self._was_reset:  # the handshake ends with the first
            self._supervisor.wait(for_all=True)
            for player in self._supervisor.players:
                if player.holds_call:
                    player.reset()
        self._was_reset = True

    def recv(self) -> dict[str, Steps]:
        self._unanswered = self._supervisor.wait()
        parts = defaultdict(list)
        known = len(self.specs)
        for player, entries in self._unanswered.items():
            for wire_name, steps in entries.items():
                parts[self._name(player, wire_name, steps)].append(steps)
        if len(self.specs) > known:
            images = [s.name for spec in self.specs.values() for s in spec.sensors if s.is_image]
            if self._supervisor.relaunch_with_graphics(images):
                return self.recv()
        return {name: Steps.concatenate(steps) for name, steps in parts.items()}

    def send(self, actions: Mapping[str, Actions]) -> None:
        used: dict[str, int] = defaultdict(int)
        for player, entries in self._unanswered.items():
            reply = {}
            for wire_name, steps in entries.items():
                if count := steps.decision_count:
                    name = self._name(player, wire_name, steps)
                    reply[wire_name] = actions[name][used[name] : used[name] + count]
                    used[name] += count
            player.send(reply)

    def set_parameters(self, samplers: Mapping[str, Sampler]) -> bool:
        config = self._supervisor.config
        config.parameters = {**config.parameters, **samplers}
        return any(player.protocol.listens_only_at_reset for player in self._supervisor.players)

    def set_engine(self, engine: EngineSettings) -> None:
        """From the next ``reset`` on."""
        self._supervisor.config.engine = engine

    @property
    def scene_ended(self) -> bool:
        """Whether the last ``recv`` held the scene-wide ending of a legacy build."""
        return any(player.protocol.scene_ended for player in self._unanswered)

    def take_lost_workers(self) -> list[int]:
        lost, self._supervisor.lost_workers = self._supervisor.lost_workers, []
        return lost

    def take_statistics(self) -> list[Statistic]:
        statistics = list(self._supervisor.statistics)
        self._supervisor.statistics.clear()
        return statistics

    def close(self) -> None:
        self._supervisor.close()

    def _name(self, player: Player, wire_name: str, steps: Steps) -> str:
        key = player.index, player.launch, wire_name
        if key not in self._names:
            name = self._names[key] = self._register(player, wire_name)
            self.teams.setdefault(name, {})[int(key_streams(steps.keys)[0])] = team_of(wire_name)
        return self._names[key]

    def _has_named(self, player: Player, name: str) -> bool:
        launch = player.index, player.launch
        return any(key[:2] == launch and each == name for key, each in self._names.items())

    def _register(self, player: Player, wire_name: str) -> str:
        name = behavior_name(wire_name)
        spec = player.protocol.spec(wire_name)
        known = self.specs.setdefault(name, spec)
        first = self._first_specs.setdefault(wire_name, spec)
        if player.launch:
            _check_after_relaunch(name, first, spec, is_editor=player.process is None)
        if not known.has_shapes_of(spec) and player.launch and not self._has_named(player, name):
            raise InputError(
                f"Behaviour '{name}' had {known}, and since its player started again it has "
                f"{spec}. Undo that change to the scene and add --resume, or start a new run."
            )
        who = f"'{wire_name}' in player {player.index}"
        _check_shares_policy(name, known, spec, who, self._shared)
        check_image_order(self._image_order, spec, self._shared)
        return name


def check_image_order(setting: str, spec: Spec, shared: SharedState) -> None:
    """Say so if ``float_image_order`` contradicts the package that the player announced."""
    names = ", ".join(repr(sensor.name) for sensor in spec.sensors if order_matters(sensor))
    version = spec.package_version
    if not (names and version) or setting in ("auto", package_order(version)):
        return
    if version == "4.0.0":  # git checkouts went on saying that after their order had changed
        shared.log_once(
            logging.INFO,
            f"Reading the uncompressed images {names} in chw order, as float_image_order says. "
            "That suits a git checkout of ML-Agents from after the release of 4.0.0, but not the "
            "release itself.",
            topic="image order",
        )
        return
    shared.log_once(
        logging.WARNING,
        f"The uncompressed images {names} are SCRAMBLED: this game's ML-Agents package {version} "
        f"sends them in {package_order(version)} order, but float_image_order is {setting} (a "
        "stored run keeps the order that it began with). Inside Unity a model gets the true "
        "images, so one that learns from these plays worse there than any score here says. Add "
        "--set float_image_order=auto, and if the policy has already learned from scrambled "
        "images, train a new run.",
        topic="image order",
    )


def _check_after_relaunch(name: str, before: Spec, now: Spec, is_editor: bool) -> None:
    """The same team of a behaviour, in a player that has started again."""
    try:
        order = now.sensor_order(before)
        has_moved = order is not None and list(order) != sorted(order)
    except InputError:
        # Several are renamed. In a build, it is likelier that another agent happens to come first.
        has_moved = is_editor
    if has_moved:
        raise InputError(
            f"Behaviour '{name}' had the sensors {_names(before)}, and since its player started "
            f"again it has {_names(now)}. Unity sorts sensors by name, so the policy's inputs may "
            "have changed places. Run the same command with --resume, which matches them by name."
        )


def _check_shares_policy(name: str, known: Spec, spec: Spec, who: str, shared: SharedState) -> None:
    """All the agents of a behaviour share its policy by position, as they do inside Unity."""
    if not known.has_shapes_of(spec):
        raise InputError(
            f"Behaviour '{name}' has {known}, but {who} has {spec}. Agents that differ need "
            "different behaviour names."
        )
    if [sensor.dtype for sensor in known.sensors] != [sensor.dtype for sensor in spec.sensors]:
        raise InputError(
            f"Some agents of '{name}' compress an image sensor and others do not. Give that sensor "
            "one compression type in all of them, and rebuild."
        )
    if not known.fits(spec):
        shared.log_once(
            logging.WARNING,
            f"Some agents of '{name}' have the sensors {_names(known)}, and others have "
            f"{_names(spec)}. One policy reads them by position, here and inside Unity, so it "
            "finds the same sensor in different places. Unity sorts sensors by name: rename them "
            "so that they sort alike.",
            topic=f"sensors of {name}",
        )


def _names(spec: Spec) -> str:
    return ", ".join(repr(sensor.name) for sensor in spec.sensors)
