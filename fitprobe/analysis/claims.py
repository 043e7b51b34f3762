"""Resolves the rules' claims, so that no byte is in two findings."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace as replace_context

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from fitprobe.analysis.context import AnalysisContext
from fitprobe.analysis.growth import Growth
from fitprobe.analysis.known_leaks import apply_known_leak
from fitprobe.analysis.results import Finding, FindingKind
from fitprobe.analysis.retainer_growth import RetainerGrowth
from fitprobe.analysis.thresholds import THRESHOLDS

ID_LENGTH = 6  # hexadecimal digits


class Claim(Struct, frozen=True):
    """A finding, and the memory that it explains."""

    finding: Finding
    retainer_growths: tuple[RetainerGrowth, ...] = ()
    native_growth: Growth | None = None  # of memory that no snapshot measures
    site: str = ""  # what the known-leak table matches besides the finding


Rule = Callable[[AnalysisContext], Iterator[Claim]]


def resolve_claims(context: AnalysisContext, rules: Iterable[Rule]) -> AnalysisContext:
    """Return `context` with the findings of `rules`. Each rule sees only what the earlier ones have left."""
    for rule in rules:
        for claim in list(rule(context)):
            context = _grant_claim(context, claim)
    return context


def _grant_claim(context: AnalysisContext, claim: Claim) -> AnalysisContext:
    finding, native_growth = apply_known_leak(claim.finding, claim.site, context.versions), claim.native_growth
    unclaimed = tuple(
        growth for growth in context.unclaimed if all(growth is not own for own in claim.retainer_growths)
    )
    if claim.retainer_growths and len(unclaimed) == len(context.unclaimed):
        return context
    claimed_native_bytes = context.claimed_native_bytes
    if native_growth:
        if not claim.retainer_growths and finding.kind is FindingKind.GROWTH and claimed_native_bytes.any():
            remaining_bytes = max((growth.growth_bytes for growth in context.list_native_growths()), default=0)
            if (fraction := remaining_bytes / max(finding.bytes, 1)) < 1:
                finding, native_growth = scale_finding(finding, fraction), native_growth.scale_bytes(fraction)
            if finding.bytes < THRESHOLDS.min_leak_bytes:
                return context
        snapshot_times = context.timeline.time[context.native_memory.samples]
        claimed_native_bytes = claimed_native_bytes + np.interp(snapshot_times, *np.transpose(native_growth.history))
    digest = hashlib.sha256(f"{finding.cause.value} {finding.retainer}".encode()).hexdigest()
    findings = (*context.findings, replace(finding, id=f"{finding.cause.value}-{digest[:ID_LENGTH]}"))
    return replace_context(context, findings=findings, unclaimed=unclaimed, claimed_native_bytes=claimed_native_bytes)


def scale_finding(finding: Finding, factor: float) -> Finding:
    return replace(
        finding,
        bytes=round(finding.bytes * factor),
        bytes_per_step=round(finding.bytes_per_step * factor),
        history=tuple((time, round(size * factor)) for time, size in finding.history),
    )
