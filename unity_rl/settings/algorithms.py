"""The settings under ``algorithm`` and ``self_play``, which can be read without torch.

The defaults of each algorithm's class are its general preset.
"""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, JsonValue, Tag, field_validator, model_validator

from unity_rl.settings.fields import (
    Count,
    Fraction,
    Layers,
    NonNegative,
    Positive,
    PositiveCount,
    Scope,
    Section,
    When,
    setting,
)
from unity_rl.types import Sensor, Spec

StepsPerUpdate = Annotated[float, Field(ge=0.001)]
Schedule = Literal["constant", "linear"]
MLAgentsEncoder = Literal["small", "nature", "resnet", "match3", "fully_connected"]
VisualEncoder = Literal[MLAgentsEncoder, "keypoints", "keypoints_and_map"]
AttentionSize = Annotated[PositiveCount, Field(le=4096, multiple_of=4)]
Tau = Annotated[float, Field(gt=0, le=1)]
MLAGENTS_TRAINERS = ("ppo", "poca", "sac")
MOST_OPERATIONS = 500
# The lines of a user's encoder, which models/trace.py reads.
TraceLines = Annotated[
    tuple[Annotated[str, Field(max_length=1000)], ...], Field(max_length=MOST_OPERATIONS)
]


def _behavior_has(what: str, test: Callable[[Spec], Any]) -> When:
    return When(f"the behaviour has {what}", lambda s: test(s.spec), in_scene=True)


_HAS_CONTINUOUS_ACTIONS = _behavior_has("continuous actions", lambda spec: spec.continuous_actions)
_ACTS_AT_RANDOM = When(
    "`distribution` is not `policy`", lambda s: s.section.distribution != "policy"
)
_STARTS_UNTRAINED = When(
    "there is no `initialize_from`, whose policy would act in warm-up",
    lambda s: not s.behavior.initialize_from,
)
_EXPLORES = When("`deterministic` is false", lambda s: not s.behavior.deterministic)
_IS_STANDARD = When("`architecture` is `standard`", lambda s: s.section.architecture == "standard")
_HAS_BUILT_IN_ENCODER = When(
    "the behaviour has no `encoder` of your own", lambda s: not s.section.encoder, in_scene=True
)
_LEARNS_TEMPERATURE = When("`learn_temperature` is true", lambda s: s.section.learn_temperature)


def _is_linear(schedule: str) -> When:
    return When(f"`{schedule}` is `linear`", lambda s: getattr(s.section, schedule) == "linear")


def _has_strength(name: str) -> When:
    return When("its `strength` is above 0", lambda s: getattr(s.section, name).strength)


def _has_sensor(what: str, test: Callable[[Sensor], bool]) -> When:
    return _behavior_has(what, lambda spec: any(map(test, spec.sensors)))


def _uses_attention(scope: Scope) -> bool:
    own, has_lists = scope.section, any(each.role == "entities" for each in scope.spec.sensors)
    attends = own.entity_encoder == "attention" and not own.encoder
    return own.name == "poca" or (has_lists and attends)


def _keeps_reward_scale(scope: Scope) -> bool:
    """Normalising undoes any scale. A registered algorithm's rewards are not normalised."""
    own = scope.section
    is_normalized = own.normalize_rewards and isinstance(own, BuiltInSettings)
    return not is_normalized or bool(own.signals) or own.reward_scale == 0


class WarmupSettings(Section):
    conditions = (When("`warmup.steps` is above 0", lambda s: s.section.steps, exempt=("steps",)),)

    steps: Count = setting(
        1000,
        "How many steps of random actions fill replay before learning starts, summed over all "
        "agents. Raise it if random play seldom finds a reward. Discrete actions are drawn evenly "
        "from those that are allowed.",
        usual="1,000 to 20,000",
    )
    distribution: Literal["uniform", "gaussian", "policy"] = setting(
        "uniform",
        "How continuous actions are drawn: `uniform`, or `gaussian` and then clipped to ±1. With "
        "`policy`, the policy acts as usual and only the updates wait.",
        When(
            "it is `policy`, or the behaviour has continuous actions",
            lambda s: s.section.distribution == "policy" or s.spec.continuous_actions,
            in_scene=True,
        ),
    )
    gaussian_sigma: NonNegative = setting(
        1.0,
        "The standard deviation of those draws. Lower it for gentler actions.",
        When("`distribution` is `gaussian`", lambda s: s.section.distribution == "gaussian"),
        _STARTS_UNTRAINED,
        usual="0.2 to 1",
    )
    table: Annotated[str, Field(min_length=1)] | None = setting(
        None,
        "A `.csv` or `.npy` file with one sample action in each row, or a `.demo` file or a folder "
        "of them. Warm-up draws whole rows from it at random, which helps where random actions get "
        "nowhere.",
        _ACTS_AT_RANDOM,
        _STARTS_UNTRAINED,
    )
    table_columns: tuple[Annotated[str, Field(coerce_numbers_to_str=True)], ...] = setting(
        (),
        "The columns of the table to use, by name or by number from 0. An empty list uses them "
        "all.",
        When("`table` is set", lambda s: s.section.table),
    )
    ou_sigma: NonNegative = setting(
        0.0,
        "The size of a drifting (Ornstein-Uhlenbeck) noise that is added to the actions: x ← x − "
        "θx + σN(0, 1). Use it where only a sustained push moves anything. Each agent has its own, "
        "which is reset when its episode ends.",
        _ACTS_AT_RANDOM,
        _STARTS_UNTRAINED,
        _HAS_CONTINUOUS_ACTIONS,
        usual="0 to 0.3",
    )
    ou_theta: Fraction = setting(
        0.15,
        "How fast that noise returns to 0, which is θ above. Lower values drift for longer.",
        When("`ou_sigma` is above 0", lambda s: s.section.ou_sigma),
        usual="0.03 to 0.2",
    )
    steps_per_update: StepsPerUpdate | None = setting(
        None,
        "Learn during warm-up too, with one update for this many steps. Set it if warm-up is long.",
        unset="No updates",
    )


class NoiseSettings(Section):
    """Noise added to continuous actions."""

    kind: Literal["gaussian", "ou"] = setting(
        "gaussian",
        "`gaussian` noise is drawn anew at each step. `ou` (Ornstein-Uhlenbeck) noise drifts, "
        "which suits bodies that need a sustained push; each agent has its own, which is reset "
        "when its episode ends.",
    )
    sigma: NonNegative = setting(
        0.3,
        "The standard deviation of each draw, for actions that run from −1 to 1. Raise it if "
        "agents never find the reward.",
        usual="0.1 to 0.5",
    )
    theta: Fraction = setting(
        0.15,
        "How fast the noise returns to 0.",
        When("`kind` is `ou`", lambda s: s.section.kind == "ou"),
        usual="0.03 to 0.2",
    )
    decay: Fraction = setting(
        1.0,
        "`sigma` is multiplied by this whenever an episode ends, on any player. Set it just below "
        "1 to explore less as training goes on.",
        usual="0.999 to 1",
    )
    floor: NonNegative = setting(
        0.05,
        "The value of `sigma` at which that decay stops.",
        When("`decay` is below 1", lambda s: s.section.decay < 1),
    )


class ExplorationSettings(Section):
    """How DQN strays from its best action. The level is ε, or the softmax's temperature."""

    kind: Literal["epsilon", "softmax"] = setting(
        "epsilon",
        "With `epsilon`, each branch takes a random action with the chance ε. With `softmax`, "
        "actions are drawn by their scaled values, and a higher temperature makes that more "
        "random.",
    )
    start: NonNegative = setting(1.0, "ε, or the temperature, at the start of the run.")
    end: NonNegative = setting(
        0.03,
        "ε, or the temperature, from `steps` on. ε falls linearly, and a temperature falls "
        "geometrically.",
        usual="0.01 to 0.1",
    )
    steps: PositiveCount = setting(
        20_000,
        "How many steps that fall takes, counted from the start of the run. Raise it if rewards "
        "are hard to find.",
        usual="10,000 to 500,000",
    )
    evaluation_epsilon: Fraction = setting(
        0.0,
        "ε in `unity-rl eval`, whose `--set` can also change it. A little keeps an agent from "
        "getting stuck in a loop.",
        usual="0 to 0.05",
    )


class MemorySettings(Section):
    size: Annotated[PositiveCount, Field(le=8192, multiple_of=2)] = setting(
        128,
        "How many numbers each agent remembers. Half are the LSTM's output and half its cell, as "
        "in ML-Agents.",
        usual="32 to 256",
    )
    sequence_length: Annotated[PositiveCount, Field(le=1024)] = setting(
        16,
        "How many steps back learning can reach, which is at most `batch_size`. Make it longer "
        "than the gap between a clue and its use; updates get slower as it grows.",
        usual="8 to 128",
    )


class RecordingSettings(Section):
    path: Annotated[str, Field(min_length=1)] = setting(
        ..., "A `.demo` file of up to 2 GiB, or a folder of them. Subfolders are not searched."
    )
    action_record: Literal["auto", "same", "next"] = setting(
        "auto",
        "Whether the action that answers an observation is in the `same` record of the file or in "
        "the `next`. `auto` tells from how the file was written, so set it only if the log shows a "
        "wrong choice.",
    )


class CloningSettings(RecordingSettings):
    strength: NonNegative = setting(
        1.0,
        "Cloning's learning rate, as a multiple of the algorithm's. Lower it if the recorded play "
        "is poor.",
        usual="0.1 to 1",
    )
    steps: PositiveCount | None = setting(
        None,
        "Cloning's learning rate falls to 0 by this step, which frees the policy to do better than "
        "the recording.",
        unset="It never falls",
    )
    initial_updates: Count = setting(
        500,
        "How many updates on the recording a new policy gets before its first step. Weights from "
        "`--resume` or `--initialize-from` are kept as they are.",
        usual="0 to 5,000",
    )
    batch_size: PositiveCount | None = setting(
        None, "How many recorded steps each of cloning's updates uses.", unset="The algorithm's"
    )
    epochs: PositiveCount | None = setting(
        None,
        "How many passes over the recording follow each rollout of PPO or POCA, or each update of "
        "another algorithm, which is slow for a long recording. Without it, one batch is cloned "
        "with each of the algorithm's updates.",
        usual="1 to 10",
    )
    samples_per_epoch: PositiveCount | None = setting(
        None,
        "The most recorded steps that each such pass uses. Set it if a long recording slows "
        "training.",
        When("`epochs` is set", lambda s: s.section.epochs),
        unset="All",
    )
    schedule: Literal["standard", "mlagents"] = setting(
        "standard",
        "`mlagents` follows `mlagents-learn` in three details: the learning rate falls one rollout "
        "later, a `samples_per_epoch` of less than a batch sets no limit, and gradients are not "
        "shortened.",
    )


# How a signal with the formula mlagents reads sensors. The algorithm has keys of the same names.
SIGNAL_SENSOR_KEYS = ("normalize_observations", "visual_encoder", "goal_conditioning")
_HAS_OWN_ENCODER = When("`formula` is `mlagents`", lambda s: s.section.formula == "mlagents")


class SignalSettings(Section):
    strength: NonNegative = setting(
        0.02,
        "The signal's weight beside the scene's rewards. Raise it until it changes how agents act, "
        "but keep it too small to drown those rewards.",
        usual="0.001 to 0.1",
    )
    gamma: Fraction | Literal["shared"] | None = setting(
        None,
        "The discount of the signal's rewards, which the critic estimates apart from the scene's. "
        "With `shared`, they are added to the scene's rewards, and have the algorithm's `gamma`.",
        usual="0.8 to 0.995",
        unset="The algorithm's `gamma`",
    )
    hidden_sizes: Annotated[Layers, Field(min_length=1)] = setting(
        (64, 64),
        "The width of each layer of the signal's networks, which have no memory.",
    )
    learning_rate: Positive = setting(
        1e-3,
        "How fast the signal's networks learn. Lower it if their loss swings.",
        usual="0.0001 to 0.001",
    )
    formula: Literal["standard", "mlagents"] = setting(
        "standard",
        "`standard` rescales curiosity and RND, and reads sensors as the policy does. `mlagents` "
        "gives the signal the networks, reward and loss that it has in `mlagents-learn`, so that "
        "a `strength` tuned there carries over.",
    )
    normalize_observations: bool = setting(
        False,
        "Bring vector observations to a standard size for this signal. For curiosity it only "
        "clips them to ±5, as in `mlagents-learn`.",
        _HAS_OWN_ENCODER,
        _has_sensor("a sensor that is not an image", lambda sensor: not sensor.is_image),
    )
    visual_encoder: MLAgentsEncoder = setting(
        "small",
        "The network with which this signal reads each image.",
        _HAS_OWN_ENCODER,
        _has_sensor("an image sensor", lambda sensor: sensor.is_image),
    )
    goal_conditioning: Literal["hyper", "none"] = setting(
        "hyper",
        "With `hyper`, goal sensors make the weights of this signal's last hidden layer.",
        _HAS_OWN_ENCODER,
        _has_sensor("a goal sensor", lambda sensor: sensor.role == "goal"),
    )


class GAILSettings(SignalSettings, RecordingSettings):
    use_actions: bool = setting(
        False,
        "Reward agents for taking the recorded actions, and not only for reaching the recorded "
        "states.",
    )
    use_vail: bool = setting(
        False,
        "Limit what the discriminator, the network that tells agents from the recording, can see "
        "to 0.5 nats of information (Peng et al., 2018). Try it if GAIL is unstable.",
    )


class LearningSettings(Section):
    """What every algorithm has."""

    name: str = setting(
        ...,
        "The algorithm: `sac`, `softq`, `ppo`, `poca`, `ddpg`, `td3`, `dqn`, `cacla`, or one that "
        "you have registered. `auto` chooses one for each behaviour.",
    )
    architecture: Literal["standard", "mlagents"] = setting(
        "standard",
        "`mlagents` gives the networks of `ppo`, `poca` and `sac` the shapes that they have in "
        "`mlagents-learn`, so that its weights fit. A run that starts from those weights gets it "
        "without being told.",
    )
    hidden_sizes: Layers = setting(
        (128, 128),
        "The width of each layer of the actor, which chooses actions, and of each critic, which "
        "estimates future rewards. There can be 16 layers of 8,192 units. Larger networks can "
        "learn harder tasks, and are slower.",
        usual="`[64, 64]` to `[512, 512]`",
    )
    activation: Literal["silu", "relu", "tanh"] = setting(
        "silu", "The function between those layers. It seldom needs changing.", _IS_STANDARD
    )
    actor_layer_norm: bool = setting(
        False,
        "Normalise each layer of the actor, as `layer_norm` does in DQN. A run that starts from "
        "the weights of DQN or SoftQ turns it on.",
        When("the algorithm is not `dqn` or `softq`", lambda s: not s.section.policy_is_critic),
        _IS_STANDARD,
    )
    encoder: TraceLines = setting(
        (),
        "The operations of [an encoder of your own](encoder.md), as a checkpoint stores them. Do "
        "not set this: give your module to `unity_rl.train`.",
    )
    visual_encoder: VisualEncoder = setting(
        "small",
        "The network that reads each image. `nature` and `resnet` are larger and slower than "
        "`small`, `match3` is for boards, and `fully_connected` is for tiny images. `keypoints` "
        "gives the places of a few objects, and learns from those much sooner. "
        "`keypoints_and_map` also copes with dozens of objects.",
        _has_sensor("an image sensor", lambda sensor: sensor.is_image),
        _HAS_BUILT_IN_ENCODER,
    )
    entity_encoder: Literal["attention", "flat"] = setting(
        "attention",
        "How BufferSensors are read. `attention` ignores the order of their rows. `flat` reads "
        "them as one long vector, which is quicker for a few rows in a fixed order.",
        _has_sensor("a BufferSensor", lambda sensor: sensor.role == "entities"),
        _HAS_BUILT_IN_ENCODER,
    )
    attention_size: AttentionSize = setting(
        64,
        "The width of the attention that reads BufferSensors, and of the attention in POCA's "
        "critic.",
        # 128 is the width that mlagents has anyway, and that its files are translated to.
        When(_IS_STANDARD.text, lambda s: _IS_STANDARD.holds(s) or s.section.attention_size == 128),
        When(
            "the algorithm is `poca`, or a BufferSensor is read with `attention`",
            _uses_attention,
            in_scene=True,
        ),
        usual="32 to 128",
    )
    goal_conditioning: Literal["hyper", "none"] = setting(
        "hyper",
        "With `hyper`, goal sensors make the weights of one more layer, so that a goal can change "
        "how everything else is read. They also scale what is seen in images. `none` leaves both "
        "out.",
        _has_sensor("a goal sensor", lambda sensor: sensor.role == "goal"),
        _HAS_BUILT_IN_ENCODER,
    )
    normalize_observations: bool = setting(
        True,
        "Bring vector observations to a standard size, so that the scene may use any units. The "
        "exported model does the same.",
        _has_sensor("a sensor that is not an image", lambda sensor: not sensor.is_image),
    )
    normalize_rewards: bool = setting(
        True, "Scale rewards to a standard size, so that the other settings suit any scene."
    )
    reward_clip: Positive | None = setting(
        None,
        "Clip each reward to ± this before learning from it. Reported returns are not clipped.",
    )
    reward_scale: NonNegative = setting(
        1.0,
        "Multiply the scene's rewards by this, after any clipping. Set it to 0 to learn from "
        "reward signals or recordings alone.",
        When(
            "it is 0, `normalize_rewards` is false, or there is a reward signal to weigh it "
            "against",
            _keeps_reward_scale,
        ),
    )
    gamma: Fraction = setting(
        0.99,
        "The discount: how much a reward counts for each step that it lies ahead. An agent looks "
        "about 1 / (1 − `gamma`) steps ahead, so lower it where rewards follow actions closely, "
        "and raise it where they come late.",
        usual="0.9 to 0.995",
    )
    batch_size: PositiveCount = setting(
        256,
        "How many steps each update learns from. Larger batches give steadier and slower updates.",
        usual="64 to 1,024",
    )
    optimizer: Literal["adam", "radam", "rmsprop"] = setting(
        "adam",
        "The rule by which an update changes the weights. `adam` is the quickest to run, and "
        "seldom needs changing.",
    )
    learning_rate: Positive = setting(
        2e-3,
        "How far each update moves the weights; only the actor's, where there is a "
        "`critic_learning_rate`. Lower it if the return rises and then collapses.",
        usual="0.0001 to 0.003",
    )
    learning_rate_schedule: Schedule = setting(
        "constant",
        "`linear` lowers the learning rate steadily, to reach `final_learning_rate` at "
        "`max_steps`. That lets a policy settle toward the end.",
    )
    final_learning_rate: NonNegative | None = setting(
        None,
        "The learning rate at `max_steps`.",
        _is_linear("learning_rate_schedule"),
        unset="A hundredth of `learning_rate`",
    )
    weight_averaging: Fraction = setting(
        0.02,
        "The policy that is evaluated and exported is an average of the weights over about this "
        "last share of the updates. That is steadier than the last weights, which one unlucky "
        "update can spoil. Training itself does not change. 0 exports the last weights.",
        usual="0 to 0.05",
    )
    max_gradient_norm: Positive | None = setting(
        None,
        "Shorten each optimiser's gradient to at most this length, so that one odd batch cannot "
        "wreck the policy.",
        usual="0.5 to 10",
    )
    loss: Literal["squared", "huber"] = setting(
        "squared",
        "How critics measure their errors. `huber` gives less weight to large ones, which helps if "
        "a few rewards are far larger than the rest.",
    )

    @property
    def policy_is_critic(self) -> bool:
        """Whether the policy's outputs are the values of the actions."""
        return self.name in ("dqn", "softq")

    @property
    def has_keypoints(self) -> bool:
        return self.visual_encoder in ("keypoints", "keypoints_and_map")

    @property
    def memory_settings(self) -> MemorySettings | None:
        return getattr(self, "memory", None)

    @property
    def signals(self) -> dict[str, SignalSettings]:
        return {name: part for name, part in self if isinstance(part, SignalSettings)}

    @property
    def recordings(self) -> dict[str, RecordingSettings]:
        return {name: part for name, part in self if isinstance(part, RecordingSettings)}

    @model_validator(mode="after")
    def _mlagents_has_such_networks(self) -> Self:
        if self.architecture == "mlagents" and self.name not in MLAGENTS_TRAINERS:
            raise ValueError(
                f"mlagents-learn has no networks for {self.name}: use ppo, poca or sac, or set "
                "architecture to standard"
            )
        if self.architecture == "mlagents" and not self.hidden_sizes:
            raise ValueError(
                "with the architecture mlagents, hidden_sizes needs at least one layer"
            )
        if self.architecture == "mlagents" and self.encoder:
            raise ValueError("the architecture mlagents has no place for an encoder of your own")
        if self.architecture == "mlagents" and self.has_keypoints:
            raise ValueError(
                f"mlagents-learn has no visual_encoder {self.visual_encoder}: use small, or set "
                "architecture to standard"
            )
        return self

    @model_validator(mode="after")
    def _a_batch_holds_a_sequence(self) -> Self:
        memory = self.memory_settings
        if memory and self.batch_size and memory.sequence_length > self.batch_size:
            raise ValueError(
                f"memory.sequence_length ({memory.sequence_length}) must be at most "
                f"batch_size ({self.batch_size})"
            )
        return self


class BuiltInSettings(LearningSettings):
    """What every built-in algorithm has, and a registered one lacks."""

    critic_warmup_steps: Count = setting(
        0,
        "For so many steps the policy plays unchanged, and only the critics learn. A run that "
        "starts from another algorithm's policy sets this itself, since an untrained critic would "
        "undo that policy.",
        usual="5,000 to 50,000",
    )
    curiosity: SignalSettings | None = setting(
        None,
        "A [reward signal](#reward-signals) that adds reward when the agent cannot yet predict "
        "what its action will do, which pushes it to explore.",
        _has_strength("curiosity"),
        unset="Off",
    )
    rnd: SignalSettings | None = setting(
        None,
        "A [reward signal](#reward-signals) that adds reward in states which the agent has seldom "
        "seen.",
        _has_strength("rnd"),
        unset="Off",
    )
    gail: GAILSettings | None = setting(
        None,
        "A [reward signal](#reward-signals) that adds reward for play which looks like a "
        "recording.",
        _has_strength("gail"),
        unset="Off",
    )
    cloning: CloningSettings | None = setting(
        None,
        "Train the policy to give the actions of a [recording](#recordings). DQN and SoftQ cannot "
        "do this.",
        _has_strength("cloning"),
        unset="Off",
    )


class PrioritySettings(Section):
    conditions = (
        When(
            "`prioritized_replay.enabled` is true", lambda s: s.section.enabled, exempt=("enabled",)
        ),
    )

    enabled: bool = setting(
        False,
        "Learn more often from the steps whose value the critic got most wrong. Try it where "
        "rewards are rare. New steps get the highest priority so far.",
    )
    alpha: Fraction = setting(
        0.6,
        "A step is drawn in proportion to its error to this power, so 0 draws all alike.",
        usual="0.4 to 0.7",
    )
    beta: Fraction = setting(
        0.4,
        "How fully the bias of such draws is corrected at the start: the exponent of the "
        "importance weights, which are divided by the largest in their batch.",
        usual="0.4 to 0.6",
    )
    final_beta: Fraction = setting(1.0, "The value that `beta` reaches at `max_steps`.")


class OffPolicySettings(BuiltInSettings):
    """What every algorithm that learns from replay has."""

    layer_norm: bool = setting(
        True,
        "Normalise each layer of the critics, which keeps their estimates from running away.",
        _IS_STANDARD,
    )
    replay_size: PositiveCount | None = setting(
        None,
        "How many observations replay keeps, which is at least twice `batch_size`. The automatic "
        "size is 1,000,000, or as many as fit in 2.4 GB or in two thirds of the free memory. Keep "
        "it small for CACLA, whose critic values the policy that filled replay.",
        unset="Automatic",
        usual="50,000 to 1,000,000",
    )
    steps_per_update: StepsPerUpdate = setting(
        10.0,
        "How many steps are played for each update; it may be a fraction. Lower it to learn more "
        "from each step if the game is the slow part, and raise it if learning is.",
        usual="1 to 30",
    )
    gamma_warmup_steps: Count = setting(
        0,
        "The discount starts low, and reaches `gamma` at this step. Agents then learn first what "
        "pays off at once, which needs far fewer steps. How far they look ahead grows with the "
        "square root of the steps. Set it to 0 if only a distant reward matters.",
        usual="0 to 1,000,000",
    )
    n_step: Annotated[PositiveCount, Field(le=100)] = setting(
        3,
        "How many real rewards are summed before the critic's estimate takes over. More pass a "
        "late reward back sooner, but are not corrected for having come from an older policy.",
        usual="1 to 5",
    )
    tau: Tau = setting(
        0.02,
        "How far a target network, the slow copy that a critic learns toward, moves to its source "
        "each time. 1 copies it whole. Lower it if the value loss keeps growing.",
        usual="0.005 to 0.05",
    )
    target_update_interval: PositiveCount = setting(
        1,
        "How many updates pass between those moves. For DDPG and TD3 it counts the actor's "
        "updates. Raise it together with `tau: 1`.",
    )
    prioritized_replay: PrioritySettings = setting(
        PrioritySettings(), "Which steps are drawn from replay. It does not work with `memory`."
    )
    warmup: WarmupSettings = setting(
        WarmupSettings(), "The random steps at the start. See [warm-up](#warm-up)."
    )
    replay_recording: RecordingSettings | None = setting(
        None,
        "Put the steps of a [recording](#recordings), with their rewards, into an empty replay. "
        "They are overwritten in time like any others.",
        unset="Off",
    )
    steps_per_signal_update: StepsPerUpdate | None = setting(
        None,
        "How many steps are played for each update of the reward signals.",
        When("there is a reward signal", lambda s: s.section.signals),
        unset="`steps_per_update`",
    )

    @model_validator(mode="after")
    def _replay_holds_a_batch(self) -> Self:
        # A one-step episode takes two rows of replay: its first observation and its last.
        if self.replay_size is not None and self.replay_size < 2 * self.batch_size:
            raise ValueError(
                f"replay_size ({self.replay_size}) must be at least twice "
                f"batch_size ({self.batch_size})"
            )
        return self

    @model_validator(mode="after")
    def _sequences_have_no_priorities(self) -> Self:
        if self.memory_settings and self.prioritized_replay.enabled:
            raise ValueError("memory does not work with prioritized_replay: turn one of them off")
        return self

    @model_validator(mode="after")
    def _values_are_not_cloned(self) -> Self:
        if self.cloning and self.policy_is_critic:
            raise ValueError(
                f"{self.name} cannot learn by cloning: give the recording as replay_recording "
                "instead, or use sac"
            )
        return self


_GROUP_CREDIT = (
    "Credit an agent that leaves its group with the rewards that the group earns afterwards, so "
    "that it can learn to give itself up for the others."
)


class SACSettings(OffPolicySettings):
    name: Literal["sac"] = "sac"
    temperature: Positive = setting(
        0.03,
        "How much the policy is rewarded for acting randomly (the entropy weight α), or the value "
        "at which that starts. Raise it if agents settle too early on one way to play.",
        usual="0.01 to 1",
    )
    learn_temperature: bool = setting(
        True,
        "Tune the temperature so that the policy's entropy, which measures how random it is, stays "
        "near a target. Continuous and discrete actions each have their own.",
    )
    target_entropy_per_action: Annotated[float, Field(le=0.69)] = setting(
        -1.0,
        "The target for each continuous action; 0.69 is that of a wholly random one. Raise it to "
        "explore more.",
        _LEARNS_TEMPERATURE,
        _HAS_CONTINUOUS_ACTIONS,
        usual="−2 to 0",
    )
    target_entropy_fraction: Fraction = setting(
        0.15,
        "The target for discrete actions, as a share of the entropy of an even choice among those "
        "allowed. Raise it to explore more.",
        _LEARNS_TEMPERATURE,
        _behavior_has("discrete actions", lambda spec: spec.discrete_branches),
        usual="0.05 to 0.5",
    )
    group_credit: bool = setting(False, _GROUP_CREDIT)
    value_network: bool = setting(
        False,
        "Use SAC's original form, in which a state-value network and its slow copy replace the "
        "target critics. It is there for comparisons. The architecture `mlagents` always has it.",
        _IS_STANDARD,
    )
    memory: MemorySettings | None = setting(None, "Give the policy [memory](#memory).", unset="Off")


class DDPGSettings(OffPolicySettings):
    name: Literal["ddpg", "td3"] = "ddpg"
    learning_rate: Positive = 1e-3
    critic_learning_rate: Positive = setting(
        2e-3, "How far each update moves the critics' weights.", usual="0.0003 to 0.003"
    )
    critic_weight_decay: NonNegative = setting(
        0.0,
        "An L2 penalty that keeps the critics' weights small. Try it if their values grow without "
        "bound.",
        usual="0 to 0.01",
    )
    saturation_penalty: NonNegative = setting(
        1e-3,
        "A penalty on the square of each action before tanh limits it to ±1. Raise it if actions "
        "get stuck at their limits.",
        usual="0 to 0.01",
    )
    noise: NoiseSettings = setting(
        NoiseSettings(), "The noise that is added to actions in order to explore.", _EXPLORES
    )
    twin_critics: bool = setting(
        False, "Train two critics and learn toward the lower of them, which curbs overestimates."
    )
    target_noise: NonNegative = setting(
        0.0,
        "The standard deviation of the noise on the action at which a critic's target is taken. It "
        "keeps the actor from exploiting a narrow error of the critic.",
        usual="0 to 0.3",
    )
    target_noise_clip: NonNegative = setting(
        0.5,
        "The limit on that noise.",
        When("`target_noise` is above 0", lambda s: s.section.target_noise),
    )
    actor_interval: PositiveCount = setting(
        1,
        "How many updates of the critics there are for each update of the actor and the targets.",
        usual="1 to 3",
    )


class TD3Settings(DDPGSettings):
    name: Literal["td3"] = "td3"
    learning_rate: Positive = 2e-3
    tau: Tau = 0.04
    twin_critics: bool = True
    target_noise: NonNegative = 0.2
    actor_interval: PositiveCount = 2


class CACLASettings(OffPolicySettings):
    name: Literal["cacla"] = "cacla"
    learning_rate: Positive = 1e-3
    critic_learning_rate: Positive = setting(
        2e-3, "How far each update moves the critic's weights.", usual="0.0003 to 0.003"
    )
    replay_size: PositiveCount | None = 10_000
    noise: NoiseSettings = setting(
        NoiseSettings(sigma=0.5),
        "The noise that is added to actions in order to explore. Its keys are [those of "
        "DDPG](#ddpg-and-td3).",
        _EXPLORES,
    )

    @field_validator("noise", mode="before")
    @classmethod
    def _sigma_keeps_its_default(cls, noise: Any) -> Any:
        """A section that gives only other keys would otherwise get DDPG's."""
        sigma = cls.model_fields["noise"].default.sigma
        return {"sigma": sigma, **noise} if isinstance(noise, Mapping) else noise


class DQNSettings(OffPolicySettings):
    name: Literal["dqn"] = "dqn"
    learning_rate: Positive = 1e-3
    batch_size: PositiveCount = 128
    double: bool = setting(
        True,
        "Choose the target's action with the network that is learning (double DQN), which curbs "
        "overestimates.",
    )
    exploration: ExplorationSettings = setting(
        ExplorationSettings(), "How often DQN strays from its best action.", _EXPLORES
    )
    frozen_heads: tuple[Count, ...] = setting(
        (),
        "The action branches, counted from 0, that add nothing to the loss. They still act, and "
        "the layers under them still change.",
    )

    @model_validator(mode="after")
    def _levels_suit_their_kind(self) -> Self:
        levels = self.exploration.start, self.exploration.end
        if self.exploration.kind == "epsilon" and max(levels) > 1:
            raise ValueError(
                "with the kind epsilon, exploration.start and exploration.end are chances: use "
                "values from 0 to 1"
            )
        if self.exploration.kind == "softmax" and min(levels) == 0:
            raise ValueError(
                "with the kind softmax, exploration.start and exploration.end are temperatures: "
                "use values above 0"
            )
        return self


class SoftQSettings(OffPolicySettings):
    name: Literal["softq"] = "softq"
    activation: Literal["silu", "relu", "tanh"] = "relu"
    learning_rate: Positive = 1.5e-3
    batch_size: PositiveCount = 128
    loss: Literal["squared", "huber"] = "huber"
    steps_per_update: StepsPerUpdate = 16.0
    gamma_warmup_steps: Count = 150_000
    tau: Tau = 0.05
    group_credit: bool = setting(True, _GROUP_CREDIT)
    advantage_weight: Annotated[float, Field(ge=0, lt=1)] = setting(
        0.7,
        "How much the lead of better actions over worse ones is widened: by 1 / (1 − this). That "
        "helps where one decision makes little difference.",
        usual="0.3 to 0.9",
    )
    target_entropy_fraction: Annotated[float, Field(gt=0, lt=1)] = setting(
        0.3,
        "How random the policy is kept, as a share of the entropy of an even choice among the "
        "allowed actions. Raise it if agents get stuck.",
        usual="0.15 to 0.6",
    )
    epsilon: Fraction = setting(
        0.1,
        "The chance at each step that an agent takes up a random action and holds it for a while, "
        "at the start of the run. Raise it if agents never find the reward.",
        _EXPLORES,
        usual="0.03 to 0.3",
    )
    final_epsilon: Fraction = setting(0.005, "That chance from `epsilon_steps` on.", _EXPLORES)
    epsilon_steps: PositiveCount = setting(
        20_000, "How many steps its fall takes.", _EXPLORES, usual="5,000 to 500,000"
    )
    memory: MemorySettings | None = setting(None, "Give the policy [memory](#memory).", unset="Off")


class OnPolicySettings(BuiltInSettings):
    """What every algorithm that learns from rollouts has."""

    learning_rate: Positive = 1e-3
    critic_learning_rate: Positive = setting(
        2e-3, "How far each update moves the critic's weights.", usual="0.0003 to 0.003"
    )
    max_gradient_norm: Positive | None = 0.5
    rollout_size: PositiveCount = setting(
        2048,
        "How many steps, from all agents, are collected between two rounds of learning; at least "
        "`batch_size`. With hundreds of agents, raise it so that each gives a few dozen steps.",
        usual="2,048 to 50,000",
    )
    actor_epochs: PositiveCount = setting(
        6,
        "How many passes the actor makes over each rollout. More learn more from each step, and "
        "less steadily.",
        usual="3 to 10",
    )
    critic_epochs: PositiveCount = setting(
        6, "How many passes the critic makes over each rollout.", usual="3 to 10"
    )
    gae_lambda: Fraction = setting(
        0.95,
        "How far an action is judged by the real rewards that followed, and not by the critic's "
        "estimate (λ of generalised advantage estimation). Higher values are less biased and more "
        "noisy.",
        usual="0.9 to 0.97",
    )
    horizon: PositiveCount | None = setting(
        None,
        "Cut each episode after every so many steps when actions are judged, and use the critic's "
        "estimate from there on. ML-Agents calls it `time_horizon`.",
        usual="32 to 2,048",
    )
    action_ratios: Literal["joint", "separate"] = setting(
        "joint",
        "Whether `clip` limits the change of the whole action (`joint`, as in the paper), or of "
        "each continuous action and each branch (`separate`, as in `mlagents-learn`), which lets "
        "the policy move further.",
    )
    clip: Positive = setting(
        0.2,
        "How much likelier or less likely one round of learning may make an action (ε). Lower it "
        "for steadier and slower learning.",
        usual="0.1 to 0.3",
    )
    clip_schedule: Schedule = setting(
        "constant", "`linear` changes `clip` steadily, to reach `final_clip` at `max_steps`."
    )
    final_clip: NonNegative | None = setting(
        None,
        "The value of `clip` at `max_steps`.",
        _is_linear("clip_schedule"),
        unset="A hundredth of `clip`",
    )
    entropy_weight: NonNegative = setting(
        0.003,
        "How much the policy is rewarded for staying random. Raise it if `Policy/Entropy` falls "
        "before the return rises, and lower it if that never falls.",
        usual="0.0001 to 0.01",
    )
    entropy_schedule: Schedule = setting(
        "constant",
        "`linear` changes `entropy_weight` steadily, to reach `final_entropy_weight` at "
        "`max_steps`.",
    )
    final_entropy_weight: NonNegative | None = setting(
        None,
        "The value of `entropy_weight` at `max_steps`.",
        _is_linear("entropy_schedule"),
        unset="A hundredth of `entropy_weight`",
    )
    initial_deviation: Annotated[float, Field(ge=0.001, le=5)] = setting(
        0.6,
        "The standard deviation of continuous actions at the start. It is then learned, and does "
        "not depend on the observation. Lower it if wild actions end episodes at once.",
        _HAS_CONTINUOUS_ACTIONS,
        usual="0.3 to 1",
    )
    memory: MemorySettings | None = setting(None, "Give the policy [memory](#memory).", unset="Off")

    @model_validator(mode="after")
    def _rollout_holds_a_batch(self) -> Self:
        if self.rollout_size < self.batch_size:
            raise ValueError(
                f"rollout_size ({self.rollout_size}) must be at least "
                f"batch_size ({self.batch_size})"
            )
        return self


class PPOSettings(OnPolicySettings):
    name: Literal["ppo"] = "ppo"
    shared_body: bool = setting(
        False,
        "Make the critic one more output on the actor's layers, which saves time with cameras. "
        "Those layers follow the actor's learning rate and epochs, and the critic's apply to its "
        "output layer.",
    )
    value_weight: Positive = setting(
        0.5,
        "The weight of the critic's loss on those shared layers.",
        When("`shared_body` is true", lambda s: s.section.shared_body),
        usual="0.25 to 1",
    )


class POCASettings(OnPolicySettings):
    name: Literal["poca"] = "poca"


class AutoSettings(BuiltInSettings):
    """What the user gives beside ``auto``. Each that is not at its default beats what is chosen."""

    name: Literal["auto"] = "auto"
    hidden_sizes: Layers | None = None  # type: ignore[assignment]
    activation: Literal["silu", "relu", "tanh"] | None = None  # type: ignore[assignment]
    visual_encoder: VisualEncoder | None = None  # type: ignore[assignment]
    attention_size: AttentionSize | None = None  # type: ignore[assignment]
    gamma: Fraction | None = None  # type: ignore[assignment]
    batch_size: PositiveCount | None = None  # type: ignore[assignment]
    learning_rate: Positive | None = None  # type: ignore[assignment]
    learning_rate_schedule: Schedule | None = None  # type: ignore[assignment]
    loss: Literal["squared", "huber"] | None = None  # type: ignore[assignment]
    memory: MemorySettings | None = setting(None, "Give the policy [memory](#memory).", unset="Off")
    teams_compete: bool = setting(
        True, "Turn [self-play](#self-play) on if the scene has more than one team."
    )

    @property
    def given(self) -> dict[str, Any]:
        names = set(self.changed(*type(self).model_fields)) - {"teams_compete"}
        return self.model_dump(include=names)


class CustomSettings(LearningSettings):
    """Those of a user's own algorithm. We make its policy, and it does the rest."""

    conditions = (
        When(
            "the algorithm is a built-in one. A registered algorithm gets its `options` instead",
            lambda _: False,
            exempt=(
                *("name", "options", "hidden_sizes", "activation", "visual_encoder"),
                *("entity_encoder", "attention_size", "goal_conditioning", "encoder"),
                *("normalize_observations", "actor_layer_norm", "reward_clip", "reward_scale"),
            ),
        ),
    )

    weight_averaging: Fraction = 0.0
    options: dict[str, JsonValue] = setting(
        {}, "The keyword arguments that your algorithm's class is given."
    )


REGISTERED: dict[str, Callable[..., Any]] = {}

SETTINGS_OF: dict[str, type[LearningSettings]] = {
    "sac": SACSettings,
    "softq": SoftQSettings,
    "ppo": PPOSettings,
    "poca": POCASettings,
    "ddpg": DDPGSettings,
    "td3": TD3Settings,
    "dqn": DQNSettings,
    "cacla": CACLASettings,
    "auto": AutoSettings,
}


def algorithm_name(section: Mapping[str, Any]) -> str:
    """Ours may be written in any letter case. A user's own must be written as it was registered."""
    name = str(section.get("name", "sac"))
    is_ours = name.lower() in SETTINGS_OF and name not in REGISTERED and "options" not in section
    return name.lower() if is_ours else name


def _name_of(section: Any) -> str:
    if isinstance(section, Mapping):
        name = algorithm_name(section)
        # Stored settings always have options, so a run opens without the code that trained it.
        is_custom = name in REGISTERED or ("options" in section and name not in SETTINGS_OF)
        return "custom" if is_custom else name
    return "custom" if isinstance(section, CustomSettings) else getattr(section, "name", "sac")


AlgorithmSettings = Annotated[
    Annotated[SACSettings, Tag("sac")]
    | Annotated[PPOSettings, Tag("ppo")]
    | Annotated[POCASettings, Tag("poca")]
    | Annotated[DDPGSettings, Tag("ddpg")]
    | Annotated[TD3Settings, Tag("td3")]
    | Annotated[DQNSettings, Tag("dqn")]
    | Annotated[CACLASettings, Tag("cacla")]
    | Annotated[SoftQSettings, Tag("softq")]
    | Annotated[AutoSettings, Tag("auto")]
    | Annotated[CustomSettings, Tag("custom")],
    Discriminator(_name_of),
]
