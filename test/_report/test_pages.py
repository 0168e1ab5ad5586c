import html
import http.server
import itertools
import json
import os
import re
import shutil
import subprocess
import threading
import xml.etree.ElementTree as ET
from html.parser import HTMLParser
from pathlib import Path

import pypdf
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from reported import HOSTILE, nested_loops, record, rows, run

from fe._report.curves import draw_curves
from fe._report.diagram import draw_phase
from fe._report.document import to_html
from fe._report.pages import lay_out
from fe._report.record import read_record
from fe.op.tensorop import LambdaOp
from fe.trace.io import ModelCard, Traceability

STORED = Path(__file__).parents[1] / "stored/reports/record_format_1.json"
SVG = "{http://www.w3.org/2000/svg}"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def squeezed(text):
    return "".join(text.split())


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """A report in which each hostile name is a key, a metric, a class, a ds_id, an extra object and on the card."""
    folder, joined = tmp_path_factory.mktemp("hostile"), " ".join(HOSTILE)
    ops = [*(LambdaOp(lambda x: x, "x", name) for name in HOSTILE), *tiny.regression(tiny.mlp("torch", name=joined))]
    log = tiny.Hook(on_epoch_end=lambda system, data: [data.write_with_log(n, system.epoch_idx) for n in HOSTILE])
    trace = Traceability(folder, dict.fromkeys([*HOSTILE, "猫", "\x00\udc80\u202e"], 1), ModelCard(joined))
    run([log, trace], {joined: rows(12, label=HOSTILE * 2)}, ops=ops, epochs=2).fit(HOSTILE[0], verbose=0)
    return folder


def test_hostile_names_stay_text(hostile):
    page = Page((hostile / "report.html").read_text(encoding="utf-8"))
    pdf = "".join(one.extract_text() for one in pypdf.PdfReader(hostile / "report.pdf").pages)
    assert not page.tags & {"script", "img"}
    assert not record(hostile)["problems"]
    for name in HOSTILE:
        assert min(squeezed(text).count(squeezed(name)) for text in (page.text, pdf)) >= 7, name
    assert "猫" in page.text
    assert all(r"\x00\udc80\u202e" in squeezed(text) for text in (page.text, pdf))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_makes_no_request_in_a_browser(hostile, tmp_path):
    """A frame with a picture shows that requests are seen. Without its policy the report must make none either."""
    page = (hostile / "report.html").read_text(encoding="utf-8")
    bare, count = re.subn(r'<meta http-equiv="Content-Security-Policy".*?>', "", page)
    frames = (
        '<link rel="icon" href="data:,"><iframe src="/report"></iframe><iframe src="/bare"></iframe><img src="/seen">'
    )
    pages = {"/": frames, "/report": page, "/bare": bare}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(pages.get(self.path, "").encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}"
        command = [
            *("chromium", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
            *("--disable-background-networking", "--disable-component-update", f"--user-data-dir={tmp_path / 'user'}"),
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            *["--no-sandbox"] * (os.geteuid() == 0),
            *(f"--log-net-log={tmp_path / 'net.json'}", "--dump-dom", f"{site}/"),
        ]
        try:
            subprocess.run(command, capture_output=True, timeout=120, check=True)
        finally:
            server.shutdown()
    events = [event.get("params", {}) for event in json.loads((tmp_path / "net.json").read_text())["events"]]
    asked = {event["url"] for event in events if event.get("initiator") == site and "url" in event}
    assert (count, asked) == (1, {f"{site}/{name}" for name in ("report", "bare", "seen")})


def assert_nothing_overlaps(figure):
    """DejaVu Sans Mono's letters are 0.602 em wide, and reach 0.76 em up and 0.24 em down."""
    root, boxes = ET.fromstring(figure.svg), []
    for text in (one for one in root.iter(f"{SVG}text") if "transform" not in one.attrib):
        x, y, size = (float(text.get(name)) for name in ("x", "y", "font-size"))
        width = 0.602 * size * len(text.text)
        x -= width * {"start": 0, "middle": 0.5, "end": 1}[text.get("text-anchor")]
        boxes.append((x, y - 0.76 * size, x + width, y + 0.24 * size, text.text))
    for left, top, right, bottom, text in boxes:
        assert min(left, top, float(root.get("width")) - right, float(root.get("height")) - bottom) >= 0, text
    for a, b in itertools.combinations(boxes, 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1], (a, b)
    cuts = [float(ET.fromstring(piece).get("viewBox").split()[1]) for piece in figure.pieces]
    assert not [box for box in boxes for cut in cuts if box[1] < cut < box[3]]
    for title in (one for one in root.iter(f"{SVG}text") if "transform" in one.attrib):  # It runs downwards.
        assert not [cut for cut in cuts if 0 < cut - float(title.get("y")) < 6.02 * len(title.text)]


def test_nested_loops_are_boxes_around_their_bodies(framework, tmp_path):
    nested_loops(framework, [Traceability(tmp_path)]).fit(verbose=0, eager=True)
    (phase,) = record(tmp_path)["phases"]
    steps, figure = list(every_step(phase["network"])), draw_phase(phase)
    assert len(steps) == 40
    assert all(spec for step in steps for spec in step["outputs"].values())
    assert_nothing_overlaps(figure)
    root = ET.fromstring(figure.svg)
    frames = [one for one in root.iter(f"{SVG}rect") if one.get("stroke-dasharray")]
    depths = {
        text.text: sum(0 < float(text.get("y")) - float(one.get("y")) < float(one.get("height")) for one in frames)
        for text in root.iter(f"{SVG}text")
    }
    assert [depths[name] for name in ("14 LambdaOp", "15.1 LambdaOp", "15.2.1 ModelOp", "15.4 LambdaOp")] == [
        0,
        1,
        2,
        1,
    ]


KEYS = st.lists(st.sampled_from(["x", "y", "h", "a_key_that_goes_on_" * 5]), max_size=4).map(
    lambda keys: {key: {"shape": [32, None, 1024, 1024], "dtype": "float32"} for key in keys}
)
WORDS = st.sampled_from(["Op", "AClassWithAVeryLongName" * 3])
LEAF = st.fixed_dictionaries({"name": WORDS, "note": WORDS, "inputs": KEYS, "outputs": KEYS})
STEP = st.recursive(
    LEAF,
    lambda inner: st.builds(
        lambda step, body, loops: {**step, "outputs": {}, "body": body, "loops": loops},
        LEAF,
        st.lists(inner, min_size=1, max_size=3),
        st.booleans(),
    ),
    max_leaves=6,
)


@given(st.lists(STEP, max_size=3), st.lists(STEP, min_size=1, max_size=4))
def test_no_diagram_has_labels_that_meet(pipeline, network):
    stages = {"data": [], "pipeline": pipeline, "network": network, "pops": [], "traces": [], "slicers": []}
    assert_nothing_overlaps(draw_phase(stages))


@given(st.lists(st.floats(-1e30, 1e30), min_size=2, max_size=9), st.sampled_from([1, 7, 12345]), st.integers(0, 10**7))
def test_no_plot_has_labels_that_meet(values, every, start):
    points = [[start + every * number, value] for number, value in enumerate([*values, "nan"])]
    assert_nothing_overlaps(draw_curves([("train", {"loss": points, "a_long_name_" * 9: points})] * 2))


def test_a_record_of_format_1_is_drawn():
    page = html.unescape(to_html(lay_out(read_record(STORED), "0" * 64)))
    for text in (
        "stored run",
        "Completed",
        "test[1] = train[2]",
        "Sorting plums",
        "y_pred float32[4, 3]",
        "Test run of",
    ):
        assert text in page


def every_step(steps):
    """`steps` and those inside them, outermost first."""
    for step in steps:
        yield step
        yield from every_step(step.get("body", ()))
