"""Parses growth limits such as `50MB` or `1MB/epoch`, and checks a report against one."""

import re
from contextlib import suppress
from enum import Enum

from msgspec import Struct

from fitprobe.analysis.results import FindingKind, Report, Verdict
from fitprobe.analysis.step_rates import convert_rate, count_steps
from fitprobe.tracefile.reader import Trace
from fitprobe.units import format_bytes, parse_bytes

_STEP_SEPARATOR = re.compile(r"/|\sper\s", re.IGNORECASE)


class GrowthLimit(Struct, frozen=True):
    bytes: int
    step: str = ""  # empty for a limit on the whole run

    def format_growth(self, size_bytes: float) -> str:
        return format_bytes(size_bytes) + (f" per {self.step}" if self.step else "")


class LimitStatus(Enum):
    WITHIN = "within"
    OVER = "over"
    UNDECIDED = "undecided"


class LimitCheck(Struct, frozen=True):
    status: LimitStatus
    message: str


def parse_limit(text: str) -> GrowthLimit:
    size_text, *steps = (part.strip() for part in _STEP_SEPARATOR.split(text, maxsplit=1))
    with suppress(ValueError):
        if all(step and "\n" not in step for step in steps):
            return GrowthLimit(parse_bytes(size_text), *steps)
    raise ValueError(f"{text!r} is not a size with a unit, such as 50MB, 1.5GiB or 1MB/epoch")


def check_growth_limit(limit: GrowthLimit, report: Report, trace: Trace) -> LimitCheck:
    """Compare all sustained growth, whatever its size or cause, with `limit`. Warm-up does not count."""
    limit_text = limit.format_growth(limit.bytes)

    def leave_undecided(reason: str) -> LimitCheck:
        return LimitCheck(LimitStatus.UNDECIDED, f"cannot check the limit of {limit_text}: {reason}")

    measured_bytes: float | None
    if limit.step:
        step_counts = count_steps(trace, report)
        measured_bytes = convert_rate(limit.step, report.bytes_per_step, report.step, step_counts)
        bound_bytes = convert_rate(
            limit.step, report.upper_bound_bytes / max(report.steps, 1), report.step, step_counts
        )
        if measured_bytes is None:
            return leave_undecided(f"this run can be counted only by {', '.join(step_counts)}")
    else:
        one_off_bytes = sum(finding.bytes for finding in report.findings if finding.kind is FindingKind.ONE_OFF)
        measured_bytes, bound_bytes = report.steady_bytes + one_off_bytes, report.upper_bound_bytes
    growth_text = f"growth of {limit.format_growth(measured_bytes)}"
    if measured_bytes > limit.bytes:
        return LimitCheck(LimitStatus.OVER, f"{growth_text} is over the limit of {limit_text}")
    if report.verdict in (Verdict.INCONCLUSIVE, Verdict.OUT_OF_MEMORY):
        return leave_undecided(report.summary)
    if trace.corruption or not (report.complete or trace.running):
        return leave_undecided(trace.corruption or report.ending)
    if report.verdict is Verdict.CLEAN and bound_bytes and bound_bytes > limit.bytes:
        return leave_undecided(f"the run is too short to rule out {limit.format_growth(bound_bytes)}")
    return LimitCheck(LimitStatus.WITHIN, f"{growth_text} is within the limit of {limit_text}")
