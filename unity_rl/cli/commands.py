"""Each command: a call to the Python API, and its result as text."""

import contextlib
import json
import sys
from argparse import Namespace
from collections.abc import Callable
from glob import glob
from pathlib import Path
from typing import Any

from unity_rl import api
from unity_rl.cli.arguments import their_overrides
from unity_rl.runner.scores import IN_TRAINING
from unity_rl.settings.loading import dotted, parse_assignment, to_yaml
from unity_rl.settings.resuming import NO_CONFIG


def train(arguments: Namespace) -> str:
    options = _environment(arguments)
    options["overrides"] |= their_overrides(arguments)
    if arguments.seed == "-1":  # how mlagents-learn asks for a random one
        arguments.seed = options["overrides"]["seed"] = None
    summary = api.train(
        arguments.config or NO_CONFIG,
        num_envs=arguments.num_envs,
        max_steps=arguments.max_steps,
        seed=arguments.seed,
        run_id=arguments.run_id,
        results_dir=arguments.results_dir,
        initialize_from=arguments.initialize_from,
        resume=arguments.resume or getattr(arguments, "--load"),
        force=arguments.force,
        inference=arguments.inference,
        ray=arguments.ray,
        **options,
    )
    lines = [f"{summary['status'].capitalize()} after {summary['seconds']:.1f} s."]
    for name, result in summary["behaviors"].items():
        score = result["mean_return"]
        lines.append(
            f"{name}: {result['steps']:,} steps, {result['updates']:,} updates, "
            f"{result['episodes']:,} episodes"
            + ("" if score is None else f", recent mean return {score:.2f}")
            + _of_teams(result)
        )
        if shipped := result.get("shipped"):
            line = "  Its model is of step {step:,} with {actions} actions"
            if shipped.get("score_source", IN_TRAINING) != IN_TRAINING:  # which lags
                line += ", which scored {score:.2f} in {score_source}"
            lines.append(line.format(**shipped) + ".")
    if summary["models"]:
        lines.append(f'To score the policy: unity-rl eval "{summary["run"]}"')
    return "\n".join(lines)


def evaluate(arguments: Namespace) -> str:
    with contextlib.redirect_stdout(sys.stderr):  # environments print; the result stands alone
        result = api.evaluate(
            arguments.run,
            episodes=arguments.episodes,
            checkpoint=arguments.checkpoint,
            deterministic=arguments.deterministic,
            opponent=arguments.opponent,
            lesson=arguments.lesson,
            seed=arguments.seed,
            render=arguments.render,
            video=arguments.video,
            frames=arguments.frames,
            **_environment(arguments),
        )
    if arguments.json:
        return json.dumps(result, indent=2)
    lines = []
    for name, scores in result["behaviors"].items():
        step = "" if scores["step"] is None else f" (step {scores['step']:,})"
        lines += [
            "{name}: mean return {mean_return:.2f} over {episodes} episodes (deviation "
            "{std_return:.2f}, from {min_return:.2f} to {max_return:.2f}), "
            "mean length {mean_length:.0f}".format(name=name, **scores)
            + _of_teams(scores),
            f"  played by {scores['policy']}{step}, with {scores['actions']} actions",
        ]
        lines += (
            "  team {team} against {opponent}: {wins} won, {draws} drawn, {losses} lost, "
            "mean return {mean_return:.2f}".format(team=team, **own)
            + _of_teams(own)
            for team, own in scores.get("teams", {}).items()
        )
    for name, value in result["parameters"].items():
        line = f"Parameter '{name}' was {json.dumps(value)}"
        if lesson := result["lessons"].get(name):
            line += f", in lesson {lesson['number']}"
            line += f" ('{lesson['name']}')" if lesson["name"] else ""
        lines.append(f"{line}.")
    if result["restarts"] or result["dropped_episodes"]:
        lines.append(
            "The score leaves out {dropped_episodes} episodes that failed. The game was "
            "restarted {restarts} times.".format(**result)
        )
    return "\n".join(lines)


def export(arguments: Namespace) -> str:
    names = "checkpoint", "package_version", "deterministic", "out"
    result = api.export(arguments.run, **{name: getattr(arguments, name) for name in names})
    return "\n".join(result["models"].values())


def plot(arguments: Namespace) -> str:
    runs = [
        run
        for pattern in arguments.runs  # Windows' shells leave results/* for the program to expand
        for run in ([pattern] if Path(pattern).exists() else sorted(glob(pattern)) or [pattern])  # noqa: PTH207
    ]
    options = {name: getattr(arguments, name) for name in ("out", "against", "smoothing")}
    return api.plot(*runs, **options)["plot"]


def check(arguments: Namespace) -> str:
    settings = api.check(arguments.config, overrides=_overrides(arguments))
    return to_yaml(settings, (sys.stdout.encoding or "utf-8").lower()).rstrip()


def inspect(arguments: Namespace) -> str:
    with contextlib.redirect_stdout(sys.stderr):
        result = api.inspect(**_environment(arguments))
    if arguments.json:
        return json.dumps(result, indent=2)
    if "model" in result:
        return _model_lines(result["model"])
    lines = []
    for name, behavior in result["behaviors"].items():
        lines += [
            name,
            *(
                f"  {key.replace('_', ' ')}: {round(behavior[key], 3)}"
                for key in ("agents", "steps", "episodes", "total_reward")
                if key in behavior
            ),
            *map(_sensor_line, behavior["sensors"]),
            f"  continuous actions: {behavior['continuous_actions']}",
            f"  discrete branches: {behavior['discrete_branches'] or 'none'}",
        ]
    return "\n".join(lines)


def _model_lines(model: dict[str, Any]) -> str:
    facts = {
        "written by": model["producer"],
        "runs in ML-Agents packages": model["packages"],
        "actions": model["actions"],
    } | {key.replace("_", " "): value for key, value in model["metadata"].items()}
    lines = [f"{key}: {value}" for key, value in facts.items()]
    for kind in ("input", "output"):
        shapes = model[f"{kind}s"].items()
        lines += (f"{kind}: {name} [{', '.join(map(str, shape))}]" for name, shape in shapes)
    return "\n  ".join([model["path"], *lines])


def _of_teams(result: dict[str, Any]) -> str:
    words = {"mean_group_return": ", mean group return {:.2f}", "elo": ", Elo {:.0f}"}
    return "".join(text.format(result[key]) for key, text in words.items() if key in result)


def _sensor_line(sensor: dict[str, Any]) -> str:
    role = "" if sensor["role"] == "plain" else f" ({sensor['role']})"
    return f"  sensor: {sensor['shape']} {sensor['name']}{role}"


COMMANDS: dict[str, Callable[[Namespace], str]] = {
    "train": train,
    "eval": evaluate,
    "export": export,
    "plot": plot,
    "check": check,
    "inspect": inspect,
}


def _overrides(arguments: Namespace) -> dict[str, Any]:
    return dotted(map(parse_assignment, arguments.set or []))


def _environment(arguments: Namespace) -> dict[str, Any]:
    return {
        "env": arguments.env,
        "env_args": arguments.env_args,
        "timeout_wait": arguments.timeout_wait,
        "overrides": _overrides(arguments),
    }
