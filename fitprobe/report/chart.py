"""Renders memory over time as inline SVG, stacked by finding. Avoids pyplot, which holds the user's figure state."""

import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter
from numpy.typing import NDArray

from fitprobe.analysis.results import Point, Report
from fitprobe.runtime.messages import escape_control_characters
from fitprobe.tracefile.steps import BoundaryKind
from fitprobe.units import format_bytes

# The Okabe-Ito palette, which is distinguishable for color-blind readers and on light and dark pages.
SERIES_COLORS = ("#d55e00", "#0072b2", "#009e73", "#e69f00", "#cc79a7", "#56b4e9")
REMAINDER_COLOR = "#88888855"
MAX_POINTS = 500
MAX_BOUNDARY_LINES = 60
MAX_LABELS = 8
MAX_LABEL_CHARACTERS = 18
_TEXT_COLOR = "#010203"  # replaced by CSS `currentColor`, which matplotlib does not support


@dataclass(frozen=True)
class _XAxis:
    """A piecewise linear mapping from `times` to x `coordinates`, and the boundaries to mark on the axis."""

    unit: str
    times: list[float]
    coordinates: list[float]
    boundaries: list[Point]

    def to_coordinates(self, times: Sequence[float]) -> NDArray[np.float64]:
        return np.interp(times, self.times, self.coordinates)


def get_color(series_index: int) -> str:
    return SERIES_COLORS[series_index % len(SERIES_COLORS)]


def render_svg(report: Report) -> str:
    figure = Figure(figsize=(8.6, 2.9))
    axes = figure.add_axes((0.085, 0.16, 0.88, 0.74))
    x_axis = _build_step_axis(report) or _build_time_axis(report)
    _plot_stacked_growth(axes, report, x_axis)
    _mark_boundaries(axes, x_axis)
    axes.set_xlabel(_sanitize_label(x_axis.unit), color=_TEXT_COLOR, fontsize=9, parse_math=False)
    axes.locator_params(axis="x", integer=True)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda size, _: format_bytes(size, signed=True) if size else "0"))
    axes.tick_params(colors=_TEXT_COLOR, labelsize=9, length=2)
    axes.grid(axis="y", color=_TEXT_COLOR, alpha=0.12)
    axes.spines[:].set_visible(False)
    buffer = io.StringIO()
    figure.savefig(
        buffer, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    svg = buffer.getvalue()
    return svg[svg.index("<svg") :].replace(_TEXT_COLOR, "currentColor")


def _build_step_axis(report: Report) -> _XAxis | None:
    """Return an axis in steps, or None unless the timeline has at least three increasing step numbers.

    On this axis a steady leak is a straight line, regardless of pauses in the job or for snapshots.
    """
    step_by_point = {
        point: point.step_number
        for point in report.timeline
        if point.boundary_kind is BoundaryKind.STEP and point.step == report.step
    }
    times, step_numbers = [point.time for point in step_by_point], [float(number) for number in step_by_point.values()]
    if len(step_by_point) < 3 or np.diff(step_numbers).min() <= 0:
        return None
    if report.timeline[0].time < times[0]:
        times, step_numbers = (
            [report.timeline[0].time, *times],
            [max(0, 2 * step_numbers[0] - step_numbers[1]), *step_numbers],
        )
    # The interval after the last step has a width proportional to its duration, at most 10% of the steps' range.
    steps_per_second = (step_numbers[-1] - step_numbers[0]) / max(times[-1] - times[0], 1e-9)
    tail_width = min(
        (report.timeline[-1].time - times[-1]) * steps_per_second, (step_numbers[-1] - step_numbers[0]) / 10
    )
    return _XAxis(
        report.step,
        [*times, report.timeline[-1].time],
        [*step_numbers, step_numbers[-1] + tail_width],
        list(step_by_point),
    )


def _build_time_axis(report: Report) -> _XAxis:
    unit, unit_seconds = ("hours", 3600) if report.seconds > 7200 else ("seconds", 1)
    times = [report.timeline[0].time, report.timeline[-1].time]
    boundaries = [
        point for point in report.timeline if point.boundary_kind not in (None, BoundaryKind.START, BoundaryKind.END)
    ]
    return _XAxis(unit, times, [time / unit_seconds for time in times], boundaries)


def _plot_stacked_growth(axes: Axes, report: Report, x_axis: _XAxis) -> None:
    # Downsample to the maximum of each bucket, which preserves spikes.
    stride = math.ceil(len(report.timeline) / MAX_POINTS)
    buckets = (report.timeline[start : start + stride] for start in range(1, len(report.timeline), stride))
    points = [report.timeline[0], *(max(bucket, key=lambda point: point.bytes) for bucket in buckets)]
    x_values = x_axis.to_coordinates([point.time for point in points])
    growth = np.array([point.bytes - points[0].bytes for point in points])
    bottom = np.zeros(len(points))
    for series_index, finding in enumerate(report.findings):
        if finding.history:
            times, sizes = zip(*finding.history, strict=True)
            top = bottom + np.interp(x_values, x_axis.to_coordinates(times), sizes, left=0).clip(min=0)
            axes.fill_between(x_values, bottom, top, color=get_color(series_index), alpha=0.85, linewidth=0)
            bottom = top
    axes.fill_between(x_values, bottom, np.maximum(growth, bottom), color=REMAINDER_COLOR, linewidth=0)
    axes.plot(x_values, growth, color=_TEXT_COLOR, linewidth=1.3)
    axes.margins(x=0)
    axes.set_ylim(min(0, growth.min()), 1.05 * max(growth.max(), bottom.max(), points[0].bytes / 50, 1))


def _mark_boundaries(axes: Axes, x_axis: _XAxis) -> None:
    boundaries = x_axis.boundaries[:: math.ceil(len(x_axis.boundaries) / MAX_BOUNDARY_LINES) or 1]
    min_label_distance = (x_axis.coordinates[-1] - x_axis.coordinates[0]) / MAX_LABELS
    last_label_x = -math.inf
    for point, x_value in zip(boundaries, x_axis.to_coordinates([point.time for point in boundaries]), strict=True):
        has_label = x_value - last_label_x >= min_label_distance
        axes.axvline(x_value, color=_TEXT_COLOR, alpha=0.4 if has_label else 0.15, linewidth=0.6)
        if has_label:
            last_label_x = x_value
            label, transform = _sanitize_label(point.boundary), axes.get_xaxis_transform()
            axes.text(
                x_value, 1.03, label, transform=transform, color=_TEXT_COLOR, size=8.5, ha="center", parse_math=False
            )


def _sanitize_label(text: str) -> str:
    """Truncate `text` and replace characters after Cyrillic: matplotlib warns about each glyph that its font lacks."""
    return re.sub("[^ -\u04ff]", "?", escape_control_characters(text))[-MAX_LABEL_CHARACTERS:]
