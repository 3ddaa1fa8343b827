"""Every tool of OpenSandbox's MCP server, over stdio."""

import sys
from contextlib import contextmanager
from datetime import datetime

import pytest
from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters

from harness.lab.node import API
from harness.sdk_driver import every_route
from harness.sockets import client
from harness.wait import eventually


class Tools:
    def __init__(self, portal, session):
        self.portal, self.session = portal, session
        self.unused = {tool.name for tool in portal.call(session.list_tools).tools}

    def __call__(self, name, **arguments):
        self.unused.discard(name)
        result = self.portal.call(self.session.call_tool, name, arguments)
        if result.is_error:
            raise ToolFailed(result.content[0].text)
        return result.structured_content


class ToolFailed(Exception):
    pass


@contextmanager
def mcp_server(node, proxied):
    server = StdioServerParameters(
        command=sys.executable,
        args=["-m", "opensandbox_mcp", "--domain", API, *["--use-server-proxy"] * proxied],
        env={"OPEN_SANDBOX_API_KEY": node.key},
    )
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(Client(server, read_timeout_seconds=60)) as session,
    ):
        yield Tools(portal, session)


@every_route
def test_every_tool_works(node, api, proxied):
    with mcp_server(node, proxied) as tools:
        made = tools(
            "sandbox_create",
            image="host",
            entrypoint=["python3", "-m", "http.server", "8000"],
            metadata={"story": "mcp"},
            network_policy={"egress": [{"action": "allow", "target": "allowed.example"}]},
        )

        def tool(name, **arguments):
            return tools(name, sandbox_id=made["sandbox_id"], **arguments)

        try:
            lifecycle(tool, made)
            listed = tools("sandbox_list", filter={"metadata": {"story": "mcp"}})
            assert [info["id"] for info in listed["sandbox_infos"]] == [made["sandbox_id"]]
            commands(tool)
            files(tool)
            port(tool, proxied)
        finally:
            tool("sandbox_kill")
        assert api.get(f"/sandboxes/{made['sandbox_id']}").status_code == 404
        assert tools.unused == set()


def lifecycle(tool, made):
    def expiry(info):
        return datetime.fromisoformat(info["expires_at"])

    assert tool("sandbox_connect")["info"]["status"]["state"] == "Running"
    assert tool("sandbox_healthcheck")["healthy"]
    assert tool("sandbox_get_metrics")["memory_total_in_mib"] == 2048
    renewed = tool("sandbox_renew", timeout_seconds=3600)
    assert expiry(tool("sandbox_get_info")) == expiry(renewed) > expiry(made["info"])


def commands(tool):
    def succeeds(command):
        return tool("command_run", command=command)["exit_code"] == 0

    ran = tool("command_run", command="pwd", working_directory="/tmp")
    assert [line["text"].strip() for line in ran["logs"]["stdout"]] == ["/tmp"]
    assert succeeds("curl -fsS --max-time 10 https://allowed.example")
    assert not succeeds("curl -fsS --max-time 10 https://denied.example")

    job = tool("command_run", command="echo $$ >job; exec sleep 600", background=True)
    eventually(lambda: succeeds("kill -0 $(cat job)"))
    tool("command_interrupt", execution_id=job["id"])
    eventually(lambda: not succeeds("kill -0 $(cat job)"))


def files(tool):
    def found():
        return [each["path"] for each in tool("file_search", path="/tmp/d", pattern="*")["result"]]

    tool("file_create_directories", entries=[{"path": "/tmp/d"}])
    assert found() == []
    tool("file_write", path="/tmp/d/a", content="one two")
    change = {"path": "/tmp/d/a", "old_content": "two", "new_content": "three"}
    assert tool("file_replace_contents", entries=[change])["result"][0]["replaced_count"] == 1
    tool("file_move", entries=[{"source": "/tmp/d/a", "destination": "/tmp/d/b"}])
    assert found() == ["/tmp/d/b"]
    assert tool("file_read", path="/tmp/d/b")["content"] == "one three"
    tool("file_delete", paths=["/tmp/d/b"])
    assert found() == []
    tool("file_delete_directories", paths=["/tmp/d"])
    with pytest.raises(ToolFailed):
        found()


def port(tool, proxied):
    tool("file_write", path="/workspace/page", content="hello")
    endpoint = tool("sandbox_get_endpoint", port=8000)
    assert ("/proxy/" in endpoint["endpoint"]) == proxied
    with client(headers=endpoint["headers"]) as browser:
        eventually(lambda: browser.get(f"http://{endpoint['endpoint']}/page").text == "hello")
