from pathlib import Path

import pytest

from harness.lab.network import sh
from harness.lab.node import BINARY
from harness.paths import REPOSITORY


@pytest.fixture(scope="session")
def package(tmp_path_factory):
    directory = tmp_path_factory.mktemp("package")
    sh("strip", "-o", str(directory / "sandgate"), BINARY)
    build = ["env", "DPKG_DEB_COMPRESSOR_TYPE=none", f"{REPOSITORY}/control/deploy/debian/build"]
    return Path(sh(*build, str(directory / "sandgate"), str(directory)).strip())
