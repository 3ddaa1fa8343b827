"""A batch of RL rollouts. Each reaches less as it goes: the task server and the model while it
is set up, only the model while it acts, and nothing while it is scored."""

import asyncio
import json
import os
import sys

from opensandbox import Sandbox
from opensandbox.models.sandboxes import NetworkPolicy, NetworkRule

TASK_HOST, MODEL_HOST = os.environ["TASK_HOST"], os.environ["MODEL_HOST"]


async def rollout(task):
    rules = [NetworkRule(action="allow", target=host) for host in (TASK_HOST, MODEL_HOST)]
    sandbox = await Sandbox.create(
        os.environ.get("IMAGE", "host"),
        metadata={"task": task},
        network_policy=NetworkPolicy(egress=rules),
    )

    async def curl(*arguments):
        run = await sandbox.commands.run(["curl", "-fsS", *arguments])
        if run.exit_code != 0:
            raise RuntimeError(f"task {task}: {run}")
        return run.text

    try:
        # Set up. The check is kept out here until the acting is over.
        spec = json.loads(await curl(f"https://{TASK_HOST}/tasks/{task}"))

        # Act. A rule is gone once this call returns, and so are the connections that it allowed.
        await sandbox.delete_egress_rules([TASK_HOST])
        chat = {
            "model": os.environ["MODEL"],
            "messages": [{"role": "user", "content": spec["prompt"]}],
        }
        url = f"https://{MODEL_HOST}/v1/chat/completions"
        reply = await curl("-H", "Content-Type: application/json", "-d", json.dumps(chat), url)
        await sandbox.commands.run(json.loads(reply)["choices"][0]["message"]["content"])

        # Score. What the model left behind runs with no network at all.
        await sandbox.delete_egress_rules([MODEL_HOST])
        return int((await sandbox.commands.run(spec["check"])).exit_code == 0)
    finally:
        await sandbox.destroy()


async def main(tasks):
    for task, reward in zip(tasks, await asyncio.gather(*map(rollout, tasks)), strict=True):
        print(task, reward)


asyncio.run(main(sys.argv[1:]))
