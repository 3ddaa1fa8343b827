import pytest

from conformance.platforms import PLATFORMS


@pytest.fixture(scope="package", params=PLATFORMS)
def shared_platform(request, world):
    platform = PLATFORMS[request.param](world)
    try:
        platform.start()
        yield platform
    finally:
        platform.close()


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


@pytest.fixture
def sandbox(sandboxes):
    return sandboxes.create()
