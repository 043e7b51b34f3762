"""A leak in a library names that library and the user's call, with or without an entry in the known-leak table."""

import shutil

from msgspec.structs import replace
from support.jobs import PROGRAMS, run_program
from support.synthetic import build_finding

from fitprobe.analysis.known_leaks import apply_known_leak
from fitprobe.analysis.results import Cause, Library
from fitprobe.tracefile.fields import Location


def test_unknown_library_is_named_with_the_call_that_ran_and_no_invented_remedy(tmp_path):
    (metadata := tmp_path / "vendor" / "tracking-4.2.dist-info").mkdir(parents=True)
    (metadata / "RECORD").write_text("tracking.py,,\n")
    shutil.copy(PROGRAMS / "tracking.py", metadata.parent)
    job = run_program(tmp_path, "unknown_library_leak.py")
    library = job.finding["library"]
    assert (library["name"], library["version"], library["file"]) == ("tracking", "4.2", "tracking.py")
    assert (job.finding["retainer"], library["known_issue"]) == ("run._pending_uploads[*]", None)
    assert job.finding["location"]["line"] in job.expected_lines
    assert "No specific remedy is known" in job.finding["remedy"]


def test_entry_applies_only_to_its_versions_and_says_that_it_is_unverified():
    location = Location("job.py", 1, "", "frame.to_json(path)")
    finding = build_finding(cause=Cause.NATIVE, retainer=None, location=location, library=Library("pandas", "1.3.5"))
    advised = apply_known_leak(finding, "", {})
    assert (advised.library.fixed_in, advised.library.is_verified) == ("1.4", False)
    assert "do not reproduce" in advised.remedy
    for version in ("1.4.0", "unknown"):
        later = replace(finding, library=Library("pandas", version))
        assert apply_known_leak(later, "", {}) == later
