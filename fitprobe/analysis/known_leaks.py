"""Adds the advice of the known-leak table to a measured finding. An entry never creates a finding."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from fitprobe.analysis.results import Cause, Finding

TABLE_PATH = Path(__file__).with_name("known_leaks.toml")


class KnownLeak(Struct, frozen=True, forbid_unknown_fields=True):
    """The header of the table describes each field."""

    library: str = ""
    versions: dict[str, str] = {}
    causes: tuple[Cause, ...] = ()
    retainer: str = ""
    source: str = ""
    site: str = ""
    remedy: str = ""
    address: str | None = None
    fixed_in: str | None = None
    freed_by: dict[str, bool] = {}
    reproduction: str = ""

    def matches_finding(self, finding: Finding, site: str, versions: Mapping[str, str]) -> bool:
        source = finding.location.source if finding.location else ""
        patterns = (self.retainer, finding.retainer or ""), (self.source, source), (self.site, site)
        return (
            (not self.library or (finding.library is not None and finding.library.name == self.library))
            and (not self.causes or finding.cause in self.causes)
            and all(re.search(pattern, text) for pattern, text in patterns)
            and all(_is_in_range(versions.get(name, ""), specifier) for name, specifier in self.versions.items())
        )


@functools.cache
def load_known_leaks() -> dict[str, KnownLeak]:
    return msgspec.toml.decode(TABLE_PATH.read_bytes(), type=dict[str, KnownLeak])


def apply_known_leak(finding: Finding, site: str, versions: Mapping[str, str]) -> Finding:
    """Return `finding` with the first entry that matches it. `site` describes the native code or the library state."""
    library = finding.library
    versions = {**versions, library.name: library.version} if library else versions
    entry = next(
        (entry for entry in load_known_leaks().values() if entry.matches_finding(finding, site, versions)), None
    )
    if entry is None:
        return finding
    caveat = "" if entry.reproduction else " This is from a public report, which fitprobe's tests do not reproduce."
    return replace(
        finding,
        library=library
        and replace(library, known_issue=entry.address, fixed_in=entry.fixed_in, is_verified=bool(entry.reproduction)),
        remedy=entry.remedy + caveat if entry.remedy else finding.remedy,
        freed_by=replace(finding.freed_by, **entry.freed_by),
    )


def _is_in_range(version: str, specifier: str) -> bool:
    from packaging.specifiers import SpecifierSet
    from packaging.version import InvalidVersion, Version

    try:
        return Version(version).base_version in SpecifierSet(specifier)
    except InvalidVersion:
        return False
