import sys

import humanize
import pytest
from support.synthetic import run_process

from fitprobe.units import MB, format_bytes


@pytest.mark.parametrize(
    ("size_bytes", "expected"),
    [
        (0, "0 B"),
        (1, "1 B"),
        (999.4, "999 B"),
        (999.6, "1.0 kB"),
        (8_040_000, "8.0 MB"),
        (9_940_000, "9.9 MB"),
        (9_960_000, "10.0 MB"),
        (99_940_000, "99.9 MB"),
        (99_960_000, "100 MB"),
        (160_400_000, "160 MB"),
        (999_400_000, "999 MB"),
        (999_600_000, "1.0 GB"),
        (-25_300_000_000, "-25.3 GB"),
        (2e12, "2.0 TB"),
    ],
)
def test_format_bytes_rounds_to_three_digits_and_one_decimal_place(size_bytes, expected):
    assert format_bytes(size_bytes) == expected


def test_format_bytes_ignores_active_humanize_locale():
    humanize.activate("fr_FR")
    try:
        assert format_bytes(1.5 * MB, signed=True) == "+1.5 MB"
    finally:
        humanize.deactivate()


def test_session_import_does_not_load_formatting_libraries(tmp_path):
    command = [sys.executable, "-c", "import sys, fitprobe.session; print(*sys.modules)"]
    modules = set(run_process(command, tmp_path, check=True).stdout.split())
    assert "fitprobe.units" in modules and not {"humanize", "jinja2"} & modules
