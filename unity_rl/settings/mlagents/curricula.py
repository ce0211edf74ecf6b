"""The curricula and samplers of ML-Agents 0.17 and earlier, as environment parameters.

Until 0.13, ``--curriculum`` named a folder with a JSON file for each brain. From 0.14 it named one
YAML file, and in 0.17 that became a section of the config, as did the file of ``--sampler``.
"""

import functools
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from unity_rl.errors import InputError
from unity_rl.files import user_path
from unity_rl.settings.mlagents import schema
from unity_rl.settings.mlagents.reading import Reader, add_lessons, add_samplers
from unity_rl.settings.yaml_text import Document, read_yaml

# The overrides that hold them, as lists of names and parameters. The second beats the first.
PARAMETER_FILES = ("--sampler", "--curriculum")

PathLike = str | os.PathLike[str]

logger = logging.getLogger(__name__)


def parameter_files(curriculum: PathLike | None, sampler: PathLike | None) -> dict[str, Any]:
    """As overrides. They hold the contents, so that a run does not need the files again."""
    found: dict[str, dict[str, Any]] = {}
    if sampler is not None:
        found["--sampler"] = _read(user_path(sampler), "parameter_randomization", add_samplers)
    if curriculum is not None:
        lessons = found.setdefault("--curriculum", {})
        for path in _curriculum_files(user_path(curriculum)):
            own = _read(path, "curriculum", functools.partial(add_lessons, own_file=True))
            for name in sorted(own.keys() & lessons.keys()):
                logger.warning("Two curricula set '%s'. The one in %s is used.", name, path)
            lessons |= own
        for name in sorted(lessons.keys() & found.get("--sampler", {}).keys()):
            logger.warning("The sampler of '%s' has no effect, since it has a curriculum.", name)
    return {flag: [list(each) for each in own.items()] for flag, own in found.items()}


def _curriculum_files(path: Path) -> list[Path]:
    if not os.path.isdir(path):  # noqa: PTH112 (never raises)
        return [path]
    files = [x for x in path.glob("*") if x.suffix.lower() == ".json" and x.name[:2] != "._"]
    if not files:
        raise InputError(
            f"{path} holds no .json file. Give --curriculum a folder with a file for each "
            "behaviour, such as Walker.json, or one YAML file."
        )
    return sorted(files)


def _read(
    path: Path, section: str, convert: Callable[[Reader, Mapping[str, Any], Document], None]
) -> dict[str, Any]:
    document = read_yaml(path)
    data, place = document.data, [section]
    if section == "curriculum" and isinstance(data, dict) and {"thresholds", "measure"} & {*data}:
        place.append(path.stem)  # it is one brain's, and has its name
        data = {path.stem: data}
    if not isinstance(data, dict) or not data or {"behaviors", "default"} & data.keys():
        kind = "curriculum" if section == "curriculum" else "sampler"
        raise InputError(
            f"{path} is not a {kind} file of ML-Agents 0.16 or earlier. A later config holds its "
            f"own environment_parameters, and needs no --{kind}."
        )
    lines = {(*place, *key): line for key, line in document.lines.items()}
    reader, new = Reader(Document(data, lines, document.repeats), str(path)), Document({}, {})
    reader.warn_of_repeats()
    convert(reader, data, new)
    reader.document = new
    parameters = reader.read(schema.File, new.data, ()).environment_parameters
    return {name: each.model_dump(mode="json") for name, each in parameters.items()}
