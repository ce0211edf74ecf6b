"""YAML as plain data: reading it with the line of every key, changing it, and writing it.

Scalars stay text and each setting converts its own. That is why ``1e5`` can be a number in one
place while ``007`` and ``no`` stay names in another, which YAML's own typing would not allow.
"""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from unity_rl import windows
from unity_rl.errors import InputError
from unity_rl.files import decode, refuse_wrong_file

MAX_FILE_BYTES = 256 * 1024
MAX_VALUES = 20_000
MAX_DEPTH = 32

KeyPath = tuple[str, ...]
_STANDARD_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {"null", "bool", "int", "float", "str", "seq", "map", "timestamp", "merge", "value"}
_PATH_KEY = re.compile(r"env|table|initialize_from|results_dir|run_id|(\w+_)?path")
_ESCAPE = re.compile(r"\\([0abtnvfreN_LP]|x64|x86)")  # as a folder's name may begin
_QUOTES_ADVICE = "Put Windows paths in 'single quotes', or write them with /"


@dataclass(frozen=True)
class Document:
    data: Any
    lines: dict[KeyPath, int]  # an item of a list goes by its number; 0 is for a key from --set
    repeats: tuple[tuple[int, str], ...] = ()  # the lines and names of keys that were set again

    def line_of(self, path: KeyPath) -> int | None:
        """That of the key, or else of the nearest section around it."""
        around = (self.lines.get(path[:length]) for length in range(len(path), 0, -1))
        return next((line for line in around if line is not None), None)

    def refuse_repeats(self, source: str) -> None:
        for line, key in self.repeats:
            raise InputError(f"{source}, line {line}: '{key}' is set twice. Remove one.")


def section_at(data: Any, path: Iterable[str]) -> dict[str, Any]:
    """An empty one, if there is none."""
    for key in path:
        data = data.get(key) if isinstance(data, dict) else None
    return data if isinstance(data, dict) else {}


def assign(data: dict[str, Any], place: str | KeyPath, value: Any) -> None:
    """``place`` is a path, or a dotted key that holds no name of the user's."""
    *sections, key = place.split(".") if isinstance(place, str) else place
    for section in sections:
        if not isinstance(data.get(section), dict):
            data[section] = {}
        data = data[section]
    data[key] = os.fspath(value) if isinstance(value, os.PathLike) else value


def copied(data: Any) -> Any:
    """Unlike ``deepcopy``, it parts sections that are one object, so that each can be changed."""
    return {key: copied(each) for key, each in data.items()} if isinstance(data, Mapping) else data


def merged(shared: Any, own: Any) -> Any:
    """``own`` laid over ``shared``, section by section."""
    if not isinstance(shared, Mapping) or not isinstance(own, Mapping):
        return own
    return {**shared, **{key: merged(shared.get(key), value) for key, value in own.items()}}


def dotted(overrides: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Spell out sections key by key, so that setting one leaves the others in its section."""
    flat: dict[str, Any] = {}
    for key, value in overrides:
        if isinstance(value, Mapping) and value:
            flat |= dotted((f"{key}.{inner}", item) for inner, item in value.items())
        else:
            flat[key] = value
    return flat


def to_yaml(settings: Mapping[str, Any], encoding: str = "utf-8") -> str:
    """For any other encoding it keeps to ASCII, with escapes that YAML reads back."""
    return yaml.safe_dump(dict(settings), sort_keys=False, allow_unicode=encoding == "utf-8")


def read_yaml(path: Path) -> Document:
    refuse_wrong_file(path, "a config")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {windows.explained(error)}") from error
    if len(content) > MAX_FILE_BYTES:
        raise InputError(
            f"{path} is over {MAX_FILE_BYTES // 1024} KiB, too large for a config. "
            "Check that it is the right file."
        )
    return parse_yaml(_decode(content), str(path))


def parse_yaml(text: str, source: str) -> Document:
    try:
        _refuse_deep_nesting(text, source)
        root = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise InputError(_describe_syntax_error(error, source)) from error
    converter = _Converter(source)
    data = None if root is None else converter.convert(root, ())
    return Document(data, converter.lines, tuple(dict.fromkeys(converter.repeats)))


def _decode(content: bytes) -> str:
    """Text pasted from a web page has non-breaking spaces where YAML needs plain ones."""
    text = re.sub("(?m)(?<=[:-])\xa0+|^[ \xa0]+", lambda run: " " * len(run[0]), decode(content))
    # JSON is YAML, but for the tabs that may indent it.
    return text.replace("\t", " ") if text.lstrip().startswith("{") else text


def _refuse_deep_nesting(text: str, source: str) -> None:
    """Composing recurses, and scanning slows with depth, so look at the depth first."""
    depth = 0
    for event in yaml.parse(text, Loader=yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise InputError(f"{source} nests more than {MAX_DEPTH} levels deep. Flatten it.")


def _describe_syntax_error(error: yaml.YAMLError, source: str) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return f"{source} is not a text file. Save it as UTF-8."
    problem = f"{error.context}, {error.problem}" if error.context else str(error.problem)
    if "'\\t'" in problem:
        advice = "Use spaces, not tabs."
    elif "'`'" in problem:
        advice = "Remove the ``` lines that came with the pasted text."
    elif "escape" in problem or (
        "quoted" in problem and '\\"' in (error.problem_mark.buffer or "")
    ):
        advice = f"{_QUOTES_ADVICE}."
    else:
        advice = "Check its indentation, brackets and quotes."
    return f"{source}, line {error.problem_mark.line + 1}: not valid YAML ({problem}). {advice}"


def _is_garbled_path(node: yaml.Node, path: KeyPath) -> bool:
    """As in ``env: "Builds\\new game"``, which is valid YAML."""
    if getattr(node, "style", None) != '"' or node.value.startswith("/"):
        return False
    written = (node.start_mark.buffer or "")[node.start_mark.pointer : node.end_mark.pointer]
    is_path = (path and _PATH_KEY.fullmatch(path[-1])) or re.match(r'"[A-Za-z]:\\', written)
    knows_escapes = "\\\\" in written[3:]  # a network path starts with two
    if "/" in written:  # as we write it, with a no-break space
        written = written.replace("\\_", "")
    return bool(is_path and not knows_escapes and _ESCAPE.search(written))


class _Converter:
    def __init__(self, source: str) -> None:
        self.lines: dict[KeyPath, int] = {}
        self.repeats: list[tuple[int, str]] = []
        self._source = source
        self._values = 0

    def convert(self, node: yaml.Node, path: KeyPath, depth: int = 0) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            raise self._error(
                node,
                f"it expands past {MAX_VALUES} values or {MAX_DEPTH} levels. Use fewer aliases",
            )
        if node.tag.removeprefix(_STANDARD_TAG) not in _PLAIN_TAGS:
            raise self._error(node, f"the tag {node.tag} is not allowed. Write a plain value")
        if isinstance(node, yaml.MappingNode):
            return self._convert_mapping(node, path, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            paths = [(*path, str(number)) for number in range(len(node.value))]
            items = list(zip(paths, node.value, strict=True))
            self.lines |= {place: item.start_mark.line + 1 for place, item in items}
            return [self.convert(item, place, depth + 1) for place, item in items]
        if _is_garbled_path(node, path):
            problem = "in double quotes, a backslash changes what follows it: \\n is a new line"
            raise self._error(node, f"{problem}. {_QUOTES_ADVICE}")
        return None if node.tag == _STANDARD_TAG + "null" else node.value

    def _convert_mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._error(key_node, "a key must be a plain name")
            key = key_node.value.strip()
            if key_node.tag == _STANDARD_TAG + "merge":
                parents = self.convert(value_node, path, depth)
                for parent in parents if isinstance(parents, list) else [parents]:
                    if not isinstance(parent, dict):
                        raise self._error(key_node, "<< must be followed by a section's alias")
                    inherited = parent | inherited
            else:
                if key in own:
                    self.repeats.append((key_node.start_mark.line + 1, key))
                self.lines[(*path, key)] = key_node.start_mark.line + 1
                own[key] = self.convert(value_node, (*path, key), depth)
        return inherited | own

    def _error(self, node: yaml.Node, problem: str) -> InputError:
        return InputError(f"{self._source}, line {node.start_mark.line + 1}: {problem}.")
