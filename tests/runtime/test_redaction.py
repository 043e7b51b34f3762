"""Names, source lines and paths are stored without private values."""

import json
import os
import subprocess
import sys
import warnings

import pytest
from support.jobs import PROGRAMS

from fitprobe.report.formatting import shorten_path
from fitprobe.runtime.path_redaction import redact_path
from fitprobe.runtime.user_code import build_location

requires_pep_701 = pytest.mark.skipif(sys.version_info < (3, 12), reason="requires PEP 701 f-strings")
requires_pep_750 = pytest.mark.skipif(sys.version_info < (3, 14), reason="requires t-strings")


@pytest.mark.parametrize("source_kind", ["file", "command", "stdin"])
def test_snapshot_stores_only_names_in_source_code(source_kind, tmp_path):
    program = PROGRAMS / "private_names.py"
    source = program.read_text("utf-8")
    arguments = {"file": [program], "command": ["-c", source], "stdin": ["-"]}[source_kind]
    options = {"input": source.encode(), "env": os.environ | {"NAME": "jane_doe"}, "cwd": tmp_path}
    snapshot = json.loads(subprocess.check_output([sys.executable, *arguments], **options))
    assert "jane_doe" not in snapshot["text"]
    redacted = {"keyed[*]", "attributed[*]", "slotted[*]", "globals()[*]", "<module>.rows", "generator.<locals>.*"}
    named = {"données['trainLoss']", "données['val_trainLoss']", "handler.filters", "ordered.maps", "wrapper.data"}
    assert redacted | named <= set(snapshot["paths"])
    assert "<subclass of list>" in snapshot["text"]


@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
def test_worker_root_names_do_not_depend_on_start_method(start_method):
    output = subprocess.check_output([sys.executable, PROGRAMS / "worker_root_names.py", start_method])
    assert json.loads(output) == {"rebound": True, "rebound.rows": False, "rebound.rows[*]": False}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('keep(creds["swordfish"])', 'keep(creds["..."])'),
        ("rows.append({'loss': loss, 'Bearer x': 1})", "rows.append({'...': loss, '...': 1})"),
        ("f('it\\'s #1', b\"x\")  # 'why", "f('...', b\"...\")"),
        ("s = '''\nswordfish'''; keep(s)", "...'''; keep(s)"),
        ("s = '''é\r\nswordfish'''; keep(s)\r\n", "...'''; keep(s)"),
        ("s = 'sword\\\nfish'; keep(s)", "...'; keep(s)"),
        ("keep(f'{x:>{width}} swordfish \\{y}', z)", "keep(f'...', z)"),
        pytest.param("keep(f'{vault['swordfish']}', z)", "keep(f'...', z)", marks=requires_pep_701),
        pytest.param('keep(f"{\nindex\n}?token=swordfish", z)', '...", z)', marks=requires_pep_701),
        pytest.param("keep(t'{f'{x}'} swordfish')", "keep(t'...')", marks=requires_pep_750),
        ("keep(4111111111111111, 0xDEADBEEF0BAD, 5551234000, 48.85661234)", "keep(..., ..., ..., ...)"),
        ("keep(1_500_000_000, 3221225472, 1048577, 1e-9)", "keep(1_500_000_000, 3221225472, 1048577, 1e-9)"),
        ("keep('swordfish", ""),
        ("s = '''\nswordfish", ""),
        ("s = 'unterminated\nswordfish'", ""),
    ],
)
def test_source_line_is_quoted_without_literals(tmp_path, source, expected):
    (file := tmp_path / "job.py").write_bytes(source.encode())
    with warnings.catch_warnings(action="error"):
        assert build_location(str(file), len(source.splitlines())).source == expected


def test_source_line_is_decoded_by_its_coding_declaration(tmp_path):
    (file := tmp_path / "job.py").write_bytes("# coding: latin-1\nclé = 'été'\nkeep('".encode("latin-1"))
    assert build_location(str(file), 2).source == "clé = '...'"


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/home/ada/project/train.py", "~/project/train.py"),
        ("/home/ada/.venv/site-packages/lib/io.py", "~/.venv/site-packages/lib/io.py"),
        ("/scratch/ada/runs-ada/adapter/train.py", "/scratch/${USER}/runs-${USER}/adapter/train.py"),
        ("/home/adam/train.py", "/home/*/train.py"),
        ("/srv/train.py", "/srv/train.py"),
    ],
)
def test_path_is_stored_without_home_directory_or_user_name(monkeypatch, path, expected):
    monkeypatch.setattr(os, "environ", {"HOME": "/home/ada"})
    assert redact_path(path) == redact_path(expected) == build_location(path, 1).file == expected


def test_report_shows_path_relative_to_working_directory(monkeypatch, tmp_path):
    (project_directory := tmp_path / "project").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(project_directory)
    assert [shorten_path("~/project/src/train.py"), shorten_path("~/other.py")] == ["src/train.py", "~/other.py"]
