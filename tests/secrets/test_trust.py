"""Real clients trust Sandgate's CA with no flags. Only the inspected lane can add a secret, so an
origin that receives one proves that the client accepted that lane's certificate."""

import re
from datetime import timedelta
from pathlib import Path
from uuid import uuid4

import pytest
from opensandbox.models.execd import RunCommandOpts

from harness.lab.network import sh
from harness.lab.node import Node
from harness.lab.origin import Origin
from harness.sandboxes import Sandboxes, allow

HOST = "allowed.example"
TOKEN = "token-for-the-trust-tests"
NOBODY = 65534

CHROMIUM_FLAGS = (
    "--headless --no-sandbox --disable-gpu --disable-quic --no-first-run"
    " --disable-background-networking --disable-component-update --disable-sync"
)
S_CLIENT = f"openssl s_client -connect {HOST}:443"
REQUEST = rf"printf 'GET /%s HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\n\r\n' $MARK"

# Each command, and what it prints when it does not trust a certificate. The origin is no package
# index, so some of them fail after they have made their request.
CLIENTS = {
    "curl": ("curl -sS $URL", "certificate problem"),
    "git": ("git ls-remote $URL", "certificate"),
    "pip": ("pip download --retries 0 --index-url $URL anything", "CERTIFICATE_VERIFY_FAILED"),
    "python": ("python3 /tmp/fetch.py $URL", "CERTIFICATE_VERIFY_FAILED"),
    "node": ("node -e 'fetch(process.env.URL)'", "UNABLE_TO_VERIFY_LEAF_SIGNATURE"),
    "npm": ("npm ping --fetch-retries 0 --registry $URL", "UNABLE_TO_VERIFY_LEAF_SIGNATURE"),
    "java": ("java /tmp/Fetch.java $URL", "PKIX path building failed"),
    "go": ("GOPROXY=$URL go list -m example.com/anything@latest", "unknown authority"),
    "cargo": ("CARGO_NET_RETRY=0 cargo install --git $URL", "certificate"),
    "chromium": (f"chromium {CHROMIUM_FLAGS} --dump-dom $URL", "ERR_CERT_AUTHORITY_INVALID"),
    "nss": (f"{REQUEST} >request; tstclnt -h {HOST} -p 443 -A request", "UNKNOWN_ISSUER"),
    "hashed-directory": (
        f"{REQUEST} | {S_CLIENT} -quiet -verify_return_error -no-CAfile -no-CAstore",
        "certificate verify failed",
    ),
}


def with_clients(sandboxes):
    sandbox = sandboxes.create(allow(HOST))
    for source in (Path(__file__).parent / "trust_clients").glob("*.*"):
        sandbox.sdk.files.write_file(f"/tmp/{source.name}", source.read_text())
    return sandbox


@pytest.fixture
def inspected(sandboxes):
    """The secret is bound only after the sandbox has started."""
    sandbox = with_clients(sandboxes)
    sandbox.sdk.credential_vault.create(
        credentials=[{"name": "token", "source": {"type": "inline", "value": TOKEN}}],
        bindings=[
            {
                "name": "site",
                "match": {"hosts": [HOST]},
                "auth": {"type": "bearer", "credential": "token"},
            }
        ],
    )
    return sandbox


@pytest.fixture(scope="module")
def node_without_the_labs_ca(world):
    node = Node(world)
    node.configure({"egress": {"extra_ca_files": []}})
    node.start()
    yield node
    node.close()


@pytest.fixture
def visit(monkeypatch):
    """Runs a client. Returns the Authorization headers that reached the origin, and the output."""
    requests = []

    def record(origin, *_):
        requests.append((origin.path, origin.headers.get("Authorization")))

    monkeypatch.setattr(Origin, "log_request", record)

    def visit(sandbox, command, uid=0):
        mark = uuid4().hex
        options = RunCommandOpts(
            uid=uid,
            envs={"MARK": mark, "URL": f"https://{HOST}/{mark}"},
            timeout=timedelta(seconds=90),
        )
        # Nobody has no home, and several of the clients need one for their caches.
        script = f"exec 2>&1; export HOME=$(mktemp -d); cd; {command}"
        execution = sandbox.sdk.commands.run(script, opts=options)
        return {header for path, header in requests if mark in path}, execution.text

    return visit


@pytest.mark.parametrize("uid", [0, NOBODY], ids=["root", "nobody"])
@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_trusts_the_inspected_lane(inspected, visit, client, uid):
    seen, output = visit(inspected, CLIENTS[client][0], uid)
    assert seen == {f"Bearer {TOKEN}"}, output


@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_still_refuses_an_unknown_authority(node_without_the_labs_ca, visit, client):
    node = node_without_the_labs_ca
    command, complaint = CLIENTS[client]
    with node.namespace.entered(), Sandboxes(node) as sandboxes:
        seen, output = visit(with_clients(sandboxes), command)
    assert not seen
    assert complaint in output


def test_the_lanes_certificate_passes_strict_verification(inspected, world):
    inspected.output(f"{S_CLIENT} </dev/null | openssl x509 -out leaf")
    verify = f"openssl verify -x509_strict -purpose sslserver -verify_hostname {HOST}"
    assert inspected.output(f"{verify} leaf") == "leaf: OK"
    inspected.sdk.files.write_file("/tmp/lab.pem", world.ca_file.read_text())
    code, text = inspected.run(f"{verify} -trusted /tmp/lab.pem leaf")
    assert code != 0 and "unable to get local issuer" in text, "that was the origin's certificate"


def test_the_nodes_roots_are_kept_and_its_stores_are_left_alone(sandboxes):
    sandbox = sandboxes.create()

    def added(command, pattern):
        ours = set(re.findall(pattern, sandbox.output(command), re.DOTALL))
        nodes = set(re.findall(pattern, sh("sh", "-c", command), re.DOTALL))
        assert nodes and nodes <= ours
        return len(ours - nodes)

    # The lab's CA and Sandgate's. With the password, keytool checks the store's digest too.
    assert added("cat /etc/ssl/certs/ca-certificates.crt", "BEGIN.*?END") == 2
    assert added("keytool -list -cacerts -storepass changeit", r"\(SHA-256\): (\S+)") == 2


def test_a_variable_that_the_caller_sets_wins(sandboxes):
    sandbox = sandboxes.create(env={"SSL_CERT_FILE": "/mine.pem"})
    assert sandbox.output("echo $SSL_CERT_FILE $AWS_CA_BUNDLE $JAVA_TOOL_OPTIONS") == (
        "/mine.pem /etc/ssl/certs/ca-certificates.crt"
    )
