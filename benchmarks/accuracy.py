"""Scores the diagnosis on generated jobs: `python -m benchmarks.accuracy --first-seed 1000 --count 300`."""

import argparse
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import generated_job
from fitprobe.analysis.results import Cause, Verdict
from fitprobe.diagnosis import diagnose_trace
from fitprobe.tracefile.reader import read_trace

BYTE_TOLERANCE = 0.25
# The least fraction of jobs that must pass each check.
TARGETS = {"leak is not clean": 1.0, "healthy is no leak": 1.0, "healthy is clean": 0.9, "first finding is right": 0.95}


def record_job(seed, output_directory):
    """Return the path of the job's trace. An existing trace is reused, so that a change of the analysis is quick."""
    trace_path = output_directory / f"{seed}.bin"
    if not trace_path.exists():
        subprocess.run([sys.executable, generated_job.__file__, str(seed), trace_path], check=True)
    return trace_path


def check_report(plan, report):
    if not plan.leak_kind:
        return {
            "healthy is no leak": report.verdict is not Verdict.LEAK,
            "healthy is clean": report.verdict is Verdict.CLEAN,
        }
    expected_retainer = generated_job.LEAK_RETAINERS[plan.leak_kind]
    is_right = report.verdict is Verdict.LEAK
    for finding in report.findings[:1]:
        if expected_retainer:
            is_right &= expected_retainer in (finding.retainer or "")
        else:
            is_right &= finding.cause is Cause.NATIVE
        is_right &= abs(finding.bytes / plan.leak_bytes - 1) <= BYTE_TOLERANCE
    return {"leak is not clean": report.verdict is not Verdict.CLEAN, "first finding is right": is_right}


def score_jobs(seeds, output_directory, process_count):
    results = defaultdict(list)
    with ThreadPoolExecutor(process_count) as pool:
        for seed, trace_path in zip(
            seeds, pool.map(lambda seed: record_job(seed, output_directory), seeds), strict=True
        ):
            plan, report = generated_job.generate_plan(seed), diagnose_trace(read_trace(trace_path))
            checks = check_report(plan, report)
            for name, has_passed in checks.items():
                results[name].append(has_passed)
            if not all(checks.values()):
                findings = [(f.cause.value, f.retainer, round(f.bytes / 1e6)) for f in report.findings]
                print(
                    f"seed {seed}: {plan.leak_bytes / 1e6:.0f} MB, {plan}\n  got {report.verdict} {findings}",
                    flush=True,
                )
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY", help="where traces are kept and reused")
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.count)
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = arguments.keep or Path(temporary_directory)
        results = score_jobs(seeds, output_directory, arguments.processes)
    for name, passes in results.items():
        print(f"{name}: {sum(passes)} of {len(passes)}")
    return int(any(sum(passes) < TARGETS[name] * len(passes) for name, passes in results.items()))


if __name__ == "__main__":
    sys.exit(main())
