"""Describes data, native code and changing arguments. `str` gives the display text, which no code parses."""

from fitprobe.tracefile.fields import ArrayStruct, OpenIntEnum, OpenStrEnum


class ContentKind(OpenIntEnum):
    OBJECT = 1
    ARRAY = 2
    TENSOR = 3
    TENSOR_VIEW = 4  # it keeps a larger tensor's storage alive
    ACTIVATION = 5  # a tensor that an autograd graph has saved
    VARIABLE = 6
    GRAPH = 7
    IMAGE = 8


CONTENT_TEMPLATES = {
    ContentKind.ARRAY: "{dtype} {shape} array",
    ContentKind.TENSOR: "{dtype} {shape} tensor on {device}",
    ContentKind.TENSOR_VIEW: "{dtype} {shape} tensor on {device}, a view of a larger one",
    ContentKind.ACTIVATION: "{dtype} {shape} tensor on {device} in an autograd graph",
    ContentKind.VARIABLE: "{dtype} {shape} variable on {device}",
    ContentKind.GRAPH: "graph of {name}",
}


class ContentLabel(ArrayStruct, frozen=True):
    kind: ContentKind
    name: str = ""  # an object's type, or the function that a graph was traced from
    dtype: str = ""  # an image's mode
    shape: tuple[int, ...] | None = None  # an image's width and height
    device: str = ""

    def __str__(self) -> str:
        if self.kind is ContentKind.IMAGE:
            return f"{self.dtype} {'x'.join(map(str, self.shape or ()))} image"
        template = CONTENT_TEMPLATES.get(self.kind, "{name}")
        return template.format(name=self.name, dtype=self.dtype, shape=self.shape, device=self.device)


class NativeFrame(ArrayStruct, frozen=True):
    """The native code that made an allocation."""

    library: str = ""  # the base name of its source file or shared object, if that is known
    symbol: str = ""
    op: str = ""  # the TensorFlow op that it ran for

    def __str__(self) -> str:
        if self.op:
            return f"TensorFlow's {self.op}"
        if self == CTYPES_FRAME:
            return "a C function called through ctypes"
        return f"{self.symbol} in {self.library}" if self.library else self.symbol


CTYPES_FRAME = NativeFrame("ctypes")


class ChangeKind(OpenStrEnum):
    SHAPE = "shape"
    DTYPE = "dtype"
    STRUCTURE = "structure"
    OBJECT = "object"  # its identity
    VALUE = "value"  # of a Python number, string or tuple


class ArgumentChange(ArrayStruct, frozen=True):
    """How an argument of a compiled function differs from one compilation to the next."""

    argument: str
    kind: ChangeKind
    value_type: str = ""  # for `VALUE`: "float"

    @property
    def description(self) -> str:
        return f"Python {self.value_type}" if self.kind is ChangeKind.VALUE else self.kind.value
