"""A sandbox that runs a real Jupyter server, as OpenSandbox's code interpreter image does.

The server and its kernels are those of the test interpreter, lent to the sandbox as volumes.
"""

import json
import shlex
import sys
from pathlib import Path

from opensandbox.models.sandboxes import Host, Volume

PORT = 44771
TOKEN = "jupyter-token"
# The `host` image has /usr already.
LENT = sorted({path for path in (sys.prefix, sys.base_prefix) if not path.startswith("/usr")})
# Python's kernel needs no description.
KERNELS = {
    "bash": [sys.executable, "-m", "bash_kernel", "-f"],
    "typescript": [str(Path(sys.prefix, "bin/deno")), "jupyter", "--kernel", "--conn"],
}


def jupyter_options():
    """What `Sandboxes.create` needs, on a node that allows the paths in `LENT`."""
    steps = []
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
            Volume(name=f"python{number}", host=Host(path=path), mountPath=path, readOnly=True)
            for number, path in enumerate(LENT)
        ],
    }
