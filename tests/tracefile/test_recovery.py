"""The reader resumes after a corrupt frame, and keeps each record with its sample."""

import zlib

import pytest
from msgspec.structs import replace
from support.synthetic import EVERY_RECORD, encode_trace, get_json_report, list_boundaries, run_command, write_trace

from fitprobe.tracefile import framing
from fitprobe.tracefile.framing import FRAME, iterate_frames
from fitprobe.tracefile.reader import iterate_records, parse_trace
from fitprobe.tracefile.schema import InputCopy, Model, Sample
from fitprobe.tracefile.steps import FIRST_MARK_ID, STEP_IDS, Boundary, BoundaryKind, Step, StepDefinition
from fitprobe.units import MB

START, SAMPLE = EVERY_RECORD[:2]


def corrupt_records(data, should_corrupt):
    changed = bytearray(data)
    for frame, record in zip(iterate_frames(data), iterate_records(data), strict=True):
        changed[frame.offset + FRAME.size] ^= should_corrupt(record)
    return bytes(changed)


def corrupt_samples(data, *indexes):
    return corrupt_records(data, lambda record: isinstance(record, Sample) and record.index in indexes)


def test_snapshots_stay_with_their_samples_after_lost_samples(tmp_path):
    trace = parse_trace(corrupt_samples(write_trace(tmp_path / "trace.bin", epochs=6).read_bytes(), 2, 4))
    assert list_boundaries(trace) == ["start", "epoch 1", "epoch 3", "epoch 5", "epoch 6", "end"]
    assert [snapshot.sample for snapshot in trace.snapshots] == list(range(6))
    assert [snapshot.retainers[-1].count for snapshot in trace.snapshots[1:]] == [1, 3, 5, 6, 6]
    assert trace.corruption.endswith("and at 1 later offset; the damaged records were skipped.")


def test_other_records_of_a_lost_sample_move_to_the_previous_sample():
    samples = [replace(SAMPLE, index=index) for index in range(4)]
    model, copy = Model(1, "model", MB), InputCopy(3, "x", "", MB, "fit", released=3)
    trace = parse_trace(corrupt_samples(encode_trace([START, *samples[:2], model, *samples[2:], copy]), 1))
    assert trace.records == [replace(model, sample=0), replace(copy, sample=2, released=2)]


def test_leak_after_a_corrupt_frame_fails_the_limit(tmp_path):
    file = write_trace(tmp_path / "trace.bin")
    file.write_bytes(corrupt_samples(file.read_bytes(), 1))
    report = get_json_report("report", file)
    assert (report["verdict"], report["complete"], report["bytes_per_step"]) == ("leak", True, 10 * MB)
    assert run_command("report", file, "--fail-over", "1MB/epoch").returncode == 1


def test_damaged_trace_of_a_healthy_job_does_not_pass_the_limit(tmp_path):
    file = write_trace(tmp_path / "trace.bin", leak=0)
    assert run_command("report", file, "--fail-over", "1MB/epoch").returncode == 0
    file.write_bytes(corrupt_samples(file.read_bytes(), 1))
    assert run_command("report", file, "--fail-over", "1MB/epoch").returncode == 2


@pytest.mark.parametrize(
    "damage", [b"\x01", bytes(4096), FRAME.pack(2**20, 0) + b"\x95"], ids=["byte", "zeros", "partial frame"]
)
def test_records_after_inserted_bytes_are_read(damage):
    data, offset = encode_trace(EVERY_RECORD), len(encode_trace(EVERY_RECORD[:3]))
    trace = parse_trace(data[:offset] + damage + data[offset:])
    assert trace.records == EVERY_RECORD[2:] and f"corrupt at byte {offset}" in trace.corruption


def test_mark_with_a_lost_definition_is_still_counted():
    definition = StepDefinition(FIRST_MARK_ID, Step.MARK, "round")
    steps = {STEP_IDS[Step.MARK]: 1, definition.id: 1}
    sample = replace(SAMPLE, index=1, boundary=Boundary(BoundaryKind.STEP, definition.id, 1), steps=steps)
    data = encode_trace([START, SAMPLE, definition, sample])
    assert list_boundaries(parse_trace(data)) == ["start", "round 1"]
    assert list_boundaries(parse_trace(corrupt_records(data, lambda record: record == definition))) == [
        "start",
        "mark 1",
    ]


def test_search_through_false_frame_headers_checksums_a_bounded_number_of_bytes(monkeypatch):
    false_header = FRAME.pack(9 * 10_000 + 1, 0) + b"\x95"  # each is followed by another, 10,001 headers later
    data, lengths, compute_checksum = encode_trace([START, SAMPLE]) + false_header * 20_000, [], zlib.crc32
    monkeypatch.setattr(zlib, "crc32", lambda payload: lengths.append(len(payload)) or compute_checksum(payload))
    assert "is corrupt" in parse_trace(data).corruption
    assert len(data) < sum(lengths) <= (framing.MAX_SEARCH_COST_RATIO + 1) * len(data)
