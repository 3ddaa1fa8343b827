from pathlib import Path

import pytest

from harness.chart_values import VALUES
from harness.kubernetes import Kubernetes
from harness.manifests import Manifests


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker("kubernetes")


@pytest.fixture(scope="package")
def shared_platform(world):
    platform = Kubernetes(world, VALUES)
    try:
        platform.start()
        yield platform
    finally:
        platform.close()


@pytest.fixture
def cluster(platform):
    return platform.cluster


@pytest.fixture
def release(platform):
    return platform.release


@pytest.fixture(scope="package")
def routed_node(shared_platform):
    """A second node. The first has a bridge, and this one a route to each pod."""
    node = shared_platform.add_node("ptp")
    node.start()
    return node


@pytest.fixture(params=["bridge", "ptp"])
def either_node(request, node):
    return node if request.param == "bridge" else request.getfixturevalue("routed_node")


@pytest.fixture
def create_on(platform):
    """Returns a function that creates a sandbox on a node."""
    made = []

    def create(node, *rules, **options):
        with platform.placing_on(node) as sandboxes:
            made.append(sandboxes.create(*rules, **options))
        assert node.pod(made[-1].id)["spec"]["nodeName"] == node.worker.name
        return made[-1]

    yield create
    for sandbox in made:
        sandbox.sdk.close()


@pytest.fixture
def manifests(platform):
    with Manifests(platform) as manifests:
        yield manifests
