"""Finding the program and the data of a Unity build, on each platform."""

import contextlib
import os
import plistlib
import re
import shlex
import subprocess
import sys
from pathlib import Path
from xml.parsers.expat import ExpatError

from unity_rl.errors import InputError
from unity_rl.files import absolute_path, refuse_placeholder, refuse_wrong_file

_PLATFORM_OF_SUFFIX = {".app": "macOS", ".exe": "Windows", ".x86_64": "Linux", ".x86": "Linux"}
# What Unity puts in a data folder. A running game adds more there: timers, logs and recordings.
_BUILT_DATA = re.compile(
    r"(Managed|il2cpp_data|Plugins|Resources|StreamingAssets)"
    r"|(globalgamemanagers|level\d+|sharedassets\d+|resources|mainData)(\.(assets|res\w*))*"
    r"|data\.unity3d|boot\.config"
)
_LIBRARIES = ("GameAssembly", "UnityPlayer")  # an IL2CPP game's code, and the engine
_ENGINE_VERSION = re.compile(rb"(?<![\d.])(\d{1,4})\.\d+\.\d+[abfp]\d")  # such as 2022.3.4f1


def find_executable(build: str, platform: str = sys.platform) -> Path:
    """Accept the program, its name without the extension, or the folder that holds it."""
    given = absolute_path(build)
    refuse_wrong_file(given, "a Unity build")
    system = {"win32": "Windows", "darwin": "macOS"}.get(platform, "Linux")
    try:
        programs = _programs(given, system)
        for name, path in built_files(programs[0]).items() if len(programs) == 1 else ():
            if not name.startswith(("Plug", "StreamingAssets")):  # a game may never open those
                refuse_placeholder(path)
    except OSError as error:
        raise InputError(f"Cannot look for a build at {given}: {error.strerror}.") from error
    if not programs:
        raise InputError(_describe_missing(given, system))
    if len(programs) > 1:
        names = ", ".join(str(program) for program in programs)
        raise InputError(f"{given} holds several programs: {names}. Give --env the one to run.")
    program = programs[0]
    if system != "Windows" and not os.access(program, os.X_OK):
        raise InputError(f"{program} is not executable. Run: chmod +x {shlex.quote(str(program))}")
    if system == "macOS":
        _refuse_quarantined(program)
    return program


def built_files(program: Path) -> dict[str, Path]:
    """What Unity wrote for this program, under names that survive moving or renaming the build."""
    program = program.resolve()
    data, libraries, parts = data_folder(program), program.parent, []
    if program.parent.name == "MacOS":
        libraries = program.parent.with_name("Frameworks")
        parts = [program.parent.with_name("PlugIns")]
    if not data.is_dir():
        return {"program": program}  # such as a script that starts the game
    parts += [path for path in data.iterdir() if _BUILT_DATA.fullmatch(path.name)]
    parts += [libraries / f"{name}.{end}" for name in _LIBRARIES for end in ("so", "dll", "dylib")]
    return {"program": program} | {
        path.relative_to(part.parent).as_posix(): path
        for part in parts
        for path in _files(part, *part.rglob("[!.]*"))
        if path.suffix != ".log"
    }


def engine_version(program: Path) -> int | None:
    """The first number of the Unity release that built it, such as 2022 or 6000, if it says."""
    for name in ("globalgamemanagers", "data.unity3d", "mainData"):
        with contextlib.suppress(OSError), (data_folder(program) / name).open("rb") as file:
            if match := _ENGINE_VERSION.search(file.read(128)):
                return int(match[1])
    return None


def data_folder(program: Path) -> Path:
    if program.parent.name == "MacOS":
        return program.parent.with_name("Resources") / "Data"
    return program.with_name(f"{program.stem}_Data")


def _programs(given: Path, system: str) -> list[Path]:
    stem = given.with_suffix("") if given.suffix.lower() in _PLATFORM_OF_SUFFIX else given
    if _PLATFORM_OF_SUFFIX.get(given.suffix.lower()) == system and given.is_file():
        return [given]
    if system == "Windows":
        named = _files(Path(f"{stem}.exe"))
        inside = [path for path in _files_in(stem, "*.exe") if "UnityCrashHandler" not in path.name]
    elif system == "macOS":
        named = _bundle_program(Path(f"{stem}.app")) or _files(stem)
        inside = [path for bundle in sorted(stem.glob("*.app")) for path in _bundle_program(bundle)]
    else:
        named = _files(Path(f"{stem}.x86_64"), Path(f"{stem}.x86"), stem)
        inside = _files_in(stem, "*.x86_64") or _files_in(stem, "*.x86")
    return named[:1] or [path for path in inside if path.stem == stem.name] or inside


def _bundle_program(bundle: Path) -> list[Path]:
    """Its Info.plist names it. Unity takes that name from the product's, and not the bundle's."""
    folder, name = bundle / "Contents" / "MacOS", bundle.stem
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, ExpatError):
        facts = plistlib.loads(folder.with_name("Info.plist").read_bytes())
        name = Path(facts["CFBundleExecutable"]).name
    return (_files(folder / name) or _files_in(folder, "[!.]*"))[:1]


def _files(*paths: Path) -> list[Path]:
    return [path for path in paths if path.is_file()]


def _files_in(folder: Path, pattern: str) -> list[Path]:
    return _files(*sorted(folder.glob(pattern)))


def _describe_missing(given: Path, system: str) -> str:
    for suffix, built_for in _PLATFORM_OF_SUFFIX.items():
        named = given if given.suffix.lower() == suffix else Path(f"{given}{suffix}")
        if built_for != system and (named.exists() or any(given.glob(f"*{suffix}"))):
            return f"{given} is a build for {built_for}. Build the game for {system} in Unity."
    expected = {"Windows": ".exe", "macOS": ".app", "Linux": ".x86_64"}[system]
    return (
        f"Found no Unity build at {given}. Give --env the game's {expected} or the folder that "
        "holds it. It also takes editor, gym:ID or standin:NAME."
    )


def _refuse_quarantined(program: Path) -> None:
    """Gatekeeper stops a downloaded build behind a dialog, which would look like a timeout."""
    target = next((parent for parent in program.parents if parent.suffix == ".app"), program)
    for path in dict.fromkeys([target, program]):
        try:
            command = ["xattr", "-p", "com.apple.quarantine", str(path)]
            result = subprocess.run(command, capture_output=True, timeout=10, check=False)
            flags = int(result.stdout.split(b";")[0], 16)
        except (OSError, subprocess.TimeoutExpired, ValueError):
            continue
        if not flags & 0x40:  # set once the user has chosen Open in Gatekeeper's dialog
            raise InputError(
                f"macOS has quarantined {target} because it was downloaded. If you trust it, run: "
                f"xattr -dr com.apple.quarantine {shlex.quote(str(target))}"
            )
