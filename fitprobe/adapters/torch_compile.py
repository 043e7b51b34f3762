"""Counts the compilations of `torch.compile`, with the argument whose guard failed."""

import re
from collections.abc import Iterator
from types import CodeType

from torch._dynamo import convert_frame, utils

from fitprobe.adapters.base import Adapter, EventSink
from fitprobe.adapters.compilations import WARM_UP_TRACES, CompilationTracker
from fitprobe.tracefile.labels import ArgumentChange, ChangeKind
from fitprobe.tracefile.schema import Function

GRAPH_BYTES = 1_000_000  # an initial estimate, which the analysis scales to the measured growth
_CHANGE_KINDS = {"size mismatch": ChangeKind.SHAPE, "rank mismatch": ChangeKind.SHAPE, "dtype": ChangeKind.DTYPE}


class TorchCompileAdapter(Adapter):
    def __init__(self, sink: EventSink) -> None:
        super().__init__(sink)
        self._compilations = CompilationTracker("torch.compile")
        self._hook = convert_frame.register_bytecode_hook(self._handle_compilation)

    def remove(self) -> None:
        super().remove()
        self._hook.remove()

    def drain_records(self, sample_index: int) -> Iterator[Function]:
        return self._compilations.drain_records(sample_index)

    def _handle_compilation(self, code: CodeType, compiled_code: CodeType) -> None:
        with self.sink.guard("watching torch.compile"):
            stats = self._compilations.get_stats((code.co_filename, code.co_firstlineno), code.co_name, code)
            stats.is_framework_code = not self.sink.user.is_user_file(code.co_filename)
            failures = utils.guard_failures.get(code) or ()
            if failures and (change := _parse_guard_failure(str(failures[-1].reason), code)):
                stats.changes[change] += 1
            self._compilations.add_graph(stats, GRAPH_BYTES, self.sink.user.find_calling_line())
            if stats.trace_count <= WARM_UP_TRACES:
                self.sink.expect_warm_up()


def _parse_guard_failure(reason: str, code: CodeType) -> ArgumentChange | None:
    """Return only a parameter's name and the kind of change, since the text has the values too."""
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    argument = next((word for word in re.findall(r"[^\W\d]\w*", reason) if word in parameters), None)
    kind = next((kind for text, kind in _CHANGE_KINDS.items() if text in reason), None)
    if kind is None and "==" in reason:
        return ArgumentChange(argument, ChangeKind.VALUE, "value") if argument else None
    return ArgumentChange(argument, kind or ChangeKind.OBJECT) if argument else None
