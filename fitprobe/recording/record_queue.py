"""Writes the records of all threads to the trace, in an order that the reader accepts."""

from collections import deque
from collections.abc import Iterable

from msgspec.structs import replace

from fitprobe.tracefile.fields import Record
from fitprobe.tracefile.notes import Note
from fitprobe.tracefile.peak_records import AllocationFailure, Peak, Workload
from fitprobe.tracefile.schema import LibraryState, Sample, Snapshot, Workers
from fitprobe.tracefile.steps import StepTable
from fitprobe.tracefile.writer import Writer


class RecordQueue:
    writer: Writer

    def __init__(self) -> None:
        self.sample_count = 0
        self.step_table = StepTable()
        self._written_step_ids: set[int] = set()
        self._pending_records: deque[Record] = deque()
        self._seen_records: set[Record] = set()

    def enqueue_records(self, *records: Record) -> None:
        """Queue `records` to be written after the next sample. This is thread-safe."""
        self._pending_records.extend(record for record in records if not self._is_duplicate(record))

    def write(self, record: Record) -> None:
        if not self._is_duplicate(record):
            self.writer.write(record)

    def write_sample(self, sample: Sample, adapter_records: Iterable[Record]) -> None:
        for step_id in sample.steps.keys() - self._written_step_ids:
            self.writer.write(self.step_table.definitions[step_id])
            self._written_step_ids.add(step_id)
        self.sample_count += 1  # first, so that an interrupted write never leads to a repeated index
        self.writer.write(sample)
        self.enqueue_records(*adapter_records)
        if sample.boundary:
            self.writer.restore_file()
        self.flush()

    def flush(self) -> None:
        while self._pending_records:
            record = self._pending_records.popleft()
            needs_sample_index = isinstance(
                record, Workers | Snapshot | Workload | Peak | AllocationFailure | LibraryState
            )
            self.writer.write(replace(record, sample=self.sample_count - 1) if needs_sample_index else record)

    def _is_duplicate(self, record: Record) -> bool:
        if not isinstance(record, Note) and not (isinstance(record, Workers) and record.location):
            return False
        is_duplicate = record in self._seen_records
        self._seen_records.add(record)
        return is_duplicate
