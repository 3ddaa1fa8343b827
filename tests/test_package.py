"""The Debian package, unpacked away from the checkout."""

import configparser
from pathlib import Path

import lab.node
from lab.network import sh
from lab.world import OTHER, SITE
from support import Sandboxes, allow

CHECKOUT = Path(__file__).parents[1]


def test_the_package_runs_a_sandbox_with_no_checkout(own_node, tmp_path, monkeypatch):
    build = ["env", "DPKG_DEB_COMPRESSOR_TYPE=none", f"{CHECKOUT}/control/deploy/debian/build"]
    package, root = Path(sh(*build, lab.node.BINARY, str(tmp_path)).strip()), tmp_path / "root"
    assert {"libc6", "nftables,", "runc"} < set(sh("dpkg-deb", "-f", package, "Depends").split())
    sh("dpkg-deb", "--extract", package, root)
    package.unlink()

    unit = configparser.ConfigParser()
    unit.read(root / "lib/systemd/system/sandgate.service")
    program, verb, option, config = unit["Service"]["ExecStart"].split()
    program, config = root / program[1:], root / config[1:]
    assert (verb, option, config.stat().st_mode & 0o777) == ("serve", "--config", 0o600)
    assert unit["Service"]["KillMode"] == "process"

    hidden = f'mount -t tmpfs none "{CHECKOUT}" && cd / && exec "{program}" "$@"'
    wrapper = tmp_path / "sandgate"
    wrapper.write_text(f"#!/bin/sh\nexec unshare --mount sh -c '{hidden}' sh \"$@\"\n")
    wrapper.chmod(0o755)
    monkeypatch.setattr(lab.node, "BINARY", str(wrapper))
    own_node.start()
    sandbox = Sandboxes(own_node).create(allow(SITE))
    sandbox.fetch(f"http://{SITE}")
    sandbox.curl_fails(f"http://{OTHER}")
    with own_node.api() as api:
        assert "<html" in api.get(f"http://{lab.node.API}/").text
    program.unlink()
