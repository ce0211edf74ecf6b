"""Reading a user's table of sample actions, from ``.npy`` or ``.csv``."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from unity_rl.errors import InputError
from unity_rl.paths import user_path
from unity_rl.steps import Spec
from unity_rl.text import decode

MAX_TABLE_BYTES = 64 * 1024**2
_COMMENT = re.compile(r"\s*(sep=|#(?![A-Z/0]+[!?]|N/A|#))")  # not a spreadsheet's #DIV/0!


@dataclass(frozen=True)
class ActionTable:
    path: Path
    names: list[str]  # the header, if there is one
    cells: np.ndarray  # [rows, columns], NaN where a cell holds no number
    lines: Sequence[int]  # where each row is in the file

    def for_actions(self, spec: Spec, chosen: Sequence[str]) -> tuple[list[int], np.ndarray]:
        """Which actions it supplies, continuous ones first, and their [rows, actions] values."""
        width, count = self.cells.shape[1], spec.continuous_actions + len(spec.discrete_branches)
        columns = [self._column(name) for name in chosen] or list(range(width))
        if len(columns) == count:
            actions = list(range(count))
        elif width == count and len(set(columns)) == len(columns) < count:
            actions = columns
        else:
            raise InputError(
                f"{self.path} gives {len(columns)} of its {width} columns, and the behaviour has "
                f"{count} actions. List one column for each in algorithm.warmup.table_columns."
            )
        for action, column in zip(actions, columns, strict=True):
            values = self.cells[:, column]
            if action < spec.continuous_actions:
                valid, wanted = np.abs(values) <= 1 + 1e-6, "a number from -1 to 1"
            else:
                size = spec.discrete_branches[action - spec.continuous_actions]
                valid, wanted = np.isin(values, range(size)), f"a whole number from 0 to {size - 1}"
            if not valid.all():
                row = int(valid.argmin())
                found = "no number" if np.isnan(values[row]) else f"{values[row]:.9g}"
                raise InputError(
                    f"{self.path}, row {self.lines[row]}, column {column} (from 0) holds {found}. "
                    f"Action {action} must be {wanted}."
                )
        return actions, self.cells[:, columns]

    def _column(self, name: str) -> int:
        if name in self.names[: self.cells.shape[1]]:
            return self.names.index(name)
        if name.isdecimal() and len(name) < 10 and int(name) < self.cells.shape[1]:
            return int(name)
        raise InputError(
            f"{self.path} has no column '{name}'. Use a number from 0 to {self.cells.shape[1] - 1}"
            + (f", or one of: {', '.join(self.names)}." if self.names else ".")
        )


def read_action_table(name: str) -> ActionTable:
    path = user_path(name)
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise InputError(f"{path} is over {MAX_TABLE_BYTES // 1024**2} MiB. Keep fewer rows.")
        table = _read_npy(path) if path.suffix.lower() == ".npy" else _read_csv(path)
    except OSError as error:
        raise InputError(f"Cannot read the action table {path}: {error.strerror}.") from error
    if not table.cells.size:
        raise InputError(f"{path} holds no actions. Give it one row of numbers per action.")
    return table


def _read_npy(path: Path) -> ActionTable:
    try:
        # Mapped, so that a header which promises more than the file holds allocates nothing.
        array = np.lib.format.open_memmap(path, mode="r")
        if array.ndim not in (1, 2) or array.dtype.kind not in "fiub":
            raise ValueError(f"it holds {array.dtype} in the shape {array.shape}")
    except (ValueError, EOFError) as error:
        raise InputError(
            f"{path} is not a table of numbers ({error}). Save a 2-D array with numpy.save."
        ) from error
    cells = np.array(array, np.float64)
    return ActionTable(
        path, [], cells[:, None] if cells.ndim == 1 else cells, range(1, len(cells) + 1)
    )


def _read_csv(path: Path) -> ActionTable:
    numbered = [
        (number, line.strip(" "))
        for number, line in enumerate(decode(path.read_bytes()).splitlines(), 1)
        if line.strip(' \t,;"') and not _COMMENT.match(line)
    ]
    if not numbered:
        return ActionTable(path, [], np.zeros((0, 0)), [])
    sample = numbered[len(numbered) // 2][1]
    delimiter = next((mark for mark in "\t;|," if mark in sample), " ")
    try:
        reader = csv.reader(
            (line for _, line in numbered), delimiter=delimiter, skipinitialspace=True
        )
        rows = list(reader)
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV file ({error}). Save it as CSV.") from error
    values = [[_number(cell) for cell in row] for row in rows]

    # Rows with no number, above the first that has one, are titles and then the header.
    first = next((index for index, row in enumerate(values) if not np.isnan(row).all()), len(rows))
    # pandas heads unnamed columns 0, 1, 2, where it would write the actions as 0.0, 1.0, 2.0.
    if first == 0 and len(rows) > 1 and rows[0] == [str(index) for index in range(len(rows[1]))]:
        first = int(any("." in cell for cell in rows[1]))
    names = [cell.strip() for cell in rows[first - 1]] if first else []
    cells = np.full((len(rows) - first, max(map(len, rows[first:]), default=0)), np.nan)
    for target, row in zip(cells, values[first:], strict=True):
        target[: len(row)] = row
    # A delimiter at the end of every line makes a last column with no name and no values.
    while cells.size and np.isnan(cells[:, -1]).all() and not any(names[cells.shape[1] - 1 :]):
        cells = cells[:, :-1]
    return ActionTable(path, names, cells, [number for number, _ in numbered[first:]])


def _number(cell: str) -> float:
    """A comma that is left within a cell is a decimal mark: no action reaches a thousand."""
    try:
        return float(cell.replace(",", ".").replace("−", "-"))
    except ValueError:
        return np.nan
