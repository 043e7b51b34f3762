"""The records that explain a peak or an out-of-memory error."""

from fitprobe.tracefile.fields import Count, Location, OpenStrEnum, Record

HOST = "host"  # the memory space that is no device
# glibc serves smaller blocks from its heap, where a step's tensors leave a quarter as much again free between them.
MAX_HEAP_BLOCK_BYTES, HEAP_FRAGMENTATION_FACTOR = 2**25, 1.25


class Stage(OpenStrEnum):
    """The part of a training step that is running."""

    FORWARD = "forward"
    BACKWARD = "backward"
    UPDATE = "update"
    STEP = "step"  # any of them, in a framework call that does not tell


class Workload(Record, frozen=True, tag=14):
    """The sizes of a training step. The first is written before the step runs. A size is 0 when it is unknown."""

    sample: Count = 0
    location: Location | None = None
    batch_size: Count = 0
    weight_bytes: Count = 0
    gradient_bytes: Count = 0
    optimizer_bytes: Count = 0  # once the optimizer has created its state
    dataset_bytes: Count = 0  # of the arrays in host memory that the user's variables refer to
    activation_bytes: Count = 0  # kept for the backward pass, or the outputs of all layers
    step_bytes: Count = 0  # by the framework's own account: all that a step allocates, gradients included
    malloc_step_bytes: Count = 0  # the most that malloc had in use during one step, above the level at its end
    parts: tuple[tuple[str, Count], ...] = ()  # the layers or operations with most of `activation_bytes`
    part_count: Count = 0
    typical_tensor_bytes: Count = 0  # the mean size of those activations, weighted by size
    keeps_gradients: bool = False  # between steps
    is_low_precision: bool = False
    is_addition: bool = False  # its known sizes replace those of the previous record, which otherwise still applies
    update_bytes: Count = 0  # an estimate of the optimizer's temporaries, where a step's stages cannot be told apart


class Peak(Record, frozen=True, tag=15):
    """A new maximum of a memory space. For the host it excludes fitprobe and the child processes."""

    sample: Count
    memory_space: str
    bytes: Count
    location: Location | None = None
    stage: Stage | None = None


class AllocationFailure(Record, frozen=True, tag=16):
    """An out-of-memory error, whether or not the job has caught it."""

    sample: Count
    memory_space: str
    requested_bytes: Count = 0
    location: Location | None = None
    stage: Stage | None = None
