"""The model card: the README.md by whose metadata ML-Agents' viewers find a model on the Hub."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from unity_rl.files import printable
from unity_rl.settings.yaml_text import to_yaml

_CARD = """\
---
{metadata}---

# {title}

This is a training run of agents in a Unity ML-Agents game. It has these behaviours:

{behaviors}

## Use it

In Unity, give the `.onnx` file that has the behaviour's name to the agent's Behavior Parameters.
Files with a number in their name hold the policy as it was at that step of training.

If the game is one of Unity's examples, its viewer at https://huggingface.co/unity plays a model in
your browser. Choose the repository `{repo_id}` there, and then an `.onnx` file.

With unity-rl and your own build of the game, you can score the run or start another from it:

```sh
unity-rl pull {repo_id}
unity-rl eval results/{name} --env YOUR_BUILD
unity-rl train YOUR_CONFIG --env YOUR_BUILD --run-id mine --initialize-from results/{name}
```
"""


def card_metadata(behaviors: Iterable[str]) -> dict[str, Any]:
    """For one behaviour, it is that of mlagents-push-to-hf."""
    names = list(map(_one_line, behaviors))
    tags = [*names, "deep-reinforcement-learning", "reinforcement-learning"]
    return {"library_name": "ml-agents", "tags": tags + [f"ML-Agents-{name}" for name in names]}


def model_card(repo_id: str, trainer_types: Mapping[str, str]) -> str:
    """``trainer_types`` are by behaviour."""
    lines = (f"- {_as_code(n)}, trained with {_as_code(t)}" for n, t in trainer_types.items())
    return _CARD.format(
        metadata=to_yaml(card_metadata(trainer_types), "ascii"),
        title=", ".join(map(_as_code, trainer_types)),
        behaviors="\n".join(lines),
        repo_id=repo_id,
        name=repo_id.rpartition("/")[2],
    )


def _one_line(name: str) -> str:
    return " ".join(printable(name).split())


def _as_code(name: str) -> str:
    """Markdown reads nothing inside a code span, which only as many backticks again can end."""
    name = _one_line(name)
    fence = "`" * (1 + max(map(len, re.findall("`+", name)), default=0))
    return f"{fence} {name} {fence}" if "`" in name or not name else f"`{name}`"
