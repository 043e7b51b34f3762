"""The buffers of tf.data are recorded with the size of their elements, or with none where it is unknown."""

from pathlib import Path

import pytest
from support.jobs import PROGRAMS, run_program

from fitprobe.tracefile.reader import read_trace
from fitprobe.tracefile.schema import Buffer

pytestmark = pytest.mark.requires("tensorflow")


def test_each_buffer_is_recorded_at_its_line(tmp_path):
    job = run_program(tmp_path, "tf_buffers.py")
    lines = Path(PROGRAMS, "tf_buffers.py").read_text().splitlines()
    buffers = {
        lines[buffer.location.line - 1].rpartition("# ")[2]: (
            buffer.stage,
            buffer.elements,
            buffer.element_bytes,
            buffer.endless,
        )
        for buffer in read_trace(job.trace).get_records(Buffer)
    }
    assert buffers == {
        "autotuned": ("prefetch", 0, 2_000_000, False),
        "fixed": ("prefetch", 2, 2_000_000, False),
        "rebatched": ("shuffle", 100, 24_000, False),
        "unbatched": ("shuffle", 500, 0, False),
        "distributed": ("cache", 0, 32_000, True),
    }
