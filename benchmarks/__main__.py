"""Runs the benchmarks and prints one Markdown table. Exits 1 if a target is missed."""

import argparse
import contextlib
import importlib
import io
import sys

GROUPS = ("daemon", "scheduling", "profiling", "report", "attach")

parser = argparse.ArgumentParser(prog="make bench ARGS=...", description=__doc__)
parser.add_argument("--quick", action="store_true", help="compress time; the targets may not hold")
parser.add_argument("--only", choices=GROUPS, action="append", help="run this group alone")
args = parser.parse_args()

print("| Measure | dsw-agent | Reference | Target | Result |\n|---|---|---|---|---|", flush=True)
missed = False
for group in args.only or GROUPS:
    with contextlib.redirect_stdout(io.StringIO()):  # the test daemons print their logs
        rows = importlib.import_module(f"benchmarks.{group}").measure(not args.quick)
    for *cells, met in rows:
        print(f"| {' | '.join(cells)} | {'met' if met else '**missed**'} |", flush=True)
        missed |= not met
sys.exit(missed)
