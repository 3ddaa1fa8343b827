"""Running the `sandgate` command."""

import subprocess

from harness.lab.node import BINARY


def sandgate(*arguments, prefix=(), **options):
    argv = [*prefix, BINARY, *map(str, arguments)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=60, check=False, **options)
