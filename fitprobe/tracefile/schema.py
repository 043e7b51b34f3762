"""The records of a trace, apart from `StepDefinition`, `Note` and those in `peak_records`."""

from collections.abc import Sequence

from msgspec import field

from fitprobe.tracefile.edges import Cycle, Edge
from fitprobe.tracefile.fields import ArrayStruct, Count, LibraryFile, Location, OpenStrEnum, Record, Seconds
from fitprobe.tracefile.labels import ArgumentChange, ContentKind, ContentLabel, NativeFrame
from fitprobe.tracefile.notes import Note
from fitprobe.tracefile.peak_records import AllocationFailure, Peak, Workload
from fitprobe.tracefile.steps import FIRST_NAMED_STEP_ID, STEP_IDS, Boundary, BoundaryKind, Step, StepDefinition

BYTES_PER_BLOCK = 56  # the typical object size in Python's allocator, which malloc's counters do not include
MIN_BLOCK_BYTES, MAX_BLOCK_BYTES = 24, 512  # Python passes a larger request on to malloc
MIN_SHARED_OBJECT_COUNT = 4_000  # fewer objects lie on too few pages to matter if a forked worker copies them all


class MemoryKind(OpenStrEnum):
    """The category of a byte in the heap."""

    OBJECT = "object"
    ARRAY = "array"
    WEIGHT_COPY = "weight copy"
    TENSOR = "tensor"
    WEIGHT_TENSOR = "weight-shaped tensor"
    INPUT = "dataset tensor"
    VARIABLE = "variable"
    GRAPH = "graph"  # an estimate of the native part
    BUFFER = "buffer"  # an estimate of a tf.data buffer when full


class ObjectRole(OpenStrEnum):
    """Framework objects that are counted under each retainer."""

    MODEL = "model"
    OPTIMIZER = "optimizer"
    FUNCTION = "function"
    GRAPH = "graph"
    TAPE = "tape"
    ITERATOR = "iterator"


class RootKind(OpenStrEnum):
    """The kind of root at which a retainer's path starts."""

    USER = "user"
    LIBRARY_CALL = "library call"
    LIBRARY = "library"
    NATIVE = "native"
    GARBAGE = "garbage"

    @property
    def is_user_reachable(self) -> bool:
        """Every snapshot includes these roots; only a full-heap snapshot includes the others."""
        return self in (RootKind.USER, RootKind.LIBRARY_CALL)


class SkipReason(OpenStrEnum):
    """Why a snapshot does not cover its intended scope."""

    LOW_MEMORY = "low memory"  # traversing the full heap could have exhausted the job's memory
    TRUNCATED = "truncated"  # the traversal reached a limit on its depth or size
    UNSPECIFIED = "unspecified"  # in a format 1 trace


class MemoryCounter(OpenStrEnum):
    """The counters that some platforms lack."""

    PROCESS_STATUS = "process status"  # separates mapped files, and has the peak between samples
    MALLOC = "malloc"


class Device(ArrayStruct, frozen=True):
    name: str
    current: Count
    peak: Count
    limit: Count = 0  # the most that the framework can allocate on it; 0 when unknown
    reserved: Count = 0  # held by a caching allocator, `current` included; 0 when unknown


class Content(ArrayStruct, frozen=True):
    """The objects with one label under a retainer."""

    label: ContentLabel
    count: Count
    bytes: Count


class Retainer(ArrayStruct, frozen=True):
    """All objects at one path from a root, with their descendants. A parent precedes its children."""

    id: Count  # stays the same from one snapshot to the next, even when the path changes
    parent: int  # index in `Snapshot.retainers`; -1 for a root
    edge: Edge  # from the parent, or the root itself
    origin: RootKind
    type: str
    count: Count  # objects at this path
    bytes: Count  # of these objects and all below them, devices included
    is_user_type: bool = False
    role: ObjectRole | None = None
    kinds: dict[MemoryKind, Count] = field(default_factory=dict)
    roles: dict[ObjectRole, Count] = field(default_factory=dict)
    device_bytes: Count = 0
    contents: tuple[Content, ...] = ()
    capacity: Count = 0  # the most entries that the container accepts; 0 when it has no bound
    stored_at: Location | None = None
    also_held_by: tuple[str, ...] = ()  # other paths, for display only
    cycle: Cycle | None = None  # for garbage
    converted_at: Location | None = None  # the line that makes this one large object from another
    defined_in: LibraryFile | None = None  # if a library, and not the user, stores into this variable or attribute
    type_package: str = ""  # the top-level package that defines `type`, if that is a library

    @property
    def is_single_tensor(self) -> bool:
        """Whether it is one tensor with nothing else below it, and no container."""
        tensor_counts = [content.count for content in self.contents if content.label.kind is ContentKind.TENSOR]
        return self.count == len(self.contents) == 1 and tensor_counts == [1] and bool(self.type_package)


class Allocation(ArrayStruct, frozen=True):
    """Memory allocated under one line of user code during a tracer window, and still allocated at its end."""

    location: Location | None
    bytes: Count
    count: Count
    native_frame: NativeFrame | None = None
    made_type: str = ""  # set when this line created the objects that a growing retainer gains
    library: LibraryFile | None = None  # the one that the line calls


class Start(Record, frozen=True, tag=0):
    script: str
    pid: Count
    started_at: Seconds
    limit: Count  # of the machine, a cgroup or a resource limit, whichever leaves the least headroom
    limit_source: str
    headroom: Count  # bytes that the job could still allocate at the start
    worker: str = ""  # its rank in a distributed job
    run_id: str = ""  # random; the traces that one recording writes share it
    is_attached: bool = False  # the recording began in a job that was already running
    project_root: str = ""  # the directory of the script, redacted like a `Location`


class Versions(Record, frozen=True, tag=1):
    versions: dict[str, str]


class Coverage(Record, frozen=True, tag=13):
    """What the recording can measure. The last such record applies."""

    adapters: tuple[str, ...]  # the frameworks whose hooks were all installed
    counters: tuple[MemoryCounter, ...]


class Sample(Record, frozen=True, tag=2):
    index: Count  # other records refer to it, also after a corrupt frame
    time: Seconds
    boundary: Boundary | None  # None for a periodic sample
    steps: dict[Count, Count]  # completed so far, by step id; counts of 0 are omitted
    resident: Count  # private to the process: mapped files are left out
    peak: Count = 0
    malloc_used: Count = 0
    malloc_free: Count = 0
    blocks: Count = 0
    pool: Count = 0  # in use in TensorFlow's pool of host tensors
    pool_peak: Count = 0
    children: Count = 0
    child_count: Count = 0
    profiler_bytes: Count = 0  # the profiler's part of `resident`
    profiler_malloc_bytes: Count = 0  # the profiler's part of `malloc_used`
    overhead_seconds: Seconds = 0.0  # time spent in fitprobe so far
    devices: tuple[Device, ...] = ()
    warming: bool = False  # some code ran for the first time since the previous sample
    buffers: Count = 0  # the capacity in bytes of the live tf.data buffers
    traced_seconds: Seconds = 0.0  # time so far during which a tracer was active
    rss: Count = 0  # as `top` shows it: mapped files and the profiler included, swap excluded; 0 when unknown
    cpu_seconds: Seconds = 0.0  # used by the process so far, without fitprobe's thread; 0 when unknown
    copied_bytes: Count = 0  # the part of `children` that forked workers have copied from their parent

    def get_step_count(self, step: Step) -> int:
        return self.steps.get(STEP_IDS[step], 0)

    def sum_step_counts(self) -> int:
        """Return the number of steps of all kinds. Named steps are part of their kind's count."""
        return sum(count for step_id, count in self.steps.items() if step_id < FIRST_NAMED_STEP_ID)

    def is_at(self, kind: BoundaryKind) -> bool:
        return self.boundary is not None and self.boundary.kind is kind

    @property
    def footprint(self) -> int:
        """The job's host memory, including child processes and excluding the profiler."""
        return self.resident - self.profiler_bytes + self.children

    @property
    def live(self) -> int:
        """A low-noise measure of memory in use. Pool regions count twice, so it shows growth but not its size."""
        host_bytes = (
            self.malloc_used - self.profiler_malloc_bytes + self.blocks * BYTES_PER_BLOCK
            if self.malloc_used
            else self.resident - self.profiler_bytes
        )
        return host_bytes + self.pool + sum(device.current for device in self.devices)


def estimate_block_excess(old: Sample, new: Sample) -> int:
    """Return the change between two samples that `live` lacks because blocks exceed `BYTES_PER_BLOCK`.

    It is the change of the resident bytes that no allocator reports, as far as the blocks can account for it.
    """
    old_bytes, new_bytes = (
        sample.resident - sample.profiler_bytes - sample.malloc_free - sample.live for sample in (old, new)
    )
    max_bytes = (MAX_BLOCK_BYTES - BYTES_PER_BLOCK) * (new.blocks - old.blocks) if new.malloc_used else 0
    return sorted((0, new_bytes - old_bytes, max_bytes))[1]


def estimate_block_overcount(block_count: int, object_bytes: int) -> int:
    """Return by how many bytes `BYTES_PER_BLOCK` overestimates `block_count` new blocks.

    Python reports the number of its blocks, not their size; `object_bytes`, from the snapshots, shows when they are
    smaller than is typical.
    """
    bytes_in_blocks = object_bytes * 4 // 5  # the rest is their containers, which malloc allocates
    return (
        max(0, BYTES_PER_BLOCK * block_count - bytes_in_blocks)
        if 0 < MIN_BLOCK_BYTES * block_count <= object_bytes
        else 0
    )


class Snapshot(Record, frozen=True, tag=3):
    sample: Count  # index of the sample taken just before
    seconds: Seconds
    objects: Count
    types: tuple[tuple[str, Count, Count], ...]  # pympler's summary rows: name, count, bytes
    retainers: tuple[Retainer, ...]
    worker_pid: Count = 0  # set for a snapshot taken inside a forked worker
    # If false, it has only the objects reachable from user globals and active frames: no garbage or library state.
    is_full_heap: bool = True
    skip_reason: SkipReason | None = None

    @property
    def is_incomplete(self) -> bool:
        return self.skip_reason is not None


NEGLIGIBLE_FRACTION = 0.05  # of the growth during a window; a smaller allocation is not evidence of its cause


class Window(Record, frozen=True, tag=4):
    tool: str  # "tracemalloc", "memray" or "counters"
    sample: Count
    allocations: tuple[Allocation, ...]
    growth_bytes: Count = 0  # the job's growth while the window was open


class Function(Record, frozen=True, tag=5):
    """The graph caches of all compiled functions created from one code object."""

    sample: Count
    key: Count
    name: str
    traces: Count
    functions: Count  # compiled functions made from this code so far
    graphs: Count  # still alive
    estimate: Count  # bytes of the live graphs
    constants: Count = 0  # bytes of arrays embedded in the newest graph
    changing: tuple[ArgumentChange, ...] = ()
    called_at: Location | None = None
    made_at: Location | None = None
    framework: bool = False  # created by Keras, not by user code
    compiler: str = "tf.function"


class Model(Record, frozen=True, tag=6):
    sample: Count
    name: str
    weight_bytes: Count
    used_at: Location | None = None


class InputCopy(Record, frozen=True, tag=7):
    sample: Count
    name: str  # "x", "validation_data"
    description: str
    bytes: Count
    holder: str
    location: Location | None = None
    released: Count = 0  # a later record with the same `key` gives the sample at which the copy was freed
    key: Count = 0
    is_on_device: bool = False


class Buffer(Record, frozen=True, tag=8):
    """A stage of a tf.data pipeline that holds elements."""

    sample: Count
    stage: str  # the method that makes it: "cache", "shuffle"
    elements: Count  # 0 when unknown or endless
    element_bytes: Count  # 0 when unknown
    endless: bool = False
    location: Location | None = None
    iterated_at: Location | None = None


class Workers(Record, frozen=True, tag=9):
    """Where child processes were started. Without a location: this sample added the imports of a worker."""

    sample: Count
    location: Location | None


class StateKind(OpenStrEnum):
    """The ways of using a library in which it accumulates native memory."""

    PROFILER = "profiler"  # it is recording
    MODEL_LOADS = "model loads"  # a SavedModel is loaded repeatedly
    GRAPH_EXTENSION = "graph extension"  # a graph gains operations between its runs
    VARIABLE_SHAPES = "variable shapes"  # XLA compiles a function whose shapes are not fixed


class LibraryState(Record, frozen=True, tag=17):
    """It applies from `sample` until the next record of its `kind`."""

    sample: Count
    kind: StateKind
    library: LibraryFile | None
    location: Location | None
    is_active: bool = True
    count: Count = 0  # of the calls so far
    bytes: Count | None = None  # what malloc gained during them, where that can be measured
    name: str = ""  # of a function


class End(Record, frozen=True, tag=11):
    exception: str = ""  # the name of the type that ended the block
    killed_by: str = ""  # written by a supervising process: "SIGKILL"
    out_of_memory: bool = False


AnyRecord = (
    Start
    | Versions
    | Coverage
    | StepDefinition
    | Sample
    | Snapshot
    | Window
    | Function
    | Model
    | InputCopy
    | Buffer
    | Workers
    | Note
    | End
    | Workload
    | Peak
    | AllocationFailure
    | LibraryState
)


def format_paths(retainers: Sequence[Retainer]) -> list[str]:
    paths: list[str] = []
    for retainer in retainers:
        paths.append((paths[retainer.parent] if retainer.parent >= 0 else "") + str(retainer.edge))
    return paths


def get_retainer_path(retainers: Sequence[Retainer], index: int) -> tuple[Retainer, ...]:
    path = [retainers[index]]
    while path[-1].parent >= 0:
        path.append(retainers[path[-1].parent])
    return tuple(reversed(path))
