"""Selects the snapshots to decode from a trace with thousands, since decoding all is slow and shows the same trend."""

from collections.abc import Sequence

from fitprobe.tracefile.schema import Sample
from fitprobe.tracefile.steps import BoundaryKind

MAX_SNAPSHOTS = 500


def select_snapshots(
    sample_indexes: Sequence[int], samples: Sequence[Sample], first_index: int, last_index: int
) -> set[int]:
    """Return the indexes of the snapshots to decode for the samples from `first_index` to `last_index`.

    `sample_indexes` has the sample index of each snapshot.
    """
    inside = [index for index, sample_index in enumerate(sample_indexes) if first_index <= sample_index <= last_index]
    before = [index for index, sample_index in enumerate(sample_indexes) if sample_index < first_index][-1:]
    after = [index for index, sample_index in enumerate(sample_indexes) if sample_index > last_index][:1]
    if len(inside) <= MAX_SNAPSHOTS:
        return {*before, *inside, *after}
    evenly_spaced = (inside[number * (len(inside) - 1) // (MAX_SNAPSHOTS - 1)] for number in range(MAX_SNAPSHOTS))
    # A function's locals are absent from the last snapshot, and from any other taken after it returns.
    largest = max(inside, key=lambda index: samples[sample_indexes[index]].live)
    failures = [index for index in inside if samples[sample_indexes[index]].is_at(BoundaryKind.OUT_OF_MEMORY)]
    return {*before, *evenly_spaced, largest, inside[-2], *failures[:1], *after}
