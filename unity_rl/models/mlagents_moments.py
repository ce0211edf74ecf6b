"""Taking over the Adam of mlagents-learn, so that a resumed policy's first steps are no larger than
its last ones there. A new Adam would move every weight by the whole learning rate."""

from collections.abc import Callable, Mapping
from typing import Any

from unity_rl.models.mlagents import State
from unity_rl.models.optimizers import Optimizer

_MOMENTS = {"means": "exp_avg", "squares": "exp_avg_sq"}


def load_moments(
    optimizer: Optimizer,
    load: Callable[[State], None],
    weights: State,
    adam: Mapping[str, Any] | None,
) -> None:
    """``adam`` is the state of one whose parameters start with those of ``weights``.

    The moments pass through the network, by its ``load``, to reach their places. So load the
    weights afterwards. Moments that do not fit those weights are left out.
    """
    # Adam numbers the parameters in this order, with no buffers and none of them twice.
    keys = [
        key
        for key in weights
        if ".normalizer." not in key and not key.startswith("network_body.processors.")
    ]
    saved = adam["state"] if adam else {}
    found = {key: saved[index] for index, key in enumerate(keys) if index in saved}
    if not found or any(each["exp_avg"].shape != weights[key].shape for key, each in found.items()):
        return
    state = optimizer.state_dict()
    for ours, theirs in _MOMENTS.items():
        # A parameter that never had a gradient has no entry.
        blank = {key: 0 * weights[key] for key in keys}
        load({**weights, **blank, **{key: each[theirs] for key, each in found.items()}})
        state[ours] = [parameter.detach().clone() for parameter in optimizer.parameters]
    steps = max(float(each["step"]) for each in found.values())
    state["steps"] = [each.new_tensor(steps) for each in state["steps"]]
    optimizer.load_state_dict(state)
