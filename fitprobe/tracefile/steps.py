"""The steps that a job is counted in, and the boundaries at which samples are taken."""

import itertools
from collections.abc import Mapping

from fitprobe.tracefile.fields import ArrayStruct, Count, OpenStrEnum, Record

DEFAULT_MARK_NAME = "mark"
MAX_MARK_NAMES = 80  # each adds a count to every later sample; further names count as `DEFAULT_MARK_NAME`


class Step(OpenStrEnum):
    """The kinds of step, coarsest first."""

    MARK = "mark"
    TRIAL = "trial"
    REQUEST = "request"
    FIT = "fit"
    EPOCH = "epoch"
    EVALUATE = "evaluate"
    PREDICT = "predict"
    TRAIN_ON_BATCH = "train_on_batch"
    TEST_ON_BATCH = "test_on_batch"
    PREDICT_ON_BATCH = "predict_on_batch"
    MODEL_LOAD = "model load"
    GRADIENT = "gradient step"
    FUNCTION_CALL = "tf.function call"
    JIT_CALL = "jit call"
    SESSION_RUN = "session run"
    MODEL_CALL = "model call"
    BATCH = "batch"  # of the outermost call: validation inside a fit is excluded


class StepPhase(OpenStrEnum):
    TRAINING = "training"
    EVALUATION = "evaluation"
    PREDICTION = "prediction"


class StepDefinition(Record, frozen=True, tag=12):
    """Defines a key of `Sample.steps`. It precedes the first sample with that key."""

    id: Count
    kind: Step
    name: str = ""  # empty for the count of all steps of `kind`
    phase: StepPhase | None = None  # None when it is unknown or mixed

    @property
    def display_name(self) -> str:
        return self.name or self.kind.value

    @property
    def is_named_mark(self) -> bool:
        return self.kind is Step.MARK and bool(self.name)


# These ids are the same in every trace. A new kind takes the next one, below `FIRST_NAMED_STEP_ID`.
_KIND_DEFINITIONS = (
    StepDefinition(0, Step.MARK),
    StepDefinition(1, Step.FIT, phase=StepPhase.TRAINING),
    StepDefinition(2, Step.EPOCH, phase=StepPhase.TRAINING),
    StepDefinition(3, Step.EVALUATE, phase=StepPhase.EVALUATION),
    StepDefinition(4, Step.PREDICT, phase=StepPhase.PREDICTION),
    StepDefinition(5, Step.TRAIN_ON_BATCH, phase=StepPhase.TRAINING),
    StepDefinition(6, Step.TEST_ON_BATCH, phase=StepPhase.EVALUATION),
    StepDefinition(7, Step.PREDICT_ON_BATCH, phase=StepPhase.PREDICTION),
    StepDefinition(8, Step.GRADIENT, phase=StepPhase.TRAINING),
    StepDefinition(9, Step.FUNCTION_CALL),
    StepDefinition(10, Step.MODEL_CALL),
    StepDefinition(11, Step.BATCH),
    StepDefinition(12, Step.TRIAL),
    StepDefinition(13, Step.REQUEST),
    StepDefinition(14, Step.MODEL_LOAD),
    StepDefinition(15, Step.JIT_CALL),
    StepDefinition(16, Step.SESSION_RUN),
)
STEP_IDS = {step: definition.id for step in Step for definition in _KIND_DEFINITIONS if definition.kind is step}
FIRST_NAMED_STEP_ID = 32
# By the call that runs them, also when that call is nested in another.
BATCH_DEFINITIONS = {
    Step.FIT: StepDefinition(32, Step.BATCH, "training batch", StepPhase.TRAINING),
    Step.EVALUATE: StepDefinition(33, Step.BATCH, "validation batch", StepPhase.EVALUATION),
    Step.PREDICT: StepDefinition(34, Step.BATCH, "prediction batch", StepPhase.PREDICTION),
}
BUILT_IN_DEFINITIONS = {definition.id: definition for definition in (*_KIND_DEFINITIONS, *BATCH_DEFINITIONS.values())}
FIRST_MARK_ID = 40


class StepTable:
    """The step definitions of a trace that is being written."""

    def __init__(self) -> None:
        self.definitions = dict(BUILT_IN_DEFINITIONS)
        self._mark_ids: dict[str, int] = {}
        self._new_ids = itertools.count(FIRST_MARK_ID)

    def define_mark(self, name: str) -> int:
        """Return the step id of the marks called `name`. This is thread-safe."""
        if step_id := self._mark_ids.get(name):
            return step_id
        if len(self._mark_ids) >= MAX_MARK_NAMES:
            name = DEFAULT_MARK_NAME
        if name not in self._mark_ids:
            step_id = next(self._new_ids)
            self.definitions[step_id] = StepDefinition(step_id, Step.MARK, name)
            self._mark_ids.setdefault(name, step_id)
        return self._mark_ids[name]


class BoundaryKind(OpenStrEnum):
    START = "start"  # of a traced block
    END = "end"
    STEP = "step"  # a step has ended
    CALL = "call"  # a long step is about to begin
    OUT_OF_MEMORY = "out of memory"


class Boundary(ArrayStruct, frozen=True):
    kind: BoundaryKind
    step_id: Count = 0  # for `STEP` and `CALL`
    number: Count = 0  # of that step since the recording began, from 1


START_BOUNDARY = Boundary(BoundaryKind.START)
END_BOUNDARY = Boundary(BoundaryKind.END)
OUT_OF_MEMORY_BOUNDARY = Boundary(BoundaryKind.OUT_OF_MEMORY)


def build_step_boundary(step: Step, number: int) -> Boundary:
    return Boundary(BoundaryKind.STEP, STEP_IDS[step], number)


def get_step_name(boundary: Boundary | None, definitions: Mapping[int, StepDefinition]) -> str:
    """Return the display name of the step that ends or begins at `boundary`, or an empty string if there is none."""
    if boundary is None or boundary.kind not in (BoundaryKind.STEP, BoundaryKind.CALL):
        return ""
    # A definition is missing only if its frame was corrupt.
    return definitions[boundary.step_id].display_name if boundary.step_id in definitions else DEFAULT_MARK_NAME


def format_boundary(boundary: Boundary | None, definitions: Mapping[int, StepDefinition]) -> str:
    """Return a text such as "start", "epoch 3" or "fit 2 begin", or an empty string for None."""
    if boundary is None:
        return ""
    if name := get_step_name(boundary, definitions):
        return f"{name} {boundary.number}{' begin' if boundary.kind is BoundaryKind.CALL else ''}"
    return boundary.kind.value
