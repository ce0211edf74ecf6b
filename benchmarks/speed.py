"""Measure unity-rl against its peers, and write the tables and the plot in docs/performance.md.

    python benchmarks/speed.py                  everything, which takes hours
    python benchmarks/speed.py update codec     only these tables

Peers are installed under --peers when first needed, which for mlagents-learn takes micromamba,
mamba or conda. Keep the machine otherwise idle. For Linux and macOS.
"""

import time
from pathlib import Path

from comparisons import parts, throughput, time_to_score
from comparisons.harness import ROOT, Peers
from measuring import argument_parser, describe_machine, to_markdown, write_section

PAGE = ROOT / "docs" / "performance.md"
TABLES = {
    "3dball": time_to_score.ball,
    "reacher": time_to_score.reacher,
    "memory": time_to_score.memory,
    "poca": time_to_score.poca,
    "self-play": time_to_score.self_play,
    "pendulum": time_to_score.pendulum,
    "throughput": throughput.throughput,
    "halfcheetah": throughput.half_cheetah,
    "players": throughput.sleeping_players,
    "update": parts.update,
    "kernels": parts.kernels,
    "exchange": throughput.decision_round,
    "codec": parts.codec,
    "scaling": parts.scaling,
}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("tables", nargs="*", help=f"of {', '.join(TABLES)} (default: all)")
    parser.add_argument("--peers", type=Path, default=ROOT / ".peers", help="default: .peers")
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - TABLES.keys():
        parser.error(f"there is no table {', '.join(unknown)}")
    print(describe_machine())
    for name in arguments.tables or TABLES:
        started = time.monotonic()
        table = to_markdown(TABLES[name](Peers(arguments.peers.absolute())))
        print(f"\n{name}, in {time.monotonic() - started:.0f} s\n{table}\n", flush=True)
        write_section(PAGE, name, table)


if __name__ == "__main__":
    main()
