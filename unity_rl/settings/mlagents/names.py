"""The keys of ``mlagents-learn`` beside ours, for overrides, hints, messages and ``check``.

Messages are written with our names. For a file of that tool's, a ``Wording`` puts in its own.
"""

import re
from collections.abc import Collection

VISUAL_ENCODERS = {"simple": "small", "nature_cnn": "nature"}
_NETWORK = {
    "normalize": "normalize_observations",
    "hidden_units": "hidden_sizes",
    "num_layers": "hidden_sizes",
    "vis_encode_type": "visual_encoder",
    "goal_conditioning_type": "goal_conditioning",
}


def _under(theirs: str, ours: str, *same: str, **renamed: str) -> dict[str, tuple[str, ...]]:
    pairs = dict(zip(same, same, strict=True)) | renamed
    return {theirs + key: tuple(ours + each for each in pairs[key].split()) for key in pairs}


def _signal(name: str, *same: str, **renamed: str) -> dict[str, tuple[str, ...]]:
    theirs, ours = f"reward_signals.{name}", f"algorithm.{name}"
    return {
        theirs: (ours,),
        **_under(f"{theirs}.", f"{ours}.", "strength", "gamma", "learning_rate", *same, **renamed),
        **_under(f"{theirs}.network_settings.", f"{ours}.", **_NETWORK),
        f"{theirs}.encoding_size": (f"{ours}.hidden_sizes",),
    }


# Each key of a behaviour, with the setting that it stands for and then any that it sets too.
# Where two keys have one setting, the first is the one that messages name.
OF_A_BEHAVIOR = {
    "trainer_type": ("algorithm.name",),
    **_under(
        *("hyperparameters.", "algorithm.", "batch_size"),
        buffer_size="rollout_size replay_size",
        learning_rate="learning_rate critic_learning_rate",
        learning_rate_schedule="learning_rate_schedule",
        beta="entropy_weight",
        beta_schedule="entropy_schedule",
        epsilon="clip",
        epsilon_schedule="clip_schedule",
        lambd="gae_lambda",
        num_epoch="actor_epochs critic_epochs",
        shared_critic="shared_body",
        buffer_init_steps="warmup.steps",
        steps_per_update="steps_per_update",
        reward_signal_steps_per_update="steps_per_signal_update",
        tau="tau",
        init_entcoef="temperature",
    ),
    "hyperparameters.save_replay_buffer": ("save_replay",),
    **_under("network_settings.", "algorithm.", "memory", **_NETWORK),
    **_under(
        "network_settings.memory.", "algorithm.memory.", "sequence_length", memory_size="size"
    ),
    "network_settings.deterministic": ("deterministic",),
    **_under("reward_signals.extrinsic.", "algorithm.", "gamma", strength="reward_scale"),
    **_signal("curiosity"),
    **_signal("rnd"),
    **_signal("gail", "use_actions", "use_vail", demo_path="path"),
    "behavioral_cloning": ("algorithm.cloning",),
    **_under(
        *("behavioral_cloning.", "algorithm.cloning.", "strength", "steps", "batch_size"),
        demo_path="path",
        num_epoch="epochs",
        samples_per_update="samples_per_epoch",
    ),
    "time_horizon": ("algorithm.horizon",),
    **_under(
        *("", "", "max_steps", "checkpoint_interval", "keep_checkpoints", "self_play"),
        summary_freq="log_interval",
        even_checkpoints="checkpoint_interval",
        init_path="initialize_from",
    ),
}
OF_THE_RUN = {
    **_under(
        *("env_settings.", "", "env_args", "base_port", "num_envs", "num_areas", "seed"),
        *("timeout_wait", "max_lifetime_restarts"),
        env_path="env",
        restarts_rate_limit_n="max_restarts",
        restarts_rate_limit_period_s="restart_period",
    ),
    **_under(
        *("engine_settings.", "engine.", "width", "height", "quality_level", "time_scale"),
        *("target_frame_rate", "capture_frame_rate"),
        no_graphics="graphics",
        no_graphics_monitor="monitor",
    ),
    **_under("checkpoint_settings.", "", "run_id", "results_dir", "initialize_from"),
    "torch_settings.device": ("device",),
}
OUR_NAMES = OF_A_BEHAVIOR | OF_THE_RUN
THEIR_NAMES = {ours: key for key, row in reversed(OUR_NAMES.items()) for ours in row}
# Their key sets these only by the way, so they can be given beside it.
FOLLOWERS = ("algorithm.critic_learning_rate", "algorithm.critic_epochs")


class Wording:
    """Call it with a message. The keys in ``typed`` stay, since the user wrote them in our names.

    Only SAC has a key for ``save_replay``. A ``flat`` file, from before 0.17, has fewer sections.
    """

    def __init__(self, typed: Collection[str], only_sac: bool = False, flat: bool = False) -> None:
        # Their no_graphics is the inverse of engine.graphics, so its values would read wrongly.
        kept = {"engine.graphics", *typed, *["save_replay"] * (not only_sac)}
        self._names = {
            ours: re.sub(r"^(hyperparameters|network_settings)\.", "", theirs) if flat else theirs
            for ours, theirs in THEIR_NAMES.items()
            if not any(f".{each}".endswith(f".{ours}") for each in kept)
        }
        self._section = "" if flat else "behaviors."
        # Messages also name settings without 'algorithm.'. A plain word could be anything.
        self._alone = {
            short: theirs
            for ours, theirs in self._names.items()
            for short in (ours, ours.removeprefix("algorithm."))
            if re.search("[._]", short) and not f".{theirs}".endswith(f".{short}")
            if short != "initialize_from"  # the whole run's has that name in their files too
        }
        keys = sorted({*self._names, *self._alone}, key=len, reverse=True)
        own = (
            re.escape(each if each.startswith("per_behavior.") else f"'{each}'") for each in typed
        )
        self._pattern = re.compile(
            rf"(?m)^ {{4}}.*{''.join(f'|{each}' for each in own)}"  # the first is the game's log
            r"|(?<![\w./\\-])(?:"
            rf"(?:per_behavior\.(?P<owner>[^'\n]+?)\.)?(?P<key>{'|'.join(map(re.escape, keys))})"
            r"(?![\w/\\-]|\.\w)|(?P<section>per_behavior\b(?! \()\.?))"
        )

    def __call__(self, message: str) -> str:
        reworded = self._pattern.sub(self._renamed, message)
        if reworded == message:
            return message
        for theirs, ours in VISUAL_ENCODERS.items():
            reworded = re.sub(
                rf"(vis_encode_type (?:from|.*?to) ){ours}\b", rf"\1{theirs}", reworded
            )
        # Two settings may have come to one name, within a sentence or on two lines of a list.
        reworded = re.sub(r"(?<!\S)([\w.]+[._]\w+) (?:and|or) \1\b", r"\1", reworded)
        lines = reworded.split("\n")
        return "\n".join(
            line for n, line in enumerate(lines) if line.startswith("    ") or line not in lines[:n]
        )

    def _renamed(self, match: re.Match[str]) -> str:
        if match["section"]:
            return self._section if match["section"].endswith(".") else "behaviors"
        if match["owner"]:
            key = match["key"]
            name = "init_path" if key == "initialize_from" else self._names.get(key, key)
            return f"{self._section}{match['owner']}.{name}"
        return self._alone.get(match["key"], match[0])
