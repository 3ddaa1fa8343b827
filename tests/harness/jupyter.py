"""A sandbox that runs a real Jupyter server, as OpenSandbox's code interpreter image does.

The server and its kernels are installed beside the tests, and lent to the sandbox as volumes.
"""

import json
import shlex
import sys
from pathlib import Path

from opensandbox.models.sandboxes import Host, Volume

from harness.paths import NODE_MODULES

PORT = 44771
TOKEN = "jupyter-token"
# `npm ci --prefix tests` installs tslab, the JavaScript and TypeScript kernel of that image.
TSLAB = ["node", f"{NODE_MODULES}/tslab/bin/tslab", "kernel"]
NEEDED = {sys.prefix, sys.base_prefix, str(NODE_MODULES)}
# The `host` image has /usr already.
LENT = sorted(path for path in NEEDED if not Path(path).is_relative_to("/usr"))
# Python's kernel needs no description.
KERNELS = {
    "bash": [sys.executable, "-m", "bash_kernel", "-f"],
    "javascript": [*TSLAB, "--js", "--config-path"],
    "typescript": [*TSLAB, "--config-path"],
}


def jupyter_options():
    """What `Sandboxes.create` needs, on a node that allows the paths in `LENT`."""
    assert Path(TSLAB[1]).exists(), "run `npm ci --prefix tests`"
    # tslab looks for Node's types from the working directory.
    steps = [f"ln -s {shlex.quote(str(NODE_MODULES))} ."]
    for language, argv in KERNELS.items():
        spec = {"argv": [*argv, "{connection_file}"], "display_name": "Test", "language": language}
        directory = f"/opt/jupyter/kernels/{language}-kernel"
        steps.append(f"mkdir -p {directory}")
        steps.append(f"echo {shlex.quote(json.dumps(spec))} >{directory}/kernel.json")
    server = [sys.executable, "-m", "jupyter_server", "--allow-root", "--ip=127.0.0.1"]
    steps.append(f"exec {shlex.join(server)} --port={PORT}")
    return {
        "entrypoint": ["sh", "-ec", "\n".join(steps)],
        "env": {
            "JUPYTER_HOST": f"http://127.0.0.1:{PORT}",
            "JUPYTER_TOKEN": TOKEN,
            "JUPYTER_PATH": "/opt/jupyter",
        },
        "volumes": [
            Volume(name=f"lent{number}", host=Host(path=path), mountPath=path, readOnly=True)
            for number, path in enumerate(LENT)
        ],
    }
