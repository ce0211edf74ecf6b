"""Keeping the user's paths and launch commands out of run folders, which get shared.

Each such value goes to a private record in the user's own folder, and the run holds only a
reference to it. A reference that this user cannot look up is how a stranger's run is known, so
nothing that a run folder says is ever launched or imported on its word alone.
"""

import contextlib
import functools
import glob
import hmac
import json
import logging
import os
import re
import secrets
import shlex
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping
from importlib.machinery import PathFinder
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import platformdirs

from unity_rl import windows
from unity_rl.errors import InputError
from unity_rl.files import user_path
from unity_rl.settings.run import EnvSettings, env_kind
from unity_rl.settings.yaml_text import KeyPath

FORMAT_VERSION = 1
LAUNCH_KEYS = ("env", "env_args")

_REFERENCE = re.compile(r"private:([0-9a-f]{16})(:.*)?", re.DOTALL)
# In our files and in those of mlagents-learn. A reference opens only under a key of its own kind.
_KINDS = {"env": "env", "env_path": "env", "env_args": "env_args"} | dict.fromkeys(
    ("results_dir", "initialize_from", "init_path", "path", "demo_path", "table"), "path"
)
_USERS_OWN_NAMES = {"environment_parameters", "renamed_sensors", "options"}
# What only shapes a stand-in's scene. Its other options name files or ports.
_STANDIN_OPTIONS = re.compile(
    r"(--(agents|areas)[ =]\d+ |--(legacy|asymmetric) |--opponent[ =](trainer|random|perfect) "
    r"|--fault[ =][a-z][a-z-]* )*"
)

logger = logging.getLogger(__name__)


def private_folder() -> Path:
    return user_path(
        os.environ.get("UNITY_RL_PRIVATE_DIR") or platformdirs.user_state_dir("unity-rl", False)
    )


def conceal(config: Any, env: str | None = None, keeps_record: bool = True) -> Any:
    """A config of either format, with references for private values. ``env`` is the run's.

    Without a record, nobody can look the references up, not even those that it already had.
    """

    def reference(path: KeyPath, value: Any) -> Any:
        kind = _kind_of(path)
        if kind == "env_args":
            is_public = env_kind(env) == "standin" and _are_standin_options(value)
        elif kind == "env":
            is_public = env_kind(value) != "build"
        elif kind == "path":
            is_public = path[-1] == "results_dir" and is_plain_folder(value)
        else:  # such as an option of a registered algorithm
            is_public = not (
                PurePosixPath(value).is_absolute() or PureWindowsPath(value).is_absolute()
            )
        if (digest := _digest_in(value)) and not keeps_record:
            text = (value if isinstance(value, str) else value[0]).replace(digest, "0" * 16, 1)
            return text if isinstance(value, str) else [text]
        if is_public or digest:
            return value
        digest = _write_entry({"kind": kind, "value": value}) if keeps_record else "0" * 16
        text = f"private:{digest}"
        if kind == "env_args":
            return [text]
        name = PureWindowsPath(value).name  # so that a stranger knows what to look for
        is_named = kind and path[-1] != "results_dir" and name != user_path("~").name
        return f"{text}:{name}" if is_named else text

    return _map_values(config, reference)


def reveal(config: Any) -> Any:
    """The inverse of ``conceal``, for the references that this user has a record of."""
    return _map_values(config, _revealed)


def without_network_paths(config: Any) -> Any:
    """Windows signs in to the host of such a path as soon as it is looked at."""

    def reference(path: KeyPath, value: Any) -> Any:
        is_remote = _kind_of(path) in ("env", "path") and re.match(r"[\\/]{2}", value)
        return f"private:{'0' * 16}:{PureWindowsPath(value).name}" if is_remote else value

    return _map_values(config, reference)


def without_module(config: Any) -> Any:
    """So that even a command which names this config does not import its ``gym:MODULE:ID``."""

    def reference(path: KeyPath, value: Any) -> Any:
        imports = _kind_of(path) == "env" and _module_of(value)
        return f"private:{'0' * 16}:{value}" if imports else value

    return _map_values(config, reference)


def is_plain_folder(results_dir: str) -> bool:
    """A bare name, which says nothing of the user or the machine."""
    return bool(re.fullmatch(r"[\w -]+", results_dir))


def is_concealed(value: Any) -> bool:
    return _digest_in(value) is not None


def without_references(config: dict[str, Any], unneeded: Collection[str]) -> dict[str, Any]:
    """A config that another user's run stored, with a default for each value that has one."""

    def default(path: KeyPath, value: Any) -> Any:
        if not is_concealed(value) or path[-1] in unneeded:
            return value
        if path == ("env",):
            raise _ask_for_env(config)
        if path == ("env_args",):
            _warn_of_withheld(value)
            return []
        if path == ("results_dir",):
            return "results"
        is_listed = path[-2:-1] == ("fixed_opponents",)
        key, form = ".".join(path[: len(path) - is_listed]), "[PATH]" if is_listed else "PATH"
        raise InputError(
            f"'{key}' is {_name_in(value)}, but a run does not record such paths for other users "
            f"or machines. Add --set {key}={form} with the path of your copy."
        )

    return _map_values(config, default)


def trusted_launch(stored: Mapping[str, Any], chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Of ``env`` and ``env_args``, those that the user has not ``chosen``, as far as they can be
    trusted. ``stored`` is a run's configuration as it is written."""
    known = _known_launch(stored)
    if "env" not in known and "env" not in chosen:
        raise _ask_for_env(stored)
    kind = env_kind(chosen.get("env", known.get("env")))
    if kind == "standin" and _are_standin_options(stored.get("env_args")):
        known.setdefault("env_args", stored["env_args"])
    is_withheld = "env_args" not in known and "env_args" not in chosen
    if is_withheld and kind == env_kind(stored.get("env")) and kind in ("build", "standin"):
        _warn_of_withheld(stored["env_args"])
    launch = {"env": known.get("env"), "env_args": tuple(known.get("env_args", ()))}
    return {key: value for key, value in launch.items() if key not in chosen}


def remember_launch(stored: Mapping[str, Any], used: EnvSettings, chosen: Collection[str]) -> bool:
    """Record what the user chose in place of values that were not trusted, if there were any."""
    known = _known_launch(stored)
    new = {key: getattr(used, key) for key in LAUNCH_KEYS if key in chosen and key not in known}
    if used.kind == "standin" and _are_standin_options(stored.get("env_args")):
        new.pop("env_args", None)
    if not new or used.kind != env_kind(stored.get("env")):
        return False
    if "env" in new and used.kind == "build":
        new["env"] = str(user_path(new["env"]).absolute())
    launch = known | new
    _write_entry(launch | {"module_folder": _module_folder(launch.get("env"))}, _run_key(stored))
    return True


def _known_launch(stored: Mapping[str, Any]) -> dict[str, Any]:
    known = {}
    for key in LAUNCH_KEYS:
        value = stored.get(key)
        if not value or (key == "env" and env_kind(value) != "build" and not _module_of(value)):
            known[key] = value or {"env_args": ()}.get(key)
        elif (own := _revealed((key,), value)) != value:
            known[key] = own
    if len(known) == len(LAUNCH_KEYS):
        return known
    entry = _read_entry(keyed_digest(_run_key(stored)))
    if folder := _module_folder(entry.get("env")):
        if folder != entry.get("module_folder"):  # a namesake, which may have come with the run
            del entry["env"]
    elif entry.get("module_folder"):
        sys.path.append(entry["module_folder"])
    elif env_kind(entry.get("env", "editor")) == "build" and not glob.glob(  # noqa: PTH207
        f"{glob.escape(entry['env'])}*"
    ):
        del entry["env"]  # it has moved, so the next answer is remembered in its place
    return {key: entry[key] for key in LAUNCH_KEYS if key in entry} | known


def _ask_for_env(stored: Mapping[str, Any]) -> InputError:
    env, words = str(stored["env"]), stored.get("env_args")
    if is_concealed(env) and _module_of(named := env.split(":", 2)[-1]):
        env = named
    if is_concealed(env):
        return InputError(
            f"This run was trained on the build {_name_in(env)}, but a run does not record that "
            "path for other users or machines. Add --env with the path of your copy of that build."
        )
    more = ["--env-args", *words] if words and not is_concealed(words) else []
    verb = "import the module" if _module_of(env) else "start the program"
    flags = _as_typed(["--env", env, *more])
    return InputError(
        f"This run asks to {verb} '{_module_of(env) or env}', which is not done for a run that may "
        "be someone else's. Add --env with your own game. If you made the run, add this once: "
        f"{flags}"
    )


def _warn_of_withheld(words: list[str]) -> None:
    logger.warning(
        "The game starts without the run's env_args, since the run may be someone else's. If it "
        "needs them, add --env-args %s",
        "and those arguments." if is_concealed(words) else _as_typed(words),
    )


def _name_in(reference: str) -> str:
    return repr(reference.split(":", 2)[-1])


def _map_values(data: Any, change: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    """Calls ``change`` on each text, and on each list of ``env_args`` as a whole."""
    if isinstance(data, Mapping):
        return {key: _map_values(each, change, (*path, str(key))) for key, each in data.items()}
    if isinstance(data, list | tuple):
        if data and _kind_of(path) == "env_args":
            return change(path, list(data))
        return [_map_values(each, change, (*path, str(index))) for index, each in enumerate(data)]
    return change(path, data) if data and path and isinstance(data, str) else data


def _kind_of(path: KeyPath) -> str:
    *sections, key = ".".join(path).split(".")  # flags are stored with dotted keys
    if sections[-1:] == ["fixed_opponents"]:  # a list of paths
        key = "path"
    return _KINDS.get(key, "") if _USERS_OWN_NAMES.isdisjoint(sections) else ""


def _revealed(path: KeyPath, value: Any) -> Any:
    entry = _read_entry(digest) if (digest := _digest_in(value)) else {}
    return entry["value"] if entry.get("kind") == _kind_of(path) else value


def _digest_in(value: Any) -> str | None:
    (text,) = value if isinstance(value, list | tuple) and len(value) == 1 else (value,)
    reference = _REFERENCE.fullmatch(text) if isinstance(text, str) else None
    return reference[1] if reference else None


def _module_of(env: Any) -> str:
    """That ``gym:MODULE:ID`` imports."""
    name = str(env).removeprefix("gym:")
    return name.rpartition(":")[0] if env_kind(env) == "gym" else ""


def _module_folder(env: Any) -> str | None:
    """Where it would be imported from. Looking imports nothing."""
    package = _module_of(env).partition(".")[0]
    folders = (str(Path(each).absolute()) for each in (*sys.path, "") if package)
    return next((each for each in folders if PathFinder.find_spec(package, [each])), None)


def _are_standin_options(words: Any) -> bool:
    return isinstance(words, list | tuple) and bool(
        _STANDIN_OPTIONS.fullmatch("".join(f"{word} " for word in words))
    )


def _as_typed(words: list[str]) -> str:
    return (subprocess.list2cmdline if sys.platform == "win32" else shlex.join)(words)


def _run_key(stored: Mapping[str, Any]) -> list[Any]:
    """It survives moving the run, and changes with what the run asks to launch."""
    return [stored.get(key) for key in (*LAUNCH_KEYS, "run_id", "seed")]


def keyed_digest(data: Any) -> str:
    """Keyed, so that nobody can test guesses of a secret against it."""
    key = _user_key(private_folder())
    return hmac.new(key, json.dumps(data).encode(), "sha256").hexdigest()[:16]


@functools.cache
def _user_key(folder: Path) -> bytes:
    if not (key := _read_entry("key").get("value")):
        _write_file(folder / "key.json", {"value": (key := secrets.token_hex())})
    return key.encode()


def _read_entry(digest: str) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
        entry = json.loads((private_folder() / f"{digest}.json").read_bytes())
        if entry.pop("format_version") <= FORMAT_VERSION:
            return entry
    return {}


def _write_entry(entry: dict[str, Any], key: Any = None) -> str:
    digest = keyed_digest(key or entry)
    if _read_entry(digest) != entry:
        _write_file(private_folder() / f"{digest}.json", entry)
    return digest


def _write_file(path: Path, entry: dict[str, Any]) -> None:
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        partial = path.with_suffix(f".{secrets.token_hex(4)}")
        partial.touch(0o600, exist_ok=False)
        partial.write_text(json.dumps({"format_version": FORMAT_VERSION} | entry))
        windows.retried(partial.replace, path)
    except OSError as error:
        _warn_once(path.parent, error.strerror)


@functools.cache
def _warn_once(folder: Path, reason: str | None) -> None:
    logger.warning(
        "Cannot write to %s: %s. Later commands will ask for --env and the run's other paths. Set "
        "UNITY_RL_PRIVATE_DIR to a folder of your own.",
        *(folder, reason),
    )
