"""Replays recorded traces of the project's own programs. The expected results are model-labelled."""

import json
from pathlib import Path

import pytest

from fitprobe.cli import main

CORPUS = Path(__file__).parent / "traces" / "corpus"
EXPECTED_RESULTS = json.loads((CORPUS / "expected.json").read_text())


def test_every_trace_has_an_expected_result():
    assert {path.stem for path in CORPUS.glob("*.bin")} == set(EXPECTED_RESULTS)


@pytest.mark.parametrize("name", EXPECTED_RESULTS)
def test_report_has_expected_verdict_and_first_finding(name, capsys):
    assert main(["report", str(CORPUS / f"{name}.bin"), "--format", "json"]) == 0
    report, expected = json.loads(capsys.readouterr().out), EXPECTED_RESULTS[name]
    findings = [
        {
            "cause": finding["cause"],
            "retainer": finding["retainer"],
            "line": finding["location"]["line"],
            "megabytes": pytest.approx(finding["bytes"] / 1e6, rel=0.1),
        }
        for finding in report["findings"][:1]
    ]
    assert {"verdict": report["verdict"], "finding": findings[0] if findings else None} == expected
