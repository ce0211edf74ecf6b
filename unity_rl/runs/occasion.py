"""What holds for one start of a run, and is not stored with it."""

from typing import NamedTuple

from unity_rl.bridge.channels import Switchboard


class Occasion(NamedTuple):
    resume: bool
    force: bool
    inference: bool
    inference_steps: int | None  # None plays until it is stopped
    channels: Switchboard
    show_progress: bool
    ray: str | None  # a cluster's address
