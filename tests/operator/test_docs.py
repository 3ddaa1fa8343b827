"""The manual names only tests and pages that exist, and its first steps work as printed."""

import re
import subprocess
from pathlib import Path

from harness.lab.node import BINARY
from harness.paths import NODE_MODULES, REPOSITORY, TESTS


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_each_guarantee_names_a_real_test():
    named = set(re.findall(r"`(test_\w+)`", (REPOSITORY / "docs/security.md").read_text()))
    files = [file for file in TESTS.rglob("test_*.py") if not file.is_relative_to(NODE_MODULES)]
    real = {name for file in files for name in re.findall(r"def (test_\w+)", file.read_text())}
    assert named
    assert named - real == set()


def test_each_link_leads_somewhere():
    links = [
        (page, *link.partition("#")[::2])
        for page in [REPOSITORY / "README.md", *REPOSITORY.glob("docs/**/*.md")]
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text())
    ]
    assert links
    for page, path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (page, path, anchor)


def test_getting_started_works_as_printed(own_node, origin, tmp_path):
    page = (
        (REPOSITORY / "docs/getting-started.md").read_text().replace("api.example.com", origin.name)
    )
    [policy] = re.findall(r"(?s)```toml\n(.*?)```", page)
    (tmp_path / "agent.toml").write_text(policy)
    lines = "".join(re.findall(r"(?s)```console\n(.*?)```", page)).splitlines()
    script = "\n".join(line[2:] for line in lines if line.startswith("$ "))
    script = script.replace("sudo -E sandgate run", f"sandgate run --config {own_node.config}")
    script = f'exec 2>&1; PATH="{Path(BINARY).parent}:$PATH"\n{script}'
    printed = subprocess.check_output(["sh", "-c", script], cwd=tmp_path, text=True, input="")
    assert printed.splitlines() == [line for line in lines if not line.startswith("$ ")]
    [request] = origin.requests
    assert request.authorization == "Bearer replace-with-your-token"
