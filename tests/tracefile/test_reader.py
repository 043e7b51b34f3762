"""Writing a trace and reading it back: complete, truncated or corrupt."""

from pathlib import Path
from typing import get_args

import msgspec
import pytest
from msgspec.structs import replace
from support.synthetic import (
    EVERY_RECORD,
    Recording,
    encode_trace,
    get_json_report,
    get_usage_error,
    run_command,
    write_trace,
)

from fitprobe.tracefile import downsampling, reader
from fitprobe.tracefile.edges import Edge, EdgeKind
from fitprobe.tracefile.framing import CLOSED, FRAME, MAGIC, PREAMBLE, VERSION, encode_frame
from fitprobe.tracefile.labels import ContentLabel
from fitprobe.tracefile.notes import Note, NoteCode
from fitprobe.tracefile.reader import TraceError, iterate_records, parse_trace, read_trace
from fitprobe.tracefile.schema import AnyRecord, Content, Model, Retainer, RootKind, Sample, Snapshot
from fitprobe.tracefile.steps import StepDefinition
from fitprobe.tracefile.writer import Writer
from fitprobe.units import MB

TRACES_DIRECTORY = Path(__file__).parents[1] / "traces"
START, SAMPLE, *OTHER_RECORDS = EVERY_RECORD


def build_retainer(retainer_id, parent, name="x"):
    return Retainer(retainer_id, parent, Edge(EdgeKind.ATTRIBUTE, name), RootKind.USER, "list", 1, MB)


def test_every_record_type_round_trips(tmp_path):
    assert set(map(type, EVERY_RECORD)) == set(get_args(AnyRecord))
    writer = Writer(tmp_path / "trace.bin", pytest.fail)
    for record in EVERY_RECORD:
        writer.write(record)
    writer.close()
    trace = read_trace(writer.path)
    assert (trace.start, trace.samples, trace.records, trace.corruption) == (START, [SAMPLE], OTHER_RECORDS, "")


def test_record_is_readable_immediately_after_write(tmp_path):
    job = Recording(tmp_path / "trace.bin").train(3)
    trace = read_trace(job.path)
    assert (trace.format_boundary(-1), trace.running) == ("epoch 3", True)
    assert not read_trace(job.finish()).running


def test_truncated_trace_is_read_up_to_last_complete_record():
    data = encode_trace(EVERY_RECORD)
    end_offsets = [len(encode_trace(EVERY_RECORD[:count])) for count in range(1, len(EVERY_RECORD) + 1)]
    for length in range(len(data) + 1):
        complete_count = sum(end <= length for end in end_offsets)
        if complete_count < 2:
            with pytest.raises(TraceError, match=r"empty|truncated"):
                parse_trace(data[:length])
        else:
            trace = parse_trace(data[:length])
            assert trace.records == OTHER_RECORDS[: complete_count - 2]
            assert ("truncated" in trace.corruption) == (length not in end_offsets)


def test_corrupt_byte_is_detected_and_all_other_records_are_kept():
    data = encode_trace(EVERY_RECORD)
    for complete_count in range(2, len(EVERY_RECORD)):
        begin, end = (len(encode_trace(EVERY_RECORD[:count])) for count in (complete_count, complete_count + 1))
        for offset in range(begin, end):
            trace = parse_trace(data[:offset] + bytes([data[offset] ^ 0x10]) + data[offset + 1 :])
            assert trace.records == OTHER_RECORDS[: complete_count - 2] + OTHER_RECORDS[complete_count - 1 :]
            assert f"at byte {begin:,}" in trace.corruption


def test_trailing_zeros_after_power_failure_are_reported_as_corruption():
    assert "is corrupt" in parse_trace(encode_trace(EVERY_RECORD) + bytes(4096)).corruption


def test_partial_record_of_running_job_is_not_corruption():
    assert parse_trace(encode_trace(EVERY_RECORD[:4])[:-3], running=True).corruption == ""


def test_report_of_truncated_trace_has_finding_and_note(tmp_path):
    data = write_trace(tmp_path / "complete.bin").read_bytes()
    (tmp_path / "truncated.bin").write_bytes(data[: len(data) * 3 // 4] + CLOSED)
    report = get_json_report("report", tmp_path / "truncated.bin")
    assert (report["findings"][0]["retainer"], report["complete"]) == ("kept[*]", False)
    assert "it was read up to that offset" in report["notes"][0]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"\x80\x04\x95 a pickle", "not a fitprobe trace"),
        (MAGIC[:5], "truncated"),
        (encode_trace([]), "before its first sample"),
        (encode_trace([SAMPLE]), "before its first sample"),
        (PREAMBLE.pack(MAGIC, VERSION + 1, 0, 0) + bytes(100), "upgrade fitprobe"),
    ],
    ids=["missing", "empty", "foreign", "part of a preamble", "no record", "no start", "newer"],
)
def test_unreadable_file_produces_one_line_and_status_2(tmp_path, content, reason):
    file = tmp_path / "bad.bin"
    if content is not None:
        file.write_bytes(content)
    line = get_usage_error("report", file)
    assert reason in line and "bad.bin" in line


def test_file_over_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_TRACE_BYTES", 1000)
    assert "larger than the 1.0 kB" in get_usage_error("report", write_trace(tmp_path / "trace.bin"))


@pytest.mark.parametrize(
    "retainers",
    [
        [build_retainer(0, 0)],
        [build_retainer(0, -2)],
        [build_retainer(0, -1), build_retainer(0, 0)],
        [build_retainer(index, index - 1) for index in range(200)],
        [build_retainer(index, -1) for index in range(5000)],
        [build_retainer(0, -1, "x" * 100_000), *(build_retainer(index, 0) for index in range(1, 1000))],
    ],
    ids=["its own parent", "no such parent", "one id twice", "too deep", "too many", "paths too long"],
)
def test_invalid_snapshot_is_skipped(retainers):
    trace = parse_trace(
        encode_trace([START, SAMPLE, Snapshot(0, 0.0, 0, (), tuple(retainers)), Note(NoteCode.NO_PROC)])
    )
    assert trace.records == [Note(NoteCode.NO_PROC)] and "skipped" in trace.corruption


@pytest.mark.parametrize("record", [Model(1, "of a later sample", 0), replace(SAMPLE, index=1, resident=-1), SAMPLE])
def test_invalid_value_with_valid_checksum_is_corruption(record):
    assert "is corrupt" in parse_trace(encode_trace([START, SAMPLE, record])).corruption


def test_parse_reports_truncation_when_frame_length_exceeds_file_size():
    assert "truncated" in parse_trace(encode_trace([START, SAMPLE]) + FRAME.pack(2**32 - 1, 0)).corruption


def test_unknown_trailing_field_is_ignored():
    extended_payloads = (msgspec.msgpack.encode([*msgspec.to_builtins(record), "new"]) for record in EVERY_RECORD)
    assert parse_trace(encode_trace([]) + b"".join(map(encode_frame, extended_payloads))).records == OTHER_RECORDS


def test_record_with_unknown_tag_is_skipped_without_corruption():
    trace = parse_trace(encode_trace([START, SAMPLE, [99, "a later record", 1], *OTHER_RECORDS]))
    assert (trace.records, trace.corruption) == (OTHER_RECORDS, "")


def test_unknown_enumeration_values_leave_the_diagnosis_unchanged(tmp_path):
    def extend_record(record):
        if isinstance(record, Sample):
            return replace(record, steps=record.steps | {20: record.index})
        if isinstance(record, Snapshot):
            content = Content(ContentLabel(99, "a later content"), 1, 1)
            retainer = Retainer(99, -1, Edge(99, "later"), "a later root", "list", 1, 1, False, "a later role")
            retainer = replace(retainer, kinds={"a later kind": 1}, contents=(content,))
            return replace(record, retainers=(*record.retainers, retainer))
        return record

    original = write_trace(tmp_path / "original.bin")
    *records, end = map(extend_record, iterate_records(original.read_bytes()))
    later_records = [StepDefinition(20, "request", phase="serving"), Note("a later code", ("7",))]
    (tmp_path / "later.bin").write_bytes(encode_trace([*records, *later_records, end]))
    report = get_json_report("report", tmp_path / "later.bin")
    assert report["findings"] == get_json_report("report", original)["findings"] != []
    assert report["notes"] == ["Note from the recording: a later code, 7."]


def test_every_format_version_has_recorded_trace():
    assert {file.name for file in TRACES_DIRECTORY.glob("*.bin")} == {
        f"v{number}.bin" for number in range(1, VERSION + 1)
    }


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_recorded_trace_is_read_completely_and_reports_its_leak(version):
    file = TRACES_DIRECTORY / f"v{version}.bin"
    assert PREAMBLE.unpack_from(file.read_bytes())[1] == version
    report = get_json_report("report", file)
    assert (report["verdict"], report["complete"], read_trace(file).corruption) == ("leak", True, "")
    [finding] = report["findings"]
    assert (finding["cause"], finding["retainer"]) == ("python-objects", "main() local worst.errors[*]")
    assert finding["location"]["file"].endswith("python_objects.py") and ".append(" in finding["location"]["source"]
    assert finding["bytes"] == pytest.approx(160 * MB, rel=0.05)


@pytest.fixture
def downsampled_trace(tmp_path, monkeypatch):
    monkeypatch.setattr(downsampling, "MAX_SNAPSHOTS", 20)
    return write_trace(tmp_path / "trace.bin", epochs=300, leak=MB)


def test_snapshots_are_downsampled_with_note(downsampled_trace):
    assert 20 <= len(read_trace(downsampled_trace).snapshots) <= 23
    report = get_json_report("report", downsampled_trace)
    assert (report["findings"][0]["bytes"], report["findings"][0]["bytes_per_step"]) == (300 * MB, MB)
    assert "Of 302 snapshots, about 20 were read" in report["notes"][0]


def test_range_selects_snapshots_omitted_by_downsampling(downsampled_trace):
    output = run_command("report", downsampled_trace, "--from", "epoch 101", "--to", "epoch 102").stdout
    assert "epoch 101 to epoch 102\n   +1.0 MB  kept[*]" in output
    assert "snapshots" not in output
