"""Parses the benchmark's command line."""

import argparse
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from benchmarks import paired_run
from benchmarks.tools import TOOLS
from benchmarks.workloads import WORKLOADS

QUICK_WORKLOADS = ("dense", "marks", "large-heap", "leaking", "leaking-natively")
QUICK_DEFAULTS = {
    "sections": ["snapshots", "servers", "overhead"],
    "tools": ["fitprobe"],
    "repeats": 2,
    "leak_seconds": 10,
    "server_seconds": 30,
}


@dataclass(frozen=True)
class Options:
    sections: list[str]
    workloads: list[str]
    tools: list[str]
    repeats: int
    peer_repeats: int
    seconds: float
    leak_seconds: float
    server_seconds: float
    cap: float
    json: Path | None
    quick: bool

    def get_seconds(self, workload: str) -> float:
        return self.leak_seconds if WORKLOADS[workload].has_leak else self.seconds


def parse_options(description: str, sections: list[str]) -> Options:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=description)
    workloads = [name for name, workload in WORKLOADS.items() if find_spec(workload.framework)]
    for flag, names in (("--sections", sections), ("--workloads", workloads), ("--tools", list(TOOLS))):
        parser.add_argument(
            flag,
            nargs="+",
            choices=names,
            default=names,
            metavar="NAME",
            help=f"any of {', '.join(names)} (default: all)",
        )
    parser.add_argument("--repeats", type=int, default=3, help="runs per fitprobe measurement (default: 3)")
    parser.add_argument("--peer-repeats", type=int, default=3, help="runs per other tool (default: 3)")
    parser.add_argument("--seconds", type=float, default=60, help="duration of a baseline job (default: 60)")
    parser.add_argument("--leak-seconds", type=float, help="the same for a leaking job (default: --seconds)")
    parser.add_argument("--server-seconds", type=float, help="the same for a server (default: --seconds)")
    parser.add_argument("--quick", action="store_true", help="use defaults that take under 15 minutes, with no peer")
    parser.add_argument(
        "--cap", type=float, default=3, metavar="N", help="stop a tool at N times --seconds (default: 3)"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the raw results here")
    if parser.parse_args().quick:
        parser.set_defaults(**QUICK_DEFAULTS, workloads=[name for name in workloads if name in QUICK_WORKLOADS])
    args = parser.parse_args()
    args.leak_seconds = args.seconds if args.leak_seconds is None else args.leak_seconds
    args.server_seconds = args.seconds if args.server_seconds is None else args.server_seconds

    for flag, value, lower_bound in (
        ("--repeats", args.repeats, 0),
        ("--peer-repeats", args.peer_repeats, 0),
        ("--seconds", args.seconds, 0),
        ("--leak-seconds", args.leak_seconds, 0),
        ("--server-seconds", args.server_seconds, 0),
        ("--cap", args.cap, 1),
    ):
        if value <= lower_bound:
            parser.error(f"{flag} must be greater than {lower_bound}, got {value:g}")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: directory {args.json.parent} does not exist")
    if "overhead" in args.sections and not paired_run.split_cores()[0]:
        parser.error("the overhead section needs two cores")
    return Options(**vars(args))
