"""A mark name keeps its literal part, and none of the values formatted into it."""

import tracemalloc
import uuid

import pytest

from fitprobe.recording.mark_counter import MarkCounter
from fitprobe.tracefile.steps import MAX_MARK_NAMES, Boundary, BoundaryKind, StepTable, format_boundary

PHASE_NAME = "Phase-Two (GPU)"


def format_boundaries(step_table, marks):
    return [format_boundary(Boundary(BoundaryKind.STEP, *mark), step_table.definitions) for mark in marks]


def test_names_beyond_the_cap_share_the_default_definition():
    step_table = StepTable()
    step_ids = [step_table.define_mark(f"name {index}") for index in range(MAX_MARK_NAMES + 5)]
    assert len(set(step_ids)) == MAX_MARK_NAMES + 1 and step_table.define_mark("name 0") == step_ids[0]
    assert step_table.definitions[step_ids[-1]].name == "mark"


@pytest.mark.parametrize("name", ["validationLoop", "EPOCH", "époque", "训练", "fold 3", "lr=0.001", PHASE_NAME])
def test_literal_mark_name_is_kept(name):
    counter = MarkCounter(step_table := StepTable(), {})
    assert format_boundaries(step_table, [counter.count_mark(name), counter.count_mark(name)]) == [
        f"{name} 1",
        f"{name} 2",
    ]


@pytest.mark.parametrize(
    ("count_mark", "expected"),
    [
        (lambda counter, value: counter.count_mark(f"step {value}"), "step"),
        (lambda counter, value: counter.count_mark(f"训练{value}"), "训练"),
        (lambda counter, value: counter.count_mark(f"fold {value}, batch {value}"), "fold batch"),
        (lambda counter, value: counter.count_mark("step_%d" % value), "step"),  # noqa: UP031
        (lambda counter, value: counter.count_mark("{} done".format(value)), "done"),  # noqa: UP032
        (lambda counter, value: counter.count_mark(value), "mark"),
    ],
)
def test_formatted_mark_name_keeps_its_literal_part(count_mark, expected):
    counter = MarkCounter(step_table := StepTable(), {})
    assert format_boundaries(step_table, [count_mark(counter, value) for value in (48213, 48214)]) == [
        f"{expected} 1",
        f"{expected} 2",
    ]


def test_distinct_mark_names_use_bounded_memory():
    counter = MarkCounter(StepTable(), {})
    counter.count_mark(uuid.uuid4().hex)
    tracemalloc.start()
    try:
        for index in range(20_000):
            counter.count_mark(f"step {index}")
        assert tracemalloc.get_traced_memory()[0] < 100_000
    finally:
        tracemalloc.stop()
