"""A coding agent that calls a model from inside its sandbox, and never holds the model's key."""

import os
import sys

from opensandbox import SandboxSync
from opensandbox.models.execd import RunCommandOpts
from opensandbox.models.sandboxes import NetworkPolicy, NetworkRule

MODEL_HOST = os.environ["MODEL_HOST"]

# This runs in the sandbox. The key that it sends is a dummy, which the edge replaces.
AGENT = """
import json, os, subprocess, urllib.request

rules = "Reply with one shell command and nothing else, or with DONE when the task is done."
chat = [{"role": "system", "content": rules}, {"role": "user", "content": os.environ["TASK"]}]
for _ in range(20):
    request = urllib.request.Request(
        os.environ["MODEL_URL"],
        json.dumps({"model": os.environ["MODEL"], "messages": chat}).encode(),
        {"Authorization": "Bearer dummy", "Content-Type": "application/json"},
    )
    reply = json.load(urllib.request.urlopen(request))["choices"][0]["message"]
    if reply["content"].strip() == "DONE":
        break
    output = subprocess.getoutput(reply["content"])
    print("$", reply["content"], output, sep="\\n")
    chat += [reply, {"role": "user", "content": output or "(no output)"}]
else:
    raise SystemExit("the model did not finish")
"""

sandbox = SandboxSync.create(
    os.environ.get("IMAGE", "host"),
    network_policy=NetworkPolicy(egress=[NetworkRule(action="allow", target=MODEL_HOST)]),
)
try:
    sandbox.credential_vault.create(
        credentials=[{"name": "model", "source": {"value": os.environ["MODEL_KEY"]}}],
        bindings=[
            {
                "name": "chat",
                "match": {"hosts": [MODEL_HOST], "paths": ["/v1/chat/completions"]},
                "auth": {"type": "bearer", "credential": "model"},
            }
        ],
    )
    variables = {
        "TASK": sys.argv[1],
        "MODEL": os.environ["MODEL"],
        "MODEL_URL": f"https://{MODEL_HOST}/v1/chat/completions",
    }
    run = sandbox.commands.run(["python3", "-c", AGENT], opts=RunCommandOpts(envs=variables))
    print(run)
finally:
    sandbox.destroy()
sys.exit(run.exit_code)
