from pathlib import Path

import pytest
from support.synthetic import (
    ADVERSARIAL_TEXTS,
    EVERY_RECORD,
    encode_trace,
    get_json_report,
    get_usage_error,
    run_command,
    write_trace,
)

from fitprobe.runtime.messages import escape_control_characters
from fitprobe.tracefile.edges import Edge, EdgeKind
from fitprobe.tracefile.labels import ContentKind, ContentLabel
from fitprobe.tracefile.schema import Content, Retainer, RootKind, Snapshot
from fitprobe.units import MB


@pytest.fixture
def trace(tmp_path):
    return write_trace(tmp_path / "trace.bin", root_name="sweep.kept")


@pytest.mark.parametrize(
    ("name", "retainers"),
    [
        ("ndarray", ["sweep.kept[*]", "data"]),
        ("numpy.ndarray", ["sweep.kept[*]", "data"]),
        ("kept", ["sweep.kept"]),
        ("sweep.kept[*]", ["sweep.kept[*]"]),
        ("uint8", ["sweep.kept[*]"]),
    ],
)
def test_lookup_returns_paths_largest_first(trace, name, retainers):
    matches = get_json_report("why", trace, name)["holders"]
    assert [match["retainer"] for match in matches] == retainers
    assert matches[0]["path"][-1]["bytes"] == 100 * MB


def test_output_has_contents_and_location(trace):
    output = run_command("why", trace, "kept").stdout
    assert "10 x uint8 (1000,) array" in output and "train.py:7 in train" in output


def write_snapshot_trace(directory, *retainers, **snapshot_fields):
    (directory / "trace.bin").write_bytes(
        encode_trace([*EVERY_RECORD[:2], Snapshot(0, 0.0, 0, (), retainers, **snapshot_fields)])
    )
    return directory / "trace.bin"


def test_worker_retainer_is_found_by_its_report_text(tmp_path):
    trace = write_snapshot_trace(
        tmp_path, Retainer(0, -1, Edge(EdgeKind.GLOBAL, "decoded"), RootKind.USER, "dict", 1, MB), worker_pid=77
    )
    assert "in worker process 77" in run_command("why", trace, "decoded in each worker").stdout


def test_callback_attribute_is_found_by_class_name():
    trace = Path(__file__).parents[1] / "traces" / "v1.bin"
    [match] = get_json_report("why", trace, "WorstCases.errors[*]")["holders"]
    assert match["retainer"] == "main() local worst.errors[*]"


def test_type_is_found_in_contents_and_as_retainer_type(tmp_path):
    trace = write_snapshot_trace(
        tmp_path,
        Retainer(0, -1, Edge(EdgeKind.GLOBAL, "graph"), RootKind.USER, "FuncGraph", 1, MB),
        Retainer(
            1,
            -1,
            Edge(EdgeKind.GLOBAL, "step"),
            RootKind.USER,
            "Function",
            1,
            9 * MB,
            contents=(Content(ContentLabel(ContentKind.GRAPH, "step"), 9, 9 * MB),),
        ),
    )
    assert [match["retainer"] for match in get_json_report("why", trace, "FuncGraph")["holders"]] == ["step", "graph"]


def test_picture_option_writes_graph_and_rejects_invalid_paths(trace):
    assert run_command("why", trace, "ndarray", "--picture", trace.with_name("why.dot")).returncode == 0
    assert "sweep.kept" in trace.with_name("why.dot").read_text()
    assert ".dot, .svg or .png" in get_usage_error("why", trace, "ndarray", "--picture", trace.with_name("why.gif"))
    assert "cannot write" in get_usage_error("why", trace, "ndarray", "--picture", trace.parent / "absent" / "why.dot")


def test_unknown_name_error_has_suggestion(trace):
    assert "try kept" in get_usage_error("why", trace, "keept")


def test_trace_without_snapshots_error_names_snapshot_every(tmp_path):
    assert "snapshot_every=1" in get_usage_error(
        "why", write_trace(tmp_path / "trace.bin", snapshot_every=None), "list"
    )


@pytest.mark.parametrize("text", ADVERSARIAL_TEXTS)
def test_adversarial_name_is_found_and_escaped(tmp_path, text):
    output = run_command("why", write_trace(tmp_path / "trace.bin", root_name=text), "--", text).stdout
    assert "".join(escape_control_characters(text).split()) in "".join(output.split())
