"""Fixtures on top of `shared_platform`, which each suite below defines."""

import pytest


@pytest.fixture
def platform(shared_platform):
    """The test runs in its node's namespace, and may stop or reconfigure its server."""
    with shared_platform.node.namespace.entered():
        yield shared_platform
        shared_platform.reset()


@pytest.fixture
def node(platform):
    return platform.node


@pytest.fixture
def sandboxes(platform):
    sandboxes = platform.sandboxes()
    yield sandboxes
    for sandbox in sandboxes.made:
        sandbox.sdk.close()
