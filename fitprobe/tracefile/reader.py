"""Reads every intact record of a trace."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, Union, get_args

import msgspec
from msgspec import structs

from fitprobe.tracefile import downsampling, v1
from fitprobe.tracefile.fields import ArrayStruct, Count, Record
from fitprobe.tracefile.framing import MAGIC, PREAMBLE, VERSION, Frame, iterate_frames
from fitprobe.tracefile.notes import Note, NoteCode
from fitprobe.tracefile.paths import is_being_written
from fitprobe.tracefile.schema import AnyRecord, Coverage, End, InputCopy, Sample, Snapshot, Start
from fitprobe.tracefile.steps import BUILT_IN_DEFINITIONS, StepDefinition, format_boundary
from fitprobe.tracefile.validation import DECODING_ERRORS, is_valid_record
from fitprobe.units import GB, format_bytes, format_count

MAX_TRACE_BYTES = GB

RecordT = TypeVar("RecordT", bound=Record)


class TraceError(Exception):
    """The file cannot be read as a trace. The message is one line for the user."""


class _TagHeader(ArrayStruct, frozen=True):
    tag: Count


class _SnapshotHeader(Record, frozen=True, tag=Snapshot.__struct_config__.tag):
    """The fields needed to select snapshots. The retainers, which are most of a trace, are not decoded."""

    sample: Count
    seconds: msgspec.Raw
    objects: msgspec.Raw
    types: msgspec.Raw
    retainers: msgspec.Raw
    worker_pid: Count = 0


@dataclass(frozen=True, slots=True)
class _EncodedSnapshot:
    """A snapshot of the traced process that has not been decoded."""

    sample: int
    frame: Frame


_KNOWN_TAGS = frozenset(record_type.__struct_config__.tag for record_type in get_args(AnyRecord))
_decoder = msgspec.msgpack.Decoder(AnyRecord)
_header_decoder = msgspec.msgpack.Decoder(
    Union[(_SnapshotHeader, *(record_type for record_type in get_args(AnyRecord) if record_type is not Snapshot))]
)


@dataclass(frozen=True)
class Trace:
    start: Start
    samples: list[Sample]  # never empty; the index of each is its position
    records: list[Record] = field(default_factory=list)  # all other records, in order
    corruption: str = ""  # a note on the truncated or corrupt records
    running: bool = False
    # Set when the trace was downsampled: `records` with every snapshot, still encoded.
    encoded_records: tuple[Record | _EncodedSnapshot, ...] = field(default=(), repr=False)

    def get_records(self, record_type: type[RecordT]) -> list[RecordT]:
        return [record for record in self.records if isinstance(record, record_type)]

    @cached_property
    def snapshots(self) -> list[Snapshot]:
        """The snapshots of the traced process, without those of its workers."""
        return [snapshot for snapshot in self.get_records(Snapshot) if not snapshot.worker_pid]

    @cached_property
    def distinct_snapshots(self) -> list[Snapshot]:
        """The last of `snapshots` at each sample, ordered by sample index."""
        by_sample = {snapshot.sample: snapshot for snapshot in self.snapshots}
        return [by_sample[sample_index] for sample_index in sorted(by_sample)]

    @cached_property
    def step_definitions(self) -> dict[int, StepDefinition]:
        return BUILT_IN_DEFINITIONS | {definition.id: definition for definition in self.get_records(StepDefinition)}

    def format_boundary(self, sample_index: int) -> str:
        return format_boundary(self.samples[sample_index].boundary, self.step_definitions)

    @property
    def coverage(self) -> Coverage:
        return next(reversed(self.get_records(Coverage)), Coverage((), ()))

    @property
    def end(self) -> End | None:
        return next(reversed(self.get_records(End)), None)

    def select_snapshots(self, first_index: int, last_index: int) -> "Trace":
        """Return the trace with its snapshots selected again for a range of samples, if it was downsampled."""
        return _decode_snapshots(self, first_index, last_index) if self.encoded_records else self


def read_trace(path: Path) -> Trace:
    try:
        if path.exists() and not path.is_file():
            raise TraceError(f"{path} is not a file")
        with path.open("rb") as file:
            _check_preamble(file.read(PREAMBLE.size), str(path))
        if path.stat().st_size > MAX_TRACE_BYTES:
            raise TraceError(f"{path} is larger than the {format_bytes(MAX_TRACE_BYTES)} that a trace may be")
        running = is_being_written(path)
        return parse_trace(path.read_bytes(), str(path), running=running)
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from None


def parse_trace(data: bytes, name: str = "the trace", *, running: bool = False) -> Trace:
    _check_preamble(data[: PREAMBLE.size], name)
    builder = _TraceBuilder()
    for frame in _iterate_migrated_frames(data):
        builder.add_frame(frame)
    start, samples, records = builder.start, builder.samples, builder.records
    if start is None or not samples:
        raise TraceError(
            f"{name} ends before its first sample: it is truncated or corrupt, or its job has just started"
        )
    running = running and not any(isinstance(record, End) for record in records)
    # A running job may be in the middle of writing its last record.
    damaged_frames = [frame for frame in builder.damaged_frames if not (running and frame.is_truncated)]
    corruption = _describe_corruption(damaged_frames, builder.last_valid_offset)
    return _decode_snapshots(Trace(start, samples, [], corruption, running, tuple(records)), 0, len(samples) - 1)


def iterate_records(data: bytes) -> Iterator[Record]:
    """Yield the intact records as they were written, converted to the current format."""
    return filter(None, (_decode_record(_decoder, frame) for frame in _iterate_migrated_frames(data)))


class _TraceBuilder:
    """Collects the records of a trace, and renumbers the samples so that a lost one leaves no gap."""

    def __init__(self) -> None:
        self.start: Start | None = None
        self.samples: list[Sample] = []
        self.records: list[Record | _EncodedSnapshot] = []
        self.damaged_frames: list[Frame] = []
        self.last_valid_offset = 0
        self._written_indexes: list[int] = []  # of `samples`, as the file has them

    def add_frame(self, frame: Frame) -> None:
        record = _decode_record(_header_decoder, frame)
        if isinstance(record, _SnapshotHeader) and record.worker_pid:
            record = _decode_record(_decoder, frame)
        if record is not None and self._is_in_order(record):
            self.last_valid_offset = frame.offset
            self._add_record(record, frame)
        elif not _has_unknown_tag(frame):
            self.damaged_frames.append(frame)

    def _is_in_order(self, record: Record) -> bool:
        last_index = self._written_indexes[-1] if self.samples else -1
        if isinstance(record, Sample):
            return record.index > last_index
        return getattr(record, "sample", -1) <= last_index or bool(self.damaged_frames)

    def _add_record(self, record: Record, frame: Frame) -> None:
        if isinstance(record, Sample):
            self._written_indexes.append(record.index)
            index = len(self.samples)
            self.samples.append(record if record.index == index else structs.replace(record, index=index))
        elif isinstance(record, Start):
            self.start = record
        elif (written_index := getattr(record, "sample", None)) is None:
            self.records.append(record)
        else:
            index = self._find_sample_index(written_index)
            has_sample = self._written_indexes[index : index + 1] == [written_index]
            if not has_sample and isinstance(record, _SnapshotHeader | Snapshot):
                return  # at another sample, its sizes would be assigned to the wrong step
            if isinstance(record, _SnapshotHeader):
                self.records.append(_EncodedSnapshot(index, frame))
                return
            if isinstance(record, InputCopy) and record.released:
                record = structs.replace(record, released=max(1, self._find_sample_index(record.released)))
            self.records.append(structs.replace(record, sample=index))

    def _find_sample_index(self, written_index: int) -> int:
        """Return the position of that sample or, if it was lost, of the previous one."""
        return max(0, bisect_right(self._written_indexes, written_index) - 1)


def _iterate_migrated_frames(data: bytes) -> Iterator[Frame]:
    frames = iterate_frames(data)
    return frames if PREAMBLE.unpack_from(data)[1] == VERSION else v1.migrate_frames(frames)


def _describe_corruption(damaged_frames: list[Frame], last_valid_offset: int) -> str:
    if not damaged_frames:
        return ""
    first = damaged_frames[0]
    damage = f"The trace is {'truncated' if first.is_truncated else 'corrupt'} at byte {first.offset:,}"
    if last_valid_offset < first.offset:
        return f"{damage}; it was read up to that offset."
    others = f" and at {format_count(len(damaged_frames) - 1, 'later offset')}" if damaged_frames[1:] else ""
    return f"{damage}{others}; the damaged records were skipped."


def _decode_snapshots(trace: Trace, first_index: int, last_index: int) -> Trace:
    encoded_snapshots = [record for record in trace.encoded_records if isinstance(record, _EncodedSnapshot)]
    sample_indexes = [record.sample for record in encoded_snapshots]
    selected_offsets = {
        encoded_snapshots[index].frame.offset
        for index in downsampling.select_snapshots(sample_indexes, trace.samples, first_index, last_index)
    }
    records: list[Record] = []
    corruption = trace.corruption
    for record in trace.encoded_records:
        if not isinstance(record, _EncodedSnapshot):
            records.append(record)
        elif record.frame.offset not in selected_offsets:
            continue
        elif snapshot := _decode_record(_decoder, record.frame):
            records.append(structs.replace(snapshot, sample=record.sample))
        elif not corruption:
            corruption = (
                f"The trace is corrupt at byte {record.frame.offset:,}; the snapshot at that offset was skipped."
            )
    snapshot_count = sum(first_index <= sample_index <= last_index for sample_index in sample_indexes)
    if snapshot_count > downsampling.MAX_SNAPSHOTS:
        records.append(Note(NoteCode.SNAPSHOTS_DOWNSAMPLED, (f"{snapshot_count:,}", str(downsampling.MAX_SNAPSHOTS))))
    return replace(
        trace,
        records=records,
        corruption=corruption,
        encoded_records=trace.encoded_records if len(selected_offsets) < len(encoded_snapshots) else (),
    )


def _decode_record(decoder: "msgspec.msgpack.Decoder[Any]", frame: Frame) -> Record | None:
    """Return None if the frame is damaged, or its record is invalid or has an unknown tag."""
    try:
        record: Record = decoder.decode(frame.payload or b"")
    except DECODING_ERRORS:
        return None
    return record if is_valid_record(record) else None


def _has_unknown_tag(frame: Frame) -> bool:
    try:
        return msgspec.msgpack.decode(frame.payload or b"", type=_TagHeader).tag not in _KNOWN_TAGS
    except DECODING_ERRORS:
        return False


def _check_preamble(preamble: bytes, name: str) -> None:
    if not preamble:
        raise TraceError(f"{name} is empty")
    if not MAGIC.startswith(preamble[: len(MAGIC)]):
        raise TraceError(f"{name} is not a fitprobe trace")
    if len(preamble) < PREAMBLE.size:
        raise TraceError(f"{name} is truncated before its first record")
    version = PREAMBLE.unpack(preamble)[1]
    if version > VERSION:
        raise TraceError(
            f"{name} has trace format {version}, and this fitprobe reads up to {VERSION}: upgrade fitprobe"
        )
