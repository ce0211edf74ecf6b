"""The algorithms by name, and which scenes each can serve."""

from unity_rl.algorithms.base import Algorithm
from unity_rl.algorithms.cacla import Cacla
from unity_rl.algorithms.custom import Custom
from unity_rl.algorithms.ddpg import Ddpg
from unity_rl.algorithms.dqn import Dqn
from unity_rl.algorithms.poca import Poca
from unity_rl.algorithms.ppo import Ppo
from unity_rl.algorithms.sac import Sac
from unity_rl.errors import InputError
from unity_rl.steps import Spec

ALGORITHMS: dict[str, type[Algorithm]] = {
    "sac": Sac,
    "ppo": Ppo,
    "poca": Poca,
    "ddpg": Ddpg,
    "td3": Ddpg,
    "dqn": Dqn,
    "cacla": Cacla,
}


def algorithm_type(name: str) -> type[Algorithm]:
    return ALGORITHMS.get(name, Custom)


def choose_algorithm(name: str, behavior: str, spec: Spec) -> type[Algorithm]:
    has_actions = spec.continuous_actions or spec.discrete_branches
    if not has_actions or not any(sensor.size for sensor in spec.sensors):
        raise InputError(
            f"Behaviour '{behavior}' has {spec}. It needs both observations and actions to learn: "
            "add them, or set its Behavior Type to Heuristic Only."
        )
    able = [
        each
        for each, algorithm in ALGORITHMS.items()
        if (algorithm.continuous or not spec.continuous_actions)
        and (algorithm.discrete or not spec.discrete_branches)
    ]
    if name in ALGORITHMS and name not in able:
        raise InputError(
            f"Behaviour '{behavior}' has {spec}, and {name} cannot serve those actions. "
            f"These can: {', '.join(able)}."
        )
    return algorithm_type(name)
