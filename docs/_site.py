"""MkDocs hooks that add the API reference, and the files outside docs/ that the manual links to."""

import os
import posixpath
import re
from pathlib import Path

import jupytext
from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
TUTORIALS = sorted(ROOT.glob("tutorial/*.py"))
LOADERS = "fe.dataset.data"
EXPORTS = {
    ".".join(path.parent.relative_to(ROOT).parts): "__all__" in path.read_text(encoding="utf-8")
    for path in ROOT.glob("fe/**/__init__.py")
}
PACKAGES = sorted([LOADERS, *(package for package, exports in EXPORTS.items() if exports and "._" not in package)])
TEXT = {".md", ".py", ".toml", ".yml", ".tsv", ""}
LINK = re.compile(r"(?P<code>^```.*?^```|`[^`\n]*`)|\]\((?P<path>[^)#:\s]+)(?P<anchor>#[^)]*)?\)", re.S | re.M)

sources = {}
"""The file that each added page was made from, by its place in the site."""


def on_config(config):
    sections = {title: pages for entry in config.nav for title, pages in entry.items()}
    sections["Tutorials"][1:] = map(place_of, TUTORIALS)
    sections["API"][:] = [{package: f"api/{package}.md"} for package in PACKAGES]


def on_files(files, config):
    for package in PACKAGES:
        files.append(File.generated(config, f"api/{package}.md", content=reference(package)))
    sources.clear()
    waiting = [*DOCS.glob("*.md"), *TUTORIALS]
    while waiting:
        path = waiting.pop()
        if path in sources.values() or not path.is_file():
            continue
        sources[place_of(path)] = path
        content = as_markdown(path) if path.suffix in TEXT else path.read_bytes()
        if DOCS not in path.parents:
            files.append(File.generated(config, place_of(path), content=content))
        if path.suffix in TEXT:
            waiting += [(path.parent / link["path"]).resolve() for link in LINK.finditer(content) if link["path"]]


def on_page_markdown(markdown, page, **_):
    """Links are written between files of the repository. Point them at those files' pages."""
    here = page.file.src_uri

    def relocate(link):
        if link["code"]:
            return (
                link[0] if link[0].startswith("```") else link[0].replace(r"\|", "|")
            )  # Only GitHub needs it escaped.
        target = place_of((sources[here].parent / link["path"]).resolve())
        return f"]({posixpath.relpath(target, posixpath.dirname(here) or '.')}{link['anchor'] or ''})"

    return LINK.sub(relocate, markdown) if here in sources else markdown


def place_of(path):
    """Where a file of the repository lies in the site."""
    if DOCS in path.parents:
        return path.relative_to(DOCS).as_posix()
    if path == ROOT / "README.md":
        return "overview.md"
    place = Path(os.path.relpath(path, ROOT)).as_posix().removeprefix(".")
    return f"{place.removesuffix(path.suffix)}.md" if path.suffix in TEXT else place


def as_markdown(path):
    if path in TUTORIALS:
        cells = jupytext.read(path).cells
        return "\n\n".join(f"```python\n{c.source}\n```" if c.cell_type == "code" else c.source for c in cells)
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return text
    return f"# {path.relative_to(ROOT).as_posix()}\n\n````{path.suffix[1:] or 'text'}\n{text}````\n"


def reference(package):
    """The page of a package, for mkdocstrings to fill in."""
    page = f"# {package}\n\n::: {package}\n"
    if package == LOADERS:
        page += "    options: {members: false}\n"
        for path in sorted(ROOT.joinpath(*package.split(".")).glob("[!_]*.py")):
            page += f"\n## {path.stem}\n\n::: {package}.{path.stem}\n"
            page += "    options: {members: [load_data], heading_level: 3}\n"
    elif package == "fe":  # The Estimator has predict and export from a private base.
        page += "    options: {inherited_members: true, show_bases: false}\n"
    return page
