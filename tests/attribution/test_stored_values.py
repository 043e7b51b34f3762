"""Of several lines that store into one container, the one that stores the bytes is selected."""

import pytest

from fitprobe.attribution.store_locator import StoreLocator
from fitprobe.runtime.source_lines import build_location
from fitprobe.runtime.user_code import UserCodeClassifier
from fitprobe.tracefile.edges import ANY_ITEM, Edge, EdgeKind
from fitprobe.tracefile.schema import Allocation, Retainer, RootKind
from fitprobe.units import MB


@pytest.fixture
def source_file(tmp_path):
    return tmp_path / "train.py"


def create_locator(source_file, lines):
    source_file.write_text("\n".join(lines))
    classifier = UserCodeClassifier()
    assert classifier.is_user_file(str(source_file))
    return StoreLocator(classifier)


def find_line(locator, *item_types):
    retainers = [Retainer(0, -1, Edge(EdgeKind.GLOBAL, "items"), RootKind.USER, "list", 1, MB)]
    retainers += [
        Retainer(index + 1, index, ANY_ITEM, RootKind.USER, name, 9, MB) for index, name in enumerate(item_types)
    ]
    return locator.annotate_retainers(retainers, [len(item_types)])[-1].stored_at.line


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize(
    ("other_statement", "expected_statement", "item_types"),
    [
        ("items.append(index)", "items.append(batch)", ["ndarray"]),
        ("items.append(2 * index + 1)", "items.append(load(index))", ["ndarray"]),
        ("size = len(batch); items.append(size)", "items.append(batch)", ["ndarray"]),
        ("items.append(loss.item())", "items.append(loss)", ["Tensor"]),
        ("items.insert(0, f'{index}')", "items.append((index, batch))", ["tuple"]),
        ("items.append([index])", "items.append(float(batch))", ["float"]),
        ("items[index] = None", "items[index] = batch", ["ndarray"]),
        ("items[index] = None", "items[read(batch)] = None", ["str"]),
        ("items[index].append(1)", "items[index].append(batch)", ["list", "ndarray"]),
    ],
)
def test_line_that_stores_another_type_is_not_selected(
    source_file, other_statement, expected_statement, item_types, is_reversed
):
    statements = [other_statement, expected_statement][:: -1 if is_reversed else 1]
    locator = create_locator(source_file, ["for index, batch in enumerate(data):", *(f" {s}" for s in statements)])
    locator.record_executed_lines({(str(source_file), 2), (str(source_file), 3)})
    assert find_line(locator, *item_types) == 2 + statements.index(expected_statement)


@pytest.mark.parametrize(
    ("allocating_line", "function", "expected_line"), [(6, "<module>", 6), (4, "<module>", 7), (2, "load", 8)]
)
def test_line_whose_value_was_allocated_is_selected(source_file, allocating_line, function, expected_line):
    lines = [
        "def load():",
        "    return np.ones(rows)",
        "while True:",
        "    batch = np.ones(columns)",
        "    items.append(np.ones(1))",
        "    items.append(np.ones(width))",
        "    items.append(batch[1:])",
        "    items.append(load())",
    ]
    locator = create_locator(source_file, lines)
    assert find_line(locator, "ndarray") == 5
    sizes = {(5, "<module>"): 100, (allocating_line, function): MB}
    assert locator.record_allocations(
        [Allocation(build_location(str(source_file), *line), size, 1) for line, size in sizes.items()]
    )
    assert find_line(locator, "ndarray") == expected_line
