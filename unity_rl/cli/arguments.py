"""The command line's grammar and help."""

import argparse
import difflib
import logging
import re
from collections.abc import Callable, Sequence
from typing import Any

from unity_rl._version import __version__

logger = logging.getLogger(__name__)

# The flags of mlagents-learn.
_SETTINGS = {  # those with a value, and the setting of each
    "--base-port": "base_port",
    "--num-areas": "num_areas",
    "--max-lifetime-restarts": "max_lifetime_restarts",
    "--restarts-rate-limit-n": "max_restarts",
    "--restarts-rate-limit-period-s": "restart_period",
    "--width": "engine.width",
    "--height": "engine.height",
    "--quality-level": "engine.quality_level",
    "--time-scale": "engine.time_scale",
    "--target-frame-rate": "engine.target_frame_rate",
    "--capture-frame-rate": "engine.capture_frame_rate",
    "--torch-device": "device",
}
_SWITCHES = {"--no-graphics-monitor": "engine.monitor", "--deterministic": "deterministic"}
_OBSOLETE = {
    "--load": "It is taken as --resume.",
    "--train": "Training is the default.",
    "--torch": "Training always uses PyTorch.",
    "--tensorflow": "Training always uses PyTorch.",
}
_SHARED = [
    *("--env", "--env-args", "--num-envs", "--seed", "--timeout-wait", "--no-graphics", "--debug"),
    *("--run-id", "--results-dir", "--resume", "--force", "--inference", "--initialize-from"),
]
_ALL = [*_SETTINGS, *_SWITCHES, *_OBSOLETE, *_SHARED]
_UNLIMITED_AT_MINUS_ONE = ("max_lifetime_restarts", "max_restarts")

_ENV_HELP = (
    "the game: the path of a Unity build, editor for the Unity Editor, gym:ID for a Gymnasium "
    "task, or standin:NAME for a built-in test game"
)
_CONFIG_HELP = (
    "auto, which chooses for any scene; a YAML file, in our format or mlagents-learn's; an "
    "algorithm (sac, softq, ppo, poca, ddpg, td3, dqn, cacla, sac_gpu); or a ready task (reacher, "
    "reacher_classic, 3dball, pendulum)"
)

_OVERVIEW = """\
start here:
  unity-rl train reacher                                 no Unity needed
  unity-rl train auto --env path/to/Build --num-envs 4   your own game
  unity-rl eval results/auto --render                    watch the result

exit status: 0 finished or stopped on purpose, 1 failed while running, 2 bad input,
3 a score below --min-return"""

_TRAIN_EXAMPLES = """\
examples:
  unity-rl train auto --env Builds/Walker --num-envs 4 --run-id walker
  unity-rl train auto --env editor           then press Play in Unity
  unity-rl train config/ppo/3DBall.yaml --env Builds/3DBall --run-id ball
  unity-rl train config/ppo/3DBall.yaml --preset auto --env Builds/3DBall --run-id sooner
  unity-rl train sac --env gym:Pendulum-v1 --max-steps 5e4
  unity-rl train reacher --set "algorithm.hidden_sizes=[256, 256]"

A flag overrides --set, and --set overrides CONFIG. 'unity-rl check CONFIG' lists every setting.
Ctrl+C saves the run, exports its models and exits. --resume carries on from there."""


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    # Cut off by hand: argparse would try to read the player's flags as ours.
    ours, env_args = list(arguments), None
    for index, argument in enumerate(arguments):
        if arguments[0] == "train":
            ours[index] = _spelled_out(argument)
        flag, equals, first = ours[index].partition("=")
        if flag == "--env-args":
            ours = [*ours[:index], flag]
            env_args = [*([first] if equals else []), *arguments[index + 1 :]]
            break

    parser, commands = _build_parsers()
    parsed, unknown = parser.parse_known_args(ours)
    if unknown:
        command = commands[parsed.command]
        flags = re.findall(r"--[\w-]+", command.format_usage())
        close = difflib.get_close_matches(unknown[0].partition("=")[0], flags, 1, 0.75)
        advice = f" Did you mean {close[0]}?" if close else ""
        command.error(f"unknown argument {unknown[0]}.{advice}")
    if parsed.command == "train" and not (parsed.config or parsed.run_id or parsed.env):
        commands["train"].error("give a CONFIG, such as sac or reacher.")
    if parsed.command in ("push", "pull") and bool(parsed.repository) == bool(parsed.repo_id):
        commands[parsed.command].error("give one repository, such as ada/ppo-Huggy.")
    if parsed.command == "push" and parsed.run and parsed.local_dir:
        commands["push"].error("give the run's folder as RUN or as --local-dir, and not as both.")
    parsed.env_args = env_args
    return parsed


def _build_parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(
        prog="unity-rl",
        description="Train the agents of a Unity ML-Agents build with reinforcement learning.",
        epilog=_OVERVIEW,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"unity-rl {__version__}")
    parser.add_argument("--debug", action="store_true", help="show a traceback with any failure")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        return subparsers.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    train = command("train", "train a policy for each behaviour in a scene", _TRAIN_EXAMPLES)
    add = train.add_argument
    add("config", metavar="CONFIG", nargs="?", help=_CONFIG_HELP)
    add("--env", help=_ENV_HELP)
    add(
        "--num-envs",
        metavar="N",
        help="how many players (running copies of the game) to train on at once (default: 1, or 20 "
        "for a Gymnasium task)",
    )
    add(
        "--max-steps",
        metavar="N",
        help="how many steps to train for; a step is one decision of one agent, in any player",
    )
    add("--seed", metavar="N", help="makes the run repeatable (default: random, and recorded)")
    add("--run-id", metavar="ID", help="the name of the run's folder (default: CONFIG's name)")
    add("--results-dir", metavar="DIR", help="where run folders go (default: results)")
    add(
        "--ray",
        metavar="ADDRESS|local",
        help="run the players on the machines of a Ray cluster, or on this one with local",
    )
    add("--initialize-from", metavar="RUN", help="start from the weights of a run or a checkpoint")
    add = train.add_mutually_exclusive_group().add_argument
    add("--resume", action="store_true", help="carry on the run with the same ID")
    add("--force", action="store_true", help="overwrite an earlier run with the same ID")
    train.add_argument(
        "--wait-for-play",
        action="append_const",
        dest="set",
        const="wait_for_play=true",
        help="when the Editor stops, save and wait for Play again",
    )

    _add_mlagents_flags(train)

    evaluate = command(
        "eval", "play a trained policy as Unity would, and report its return (total reward)"
    )
    add = evaluate.add_argument
    add(
        "run",
        metavar="RUN",
        help="the run's folder, such as results/reacher, a .pt or an .onnx file",
    )
    add("--env", help=f"{_ENV_HELP} (default: the one it was trained on)")
    add(
        "--episodes",
        metavar="N",
        type=int,
        help="how many episodes to score for each behaviour (default: 20)",
    )
    add(
        "--seed",
        metavar="N",
        help="the same seed plays the same episodes (default: derived from the run's seed)",
    )
    add(
        "--lesson",
        metavar="[PARAMETER=]LESSON",
        action="append",
        help="the lesson of the curriculum to play: its number, its name or last (default: the "
        "one that the run reached)",
    )
    add(
        "--opponent",
        metavar="random|self|RUN|FILE",
        help="who plays the other teams (default: random if the behaviour was trained against "
        "itself, and otherwise the run's own policies)",
    )
    add(
        "--min-return",
        metavar="X",
        type=float,
        help="exit with status 3 if a behaviour's score is below this, as a check for CI",
    )
    add("--render", action="store_true", help="watch in a window, at normal speed")
    add("--video", metavar="FILE", help="record an .mp4 or a .gif, even without a display")
    add("--frames", metavar="DIR", help="write each frame as a PNG, by episode and step")

    tournament = command(
        "tournament", "let saved policies play each other, and rate them, to choose your bots"
    )
    add = tournament.add_argument
    add(
        "patterns",
        metavar="RUN|FILE",
        nargs="+",
        help=".pt or .onnx files, or a run's folder for all the checkpoints that it has kept",
    )
    add("--env", help=f"{_ENV_HELP} (default: the one that the first was trained on)")
    add("--episodes", metavar="N", type=int, help="how many each pair plays (default: 40)")
    add("--seed", metavar="N", help="the same seed plays the same games")
    for each in (evaluate, tournament):
        each.add_argument("--num-envs", metavar="N", help="how many players play at once")

    export = command("export", "write a run's policies as ONNX files for Unity")
    add = export.add_argument
    add("run", metavar="RUN", help="the run's folder, such as results/reacher, or a .pt file")
    add("--out", metavar="FILE", help="an .onnx file, or a folder (default: the run's folder)")
    add(
        "--package-version",
        metavar="V",
        help="the version of the ML-Agents package in your Unity project, such as 2.0.1 "
        "(default: that of the game that was trained)",
    )

    plot = command("plot", "draw the returns, episode lengths and losses of runs")
    add = plot.add_argument
    add(
        "patterns",
        metavar="RUN",
        nargs="+",
        help="runs' folders, or a folder of them; runs that differ only in their seed are averaged "
        "into one curve",
    )
    add(
        "--tag",
        dest="tags",
        metavar="TAG",
        action="append",
        help='a curve of TensorBoard to draw, such as entropy or "Losses/*"; can be repeated',
    )
    add("--out", metavar="FILE", help=".png, .svg or .pdf (default: plot.png in the first RUN)")
    add(
        "--against",
        choices=["steps", "time", "episodes"],
        help="what the horizontal axis shows; an episode is averaged over the agents "
        "(default: steps)",
    )
    add(
        "--smoothing",
        metavar="W",
        type=float,
        help="how much to smooth the curves, from 0 for none to below 1 (default: 0.6)",
    )

    runs = command("runs", "list runs with their scores, and the settings in which they differ")
    report = command("report", "write one HTML page with the curves, warnings and settings of runs")
    for each in (runs, report):
        each.add_argument(
            "patterns",
            metavar="RUN",
            nargs="*",
            help="runs' folders, or a folder of them (default: results)",
        )
    add = report.add_argument
    add("--out", metavar="FILE", help="an .html file (default: report.html in the first RUN)")
    add("--no-clip", dest="clip", action="store_false", help="do not launch a game for its clip")
    add("--env", help="the game to play for the clips (default: each run's own)")

    tune = command("tune", "search for the learning settings that suit a game best")
    _add_tune_arguments(tune.add_argument)

    check = command(
        "check", "say whether a config is valid and print all its settings, without training"
    )
    check.add_argument("config", metavar="CONFIG", help=_CONFIG_HELP)
    check.add_argument(
        "--translated",
        action="store_true",
        help="print a file of mlagents-learn's in our own names",
    )
    for each in (train, check):
        each.add_argument(
            "--preset",
            metavar="NAME",
            help="replace CONFIG's learning settings with those of a preset, such as auto",
        )
        add = each.add_argument_group("flags of ML-Agents 0.16 and earlier").add_argument
        add(
            "--curriculum",
            metavar="PATH",
            help="a YAML file of curricula, or a folder of JSON ones",
        )
        add("--sampler", metavar="FILE", help="a YAML file of samplers for environment parameters")
        if each is train:
            add("--lesson", metavar="N", type=int, help="the lesson to start in, counted from 0")

    inspect = command("inspect", "play a game at random and check it, or describe a file")
    add = inspect.add_argument
    add("env", metavar="ENV|FILE", help=f"{_ENV_HELP}; or a .demo or .onnx file")
    add(
        "--seconds",
        metavar="S",
        type=float,
        help="how long to play (default: 3, and up to 30 while something looks wrong)",
    )
    add("--frames", metavar="DIR", help="where each camera's picture goes (default: temporary)")

    _add_hub_arguments(
        command("push", "publish a run on the Hugging Face Hub"),
        command("pull", "download a run from the Hugging Face Hub"),
    )

    add = command("doctor", "print what a bug report needs to say about this machine").add_argument
    add("--results-dir", metavar="DIR", default="results", help="whose disk to look at")
    add("--base-port", metavar="N", type=int, help="the port to try (default: the Editor's, 5004)")

    for each in (train, evaluate, tournament, tune, inspect):
        each.add_argument(
            "--no-graphics",
            action="append_const",
            dest="set",
            const="engine.graphics=false",
            help="run without graphics even if the scene has cameras, which then see nothing",
        )
    for each in (evaluate, export):
        each.add_argument(
            "--checkpoint",
            metavar="best|latest|all|STEP|FILE" if each is evaluate else "best|latest|STEP|FILE",
            help="the saved policy to use (default: the one that training chose for the model)"
            + "; all plays every one that the run kept, and ranks them" * (each is evaluate),
        )
        add = each.add_mutually_exclusive_group().add_argument
        for flag, value, effect in (
            ("--deterministic", True, "always take the best action"),
            ("--sampled", False, "draw each action by chance, as in training"),
        ):
            add(flag, action="store_const", dest="deterministic", const=value, help=effect)
    for each in (evaluate, inspect, runs, tournament, tune):
        add = each.add_mutually_exclusive_group().add_argument
        add("--json", action="store_true", help="print the result as JSON alone")
        if row := {evaluate: "episode", runs: "behaviour of each run"}.get(each):
            add("--csv", action="store_true", help=f"print CSV alone, with a row for each {row}")
    for each in (train, evaluate, check, inspect, tournament, tune):
        each.add_argument(
            "--set",
            metavar="KEY=VALUE",
            action="append",
            help="change a setting, such as "
            + (
                "algorithm.gamma=0.98, or hyperparameters.beta=0.01 for a file of mlagents-learn's"
                if each in (train, check, tune)
                else "engine.time_scale=1"
            )
            + "; can be repeated",
        )
    for each in subparsers.choices.values():
        each.add_argument(
            "--debug",
            action="store_true",
            default=argparse.SUPPRESS,
            help="show a traceback with any failure",
        )
    for each in (train, evaluate, inspect, tournament, tune):
        add = each.add_argument
        add(
            "--timeout-wait",
            metavar="S",
            help="how many seconds to wait for the game to answer (default: 60)",
        )
        add(
            "--env-args",
            nargs=argparse.REMAINDER,
            help="pass all that follows to the game, so put this last",
        )
    return parser, dict(subparsers.choices)


def _add_tune_arguments(add: Callable[..., object]) -> None:
    add("config", metavar="CONFIG", help="a YAML file, in our format or mlagents-learn's; a preset")
    add("--env", help=_ENV_HELP)
    add("--budget", metavar="TIME", help="how long it may take in all, such as 20m (default: 1h)")
    add(
        "--trial-time",
        metavar="TIME",
        help="how long each trial trains (default: so that about 30 fit in the budget)",
    )
    add(
        "--search",
        metavar="KEY=VALUES",
        action="append",
        help="vary only such settings, as in algorithm.gamma=0.9..0.999 or "
        "algorithm.batch_size=64,256; can be repeated",
    )
    add(
        "--parallel",
        metavar="N",
        type=int,
        help="how many trials run at once (default: all that fit)",
    )
    add("--num-envs", metavar="N", help="how many players each trial has")
    add("--ray", metavar="ADDRESS|local", help="run the trials on the machines of a Ray cluster")
    add("--seed", metavar="N", help="of the trials and of the search (default: random)")
    add("--run-id", metavar="ID", help="the name of the search's folder (default: CONFIG-tuning)")
    add("--results-dir", metavar="DIR", help="where that folder goes (default: results)")
    add("--out", metavar="FILE", help="the .yaml file to write (default: in that folder)")
    add("--resume", action="store_true", help="go on with the search that has the same ID")
    add("--force", action="store_true", help="start that search afresh")


def _add_hub_arguments(push: argparse.ArgumentParser, pull: argparse.ArgumentParser) -> None:
    push.add_argument("run", metavar="RUN", nargs="?", help="the run's folder, such as results/sac")
    for each in (push, pull):
        each.add_argument("repository", metavar="USER/NAME", nargs="?", help="the repository")

    add = push.add_argument
    add("--private", action="store_true", help="make the repository private (default: public)")
    add("--commit-message", metavar="TEXT", help="what the repository's history says of this push")
    add = push.add_argument_group("further flags of mlagents-push-to-hf").add_argument
    add("--repo-id", metavar="USER/NAME", help="the repository")
    add("--local-dir", metavar="RUN", help="the run's folder")
    add("--run-id", metavar="ID", help="stands for results/ID, if no folder is given")
    add("--configfile-name", metavar="FILE", help="in the run (default: configuration.yaml)")

    add = pull.add_argument
    add("--run-id", metavar="ID", help="the name of the run's folder (default: NAME)")
    add("--results-dir", metavar="DIR", help="where run folders go (default: results)")
    add("--revision", metavar="REV", help="a branch, tag or commit (default: main)")
    add("--force", action="store_true", help="move aside an earlier run with the same ID")
    add = pull.add_argument_group("flags of mlagents-load-from-hf").add_argument
    add("--repo-id", metavar="USER/NAME", help="the repository; DIR is then by default ./")
    add("--local-dir", metavar="DIR", dest="results_dir", help="the same as --results-dir")


def _add_mlagents_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("further flags of mlagents-learn").add_argument
    add("--inference", action="store_true", help="play without learning, until Ctrl+C")
    for flag, key in _SETTINGS.items():
        add(flag, dest=flag, metavar="DEVICE" if key == "device" else "N", help=f"sets {key}")
    for flag, key in _SWITCHES.items():
        add(flag, dest=flag, action="store_true", help=f"sets {key}")
    for flag in _OBSOLETE:
        add(flag, dest=flag, action="store_true", help=argparse.SUPPRESS)


def _spelled_out(argument: str) -> str:
    """mlagents-learn takes any unambiguous start of a flag. Our own must be written in full."""
    start, equals, value = argument.partition("=")
    matches = [flag for flag in _ALL if flag.startswith(start)]
    return matches[0] + equals + value if len(start) > 2 and len(matches) == 1 else argument


def mlagents_overrides(arguments: argparse.Namespace) -> dict[str, Any]:
    """The settings that the flags of mlagents-learn stand for."""
    given = vars(arguments)
    for flag in filter(given.get, _OBSOLETE):
        logger.warning("%s is obsolete. %s", flag, _OBSOLETE[flag])
    overrides = {key: True for flag, key in _SWITCHES.items() if given[flag]}
    return overrides | {
        key: None if given[flag] == "-1" and key in _UNLIMITED_AT_MINUS_ONE else given[flag]
        for flag, key in _SETTINGS.items()
        if given[flag] is not None
    }
