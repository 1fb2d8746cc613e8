"""The docs agree with the code, and every link, path and test that they name exists."""

import re

import pytest
from support import manx

from manx_tools.node import ROOT

FOLDERS = ["accel", "deploy", "docs", "examples", "faas", "kmod", "runtime", "tests", "tools"]
NESTED = [page for folder in FOLDERS for page in (ROOT / folder).rglob("*.md")]
PAGES = sorted(page for page in [*ROOT.glob("*.md"), *NESTED] if "node_modules" not in page.parts)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """What GitHub makes of the page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each link that stays in the repository."""
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page.relative_to(ROOT)}: {target}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_every_page_can_be_reached_from_the_readme():
    reached = [ROOT / "README.md"]
    for page in reached:
        reached += {target for target, _ in links(page) if target in PAGES} - set(reached)
    assert sorted(reached) == PAGES


def test_each_promise_names_a_test_that_exists():
    text = (ROOT / "docs/promises.md").read_text()
    cells = re.findall(r"^\| (?!Promise \|).* \| (.*) \|$", text, flags=re.MULTILINE)
    assert cells
    for cell in cells:
        file, _, test = cell.strip("`").partition("::")
        assert f"\ndef {test}(" in (ROOT / "tests" / file).read_text(), cell


@pytest.mark.parametrize("name", ["command.md", "configuration.md"])
def test_the_generated_reference_is_current(name, tmp_path):
    manx("manual", "--markdown", tmp_path)
    committed = (ROOT / "docs/reference" / name).read_text()
    assert committed == (tmp_path / name).read_text(), "run `make docs`"


def test_every_configuration_key_has_a_doc_comment():
    page = (ROOT / "docs/reference/configuration.md").read_text()
    assert re.findall(r"^.*\|  \|$", page, flags=re.MULTILINE) == []
