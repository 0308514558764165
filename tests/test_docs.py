"""Test the manual's snippets and links, the demo, and the docstring of every public name."""

import doctest
import inspect
import re
import runpy
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, TypeAliasType

import matplotlib.pyplot as plt
import pytest
from numpydoc.validate import validate

import fastadv

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
# A Python block, and the text block with its output if one follows.
SNIPPET = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
NUMBER = re.compile(r" *(-?\d+\.?\d*) *")

MODULES = [fastadv, *filter(inspect.ismodule, map(vars(fastadv).get, fastadv.__all__))]
NAMES = [
    f"{module.__name__}.{name}"
    for module in MODULES
    for name in module.__all__
    if not isinstance(getattr(module, name), ModuleType | TypeAliasType)
]
METHODS = [
    f"{owner}.{name}"
    for owner in NAMES
    for name, member in inspect.getmembers(resolve_name(owner), inspect.isroutine)
    if not name.startswith("_") and (getattr(member, "__module__", None) or "").startswith("fastadv")
]
# An extended summary and "See Also" are optional, a summary starts beside the quotes, and a single
# return value may have a name.
WAIVED_CHECKS = {"ES01", "SA01", "GL01", "RT02"}


def assert_output_matches(actual, expected):
    """Require equal text, and numbers that differ by at most one unit in the last printed digit."""
    assert NUMBER.sub("#", actual).split() == NUMBER.sub("#", expected).split(), actual
    for actual_number, expected_number in zip(NUMBER.findall(actual), NUMBER.findall(expected), strict=True):
        decimal_count = max(len(number.partition(".")[2]) for number in (actual_number, expected_number))
        assert abs(float(actual_number) - float(expected_number)) < 1.5 * 10.0**-decimal_count, actual


def get_heading_anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)$", SNIPPET.sub("", page.read_text("utf-8")))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if SNIPPET.search(page.read_text("utf-8"))], ids=lambda page: page.name
)
def test_snippets_print_the_documented_output(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    namespace = {"__name__": "__main__"}
    for code, expected_output in SNIPPET.findall(page.read_text("utf-8")):
        exec(code, namespace)
        assert_output_matches(capsys.readouterr().out, expected_output)
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_and_anchors_exist(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in get_heading_anchors(target)


def test_speed_tables_match_the_saved_results():
    """If this fails, run bench/report.py."""
    report = runpy.run_path(str(ROOT / "bench/report.py"))
    for page in report["PAGES"]:
        text = page.read_text("utf-8")
        assert text == report["render_page"](text, report["load_machines"]())


@pytest.mark.parametrize("name", NAMES + METHODS)
def test_docstrings_are_complete(name):
    waived = WAIVED_CHECKS | ({"EX01"} if name in METHODS else set())  # the class has the example
    assert [error for error in validate(name)["errors"] if error[0] not in waived] == []


@pytest.mark.parametrize("name", NAMES)
def test_docstring_examples_run_in_an_empty_namespace(name):
    """pytest runs doctests in their module's namespace, which hides a missing import."""
    example = doctest.DocTestParser().get_doctest(resolve_name(name).__doc__, {}, name, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0


def test_only_models_splitters_and_styles_are_untyped():
    untyped = {
        parameter.name
        for name in NAMES + METHODS
        for parameter in inspect.signature(resolve_name(name)).parameters.values()
        if parameter.annotation in (Any, "Any")
    }
    assert untyped <= {"model", "estimator", "teacher", "coef", "cv", "line_style"}  # coef may be a model


def test_api_reference_lists_every_public_name():
    blocks = re.findall(
        r"currentmodule:: (\S+)(.*?)```", (ROOT / "docs/api.md").read_text("utf-8"), re.DOTALL
    )
    listed = [f"{module}.{name}" for module, block in blocks for name in re.findall(r"(?m)^ +(\w+)$", block)]
    assert sorted(listed) == sorted(NAMES)


def test_demo_prints_equal_losses_for_exact_and_refit(capsys):
    runpy.run_path(str(ROOT / "examples/demo.py"), run_name="__main__")
    exact, refit = map(float, re.findall(r"method='\w+' +(\S+)", capsys.readouterr().out))
    assert exact == pytest.approx(refit, rel=1e-9)
