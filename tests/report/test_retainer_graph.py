import gc
import re
from xml.etree import ElementTree

import pytest
from support.synthetic import ADVERSARIAL_TEXTS, needs_graphviz

from fitprobe.report import retainer_graph
from fitprobe.runtime.messages import escape_control_characters

PATHS = [["sweep", ".saved", "ndarray"], ["sweep", ".best", "ndarray"], ["cache", "ndarray"]]


def test_paths_share_common_prefix_and_target_node():
    dot = retainer_graph.render_dot(PATHS)
    labels = dict(re.findall(r'(\w+)\[label="(.*?)\\n"', dot))
    assert sorted((labels[tail], labels[head]) for tail, head in re.findall(r"(\w+) -> (\w+)", dot)) == [
        (".best", "ndarray"),
        (".saved", "ndarray"),
        ("cache", "ndarray"),
        ("sweep", ".best"),
        ("sweep", ".saved"),
    ]
    assert len(labels) == 5


def test_rendering_does_not_collect_garbage_in_calling_process(monkeypatch):
    collections = []
    monkeypatch.setattr(gc, "collect", lambda *_: collections.append(1))
    assert "digraph" in retainer_graph.render_dot(PATHS)
    assert not collections


@needs_graphviz
def test_adversarial_labels_are_text_in_svg(tmp_path):
    labels = [text.replace("\n", "") for text in ADVERSARIAL_TEXTS]
    retainer_graph.save_graph([labels], tmp_path / "why.svg")
    texts = {element.text for element in ElementTree.parse(tmp_path / "why.svg").findall(".//{*}text")}
    assert texts == set(map(escape_control_characters, labels))


@needs_graphviz
def test_png_suffix_writes_png_file(tmp_path):
    retainer_graph.save_graph(PATHS, tmp_path / "why.png")
    assert (tmp_path / "why.png").read_bytes().startswith(b"\x89PNG")


def test_only_dot_can_be_saved_without_graphviz(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    retainer_graph.save_graph(PATHS, tmp_path / "why.dot")
    assert (tmp_path / "why.dot").read_text().startswith("digraph")
    with pytest.raises(retainer_graph.GraphRenderError, match="install Graphviz"):
        retainer_graph.save_graph(PATHS, tmp_path / "why.svg")
