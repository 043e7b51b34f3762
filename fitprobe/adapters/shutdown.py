"""Ends the trace normally when the job has handled a SIGTERM and raises it again, as a server does."""

import signal
from collections.abc import Callable

from fitprobe.adapters.base import Adapter, EventSink


class ShutdownAdapter(Adapter):
    def __init__(self, sink: EventSink) -> None:
        super().__init__(sink)
        self.patch_method(signal, "raise_signal", self._raise_signal)

    def _raise_signal(self, raise_signal: Callable[[int], None], signal_number: int, /) -> None:
        if signal_number == signal.SIGTERM and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            self.sink.record_shutdown()
        raise_signal(signal_number)
