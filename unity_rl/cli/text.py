"""The commands' results as text for the console, and as CSV."""

import csv
import io
import json
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unity_rl.files import printable

Result = dict[str, Any]

_SETTINGS_SHOWN, _LONGEST_VALUE = 6, 30
_FIRST_SHOWN = ("env", "algorithm", "trainer_type", "hyperparameters", "network", "reward")


def of_training(summary: Result) -> str:
    from unity_rl.runner.scores import IN_TRAINING

    lines = [f"{summary['status'].capitalize()} after {summary['seconds']:.1f} s."]
    for name, result in summary["behaviors"].items():
        score = result["mean_return"]
        lines.append(
            f"{name}: {result['steps']:,} steps, {result['updates']:,} updates, "
            f"{result['episodes']:,} episodes"
            + ("" if score is None else f", recent mean return {score:.2f}")
            + _of_teams(result)
        )
        lines += (f"  {each}" for each in _statistics_lines(result.get("statistics", {})))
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
    lines += _warning_lines(summary["warnings"])
    if summary["models"]:
        lines.append(f'To score the policy: unity-rl eval "{summary["run"]}"')
    return "\n".join(lines)


def of_evaluation(result: Result) -> str:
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
        if interval := scores["interval"]:
            whole = ", with its group's," * ("mean_group_return" in scores)
            lines.append(
                f"  with 95% confidence, its true mean{whole} lies between {interval[0]:.2f} and "
                f"{interval[1]:.2f}"
            )
        lines += (
            "  team {team} against {opponent}: {wins} won, {draws} drawn, {losses} lost, "
            "mean return {mean_return:.2f}".format(team=team, **own)
            + _of_teams(own)
            for team, own in scores.get("teams", {}).items()
        )
        if "win_rate" in scores:
            total = "  in all: {wins} won, {draws} drawn, {losses} lost, win rate {win_rate:.0%}"
            lines.append(total.format(**scores))
    lines += _statistics_lines(result["statistics"])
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


def of_failed_check(result: Result, least: float) -> str:
    scores = ((name, each["score"]) for name, each in result["behaviors"].items())
    low = [f"'{name}' scored {score:.4g}" for name, score in scores if score < least]
    if not low:
        return "Not all the episodes were played, so the check of --min-return has not passed."
    return f"{' and '.join(low)}, which is below the --min-return of {least:g}."


def episodes_csv(result: Result) -> str:
    played = result.get("checkpoints") or {
        name: [each] for name, each in result["behaviors"].items()
    }
    return _csv(
        [
            {"behavior": name, "step": scores["step"], "episode": number, **row}
            for name, policies in played.items()
            for scores in policies
            for number, row in enumerate(scores["rows"], 1)
        ]
    )


def of_tournament(result: Result) -> str:
    forms = {"elo": ".0f", "wins": ",", "draws": ",", "losses": ",", "step": ",", "policy": ""}
    lines = [*_table(result["standings"], forms), "Random play has an Elo of 1000."]
    for behavior, levels in result["levels"].items():
        if not levels:
            lines.append(f"No policy of '{behavior}' did better than random play.")
            continue
        lines.append(f"To write the bots of '{behavior}':")
        for level, path in levels.items():
            is_model = Path(path).suffix.lower() == ".onnx"
            step = f'copy "{path}"' if is_model else f'unity-rl export "{path}" --out {level}.onnx'
            lines.append(f"  {level}: {step}")
    return "\n".join(lines)


def of_runs(result: Result) -> str:
    """A setting is shown where it differs from that of most runs, or of most with its algorithm."""
    rows, shown = result["runs"], []

    def is_unusual(key: str, own: Mapping[str, Any]) -> bool:
        others = [row["settings"] for row in rows if key in row["settings"]]
        if key.startswith("algorithm.") and key != "algorithm.name":
            others = [e for e in others if e.get("algorithm.name") == own.get("algorithm.name")]
        elif key.startswith("environment_parameters."):
            others = [row["settings"] for row in rows]
        return 2 * sum(each.get(key) == own[key] for each in others) <= len(others)

    for row in rows:
        own = row["settings"]
        keys = sorted(own, key=lambda key: not key.startswith(_FIRST_SHOWN))
        unusual = [f"{key}={_shortened(_cell(own[key]))}" for key in keys if is_unusual(key, own)]
        if more := len(unusual[_SETTINGS_SHOWN:]):
            unusual[_SETTINGS_SHOWN:] = [f"and {more} more"]
        status = row["status"] or row["trainer"]
        shown.append(
            row
            | {
                "status": status + ", warned" * bool(row["warnings"]),
                "lesson": "/".join(map(str, row["lessons"].values())) or None,
                "settings that differ": " ".join(unusual) or None,
            }
        )
    forms = {"run": "", "behavior": "", "status": "", "score": ".4g", "elo": ".0f", "steps": ","}
    return "\n".join(
        _table(shown, forms | {"seconds": ",.0f", "lesson": "", "settings that differ": ""})
    )


def runs_csv(result: Result) -> str:
    return _csv(
        [
            {key: value for key, value in row.items() if key not in ("lessons", "settings")}
            | {"warnings": " ".join(row["warnings"])}
            | {f"lesson of {name}": lesson for name, lesson in row["lessons"].items()}
            | row["settings"]
            for row in result["runs"]
        ]
    )


def of_tuning(result: Result) -> str:
    states = Counter(each["state"] for each in result["trials"])
    lines = [
        f"{result['status'].capitalize()} after {result['seconds']:,.0f} s and {states.total()} "
        f"trials, of which {states['pruned']} were stopped early and {states['failed']} failed."
    ]
    if not result["config"]:
        return lines[0]
    if not result["values"]:
        return f"{lines[0]}\nNo trial beat your own settings, so keep them, or raise --budget."
    lines += ["The best had:", *(f"  {key}: {_cell(v)}" for key, v in result["values"].items())]
    lines.append(f"After {result['trial_seconds']:,.0f} s of training on fresh seeds:")
    for label, key in ("these settings", "tuned"), ("your own", "original"):
        scores = [each for each in result["checked"][key] if each is not None]
        lines.append(
            f"  {label} scored {statistics.median(scores):.4g} (from {min(scores):.4g} to "
            f"{max(scores):.4g})"
            if scores
            else f"  {label} failed"
        )
    if result["is_better"]:
        return "\n".join([*lines, f"They are written to {result['config']}"])
    return "\n".join(
        [*lines, f"That is no better, so keep your own. The file is {result['config']}"]
    )


def of_inspection(result: Result) -> str:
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
        lines += _random_play_lines(behavior) if "random_play" in behavior else []
    lines += _statistics_lines(result.get("statistics", {}))
    lines += _warning_lines(result.get("warnings", []))
    return "\n".join(lines)


def _random_play_lines(behavior: Result) -> list[str]:
    def span(values: Mapping[str, float]) -> str:
        mean = f", mean {values['mean']:.4g}" if "mean" in values else ""
        return f"from {values['min']:.4g} to {values['max']:.4g}{mean}" if values else "none"

    played = behavior["random_play"]
    lines = [
        f"  in {played['steps']:,} steps of random play, with {played['episodes']:,} episodes:"
    ]
    for sensor, seen in zip(behavior["sensors"], played["sensors"], strict=True):
        if "min" in seen:
            count, frame = seen["unchanged"], seen.get("frame")
            more = f", see {frame}" if frame else f", {count:,} of them constant" * bool(count)
            lines.append(f"    values of {sensor['name'] or sensor['shape']}: {span(seen)}{more}")
    if "min" in (rewards := played["rewards"]):
        lines.append(f"    rewards: {span(rewards)}, not 0 in {rewards['not_zero']:,} steps")
    if played["episodes"]:
        lines += [f"    returns: {span(played['returns'])}"]
        lines += [f"    episode lengths: {span(played['lengths'])}"]
    if doubts := played["doubts"]:
        lines.append(f"    That was too short to tell whether {', or whether '.join(doubts)}.")
    return lines


def _statistics_lines(values: Mapping[str, float]) -> list[str]:
    return [f"Statistic '{_one_line(name)}': {value:.4g}" for name, value in values.items()]


def _warning_lines(warnings: Sequence[Mapping[str, str]]) -> list[str]:
    return [f"warning: {each['message']}" for each in warnings]


def _table(rows: Sequence[Mapping[str, Any]], forms: Mapping[str, str]) -> list[str]:
    """Text has the empty form. A column with no values is left out."""
    columns = []
    for key, form in forms.items():
        if any(row.get(key) is not None for row in rows):
            cells = ("-" if row.get(key) is None else format(row[key], form) for row in rows)
            column = [key.replace("_", " "), *map(_one_line, cells)]
            width = max(map(len, column))
            columns.append([each.rjust(width) if form else each.ljust(width) for each in column])
    return ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]


def _csv(rows: Sequence[Mapping[str, Any]]) -> str:
    """A spreadsheet runs text that starts as a formula does, unless an apostrophe comes first."""

    def harmless(value: Any) -> Any:
        if value is None or isinstance(value, int | float):
            return value
        cell = _one_line(_cell(value))
        return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    keys, output = list(dict.fromkeys(key for row in rows for key in row)), io.StringIO()
    lines: list[list[Any]] = [keys, *([row.get(key) for key in keys] for row in rows)]
    csv.writer(output, lineterminator="\n").writerows(map(harmless, line) for line in lines)
    return output.getvalue().rstrip("\n")


def _cell(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _shortened(text: str) -> str:
    """A path's end says the most."""
    return text if len(text) <= _LONGEST_VALUE else f"...{text[-_LONGEST_VALUE:]}"


def _one_line(text: str) -> str:
    return printable(text.replace("\n", " "))


def _ranking_lines(rows: list[dict[str, Any]]) -> list[str]:
    forms = {"step": ",", "seconds": ",.0f", "score": ".3f", "error": ".3f", "episodes": ","}
    forms |= {"win_rate": ".0%"} if "win_rate" in rows[0] else {}
    return _table([row | {"file": row["policy"]} for row in rows], forms | {"file": ""})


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
