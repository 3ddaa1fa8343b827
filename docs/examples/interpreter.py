"""Runs code in Jupyter kernels, in a sandbox that can reach nothing."""

import os

from code_interpreter import CodeInterpreterSync
from opensandbox import SandboxSync
from opensandbox.models.sandboxes import NetworkPolicy

sandbox = SandboxSync.create(
    os.environ.get("IMAGE", "opensandbox/code-interpreter:v1.1.0"),
    entrypoint=["/opt/code-interpreter/code-interpreter.sh"],
    network_policy=NetworkPolicy(),
)
try:
    sandbox.files.write_file("/tmp/sales.csv", "month,units\nMay,12\nJune,30\n")
    with CodeInterpreterSync.create(sandbox) as interpreter:
        codes = interpreter.codes

        # A context keeps its variables from one run to the next.
        first = codes.create_context("python")
        codes.run("import csv; rows = list(csv.DictReader(open('/tmp/sales.csv')))", context=first)
        print("Units:", codes.run("sum(int(row['units']) for row in rows)", context=first).text)

        # Another has none of them. An error is a value, and not an exception.
        second = codes.create_context("python")
        print("Elsewhere:", codes.run("rows", context=second).error.name)

        print("Lines:", codes.run("wc -l </tmp/sales.csv", language="bash").text)
finally:
    sandbox.destroy()
