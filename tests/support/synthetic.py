"""Synthetic reports and traces, and helpers that run the command line on them."""

import io
import json
import re
import shutil
import subprocess
import sys
import textwrap
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace
from support.jobs import EXPECTED_LINE_MARKER

from fitprobe.analysis.results import (
    Cause,
    Finding,
    FindingKind,
    Forecast,
    FreedBy,
    LedgerEntry,
    Point,
    Report,
    RetainerNode,
    TypeGrowth,
    Verdict,
)
from fitprobe.cli import main
from fitprobe.tracefile.edges import ANY_ITEM, Cycle, CycleLink, Edge, EdgeKind
from fitprobe.tracefile.fields import LibraryFile, Location
from fitprobe.tracefile.framing import MAGIC, PREAMBLE, VERSION, encode_frame
from fitprobe.tracefile.labels import ArgumentChange, ChangeKind, ContentKind, ContentLabel, NativeFrame
from fitprobe.tracefile.notes import Note, NoteCode
from fitprobe.tracefile.peak_records import AllocationFailure, Peak, Stage, Workload
from fitprobe.tracefile.schema import (
    Allocation,
    Buffer,
    Content,
    Coverage,
    Device,
    End,
    Function,
    InputCopy,
    LibraryState,
    MemoryCounter,
    MemoryKind,
    Model,
    ObjectRole,
    Retainer,
    RootKind,
    Sample,
    Snapshot,
    Start,
    StateKind,
    Versions,
    Window,
    Workers,
)
from fitprobe.tracefile.steps import (
    END_BOUNDARY,
    FIRST_MARK_ID,
    START_BOUNDARY,
    STEP_IDS,
    BoundaryKind,
    Step,
    StepDefinition,
    build_step_boundary,
)
from fitprobe.tracefile.writer import Writer
from fitprobe.units import GB, MB

FITPROBE = [sys.executable, "-m", "fitprobe"]
needs_graphviz = pytest.mark.skipif(shutil.which("dot") is None, reason="needs Graphviz")
ADVERSARIAL_TEXTS = [
    "[red]key[/red] [/] :smile:",
    "<script>alert(1)</script> &amp; </style><img src=x onerror=alert(1)>",
    "`one` ``two`` *three* _four_ __five__ [six](x) | seven ~~eight~~",
    "\"double\" 'single' back\\slash $x^$ %s {0}",
    "\x1b[2J\x1b]0;title\x07\x9b31m\r\n# heading\u202e",
    "- 学習率",
]
_LOCATION = Location("entraînement.py", 7, "train", "kept.append(x)")
_ROOT = Retainer(
    0,
    -1,
    Edge(EdgeKind.GLOBAL, "kept"),
    RootKind.USER,
    "list",
    1,
    MB,
    kinds={MemoryKind.ARRAY: MB},
    roles={ObjectRole.MODEL: 1},
)
_ARRAY_LABEL = ContentLabel(ContentKind.ARRAY, dtype="uint8", shape=(1000,))
_CYCLE = Cycle("Node", (CycleLink(Edge(EdgeKind.ATTRIBUTE, "children")), CycleLink(ANY_ITEM, "Node")))
EVERY_RECORD = [
    Start("train.py", 1, 0.0, 8 * GB, "cgroup", 7 * GB, "worker 1", "5f3a9c01", False, "~/project"),
    Sample(0, 0.5, START_BOUNDARY, {}, 500 * MB, rss=600 * MB, devices=(Device("GPU:0", MB, 2 * MB),)),
    Versions({"keras": "3.16.0"}),
    Snapshot(
        0, 0.1, 9, (("list", 1, 56),), (_ROOT, replace(_ROOT, id=1, parent=0, edge=ANY_ITEM, stored_at=_LOCATION))
    ),
    Snapshot(0, 0.1, 9, (), (replace(_ROOT, contents=(Content(_ARRAY_LABEL, 1, MB),), cycle=_CYCLE),), worker_pid=2),
    Window("memray", 0, (Allocation(_LOCATION, MB, 1, NativeFrame("libz", "inflateInit")),), MB),
    Function(
        0,
        1,
        "step",
        9,
        1,
        9,
        50 * MB,
        changing=(ArgumentChange("rate", ChangeKind.VALUE, "float"),),
        called_at=_LOCATION,
    ),
    Model(0, "sequential", MB, _LOCATION),
    InputCopy(0, "x", "float32 (9, 9)", 60 * MB, "fit", _LOCATION),
    Buffer(0, "shuffle", 100, MB, location=_LOCATION),
    Workers(0, _LOCATION),
    Note(NoteCode.NO_PROC),
    Coverage(("keras",), (MemoryCounter.MALLOC,)),
    StepDefinition(FIRST_MARK_ID, Step.MARK, "round"),
    Workload(0, _LOCATION, 32, MB, MB, 2 * MB, activation_bytes=9 * MB, parts=(("Conv (32, 8)", MB),), part_count=9),
    Peak(0, "host", 500 * MB, _LOCATION, Stage.BACKWARD),
    LibraryState(0, StateKind.MODEL_LOADS, LibraryFile("tensorflow", "2.15.1"), _LOCATION, True, 3, MB),
    AllocationFailure(0, "GPU:0", GB, _LOCATION, Stage.FORWARD),
    End("MemoryError", out_of_memory=True),
]


def build_step_counts(counts):
    """Return `Sample.steps` for the counts by `Step`."""
    return {STEP_IDS[step]: count for step, count in counts.items() if count}


def build_epoch_point(epoch, size_bytes):
    return Point(float(epoch), f"epoch {epoch}", size_bytes, BoundaryKind.STEP, "epoch", epoch)


def list_boundaries(trace):
    return [trace.format_boundary(sample.index) for sample in trace.samples if sample.boundary]


def encode_trace(records, version=VERSION):
    return PREAMBLE.pack(MAGIC, version, 0, 0) + b"".join(
        encode_frame(msgspec.msgpack.encode(record)) for record in records
    )


def build_finding(**overrides):
    finding = Finding(
        id="stored-weights:sweep.saved_weights[*]",
        cause=Cause.STORED_WEIGHTS,
        kind=FindingKind.GROWTH,
        title="Copies of model weights accumulate",
        bytes=100 * MB,
        bytes_per_step=10 * MB,
        step="epoch",
        retainer="sweep.saved_weights[*]",
        location=Location("sweep.py", 22, "run_round", "self.saved_weights.append(self.model.get_weights())"),
        remedy="get_weights() returns a full copy. Keep only the best round, or write each one to disk:\n"
        '    model.save_weights(f"round{i}.weights.h5")',
        evidence=("10 copies of the weights of model", "40 arrays; the largest is float32 (1280, 2048)"),
        freed_by=FreedBy(False, False, False, True),
        history=tuple((float(epoch), epoch * 10 * MB) for epoch in range(11)),
    )
    return replace(finding, **overrides)


def build_leaking_report(**overrides):
    report = Report(
        verdict=Verdict.LEAK,
        complete=True,
        summary="Memory grows steadily, by 10.0 MB per epoch.",
        script="sweep.py",
        versions={"python": "3.11.7", "tensorflow": "2.22.1", "keras": "3.16.0"},
        seconds=10.0,
        cost_seconds=0.4,
        step="epoch",
        steps=10,
        bytes_per_step=10 * MB,
        start_bytes=800 * MB,
        end_bytes=926 * MB,
        peak_bytes=926 * MB,
        growth_bytes=126 * MB,
        unexplained_bytes=6 * MB,
        steady_bytes=100 * MB,
        findings=(build_finding(),),
        ledger=(
            LedgerEntry("finding 1: stored-weights", 100 * MB),
            LedgerEntry("warm-up", 20 * MB),
            LedgerEntry("unexplained", 6 * MB),
        ),
        forecast=Forecast(4 * GB, "cgroup", "epoch", 317, 307.0, "out of memory near epoch 317, in about 5 min"),
        types=(TypeGrowth("numpy.ndarray", 40, 100 * MB), TypeGrowth("list", 10, 880)),
        retainers=(
            RetainerNode(0, "sweep", "Sweep", 1, 110 * MB, 100 * MB),
            RetainerNode(1, ".saved_weights", "list", 1, 100 * MB, 100 * MB),
            RetainerNode(2, "[*]", "list", 10, 100 * MB, 100 * MB),
            RetainerNode(1, ".model", "Sequential", 1, 10 * MB, 0),
        ),
        checked=("retracing", "eager tensors"),
        timeline=(
            Point(0.0, "start", 800 * MB, BoundaryKind.START),
            *(build_epoch_point(epoch, (826 + 10 * epoch) * MB) for epoch in range(1, 11)),
        ),
    )
    return replace(report, **overrides)


def build_healthy_report(**overrides):
    report = build_leaking_report(
        verdict=Verdict.CLEAN,
        summary="No steady growth after warm-up.",
        bytes_per_step=0,
        steady_bytes=0,
        end_bytes=826 * MB,
        peak_bytes=826 * MB,
        growth_bytes=26 * MB,
        findings=(),
        ledger=(LedgerEntry("warm-up", 20 * MB), LedgerEntry("unexplained", 6 * MB)),
        forecast=None,
        timeline=(
            Point(0.0, "start", 800 * MB, BoundaryKind.START),
            *(build_epoch_point(n, 826 * MB) for n in range(1, 11)),
        ),
    )
    return replace(report, **overrides)


def build_report_with_text(text):
    """Return a report in which every string that comes from the user's program is `text`."""
    location = Location(text, 1, text, text)
    finding = build_finding(title=text, retainer=text, also_held_by=(text,), location=location, evidence=(text,))
    return build_leaking_report(
        summary=text,
        script=text,
        worker=text,
        step=text,
        versions={text: text},
        findings=(replace(finding, step=text),),
        ledger=(LedgerEntry(text, MB),),
        types=(TypeGrowth(text, 1, MB),),
        retainers=(RetainerNode(0, text, text, 1, MB, MB), RetainerNode(1, text, text, 1, MB, MB)),
        notes=(text,),
        timeline=(Point(0.0, text, MB, BoundaryKind.STEP), Point(1.0, text, 2 * MB, BoundaryKind.STEP)),
    )


class Recording:
    """Writes the trace of a job that adds `leak` bytes to a list in each epoch of ten batches."""

    def __init__(
        self,
        path,
        *,
        leak=10 * MB,
        root_name="kept",
        line=7,
        worker="",
        snapshot_every=1,
        keras="3.16.0",
        started_at=0.0,
        run_id="",
        is_attached=False,
    ):
        self._writer = Writer(path, print)
        self._bytes_per_epoch, self._root_name, self._line_number, self._snapshot_every = (
            leak,
            root_name,
            line,
            snapshot_every,
        )
        self._epoch = self._sample_count = 0
        self.path = self._writer.path
        self._writer.write(
            Start("train.py", 1, started_at, 8 * GB, "cgroup", 7 * GB, worker, run_id, is_attached=is_attached)
        )
        self._writer.write(Versions({"keras": keras}))
        self._writer.write(Coverage(("keras",), (MemoryCounter.MALLOC,)))
        self._write_boundary(START_BOUNDARY)

    def train(self, epochs):
        for _ in range(epochs):
            self._epoch += 1
            self._write_boundary(build_step_boundary(Step.EPOCH, self._epoch))
        return self

    def finish(self):
        self._write_boundary(END_BOUNDARY)
        self._writer.write(End())
        self._writer.close()
        return self.path

    def _write_boundary(self, boundary):
        epoch, leaked_bytes = self._epoch, self._epoch * self._bytes_per_epoch
        steps = build_step_counts({Step.EPOCH: epoch, Step.BATCH: 10 * epoch})
        sample = Sample(
            self._sample_count,
            2.0 * epoch + 0.01 * (boundary == END_BOUNDARY),
            boundary,
            steps,
            500 * MB + leaked_bytes,
            malloc_used=300 * MB + leaked_bytes,
        )
        self._writer.write(sample)
        if self._snapshot_every and epoch % self._snapshot_every == 0:
            types = (("numpy.ndarray", epoch + 1, leaked_bytes + 20 * MB),)
            self._writer.write(Snapshot(self._sample_count, 0.1, 1000, types, self._build_retainers(leaked_bytes)))
        self._sample_count += 1

    def _build_retainers(self, leaked_bytes):
        data = Retainer(
            1,
            -1,
            Edge(EdgeKind.GLOBAL, "data"),
            RootKind.USER,
            "numpy.ndarray",
            1,
            20 * MB,
            kinds={MemoryKind.ARRAY: 20 * MB},
        )
        if not leaked_bytes:
            return (data,)
        location = Location("train.py", self._line_number, "train", "log.append(predictions)")
        contents = (Content(_ARRAY_LABEL, self._epoch, leaked_bytes),)
        shared_fields = {
            "bytes": leaked_bytes,
            "kinds": {MemoryKind.ARRAY: leaked_bytes},
            "contents": contents,
            "stored_at": location,
        }
        return (
            data,
            Retainer(2, -1, Edge(EdgeKind.GLOBAL, self._root_name), RootKind.USER, "list", 1, **shared_fields),
            Retainer(3, 1, ANY_ITEM, RootKind.USER, "numpy.ndarray", self._epoch, **shared_fields),
        )


def write_trace(path, epochs=10, **recording_options):
    return Recording(path, **recording_options).train(epochs).finish()


def run_command(*arguments):
    """Run the command line in this process, which is much faster than a subprocess."""
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
        exit_status = main([str(argument) for argument in arguments])
    return subprocess.CompletedProcess(arguments, exit_status, stdout.getvalue(), stderr.getvalue())


def get_json_report(*arguments):
    result = run_command(*arguments, "--format", "json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def get_usage_error(*arguments):
    """Return the single stderr line of a command that rejects `arguments` with exit status 2."""
    result = run_command(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    [line] = result.stderr.splitlines()
    return line


def run_process(arguments, directory, **options):
    return subprocess.run(arguments, cwd=directory, capture_output=True, text=True, timeout=300, **options)


def write_script(directory, source, name="job.py"):
    (directory / name).write_text(textwrap.dedent(source).lstrip())
    return name


def get_expected_location(program):
    """Return "name.py:N" for the line of `program` that has EXPECTED_LINE_MARKER."""
    lines = program.read_text().splitlines()
    [line_number] = [number for number, line in enumerate(lines, 1) if EXPECTED_LINE_MARKER in line]
    return f"{program.name}:{line_number}"


def read_documented_blocks(page, language):
    """Return the `language` code blocks of docs/`page`."""
    text = (Path(__file__).parents[2] / "docs" / page).read_text("utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def wait_until(predicate, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        assert time.monotonic() < deadline, f"predicate is still false after {timeout_seconds} s"
        time.sleep(0.02)
