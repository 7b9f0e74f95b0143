"""The report, as a browser shows it."""

import html
import json
import os
import re
import shutil
import subprocess
from collections import OrderedDict

import pytest
import torch
from torch import nn

import gradckpt

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = "<b>a&amp;</script><img src=x onerror=alert(1)>"
LAYERS = 60

WATCH_FOR_ERRORS = """<script>
const problems = [];
for (const kind of ["error", "unhandledrejection", "securitypolicyviolation"]) {
  addEventListener(kind, event => problems.push(`${kind} ${event.message ?? event.blockedURI ?? event.reason}`), true);
}
</script>"""
LOOK = """<script>
const visible = selector => [...document.querySelectorAll(selector)].filter(each => each.checkVisibility());
const texts = selector => visible(selector).map(each => each.textContent);
const look = () => ({
  problems,
  charts: visible(".chart").map(box => [box.id, box.querySelectorAll(".point, .js-line, .slice").length]),
  headings: texts("h2"),
  methods: texts("#comparison td:first-child"),
  segments: texts(".segments > tbody > tr > td:nth-child(2)"),
  labels: texts(".slicetext"),
  ticks: visible("[id^=segments] .x2tick text").map(tick => tick.getBoundingClientRect().right),
  injected: document.querySelectorAll("img").length,
  overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
});
setTimeout(() => {
  const first = look();
  picker.value = picker.options[picker.length - 1].value;
  picker.dispatchEvent(new Event("change"));
  setTimeout(() => document.documentElement.textContent = JSON.stringify([first, look()]), 500);
}, 500);
</script>"""


@pytest.fixture(scope="module")
def page():
    def block():
        return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))

    stages = {name: nn.Sequential(*(block() for _ in range(LAYERS // 4))) for name in (MARKUP, "plain")}
    model = type(MARKUP, (nn.Sequential,), {})(OrderedDict(stages))
    found = gradckpt.profile(model, torch.randn(64, 8), budgets="50%", peers="blocks", rounds=1, backward="autograd")
    return found.to_html()


@pytest.fixture(scope="module")
def views(page, tmp_path_factory):
    """What the page shows when it opens, and after another method is picked."""
    if not CHROMIUM:
        pytest.skip("there is no chromium on PATH")
    folder = tmp_path_factory.mktemp("browser")
    start, _, end = page.replace("<body>", f"<body>{WATCH_FOR_ERRORS}", 1).rpartition("</body>")
    (folder / "report.html").write_text(start + LOOK + end, encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom virtual-time-budget=5000 window-size=1280,900"
    # Chromium does not start as root with its sandbox.
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [CHROMIUM, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={folder / 'user'}"]
    shown = subprocess.run([*command, (folder / "report.html").as_uri()], capture_output=True, text=True, timeout=300)
    return json.loads(html.unescape(re.search(r"\[\{.*\}\]", shown.stdout)[0]))


def test_names_are_escaped_and_nothing_is_fetched(page):
    assert MARKUP not in page and html.escape(MARKUP) in page
    assert "default-src 'none'" in page
    assert not re.search(r"<(script|link|img)[^>]*(src|href)=", re.sub(r"(?s)<script>.*?</script>", "", page))


def test_every_chart_is_drawn_without_errors(views):
    opened, _ = views
    assert opened["problems"] == []
    assert [name for name, marks in opened["charts"] if marks] == [
        "trade-off",
        "timeline",
        "peak-0",
        "peak-1",
        "segments-1",
    ]
    assert opened["methods"] == ["eager", "gradckpt:50%", "checkpoint_blocks"]


def test_picking_a_method_shows_its_details(views):
    _, picked = views
    assert [name for name, marks in picked["charts"] if marks] == ["trade-off", "timeline", "peak-0", "peak-2"]
    assert picked["problems"] == [] and not picked["segments"]


def test_module_names_stay_text(views):
    opened, _ = views
    assert opened["injected"] == 0
    assert any(MARKUP in text for text in opened["labels"]) and any(MARKUP in text for text in opened["segments"])


def test_a_deep_model_stays_readable(views):
    opened, _ = views
    assert len(opened["segments"]) >= LAYERS and opened["overflow"] == 0
    assert min(right - left for left, right in zip(opened["ticks"], opened["ticks"][1:])) > 20
