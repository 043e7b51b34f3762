"""The number of steps of one kind."""


class StepCount:
    """While `count` is under `limit`, a hook may increment it instead of reporting the step.

    A step evicts the CPU caches, so the calls that report it would cost several microseconds.
    """

    __slots__ = ("count", "limit")

    def __init__(self) -> None:
        self.count = self.limit = 0
