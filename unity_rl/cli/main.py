"""The commands. Each calls the Python API, and prints its result as text.

What is slow to import is imported where it is used, so that ``--help`` answers at once.
"""

import contextlib
import gc
import io
import json
import logging
import logging.handlers
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from glob import glob
from inspect import signature
from pathlib import Path
from typing import Any, NoReturn

import unity_rl
from unity_rl.cli.arguments import mlagents_overrides, parse_arguments
from unity_rl.errors import IS_COMMAND_LINE, WITHOUT_RESUME, InputError, StoppedError, UnityRLError
from unity_rl.files import printable

logger = logging.getLogger("unity_rl")


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a Windows pipe cannot encode every name
            stream.reconfigure(errors="backslashreplace")
    arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
    with _logging_to_console():
        try:
            arguments.overrides = _overrides(arguments)
            _print(COMMANDS[arguments.command](arguments))
        except (StoppedError, KeyboardInterrupt):
            logger.info("Stopped.")
        except UnityRLError as error:
            message = str(error)
            for advice, instead in WITHOUT_RESUME.items() if arguments.command != "train" else ():
                message = message.replace(advice, instead)
            logger.error("%s", message, exc_info=arguments.debug)
            return 2 if isinstance(error, InputError) else 1
    return 0


def run() -> NoReturn:
    """The program. Torch makes a million objects that never die, and sweeping them costs time."""
    gc.set_threshold(100_000)
    status = main()
    gc.freeze()  # or the interpreter sweeps them all once more as it exits
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # the reader has gone, and Python's own last flush would exit with 120
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(status)


def _print(text: str) -> None:
    with contextlib.suppress(OSError):  # the reader has gone
        print(printable(text), flush=True)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        label = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return printable(label + super().format(record))


@contextlib.contextmanager
def _logging_to_console() -> Iterator[None]:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    token = IS_COMMAND_LINE.set(True)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        IS_COMMAND_LINE.reset(token)


def train(arguments: Namespace) -> str:
    from unity_rl.runner.scores import IN_TRAINING
    from unity_rl.settings.resuming import NO_CONFIG

    arguments.overrides |= mlagents_overrides(arguments)
    if arguments.seed == "-1":  # how mlagents-learn asks for a random one
        arguments.seed = arguments.overrides["seed"] = None
    arguments.config = arguments.config or NO_CONFIG
    arguments.resume = arguments.resume or getattr(arguments, "--load")
    summary = _call(unity_rl.train, arguments)
    lines = [f"{summary['status'].capitalize()} after {summary['seconds']:.1f} s."]
    for name, result in summary["behaviors"].items():
        score = result["mean_return"]
        lines.append(
            f"{name}: {result['steps']:,} steps, {result['updates']:,} updates, "
            f"{result['episodes']:,} episodes"
            + ("" if score is None else f", recent mean return {score:.2f}")
            + _of_teams(result)
        )
        if episode := result.get("solved_at_episode"):
            lines.append(
                f"  The mean of {result['target_window']:,} episodes in a row, each averaged over "
                f"its agents, first reached its target at episode {episode:,}."
            )
        if shipped := result.get("shipped"):
            line = "  Its model holds the policy of step {step:,} with {actions} actions"
            if shipped.get("score_source", IN_TRAINING) != IN_TRAINING:  # which lags
                line += ", which scored {score:.2f} in {score_source}"
            lines.append(line.format(**shipped) + ".")
    if summary["models"]:
        lines.append(f'To score the policy: unity-rl eval "{summary["run"]}"')
    return "\n".join(lines)


def evaluate(arguments: Namespace) -> str:
    with contextlib.redirect_stdout(sys.stderr):  # environments print; the result stands alone
        result = _call(unity_rl.evaluate, arguments)
    if arguments.json:
        return json.dumps(result, indent=2)
    lines = []
    for name, rows in result.get("checkpoints", {}).items():
        lines += [f"{name}, best first:", *_ranking_lines(rows)]
    for name, scores in () if "checkpoints" in result else result["behaviors"].items():
        step = "" if scores["step"] is None else f" (step {scores['step']:,})"
        lines += [
            "{name}: mean return {mean_return:.2f} over {episodes} episodes (standard deviation "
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
        if "win_rate" in scores:
            total = "  in all: {wins} won, {draws} drawn, {losses} lost, win rate {win_rate:.0%}"
            lines.append(total.format(**scores))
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
    return "\n".join(_call(unity_rl.export, arguments)["models"].values())


def plot(arguments: Namespace) -> str:
    # Windows' shells leave results/* for the program to expand.
    runs = [
        run
        for pattern in arguments.patterns
        for run in ([pattern] if Path(pattern).exists() else sorted(glob(pattern)) or [pattern])  # noqa: PTH207
    ]
    return _call(unity_rl.plot, arguments, *runs)["plot"]


def check(arguments: Namespace) -> str:
    """The verdict is a comment, so that the output remains a config."""
    from unity_rl.settings.loading import to_yaml

    warnings = logging.handlers.BufferingHandler(sys.maxsize)
    warnings.setLevel(logging.WARNING)
    logger.addHandler(warnings)
    try:
        settings = _call(unity_rl.check, arguments)
    finally:
        logger.removeHandler(warnings)
    count = len(warnings.buffer)
    remark = f", but it has {count} warning{'s' * (count > 1)}" if count else ""
    return (
        f"# This config is valid{remark}.\n# These are its settings, with the defaults filled in.\n"
        + to_yaml(settings, (sys.stdout.encoding or "utf-8").lower()).rstrip()
    )


def inspect(arguments: Namespace) -> str:
    with contextlib.redirect_stdout(sys.stderr):
        result = _call(unity_rl.inspect, arguments)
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


def push(arguments: Namespace) -> str:
    by_id = arguments.run_id and Path("results", arguments.run_id)
    arguments.run = arguments.run or arguments.local_dir or by_id or "."
    arguments.repo_id = arguments.repo_id or arguments.repository
    return _call(unity_rl.push, arguments)["url"]


def pull(arguments: Namespace) -> str:
    if arguments.repo_id:  # the form of mlagents-load-from-hf, with its default
        arguments.results_dir = arguments.results_dir or "."
    arguments.repo_id = arguments.repo_id or arguments.repository
    return _call(unity_rl.pull, arguments)["run"]


def doctor(arguments: Namespace) -> str:
    from unity_rl.cli.doctor import describe_machine
    from unity_rl.pools.supervisor import EDITOR_PORT

    port = EDITOR_PORT if arguments.base_port is None else arguments.base_port
    if not 0 < port < 2**16:
        raise InputError(f"--base-port is {port}, but must be from 1 to 65535.")
    return describe_machine(arguments.results_dir, port)


def _ranking_lines(rows: list[dict[str, Any]]) -> list[str]:
    forms = {"step": ",", "seconds": ",.0f", "score": ".3f", "error": ".3f", "episodes": ","}
    forms |= {"win_rate": ".0%"} if "win_rate" in rows[0] else {}
    lines = ["".join(f"{key.replace('_', ' '):>11}" for key in forms) + "  file"]
    for row in rows:
        cells = ("-" if row.get(key) is None else format(row[key], forms[key]) for key in forms)
        lines.append("".join(f"{cell:>11}" for cell in cells) + f"  {row['policy']}")
    return lines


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


def _overrides(arguments: Namespace) -> dict[str, Any]:
    from unity_rl.settings.loading import dotted, parse_assignment

    return dotted(map(parse_assignment, getattr(arguments, "set", None) or []))


def _call(function: Callable[..., Any], arguments: Namespace, *first: Any) -> dict[str, Any]:
    """Each flag that was given goes to the function's parameter of the same name."""
    given = {name: getattr(arguments, name, None) for name in signature(function).parameters}
    return function(*first, **{name: value for name, value in given.items() if value is not None})


COMMANDS: dict[str, Callable[[Namespace], str]] = {
    "train": train,
    "eval": evaluate,
    "export": export,
    "plot": plot,
    "check": check,
    "inspect": inspect,
    "push": push,
    "pull": pull,
    "doctor": doctor,
}
