"""Finding out what an environment observes and does."""

from collections import defaultdict
from typing import Any

import numpy as np

from unity_rl.runs.visiting import visit
from unity_rl.settings.run import EnvSettings
from unity_rl.steps import Actions, Spec, Steps

# Long enough for behaviours with slow decision periods to show themselves.
_EXCHANGES = 50


def run_inspection(settings: EnvSettings) -> dict[str, Any]:
    live: dict[str, set[int]] = defaultdict(set)
    most_agents: dict[str, int] = defaultdict(int)
    with visit(settings) as (pool, check_stop):
        pool.reset()
        exchanges = 0
        while exchanges < _EXCHANGES:
            batches = pool.recv()
            for name, steps in batches.items():
                live[name] -= set(steps.keys[steps.ended].tolist())
                live[name] |= set(steps.keys[~steps.ended].tolist())
                most_agents[name] = max(most_agents[name], len(live[name]))
            pool.send({name: _idle(steps, pool.specs[name]) for name, steps in batches.items()})
            exchanges += any(most_agents.values())
            check_stop()
        return {
            "behaviors": {
                name: {"agents": most_agents[name]} | spec.to_dict()
                for name, spec in pool.specs.items()
            }
        }


def _idle(steps: Steps, spec: Spec) -> Actions:
    """Zeros, or the first action of a branch that its mask allows."""
    actions = Actions.zeros(steps.decision_count, spec)
    masks = np.split(steps.forbidden[~steps.ended], np.cumsum(spec.discrete_branches), axis=1)
    for branch, forbidden in enumerate(masks[:-1]):
        actions.discrete[:, branch] = forbidden.argmin(axis=1)
    return actions
