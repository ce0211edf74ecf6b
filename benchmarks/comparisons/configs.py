"""The values that Unity publishes for its example scenes, and the same work in our settings."""

from typing import Any, NamedTuple


class TrainerConfig(NamedTuple):
    algorithm: str
    units: int
    layers: int
    gamma: float
    hyperparameters: dict[str, Any]
    other: dict[str, Any]
    normalize: bool = True
    memory: dict[str, int] | None = None

    def for_mlagents(self, behavior: str) -> dict[str, Any]:
        network = {
            "normalize": self.normalize,
            "hidden_units": self.units,
            "num_layers": self.layers,
            "memory": self.memory,
        }
        trainer = {
            "trainer_type": self.algorithm,
            "hyperparameters": {"learning_rate": 3e-4} | self.hyperparameters,
            "network_settings": network,
            "reward_signals": {"extrinsic": {"gamma": self.gamma}},
            "time_horizon": 1000,
            "max_steps": 20_000_000,
            "summary_freq": 60_000,
        }
        return {"behaviors": {behavior: trainer | self.other}}

    def for_us(self) -> dict[str, Any]:
        """The same network, batch and update rate."""
        theirs = self.hyperparameters
        algorithm = {
            "name": self.algorithm,
            "hidden_sizes": [self.units] * self.layers,
            "batch_size": theirs["batch_size"],
        }
        if self.algorithm == "ppo":
            algorithm |= {
                "rollout_size": theirs["buffer_size"],
                "actor_epochs": 3,
                "critic_epochs": 3,
            }
        else:
            algorithm |= {"steps_per_update": theirs["steps_per_update"], "layer_norm": False}
        return {"algorithm": algorithm, "target_return": None}


def _ppo(batch: int, buffer: int, beta: float, lambd: float) -> dict[str, Any]:
    sizes = {"batch_size": batch, "buffer_size": buffer}
    return sizes | {
        "beta": beta,
        "lambd": lambd,
        "num_epoch": 3,
        "learning_rate_schedule": "linear",
    }


def _sac(batch: int, buffer: int, interval: int, temperature: float) -> dict[str, Any]:
    sizes = {"batch_size": batch, "buffer_size": buffer, "steps_per_update": interval}
    return sizes | {"init_entcoef": temperature, "learning_rate_schedule": "constant"}


# From config/ppo and config/sac in Unity's ml-agents repository. The camera task takes GridWorld's.
PUBLISHED = {
    "3DBall": [
        TrainerConfig("ppo", 128, 2, 0.99, _ppo(64, 12_000, 0.001, 0.99), {"max_steps": 500_000}),
        TrainerConfig("sac", 64, 2, 0.99, _sac(64, 200_000, 10, 0.5), {"max_steps": 200_000}),
    ],
    "Reacher": [
        TrainerConfig("ppo", 128, 2, 0.995, _ppo(512, 20_480, 0.001, 0.95), {"threaded": True}),
        TrainerConfig("sac", 128, 2, 0.99, _sac(128, 500_000, 20, 1.0), {"threaded": True}),
    ],
    "Camera": [
        TrainerConfig("ppo", 128, 1, 0.9, _ppo(32, 256, 0.005, 0.95), {"time_horizon": 5}, False)
    ],
}


def _with_ours(published: TrainerConfig, source: str, **changes: Any) -> dict[str, TrainerConfig]:
    """Unity's settings for its nearest example, and ours as far as that trainer has them."""
    quick = _ppo(256, 1024, 0.003, 0.95) | {"learning_rate": 3e-3}
    like_ours = published._replace(
        units=64, gamma=0.9, hyperparameters=quick, normalize=True, **changes
    )
    return {f"{source}'s settings": published, "our settings": like_ours}


SELF_PLAY = {"self_play": {"save_steps": 2000, "window": 5, "team_change": 100_000}}
GAME_CONFIGS = {
    "Recall": _with_ours(
        TrainerConfig(
            "ppo", 128, 2, 0.99, _ppo(128, 1024, 0.03, 0.95), {}, False, {"memory_size": 128}
        ),
        "Hallway",
        memory={"memory_size": 64, "sequence_length": 16},
    ),
    "Gate": _with_ours(
        TrainerConfig("poca", 256, 2, 0.99, _ppo(1024, 10_240, 0.01, 0.95), {}, False),
        "DungeonEscape",
    ),
    "Nim": _with_ours(
        TrainerConfig("ppo", 512, 2, 0.99, _ppo(2048, 20_480, 0.005, 0.95), SELF_PLAY, False),
        "SoccerTwos",
    ),
}
