"""Write docs/reference.md from the declarations in unity_rl/settings."""

import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from unity_rl.settings import algorithms as a
from unity_rl.settings import parameters as p
from unity_rl.settings import run as r
from unity_rl.settings.fields import Section

PATH = Path(__file__).with_name("reference.md")
_BOUNDS = {
    "gt": "above {}",
    "ge": "at least {}",
    "lt": "below {}",
    "le": "at most {}",
    "multiple_of": "a multiple of {}",
}

INTRODUCTION = """\
# Settings reference

<!-- Written by docs/make_reference.py. Edit the declarations in unity_rl/settings, and run it. -->

This page lists every key that a config can hold. [Settings](settings.md) shows how to write one,
and the [glossary](glossary.md) explains the terms. A *step* is one decision of one agent, a
*player* is one running copy of your game, a *return* is the sum of an episode's rewards, and an
*update* is one change of the networks' weights.

On the command line, a setting goes by its whole dotted key, as in `--set algorithm.gamma=0.98`.
If you change a setting where it cannot apply, unity-rl warns you that it has no effect.

**The usual ranges are guidance, and not measurements.** They say where to look first, and your
game may need a value outside them.
"""


def sections() -> dict[str, list[str]]:
    """The paragraphs and tables under each heading."""
    per_behavior = ", ".join(f"`{name}`" for name in r.BehaviorSettings.model_fields)
    return {
        "Environment": [
            "These keys stand at the top of a config, and say what is played. See "
            "[Unity](unity.md) and [sensors](sensors.md).",
            table(r.EnvSettings),
        ],
        "Engine": ["These go under `engine`.", table(r.EngineSettings)],
        "Run": [
            "These stand at the top of a config too. See [runs](runs.md).",
            table(r.RunSettings, r.EnvSettings),
            f"Under `per_behavior`, a behaviour can have its own {per_behavior}.",
        ],
        "Evaluation": [
            "These go under `evaluation`, which scores the policy without exploration while it "
            "trains. See [watching](watching.md).",
            table(r.EvaluationSettings),
        ],
        "Ray": [
            "These go under `ray`, and apply only with `--ray`, which spreads the players over "
            "many machines. See [Ray](ray.md).",
            table(r.RaySettings),
        ],
        "Self-play": [
            "These go under `self_play`. Any of them turns [self-play](self-play.md) on, and so "
            "does `self_play: {}`.",
            table(r.SelfPlaySettings),
        ],
        "Environment parameters": [
            "Each name under `environment_parameters` is a number that the scene can read. Give "
            "it a plain value, or these keys. See [parameters](parameters.md).",
            table(p.Parameter),
            "These go under `sampler_parameters`.",
            table(p.SamplerParameters),
            "Each lesson of a `curriculum` has these.",
            table(p.Lesson),
            "These go under a lesson's `completion_criteria`.",
            table(p.CompletionCriteria),
        ],
        "All algorithms": [
            "These go under `algorithm`. The defaults are SAC's, and each algorithm below lists "
            "those in which it differs. See [algorithms](algorithms/README.md) for which to "
            "choose. A section that is off is turned on by any of its keys, or by `{}` for its "
            "defaults. With nothing after its colon, it stays off.",
            table(a.SACSettings, only=a.BuiltInSettings),
            "An algorithm that you have [registered](python.md) has one more key. Of those above "
            "it takes only "
            + ", ".join(f"`{x}`" for x in a.CustomSettings.conditions[0].exempt if x != "options")
            + ".",
            table(a.CustomSettings, a.LearningSettings),
        ],
        "Auto": [
            "With `name: auto`, [the algorithm is chosen](auto.md) for each behaviour. Any key of "
            "[all algorithms](#all-algorithms) that you change holds for what is chosen, and so "
            "do these.",
            table(a.AutoSettings, a.BuiltInSettings),
            "These go under a behaviour's name in `auto_choices`.",
            table(r.AutoChoice),
        ],
        "Off-policy algorithms": [
            "SAC, SoftQ, DDPG, TD3, CACLA and DQN keep past steps in a store called *replay*, and "
            "learn from each many times. They have these under `algorithm`.",
            table(a.OffPolicySettings, a.BuiltInSettings, inline=("prioritized_replay",)),
        ],
        "Warm-up": [
            "These go under `algorithm.warmup`, for the off-policy algorithms. Warm-up fills "
            "replay with varied steps before the policy takes over.",
            table(a.WarmupSettings),
        ],
        "SAC": algorithm("sac", a.OffPolicySettings),
        "SoftQ": algorithm("softq", a.OffPolicySettings),
        "DDPG and TD3": [
            *algorithm("ddpg", a.OffPolicySettings, "noise"),
            f"TD3 has the same keys. {other_defaults(a.TD3Settings, a.DDPGSettings)}",
        ],
        "CACLA": algorithm("cacla", a.OffPolicySettings),
        "DQN": algorithm("dqn", a.OffPolicySettings, "exploration"),
        "PPO": [
            "PPO collects a set of steps, called a *rollout*, learns from it and discards it.",
            *algorithm("ppo", a.BuiltInSettings),
        ],
        "POCA": [
            "[POCA](algorithms/poca.md) has the keys and defaults of [PPO](#ppo), without "
            "`shared_body` and `value_weight`. Its critic has the first of `hidden_sizes` before "
            "its attention, and the rest after it."
        ],
        "Memory": [
            "These go under `algorithm.memory`, for PPO, POCA, SAC and SoftQ. They give the "
            "policy an LSTM, a layer that remembers what the agent saw earlier. See "
            "[memory](memory.md).",
            table(a.MemorySettings),
        ],
        "Recordings": [
            "`algorithm.cloning`, `algorithm.gail` and `algorithm.replay_recording` each name a "
            "recording with these keys. See [imitation](imitation.md).",
            table(a.RecordingSettings),
            "`algorithm.cloning` also has these.",
            table(a.CloningSettings, a.RecordingSettings),
        ],
        "Reward signals": [
            "`algorithm.curiosity`, `algorithm.rnd` and `algorithm.gail` each add a learned "
            "reward, and have these keys. See [reward signals](signals.md).",
            table(a.SignalSettings),
            "`algorithm.gail` also has those of a [recording](#recordings), and these.",
            table(a.GAILSettings, a.SignalSettings, a.RecordingSettings),
        ],
    }


def algorithm(name: str, base: type[Section], *inline: str) -> list[str]:
    model = a.SETTINGS_OF[name]
    title = model.__name__.removesuffix("Settings")
    opening = f"[{title}](algorithms/{name}.md) also has these under `algorithm`."
    return [f"{opening} {other_defaults(model, base)}", table(model, base, inline=inline)]


def other_defaults(model: type[Section], base: type[Section]) -> str:
    changed = [
        f"`{name}` is {written(model.model_fields[name].default)}"
        for name, field in base.model_fields.items()
        if name != "name" and model.model_fields[name].default != field.default
    ]
    return f"Its defaults differ in that {', '.join(changed)}." if changed else ""


def table(
    model: type[Section],
    *bases: type[Section],
    only: type[Section] | None = None,
    inline: tuple[str, ...] = (),
) -> str:
    """The keys that ``model`` adds to its ``bases``, with those of the sections in ``inline``."""
    names = [x for x in (only or model).model_fields if not any(x in b.model_fields for b in bases)]
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    notes = [] if bases else list(shared_conditions(model))
    for name in names:
        lines.append(row(model, name))
        if name in inline:
            inner = model.model_fields[name].annotation
            lines += [row(inner, key, f"{name}.") for key in inner.model_fields]
            notes += shared_conditions(inner, f"The keys under `{name}`")
    return "\n\n".join(["\n".join(lines), *map(wrapped, notes)])


def shared_conditions(model: type[Section], subject: str = "These") -> Iterator[str]:
    for condition in model.conditions:
        others = "".join(f", except `{name}`," for name in condition.exempt)
        yield f"{subject}{others} apply only when {condition.text}."


def row(model: type[Section], name: str, prefix: str = "") -> str:
    field, declared = model.model_fields[name], model.declaration(name)
    sentences = [declared.meaning]
    allowed = ", ".join(limits(field)).replace("at least 0, above 0", "above 0")
    is_algorithm = name == "name" and issubclass(model, a.LearningSettings)  # its meaning lists all
    if allowed not in ("", "above 0", "at least 0") and not is_algorithm:  # those go without saying
        sentences.append(f"Allowed: {allowed}.")
    if declared.usual:
        sentences.append(f"Usual range: {declared.usual}.")
    if declared.conditions:
        conditions = ", and when ".join(each.text for each in declared.conditions)
        sentences.append(f"*Applies only when {conditions}.*")
    if field.is_required():
        default = "Required"
    else:
        default = (field.default is None and declared.unset) or written(field.default)
    return f"| `{prefix}{name}` | {default} | {' '.join(sentences)} |"


def limits(kind: Any) -> Iterator[str]:
    """The choices or the bounds of a type, but for those that only keep it within 32 bits."""
    if isinstance(kind, FieldInfo):
        for each in (kind.annotation, *kind.metadata):
            yield from limits(each)
    elif get_origin(kind) is Literal:
        yield from (f"`{each}`" for each in get_args(kind))
    elif get_origin(kind) not in (None, tuple, dict):  # optional, or annotated
        for each in get_args(kind):
            yield from limits(each)
    else:
        for bound, words in _BOUNDS.items():
            if abs(getattr(kind, bound, 2**31)) < 2**31:
                yield words.format(written(getattr(kind, bound)))


def written(value: Any) -> str:
    if isinstance(value, Section):
        changed = value.model_dump(exclude_defaults=True)
        return ", ".join(f"`{key}: {each}`" for key, each in changed.items())
    if isinstance(value, bool):
        return f"`{str(value).lower()}`"
    if isinstance(value, int | float):
        return f"{value:,.10g}".replace("-", "−")
    if isinstance(value, tuple):
        return f"`{str(list(value)).replace('(', '[').replace(')', ']')}`"
    return f"`{value}`" if value else "None"


def wrapped(text: str) -> str:
    if text.startswith("|"):
        return text
    return textwrap.fill(text, 100, break_on_hyphens=False, break_long_words=False)


def reference() -> str:
    parts = sections()
    links = (f"[{title}](#{title.lower().replace(' ', '-')})" for title in parts)
    blocks = [INTRODUCTION.rstrip(), " ·\n".join(links)]
    for title, paragraphs in parts.items():
        blocks += [f"## {title}", *map(wrapped, paragraphs)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PATH.write_text(reference(), encoding="utf-8", newline="\n")
