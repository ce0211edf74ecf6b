"""Reading a user's table of sample actions, from ``.npy`` or ``.csv``."""

import csv
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from unity_rl import windows
from unity_rl.errors import InputError
from unity_rl.files import decode, refuse_wrong_file, user_path
from unity_rl.types import Spec

MAX_TABLE_BYTES = 64 * 1024**2
_DELIMITERS = ",;\t| "  # the first wins a tie
_SAMPLE_ROWS = 200
_INDEX_NAMES = ("", "Unnamed: 0")  # what pandas and R call their column of row numbers
_COMMENT = re.compile(r"\s*(sep=|```|#(?![A-Z/0]+[!?]|N/A|#))")  # not a spreadsheet's #DIV/0!
_MISSING = re.compile(r"(?i)\s*(nan?|n/a|null|none|#.+)\s*")


@dataclass(frozen=True)
class ActionTable:
    path: Path
    names: list[str]  # the header, if there is one
    cells: np.ndarray  # [rows, columns], NaN where a cell holds no number
    lines: Sequence[int]  # where each row is in the file
    # A row such as 0,5 is two whole numbers or one decimal. The behaviour's actions tell which.
    as_one_column: "ActionTable | None" = None

    def for_actions(self, spec: Spec, chosen: Sequence[str]) -> tuple[list[int], np.ndarray]:
        """Which actions it supplies, continuous ones first, and their [rows, actions] values."""
        width, count = self.cells.shape[1], spec.continuous_actions + len(spec.discrete_branches)
        if self.as_one_column and self._is_one_column(spec, chosen):
            return self.as_one_column.for_actions(spec, chosen)
        start = int(width > 1 and len(self.names) > 1 and self.names[0] in _INDEX_NAMES)
        columns = self._columns(chosen) or list(range(start, width))
        is_part = len(set(columns)) == len(columns) < count and min(columns) >= start
        if len(columns) == count:
            actions = list(range(count))
        elif is_part and width - start == count:
            actions = [column - start for column in columns]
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

    def _is_one_column(self, spec: Spec, chosen: Sequence[str]) -> bool:
        if (spec.continuous_actions, spec.discrete_branches) != (1, ()) or "1" in chosen:
            return False
        if self.names or not chosen:
            return True
        # Column 0 may really be one of two, if the rows are like 1,0 and 0,1, or like 1,5.
        whole, decimals = np.nan_to_num(self.cells).T
        return bool((decimals > 1).any() and not (whole * decimals).any())

    def _columns(self, chosen: Sequence[str]) -> list[int]:
        """A header's 0, 1, 2 are names, unless the choice makes sense only as numbers."""
        names = self.names[: self.cells.shape[1]]
        are_names = set(chosen) <= set(names)
        return [
            names.index(name)
            if name in names and (are_names or not name.isdecimal())
            else self._numbered_column(name)
            for name in chosen
        ]

    def _numbered_column(self, name: str) -> int:
        if name.isdecimal() and len(name) < 10 and int(name) < self.cells.shape[1]:
            return int(name)
        raise InputError(
            f"{self.path} has no column '{name}'. Use a number from 0 to {self.cells.shape[1] - 1}"
            + (f", or one of: {', '.join(self.names)}." if self.names else ".")
        )


def read_action_table(name: str) -> ActionTable:
    path = user_path(name)
    refuse_wrong_file(path, "an action table")
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise InputError(f"{path} is over {MAX_TABLE_BYTES // 1024**2} MiB. Keep fewer rows.")
        table = _read_npy(path) if path.suffix.lower() == ".npy" else _read_csv(path)
    except OSError as error:
        raise InputError(
            f"Cannot read the action table {path}: {windows.explained(error)}"
        ) from error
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
    cells = np.array(array[:, None] if array.ndim == 1 else array, np.float64)
    return ActionTable(path, [], cells, range(1, len(cells) + 1))


def _read_csv(path: Path) -> ActionTable:
    text = decode(path.read_bytes())
    lines = ["" if _COMMENT.match(line) else line.strip(" ") for line in text.splitlines()]
    # csv.Sniffer takes decimal commas for delimiters, so try each on the first rows.
    sample = list(filter(None, lines))[:_SAMPLE_ROWS]
    delimiter = max(_DELIMITERS, key=lambda each: _digits_read(_rows(path, sample, each)))
    table = _table(path, _rows(path, lines, delimiter))
    if delimiter == "," and table.cells.shape[1] == 2 and len(table.names) < 2:
        whole = _table(path, _rows(path, lines, "\t"))
        if len(whole.cells) == len(table.cells) and not np.isnan(whole.cells).any():
            return replace(table, as_one_column=whole)
    return table


def _rows(path: Path, lines: list[str], delimiter: str) -> dict[int, list[str]]:
    """Those that are not empty, by their line."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        return {reader.line_num: row for row in reader if "".join(row).strip()}  # noqa: B035
    except csv.Error as error:
        raise InputError(
            f"{path}, row {reader.line_num}, is not valid CSV ({error}). Check its quotes, or "
            "save it again as CSV."
        ) from error


def _digits_read(rows: dict[int, list[str]]) -> int:
    """A wrong delimiter leaves digits in cells that are no numbers, as in ``0`` and ``5;-1``."""
    numbers = (cell for row in rows.values() for cell in row if not math.isnan(_number(cell)))
    return sum(map(str.isdigit, "".join(numbers)))


def _table(path: Path, numbered: dict[int, list[str]]) -> ActionTable:
    rows = list(numbered.values())
    width = max(map(len, rows), default=0)
    if len(rows) * width > MAX_TABLE_BYTES:  # more cells than the file has bytes
        raise InputError(f"{path} has a row of {width:,} cells. Give each action its own row.")
    cells = np.full((len(rows), width), np.nan)
    for target, row in zip(cells, rows, strict=True):
        target[: len(row)] = [_number(cell) for cell in row]
    # Rows with no number, above the first that has one, are titles and then the header.
    starts = (
        index
        for index, row in enumerate(rows)
        if not np.isnan(cells[index]).all() or all(map(_MISSING.fullmatch, row))
    )
    first = next(starts, len(rows))
    if first < len(rows) and _is_numbered_header(rows[first], rows[first + 1 : _SAMPLE_ROWS]):
        first += 1
    names, cells = [cell.strip() for cell in rows[first - 1]] if first else [], cells[first:]
    # A delimiter at the end of every line makes a last column with no name and no values.
    while cells.size and np.isnan(cells[:, -1]).all() and not any(names[cells.shape[1] - 1 :]):
        cells = cells[:, :-1]
    return ActionTable(path, names, cells, list(numbered)[first:])


def _is_numbered_header(row: list[str], below: list[list[str]]) -> bool:
    """pandas heads columns that have no names 0, 1, 2, after the name of its index, if any."""
    numbers = [str(number) for number in range(len(row))]
    if row == numbers:  # it would have written such actions as 0.0, 1.0, 2.0
        return any(all("." in cell for cell in column) for column in zip(*below, strict=False))
    heads_index = not row[0] or row[0].isidentifier()
    is_counted = [each[0] for each in below[:2]] in (["0"], ["0", "1"])
    return row[1:] == numbers[:-1] and heads_index and (not row[0] or is_counted)


def _number(cell: str) -> float:
    """A comma that is left within a cell is a decimal mark: no action reaches a thousand."""
    try:
        return float(unicodedata.normalize("NFKC", cell).replace(",", ".").replace("−", "-"))
    except ValueError:
        return np.nan
