"""The JavaScript SDK. The story and its assertions are in javascript/story.mjs."""

import os
import subprocess
from pathlib import Path

import pytest

from harness.lab.node import API

STORY = Path(__file__).with_name("javascript") / "story.mjs"


@pytest.mark.parametrize("route", ["direct", "proxied"])
def test_every_public_method_works_or_answers_501(node, origin, route):
    # In capitals, because a secret is scrubbed from replies.
    origin.routes["/auth"] = lambda it: it.answer(f"{origin.last.authorization.upper()}.".encode())
    env = {**os.environ, "OPEN_SANDBOX_DOMAIN": API, "OPEN_SANDBOX_API_KEY": node.key}
    argv = ["node", STORY, route, origin.name]
    story = subprocess.run(argv, env=env, capture_output=True, text=True, check=False, timeout=120)
    assert (story.returncode, story.stdout) == (0, "The end.\n"), story.stderr
