"""The filtering resolver, asked with dig from inside a sandbox."""

import socket
import threading
import time

import dns.message
import dns.rcode

from harness.lab.network import sh
from harness.lab.world import ECHO_PORT, NAME_SERVER, OTHER, SITE, SITE_V6
from harness.observe import capture
from harness.sandboxes import Sandboxes, allow, deny
from harness.sockets import echoes
from harness.wait import eventually


def test_a_denied_name_is_nxdomain_everywhere_and_no_query_leaves(sandboxes, node):
    sandbox = sandboxes.create(allow("allowed.example"))
    with capture(node) as reached:
        for server in ["", f"@{NAME_SERVER}", "@192.0.2.99", "@2001:db8::99"]:
            for transport in ["+notcp", "+tcp"]:
                for kind in ["A", "AAAA", "TXT", "ANY", "HTTPS"]:
                    answer = sandbox.output(f"dig {server} {transport} {kind} denied.example")
                    assert "status: NXDOMAIN" in answer
    assert reached == []
    assert "sandgate: default deny (networkPolicy)" in answer


def test_an_allowed_name_gets_its_real_addresses_from_any_resolver_address(sandboxes):
    sandbox = sandboxes.create(allow("allowed.example"))
    for server in ["", "@192.0.2.99", "@2001:db8::99", "+tcp @192.0.2.99"]:
        assert sandbox.resolve(f"{server} AlLoWeD.example") == [SITE]
    assert sandbox.resolve("allowed.example", "AAAA") == [SITE_V6]


def test_a_name_that_only_resembles_an_allowed_one_does_not_leave(sandboxes, node):
    sandbox = sandboxes.create(deny("no.sites.example"), allow("*.sites.example"))
    with capture(node) as reached:
        for name in ["sites.example", "xsites.example", r"a\.sites.example", "no.sites.example"]:
            assert "status: NXDOMAIN" in sandbox.output(f"dig '{name}'")
    assert reached == []


def test_the_cache_is_shared_but_never_answers_past_a_policy(sandboxes, world):
    world.zone.add("cached.example", "A", SITE)
    first, second = (sandboxes.create(allow("cached.example")) for _ in range(2))
    assert first.resolve("cached.example") == second.resolve("cached.example") == [SITE]
    assert world.zone.queries.count("cached.example") == 1
    assert not second.is_refused(SITE, ECHO_PORT)
    assert sandboxes.create().resolve("cached.example") == []


def test_a_large_answer_is_truncated_and_then_served_over_tcp(sandboxes, world):
    addresses = [f"192.0.2.{host}" for host in range(1, 200)]
    world.zone.add("large.example", "A", *addresses)
    sandbox = sandboxes.create(allow("large.example"))
    assert " tc " in sandbox.output("dig +ignore large.example")
    assert sorted(sandbox.resolve("large.example")) == sorted(addresses)


def test_each_link_of_a_chain_resolves_and_unrelated_records_open_nothing(sandboxes, world):
    world.zone.add("www.sites.example", "CNAME", "edge.cdn.test.")
    world.zone.add("edge.cdn.test", "CNAME", "pop.cdn.test.")
    world.zone.add("pop.cdn.test", "A", SITE)
    world.zone.add("stray.test", "A", OTHER, under="www.sites.example")
    sandbox = sandboxes.create(allow("www.sites.example"))
    assert sandbox.resolve("edge.cdn.test") == []

    assert sandbox.resolve("www.sites.example", "CNAME") == ["edge.cdn.test."]
    assert sandbox.resolve("edge.cdn.test", "CNAME") == ["pop.cdn.test."]
    assert sandbox.resolve("pop.cdn.test") == [SITE]
    assert not sandbox.is_refused(SITE, ECHO_PORT)
    assert sandbox.resolve("www.sites.example") == ["edge.cdn.test.", "pop.cdn.test.", SITE]
    assert sandbox.fetch("https://www.sites.example")["server"] == SITE

    assert sandbox.resolve("stray.test") == []
    assert sandbox.is_refused(OTHER, ECHO_PORT)
    sandbox.sdk.delete_egress_rules(["www.sites.example"])
    assert sandbox.resolve("pop.cdn.test") == []


def test_a_chain_that_loops_fails_at_once(sandboxes, world):
    world.zone.add("loop.example", "CNAME", "loop.example.")
    assert "status: SERVFAIL" in sandboxes.create(allow("loop.example")).output("dig loop.example")


def test_an_address_outlives_its_ttl_and_the_web_lane_follows_the_name(sandboxes, world):
    world.zone.add("brief.sites.example", "A", SITE, ttl=2)
    sandbox = sandboxes.create(allow("brief.sites.example"))
    assert sandbox.resolve("brief.sites.example") == [SITE]
    stream = sandbox.connect(SITE, ECHO_PORT)
    world.zone.add("brief.sites.example", "A", OTHER, ttl=2)
    time.sleep(2.5)

    assert sandbox.resolve("brief.sites.example") == [OTHER]
    assert echoes(stream)
    assert not sandbox.is_refused(SITE, ECHO_PORT)
    pinned = f"--resolve brief.sites.example:443:{SITE} https://brief.sites.example"
    assert sandbox.fetch(pinned)["server"] == OTHER


class Upstream:
    """A name server that can be made "silent", "refusing" or "sound"."""

    def __init__(self, world, mood):
        self.zone, self.mood = world.zone, mood
        with world.namespace.entered():
            self.socket = socket.socket(type=socket.SOCK_DGRAM)
        self.socket.bind((NAME_SERVER, 0))
        self.address = f"{NAME_SERVER}:{self.socket.getsockname()[1]}"
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self):
        while True:
            query, client = self.socket.recvfrom(4096)
            if self.mood == "sound":
                self.socket.sendto(self.zone.answer(query, datagram=True), client)
            elif self.mood == "refusing":
                reply = dns.message.make_response(dns.message.from_wire(query))
                reply.set_rcode(dns.rcode.REFUSED)
                self.socket.sendto(reply.to_wire(), client)


def test_a_dead_upstream_gives_servfail_leaks_nothing_and_is_used_when_it_is_back(own_node, world):
    upstream = Upstream(world, "sound")
    own_node.configure({"egress": {"dns_upstreams": [upstream.address]}})
    own_node.start()
    sandbox = Sandboxes(own_node).create(allow("*.example"))
    assert sandbox.resolve("other.example") == [OTHER]

    def open_sockets():
        return sh("ss", "-Huan").count("\n")

    before, upstream.mood = open_sockets(), "silent"
    with capture(own_node) as reached, sandbox.connect(OTHER, 53, socket.SOCK_DGRAM) as stub:
        stub.settimeout(30)
        for name in ["allowed.example", *(f"n{number}.example" for number in range(30))]:
            stub.send(dns.message.make_query(name, "A").to_wire())
        codes = {dns.message.from_wire(stub.recv(512)).rcode() for _ in range(31)}
    assert codes == {dns.rcode.SERVFAIL}
    # Neither the address that the sandbox asked, nor any other, stood in for the upstream.
    assert set(reached) == {NAME_SERVER}
    assert "cannot resolve" in own_node.log.read_text()
    assert sandbox.is_refused(SITE, ECHO_PORT)
    assert sandbox.fetch(f"--resolve other.example:443:{OTHER} https://other.example")
    eventually(lambda: open_sockets() <= before)

    upstream.mood = "sound"
    assert sandbox.resolve("allowed.example") == [SITE]


def test_the_very_first_query_gets_past_silent_and_refusing_upstreams(own_node, world):
    moods = ["silent", "silent", "refusing", "sound"]
    own_node.configure({"egress": {"dns_upstreams": [Upstream(world, m).address for m in moods]}})
    own_node.start()
    sandbox = Sandboxes(own_node).create(allow("allowed.example"))
    assert sandbox.resolve("+tries=1 allowed.example") == [SITE]
