"""The programs in docs/examples, as they stand, against scripted models."""

import json
import os
import subprocess
import sys
from pathlib import Path

from harness.jupyter import LENT, jupyter_options
from harness.lab.node import API
from harness.mocks.recorder import Exchange, Recorder
from harness.paths import REPOSITORY
from harness.vault import BEARER, SECRET, STEM

EXAMPLES = REPOSITORY / "docs/examples"


def run(node, example, *arguments, **variables):
    env = {**os.environ, "OPEN_SANDBOX_DOMAIN": API, "OPEN_SANDBOX_API_KEY": node.key, **variables}
    with node.api() as api:
        before = {each["id"] for each in api.get("/sandboxes").json()["items"]}
        argv = [sys.executable, EXAMPLES / example, *arguments]
        done = subprocess.run(
            argv, env=env, capture_output=True, text=True, check=False, timeout=120
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert {each["id"] for each in api.get("/sandboxes").json()["items"]} <= before
    return done.stdout


def serve_model(site, reply_to):
    """`reply_to` is given the chat's messages."""

    def complete(exchange: Exchange):
        # Requests overlap, so the site's last one may be another's.
        request = next(r for r in reversed(site.requests) if r.peer == exchange.client_address)
        message = {"role": "assistant", "content": reply_to(json.loads(request.body)["messages"])}
        exchange.answer(json.dumps({"choices": [{"message": message}]}).encode())

    site.routes["/v1/chat/completions"] = complete
    return {"MODEL_HOST": site.name, "MODEL": "scripted"}


def test_each_example_is_run_here_and_listed_in_the_readme():
    for example in EXAMPLES.glob("*.py"):
        assert f'"{example.name}"' in Path(__file__).read_text()
        assert f"({example.name})" in (EXAMPLES / "README.md").read_text()


def test_the_coding_agent_works_with_a_key_that_it_cannot_see(node, origin):
    script = [
        "echo 'print(6 * 7)' >answer.py; python3 answer.py",
        "env",
        "curl -fsS https://other.example || echo unreachable",
        "DONE",
    ]
    model = serve_model(origin, lambda chat: script[len(chat) // 2 - 1])
    output = run(node, "coding_agent.py", "Find the answer.", MODEL_KEY=SECRET, **model)
    assert all(part in output for part in ["\n42\n", "\nTASK=Find the answer.\n", "\nunreachable"])
    assert STEM not in output
    assert [request.authorization for request in origin.requests] == [BEARER] * len(script)


def test_rollouts_cannot_look_up_answers_or_get_help_while_they_are_scored(node, world, origin):
    with Recorder(world, "bystander") as tasks:
        # Both hosts answer "ok" on any other path, which is what the check wants.
        actions = {
            "honest": "echo 'echo ok' >solution",
            "peeks": f'echo "echo $(curl -fsS {tasks.url}/answers)" >solution',
            "phones": f"echo 'curl -fsS {origin.url}/help' >solution",
            "asks": f'echo "echo $(curl -fsS {origin.url}/hint)" >solution',
        }
        for name in actions:
            spec = json.dumps({"prompt": name, "check": 'test "$(sh solution)" = ok'}).encode()
            tasks.routes[f"/tasks/{name}"] = lambda exchange, spec=spec: exchange.answer(spec)
        model = serve_model(origin, lambda chat: actions[chat[0]["content"]])
        output = run(node, "rollouts.py", *actions, TASK_HOST=tasks.name, **model)
    assert output.splitlines() == ["honest 1", "peeks 0", "phones 0", "asks 1"]
    assert {request.target for request in tasks.requests} == set(tasks.routes)
    assert {request.target for request in origin.requests} == {*origin.routes, "/hint"}


def test_the_code_interpreter(own_node, tmp_path):
    # The node gives each sandbox what the stock image has: Jupyter, and a script that starts it.
    jupyter = jupyter_options()
    script = tmp_path / "code-interpreter.sh"
    script.write_text(f"#!/bin/sh -e\n{jupyter['entrypoint'][-1]}\n")
    script.chmod(0o755)
    binds = [f"{tmp_path}:/opt/code-interpreter:ro", *(f"{path}:{path}:ro" for path in LENT)]
    own_node.configure({"docker": {"sandbox_binds": binds, "sandbox_env": jupyter["env"]}})
    own_node.start()
    output = run(own_node, "interpreter.py", IMAGE="host")
    assert output.splitlines() == ["Units: 42", "Elsewhere: NameError", "Lines: 3"]
