"""Traces one case with its remedy applied, and then without it.

A case is a function of `is_fixed` that returns the function of one round. Its `# the line to change` is the location.
"""

import json
import sys

import fitprobe


def trace_case(cases, round_count=10):
    results = {}
    for is_fixed in (True, False):
        with fitprobe.trace(print_report=False, path=f"{'fixed' if is_fixed else 'trace'}.bin") as session:
            run_round = cases[sys.argv[1]](is_fixed)
            for round_index in range(round_count):
                run_round(round_index)
                fitprobe.mark("round")
        results["fixed" if is_fixed else "leaking"] = session.report
        del run_round
    print("RESULTS", json.dumps(results))
