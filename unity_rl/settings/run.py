"""The settings of a run and of the environment it plays in."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from unity_rl.settings.algorithms import (
    SETTINGS_OF,
    AlgorithmSettings,
    AutoSettings,
    OffPolicySettings,
    SACSettings,
    TraceLines,
    algorithm_name,
)
from unity_rl.settings.fields import (
    Count,
    Fraction,
    Integer,
    NonNegative,
    Positive,
    PositiveCount,
    Scope,
    Section,
    When,
    setting,
    unused_settings,
)
from unity_rl.settings.parameters import Parameter
from unity_rl.settings.yaml_text import merged

FORMAT_VERSION = 2  # see migration.py
GYM_COPIES = 20
NOT_IN_A_FOLDER_NAME = re.compile(r'[\x00-\x1f/\\:*?"<>|]')
RESTART_SETTINGS = ("max_restarts", "restart_period", "max_lifetime_restarts")
# Those that a game is unlikely to have too.
_OUR_FLAGS = (
    *("--resume", "--force", "--run-id", "--results-dir", "--initialize-from", "--inference"),
    *("--num-envs", "--max-steps", "--no-graphics", "--set", "--render", "--video"),
)

EnvKind = Literal["build", "editor", "gym", "standin"]
_Int32 = Annotated[Count, Field(lt=2**31)]

_HAS_PLAYERS = When("`env` is not a Gymnasium environment", lambda s: s.run.kind != "gym")
_IS_GYM = When("`env` is a Gymnasium environment", lambda s: s.run.kind == "gym")
_HAS_TARGET = When("`target_return` is set", lambda s: s.section.target_return is not None)
_IS_LAUNCHED = When("`env` is not `editor`", lambda s: s.run.kind != "editor")


class EngineSettings(Section):
    conditions = (
        When(
            "`env` is a build or the Editor. Stand-ins and Gymnasium always run at full speed",
            lambda s: s.run.kind in ("build", "editor"),
        ),
    )

    graphics: bool | None = setting(
        None,
        "`true` starts a build with graphics, and `false` never does. By default a build starts "
        "without, which is faster, and is launched again with them if it turns out to have an "
        "image sensor.",
        _IS_LAUNCHED,
        unset="Automatic",
    )
    monitor: bool = setting(
        False,
        "Give the first player a window, so that you can watch it train. The others have none.",
        _IS_LAUNCHED,
        When("`engine.graphics` is not false", lambda s: s.section.graphics is not False),
    )
    time_scale: Annotated[float, Field(ge=1, le=1e6)] = setting(
        20.0,
        "How many times faster than real time the game runs. The Editor allows up to 100. Lower it "
        "if the game's physics go wrong at speed.",
        usual="1 to 100",
    )
    width: Annotated[_Int32, Field(gt=0)] = setting(84, "The width of the window, in pixels.")
    height: Annotated[_Int32, Field(gt=0)] = setting(84, "The height of the window, in pixels.")
    quality_level: _Int32 = setting(
        5, "The number of one of the project's quality levels. Lower ones render faster."
    )
    target_frame_rate: Annotated[Integer, Field(ge=-1, lt=2**31)] = setting(
        -1, "The most frames that Unity draws in a second. −1 is no limit."
    )
    capture_frame_rate: _Int32 = setting(
        60,
        "How many frames make one second of game time before `time_scale`, however long they take "
        "to compute. 0 follows the real clock.",
    )


class EnvSettings(Section):
    """What to play, and how to start it. Evaluation and the adapters need only these."""

    env: Annotated[str, Field(min_length=1)] | None = setting(
        None,
        "What to play: the path of a build, `editor` for the Unity Editor, `gym:ID` for a "
        "Gymnasium environment, or `standin:NAME` for one of the scenes that come with unity-rl.",
    )
    env_args: tuple[str, ...] = setting(
        (), "Further command-line arguments for each player.", _HAS_PLAYERS, _IS_LAUNCHED
    )
    num_envs: Annotated[PositiveCount, Field(le=4096)] | None = setting(
        None,
        "How many players, or copies of a Gymnasium environment, run at once. Raise it while the "
        "game is the slow part and cores are free.",
        unset="1 player, or 20 Gymnasium copies",
        usual="1 to the number of cores",
    )
    num_areas: Annotated[_Int32, Field(gt=0)] = setting(
        1,
        "How many training areas a scene with a `TrainingAreaReplicator` makes. More areas cost "
        "less than more players.",
        _HAS_PLAYERS,
    )
    seed: _Int32 | None = setting(
        None,
        "The seed of the networks, of exploration and of the players. Set it to repeat a run.",
        unset="Random, and recorded",
    )
    base_port: Annotated[PositiveCount, Field(le=65535)] | None = setting(
        None,
        "The first player's port, to which each further player adds 1. Set it only if the ports "
        "must be known.",
        _HAS_PLAYERS,
        unset="Free ports, or 5004 for the Editor",
    )
    timeout_wait: Positive = setting(
        60.0,
        "How many seconds a player may take to connect, and to give each answer. Raise it for a "
        "game that loads slowly.",
        _HAS_PLAYERS,
    )
    max_restarts: Count | None = setting(
        10,
        "How often a player that crashes or freezes is launched again within any `restart_period`. "
        "`null` is no limit.",
        _HAS_PLAYERS,
        _IS_LAUNCHED,
    )
    restart_period: Positive = setting(
        3600.0,
        "That period, in seconds.",
        _HAS_PLAYERS,
        _IS_LAUNCHED,
        When("`max_restarts` is not null", lambda s: s.section.max_restarts is not None),
    )
    max_lifetime_restarts: Count | None = setting(
        None,
        "How often each player may be launched again in all.",
        _HAS_PLAYERS,
        _IS_LAUNCHED,
        unset="No limit",
    )
    lockstep: bool = setting(
        True,
        "Wait for every player at each round of decisions, so that a seeded run on a CPU repeats "
        "exactly. With `false`, whichever players are ready are answered, and a slow one holds up "
        "no other.",
        _HAS_PLAYERS,
    )
    max_episode_steps: PositiveCount | None = setting(
        None,
        "Cut episodes after this many steps, as a time limit. A Gymnasium copy is reset, and this "
        "replaces the limit that it was registered with. Unity cannot reset one agent, so the "
        "agent goes on from where it is, in a new episode; evaluations play whole episodes if the "
        "game ends them.",
    )
    frame_stack: Annotated[PositiveCount, Field(le=64)] = setting(
        1,
        "Give the policy this many of the latest observations together, so that it can see motion. "
        "In Unity, stack them in the sensor's Inspector instead.",
        _IS_GYM,
        usual="1 to 4",
    )
    float_image_order: Literal["auto", "hwc", "chw"] = setting(
        "auto",
        "The order in which Unity sends uncompressed images: channels last (`hwc`) or first "
        "(`chw`). `auto` goes by the version of the game's ML-Agents package, so set it only if "
        "images come out scrambled.",
        _HAS_PLAYERS,
    )
    gym_image_layout: Literal["auto", "hwc", "chw", "legacy"] = setting(
        "auto",
        "Whether an image has its channels last (`hwc`) or first (`chw`). Set it if `unity-rl "
        "inspect` shows a wrong shape. Runs from before this setting have `legacy`.",
        _IS_GYM,
    )
    renamed_sensors: dict[str, str] = setting(
        {},
        "The new name of each sensor that was renamed since the policy was trained, as in `{Left: "
        "Port}`. It is needed only if several sensors of one shape were renamed.",
    )
    engine: EngineSettings = setting(EngineSettings(), "How Unity runs. See [engine](#engine).")
    environment_parameters: dict[str, Parameter] = setting(
        {},
        "Numbers that the scene reads, by name. See [environment "
        "parameters](#environment-parameters).",
        _HAS_PLAYERS,
    )

    @property
    def kind(self) -> EnvKind:
        return env_kind(self.env)

    @property
    def worker_count(self) -> int:
        return self.num_envs or (GYM_COPIES if self.kind == "gym" else 1)

    @field_validator("environment_parameters")
    @classmethod
    def _names_are_ascii(cls, parameters: dict[str, Parameter]) -> dict[str, Parameter]:
        for name in parameters:
            if not name.isascii():
                raise ValueError(f"Unity reads only ASCII names here, so rename '{name}'")
        return parameters

    @model_validator(mode="after")
    def _workers_can_be_served(self) -> Self:
        if self.kind == "editor" and self.worker_count > 1:
            raise ValueError("the Editor is a single player: set num_envs to 1, or use a build")
        if self.base_port and self.base_port + self.worker_count > 65536:
            raise ValueError("base_port plus num_envs passes port 65535: lower base_port")
        if "--mlagents-port" in self.env_args:
            raise ValueError("env_args must not hold --mlagents-port: set base_port instead")
        if self.worker_count > 1 and "-logfile" in map(str.lower, self.env_args):
            raise ValueError(
                "with -logFile in env_args all players would write one file: remove it, "
                "and each gets its own log in run_logs"
            )
        return self

    def unused(self) -> dict[str, str]:
        """What the user gave but can have no effect, by dotted key or flag, with the reason."""
        given = {each.partition("=")[0] for each in self.env_args}
        reason = "it follows --env-args, so it goes to the game. Put it before --env-args"
        misplaced = {flag: reason for flag in _OUR_FLAGS if flag in given}
        return unused_settings(Scope(self, behavior=self, run=self)) | misplaced


class SelfPlaySettings(Section):
    save_steps: PositiveCount = setting(
        20_000,
        "The learning team's steps between snapshots, which are the saved policies that serve as "
        "opponents. Higher values give opponents of a wider range of skill.",
        usual="10,000 to 100,000",
    )
    team_change: PositiveCount | None = setting(
        None,
        "The learning team's steps before the next team learns. A change resets the players, so it "
        "waits until each of the team's agents has seen a game end.",
        unset="5 × `save_steps`",
        usual="4 to 10 times `save_steps`",
    )
    swap_steps: PositiveCount = setting(
        2000,
        "The opponents' steps between changes of their policy. Raise it for steadier learning.",
        usual="2,000 to 100,000",
    )
    window: Annotated[PositiveCount, Field(le=1000)] = setting(
        10,
        "How many snapshots are kept. More give more varied opponents, and so a policy that is "
        "harder to exploit.",
        usual="5 to 30",
    )
    play_against_latest_model_ratio: Fraction = setting(
        0.5,
        "The chance that the opponents' next policy is the present one, and not a snapshot. Higher "
        "values give harder opponents and less steady learning.",
    )
    fixed_opponents: tuple[Annotated[str, Field(min_length=1)], ...] = setting(
        (),
        "The paths of `.onnx` models that play as opponents too, such as the bot that you shipped "
        "last. They never change, and must have this behaviour's sensors and actions.",
    )
    fixed_opponent_ratio: Fraction = setting(
        0.25,
        "The chance that the opponents' next policy is one of those models.",
        When("there are `fixed_opponents`", lambda s: s.section.fixed_opponents),
    )
    initial_elo: float = setting(
        1200.0, "The Elo rating at which a new run starts. It changes only what is reported."
    )

    @property
    def steps_per_turn(self) -> int:
        return self.team_change or 5 * self.save_steps


class EvaluationSettings(Section):
    """Playing without exploration, every so often during training."""

    conditions = (
        When("`evaluation.interval` is set", lambda s: s.section.interval, exempt=("interval",)),
    )

    interval: PositiveCount | None = setting(
        None,
        "How many steps pass between evaluations. Training waits for each.",
        When(
            "it is at most `max_steps`",
            lambda s: s.section.interval <= s.behavior.max_steps or s.behavior.is_frozen,
        ),
        unset="No evaluations",
        usual="10,000 to 200,000",
    )
    episodes: PositiveCount = setting(
        10,
        "How many episodes each evaluation plays. Raise it if returns vary a lot.",
        usual="10 to 100",
    )
    max_episode_steps: PositiveCount = setting(
        10_000,
        "Cut an evaluation's episodes after this many steps, so that an endless one cannot hold up "
        "training.",
    )
    target_return: float | None = setting(
        None, "Stop, with the status `solved`, once an evaluation's mean return reaches this."
    )
    patience: PositiveCount | None = setting(
        None,
        "Stop, with the status `finished`, after this many evaluations in a row that do not beat "
        "the best before them. It does not work with `self_play`.",
        usual="5 to 20",
    )
    min_improvement: NonNegative = setting(
        0.0,
        "By how much an evaluation must beat the best in order to count.",
        When("`evaluation.patience` is set", lambda s: s.section.patience),
    )


class RaySettings(Section):
    cpus_per_player: Annotated[float, Field(ge=0.001, le=1024)] = setting(
        1.0,
        "How many CPUs each player reserves. Use a fraction to fit more players of a light game on "
        "a machine.",
        usual="0.25 to 2",
    )
    players_per_actor: PositiveCount = setting(
        4,
        "How many players share one Ray actor, which is a process with its own copy of the policy.",
        usual="1 to 8",
    )
    batch_exchanges: Annotated[PositiveCount, Field(le=10_000)] = setting(
        16,
        "How many rounds of decisions an actor plays before it sends its steps to the trainer. "
        "Lower it to keep the actors' policies fresher, and raise it if the network is slow.",
        usual="4 to 64",
    )
    max_staleness: PositiveCount = setting(
        500,
        "Once the trainer has made this many updates while it waits for one actor's steps, it asks "
        "the others for no more until those come.",
    )
    ship_build: bool = setting(
        False,
        "Send the build to the other machines, so that it need not be at the same path on each.",
        When("`env` is a build", lambda s: s.run.kind == "build"),
    )


class BehaviorSettings(Section):
    """What can differ between the behaviours of one scene."""

    max_steps: Count = setting(
        1_000_000,
        "How many steps each behaviour trains for, summed over its agents and players. To train "
        "on, raise it and add `--resume`. For one behaviour of several, 0 is the same as `frozen`.",
        usual="100,000 to 50,000,000",
    )
    frozen: bool = setting(
        False,
        "The behaviour plays with the weights that it has, and learns nothing while the others "
        "train. Its model is still exported.",
    )
    target_return: float | None = setting(
        None,
        "Stop once the last `target_window` training episodes average this return, their groups' "
        "returns included.",
    )
    target_window: Annotated[PositiveCount, Field(le=10_000)] = setting(
        100, "How many episodes in a row must average `target_return`.", _HAS_TARGET
    )
    average_over_agents: bool = setting(
        False,
        "Count one episode of every agent as one episode of `target_window`, with their mean "
        "return as its score. The run then names [the episode at which it reached its "
        "target](episodes.md). With `false`, each agent's episode counts by itself.",
        _HAS_TARGET,
    )
    initialize_from: Annotated[str, Field(min_length=1)] | None = setting(
        None,
        "Start from the weights of another run, given by its name or its path, or of a checkpoint. "
        "If the scene or the algorithm has changed, [all that still fits](changes.md) is kept.",
    )
    deterministic: bool = setting(
        False,
        "Always take the best action, even while training, once warm-up is over. Agents then "
        "explore nothing, so it seldom helps learning.",
    )
    log_interval: PositiveCount = setting(
        2000, "How many steps pass between points in TensorBoard."
    )
    checkpoint_interval: PositiveCount = setting(
        50_000, "How many steps pass between checkpoints, the saves from which a run can resume."
    )
    keep_checkpoints: Count = setting(
        3, "How many of the latest checkpoints are kept, besides the best. 0 keeps them all."
    )
    keep_spread: Count = setting(
        5,
        "How many earlier checkpoints are kept too, spread over the whole run. They make [weaker "
        "opponents](bots.md) for your players. 0 keeps none.",
        When("`keep_checkpoints` is above 0", lambda s: s.section.keep_checkpoints),
    )
    save_replay: bool = setting(
        True,
        "Save replay, or an unfinished rollout, so that a resumed run still has those steps. Turn "
        "it off to save disk space.",
    )
    evaluation: EvaluationSettings = setting(
        EvaluationSettings(),
        "Score the policy without exploration every so often. See [evaluation](#evaluation).",
    )
    self_play: SelfPlaySettings | None = setting(
        None,
        "Train one team against earlier versions of the policy. See [self-play](#self-play).",
        unset="Off",
    )
    algorithm: AlgorithmSettings = setting(
        SACSettings(),
        "The algorithm and its settings. See [all algorithms](#all-algorithms). To learn anything "
        "it needs a `reward_scale` above 0, a reward signal or `cloning`, and a `max_steps` above "
        "its `rollout_size` or `warmup.steps`. You are warned if either is lacking.",
    )

    @property
    def is_frozen(self) -> bool:
        return self.frozen or not self.max_steps

    @field_validator("initialize_from")
    @classmethod
    def _a_run_id_may_end_in_a_slash(cls, source: str | None) -> str | None:
        """Tab completion adds one."""
        match = re.fullmatch(r"([^/\\:]+)[/\\]+", source or "")
        return match[1] if match else source

    @model_validator(mode="after")
    def _scores_can_improve(self) -> Self:
        if self.self_play and self.evaluation.patience:
            raise ValueError(
                "a policy's score against itself does not rise, so evaluation.patience would end "
                "self_play at once: remove it"
            )
        return self


# The settings that are None until they are given. Among them is every part, such as self_play.
OFF_BY_DEFAULT = frozenset(
    name
    for fields in (BehaviorSettings.model_fields, *(x.model_fields for x in SETTINGS_OF.values()))
    for name, field in fields.items()
    if field.default is None
)


class AutoChoice(Section):
    algorithm: AlgorithmSettings = setting(..., "The algorithm that was chosen, and its settings.")
    self_play: SelfPlaySettings | None = setting(
        None, "The self-play that was chosen, if the config has none.", unset="Off"
    )

    @field_validator("algorithm", mode="before")
    @classmethod
    def _is_chosen(cls, section: Any) -> Any:
        if isinstance(section, Mapping) and algorithm_name({"name": "auto", **section}) == "auto":
            raise ValueError(
                "auto has chosen nothing for a behaviour of this name. Check the name, and add "
                "--resume to change a run's choice. To make the choice yourself, give its name"
            )
        return section


class RunSettings(BehaviorSettings, EnvSettings):
    format_version: PositiveCount = setting(
        FORMAT_VERSION,
        "The format of the config. You can leave it out, and a file of an earlier format is still "
        "read.",
    )
    run_id: str | None = setting(None, "The name of the run's folder.", unset="The config's name")
    results_dir: Annotated[str, Field(min_length=1)] = setting(
        "results", "The folder that holds the runs' folders."
    )
    noise_free_worker: bool = setting(
        False,
        "The first player or Gymnasium copy never explores, and its returns are reported apart, "
        "which shows how good the policy is without noise. PPO and POCA do not learn from it. It "
        "needs `num_envs` of 2 or more.",
    )
    checkpoint_seconds: Positive = setting(
        300.0, "The longest time between two checkpoints, in seconds."
    )
    final_evaluation_seconds: NonNegative | None = setting(
        None,
        "The longest time that a run spends at its end on playing its checkpoints, to choose the "
        "one to export. 0 plays nothing.",
        unset="Automatic",
    )
    mlagents_logs: bool = setting(
        False,
        "Log as `mlagents-learn` does, so that curves and scripts carry over. A config for that "
        "tool turns it on.",
    )
    histograms: bool = setting(
        False, "Also log histograms of actions, values and weights to TensorBoard."
    )
    wait_for_play: bool = setting(
        False,
        "When you press Stop in the Editor, wait for Play again instead of ending the run.",
        When("`env` is `editor`", lambda s: s.run.kind == "editor"),
    )
    device: str = setting(
        "auto",
        "Where the networks run: `cpu`, `cuda` or `cuda:N` for an NVIDIA GPU, or `mps` for "
        "Apple's. If torch can use an NVIDIA GPU, `auto` [tries it and the CPU](speed.md#gpus), "
        "and takes the faster.",
    )
    device_choices: dict[str, Literal["cpu", "cuda"]] = setting(
        {},
        "The faster device for each behaviour, by name. A run with `device: auto` writes this "
        "itself, so that a resume or a repeat does not try again. Any other `device` overrules it.",
    )
    tape: bool | None = setting(
        None,
        "Record an update's operations once and then play them back, which is faster and gives the "
        "same results. By default this is done on a CPU, for behaviours that use `adam` and have "
        "no large batches of images, or read them with `keypoints`. `false` runs plain torch, as a "
        "GPU and the other optimisers always do.",
        unset="Automatic",
    )
    threads: Annotated[PositiveCount, Field(le=1024)] | None = setting(
        None,
        "How many threads torch uses. By default it takes the cores that the players leave, and "
        "theirs too while they wait for PPO or POCA. It takes fewer for small networks, and never "
        "more than `OMP_NUM_THREADS`, `MKL_NUM_THREADS` or your program's `torch.set_num_threads` "
        "allows.",
        unset="Automatic",
    )
    ray: RaySettings = setting(
        RaySettings(), "How players are spread over many machines. See [Ray](#ray)."
    )
    listed_behaviors_only: bool = setting(
        False, "Stop if the scene has a behaviour that `per_behavior` does not list."
    )
    per_behavior: dict[str, BehaviorSettings] = setting(
        {},
        "Settings for single behaviours, by name. Each inherits the run's, but one with another "
        "algorithm starts from that algorithm's defaults.",
    )

    auto_choices: dict[str, AutoChoice] = setting(
        {},
        "What [`auto`](auto.md) has chosen for each behaviour, by name. A run writes this itself, "
        "so that a resume or a repeat does not choose again.",
    )

    encoders: dict[str, TraceLines] = setting(
        {},
        "The operations of [an encoder of your own](encoder.md) for each behaviour, by name. A run "
        "writes this itself, so that no later command needs your code.",
    )

    def for_behavior(self, name: str) -> BehaviorSettings:
        """With what ``auto`` has chosen and with a user's encoder, once those are known."""
        own = self._with_choice(name)
        if name not in self.encoders:
            return own
        algorithm = own.algorithm.model_copy(update={"encoder": self.encoders[name]})
        return own.model_copy(update={"algorithm": algorithm})

    def _with_choice(self, name: str) -> BehaviorSettings:
        own, choice = self.per_behavior.get(name, self), self.auto_choices.get(name)
        if not (choice and isinstance(own.algorithm, AutoSettings)):
            return own
        values = merged(choice.algorithm.model_dump(), own.algorithm.given)
        algorithm = type(choice.algorithm)(**values)
        return own.model_copy(update={"algorithm": algorithm, "self_play": self._self_play(name)})

    def choice_problem(self, name: str) -> str | None:
        """Why the given settings do not suit what ``auto`` has chosen for that behaviour."""
        try:
            own = self.for_behavior(name)
        except ValidationError as error:
            problem = error.errors()[0]
            reason = problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "extra_forbidden":
                reason = f"that has no {problem['loc'][0]}, so remove it"
            return f"auto chose {self.auto_choices[name].algorithm.name} for '{name}', and {reason}"
        if own.self_play and own.evaluation.patience:
            return (
                f"auto chose self-play for '{name}', whose score against itself does not rise, so "
                "evaluation.patience would end the run at once: remove it, or set "
                "algorithm.teams_compete to false"
            )
        return None

    def to_dict(self) -> dict[str, Any]:
        """Everything, but for what behaviours inherit, so that an override still reaches them."""
        data = self.model_dump(mode="json")
        own = {name: _differences(data, each) for name, each in data["per_behavior"].items()}
        return data | {"per_behavior": own}

    @field_validator("per_behavior")
    @classmethod
    def _names_have_no_team(cls, behaviors: dict[str, Any]) -> dict[str, Any]:
        for name in behaviors:
            if "?team=" in name:
                raise ValueError(
                    f"all teams share one policy, so write '{name}' without its ?team="
                )
        return behaviors

    @property
    def noise_free_index(self) -> int | None:
        """The number of the worker that never explores, if there is one."""
        return 0 if self.noise_free_worker else None

    @property
    def every_behavior(self) -> list[BehaviorSettings]:
        return [self, *self.per_behavior.values()]

    @property
    def has_auto(self) -> bool:
        return any(isinstance(each.algorithm, AutoSettings) for each in self.every_behavior)

    def plays_itself(self, behavior: str) -> bool:
        return self._self_play(behavior) is not None

    def _self_play(self, behavior: str) -> SelfPlaySettings | None:
        own, choice = self.per_behavior.get(behavior, self), self.auto_choices.get(behavior)
        competes = isinstance(own.algorithm, AutoSettings) and own.algorithm.teams_compete
        return own.self_play or (choice.self_play if choice and competes else None)

    @property
    def has_self_play(self) -> bool:
        is_chosen = any(map(self.plays_itself, self.auto_choices))
        return is_chosen or any(each.self_play for each in self.every_behavior)

    def without_self_play(self) -> Self:
        off = {"self_play": None}
        own = {name: each.model_copy(update=off) for name, each in self.per_behavior.items()}
        choices = {name: each.model_copy(update=off) for name, each in self.auto_choices.items()}
        return self.model_copy(update={**off, "per_behavior": own, "auto_choices": choices})

    def recordings(self) -> list[str]:
        """The ``.demo`` files and folders that any behaviour learns from."""
        algorithms = [each.algorithm for each in self.every_behavior]
        paths = [part.path for each in algorithms for part in each.recordings.values()]
        return list(dict.fromkeys(paths))

    def action_tables(self) -> list[str]:
        algorithms = [each.algorithm for each in self.every_behavior]
        warmups = [each.warmup for each in algorithms if isinstance(each, OffPolicySettings)]
        return [warmup.table for warmup in warmups if warmup.table and warmup.steps]

    @model_validator(mode="before")
    @classmethod
    def _behaviors_inherit(cls, data: Any) -> Any:
        if not isinstance(data, Mapping) or not isinstance(data.get("per_behavior"), Mapping):
            return data
        behaviors = {name: as_inherited(data, own) for name, own in data["per_behavior"].items()}
        return {**data, "per_behavior": behaviors}

    @model_validator(mode="after")
    def _given_settings_suit_the_choices(self) -> Self:
        for name in self.auto_choices:
            if problem := self.choice_problem(name):
                raise ValueError(problem)
        return self

    @model_validator(mode="after")
    def _some_worker_explores(self) -> Self:
        if self.noise_free_worker and self.worker_count < 2:
            raise ValueError(
                "noise_free_worker stops the only player from exploring: raise num_envs to 2 or "
                "more"
            )
        return self

    @model_validator(mode="after")
    def _self_play_can_have_teams(self) -> Self:
        if self.has_self_play and self.kind == "gym":
            raise ValueError("self_play needs two teams, and Gymnasium has none: remove it")
        return self

    @model_validator(mode="after")
    def _elo_lessons_have_self_play(self) -> Self:
        for name, parameter in self.environment_parameters.items():
            for each in parameter.criteria:
                if each.measure == "elo" and not self.plays_itself(each.behavior):
                    raise ValueError(
                        f"a lesson of '{name}' has the measure elo, and '{each.behavior}' has no "
                        "rating without self_play: add self_play, or choose another measure"
                    )
        return self

    @model_validator(mode="after")
    def _evaluation_can_have_a_player(self) -> Self:
        evaluates = any(each.evaluation.interval for each in self.every_behavior)
        if evaluates and self.kind in ("build", "standin"):
            if self.base_port and self.base_port + self.worker_count > 65535:
                raise ValueError(
                    "evaluation starts one more player, whose port would pass 65535: lower "
                    "base_port"
                )
            if "-logfile" in map(str.lower, self.env_args):
                raise ValueError(
                    "evaluation starts one more player, which would write to the same log: remove "
                    "-logFile from env_args"
                )
        return self

    @field_validator("run_id")
    @classmethod
    def _is_one_folder_name(cls, run_id: str | None) -> str | None:
        run_id = run_id and without_completion(run_id)
        if run_id is not None and (
            not run_id.strip(". ")
            or len(run_id.encode(errors="replace")) > 200
            or NOT_IN_A_FOLDER_NAME.search(run_id)
        ):
            raise ValueError(
                'must be a plain folder name, without / \\ : * ? " < > |; '
                "use results_dir to choose where it goes"
            )
        return run_id

    @field_validator("device")
    @classmethod
    def _is_a_device(cls, device: str) -> str:
        device = device.lower()
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
            raise ValueError("must be auto, cpu, mps, cuda or cuda:N")
        return device

    def unused(self) -> dict[str, str]:
        shared = super().unused()
        for name in self.auto_choices:
            if not isinstance(self.per_behavior.get(name, self).algorithm, AutoSettings):
                shared[f"auto_choices.{name}"] = "it applies only when algorithm.name is auto"
        return shared | {
            f"per_behavior.{name}.{key}": reason
            for name, own in self.per_behavior.items()
            for key, reason in unused_settings(Scope(own, behavior=own, run=self)).items()
            if shared.get(key) != reason
        }


def env_kind(env: Any) -> EnvKind:
    """Of a value of ``env``, which need not have been validated."""
    if (text := str(env)) == "editor":
        return "editor"
    if text.startswith("gym:"):
        return "gym"
    return "standin" if text.startswith("standin:") else "build"


def without_completion(run_id: str) -> str:
    r"""Tab completion turns a folder's name into ``first/``, or in PowerShell ``.\first\``."""
    return re.sub(r"^\.[/\\]", "", run_id).rstrip("/\\")


def evaluation_seed(seed: int | None) -> int:
    """Far from the run's, so that evaluation plays episodes that training did not."""
    return ((seed or 0) + 1_000_003) % 2**31


def _differences(shared: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """The inverse of ``as_inherited``."""
    if own.get("name") != shared.get("name") or not own.keys() <= shared.keys():
        return own
    return {
        key: _differences(shared[key], value)
        if isinstance(value, dict) and isinstance(shared[key], dict)
        else value
        for key, value in own.items()
        if value != shared[key]
    }


def as_inherited(config: Mapping[str, Any], own: Any) -> Any:
    """A behaviour starts from the run's settings, but not from another algorithm's."""
    shared = {key: config[key] for key in BehaviorSettings.model_fields if key in config}
    ours, theirs = shared.get("algorithm"), isinstance(own, Mapping) and own.get("algorithm")
    if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
        is_other = "name" in theirs and algorithm_name(theirs) != algorithm_name(ours)
        shared["algorithm"] = {} if is_other else ours
    return merged(shared, own)
