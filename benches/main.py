"""Benchmarks a tollgate binary, and prints the tables of docs/performance.md."""

import argparse
import resource
from pathlib import Path

import features
import peers
import tasks

SUITES = {
    "peers": peers.run_suite,
    "features": features.run_suite,
    "tasks": tasks.run_suite,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/run", description=__doc__)
    parser.add_argument(
        "--suite", choices=SUITES, help="the suite to run (default: all)"
    )
    parser.add_argument(
        "--only",
        default="",
        metavar="TEXT",
        help="run only the workloads, scenarios or tasks whose name contains TEXT",
    )
    parser.add_argument(
        "--seconds", type=int, default=3, help="the duration of one measurement"
    )
    parser.add_argument(
        "--rounds",
        type=int,
        default=3,
        help="the number of measurements for each median",
    )
    parser.add_argument("--binary", type=Path, required=True)
    arguments = parser.parse_args()
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    for name, run_suite in SUITES.items():
        if arguments.suite in (None, name):
            run_suite(
                arguments.binary.resolve(),
                arguments.only,
                arguments.seconds,
                arguments.rounds,
            )


if __name__ == "__main__":
    main()
