"""Resolves the boundary names of --from and --to to sample indexes."""

import re

from fitprobe.analysis.sample_range import SampleRange, describe_sample
from fitprobe.tracefile.reader import Trace
from fitprobe.tracefile.steps import BoundaryKind, get_step_name


def select_range(trace: Trace, first_name: str | None, last_name: str | None) -> SampleRange:
    """Return the range between two named boundaries; None means the first or the last sample.

    A repeated name selects its first occurrence, and for `last_name` the first after `first_name`. Raise LookupError if
    a name is unknown or the range is empty.
    """
    first_index = 0 if first_name is None else _find_sample_indexes(trace, first_name)[0]
    candidates = [len(trace.samples) - 1] if last_name is None else _find_sample_indexes(trace, last_name)
    last_index = next((index for index in candidates if index > first_index), None)
    if last_index is None:
        raise LookupError(
            f"{describe_sample(trace, candidates[-1])} does not come after {describe_sample(trace, first_index)}"
        )
    return SampleRange(trace.select_snapshots(first_index, last_index), first_index, last_index)


def _find_sample_indexes(trace: Trace, name: str) -> list[int]:
    """Return the indexes of the boundaries that match `name`.

    `epoch3`, `Epoch-3` and `epoch:3` all match "epoch 3". A name without a number matches every number.
    """
    boundaries = {index: trace.format_boundary(index) for index, sample in enumerate(trace.samples) if sample.boundary}
    step_ends = [index for index in boundaries if trace.samples[index].is_at(BoundaryKind.STEP)]
    step_names = {index: get_step_name(trace.samples[index].boundary, trace.step_definitions) for index in step_ends}
    for texts, normalize in ((boundaries, str), (boundaries, _normalize_name), (step_names, _normalize_name)):
        if indexes := [index for index, text in texts.items() if normalize(text) == normalize(name)]:
            return indexes
    if indexes := [index for index in boundaries if _normalize_name(name) in _list_completed_steps(trace, index)]:
        return indexes[:1]  # the step has no sample; this one was taken before the next step ended
    names = list(dict.fromkeys(boundaries.values()))
    displayed_names = names if len(names) <= 8 else [*names[:4], "...", *names[-3:]]
    raise LookupError(f"there is no boundary {name!r}; there are {', '.join(displayed_names)}")


def _list_completed_steps(trace: Trace, sample_index: int) -> list[str]:
    definitions = trace.step_definitions
    return [
        _normalize_name(f"{definitions[step_id].display_name}{count}")
        for step_id, count in trace.samples[sample_index].steps.items()
        if step_id in definitions
    ]


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_:=#-]+", "", name).lower()
