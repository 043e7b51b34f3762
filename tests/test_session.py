"""Nested, repeated and concurrent traced blocks, and the warning that a block prints."""

import shutil

from support.jobs import ERROR_WARNING, PROGRAMS, needs_linux, run_program

from fitprobe.tracefile.notes import Note
from fitprobe.tracefile.reader import read_trace
from fitprobe.tracefile.schema import format_paths
from fitprobe.tracefile.steps import get_step_name

pytestmark = needs_linux


def run_blocks(directory, scenario):
    """Return the mark names of each trace by file stem, after checking that the process state was restored."""
    job = run_program(directory, "session_blocks.py", scenario)
    assert job.results["changes"] == []
    assert ERROR_WARNING not in job.stderr
    return {path.stem: read_mark_names(path) for path in directory.glob("*.bin")}


def read_mark_names(path):
    trace = read_trace(path)
    assert trace.end
    return [name for sample in trace.samples if (name := get_step_name(sample.boundary, trace.step_definitions))]


def test_nested_blocks_write_one_trace_each(tmp_path):
    assert run_blocks(tmp_path, "run_nested_blocks") == {"outer": ["before", "inside", "after"], "inner": ["inside"]}


def list_snapshot_boundaries(trace):
    return [trace.format_boundary(snapshot.sample) for snapshot in trace.snapshots]


def test_nested_block_applies_its_options(tmp_path):
    run_blocks(tmp_path, "run_nested_block_with_options")
    trace = read_trace(tmp_path / "inner.bin")
    assert list_snapshot_boundaries(trace) == ["start", "inside 2", "inside 4", "end"]
    assert "model.outputs[*]" in format_paths(trace.snapshots[-1].retainers)
    assert len(read_trace(tmp_path / "outer.bin").snapshots) == 4


def test_boundary_dropped_after_lock_timeout_gets_note(tmp_path):
    assert run_blocks(tmp_path, "mark_while_lock_is_held") == {"trace": ["kept"]}
    assert any("has no sample" in str(note) for note in read_trace(tmp_path / "trace.bin").get_records(Note))


def test_snapshot_every_does_not_diagnose_after_each_snapshot(tmp_path):
    run_blocks(tmp_path, "count_diagnoses")
    assert len(read_trace(tmp_path / "trace.bin").snapshots) == 32


def test_snapshot_every_applies_while_a_tracer_waits_for_growth(tmp_path):
    run_blocks(tmp_path, "stop_growing_while_traced")
    trace = read_trace(tmp_path / "trace.bin")
    boundary_indexes = {sample.index for sample in trace.samples if sample.boundary}
    assert boundary_indexes <= {snapshot.sample for snapshot in trace.snapshots}


def test_why_runs_without_an_allocation_tracer(tmp_path):
    assert run_blocks(tmp_path, "call_why_while_traced")["trace"]


def test_released_memory_causes_no_full_heap_snapshot(tmp_path):
    run_blocks(tmp_path, "clear_list_periodically")
    assert {snapshot.is_full_heap for snapshot in read_trace(tmp_path / "trace.bin").snapshots} == {False}


def test_adapter_error_loses_one_snapshot_only(tmp_path):
    job = run_program(tmp_path, "session_blocks.py", "fail_in_adapter")
    assert job.stderr.count(ERROR_WARNING) == 1
    assert list_snapshot_boundaries(read_trace(job.trace)) == ["start", "step 2", "step 3", "end"]


def test_repeated_block_rotates_previous_trace(tmp_path):
    assert run_blocks(tmp_path, "repeat_block") == {"repeated.1": ["first"], "repeated": ["second"]}


def test_block_in_another_thread_can_outlast_first_block(tmp_path):
    mark_names = run_blocks(tmp_path, "run_overlapping_blocks")
    assert mark_names["late"] == ["both", "alone"]
    assert mark_names["early"][:1] == ["both"]


def test_model_argument_may_be_any_object(tmp_path):
    assert run_blocks(tmp_path, "trace_non_models")["trace"] == []


def test_leak_warning_escapes_control_characters_and_keeps_accents(tmp_path):
    program = shutil.copy(PROGRAMS / "buffer_leak.py", tmp_path / "tâche\x1b[31m.py")
    stderr = run_program(tmp_path, program).stderr
    assert "tâche\\x1b[31m.py" in stderr.splitlines()[0]
    assert "\x1b" not in stderr
