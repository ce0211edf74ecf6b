"""Print the pendulum preset's seconds, by the rule of ``baselines.py``."""

import sys
import tempfile
import time

import unity_rl.onnx_export.model
import unity_rl.pools.gym
import unity_rl.runner.launch
import unity_rl.runner.loop

evaluation = {"interval": 1200, "episodes": 100, "target_return": -200}
overrides = {"target_return": None, "evaluation": evaluation, "device": "cpu"}
overrides["final_evaluation_seconds"] = 0  # the clock leaves evaluations out
with tempfile.TemporaryDirectory() as results:
    started = time.perf_counter()
    summary = unity_rl.train(
        "pendulum", seed=int(sys.argv[1]), results_dir=results, overrides=overrides, progress=False
    )
    seconds = time.perf_counter() - started - summary["time"]["evaluation"]
print(seconds if summary["status"] == "solved" else "inf")
