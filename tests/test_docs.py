"""The manual stays true to the product."""

import ast
import re
import shlex

import pytest

from report.reporting import recording
from support.tools import ROOT, cli

ENGLISH, CHINESE = ROOT / "README.md", ROOT / "README.zh-CN.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ENGLISH, CHINESE, *MANUAL]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def links(page):
    return re.findall(r"\]\((.*?)\)", page.read_text())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_troubleshooting_is_headed_by_words_that_the_product_says():
    said = [
        node.value
        for path in (ROOT / "agent").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    headings = re.findall(r"^### .*", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    quotes = re.findall(r"`([^`]+)`", "\n".join(headings))
    parts = [part.strip() for quote in quotes for part in quote.split("...")]
    assert len(parts) > 20
    assert [part for part in parts if not any(part in text for text in said)] == []


def test_both_readmes_have_the_same_commands_output_and_links():
    assert len(commands(ENGLISH)) > 10
    assert commands(CHINESE) == commands(ENGLISH)
    assert blocks(CHINESE, "text") == blocks(ENGLISH, "text")
    assert links(ENGLISH)[0] == CHINESE.name
    assert links(CHINESE) == [ENGLISH.name, *links(ENGLISH)[1:]]


def test_the_readme_links_to_every_page():
    assert {f"docs/{page.name}" for page in MANUAL} <= set(links(ENGLISH))


def test_the_readme_shows_what_report_says_of_its_recording():
    (shown,) = blocks(ENGLISH, "text")
    assert shown in cli("report", recording("h100-steps-before")).stdout


def test_the_manual_stays_short():
    pages = [*PAGES, ROOT / "CHANGELOG.md"]
    words = {page.name: len(page.read_text().split()) for page in pages}  # as `wc -w` counts
    assert sum(words.values()) < 17_000, words
