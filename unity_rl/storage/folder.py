"""The layout of a run's folder, and writing to it safely."""

import contextlib
import errno
import hashlib
import json
import logging
import os
import re
import secrets
import shutil
import stat
import threading
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import filelock

from unity_rl import windows
from unity_rl.errors import InputError
from unity_rl.files import refuse_wrong_file, user_path
from unity_rl.storage import mlagents
from unity_rl.unity.process import LOG_NAME

CONFIGURATION = "configuration.yaml"
SUMMARY = "summary.json"
LOGS = "run_logs"
EVALUATION_LOGS = f"{LOGS}/evaluation"
GIVEN_CONFIG = f"{LOGS}/given_config.json"
CHECKPOINT_PATTERN = "checkpoint-*.pt"
CHECKPOINT_NAME = re.compile(
    r"checkpoint-(?P<step>\d+)(_(?P<kind>return|eval|elo)(?P<score>-?\d+(\.\d+)?(e[+-]\d+)?))?\.pt"
)
EVENTS_PREFIX = "events.out.tfevents."
EPISODES = "episodes.csv"
WAITING_EPISODES = "episodes-waiting.csv"
REPLAY = "replay"
REPLAY_PATTERN = f"{REPLAY}/rows-*.npz"
SHIPPED = "shipped.json"
INFERENCE = "inference"
DAMAGED = ".damaged"
PARTIAL = ".partial"
INITIAL = "initial.pt"
LOCK = ".lock"
_REPLACED = "replaced-files-"

# What a run writes, by its path in the run. Any other name is the user's.
_LOG_FILE = rf"({LOGS}|{EVALUATION_LOGS})/{LOG_NAME.pattern}"
_RESULT_FILE = (
    rf"[^/]+/({CHECKPOINT_NAME.pattern}({DAMAGED})?|{SHIPPED}|{REPLAY}/rows-\d+-\d+\.npz"
    rf"|({INFERENCE}/)?({EPISODES}({DAMAGED})?|{WAITING_EPISODES})"
    rf"|{INITIAL}|({INFERENCE}/)?{EVENTS_PREFIX}\d+\.(\d{{9}}|.+\.\d+\.\d+))"  # or mlagents-learn's
)
NUMBERED_MODEL = r"(?P<folder>[^/]+)/(?P=folder)-\d+\.onnx"  # mlagents-learn names its own so too
_UNFINISHED_FILE = rf"({_RESULT_FILE}|{NUMBERED_MODEL}|[^/]+\.onnx)({PARTIAL})+"
_LONGEST_NAME = len("checkpoint-1000000000_return-1234.56.pt") + 2 * len(PARTIAL)

logger = logging.getLogger(__name__)


class RunFolder:
    def __init__(self, path: Path, resumed: bool = False) -> None:
        self.path = user_path(path).absolute()
        self.resumed = resumed
        self.logs = self.path / LOGS
        self.holds_earlier_run = False  # which stays as it is, until ``begin``
        self.settings_files: Mapping[str, str] = {}  # this run's: their text, by path in the run
        self._behavior_folders: dict[str, Path] = {}
        # An earlier run's files, which go at the first save.
        self._replaced: list[Path] | None = None
        self._sources: Collection[Path] = ()
        self._copied: list[Path] = []  # files of mlagents-learn, of which there are copies
        self._locks = contextlib.ExitStack()
        self._lock_file: os.stat_result | None = None
        self._mutex = threading.Lock()  # each behaviour saves on a thread of its own

    @property
    def is_replacing(self) -> bool:
        """Whether this run has begun, and an earlier one is here until it has saved."""
        return self._replaced is not None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder, and keep other trainers and searches out of it."""
        for flag, part in ("--run-id", self.path.name), ("--results-dir", self.path.parent):
            if not self.resumed and (problem := windows.name_problem(part)):
                raise InputError(f"{problem}. Choose another {flag}.")
        with self._locks:
            try:
                self._lock()
            except filelock.Timeout as error:
                raise InputError(
                    f"Another trainer is writing to {self.path}. Choose another --run-id."
                ) from error
            except OSError as error:
                raise InputError(self.explain(error)) from error
            yield

    @contextlib.contextmanager
    def claim(self, force: bool) -> Iterator[None]:
        """Hold the folder for one trainer."""
        with self.locked():
            try:
                self.holds_earlier_run = self.resumed or self._holds_something()
                if self.holds_earlier_run and not (force or self.resumed):
                    raise InputError(
                        f"The run folder {self.path} already exists. Add --resume to carry on, "
                        "choose another --run-id, or add --force to overwrite that run."
                    )
                self._check_writable(self.path, self.logs, self.path / EVALUATION_LOGS)
                self._refuse_too_deep("")
                self._copied = mlagents.keep_copies(self.path, is_replaced=not self.resumed)
                if not self.resumed:
                    self._remove(_LOG_FILE)
            except OSError as error:
                raise InputError(self.explain(error)) from error
            yield

    def begin(self, spared: Collection[Path] = (), sources: Collection[Path] = ()) -> None:
        """Make the folder this run's. ``spared`` are the user's folders, and ``sources`` the
        checkpoints that the run starts from."""
        trained = {path.parent for path in self.path.glob("*/*.pt")} - set(spared)
        if self.resumed:
            earlier, has_weights = [self.path / SUMMARY], False
        else:
            earlier = self._find(_RESULT_FILE, spared)
            earlier += filter(is_our_model, self._find(NUMBERED_MODEL, spared))
            if trained:  # a folder with no weights beside these is the user's
                earlier = [path for path in earlier if not trained.isdisjoint(path.parents)]
            own = {path.parent for path in earlier if ".pt" in path.suffixes}
            earlier += map(model_path, own)
            earlier += map(self.path.joinpath, (SUMMARY, *self.settings_files))
            earlier += self._copied
            if not mlagents.is_from_mlagents(status := self.path / mlagents.STATUS):
                earlier.append(status)
            has_weights = bool(trained) or any(self.path.glob("*.onnx"))
        earlier = list(filter(os.path.lexists, dict.fromkeys(earlier)))
        real_sources = set(map(os.path.realpath, sources))
        self._sources = [path for path in earlier if os.path.realpath(path) in real_sources]
        self._refuse_irremovable(earlier)
        self._remove(_UNFINISHED_FILE)
        self.holds_earlier_run = False
        if has_weights:
            self._replaced = earlier
        else:
            with self._set_aside(earlier):
                self._write_settings()

    def adopt(self, name: str, folder: Path) -> None:
        """Keep a resumed behaviour in the folder that it has."""
        self._behavior_folders[name] = folder

    def behavior_path(self, name: str) -> Path:
        taken = [path.name for path in self._behavior_folders.values()]
        return self._behavior_folders.get(name) or self.path / safe_name(name, taken)

    def behavior(self, name: str) -> Path:
        """Its folder, ready to be written to."""
        folder = self._behavior_folders[name] = self.behavior_path(name)
        try:
            self._refuse_too_deep(folder.name)
            self._check_writable(folder, folder / REPLAY, folder / INFERENCE)
            folder.mkdir(exist_ok=True)
        except OSError as error:
            raise InputError(self.explain(error)) from error
        return folder

    def check_in_place(self) -> None:
        """Raises ``OSError`` if the folder was moved or deleted, even if another has its name."""
        if self._lock_file and not os.path.samestat(self._lock_file, (self.path / LOCK).stat()):
            raise FileNotFoundError(errno.ENOENT, "The run's folder is gone", str(self.path))

    def restore(self, folder: Path) -> bool:
        """Make again what was moved or deleted. Returns whether that behaviour's folder was."""
        with self._mutex:
            try:
                self.check_in_place()
            except OSError:
                self._claim_again()
            if not (self.is_replacing or (self.path / CONFIGURATION).exists()):
                self._write_settings()
            is_missing = not folder.is_dir()
            folder.mkdir(exist_ok=True)
            return is_missing

    def write_checkpoint(self, path: Path, contents: list[bytes | memoryview]) -> None:
        """The first one takes the place of an earlier run, all at once or not at all."""
        with self._mutex:
            if self._replaced is None:
                return write_bytes(path, contents)
            write_bytes(written := path.with_name(path.name + PARTIAL), contents)
            with self._set_aside(list(filter(os.path.lexists, self._replaced))) as moved:
                windows.retried(written.replace, path)
                self._replaced = None
                for source in self._sources:  # another behaviour may be long in saving, or absent
                    if source in moved and source.parent != path.parent:
                        windows.retried(moved.pop(source).replace, source.with_name(INITIAL))
            self._write_settings()

    def change_settings_file(self, name: str, text: str) -> None:
        """While an earlier run is here, the file waits with the others."""
        with self._mutex:
            self.settings_files = {**self.settings_files, name: text}
            if not (self.holds_earlier_run or self.is_replacing):
                self.check_in_place()
                self.write_text(name, text)

    def write_text(self, name: str, text: str) -> None:
        write_bytes(self.path / name, text.encode("utf-8", errors="backslashreplace"))

    def explain(self, error: OSError, path: Path | None = None) -> str:
        """A failed write, with advice that follows from its cause."""
        advice = {
            errno.EACCES: "Make that folder writable, or choose another --results-dir.",
            errno.EPERM: "Make that folder writable, or choose another --results-dir.",
            errno.EROFS: "Choose a --results-dir on a disk that can be written to.",
            errno.EFBIG: "Raise the limit on the size of files, or choose another --results-dir.",
        }.get(error.errno or 0, "Check that folder, or choose another --results-dir.")
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            advice = self._advise_on_space()
        place = path or error.filename2 or error.filename or self.path
        return f"Cannot write to {place}: {windows.explained(error, advice)}"

    def _advise_on_space(self) -> str:
        kinds = {
            "replay, which you can delete and turn off with save_replay: false": REPLAY_PATTERN,
            "checkpoints, of which keep_checkpoints sets the number": CHECKPOINT_PATTERN,
            "TensorBoard's files, which a larger log_interval keeps smaller": f"{EVENTS_PREFIX}*",
            f"the players' logs in {LOGS}, which you can delete": "Player-*",
        }
        with contextlib.suppress(OSError):
            size, kind = max(
                (sum(file.stat().st_size for file in self.path.rglob(pattern)), kind)
                for kind, pattern in kinds.items()
            )
            if size > min(2**30, shutil.disk_usage(self.path).total / 4):
                return f"Free some space. This run has {size / 1e6:,.0f} MB of {kind}."
        return "Free some space. This run takes little of it, so look at what else is on that disk."

    def _lock(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self._refuse_link(self.path / LOCK)
        self._locks.enter_context(filelock.FileLock(self.path / LOCK, 0, thread_local=False))
        self._lock_file = (self.path / LOCK).stat()

    def _claim_again(self) -> None:
        taken = OSError(errno.EEXIST, "Another run has taken this run's folder", str(self.path))
        with contextlib.suppress(FileNotFoundError):
            found = (self.path / CONFIGURATION).read_text("utf-8", "replace")
            if found != self.settings_files.get(CONFIGURATION):
                raise taken
        try:
            self._lock()
        except filelock.Timeout as error:
            raise taken from error
        logger.warning("%s was moved or deleted, so the run saves there afresh.", self.path)

    def _write_settings(self) -> None:
        self.logs.mkdir(exist_ok=True)
        for name, text in self.settings_files.items():
            self.write_text(name, text)

    def _check_writable(self, *folders: Path) -> None:
        for folder in folders:
            self._refuse_link(folder)
            try:
                _probe(folder)
            except FileNotFoundError:  # it is made when it is needed
                continue
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(folder)) from error

    def _refuse_too_deep(self, behavior: str) -> None:
        """Now, and not at the first save. Only trying shows whether long paths are turned on."""
        room = len(behavior) + 1 + max(_LONGEST_NAME, len(f"{behavior}-1000000000.onnx{PARTIAL}"))
        if self.holds_earlier_run and not self.resumed:  # whose files are moved aside
            room += len(_REPLACED) + 9
        if windows.IS_WINDOWS and (length := len(str(self.path)) + 1 + room) > windows.LONGEST_PATH:
            try:
                _probe(self.path, room)
            except FileNotFoundError as error:
                raise InputError(
                    f"The files in {self.path} would have paths of {length} characters. "
                    f"{windows.TOO_LONG} You choose the folder with --results-dir and --run-id."
                ) from error

    def _refuse_irremovable(self, files: list[Path]) -> None:
        try:
            self._check_writable(*{file.parent for file in files})
        except OSError as error:
            raise InputError(self.explain(error)) from error
        for file in (file for file in files if not file.is_symlink()):
            try:
                windows.retried(file.replace, file)  # which fails there if a program has it open
                if file.stat().st_mode & stat.S_IWUSR and not os.access(file, os.W_OK):
                    raise PermissionError(errno.EPERM, "It is locked, or another user's")
            except OSError as error:
                raise InputError(
                    f"Cannot remove {file}: {error.strerror}. The earlier run is untouched. Unlock "
                    "that file and close any program that has it open, or choose another --run-id."
                ) from error

    def _refuse_link(self, path: Path) -> None:
        if self._leads_out(path):
            raise InputError(
                f"{path} is a link to {os.path.realpath(path)}, and a run writes nothing outside "
                "its folder. Remove the link. To use another disk, give --results-dir."
            )

    def _leads_out(self, path: Path) -> bool:
        return not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self.path))

    def _holds_something(self) -> bool:
        """A run that ended before it had anything to save does not block another attempt."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            summary = json.loads((self.path / SUMMARY).read_bytes())
            if summary["status"] in ("failed", "stopped") and not summary["behaviors"]:
                return holds_checkpoints(self.path) or any(self.path.glob("*.onnx"))
        return any(entry.name not in (LOCK, LOGS) for entry in self.path.iterdir())

    def _find(self, pattern: str, spared: Collection[Path] = ()) -> list[Path]:
        return [
            file
            for depth in ("*", "*/*", "*/*/*")
            for file in self.path.glob(depth)
            if re.fullmatch(pattern, file.relative_to(self.path).as_posix())
            and not (file.is_dir() or self._leads_out(file.parent))
            and not any(folder in spared for folder in file.parents)
        ]

    def _remove(self, pattern: str) -> None:
        for file in self._find(pattern):
            with contextlib.suppress(OSError):  # nothing depends on their being gone
                file.unlink()

    @contextlib.contextmanager
    def _set_aside(self, files: list[Path]) -> Iterator[dict[Path, Path]]:
        """Remove all these files or none. They come back if the body fails."""
        moved: dict[Path, Path] = {}
        aside, is_done = self.path / f"{_REPLACED}{secrets.token_hex(4)}", False
        try:
            for file in files:
                place = aside / file.relative_to(self.path)
                place.parent.mkdir(parents=True, exist_ok=True)
                moved[file] = windows.retried(file.replace, place)
            yield moved
            is_done = True
        finally:
            for file, place in () if is_done else moved.items():
                windows.retried(place.replace, file)
            shutil.rmtree(aside, ignore_errors=True)
        emptied = {
            folder for file in files for folder in file.parents if self.path in folder.parents
        }
        for folder in sorted(emptied - {self.logs, *self._behavior_folders.values()}, reverse=True):
            with contextlib.suppress(OSError):  # it stays while it holds other files
                folder.rmdir()


def holds_checkpoints(run: Path) -> bool:
    return any(run.glob(f"*/{CHECKPOINT_PATTERN}")) or bool(mlagents.trained_folders(run))


def is_run(folder: Path) -> bool:
    """Raises if it is one whose checkpoints are out of sight."""
    if not os.path.isdir(folder):  # noqa: PTH112 (never raises)
        return False
    try:
        for model in (path for path in folder.iterdir() if path.suffix == ".onnx"):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                list(model.with_suffix("").iterdir())
        has_checkpoints = holds_checkpoints(folder)
        has_settings = (folder / CONFIGURATION).is_file()
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename}: {error.strerror}. Give your account access to it."
        ) from error
    for aside in () if has_checkpoints else filter(holds_checkpoints, folder.glob(f"{_REPLACED}*")):
        raise InputError(
            f"A run with --force was killed just as it replaced the one in {folder}. To get the "
            f"earlier run back, move what is in {aside.name} up into that folder."
        )
    return has_checkpoints or has_settings


def existing_run(run: str | os.PathLike[str]) -> Path:
    folder = user_path(run)
    refuse_wrong_file(folder, "a run's folder")
    if not is_run(folder):
        raise InputError(
            f"{folder} is not a run folder: it has neither {CONFIGURATION} nor checkpoints. "
            "Give the folder that training made, such as results/reacher."
        )
    return folder


def safe_name(behavior: str, taken: Collection[str] = ()) -> str:
    """A behaviour's name comes from a player, so it is not trusted as a path."""
    safe = re.sub(r'[\x00-\x1f\x7f-\x9f/\\:*?"<>|]', "_", behavior)[:60].strip(". ")
    folded = safe.casefold()  # Windows and macOS ignore case
    if (
        safe != behavior
        or not safe
        or folded in {*map(str.casefold, taken), CONFIGURATION, SUMMARY, LOGS}
        or folded.endswith((".onnx", PARTIAL))
        or windows.DEVICE_NAME.fullmatch(safe)
    ):
        return f"{safe.replace('.', '_')}_{hashlib.sha256(behavior.encode()).hexdigest()[:8]}"
    return safe


def is_folder_of(behavior: str, folder: Path) -> bool:
    """Under its own name, or the one it gets when another has that. macOS decomposes accents."""
    names = behavior, safe_name(behavior), safe_name(behavior, taken=[behavior]), folder.name
    *own, found = (unicodedata.normalize("NFC", name).casefold() for name in names)
    return found in own


def model_path(behavior_folder: Path) -> Path:
    return behavior_folder.with_name(f"{behavior_folder.name}.onnx")


def numbered_model_path(behavior_folder: Path, step: int) -> Path:
    return behavior_folder / f"{behavior_folder.name}-{step}.onnx"


def is_our_model(path: Path) -> bool:
    """An ONNX file begins with the name of its producer."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return b"unity-rl" in file.read(32)
    return False


def write_bytes(path: Path, contents: bytes | list[bytes | memoryview]) -> None:
    with replacing(path) as file:
        file.writelines([contents] if isinstance(contents, bytes) else contents)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[Any]]:
    """Write a file so that it is either whole or untouched, whenever the process dies."""
    windows.refuse_reserved(Path(path.name))
    partial = path.with_name(path.name + PARTIAL)
    try:
        partial.unlink(missing_ok=True)  # a downloaded run may hold a link by this name
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        windows.retried(partial.replace, path)
        _sync_folder(path.parent)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _probe(folder: Path, name_length: int = 0) -> None:
    """Not with ``tempfile``, which tries again without end where Windows denies access."""
    path = folder / f".{secrets.token_hex(4)}".ljust(name_length, "0")
    path.touch(exist_ok=False)
    windows.retried(path.unlink)


def _sync_folder(folder: Path) -> None:
    """Make a new name outlast a power cut, before older files go. Windows cannot, nor needs to."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
