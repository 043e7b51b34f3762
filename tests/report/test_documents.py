import json
import os
import re
import shutil
import subprocess
import sys
from html import unescape
from html.parser import HTMLParser
from unittest.mock import Mock

import pytest
from markdown_it import MarkdownIt
from matplotlib.image import imread
from support.synthetic import (
    ADVERSARIAL_TEXTS,
    build_epoch_point,
    build_finding,
    build_leaking_report,
    build_report_with_text,
    needs_graphviz,
    run_process,
)

from fitprobe.analysis.results import Point, RetainerNode
from fitprobe.report import chart, html, markdown
from fitprobe.report import json as json_format
from fitprobe.report.formatting import build_graph_paths
from fitprobe.report.outlines.single_process import build_outline
from fitprobe.runtime.messages import escape_control_characters
from fitprobe.units import MB

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def render_html_report(report):
    return html.render_html(build_outline(report, detailed=True))


def render_markdown_as_html(report):
    source = markdown.render_markdown(build_outline(report, detailed=True))
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(source)


def parse_retainer_graphs(source):
    return [Page(svg) for svg in re.findall('<figure class="retainer-graph">(.*?)</figure>', source, re.DOTALL)]


@pytest.mark.parametrize("render", [render_html_report, render_markdown_as_html])
def test_document_contains_finding_ledger_tree_and_versions(render):
    text = Page(render(build_leaking_report())).text
    for expected in ("LEAK", "saved_weights.append(self.model.get_weights())", "unexplained", "Sequential", "3.11.7"):
        assert expected in text


@pytest.mark.parametrize("render", [render_html_report, render_markdown_as_html])
def test_backtick_quoted_names_are_rendered_as_code(render):
    page = render(
        build_leaking_report(findings=(build_finding(title="`step` is traced", remedy="Empty `a.<closure>._b[*]`."),))
    )
    assert "<code>step</code> is traced" in page and "Empty <code>a.&lt;closure&gt;._b[*]</code>." in page


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("render", [render_html_report, render_markdown_as_html])
@pytest.mark.parametrize("text", ADVERSARIAL_TEXTS)
def test_adversarial_text_adds_no_element_and_loses_no_character(render, text):
    def parse_without_svg(report):
        return Page(re.sub("<svg.*?</svg>", "", render(report), flags=re.DOTALL))

    adversarial_page, benign_page = (
        parse_without_svg(build_report_with_text(text)),
        parse_without_svg(build_report_with_text("benign")),
    )
    assert adversarial_page.tags == benign_page.tags
    assert adversarial_page.text == benign_page.text.replace("benign", escape_control_characters(text))


@pytest.mark.parametrize("text", [*ADVERSARIAL_TEXTS, "--><script>"])
def test_adversarial_boundary_name_adds_no_element_to_chart(text):
    assert not {"script", "img"} & set(Page(chart.render_svg(build_report_with_text(text))).tags)


@pytest.mark.parametrize("text", ADVERSARIAL_TEXTS)
def test_json_preserves_adversarial_text_and_is_printable_ascii(text):
    output = json_format.render_json(build_report_with_text(text))
    assert json.loads(output)["findings"][0]["retainer"] == text
    assert output.isascii() and "\x1b" not in output


def test_page_references_no_external_resource():
    source = render_html_report(build_leaking_report())
    assert all(link.startswith("#") for link in Page(source).links)
    assert not re.search(r"url\((?!#)|@import|<script", source)


def test_tree_nesting_matches_retainer_depths():
    tree = render_html_report(build_leaking_report()).partition("Retainer tree")[2]
    nesting = "".join(re.findall(r"</?details|(?<=<code>).*?(?=</code>)", unescape(tree)))
    assert nesting == "<detailssweep<details.saved_weights[*]</details.model</details"


def test_graph_paths_follow_retainer_tree_and_end_at_same_node():
    finding = build_finding(also_held_by=("best[*]", "sweep.model"))
    assert build_graph_paths(finding, build_leaking_report().retainers) == (
        ("sweep\nSweep", ".saved_weights\nlist", "[*]\n10 x list", "+100 MB"),
        ("best[*]", "+100 MB"),
        ("sweep\nSweep", ".model\nSequential", "+100 MB"),
    )


def test_graph_path_has_no_type_when_several_tree_nodes_match():
    tree = [RetainerNode(0, "cache", type_name, 1, MB, MB) for type_name in ("list", "dict")]
    assert build_graph_paths(build_finding(retainer="cache"), tree) == (("cache", "+100 MB"),)


@needs_graphviz
def test_page_has_one_graph_per_retainer_from_two_subprocesses(monkeypatch):
    findings = (build_finding(also_held_by=("best[*]",)), build_finding(retainer=None), build_finding(retainer="log"))
    run_spy = Mock(wraps=subprocess.run)
    monkeypatch.setattr(subprocess, "run", run_spy)
    first, second = parse_retainer_graphs(render_html_report(build_leaking_report(findings=findings)))
    assert ".saved_weights" in first.text and "best[*]" in first.text
    assert sorted(second.text.split()) == ["+100", "MB", "log"]
    assert run_spy.call_count == 2


@needs_graphviz
@pytest.mark.parametrize("text", [*ADVERSARIAL_TEXTS, '--></svg><g id="x"><title>'])
def test_adversarial_retainer_is_text_in_graph(text):
    report = build_leaking_report(findings=(build_finding(retainer=text.replace("\n", "")),))
    [graph] = parse_retainer_graphs(render_html_report(report))
    assert set(graph.tags) <= {"svg", "g", "polygon", "path", "text"}
    assert escape_control_characters(report.findings[0].retainer) in graph.text


def test_page_has_no_graph_without_graphviz(monkeypatch):
    monkeypatch.setenv("PATH", "")
    source = render_html_report(build_leaking_report())
    assert not parse_retainer_graphs(source) and "<code>sweep.saved_weights[*]</code>" in source


def test_chart_has_one_band_per_finding_and_boundary_labels():
    svg = chart.render_svg(build_leaking_report(findings=(build_finding(), build_finding())))
    assert [color in svg for color in chart.SERIES_COLORS[:3]] == [True, True, False]
    assert "epoch 1" in svg


def test_axis_uses_steps_when_timeline_has_them_and_seconds_otherwise():
    assert "<!-- epoch -->" in chart.render_svg(build_leaking_report())
    assert "<!-- seconds -->" in chart.render_svg(build_leaking_report(step="batch"))


def test_page_size_is_bounded_for_long_timeline():
    timeline = tuple(build_epoch_point(n, 800 * MB + n * (1 + n % 3) * 1000) for n in range(10_000))
    assert len(render_html_report(build_leaking_report(timeline=timeline, seconds=10_000.0))) < 200_000


def test_single_sample_report_has_no_chart():
    assert "<figure>" not in render_html_report(build_leaking_report(timeline=(Point(0.0, "start", MB),)))


def test_chart_does_not_use_pyplot(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    assert chart.render_svg(build_leaking_report()).startswith("<svg")


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
@pytest.mark.parametrize(("scheme", "is_dark"), [(1, False), (0, True)], ids=["light", "dark"])
def test_chromium_renders_chart_in_preferred_color_scheme(tmp_path, scheme, is_dark):
    (tmp_path / "report.html").write_text(render_html_report(build_leaking_report()))
    options = [f"--user-data-dir={tmp_path}/profile", f"--blink-settings=preferredColorScheme={scheme}"]
    options += ["--headless", "--disable-background-networking", "--window-size=1000,600"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # Chromium's sandbox does not start as root
        options.append("--no-sandbox")
    run_process([CHROMIUM, *options, "--screenshot=page.png", "report.html"], tmp_path, check=True)
    pixels = imread(tmp_path / "page.png")[..., :3]
    assert (pixels[0, 0].mean() < 0.5) == is_dark
    is_orange = (pixels[..., 0] > 0.65) & (abs(pixels[..., 1] - 0.4) < 0.1) & (pixels[..., 2] < 0.2)
    assert is_orange.mean() > 0.03
