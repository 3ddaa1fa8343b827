"""The server is killed at random moments.

SANDGATE_KILLS sets how often, and SANDGATE_SEED the requests and the delays. The scheduler has its
say too, so a seed makes a failure likely to return, and not certain.
"""

import os
import signal
import socket
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path
from random import Random

import httpx
import pytest

from harness.lab.node import BINARY
from harness.lab.world import ECHO_PORT, SITE
from harness.leaks import knocking, nothing_denied_arrives
from harness.observe import cgroups
from harness.platforms import Docker, Local
from harness.random_clients import Client
from harness.sandboxes import REQUEST, allow
from harness.sockets import echoes
from harness.wait import eventually

SEED = os.environ.get("SANDGATE_SEED", "1")
CLIENTS = 3


def kill_while_starting(node, delay):
    env = os.environ | ({"DOCKER_HOST": node.docker.host} if node.docker else {})
    with node.log.open("a") as log:
        argv = [BINARY, "serve", "--config", node.config]
        server = subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=log, env=env)
    time.sleep(delay)
    server.kill()
    assert server.wait() == -signal.SIGKILL, node.log.read_text()[-2000:]


def is_frozen(pid):
    groups = dict(line.split(":")[1:] for line in Path(f"/proc/{pid}/cgroup").read_text().split())
    if "freezer" in groups:
        return (
            "FROZEN" in Path(f"/sys/fs/cgroup/freezer{groups['freezer']}/freezer.state").read_text()
        )
    return "1" in Path(f"/sys/fs/cgroup{groups['']}/cgroup.freeze").read_text()


@pytest.mark.parametrize(("platform", "kills"), [(Local, 6), (Docker, 2)], indirect=["platform"])
def test_sigkill_at_any_moment_opens_nothing_loses_nothing_and_leaks_nothing(
    platform, origin, kills
):
    kills = int(os.environ.get("SANDGATE_KILLS", kills))
    node, random, seen = platform.node, Random(SEED), set()
    clients = [Client(f"c{n}", platform, origin, Random(f"{SEED}/{n}")) for n in range(CLIENTS)]
    resident = platform.sandboxes().create(allow(SITE))
    stream = resident.connect(SITE, ECHO_PORT)
    assert echoes(stream)
    idle, held = platform.holdings(), platform.held_by_server()
    start_time, early_kills = 1.0, 0

    def total(counter):
        return sum((getattr(client, counter).copy() for client in clients), Counter())

    def await_acknowledgements(count, working):
        def are_there():
            return total("acknowledged").total() >= count or any(work.done() for work in working)

        eventually(are_there, 120)

    def runs_as_recorded():
        states = {name: it.state for client in clients for name, it in client.known.items()}
        running = {name: is_frozen(pid) for name, pid in platform.first_processes().items()}
        return running == {resident.id: False} | {
            name: it == "Paused" for name, it in states.items()
        }

    with nothing_denied_arrives(node), knocking(resident) as knocks:
        for _ in range(kills):
            with ThreadPoolExecutor(CLIENTS) as pool:
                enough = total("acknowledged").total() + 2 * CLIENTS
                working = [pool.submit(client.work) for client in clients]
                await_acknowledgements(enough, working)
                time.sleep(random.uniform(0.1, 1.2))
                node.stop(signal.SIGKILL)
                for work in working:
                    work.result()
            seen.update(path.name for path in node.state.glob("node/runtime/bundles/*"))

            # A restart at once meets what the dead server's requests and children still do.
            if random.random() < 0.4:
                for client in clients:
                    client.check_without_server()
                assert echoes(stream)
            if random.random() < 0.25:
                kill_while_starting(node, random.random() * start_time)
                early_kills += 1
            began = time.monotonic()
            node.start()
            start_time = time.monotonic() - began

            with node.api() as api:
                for client in clients:
                    client.check(api)
            eventually(runs_as_recorded, 60)
            assert echoes(stream)

    with node.api() as api:
        for sandbox in [sandbox for client in clients for sandbox in client.known]:
            api.delete(f"/sandboxes/{sandbox}").raise_for_status()
    print(
        f"seed {SEED}: {kills} kills, and {early_kills} more during a start; {knocks[0]} knocks",
        f"acknowledged: {dict(total('acknowledged'))}",
        f"interrupted: {dict(total('interrupted'))}",
        sep="\n",
    )
    assert {"create", "policy", "vault"} <= total("acknowledged").keys() and total("interrupted")
    if node.docker:
        # It may have made a container for a dead server after the next one had looked.
        platform.restart()
    assert platform.holdings() == idle
    assert [path for sandbox in seen - {resident.id} for path in cgroups(sandbox)] == []
    eventually(lambda: platform.held_by_server()["descriptors"] <= held["descriptors"])
    assert platform.held_by_server() | {"descriptors": 0} == held | {"descriptors": 0}
    assert "cannot recover" not in node.log.read_text()


def test_a_temporary_volume_goes_with_a_create_that_a_crash_cut_short(own_node, held):
    volume = own_node.state / "data/volumes/scratch"
    claim = {"claimName": "scratch", "deleteOnSandboxTermination": True}
    silent_registry = held(socket.create_server(("127.0.0.1", 0)))
    silent_registry.settimeout(30)
    host = f"127.0.0.1:{silent_registry.getsockname()[1]}"
    own_node.configure({"images": {"trusted_registries": [host]}})
    own_node.start()
    with own_node.api() as api:
        body = REQUEST | {
            "image": {"uri": f"{host}/image"},
            "volumes": [{"name": "data", "mountPath": "/data", "pvc": claim}],
        }
        with pytest.raises(httpx.ReadTimeout):
            api.post("/sandboxes", json=body, timeout=0.5)
        # The create is now held in its pull.
        held(silent_registry.accept()[0])
        eventually(volume.exists)
        own_node.stop(signal.SIGKILL)
        own_node.start()
        assert (volume.exists(), api.get("/sandboxes").json()["items"]) == (False, [])


def test_a_renewal_that_races_the_expiry_wins_whole_or_loses_whole(api):
    def renew(sandbox, until):
        body = {"expiresAt": until.isoformat()}
        return api.post(f"/sandboxes/{sandbox}/renew-expiration", json=body).status_code

    def race(lead):
        sandbox = api.post("/sandboxes", json=REQUEST | {"timeout": 600}).json()["id"]
        end = datetime.now(UTC) + timedelta(seconds=2)
        if renew(sandbox, end) == 200:
            time.sleep(max(0, end.timestamp() - time.time() - lead))
        return sandbox, renew(sandbox, end + timedelta(hours=1))

    with ThreadPoolExecutor(12) as pool:
        outcomes = list(pool.map(race, [n / 1000 for n in range(-2, 10)]))
    # An expiry that was going to ignore a renewal has had its turn once a later one is through.
    last = api.post("/sandboxes", json=REQUEST | {"timeout": 600}).json()["id"]
    eventually(lambda: renew(last, datetime.now(UTC) + timedelta(seconds=0.2)) == 200)
    eventually(lambda: api.get(f"/sandboxes/{last}").status_code == 404)
    for sandbox, status in outcomes:
        assert (status, bool(cgroups(sandbox))) in [(200, True), (404, False)]
        assert api.delete(f"/sandboxes/{sandbox}").status_code == (204 if status == 200 else 404)
