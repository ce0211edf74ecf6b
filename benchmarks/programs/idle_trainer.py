"""Answer a build with zeros as fast as can be: the most that any trainer could get from it."""

import sys
from pathlib import Path

from unity_rl.pools.opening import open_pool
from unity_rl.settings.run import EnvSettings
from unity_rl.steps import Actions

build = Path(sys.argv[1])
pool = open_pool(EnvSettings(env=str(build)), build.parent, needs_pictures=False)
pool.reset()
while True:
    batches = pool.recv().items()
    pool.send({name: Actions.zeros(s.decision_count, pool.specs[name]) for name, s in batches})
