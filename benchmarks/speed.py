"""Measure unity-rl against its peers, and write the tables and the plot in docs/performance.md.

    python benchmarks/speed.py                  everything, which takes hours
    python benchmarks/speed.py update codec     only these tables

Peers are installed under --peers when first needed, which for mlagents-learn takes micromamba,
mamba or conda. Keep the machine otherwise idle. For Linux and macOS.
"""

import argparse
import re
import time
from pathlib import Path

from contests import parts, pendulum, races, scenes
from contests.peers import Peers
from measuring import describe_machine

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "performance.md"
CONTESTS = {
    "3dball": races.race_3dball,
    "reacher": races.race_reacher,
    "memory": races.race_memory,
    "poca": races.race_poca,
    "self-play": races.race_self_play,
    "pendulum": pendulum.race,
    "throughput": scenes.throughput,
    "players": scenes.sleeping_players,
    "update": parts.update,
    "kernels": parts.kernels,
    "exchange": scenes.exchange,
    "codec": parts.codec,
    "scaling": parts.scaling,
}


def to_markdown(rows: list[list[str]]) -> str:
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tables", nargs="*", help=f"of {', '.join(CONTESTS)} (default: all)")
    parser.add_argument("--peers", type=Path, default=ROOT / ".peers", help="default: .peers")
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - CONTESTS.keys():
        parser.error(f"there is no table {', '.join(unknown)}")
    print(describe_machine())
    for name in arguments.tables or CONTESTS:
        started = time.monotonic()
        table = to_markdown(CONTESTS[name](Peers(arguments.peers.absolute())))
        print(f"\n{name}, in {time.monotonic() - started:.0f} s\n{table}\n", flush=True)
        place = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
        text = PAGE.read_text(encoding="utf-8")
        text, count = place.subn(rf"\g<1>{table}\n\g<2>", text)
        if not count:  # a table that the page does not have yet
            text += f"\n<!-- {name} -->\n{table}\n<!-- end -->\n"
        PAGE.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
