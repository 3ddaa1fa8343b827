"""The server configuration: ours, OpenSandbox's, and the commands that help with it."""

import json
import re
import subprocess

import pytest
import trustme

from harness.cli import sandgate
from harness.lab.network import ip
from harness.sandboxes import REQUEST

OPENSANDBOX = """
[server]
host = "127.0.0.1"
port = 8080
api_key = "their-key"
max_sandbox_timeout_seconds = 3600
timeout_keep_alive = 30  # uvicorn's
state_dir = "state"

[log]
level = "INFO"

[runtime]
execd_image = "registry.example/execd:v1"

[store]
type = "sqlite"
postgresql = { dsn = "postgres://db.example/x", max_pool_size = 3 }

[docker]
network_mode = "bridge"
port_range_min = 40000
apparmor_profile = ""
pids_limit = 77
sandbox_env = { REGION = "north", SHADOWED = "operator" }

[ingress]
mode = "gateway"
gateway.address = "*.boxes.example:8443"
gateway.route.mode = "wildcard"

[ingress.secure_access]
active_key = "b"

[[ingress.secure_access.keys]]
key_id = "b"
key = "c2lnbmluZy1rZXktZm9yLXRlc3Rz"

[egress]
image = "registry.example/egress:v1"
limits = { cpu = "1" }
dns_upstreams = ["203.0.113.53"]

[egress.requests]
cpu = "100m"

[renew_intent]
enabled = true
redis.enabled = false

[kubernetes.execd_init_resources]
limits = { cpu = "100m" }
"""


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[server]\nprot = 1", "2:1: unknown field `prot`"),
        ("[log]\nlevel = 'INFO'\n[server]\nbacklog = 1\nprot = 1", "5:1: unknown field `prot`"),
        ("[log]\nlevle = 'INFO'", "2:1: neither Sandgate nor OpenSandbox knows the key log.levle"),
        ("[tenants]\nprovider = 'file'", "list each as a [[tenant]]"),
        ('[server]\napi_key = ""', "2:11: api_key must"),
        ('[server]\ntls_key = "k.pem"', "2:11: tls_certificate and tls_key go together"),
        ('[runtime]\ntype = "podman"', '2:8: "podman" is not a runtime'),
        ('[docker]\nnetwork_mode = "host"', "2:16: a sandbox on the host's network"),
        ('[secure_runtime]\ntype = "kata"', '2:8: this key needs [runtime] type = "docker"'),
        ('[gateway]\nsigning_keys = ["short"]', "2:17: a signing key needs"),
        ('[egress]\n\ndns_upstreams = ["dns"]', '3:18: "dns" is not a name server'),
        ('[egress]\nextra_ca_files = ["c.toml"]', "holds no PEM certificate"),
        ('[egress]\nupstream_proxy = { url = "proxy.example" }', "2:18: upstream_proxy.url must"),
        ('[[pool]]\nname = "a"\nimage = "host"\nsize = 1\n' * 2, "6:8: this name is used twice"),
        ('[[tenant]]\nname = "a"\napi_keys = ["k", "k"]', "3:18: this key is used twice"),
        ('[[tenant]]\nname = "a"\napi_keys = []\npools = ["p"]', "4:10: there is no pool named"),
        ('[network]\nsubnet = "fd00::/64"', "2:10: subnet must be"),
    ],
)
def test_a_bad_configuration_gets_its_file_line_and_cause(world, tmp_path, text, cause):
    (tmp_path / "c.toml").write_text(text)
    done = sandgate("serve", "--config", tmp_path / "c.toml")
    assert (done.returncode, "c.toml:" in done.stderr) == (1, True)
    assert cause in done.stderr


def test_an_opensandbox_configuration_loads_with_one_warning(own_node):
    own_node.config.write_text(OPENSANDBOX)
    own_node.start()
    own_node.key = "their-key"
    [warning] = [line for line in own_node.log.read_text().splitlines() if "WARN" in line]
    for key in ["server.timeout_keep_alive", "store.postgresql.dsn", "egress.requests"]:
        assert key in warning
    assert "db.example" not in warning

    with own_node.api() as api:
        assert "3600" in api.post("/sandboxes", json=REQUEST | {"timeout": 3601}).json()["message"]
        made = api.post("/sandboxes", json=REQUEST | {"env": {"SHADOWED": "caller"}}).json()["id"]
        endpoint = api.get(f"/sandboxes/{made}/endpoints/80").json()["endpoint"]
    assert endpoint == f"{made}-80.boxes.example:8443"
    script = "echo $REGION $SHADOWED; cat /sys/fs/cgroup/{pids/,}pids.max 2>/dev/null"
    done = sandgate("exec", "--config", own_node.config, made, "bash", "-c", script)
    assert done.stdout.split() == ["north", "caller", "77"]


def test_the_key_may_come_from_opensandbox_s_variable(own_node, monkeypatch):
    monkeypatch.setenv("OPENSANDBOX_SERVER_API_KEY", "inherited")
    own_node.configure({"server": {"api_key": "outranked"}})
    own_node.start()
    for own_node.key, status in [("outranked", 401), ("inherited", 200)]:
        assert own_node.api().get("/sandboxes").status_code == status


def test_a_configuration_as_people_type_it_means_the_same(own_node):
    text = f"""
        [server]
        host = " 127.0.0.1:8080 "
        port = "8080"
        state_dir = "{own_node.state}"
        [gateway]
        domain = " Bücher.Example. "
        listen = " 127.0.0.1:28888"
        public_address = "HTTPS://Gate.Bücher.example:8443/"
        endpoint_style = "HOST"
        access = "Token"
        [egress]
        dns_upstreams = "203.0.113.53 "
    """
    own_node.config.write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    own_node.start()
    with own_node.api() as api:
        made = api.post("/sandboxes", json=REQUEST).json()["id"]
        found = api.get(f"/sandboxes/{made}/endpoints/80").json()
    assert found["url"] == f"https://{made}-80.xn--bcher-kva.example:8443/"
    assert "OpenSandbox-Secure-Access" in found["headers"]


def test_init_config_writes_a_file_whose_every_key_is_real(own_node, world):
    path = own_node.directory / "new.toml"
    assert sandgate("init-config", path).returncode == 0
    template = path.read_text()
    again = sandgate("init-config", path)
    assert (again.returncode, "exists" in again.stderr, path.read_text()) == (1, True, template)

    certificate = trustme.CA().issue_cert("localhost")
    certificate.cert_chain_pems[0].write_to_path(own_node.directory / "chain.pem")
    certificate.private_key_pem.write_to_path(own_node.directory / "key.pem")
    (own_node.directory / "corp.pem").write_bytes(world.ca_file.read_bytes())
    (own_node.directory / "webhook_secret").write_text("whsec_" + "A" * 32)
    (own_node.directory / "policies").mkdir()
    for name in ["policies/agent", "guardrail", "acme-guardrail"]:
        (own_node.directory / f"{name}.toml").touch()
    every_key = re.sub(r"(?m)^# ", "", template).replace("/var/lib/sandgate", str(own_node.state))
    # It rules out the template's `oci_runtime`.
    every_key = every_key.replace('type = "gvisor"', "")
    path.write_text(every_key)
    assert "a key of your own" in sandgate("doctor", "--config", path).stdout
    path.write_text(every_key.replace("replace-with-", "now-it-is-"))
    done = sandgate("doctor", "--config", path)
    assert (done.returncode, "trial sandbox ran" in done.stdout) == (0, True), done.stdout


def test_doctor_names_each_fault_and_its_cure(own_node):
    own_node.start()

    def findings(level, **options):
        done = sandgate("doctor", "--json", "--config", own_node.config, **options)
        found = json.loads(done.stdout)
        assert done.returncode == any(finding["level"] == "error" for finding in found)
        return "\n".join(finding["text"] for finding in found if finding["level"] == level)

    assert "set [server] port" in findings("warning")
    assert findings("error") == ""
    lacking = findings("error", prefix=["env", "PATH=/nowhere"])
    assert "install the package runc" in lacking and "install the package nftables" in lacking
    own_node.stop()
    ip("route add 10.77.0.0/16 dev eth0")
    own_node.configure({"network": {"subnet": "10.77.0.0/16"}})
    assert "overlaps" in findings("error")
    own_node.configure({"server": {"prot": 1}})
    assert "prot" in findings("error")


def test_completions_work_in_bash():
    ask = "COMP_WORDS=(sandgate po); COMP_CWORD=1; _sandgate sandgate po; echo ${COMPREPLY[*]}"
    script = f"{sandgate('completions', 'bash').stdout}\n{ask}"
    offered = subprocess.run(
        ["bash", "-s"], input=script, capture_output=True, text=True, check=True
    )
    assert sorted(offered.stdout.split()) == ["policy", "port-forward"]
