"""The Helm chart, and an upgrade by it."""

import base64
import json
import re
import tomllib

import pytest

from harness.lab.cluster_release import CHART, NAMESPACE, helm
from harness.lab.cluster_worker import SECOND_HANDLER
from harness.lab.network import sh
from harness.lab.node import BINARY
from harness.lab.world import ECHO_PORT, OTHER, SITE
from harness.sandboxes import allow
from harness.sockets import echoes
from harness.vault import BEARER, bind, received


def test_the_definitions_are_those_of_the_binary():
    renew = "run `sandgate cluster definitions > control/deploy/helm/crds/definitions.yaml`"
    printed = sh(BINARY, "cluster", "definitions")
    assert (CHART / "crds/definitions.yaml").read_text() == printed, renew


def test_the_chart_is_sound_and_has_the_binary_s_version(tmp_path):
    helm(tmp_path, "lint", "--strict", str(CHART))
    version = sh(BINARY, "--version").split()[-1]
    assert f"appVersion: {version}\n" in (CHART / "Chart.yaml").read_text()


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"api": {"replica": 3}}, "replica"),
        ({"config": {"server": {"port": 80}}}, "/config/server/port"),
        ({"config": {"kubernetes": {"namespace": NAMESPACE}}}, "holds Sandgate's keys"),
        (
            {"config": {"tenant": [{"name": "a", "api_keys": [], "namespace": "sandboxes"}]}},
            "a namespace of its own",
        ),
    ],
)
def test_bad_values_are_refused_by_name(tmp_path, values, cause):
    (tmp_path / "values.json").write_text(json.dumps(values))
    options = [
        f"--namespace={NAMESPACE}",
        "--kube-version=1.34",
        f"--values={tmp_path}/values.json",
    ]
    with pytest.raises(RuntimeError, match=cause):
        helm(tmp_path, "template", str(CHART), *options)


def test_a_system_priority_class_gets_the_quota_that_gke_requires(tmp_path):
    options = ["--kube-version=1.34", "--set=agent.priorityClassName=system-node-critical"]
    manifests = helm(tmp_path, "template", str(CHART), *options)
    assert 'values: ["system-node-critical"]' in manifests
    assert "kind: PriorityClass" not in manifests


def test_the_default_memory_limit_can_be_set(tmp_path):
    options = ["--kube-version=1.34", "--set=config.runtime.default_memory=1Gi"]
    manifests = helm(tmp_path, "template", str(CHART), *options)
    encoded = re.search(r"sandgate\.toml: (\S+)", manifests)[1]
    config = tomllib.loads(base64.b64decode(encoded).decode())
    assert config["runtime"] == {"type": "kubernetes", "default_memory": "1Gi"}


def test_an_upgrade_keeps_sandboxes_and_the_key_and_brings_a_runtime_class(
    cluster, release, node, sandboxes, origin
):
    old = bind(sandboxes.create(allow(SITE), allow(origin.name)), origin)
    stream = old.connect(SITE, ECHO_PORT)
    kind = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass"}
    cluster.apply(kind | {"metadata": {"name": "second"}, "handler": SECOND_HANDLER})

    def runs_under_the_second(sandbox):
        containers = node.worker.root.glob(f"run/{SECOND_HANDLER}/*/*/state.json")
        return any(sandbox.id in state.read_text() for state in containers)

    release.upgrade({"apiKey": "", "config": {"kubernetes": {"runtime_class": "second"}}})
    try:
        assert echoes(stream)
        assert received(old, origin).authorization == BEARER
        new = sandboxes.create(allow("allowed.example"))
        assert (runs_under_the_second(old), runs_under_the_second(new)) == (False, True)
        assert new.fetch("-4 https://allowed.example")["server"] == SITE
        assert new.is_refused(OTHER, ECHO_PORT)
    finally:
        release.upgrade({})
