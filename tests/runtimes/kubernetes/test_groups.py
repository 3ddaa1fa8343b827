"""A group whose members are on two nodes."""

import errno
import json
import re
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.chart_values import ACME_KEY
from harness.groups import await_reset, carries, connection, is_closed, listen, lookup, member
from harness.lab.cluster_release import SANDBOXES
from harness.lab.network import sh
from harness.sandboxes import REQUEST, allow
from harness.sockets import client
from harness.wait import eventually


def members_lease(node):
    """The second until which the node's pods may open flows within their groups."""
    [agent] = node.release.pods("agent", node.worker)
    held = sh("sh", "-c", f"cat /proc/{node.cluster.pid(agent)}/fdinfo/* 2>/dev/null; true")
    named = {
        item["id"]
        for item in json.loads(sh("bpftool", "-j", "map"))
        if item.get("name") == "members_lease"
    }
    [own] = named & set(map(int, re.findall(r"map_id:\s+(\d+)", held)))
    [entry] = json.loads(sh("bpftool", "-j", "map", "dump", "id", str(own)))
    return int.from_bytes(bytes(int(byte, 16) for byte in entry["value"]), sys.byteorder)


def test_members_on_two_nodes_reach_each_other_and_nothing_else_does(
    node, routed_node, create_on, cluster
):
    server = create_on(routed_node, extensions=member("spread", "server", "7000"))
    agent = create_on(node, extensions=member("spread", "agent", "8000"))
    assert (lookup(agent, "server"), lookup(server, "agent")) == (server.address, agent.address)
    assert is_closed(agent, server, 7001)

    # The node would take a connection from this port for one of the proxy's.
    with listen(server, 7000), agent.new_socket(server.address) as attempt:
        attempt.bind((agent.address, 9999))
        assert attempt.connect_ex((server.address, 7000)) == errno.ECONNREFUSED

    first_lease = members_lease(node)

    # Its own rule lets it out, so only the member's node stands in its way.
    stranger = create_on(node, allow(server.address))
    with listen(server, 7000), stranger.new_socket(server.address) as attempt:
        attempt.settimeout(0.5)
        with pytest.raises(TimeoutError):
            attempt.connect((server.address, 7000))
        with node.namespace.entered(), pytest.raises(OSError):
            socket.create_connection((server.address, 7000), 0.5)

    with connection(agent, server, 7000) as there, connection(server, agent, 8000) as back:
        assert carries(*there) and carries(*back)
        # Neither the API nor the member's own agent tells of this end.
        routed_node.stop(signal.SIGKILL)
        try:
            cluster.kubectl("delete", "pod", f"--namespace={SANDBOXES}", server.id, "--wait=false")
            await_reset(there[0], back[1])
            eventually(lambda: lookup(agent, "server") is None)
        finally:
            routed_node.start()
    eventually(lambda: members_lease(node) > first_lease, 60)


def test_replicas_that_race_give_a_name_once_in_each_tenant(platform, release):
    request = REQUEST | {"image": {"uri": platform.image}, "extensions": member("race", "db")}
    replicas = [pod["status"]["podIP"] for pod in release.pods("api")]
    assert len(replicas) == 2

    def create(replica, key):
        with client(headers={"OPEN-SANDBOX-API-KEY": key}, timeout=120) as http:
            return http.post(f"http://{replica}:8080/v1/sandboxes", json=request).status_code

    with ThreadPoolExecutor(4) as threads:
        statuses = list(threads.map(create, replicas * 2, [release.key] * 2 + [ACME_KEY] * 2))
    assert sorted(statuses[:2]) == sorted(statuses[2:]) == [202, 409]
