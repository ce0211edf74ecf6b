"""Writing and reading torch's archives without a second copy of the rollout that one may hold."""

import contextlib
import copy
import os
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

Parts = list[bytes | memoryview]  # a file's contents, end to end

_MAPPED_FROM_BYTES = 32 * 1024**2


class _PartWriter:
    def __init__(self, unchanging: Iterable[Tensor]) -> None:
        self.parts: Parts = []
        arrays = (each.numpy().reshape(-1) for each in unchanging)
        self._shared = {(each.ctypes.data, each.nbytes): each for each in arrays}

    def write(self, data: memoryview) -> int:
        """``data`` is good only during this call, so it is copied unless its owner is known."""
        given = np.frombuffer(data, np.uint8)
        owner = self._shared.get((given.ctypes.data, given.nbytes))
        self.parts.append(bytes(data) if owner is None else owner.view(np.uint8).data)
        return given.nbytes

    def flush(self) -> None:
        pass


def archive_parts(contents: dict[str, Any], unchanging: Iterable[Tensor]) -> Parts:
    """Those tensors of the contents that are ``unchanging`` are referred to, and not copied."""
    writer: Any = _PartWriter(unchanging)
    torch.save(contents, writer)
    return writer.parts


def read_archive(path: Path, file: IO[bytes], seldom_read: str) -> dict[str, Any]:
    """In a large archive, the entry ``seldom_read`` stays on the disk until it is used."""
    if zipfile.ZipFile(file).testzip():  # torch does not check the checksums that it writes
        raise zipfile.BadZipFile("a checksum is wrong")
    # Windows would not let a mapped file be pruned.
    if os.name == "posix" and file.seek(0, os.SEEK_END) >= _MAPPED_FROM_BYTES:
        with contextlib.suppress(RuntimeError, OSError):  # not every file system can map
            mapped = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            return {k: v if k == seldom_read else copy.deepcopy(v) for k, v in mapped.items()}
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)
