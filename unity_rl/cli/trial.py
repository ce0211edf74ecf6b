"""The program that trains one trial of ``tune``: a job comes in, and a result goes out, as JSON."""

import _thread
import faulthandler
import json
import math
import os
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from typing import Any

import unity_rl
from unity_rl.distributed.processes import CLOSING_SECONDS, take_pipes
from unity_rl.errors import IS_COMMAND_LINE, InputError, UnityRLError
from unity_rl.runner.trainer import BehaviorTrainer, Callback


class Stages(Callback):
    """Notes the score at equal times, and stops a trial that is below that time's threshold."""

    def __init__(self, seconds: float, thresholds: list[float | None]) -> None:
        self.scores: list[float | None] = []
        self.is_pruned = False
        self._seconds, self._thresholds = seconds, thresholds
        self._started = math.inf
        self._trainers: Mapping[str, BehaviorTrainer] = {}

    def on_step(self, trainers: Mapping[str, BehaviorTrainer]) -> None:
        self._trainers, now = trainers, time.monotonic()
        self._started = min(self._started, now)
        stage, count = len(self.scores), len(self._thresholds)
        if now - self._started >= self._seconds * (stage + 1) / count:
            self.scores.append(score := self.score())
            threshold = self._thresholds[stage]
            self.is_pruned = score is not None and threshold is not None and score < threshold
            if self.is_pruned or stage + 1 == count:
                self.run.stop()

    @property
    def plays_itself(self) -> bool:
        return any(each.elo is not None for each in self._trainers.values())

    def score(self) -> float | None:
        """Returns in different lessons cannot be compared, so a later lesson beats any return."""
        learning = (each for each in self._trainers.values() if not each.is_frozen)
        returns = [each.mean_return for each in learning if each.mean_return is not None]
        mean = statistics.fmean(returns) if returns and not self.plays_itself else None
        if not (lessons := self.run.lessons) or self.plays_itself:
            return mean
        return sum(lessons.values()) + (0 if mean is None else 0.5 + math.atan(mean / 10) / math.pi)


def train(job: dict[str, Any], results: str) -> dict[str, Any]:
    stages = Stages(job["seconds"], job["thresholds"])
    summary = unity_rl.train(
        job["config"],
        run_id="trial",
        results_dir=results,
        seed=job["seed"],
        overrides=job["overrides"],
        force=True,
        callbacks=[stages],
        progress=False,
    )
    if summary["status"] == "stopped" and not stages.run.is_stopping:
        raise KeyboardInterrupt
    if not stages.is_pruned:  # it may have reached max_steps or its target
        stages.scores += [stages.score()] * (len(job["thresholds"]) - len(stages.scores))
    result = {"stages": stages.scores, "is_pruned": stages.is_pruned}
    if not stages.is_pruned and any(each["episodes"] for each in summary["behaviors"].values()):
        result["played"] = play(summary, stages)
    return result | {"warnings": summary["warnings"]}


def play(summary: dict[str, Any], stages: Stages) -> float:
    """The score of the exported models. Training's returns lag, and depend on the lesson."""
    settings = stages.run.settings
    options: dict[str, Any] = {}
    if stages.plays_itself and len(summary["behaviors"]) > 1:  # or their scores would cancel out
        options["opponent"] = "random"
    if stages.run.lessons:
        options["lesson"] = "last"
    is_unlimited = not (settings["max_episode_steps"] or settings["env"].startswith("gym:"))
    limit = (
        {"max_episode_steps": settings["evaluation"]["max_episode_steps"]} if is_unlimited else {}
    )
    played = unity_rl.evaluate(summary["run"], overrides=limit, **options)
    return statistics.fmean(each["score"] for each in played["behaviors"].values())


def main() -> None:
    incoming, outgoing = take_pipes()
    # Unbuffered, or a waiting thread would hold the buffer's lock as Python exits.
    jobs, replies = os.fdopen(incoming, "rb", buffering=0), os.fdopen(outgoing, "w")
    job = json.loads(jobs.readline())

    def stop_with_the_search() -> None:
        jobs.read()
        # For a game that is stuck. Unlike a thread of Python's, this timer runs on as Python exits.
        faulthandler.dump_traceback_later(CLOSING_SECONDS, exit=True)
        _thread.interrupt_main()

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's & has it ignored
    threading.Thread(target=stop_with_the_search, daemon=True).start()
    IS_COMMAND_LINE.set(job["is_command_line"])
    with tempfile.TemporaryDirectory(prefix="unity-rl-trial-", ignore_cleanup_errors=True) as place:
        os.environ["UNITY_RL_PRIVATE_DIR"] = place  # or each trial would leave a record for good
        try:
            result = train(job, place)
        except UnityRLError as error:
            result = {"error": str(error), "is_input": isinstance(error, InputError)}
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the input now closes, in the midst of our exit
    print(json.dumps(result), file=replies, flush=True)


if __name__ == "__main__":
    try:
        main()
    except (KeyboardInterrupt, BrokenPipeError):
        sys.exit(1)
