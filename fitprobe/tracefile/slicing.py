"""Converts the records from a given sample onwards into a trace of their own."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from fitprobe.tracefile.fields import Record
from fitprobe.tracefile.schema import End, InputCopy, Sample


def slice_records(records: Iterable[Record], first_index: int) -> Iterator[Record]:
    """Yield the records from sample `first_index` on, with times, step counts and sample indexes relative to it."""
    origin = None
    for record in records:
        if isinstance(record, Sample):
            origin = record if record.index == first_index else origin
            if origin is not None:
                counts = ((step_id, count - origin.steps.get(step_id, 0)) for step_id, count in record.steps.items())
                steps = {step_id: count for step_id, count in counts if count > 0}
                clocks = {
                    name: getattr(record, name) - getattr(origin, name)
                    for name in ("time", "overhead_seconds", "traced_seconds")
                }
                yield replace(record, index=record.index - first_index, steps=steps, **clocks)
        elif (sample_index := getattr(record, "sample", None)) is None:
            if not isinstance(record, End):
                yield record
        elif sample_index >= first_index and origin is not None:
            released = (
                {"released": record.released - first_index} if isinstance(record, InputCopy) and record.released else {}
            )
            yield replace(record, sample=sample_index - first_index, **released)
