"""The result structs. Their field names are the keys of the JSON report."""

from enum import StrEnum

from msgspec import Struct
from msgspec.structs import astuple

from fitprobe.tracefile.fields import Location
from fitprobe.tracefile.peak_records import Stage
from fitprobe.tracefile.steps import BoundaryKind


class Cause(StrEnum):
    PYTHON_OBJECTS = "python-objects"
    EAGER_TENSORS = "eager-tensors"
    STORED_WEIGHTS = "stored-weights"
    RETRACING = "retracing"
    STALE_MODELS = "stale-models"
    INPUT_COPIES = "input-copies"
    GARBAGE_CYCLES = "garbage-cycles"
    WORKER_PROCESSES = "worker-processes"
    DATA_PIPELINE = "data-pipeline"
    ALLOCATOR = "allocator"
    NATIVE = "native"
    UNATTRIBUTED = "unattributed"


class Verdict(StrEnum):
    LEAK = "leak"
    CLEAN = "clean"
    INCONCLUSIVE = "inconclusive"
    OUT_OF_MEMORY = "out-of-memory"


class FindingKind(StrEnum):
    GROWTH = "growth"
    ONE_OFF = "one-off"


class FreedBy(Struct, frozen=True):
    """Which of the commonly tried remedies would free a finding's bytes. None means that it is not known."""

    gc_collect: bool | None = None
    clear_session: bool | None = None
    del_model: bool | None = None  # followed by a garbage collection, since a model is a reference cycle
    process_per_round: bool | None = None


class Library(Struct, frozen=True):
    """The library that holds or allocates a finding's bytes."""

    name: str
    version: str = ""
    file: str = ""
    known_issue: str | None = None  # the address of a public report
    fixed_in: str | None = None
    is_verified: bool = False  # the project's tests reproduce the known leak, and apply its remedy


class Finding(Struct, frozen=True, kw_only=True):
    id: str = ""  # a hash of the cause and the retainer, so it is independent of line numbers and run length
    cause: Cause
    kind: FindingKind
    title: str  # "Copies of model weights accumulate"
    bytes: int  # growth since the trace began, on the host and on devices
    device_bytes: int = 0
    bound_bytes: int = 0  # the size of a bounded container when it is full; 0 when there is no bound
    free_page_bytes: int = 0  # the part of `bytes` that is free in an allocator, and still resident
    bytes_per_step: int = 0
    step: str = ""  # "epoch", "fit", "batch", "second", a mark's name
    onset_step: int = 0  # how many of those steps came before the growth
    retainer: str | None = None
    also_held_by: tuple[str, ...] = ()
    location: Location | None = None  # the line to change
    allocated_at: Location | None = None
    library: Library | None = None
    remedy: str
    evidence: tuple[str, ...] = ()
    freed_by: FreedBy = FreedBy()
    history: tuple[tuple[float, int], ...] = ()  # seconds since the start, and growth in bytes by then


class LedgerEntry(Struct, frozen=True):
    label: str  # "finding 1: stored-weights", "warm-up", "unexplained"
    bytes: int


class Forecast(Struct, frozen=True):
    limit_bytes: int
    limit_source: str  # "machine", "cgroup", "RLIMIT_AS" or "RLIMIT_DATA"
    step: str
    at_step: int
    in_seconds: float
    text: str  # "out of memory near epoch 41, in about 2 h"


class TypeGrowth(Struct, frozen=True):
    type: str
    count: int
    bytes: int


class Point(Struct, frozen=True):
    time: float
    boundary: str
    bytes: int  # the footprint
    boundary_kind: BoundaryKind | None = None
    step: str = ""  # the name of the step that ends or begins at the boundary
    step_number: int = 0


class RetainerNode(Struct, frozen=True):
    """A retainer in the largest snapshot. Nodes are listed in depth-first preorder."""

    depth: int
    edge: str
    type: str
    count: int
    bytes: int
    gained: int  # growth in bytes since the first snapshot


class DeviceUse(Struct, frozen=True):
    name: str
    growth_bytes: int
    current_bytes: int
    peak_bytes: int


class Breakdown(Struct, frozen=True):
    baseline: int = 0  # the interpreter and the libraries
    weights: int = 0
    gradients: int = 0
    optimizer: int = 0  # its state, and the temporaries of its update
    activations: int = 0
    data: int = 0
    temporaries: int = 0  # short-lived memory outside the training step
    unexplained: int = 0

    @property
    def total_bytes(self) -> int:
        return int(sum(astuple(self)))


class PeakPart(Struct, frozen=True):
    name: str  # of a layer or an operation
    bytes: int


class PeakRemedy(Struct, frozen=True):
    text: str
    saved_bytes: int  # an estimate


class MemoryPeak(Struct, frozen=True, kw_only=True):
    memory_space: str  # "host", "cuda:0"
    bytes: int
    limit_bytes: int | None = None
    is_limit_given: bool = False  # by `--memory-limit`
    location: Location | None = None
    stage: Stage | None = None
    breakdown: Breakdown
    batch_size: int | None = None
    max_batch_size: int | None = None  # 0 when no batch size fits
    parts: tuple[PeakPart, ...] = ()
    remedies: tuple[PeakRemedy, ...] = ()


class FailureReason(StrEnum):
    LEAK = "leak"
    STEP = "step"
    FRAGMENTATION = "fragmentation"
    ALLOCATION = "allocation"  # outside a training step


class OutOfMemory(Struct, frozen=True, kw_only=True):
    memory_space: str
    reason: FailureReason
    requested_bytes: int | None
    used_bytes: int
    reserved_bytes: int | None
    location: Location | None
    is_caught: bool
    is_inferred: bool  # the job was killed near its limit, and nothing recorded why


class Report(Struct, frozen=True, kw_only=True):
    schema: int = 1
    verdict: Verdict
    complete: bool
    summary: str  # the verdict's reason, in a sentence
    ending: str = ""  # how the job ended, when not normally: "The job did not finish: it was killed by SIGKILL."
    script: str
    project_root: str = ""  # the script's directory
    run_id: str = ""
    pid: int = 0
    worker: str = ""
    versions: dict[str, str] = {}
    seconds: float
    cost_seconds: float  # the part of `seconds` spent in fitprobe
    slowed_seconds: float = 0.0  # a further part, in which a tracer slowed the job
    step: str  # the job's unit of progress
    steps: int
    bytes_per_step: int  # of all steady growth, small growth included; 0 when there is none
    start_bytes: int
    end_bytes: int
    peak_bytes: int
    rss_bytes: int = 0  # of the traced process at the end, as `top` shows it; 0 when unknown
    profiler_bytes: int = 0  # in `rss_bytes` and not in `end_bytes`, like mapped files
    worker_bytes: int = 0  # in `end_bytes` and not in `rss_bytes`
    growth_bytes: int  # on the host, from the start to the highest boundary: the sum of `ledger`
    unexplained_bytes: int
    steady_bytes: int = 0  # total steady growth, including growth too small for a finding
    upper_bound_bytes: int = 0  # of the growth that may be continuing at the end of any phase
    findings: tuple[Finding, ...] = ()
    ledger: tuple[LedgerEntry, ...] = ()
    devices: tuple[DeviceUse, ...] = ()
    device_ledger: tuple[LedgerEntry, ...] = ()
    forecast: Forecast | None = None
    peaks: tuple[MemoryPeak, ...] = ()
    out_of_memory: OutOfMemory | None = None
    types: tuple[TypeGrowth, ...] = ()  # those that grew, largest first
    retainers: tuple[RetainerNode, ...] = ()
    largest_holders: tuple[LedgerEntry, ...] = ()  # after an out-of-memory error, or else when `attach` began
    checked: tuple[str, ...] = ()  # causes without a finding: "retracing", "eager tensors"
    notes: tuple[str, ...] = ()
    timeline: tuple[Point, ...] = ()
