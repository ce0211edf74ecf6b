"""``push`` and ``pull``: runs to and from the Hugging Face Hub, through its own library."""

import contextlib
import itertools
import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unity_rl import windows
from unity_rl._version import __version__
from unity_rl.errors import InputError, RunError, UnityRLError, install_command
from unity_rl.integrations.card import model_card
from unity_rl.integrations.publishing import RUN_FILE, publish, withhold_formulas, withhold_launch
from unity_rl.storage.folder import CONFIGURATION, EPISODES, EVENTS_PREFIX, RunFolder, is_run
from unity_rl.windows import DEVICE_NAME

if TYPE_CHECKING:
    from huggingface_hub import HfApi

_LOG_IN = (
    "Make a token with write access at https://huggingface.co/settings/tokens. Then run "
    "'hf auth login', or put it in the environment variable HF_TOKEN."
)
# Data only: Python could import a module that lay in the folder.
_PULLED = re.compile(
    rf".+\.(onnx|nn|pt|ya?ml|json|md|mp4|gif|png)|{EVENTS_PREFIX}.+\d|{re.escape(EPISODES)}"
)
# A name that is hidden, or that some system would read as a path or a device.
_UNSAFE_NAME = re.compile(
    rf'|\..*|.*[. ]|.*[\x00-\x1f\\:*?"<>|].*|{DEVICE_NAME.pattern}', re.I | re.S
)
# The library reads these from the environment as it is imported, which the user's program may do
# before we would. Xet is a second way to move large files, in a native library with its own hosts.
_TURNED_OFF = ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_XET")

logger = logging.getLogger(__name__)


def push(
    run: Path, repo_id: str, message: str, is_private: bool, configuration: str
) -> dict[str, Any]:
    with (
        _connected(repo_id, must_log_in=True) as hub,
        tempfile.TemporaryDirectory(prefix="unity-rl-") as temporary,
    ):
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        copy = Path(temporary)
        card = model_card(repo_id, publish(run, copy, configuration))
        (copy / "README.md").write_text(card, "utf-8", "backslashreplace")
        files = sorted(p.relative_to(copy).as_posix() for p in copy.rglob("*") if p.is_file())
        if not any(name.endswith(".onnx") and "/" not in name for name in files):
            logger.warning("The run has no final model yet. 'unity-rl export' writes one.")

        url = str(hub.create_repo(repo_id, private=is_private or None, exist_ok=True))
        before = hub.model_info(repo_id)
        if is_private and not before.private:
            raise InputError(
                f"{repo_id} exists and is public, so nothing was pushed. Make it private in its "
                "settings on the Hub, or choose another name."
            )
        # An earlier run's checkpoints could pass for this one's latest.
        held = (each.rfilename for each in before.siblings or ())
        outdated = [name for name in held if RUN_FILE.fullmatch(name) and name not in files]
        additions = [CommitOperationAdd(name, copy / name) for name in files]
        deletions = [CommitOperationDelete(name) for name in outdated]
        size = sum(each.upload_info.size for each in additions)
        logger.info(
            "Uploading %d files (%.1f MB) to the %s repository %s.",
            *(len(files), size / 1e6, "private" if before.private else "public", repo_id),
        )
        hub.create_commit(repo_id, [*deletions, *additions], commit_message=message)
        if outdated:
            logger.info("%d files of an earlier push are now only in its history.", len(outdated))
    return {"url": url, "files": files}


def pull(
    repo_id: str, parent: Path, run_id: str | None, revision: str | None, force: bool
) -> dict[str, Any]:
    with _connected(repo_id, must_log_in=False) as hub:
        name = run_id or repo_id.rpartition("/")[2]
        if "/" in name or _UNSAFE_NAME.fullmatch(name):
            raise InputError(f"'{name}' cannot be a folder's name. Choose another with --run-id.")
        run = parent.absolute() / name
        _check_replaceable(run, force)
        found = hub.model_info(repo_id, revision=revision)
        held = [each.rfilename for each in found.siblings or ()]
        files = sorted(filter(_is_pulled, held))
        if not any(each.endswith((".onnx", ".nn", ".pt")) for each in files):
            raise InputError(f"{repo_id} holds neither a model nor a checkpoint. Check its name.")
        if others := sorted(set(held) - {*files, ".gitattributes"}):
            shown = ", ".join(map(repr, others[:5])) + ", and more" * (len(others) > 5)
            logger.info("These files are left out, since a run does not need them: %s.", shown)

        run.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".pulling-", dir=run.parent) as temporary:
            downloads, whole = Path(temporary, "downloads"), Path(temporary, "run")
            for file in files:
                hub.hf_hub_download(repo_id, file, revision=found.sha, local_dir=downloads)
                os.renames(downloads / file, whole / file)  # away from the library's own records
            if (whole / CONFIGURATION).is_file():
                withhold_launch(whole / CONFIGURATION)
            for file in files:
                if Path(file).name == EPISODES:
                    withhold_formulas(whole / file)
            _check_replaceable(run, force)
            _move_aside(run)
            windows.retried(whole.rename, run)
    return {"run": str(run), "files": [each for each in files if (run / each).exists()]}


def _is_pulled(path: str) -> bool:
    parts = path.split("/")
    return bool(_PULLED.fullmatch(parts[-1])) and not any(map(_UNSAFE_NAME.fullmatch, parts))


def _check_replaceable(run: Path, force: bool) -> None:
    if not os.path.lexists(run) or (run.is_dir() and not any(run.iterdir())):
        return
    if not is_run(run):
        raise InputError(f"{run} exists, and is not a run. Choose another --run-id.")
    if not force:
        raise InputError(
            f"The run folder {run} already exists. Choose another --run-id, or add --force to "
            "move that run aside."
        )
    with RunFolder(run).locked():  # which refuses a run that is being trained
        pass


def _move_aside(run: Path) -> None:
    with contextlib.suppress(OSError):  # if it is empty
        run.rmdir()
    if os.path.lexists(run):
        names = (run.with_name(f"{run.name}-earlier-{number}") for number in itertools.count(1))
        aside = windows.retried(run.rename, next(x for x in names if not os.path.lexists(x)))
        logger.info("The run that was in %s is now in %s.", run, aside)


@contextlib.contextmanager
def _connected(repo_id: str, must_log_in: bool) -> Iterator["HfApi"]:
    """Turns each failure into one of ours, which holds no token even in its traceback."""
    try:
        from huggingface_hub import HfApi, constants, get_token
        from huggingface_hub.utils import disable_progress_bars, validate_repo_id
    except ImportError as error:
        raise InputError(
            "push and pull need huggingface_hub, which is not installed. Run: "
            + install_command('"huggingface_hub>=2.8,<3"')
        ) from error
    try:
        validate_repo_id(repo_id)
        _owner, _name = repo_id.split("/")
    except ValueError as error:
        raise InputError(
            "A repository's name is your user name on the Hub, a slash and a name of your choice, "
            "such as ada/ppo-Huggy. Use only letters, digits, '-', '_' and '.' in those two."
        ) from error

    earlier, token = {name: getattr(constants, name) for name in _TURNED_OFF}, None
    vars(constants).update(dict.fromkeys(_TURNED_OFF, True))
    try:
        token = get_token()
        if must_log_in and not token:
            raise InputError(f"You are not logged in to the Hugging Face Hub. {_LOG_IN}")
        if token and not re.fullmatch(r"[!-~]+", token):  # the library would log it as a bad header
            raise InputError(f"Your Hugging Face token has a space or an odd character. {_LOG_IN}")
        is_terminal = sys.stderr and sys.stderr.isatty()
        with contextlib.nullcontext() if is_terminal else disable_progress_bars():
            yield HfApi(token=token or False, library_name="unity-rl", library_version=__version__)
    except UnityRLError:
        raise
    except Exception as error:
        failure = _explain(error, repo_id, constants.ENDPOINT)
        raise type(failure)(str(failure).replace(token, "***") if token else failure) from None
    finally:
        vars(constants).update(earlier)


def _explain(error: BaseException, repo_id: str, endpoint: str) -> UnityRLError:
    from httpx2 import TransportError
    from huggingface_hub import errors

    while error.__cause__ and not isinstance(error, errors.HfHubHTTPError | TransportError):
        error = error.__cause__  # the library wraps the failure of one file
    if isinstance(error, errors.OfflineModeIsEnabled):
        return InputError("The environment variable HF_HUB_OFFLINE forbids the network. Unset it.")
    if isinstance(error, TransportError | ConnectionError):
        return RunError(
            f"Cannot reach the Hub at {endpoint}: {error}. Check your network, and try again."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(f"{repo_id} has no such branch, tag or commit. Check the revision.")
    if isinstance(error, errors.GatedRepoError):
        return InputError(f"{repo_id} is gated. Ask for access on its page, and log in.")
    if isinstance(error, errors.RepositoryNotFoundError):
        return InputError(
            f"The Hub has no repository {repo_id} that you may see. Check its name. If it is "
            "private, run 'hf auth login' or set the environment variable HF_TOKEN."
        )
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if status in (401, 403):
            return InputError(
                f"The Hub refuses your token for {repo_id}. Check that the part before the slash "
                f"is your user name or organisation. {_LOG_IN}"
            )
        reason = error.server_message or error.response.reason_phrase
        return RunError(f"The Hub answered with error {status}: {reason}. Try again later.")
    if isinstance(error, OSError) and error.strerror:
        place = error.filename or "a file"
        problem = windows.explained(error, "Check that folder and its disk.")
        return RunError(f"Cannot use {place}: {problem}")
    return RunError(f"The transfer of {repo_id} failed: {type(error).__name__}: {error}")
