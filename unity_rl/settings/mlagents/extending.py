"""Settings of our own that are written in a file of ``mlagents-learn``.

They may stand at its top, in ``default_settings`` or in a behaviour, and the nearest place wins.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from unity_rl.errors import InputError
from unity_rl.settings.algorithms import algorithm_name
from unity_rl.settings.explaining import setting_paths
from unity_rl.settings.mlagents.names import FOLLOWERS, OF_THE_RUN, THEIR_NAMES
from unity_rl.settings.mlagents.reading import DEFAULTS, MLAgentsFile, is_written, without_team
from unity_rl.settings.run import BehaviorSettings
from unity_rl.settings.yaml_text import Document, KeyPath, assign, copied, section_at


def own_keys(file: MLAgentsFile) -> list[str]:
    return [".".join(path) for own in file.ours.values() for path, _ in _leaves(own)]


def with_our_settings(file: MLAgentsFile, translated: Document) -> Document:
    document = Document(copied(translated.data), dict(translated.lines))
    reader, lines = file.reader, file.reader.document.lines
    # Each section of the translation, with the places that it takes settings from.
    sources: dict[KeyPath, list[KeyPath]] = {(): [(), DEFAULTS]} | {
        ("per_behavior", without_team(name)): [(), DEFAULTS, ("behaviors", name)]
        for name in file.behaviors
    }
    for place, own in file.ours.items():
        for path, value in _leaves(own):
            targets = [each for each in sources if place in sources[each]]
            if path[0] not in BehaviorSettings.model_fields or place + path == ("initialize_from",):
                targets = [()]
            targets = [each for each in targets if _has(document, each, path)] or targets
            for target in targets:
                nearer = sources[target][sources[target].index(place) + 1 :]
                if _gives_way(file, place, nearer, path):
                    continue
                trainer = section_at(document.data, (*target, "algorithm"))["name"]
                if path == ("algorithm", "name") and algorithm_name({"name": value}) != trainer:
                    raise InputError(
                        f"{reader.where(place + path)}in this file, trainer_type chooses the "
                        "algorithm, so remove 'algorithm.name'. An algorithm that mlagents-learn "
                        "lacks needs a config of our own, such as 'unity-rl check dqn' prints."
                    )
                if value != {} or not section_at(document.data, target + path):
                    assign(document.data, target + path, value)
                for end in range(1, len(path) + 1):
                    if place + path[:end] in lines:
                        document.lines[target + path[:end]] = lines[place + path[:end]]
    return document


def _leaves(section: Mapping[str, Any], path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    for key, value in section.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, (*path, key))
        else:
            yield (*path, key), value


def _has(document: Document, target: KeyPath, path: KeyPath) -> bool:
    """Behaviours may have different algorithms, and each inherits only what its own has."""
    name = section_at(document.data, (*target, "algorithm"))["name"]
    return path[0] != "algorithm" or path in setting_paths(BehaviorSettings, [name])


def _gives_way(file: MLAgentsFile, place: KeyPath, nearer: list[KeyPath], path: KeyPath) -> bool:
    """Whether their key for the same setting is in a nearer place, or was given to ``--set``."""
    key, reader = ".".join(path), file.reader
    name = key if key in FOLLOWERS else THEIR_NAMES.get(key, key)
    twin = tuple(name.split("."))
    places = [()] if name in OF_THE_RUN else [place, *nearer]
    if twin != path and any(each + twin in reader.edits for each in places):
        return True
    written = [x for x in places if is_written(section_at(reader.document.data, x), twin)]
    if written and written[-1] != place:
        if twin != path:
            where = ".".join(written[-1] + twin)
            reader.warn(place + path, f"'{key}' gives way to '{where}', which is the same setting.")
        return True
    if written and twin != path:
        reader.warn(place + twin, f"'{name}' has no effect, since '{key}' is set too.")
    return False
