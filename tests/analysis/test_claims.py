"""No byte is in two findings, whatever the rules claim."""

import pytest
from support.synthetic_traces import Container, diagnose_synthetic_job

from fitprobe import diagnosis
from fitprobe.rules import RULES
from fitprobe.tracefile.schema import RootKind
from fitprobe.units import MB


@pytest.mark.parametrize(
    "job", [{"containers": [Container("kept", 10 * MB)]}, {"containers": [], "native": lambda epoch: 10 * MB * epoch}]
)
def test_repeated_claim_is_granted_once(job, monkeypatch):
    def repeat_claims(rule):
        return lambda context: (claim for claim in rule(context) for _ in range(2))

    monkeypatch.setattr(diagnosis, "RULES", tuple(map(repeat_claims, RULES)))
    report = diagnose_synthetic_job(*job["containers"], native=job.get("native", lambda epoch: 0))
    assert [finding.bytes for finding in report.findings] == [pytest.approx(200 * MB, rel=0.1)]


def test_library_root_of_partial_snapshot_is_not_also_native():
    report = diagnose_synthetic_job(Container("kept", 10 * MB, origin=RootKind.LIBRARY), is_full_heap=False)
    assert [finding.retainer for finding in report.findings] == ["kept[*]"]
