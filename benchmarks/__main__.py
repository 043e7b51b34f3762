"""Measure the overhead of fitprobe and other profilers on training jobs, and exit with 1 on a missed target."""

import compileall
import sys
from collections.abc import Callable

import msgspec
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from benchmarks import environment, isolated_process, options, overhead, peaks, servers, snapshots, traces
from benchmarks.section import Section
from benchmarks.targets import render_targets

# To add a section, write a module with a `run_benchmark` function and register it here.
SECTIONS: dict[str, Callable[[options.Options, Progress], Section]] = {
    "snapshots": snapshots.run_benchmark,
    "traces": traces.run_benchmark,
    "peaks": peaks.run_benchmark,
    "servers": servers.run_benchmark,
    "overhead": overhead.run_benchmark,
}


def main() -> int:
    settings = options.parse_options(__doc__, list(SECTIONS))
    # As pip does on installation. Otherwise each job would spend tenths of a second compiling the modules.
    compileall.compile_dir(isolated_process.PROJECT_DIRECTORY / "fitprobe", quiet=1)
    sections = {"environment": environment.describe_environment(settings)}
    print(sections["environment"].markdown, flush=True)
    for name in settings.sections:
        columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn())
        # The progress bar shares the CPU with the jobs, so it refreshes rarely.
        with Progress(*columns, console=Console(stderr=True), refresh_per_second=1, transient=True) as progress:
            sections[name] = SECTIONS[name](settings, progress)
        print(f"\n{sections[name].markdown}", flush=True)
        if settings.json:
            raw = {title: section.raw for title, section in sections.items()}
            settings.json.write_bytes(msgspec.json.format(msgspec.json.encode(raw)))
    if targets := [target for section in sections.values() for target in section.targets]:
        sections["targets"] = render_targets(targets)
        print(f"\n{sections['targets'].markdown}")
    return int(any(section.has_failed for section in sections.values()))


if __name__ == "__main__":
    sys.exit(main())
