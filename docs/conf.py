"""Sphinx's settings for the manual. `make docs` builds it."""

import inspect
import os
import re
from pathlib import Path

from docutils import nodes
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx

import fastadv

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
EXAMPLES = sorted(ROOT.glob("examples/*.py"))

project = "fastadv"
release = fastadv.__version__
extensions = ["myst_parser", "numpydoc", "sphinx.ext.autosummary", "sphinx.ext.viewcode"]
templates_path = ["_templates"]
exclude_patterns = ["_templates"]
nitpicky = True

myst_heading_anchors = 4
highlight_language = "none"  # a block that names no language is a formula
autodoc_typehints = "none"  # the docstrings give the types, with their shapes
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"
smartquotes = False  # it would curl the quotes of options such as "auto"

html_theme = "furo"
html_title = f"fastadv {release}"
html_show_copyright = False
html_copy_source = False
html_static_path = ["_static"]
html_css_files = ["manual.css"]

# The page that shows each file from outside docs/.
PAGES = {
    ROOT / "README.md": DOCS / "index.md",
    ROOT / "CHANGELOG.md": DOCS / "generated/changelog.md",
    **{script: DOCS / f"generated/examples/{script.stem}.md" for script in EXAMPLES},
}

# The full name for each way in which a page may write a public name.
FULL_NAMES = {
    prefix + name: f"{module.__name__}.{name}"
    for module in (fastadv, fastadv.datasets, fastadv.metrics, fastadv.plot, fastadv.theory)
    for prefix in ("", f"{module.__name__}.", f"{module.__name__}.".removeprefix("fastadv."))
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}


def with_manual_links(text: str, file: Path) -> str:
    """Turn the links of a file in the repository into those of its page in the manual."""

    def relink(match: re.Match[str]) -> str:
        target = (file.parent / match[0]).resolve()
        return Path(os.path.relpath(PAGES.get(target, target), PAGES.get(file, file).parent)).as_posix()

    return re.sub(r"(?<=\]\()(?!https?:)[\w./-]+(?=[#)])", relink, text)


def write_pages(app: Sphinx) -> None:
    (DOCS / "generated/examples").mkdir(parents=True, exist_ok=True)
    changelog = ROOT / "CHANGELOG.md"
    PAGES[changelog].write_text(with_manual_links(changelog.read_text("utf-8"), changelog), "utf-8")
    for script in EXAMPLES:
        listing = f"```{{literalinclude}} /../examples/{script.name}\n:language: python\n```"
        PAGES[script].write_text(f"# {script.name}\n\n{listing}\n", "utf-8")


def read_page(app: Sphinx, name: str, source: list[str]) -> None:
    if name == "index":
        source[0] = with_manual_links((ROOT / "README.md").read_text("utf-8"), ROOT / "README.md") + source[0]
    elif "/" not in name:
        source[0] = with_manual_links(source[0], DOCS / f"{name}.md")


def link_public_names(app: Sphinx, page: nodes.document) -> None:
    """Make each public name that is set as code a link to its reference."""
    for code in list(page.findall(nodes.literal)):
        if code.astext() in FULL_NAMES and isinstance(code.parent, nodes.paragraph):
            link = pending_xref("", refdomain="py", reftype="obj", reftarget=FULL_NAMES[code.astext()])
            code.parent.replace(code, link)
            link += code


def skip_member(app: Sphinx, what: str, name: str, member: object, skip: bool, options: object) -> bool:
    """A class's page has the methods that fastadv defines. Its docstring lists the attributes."""
    return skip or not (
        inspect.isroutine(member) and (getattr(member, "__module__", None) or "").startswith("fastadv")
    )


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", write_pages)
    app.connect("source-read", read_page)
    app.connect("doctree-read", link_public_names)
    app.connect("autodoc-skip-member", skip_member)
