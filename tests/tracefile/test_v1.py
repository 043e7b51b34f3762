"""The migration from format 1 loses nothing: each typed field formats to the text that the trace had."""

from pathlib import Path

import msgspec
import pytest
from support.synthetic import encode_trace, list_boundaries

from fitprobe.tracefile import v1, v1_text
from fitprobe.tracefile.edges import ANY_ITEM, Cycle, CycleLink, Edge, EdgeKind
from fitprobe.tracefile.framing import iterate_frames
from fitprobe.tracefile.labels import CTYPES_FRAME, ArgumentChange, ContentKind, ContentLabel, NativeFrame
from fitprobe.tracefile.notes import Note
from fitprobe.tracefile.reader import parse_trace
from fitprobe.tracefile.schema import Allocation, Coverage, MemoryCounter, Retainer, RootKind, Sample, Start
from fitprobe.tracefile.steps import Step, StepDefinition, build_step_boundary

TRACES_DIRECTORY = Path(__file__).parents[1] / "traces"
START = [0, "train.py", 1, 0.0, 8, "cgroup", 7, ""]
LATER_FIELDS = {
    Sample: ("index", "rss", "cpu_seconds", "copied_bytes"),
    Retainer: ("defined_in", "type_package"),
    Allocation: ("library",),
}


def build_sample(boundary, mark_count=0, epoch_count=0):
    return v1.SampleV1(0.0, boundary, (mark_count, 0, epoch_count, *[0] * 9), 1)


def parse_records(*records):
    return parse_trace(encode_trace([START, *records], version=1))


def format_as_version_1(trace, record):
    """Return the fields of a current `record`, with each struct that replaced a string as text."""
    if isinstance(record, Edge | ContentLabel | Cycle | NativeFrame):
        return str(record)
    if isinstance(record, ArgumentChange):
        return [record.argument, record.description]
    if isinstance(record, tuple):
        return [format_as_version_1(trace, item) for item in record]
    if not isinstance(record, msgspec.Struct):
        return record
    fields = msgspec.structs.asdict(record)
    if isinstance(record, Sample):
        fields |= {
            "boundary": trace.format_boundary(record.index),
            "steps": tuple(record.steps.get(step_id, 0) for step_id in range(12)),
        }
    fields = {name: value for name, value in fields.items() if name not in LATER_FIELDS.get(type(record), ())}
    if "skip_reason" in fields:
        fields["skip_reason"] = record.is_incomplete
    fields |= {name: fields[name] or "" for name in ("cycle", "native_frame") if name in fields}
    return format_as_version_1(trace, tuple(fields.values()))


@pytest.mark.parametrize(
    "file", [TRACES_DIRECTORY / "v1.bin", *sorted(TRACES_DIRECTORY.glob("corpus/*.bin"))], ids=lambda file: file.stem
)
def test_recorded_trace_migrates_without_loss(file):
    data = file.read_bytes()
    old_records = [v1.decoder.decode(frame.payload) for frame in iterate_frames(data)]
    trace = parse_trace(data)
    new_records = [record for record in trace.records if not isinstance(record, Coverage | StepDefinition)]
    old_records.sort(key=lambda record: not isinstance(record, Start | v1.SampleV1))
    assert trace.corruption == ""
    assert format_as_version_1(trace, (trace.start, *trace.samples, *new_records)) == format_as_version_1(
        trace, tuple(old_records)
    )


@pytest.mark.parametrize(
    ("text", "origin", "expected"),
    [
        ("kept", RootKind.USER, Edge(EdgeKind.GLOBAL, "kept")),
        ("data.io.kept", RootKind.USER, Edge(EdgeKind.GLOBAL, "kept", module="data.io")),
        ("<module>.globals()[*]", RootKind.USER, Edge(EdgeKind.GLOBAL, module="<module>")),
        ("_3", RootKind.LIBRARY, Edge(EdgeKind.GLOBAL, "_3")),
        ("<lambda>() local rows", RootKind.USER, Edge(EdgeKind.LOCAL, "rows", "<lambda>")),
        ("matplotlib.cm", RootKind.LIBRARY, Edge(EdgeKind.MODULE, "matplotlib.cm")),
        ("<Clips>", RootKind.USER, Edge(EdgeKind.WORKER_OBJECT, "Clips")),
        ("<library> type", RootKind.LIBRARY, Edge(EdgeKind.LIBRARY_OBJECT, "type")),
        ("<held by native code> dict", RootKind.NATIVE, Edge(EdgeKind.NATIVE_OBJECT, "dict")),
        ("<garbage> Scene", RootKind.GARBAGE, Edge(EdgeKind.GARBAGE, "Scene")),
    ],
)
def test_root_edge_is_parsed(text, origin, expected):
    assert (v1_text.parse_root_edge(text, origin), str(expected)) == (expected, text)


@pytest.mark.parametrize(
    ("parse_text", "text", "expected"),
    [
        (v1_text.parse_edge, "[*]", ANY_ITEM),
        (v1_text.parse_edge, "['loss']", Edge(EdgeKind.KEY, "loss")),
        (v1_text.parse_edge, ".next...", Edge(EdgeKind.ATTRIBUTE, "next", is_chain=True)),
        (v1_text.parse_edge, ".<cache>", Edge(EdgeKind.CACHE)),
        (v1_text.parse_edge, ".<closure>.rows", Edge(EdgeKind.CLOSURE_VARIABLE, "rows")),
        (v1_text.parse_edge, ".<locals>.error", Edge(EdgeKind.FRAME_VARIABLE, "error")),
        (v1_text.parse_edge, ".<<subclass of list>>", Edge(EdgeKind.INTERNAL, "<subclass of list>")),
        (v1_text.parse_edge, ".<...>", Edge(EdgeKind.OMITTED)),
        (
            v1_text.parse_cycle,
            "Scene.regions[*] -> Region.scene -> Scene",
            Cycle(
                "Scene",
                (
                    CycleLink(Edge(EdgeKind.ATTRIBUTE, "regions")),
                    CycleLink(ANY_ITEM, "Region"),
                    CycleLink(Edge(EdgeKind.ATTRIBUTE, "scene"), "Scene"),
                ),
            ),
        ),
        (v1_text.parse_content_label, "dict", ContentLabel(ContentKind.OBJECT, "dict")),
        (v1_text.parse_content_label, "graph of step", ContentLabel(ContentKind.GRAPH, "step")),
        (v1_text.parse_content_label, "uint8 (9,) array", ContentLabel(ContentKind.ARRAY, "", "uint8", (9,))),
        (v1_text.parse_content_label, "RGB 64x48 image", ContentLabel(ContentKind.IMAGE, "", "RGB", (64, 48))),
        (
            v1_text.parse_content_label,
            "int64 () variable on CPU:0",
            ContentLabel(ContentKind.VARIABLE, "", "int64", (), "CPU:0"),
        ),
        (
            v1_text.parse_content_label,
            "float32 (2, 3) tensor on GPU:1, a view of a larger one",
            ContentLabel(ContentKind.TENSOR_VIEW, "", "float32", (2, 3), "GPU:1"),
        ),
        (
            v1_text.parse_content_label,
            "float32 (2, 3) tensor on CPU:0 in an autograd graph",
            ContentLabel(ContentKind.ACTIVATION, "", "float32", (2, 3), "CPU:0"),
        ),
        (v1_text.parse_native_frame, "TensorFlow's MatMulOp", NativeFrame(op="MatMulOp")),
        (v1_text.parse_native_frame, "a C function called through ctypes", CTYPES_FRAME),
        (v1_text.parse_native_frame, "list_resize in listobject.c", NativeFrame("listobject.c", "list_resize")),
    ],
)
def test_text_is_parsed(parse_text, text, expected):
    assert (parse_text(text), str(expected)) == (expected, text)


def test_marks_get_a_definition_and_a_count_for_each_name():
    boundaries = ["start", "train 7", "train 8", "epoch 1", "train 9"]  # a nested block, with a mark called "epoch"
    trace = parse_records(*(build_sample(text, count) for count, text in enumerate(boundaries)))
    counts = {
        definition.name: trace.samples[-1].steps[definition.id] for definition in trace.get_records(StepDefinition)
    }
    assert (list_boundaries(trace), counts) == (boundaries, {"train": 3, "epoch": 1})


def test_epoch_after_an_unsampled_mark_is_not_a_mark():
    trace = parse_records(build_sample("start"), build_sample("epoch 1", mark_count=1, epoch_count=1))
    assert trace.samples[-1].boundary == build_step_boundary(Step.EPOCH, 1)


def test_note_and_incomplete_snapshot_are_kept():
    snapshot = v1.SnapshotV1(0, 0.0, 0, (), (), is_incomplete=True)
    trace = parse_records(build_sample("start"), v1.NoteV1("There is no {proc}."), snapshot)
    assert (str(trace.get_records(Note)[0]), trace.snapshots[0].is_incomplete) == ("There is no {proc}.", True)


def test_coverage_is_derived_from_versions_and_samples():
    trace = parse_trace((TRACES_DIRECTORY / "v1.bin").read_bytes())
    assert trace.coverage == Coverage(("tensorflow", "keras"), (MemoryCounter.MALLOC,))


def test_reading_ends_at_a_corrupt_sample_and_continues_after_a_corrupt_snapshot():
    trace = parse_records(build_sample("start"), [3, "invalid"], build_sample("fit 1 begin"), [2], build_sample("end"))
    assert list_boundaries(trace) == ["start", "fit 1 begin"] and "is corrupt" in trace.corruption
