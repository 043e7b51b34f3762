"""Converts format 1 to the current format. Only this module and `v1_text` parse the display text that it stored.

The structs are frozen copies of the format 1 records that have changed. The other records have only gained fields.
"""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta, field
from msgspec.structs import asdict

from fitprobe.tracefile import schema, v1_text
from fitprobe.tracefile.fields import ArrayStruct, Count, Location, Record, Seconds
from fitprobe.tracefile.framing import Frame
from fitprobe.tracefile.notes import Note, NoteCode
from fitprobe.tracefile.schema import (
    Buffer,
    Coverage,
    Device,
    End,
    InputCopy,
    MemoryCounter,
    MemoryKind,
    Model,
    ObjectRole,
    RootKind,
    SkipReason,
    Start,
    Versions,
    Workers,
)
from fitprobe.tracefile.steps import DEFAULT_MARK_NAME, STEP_IDS, Boundary, BoundaryKind, Step, StepTable
from fitprobe.tracefile.validation import DECODING_ERRORS

_STEP_COUNT = 12  # the position of a count is the id of its step
_FRAMEWORKS = ("tensorflow", "jax", "torch", "keras", "tf_keras")
_STEP_IDS_BY_NAME = {step.value: step_id for step, step_id in STEP_IDS.items() if 0 < step_id <= STEP_IDS[Step.BATCH]}
_PLAIN_BOUNDARIES = {
    kind.value: Boundary(kind) for kind in (BoundaryKind.START, BoundaryKind.END, BoundaryKind.OUT_OF_MEMORY)
}


class ContentV1(ArrayStruct, frozen=True):
    label: str
    count: Count
    bytes: Count


class RetainerV1(ArrayStruct, frozen=True):
    id: Count
    parent: int
    edge: str
    origin: RootKind
    type: str
    count: Count
    bytes: Count
    is_user_type: bool = False
    role: ObjectRole | None = None
    kinds: dict[MemoryKind, Count] = field(default_factory=dict)
    roles: dict[ObjectRole, Count] = field(default_factory=dict)
    device_bytes: Count = 0
    contents: tuple[ContentV1, ...] = ()
    capacity: Count = 0
    stored_at: Location | None = None
    also_held_by: tuple[str, ...] = ()
    cycle: str = ""
    converted_at: Location | None = None


class AllocationV1(ArrayStruct, frozen=True):
    location: Location | None
    bytes: Count
    count: Count
    library: str = ""
    made_type: str = ""


class SampleV1(Record, frozen=True, tag=2):
    time: Seconds
    boundary: str
    steps: Annotated[tuple[Count, ...], Meta(min_length=_STEP_COUNT)]
    resident: Count
    peak: Count = 0
    malloc_used: Count = 0
    malloc_free: Count = 0
    blocks: Count = 0
    pool: Count = 0
    pool_peak: Count = 0
    children: Count = 0
    child_count: Count = 0
    profiler_bytes: Count = 0
    profiler_malloc_bytes: Count = 0
    overhead_seconds: Seconds = 0.0
    devices: tuple[Device, ...] = ()
    warming: bool = False
    buffers: Count = 0
    traced_seconds: Seconds = 0.0


class SnapshotV1(Record, frozen=True, tag=3):
    sample: Count
    seconds: Seconds
    objects: Count
    types: tuple[tuple[str, Count, Count], ...]
    retainers: tuple[RetainerV1, ...]
    worker_pid: Count = 0
    is_full_heap: bool = True
    is_incomplete: bool = False


class WindowV1(Record, frozen=True, tag=4):
    tool: str
    sample: Count
    allocations: tuple[AllocationV1, ...]
    growth_bytes: Count = 0


class FunctionV1(Record, frozen=True, tag=5):
    sample: Count
    key: Count
    name: str
    traces: Count
    functions: Count
    graphs: Count
    estimate: Count
    constants: Count = 0
    changing: tuple[tuple[str, str], ...] = ()
    called_at: Location | None = None
    made_at: Location | None = None
    framework: bool = False
    compiler: str = "tf.function"


class NoteV1(Record, frozen=True, tag=10):
    text: str


decoder = msgspec.msgpack.Decoder(
    Start
    | Versions
    | SampleV1
    | SnapshotV1
    | WindowV1
    | FunctionV1
    | Model
    | InputCopy
    | Buffer
    | Workers
    | NoteV1
    | End
)


def migrate_frames(frames: Iterable[Frame]) -> Iterator[Frame]:
    """Yield format 1 `frames` in the current format, at their original offsets.

    Samples have no index, so the frames end at the first damaged one that may have been a sample.
    """
    migration = _Migration()
    for frame in frames:
        try:
            record = decoder.decode(frame.payload or b"")
        except DECODING_ERRORS:
            yield frame._replace(payload=None)
            if frame.payload and frame.payload[1:2] == bytes([3]):  # the tag of a snapshot
                continue
            return
        for converted in migration.convert_record(record):
            yield Frame(frame.offset, msgspec.msgpack.encode(converted))


class _Migration:
    def __init__(self) -> None:
        self._step_table = StepTable()
        self._sample_count = 0
        self._boundary_steps: dict[int, int] = {}  # at the previous boundary
        self._mark_counts: dict[int, int] = {}
        self._mark_offsets: dict[int, int] = {}  # in the trace of a nested block, numbers do not start at 1
        self._coverage = Coverage((), ())

    def convert_record(self, record: Record) -> Iterator[Record]:
        coverage = self._coverage
        if isinstance(record, SampleV1):
            yield from self._convert_sample(record)
            coverage = Coverage(coverage.adapters, (MemoryCounter.MALLOC,) if record.malloc_used else ())
        else:
            yield _convert_stateless_record(record)
        if isinstance(record, Versions):
            names = {*coverage.adapters, *record.versions}
            coverage = Coverage(tuple(name for name in _FRAMEWORKS if name in names), coverage.counters)
        if coverage != self._coverage:
            self._coverage = coverage
            yield coverage

    def _convert_sample(self, sample: SampleV1) -> Iterator[Record]:
        steps = {step_id: count for step_id, count in enumerate(sample.steps[:_STEP_COUNT]) if count}
        boundary = _PLAIN_BOUNDARIES.get(sample.boundary)
        if sample.boundary and boundary is None:
            name, number, is_call = v1_text.parse_step_boundary(sample.boundary)
            if is_call or not self._is_mark(name, steps):
                boundary = Boundary(
                    BoundaryKind.CALL if is_call else BoundaryKind.STEP, _STEP_IDS_BY_NAME[name], number
                )
            else:
                step_id = self._step_table.define_mark(name or DEFAULT_MARK_NAME)
                if step_id not in self._mark_counts:
                    yield self._step_table.definitions[step_id]
                self._mark_counts[step_id] = max(1, number - self._mark_offsets.setdefault(step_id, number - 1))
                boundary = Boundary(BoundaryKind.STEP, step_id, number)
        if boundary:
            self._boundary_steps = steps
        fields: dict[str, Any] = {"index": self._sample_count, "boundary": boundary, "steps": steps | self._mark_counts}
        self._sample_count += 1
        yield schema.Sample(**asdict(sample) | fields)

    def _is_mark(self, name: str, steps: dict[int, int]) -> bool:
        """Return whether the boundary called `name` is a mark. A mark may have the name of a step, such as "epoch"."""
        changed_ids = {step_id for step_id, count in steps.items() if count != self._boundary_steps.get(step_id)}
        step_id = _STEP_IDS_BY_NAME.get(name)
        return step_id is None or (STEP_IDS[Step.MARK] in changed_ids and step_id not in changed_ids)


def _convert_stateless_record(record: Record) -> Record:
    fields = asdict(record)
    if isinstance(record, SnapshotV1):
        fields["skip_reason"] = SkipReason.UNSPECIFIED if fields.pop("is_incomplete") else None
        fields["retainers"] = tuple(map(_convert_retainer, record.retainers))
        return schema.Snapshot(**fields)
    if isinstance(record, WindowV1):
        fields["allocations"] = tuple(
            schema.Allocation(
                old.location, old.bytes, old.count, v1_text.parse_native_frame(old.library), old.made_type
            )
            for old in record.allocations
        )
        return schema.Window(**fields)
    if isinstance(record, FunctionV1):
        fields["changing"] = tuple(v1_text.parse_argument_change(*change) for change in record.changing)
        return schema.Function(**fields)
    return Note(NoteCode.TEXT, (record.text,)) if isinstance(record, NoteV1) else record


def _convert_retainer(old: RetainerV1) -> schema.Retainer:
    fields = asdict(old)
    fields["edge"] = v1_text.parse_root_edge(old.edge, old.origin) if old.parent < 0 else v1_text.parse_edge(old.edge)
    fields["contents"] = tuple(
        schema.Content(v1_text.parse_content_label(content.label), content.count, content.bytes)
        for content in old.contents
    )
    fields["cycle"] = v1_text.parse_cycle(old.cycle)
    return schema.Retainer(**fields)
