from contextlib import closing

import pytest

from harness.platforms import Docker, Local


@pytest.fixture(params=[Local, Docker])
def platform(request, world):
    with closing(request.param(world)) as platform, platform.node.namespace.entered():
        platform.start()
        yield platform
        platform.reset()
