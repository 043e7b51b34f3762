"""Counts a run's steps in each unit, and converts rates between the units."""

from fitprobe.analysis.results import Report
from fitprobe.tracefile.reader import Trace

StepCounts = dict[str, float]  # the number of steps in each unit that occurs in a run
_SECONDS_PER_UNIT = {"second": 1, "minute": 60, "hour": 3600}
_UNIT_ABBREVIATIONS = {"s": "second", "sec": "second", "min": "minute", "h": "hour"}


def count_steps(trace: Trace, report: Report) -> StepCounts:
    first, last = trace.samples[0], trace.samples[-1]
    # Marks come first, so that a step replaces a mark of the same name.
    definitions = sorted(trace.step_definitions.values(), key=lambda definition: not definition.is_named_mark)
    steps = {
        definition.display_name: count
        for definition in definitions
        if (count := last.steps.get(definition.id, 0) - first.steps.get(definition.id, 0)) > 0
    }
    durations = {name: (report.seconds - report.cost_seconds) / seconds for name, seconds in _SECONDS_PER_UNIT.items()}
    report_steps = {} if report.step in durations else {report.step: report.steps}
    counts = {**steps, **report_steps, **durations}
    return {name: count for name, count in counts.items() if name and count > 0}


def convert_rate(requested_unit: str, rate: float, step: str, step_counts: StepCounts) -> float | None:
    """Convert `rate` per `step` to a rate per `requested_unit`; return None if the run has no such steps."""
    normalized_unit = _UNIT_ABBREVIATIONS.get(requested_unit.lower(), requested_unit.lower())
    variants = (
        normalized_unit,
        normalized_unit.removesuffix("s"),
        normalized_unit.removesuffix("es"),
        normalized_unit.removesuffix("()"),
    )
    matches = (name for variant in variants for name in step_counts if name.lower() == variant)
    matched_unit = requested_unit if requested_unit in step_counts else next(matches, None)
    if matched_unit == step or (matched_unit is None and "step" in variants):
        return rate
    if matched_unit is None or (rate and step not in step_counts):
        return None
    return rate * step_counts.get(step, 0) / step_counts[matched_unit]
