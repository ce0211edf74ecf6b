"""What a bug report needs to say of the machine. It hides the user's folders."""

import contextlib
import os
import platform
import re
import shutil
import sys
from importlib import import_module, metadata
from pathlib import Path

import psutil

from unity_rl._version import __version__
from unity_rl.files import absolute_path
from unity_rl.limits import size_text, tightest_limit
from unity_rl.unity.server import is_free

# These have compiled parts, which can be installed and still fail to load.
_COMPILED = ("torch", "onnx", "onnxruntime", "grpc", "av", "PIL.Image")


def describe_machine(results_dir: str, port: int) -> str:
    failures = dict(filter(None, map(_import_failure, _COMPILED)))
    free, limit = psutil.virtual_memory().available, tightest_limit()
    facts = {
        "unity-rl": __version__,
        "Python": f"{platform.python_version()} ({platform.machine()})",
        "System": platform.platform(),
        "Processor": f"{psutil.cpu_count(logical=False)} cores, {os.cpu_count()} threads",
        "GPU": "unknown, since torch does not load" if "torch" in failures else _gpus(),
        "Memory": f"{size_text(free)} free, and {limit.owner} {size_text(limit.total)}",
        "Disk": _free_space(absolute_path(results_dir)),
        f"Port {port}": "free" if is_free(port) else "taken, perhaps by another trainer",
        "Console": getattr(sys.stdout, "encoding", "none"),
        "Packages": ", ".join(_versions()),
    } | {f"Cannot load {name}": reason for name, reason in failures.items()}
    text = "\n".join(f"{key}: {value}" for key, value in facts.items())
    return text.replace(sys.prefix, "<Python>").replace(str(Path.home()), "~")


def _import_failure(module: str) -> tuple[str, str] | None:
    try:
        import_module(module)
    except Exception as error:
        return module, f"{type(error).__name__}: {error}"
    return None


def _gpus() -> str:
    import torch

    from unity_rl.runner.devices import GPU, device_problem, has_nvidia_card

    if device_problem(torch.device("mps")) is None:
        return "Apple's, which is used only with --set device=mps"
    if (problem := device_problem(GPU)) is None:
        cards = map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
        return f"{', '.join(cards)}, with CUDA {torch.version.cuda}"
    if has_nvidia_card():
        return f"not used, because {problem}"
    return "none that torch can use, so training uses the CPU"


def _free_space(results: Path) -> str:
    for folder in (results, *results.parents):
        with contextlib.suppress(OSError):
            return f"{size_text(shutil.disk_usage(folder).free)} free for results"
    return "the disk for results was not found"


def _versions() -> list[str]:
    """Of all that this package can use, and is installed."""
    versions = []
    with contextlib.suppress(metadata.PackageNotFoundError):
        for requirement in metadata.requires("unity-rl") or []:
            if not re.search(r"extra == .(test|lint|benchmark)", requirement):
                name = re.split(r"[^\w.-]", requirement)[0]
                with contextlib.suppress(metadata.PackageNotFoundError):
                    versions.append(f"{name} {metadata.version(name)}")
    return sorted(versions, key=str.lower)
