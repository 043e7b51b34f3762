"""Static analysis of user source: finding the line that stores into a retainer."""

import textwrap

import pytest
from support.jobs import run_program

from fitprobe.attribution import source_index, store_candidates
from fitprobe.runtime.path_redaction import redact_path
from fitprobe.runtime.user_code import UserCodeClassifier
from fitprobe.tracefile.edges import Edge, EdgeKind
from fitprobe.tracefile.schema import Retainer, RootKind
from fitprobe.tracefile.v1_text import parse_edge, parse_root_edge
from fitprobe.units import MB

CASES = {
    "a global": (
        "retained:list [*]:ndarray",
        """
        retained = []
        other = []
        for batch in data:
            other.append(len(retained))
            retained.append(batch)  # expected
        retained.sort()
        """,
    ),
    "an item of a dictionary": (
        "seen:dict [*]:ndarray",
        """
        seen = {}
        def load(key):
            if key not in seen:
                seen[key] = read(key)  # expected
            return seen[key]
        """,
    ),
    "an augmented assignment": (
        "retained:list [*]:ndarray",
        "retained = []\nwhile True:\n    retained += [step()]  # expected",
    ),
    "an annotated assignment": ("seen:dict [*]:ndarray", "seen: dict = {}\nseen[key]: Batch = read(key)  # expected"),
    "a concatenated array": (
        "scores:ndarray",
        "scores = np.empty(0)\nfor batch in data:\n    scores = np.concatenate([scores, batch])  # expected",
    ),
    "a heap": ("best:list [*]:tuple", "best = []\nfor trial in trials:\n    heapq.heappush(best, trial)  # expected"),
    "the attribute of the matching class": (
        "logger:Logger .rows:list [*]:ndarray",
        """
        class Table:
            def add(self, row):
                self.rows.append(row)
        class Logger:
            def __init__(self):
                self.rows = []
            def on_epoch_end(self, row):
                self.rows.append(row)  # expected
        """,
    ),
    "the local of the matching function": (
        "train()_local_losses:list [*]:float",
        """
        def evaluate():
            for batch in data:
                losses.append(batch)
        def train():
            losses.append(step())  # expected
        """,
    ),
    "the matching key": (
        "logs:dict ['outputs']:list [*]:ndarray",
        "logs['loss'].append(loss)\nlogs['outputs'].append(outputs)  # expected",
    ),
    "a list passed to a helper": (
        "retained:list [*]:ndarray",
        """
        def store_value(value, target):
            target.append(value)  # expected
        retained = []
        store_value(batch, retained)
        """,
    ),
    "a list passed to a callback": (
        "results:list [*]:ndarray",
        """
        class Collector:
            def __init__(self, sink):
                self.target = sink
            def on_epoch_end(self, value):
                self.target.append(value)  # expected
        results = []
        Collector(results)
        """,
    ),
    "a closure": (
        "hook:function .<closure>.seen:list [*]:ndarray",
        """
        def make_hook():
            seen = []
            def hook(value):
                seen.append(value)  # expected
            return hook
        """,
    ),
    "a mutable default": (
        "record:function .__defaults__:tuple [*]:list [*]:ndarray",
        "def record(value, history=[]):\n    history.append(value)  # expected",
    ),
    "a cache": (
        "load:_lru_cache_wrapper .<cache>:dict [*]:ndarray",
        "@functools.lru_cache(maxsize=None)  # expected\ndef load(key):\n    return read(key)\nload(1)",
    ),
    "a coroutine": (
        "serve()_local_replies:list [*]:bytes",
        """
        def other():
            for request in requests:
                replies.append(request)
        async def serve():
            replies.append(await answer())  # expected
        """,
    ),
}


def parse_retainer_path(path, root_kind):
    """Build the retainers of "edge:type edge:type". A capitalized type is user-defined."""
    segments = [segment.replace("_local_", " local ").split(":") for segment in path.split()]
    return [
        Retainer(
            index,
            index - 1,
            parse_edge(edge) if index else parse_root_edge(edge, root_kind),
            root_kind,
            type_name,
            1,
            MB,
            is_user_type=type_name[0].isupper(),
        )
        for index, (edge, type_name) in enumerate(segments)
    ]


def find_best_location(source_file, path, root_kind=RootKind.USER):
    classifier = UserCodeClassifier()
    assert classifier.is_user_file(str(source_file))
    candidates = store_candidates.find_store_candidates(classifier, parse_retainer_path(path, root_kind))
    return max(candidates, key=lambda candidate: candidate[0])[1].location if candidates else None


@pytest.fixture
def source_file(tmp_path):
    return tmp_path / "train.py"


@pytest.mark.parametrize("name", CASES)
def test_storing_line_has_highest_score(source_file, name):
    path, source = CASES[name]
    source_file.write_text(textwrap.dedent(source))
    location = find_best_location(source_file, path)
    assert location and source.split("\n")[location.line - 1].endswith("# expected")


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\r\n"), ("utf-8", "\r"), ("utf-8-sig", "\n"), ("latin-1", "\r\n")]
)
def test_location_is_independent_of_newline_encoding_and_non_ascii_path(tmp_path, encoding, newline):
    source_file = tmp_path / "mes données" / "entraînement 2.py"
    source_file.parent.mkdir()
    lines = [f"# coding: {encoding.removesuffix('-sig')}", "\f", "def répéter():", "    données.append(été)", ""]
    source_file.write_bytes(newline.join(lines).encode(encoding))
    location = find_best_location(source_file, "données:list [*]:ndarray")
    assert (location.file, location.line) == (redact_path(str(source_file)), 4)
    assert (location.function, location.source) == ("répéter", "données.append(été)")


def test_quoted_source_omits_strings_and_comments(source_file):
    source_file.write_text('logs["outputs"].append(fetch("sk-Secret1"))  # hunter2\n')
    location = find_best_location(source_file, "logs:dict ['outputs']:list [*]:ndarray")
    assert location.source == 'logs["..."].append(fetch("..."))'


def test_library_attribute_name_is_not_matched_in_user_source(source_file):
    source_file.write_text("cache.append(1)\n")
    assert find_best_location(source_file, "library:dict .cache:list [*]:bytes", RootKind.LIBRARY) is None


@pytest.mark.parametrize(
    "content",
    [
        None,
        b"retained.append(",
        b"retained.append(\xff)",
        b"retained\0",
        b"retained = " + b"1+" * 5000 + b"1",
        b"print(retained)",
    ],
    ids=["deleted", "syntax error", "invalid UTF-8", "null byte", "too deeply nested", "no store"],
)
def test_unusable_source_yields_no_candidate(source_file, content):
    if content is not None:
        source_file.write_bytes(content)
    assert find_best_location(source_file, "retained:list [*]:ndarray") is None


@pytest.mark.requires("tensorflow")
def test_library_retainer_is_attributed_to_line_that_creates_the_object(tmp_path):
    """The later line that adds the array to that object is not the one to change."""
    job = run_program(tmp_path, "library_retainer.py")
    assert job.finding["location"]["line"] == job.expected_lines[0]


def test_line_that_converts_a_container_to_an_array_does_not_create_it(source_file):
    source_file.write_text("rows = [read(path) for path in paths]\nif is_packed:\n    rows = np.array(rows)\n")
    (classifier := UserCodeClassifier()).is_user_file(str(source_file))
    usages = store_candidates.find_assignments(classifier, Edge(EdgeKind.GLOBAL, "rows"))
    assert [usage.location.line for usage in usages] == [1]


def test_conversion_of_a_list_is_no_store_into_its_owner(source_file):
    source_file.write_text("def __init__(self):\n    self.rows = read()\n    self.rows = np.array(self.rows)\n")
    assert find_best_location(source_file, "self:Dataset .rows:list [*]:bytes") is None


def test_search_of_a_large_project_indexes_a_bounded_part_and_finds_the_store(tmp_path, monkeypatch):
    classifier, indexed_lengths, build_index = UserCodeClassifier(), [], source_index._build_index
    (tmp_path / "train.py").write_text("def log(self, row):\n    self.rows.append(row)\n")
    classifier.is_user_file(str(tmp_path / "train.py"))
    for number in range(300):
        function = f"def count_{number}(rows):\n    self.copy_{number} = rows\n    return count_{number + 1}(rows)\n"
        (file := tmp_path / f"module_{number}.py").write_text(function + "# filler\n" * 2_000)
        classifier.is_user_file(str(file))

    def record_index(file, source):
        indexed_lengths.append(len(source))
        return build_index(file, source)

    monkeypatch.setattr(source_index, "_build_index", record_index)
    path = parse_retainer_path("logger:Logger .rows:list [*]:ndarray", RootKind.USER)
    candidates = store_candidates.find_store_candidates(classifier, path)
    assert [usage.location.source for _, usage in candidates] == ["self.rows.append(row)"]
    assert sum(indexed_lengths) <= 3 * source_index.MAX_CHARACTERS
