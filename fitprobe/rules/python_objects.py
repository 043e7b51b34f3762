"""Finds growing retainers that no more specific rule has claimed."""

from collections.abc import Iterator

from fitprobe.analysis.claims import Claim
from fitprobe.analysis.context import AnalysisContext
from fitprobe.analysis.findings import build_retainer_claim, format_container_name
from fitprobe.analysis.results import Cause
from fitprobe.analysis.retainer_growth import RetainerGrowth
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.tracefile.schema import MemoryKind, RootKind


def find_python_objects(context: AnalysisContext) -> Iterator[Claim]:
    for growth in context.list_leaking_retainers(lambda growth: True):
        title = (
            "Arrays accumulate"
            if growth.get_kind_fraction(MemoryKind.ARRAY) > 1 - THRESHOLDS.significant_fraction
            else "Python objects accumulate"
        )
        yield build_retainer_claim(context, Cause.PYTHON_OBJECTS, growth, title=title, remedy=_select_remedy(growth))


def _select_remedy(growth: RetainerGrowth) -> str:
    container_name = format_container_name(growth)
    container = growth.retainer_path[-2] if len(growth.retainer_path) > 1 else growth.retainer
    if growth.retainer.type.endswith(("Error", "Exception", "traceback", "LogRecord")):
        return (
            f"Each entry of {container_name} keeps the objects, or the frames, "
            "that it refers to: store its text instead."
        )
    if container.capacity:
        parameter_name = "maxlen" if container.type == "deque" else "maxsize"
        return f"Give {container_name} a {parameter_name} that fits in memory, or store less in each entry."
    if growth.origin is RootKind.LIBRARY:
        return (
            f"A module keeps these in {container_name}. No specific remedy is known: "
            "look for a call that releases what this line creates."
        )
    if growth.origin is RootKind.NATIVE:
        return "Native code keeps references to these objects: close or release what this line hands them to."
    if growth.new_item_count < 1 and growth.retainer.type in ("ndarray", "DataFrame", "str", "bytes", "bytearray"):
        return (
            f"{container_name} is made longer at every step: "
            "write each part to disk, or keep a running summary instead."
        )
    return (
        f"Store only what you will read, such as a number or a few rows, in {container_name}; "
        "or empty it at each step, bound it with collections.deque(maxlen=...), or write its entries to disk."
    )
