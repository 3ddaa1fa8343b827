import pytest

from harness.gateway import serve_website
from harness.sandboxes import Sandboxes


@pytest.fixture(scope="module")
def pair(shared_node):
    """Two sandboxes that serve the mock website, and need a token."""
    with shared_node.namespace.entered(), Sandboxes(shared_node) as sandboxes:
        yield [serve_website(sandboxes.create(secure_access=True)) for _ in range(2)]
