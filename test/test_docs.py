"""The tutorials, and the code of the README and the manual, run as written."""

import ast
import importlib
import itertools
import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jupytext
import nbclient
import nbformat
import pytest
from isolation import run_offline
from jupyter_client import AsyncKernelManager
from matplotlib import pyplot

ROOT = Path(__file__).resolve().parent.parent
TUTORIALS = sorted(ROOT.glob("tutorial/*.py"))
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
STARTS_A_CLUSTER = re.compile(r"\b(distribute|ray|pyspark|torchrun)\b")

pytestmark = pytest.mark.filterwarnings("ignore:There is no screen or notebook")


def fenced(page, language):
    """The blocks of `page` in `language`, each with its first line's number and without its indentation."""
    text = page.read_text(encoding="utf-8")
    for block in re.finditer(rf"^( *)```{language}\n(.*?)^\1```$", text, re.S | re.M):
        yield text.count("\n", 0, block.start(2)) + 1, re.sub(rf"^{block[1]}", "", block[2], flags=re.M)


def code_of(page):
    """The ```python blocks as one script, whose line numbers are those of the page."""
    script = ""
    for line, code in fenced(page, "python"):
        script += "\n" * (line - 1 - script.count("\n")) + code
    return script


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs code as a script in an empty folder, and puts back what scripts may change for the whole process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    monkeypatch.setattr(sys, "argv", sys.argv[:1])
    monkeypatch.setattr("fe._build._unnamed", itertools.count())
    had_compat = "fe.compat" in sys.modules

    def run(name, code):
        script = tmp_path / f"{name.replace('-', '_')}_example.py"  # A file, since AutoGraph and reports read it.
        script.write_text(code, encoding="utf-8")
        if STARTS_A_CLUSTER.search(code):
            run_offline(script, cwd=tmp_path)
        else:
            runpy.run_path(str(script), run_name="__main__")

    with mock.patch.dict(os.environ):
        yield run
    pyplot.close("all")
    if not had_compat and sys.modules.pop("fe.compat", None):
        del sys.modules["fe"].compat
        for name in [name for name in sys.modules if name.partition(".")[0] == "fastestimator"]:
            del sys.modules[name]


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_page_runs(page, run):
    run(page.stem, code_of(page))


def test_fragments_parse():
    for page in PAGES:
        for line, code in fenced(page, "py"):
            ast.parse("\n" * (line - 1) + code, str(page))


def test_blocks_keep_their_order_and_lines(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Text\n```python\na = 1\n```\n```py\nb\n```\n- Item\n  ```python\n  if a:\n      c\n  ```\n")
    assert code_of(page).split("\n") == ["", "", "a = 1", *[""] * 6, "if a:", "    c", ""]


def notebook_of(path):
    notebook = jupytext.read(path)
    nbformat.validate(notebook)
    assert notebook.metadata["jupytext"]["text_representation"]["format_name"] == "percent"
    assert notebook.cells[0].cell_type == "markdown"
    return notebook


@pytest.mark.parametrize("path", TUTORIALS[1:], ids=lambda path: path.name)
def test_tutorial_runs(path, run):
    run(path.stem, "\n\n".join(cell.source for cell in notebook_of(path).cells if cell.cell_type == "code"))


def test_first_tutorial_runs_in_a_kernel_with_a_progress_bar_and_pictures(tmp_path, monkeypatch):
    for name in ("JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):  # Not the user's kernels or profile.
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    monkeypatch.delenv("MPLBACKEND")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    updates = []

    class Client(nbclient.NotebookClient):
        def process_message(self, msg, cell, cell_index):
            if msg["msg_type"] == "update_display_data":
                updates.append(msg["content"]["data"]["text/plain"])
            return super().process_message(msg, cell, cell_index)

    with tempfile.TemporaryDirectory() as sockets:  # Their paths must be short.
        manager = AsyncKernelManager(kernel_name="python3", transport="ipc", ip=f"{sockets}/kernel")
        client = Client(notebook_of(TUTORIALS[0]), km=manager, timeout=300)
        notebook = client.execute(cwd=str(tmp_path), cleanup_kc=True)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    streams = {name: "".join(o.text for o in outputs if o.get("name") == name) for name in ("stdout", "stderr")}
    assert any(re.fullmatch(r"Epoch 1/8 train [━·]{30} \d+/40  ce: \S+  \S+ steps/s  \S+ left", bar) for bar in updates)
    assert updates[-1] == "", "The last bar is cleared."
    assert "Epoch 8/8 | train ce: " in streams["stdout"]
    assert "FastEstimator-Train" not in streams["stdout"]
    assert "Warning" not in streams["stderr"]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 2


@pytest.mark.parametrize(("index", "paths"), [("tutorial/README.md", TUTORIALS), ("docs/index.md", PAGES[1:])])
def test_index_lists_everything(index, paths):
    text = (ROOT / index).read_text(encoding="utf-8")
    assert [path.name for path in paths if f"({path.name}" not in text and path != ROOT / index] == []


def test_site_builds_strictly_with_every_public_name_and_nothing_remote(tmp_path):
    pytest.importorskip("mkdocstrings", reason="The site needs the docs extra.")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert built.returncode == 0, built.stderr

    packages = [".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("fe/**/__init__.py")]
    public = ["fe.Estimator.predict", "fe.dataset.data.mnist.load_data"]
    for package in (package for package in packages if "._" not in package):
        public += [f"{package}.{name}" for name in getattr(importlib.import_module(package), "__all__", ())]
    pages = "".join(path.read_text(encoding="utf-8") for path in tmp_path.glob("api/*.html"))
    anchors = set(re.findall(r'id="(fe\.[\w.]+)"', pages))
    assert [name for name in public if name not in anchors] == [], "These need a docstring."

    remote = re.compile(r"""(\bsrc=|<link [^>]*href=|url\(|@import )["']?(https?:)?//""")
    files = [*tmp_path.rglob("*.html"), *tmp_path.rglob("*.css")]
    assert [path.name for path in files if remote.search(path.read_text(encoding="utf-8"))] == []
