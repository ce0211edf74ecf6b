"""Whole trainers on whole players: steps a second."""

import tempfile
from pathlib import Path

from measuring import measure

import unity_rl
from comparisons.configs import PUBLISHED
from comparisons.harness import (
    PROGRAMS,
    ROOT,
    Command,
    Peers,
    RunLog,
    idle,
    make_build,
    mlagents,
    ours,
    run_timed,
)


def throughput(peers: Peers) -> list[list[str]]:
    def rate(trainer: Command, scene: str, first: int, count: int) -> tuple[float, RunLog]:
        log = run_timed(trainer, scene, lambda so_far, _: so_far.step_count >= first + count)
        return log.steps_per_second(first, count), log

    columns = "Steps a second", "Seconds to the first step", "Peak memory (GB)"
    rows = [["Work", *columns, "Ratio", "Target", "Share of a trainer that does nothing"]]
    ppo, sac = PUBLISHED["Reacher"]
    (camera,) = PUBLISHED["Camera"]
    # A threaded peer may put off the updates of 100 trajectories, so each window starts after that.
    # It holds whole cycles. The peer's end with episodes: 24,000 steps on Light, 40,000 on Reacher.
    for scene, config, first, count, our_count, target in [
        ("Light", ppo, 30_000, 48_000, 4 * 20_480, "8"),
        ("Light", sac, 26_000, 12_000, 24_000, "4"),
        ("Reacher", ppo, 10_000, 40_000, 2 * 20_480, ""),
        ("Camera", camera, 1000, 4096, 8192, "4"),
    ]:
        configs = [config._replace(other=config.other | {"threaded": t}) for t in (False, True)]
        tried = [
            rate(mlagents(peers.mlagents, each.for_mlagents(scene), 0), scene, first, count)
            for each in configs
        ]
        theirs = max(tried, key=lambda each: each[0])
        mine = rate(ours(config.for_us(), 0), scene, first, our_count)
        most, _ = rate(idle, scene, first, count)
        cells = [
            f"{mine[0]:,.0f} against {theirs[0]:,.0f}",
            f"{mine[1].steps[0][0]:.1f} against {theirs[1].steps[0][0]:.1f}",
            f"{mine[1].peak_gigabytes:.2f} against {theirs[1].peak_gigabytes:.2f}",
            f"{mine[0] / theirs[0]:.1f}",
            target,
            f"{mine[0] / most:.0%}",
        ]
        rows.append([f"{config.algorithm.upper()} on {scene}", *cells])
        print(rows[-1], flush=True)
    return rows


def half_cheetah(peers: Peers) -> list[list[str]]:
    """Stable-Baselines3 needs hours for the million steps, so both are timed on a part."""
    command = [peers.baselines, PROGRAMS / "baselines.py", "half_cheetah"]
    theirs = min(float(measure([*command, threads]).output) for threads in (1, 2))
    rows = [["Trainer", "Milliseconds a step", "Ratio", "Target"]]
    rows.append(["Stable-Baselines3", f"{1000 * theirs:.2f}", "", ""])
    for preset in ("auto", "sac"):
        with tempfile.TemporaryDirectory() as folder:
            summary = unity_rl.train(
                preset,
                env="gym:HalfCheetah-v5",
                max_steps=50_000,
                results_dir=folder,
                overrides={"device": "cpu"},
                progress=False,
            )
        mine = sum(summary["time"].values()) / 50_000
        rows.append([f"`{preset}`", f"{1000 * mine:.2f}", f"{theirs / mine:.1f}", "3"])
    return rows


def decision_round(peers: Peers) -> list[list[str]]:
    """Where the milliseconds of one round go, beside those of a trainer that does nothing."""
    parts = "players", "bridge", "policy", "learning"
    labels = "Waiting for the game", "Passing messages", "Choosing actions", "Learning"
    rows = [["Work", "Whole round", *labels, "A trainer that does nothing"]]
    (reacher, _), (camera,) = PUBLISHED["Reacher"], PUBLISHED["Camera"]
    for label, scene, agents, config, steps in [
        ("`3dball`", "3DBall", 12, "3dball", 36_000),
        ("PPO on Light", "Light", 20, reacher.for_us(), 4 * 20_480 + 100),
        ("PPO on Camera", "Camera", 16, camera.for_us(), 8192),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            player = [PROGRAMS / "timed_player.py", scene, Path(folder, "scores")]
            summary = unity_rl.train(
                config,
                env=make_build(Path(folder), player),
                max_steps=steps,
                seed=0,
                results_dir=folder,
                overrides={"device": "cpu", "engine.graphics": False},
                progress=False,
            )
        log = run_timed(idle, scene, lambda so_far, _, steps=steps: so_far.step_count >= steps)
        floor = agents / log.steps_per_second(steps // 4, steps // 2)
        seconds = [summary["time"][part] * agents / steps for part in parts]
        rows.append([label, *(f"{1000 * each:.2f}" for each in (sum(seconds), *seconds, floor))])
    return rows


def sleeping_players(peers: Peers) -> list[list[str]]:
    def rate(scene: str, players: int, lockstep: bool, *options: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            overrides: dict[str, object] = {"lockstep": lockstep, "device": "cpu"}
            if scene == "Fake":
                agents, player = 4, [ROOT / "tests" / "fake_player.py", "--sleep", 0.05]
                overrides["algorithm.rollout_size"] = 512
            else:
                held = PROGRAMS / "held_player.py", 20 / 0.05, Path(folder, "steps")
                agents, player = 20, [*held, "unity_rl.envs.reacher"]
            summary = unity_rl.train(
                "ppo",
                env=make_build(Path(folder), player),
                env_args=options,
                num_envs=players,
                max_steps=agents * players * 200,
                results_dir=folder,
                overrides=overrides,
                progress=False,
            )
        (behavior,) = summary["behaviors"].values()
        return behavior["steps"] / sum(summary["time"].values())

    alone = {scene: rate(scene, 1, True) for scene in ("Fake", "Reacher")}
    rows = [["Eight players", "Lockstep", "First ready", "Target"]]
    for label, scene, options, target in [
        ("Reacher, with 20 agents each", "Reacher", [], "7"),
        ("No physics, with 4 agents each", "Fake", [], "7"),
        ("The same, with one three times as slow", "Fake", ["--slow-worker", "0"], ""),
    ]:
        rates = [rate(scene, 8, lockstep, *options) for lockstep in (True, False)]
        rows.append([label, *(f"{each / alone[scene]:.1f}" for each in rates), target])
    return rows
