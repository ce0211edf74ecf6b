"""Answer a build without thinking: the most steps that any trainer could get from it."""

import sys
from pathlib import Path

from unity_rl.pools.opening import open_pool
from unity_rl.rollout.exploration import IdlePolicy
from unity_rl.settings.run import EnvSettings

build = Path(sys.argv[1])
pool = open_pool(EnvSettings(env=str(build)), build.parent, needs_pictures=False)
pool.reset()
while True:
    actions = {}
    for name, steps in pool.recv().items():
        actions[name] = IdlePolicy(pool.specs[name]).act((), steps.forbidden[~steps.ended], False)
    pool.send(actions)
