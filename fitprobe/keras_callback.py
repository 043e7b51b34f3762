"""`fitprobe.KerasCallback`. Importing this module imports Keras."""

import importlib
import sys
from typing import Any

from fitprobe.session import Session, start_session, stop_session

# The job's own Keras, since tf_keras accepts only its own callbacks.
_keras: Any = sys.modules.get("tf_keras") or importlib.import_module("keras")


class KerasCallback(_keras.callbacks.Callback):  # type: ignore[misc]
    """Traces each `fit` that it is passed to. It takes the keyword arguments of `fitprobe.trace`.

    Keras calls no callback after an exception, so the trace then ends at the next `fit`, or as the process exits.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._options = options
        self.session = Session(**options)  # of the latest fit; creating it checks the options

    def on_train_begin(self, logs: Any = None) -> None:
        self.on_train_end()
        self.session = start_session(Session(self.model, **self._options))

    def on_train_end(self, logs: Any = None) -> None:
        if self.session.is_running:
            stop_session(self.session)
