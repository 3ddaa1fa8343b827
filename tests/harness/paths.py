"""Places in the checkout."""

from pathlib import Path

HARNESS = Path(__file__).resolve().parent
TESTS = HARNESS.parent
REPOSITORY = TESTS.parent
NODE_MODULES = TESTS / "node_modules"
