"""Run the benchmarks and print one table: `python benchmarks/run.py [TOPIC ...] [--device cuda]`.

Each `bench_TOPIC.py` defines `rows(device)`, which yields `harness.Row`s.
"""

import contextlib
import importlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import harness


def run_topic(topic: str, device: str) -> list[harness.Row]:
    return list(importlib.import_module(f"bench_{topic}").rows(device))


def main() -> None:
    arguments = harness.parse_arguments()
    known = sorted(path.stem[len("bench_") :] for path in Path(__file__).parent.glob("bench_*.py"))
    if unknown := set(arguments.topics) - set(known):
        sys.exit(f"unknown topics {sorted(unknown)}; choose from {known}")
    harness.restart_with_settings(arguments.device)
    rows = []
    for topic in arguments.topics or known:
        print(f"Measuring {topic}...", file=sys.stderr)
        # A fresh process, so that one topic's heap and threads cannot slow the next.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows += pool.submit(run_topic, topic, arguments.device).result()
    harness.print_table(rows)
    if arguments.manual:
        with arguments.manual.open("w") as file, contextlib.redirect_stdout(file):
            harness.print_table(rows, targets=False)


if __name__ == "__main__":
    main()
