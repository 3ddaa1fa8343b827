"""Every key of the configuration acts, or is refused by name, on each runtime and in a run."""

import json

import pytest

from harness.checks import default_memory
from harness.cli import sandgate
from harness.sandboxes import REQUEST, Sandboxes

DOCKER, KUBERNETES = ({"runtime": {"type": name}} for name in ["docker", "kubernetes"])
TENANT = {"name": "a", "api_keys": [], "namespace": "boxes"}
MEMORY = "cd /sys/fs/cgroup; cat memory.max memory/memory.limit_in_bytes 2>/dev/null"
PROFILE = f"""
    awk '/CapBnd|NoNewPrivs/ {{print $2}}' /proc/self/status; echo $REGION; cat /shared/note
    {MEMORY}; cat pids.max pids/pids.max 2>/dev/null; true
"""


def run(node, script, *options):
    return sandgate("run", "--config", node.config, *options, "--", "sh", "-c", script)


def test_a_key_that_the_runtime_would_ignore_is_refused_by_name(own_node):
    cases = [
        ("api_timeout", {"docker": {"api_timeout": 5}}),
        ("network_mode", DOCKER | {"docker": {"network_mode": "none"}}),
        ("drop_capabilities", DOCKER | {"docker": {"drop_capabilities": ["CHWON"]}}),
        ("k8s_runtime_class", {"secure_runtime": {"k8s_runtime_class": "gvisor"}}),
        ("k8s_runtime_class", DOCKER | {"secure_runtime": {"k8s_runtime_class": "gvisor"}}),
        ("docker_runtime", KUBERNETES | {"secure_runtime": {"docker_runtime": "runsc"}}),
        ("oci_runtime", {"runtime": {"type": "docker", "oci_runtime": "runsc"}}),
        ("oci_runtime", {"runtime": {"type": "kubernetes", "oci_runtime": "runsc"}}),
        ("runtime_class", {"kubernetes": {"runtime_class": "gvisor"}}),
        ("kubernetes.namespace", DOCKER | {"kubernetes": {"namespace": "boxes"}}),
        ("pod_template", {"kubernetes": {"pod_template": {"spec": {}}}}),
        ("tenant.namespace", {"tenant": [{"name": "b", "api_keys": []}, TENANT]}),
        ("no_new_privileges", KUBERNETES | {"docker": {"no_new_privileges": False}}),
        ("sandbox_quota", KUBERNETES | {"storage": {"sandbox_quota": "1Gi"}}),
        ("subnet", KUBERNETES | {"network": {"subnet": "10.9.0.0/16"}}),
        ("active_key", {"ingress": {"secure_access": {"active_key": "b", "keys": []}}}),
        ("mtu", KUBERNETES | {"network": {"mtu": 1400}}),
        ("key_file", KUBERNETES | {"vault": {"key_file": "key"}}),
        (
            "k8s_runtime_class differ",
            KUBERNETES
            | {"kubernetes": {"runtime_class": "a"}, "secure_runtime": {"k8s_runtime_class": "b"}},
        ),
    ]
    for key, config in cases:
        own_node.configure(config)
        # It reads the configuration as the server does, and starts nothing if that is accepted.
        done = sandgate("image", "ls", "--config", own_node.config)
        assert (done.returncode, key in done.stderr) == (1, True), config


def test_a_file_may_name_its_secure_runtime_for_docker_and_kubernetes_alike(own_node):
    both = {"type": "gvisor", "docker_runtime": "runsc", "k8s_runtime_class": "gvisor"}
    always_so = {"no_new_privileges": True, "drop_capabilities": [], "seccomp_profile": ""}
    own_node.configure(KUBERNETES | {"secure_runtime": both, "docker": always_so})
    done = sandgate("doctor", "--config", own_node.config)
    assert done.returncode == 0, done.stdout
    assert "does not use these keys: secure_runtime.docker_runtime" in done.stdout


@pytest.mark.parametrize(
    ("key", "config"),
    [
        ("secure_runtime.type", DOCKER | {"secure_runtime": {"type": "kata"}}),
        ("apparmor_profile", DOCKER | {"docker": {"apparmor_profile": "strict"}}),
        ("runtime_class", KUBERNETES | {"kubernetes": {"runtime_class": "gvisor"}}),
    ],
)
def test_a_run_refuses_confinement_that_it_cannot_give(own_node, key, config):
    own_node.configure(config)
    done = run(own_node, "echo ran")
    assert (done.returncode, done.stdout, key in done.stderr) == (125, "", True)


def test_gvisor_is_never_replaced_by_a_weaker_runtime(own_node):
    own_node.configure({"secure_runtime": {"type": "gvisor"}, "runtime": {"oci_runtime": "runc"}})
    done = run(own_node, "echo ran")
    assert (done.returncode, done.stdout, "runc is not runsc" in done.stderr) == (125, "", True)


def test_doctor_finds_gvisor_working_or_names_the_cure(own_node):
    own_node.configure({"secure_runtime": {"type": "gvisor"}})
    last = sandgate("doctor", "--config", own_node.config).stdout.splitlines()[-1]
    assert "a trial sandbox ran" in last or "install a newer runsc" in last, last


def test_the_keys_that_shape_a_sandbox_act_on_the_local_runtime_and_in_a_run(own_node, tmp_path):
    (tmp_path / "note").write_text("mounted\n")
    keys = {
        "no_new_privileges": False,
        "drop_capabilities": ["cap_chown"],
        "pids_limit": 77,
        "sandbox_env": {"REGION": "north"},
        "sandbox_binds": [f"{tmp_path}:/shared:ro"],
    }
    own_node.configure({"docker": keys, "runtime": {"default_memory": "96Mi"}})
    expected = ["00000000000404fa", "0", "north", "mounted", str(96 << 20), "77"]
    assert run(own_node, PROFILE).stdout.split() == expected
    assert run(own_node, "echo $REGION", "--env", "REGION=south").stdout == "south\n"
    own_node.start()
    assert Sandboxes(own_node).create(resource={"cpu": "1"}).output(PROFILE).split() == expected


def test_a_run_has_a_memory_limit_and_says_when_that_ended_it(own_node):
    assert int(run(own_node, MEMORY).stdout) >> 20 == default_memory()
    done = run(own_node, "exec python3 -c 'b\"x\" * (256 << 20)'", "--memory", "64Mi")
    assert (done.returncode, "memory limit of 64 MiB" in done.stderr) == (137, True)
    own_node.configure({"runtime": {"default_memory": "0"}})
    unlimited = run(own_node, MEMORY).stdout.strip()
    assert unlimited == "max" or int(unlimited) > 1 << 60


def test_a_run_feeds_the_flow_file_and_the_webhook(own_node, origin):
    own_node.configure({"flows": {"file": "flows.jsonl", "webhook": f"{origin.url}/hook"}})
    run(own_node, "curl -s https://other.example", "--allow", "allowed.example")
    assert "other.example" in (own_node.directory / "flows.jsonl").read_text()
    assert json.loads(origin.last.body)["items"][0]["host"] == "other.example"
    assert list(own_node.state.glob("runs/*")) == []


def test_another_mtu_is_refused_while_sandboxes_run(own_node):
    own_node.configure({"network": {"mtu": 1400}})
    own_node.start()
    sandbox = Sandboxes(own_node).create()
    own_node.stop()
    own_node.configure({"network": {"mtu": 1300}})
    with pytest.raises(RuntimeError, match="mtu: running sandboxes use 1400"):
        own_node.start()
    own_node.configure({"network": {"mtu": 1400}})
    own_node.start()
    assert sandbox.output("cat /sys/class/net/eth0/mtu") == "1400"


def test_credentials_for_the_built_in_image_are_refused_by_name(api):
    image = {"uri": "host", "auth": {"username": "user", "password": "password"}}
    reply = api.post("/sandboxes", json=REQUEST | {"image": image})
    assert (reply.status_code, "image.auth" in reply.text) == (400, True)
