"""The manual names only tests and pages that exist."""

import re
from pathlib import Path

TOP = Path(__file__).parents[1]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_each_guarantee_names_a_real_test():
    named = set(re.findall(r"`(test_\w+)`", (TOP / "docs/security.md").read_text()))
    files = [*TOP.glob("tests/test_*.py"), *TOP.glob("tests/*/test_*.py")]
    real = {name for file in files for name in re.findall(r"def (test_\w+)", file.read_text())}
    assert named
    assert named - real == set()


def test_each_link_leads_somewhere():
    links = [
        (page, *link.partition("#")[::2])
        for page in [TOP / "README.md", *TOP.glob("docs/**/*.md")]
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text())
    ]
    assert links
    for page, path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (page, path, anchor)
