"""One HTML page on some runs, which needs no other file and runs no script."""

import base64
import dataclasses
import io
import json
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from unity_rl._version import __version__
from unity_rl.errors import InputError
from unity_rl.files import absolute_path
from unity_rl.storage.listing import differing_keys
from unity_rl.viz.plotting import MOST_PANELS, RunCurves, draw, plain_text, write_output


class Clip(NamedTuple):
    video: bytes | None  # an MP4
    problem: str = ""  # why there is none


def write_report(
    rows: Sequence[Mapping[str, Any]],
    curves: Sequence[RunCurves],
    clips: Mapping[str, Clip],
    out: Path,
) -> None:
    """``rows`` come from ``list_runs``, and ``clips`` are by their ``run``."""
    names: dict[str, str] = {}  # without the folders above a run, which are private
    for run in dict.fromkeys(row["run"] for row in rows):
        name = absolute_path(run).name
        names[run] = f"{name} ({len(names) + 1})" if name in names.values() else name
    by_path = {absolute_path(run): name for run, name in names.items()}
    curves = [dataclasses.replace(each, path=Path(by_path[each.path])) for each in curves]
    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    pages.filters |= {"data": _data, "setting": _setting}
    template = resources.files("unity_rl.viz").joinpath("report.html").read_text("utf-8")
    page = pages.from_string(template).render(
        version=__version__,
        rows=rows,
        names=names,
        most_panels=MOST_PANELS,
        differing=differing_keys(rows),
        clips=clips,
        main_curves=_picture(curves, ()),
        all_curves=_picture(curves, ["*"]),
    )
    write_output(out, lambda file: file.write(page.encode(errors="replace")))


def _picture(curves: Sequence[RunCurves], tags: Sequence[str]) -> bytes | None:
    """As an image, in which no name can become a part of the page."""
    file = io.BytesIO()
    try:
        with plain_text():
            draw(curves, "steps", 0.6, tags).savefig(file, format="png", dpi=90)
    except InputError:  # there is nothing to draw
        return None
    return file.getvalue()


def _data(contents: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(contents).decode()}"


def _setting(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
