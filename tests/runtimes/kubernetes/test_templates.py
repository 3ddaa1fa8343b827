"""What a manifest may not ask for, and the pod that it gets."""


def test_what_is_unsafe_or_unknown_is_refused_by_name_and_stalls_nothing(manifests):
    template, in_pod = manifests.template, "spec.template.spec"
    run = {"exec": {"command": ["true"]}}
    early = [{"name": "early", "image": manifests.platform.image}]
    vault = [{"name": "vault", "secret": {"secretName": "sandgate-vault-other"}}]
    templates = {
        f"{in_pod}.initContainers": template(spec={"initContainers": early}),
        f"{in_pod}.containers[1]": template(spec={"containers": early * 2}),
        f"{in_pod}.containers[0].lifecycle": template(lifecycle={"postStart": run}),
        f"{in_pod}.containers[0].readinessProbe": template(readinessProbe=run),
        f"{in_pod}.containers[0].comand": template(comand=["true"]),
        f"{in_pod}.containers[0].command": template("not a list"),
        f"{in_pod}.hostNetwork": template(spec={"hostNetwork": True}),
        f"{in_pod}.volumes[0].secret.secretName": template(spec={"volumes": vault}),
    }
    specs = {field: {"template": given} for field, given in templates.items()} | {
        "spec.taskTemplate": {"taskTemplate": {"spec": {"process": {"command": ["true"]}}}},
        "spec.shardPatches": {"shardPatches": [{"metadata": {"labels": {"shard": "0"}}}]},
        "spec.networkpolicy": {"networkpolicy": {}},
        "spec.networkPolicy.egress[0].action": {"networkPolicy": {"egress": [{"action": "x"}]}},
    }
    refused = [
        (field, manifests.batch(f"bad-{number}", **spec))
        for number, (field, spec) in enumerate(specs.items())
    ]
    pools = {
        "spec.recycleStrategy.type": {"recycleStrategy": {"type": "Restart"}},
        f"{in_pod}.hostPID": {"template": template(spec={"hostPID": True})},
    }
    refused += [
        (field, manifests.pool(f"bad-{number}", 1, **spec))
        for number, (field, spec) in enumerate(pools.items())
    ]

    manifests.batch("good", taskResourcePolicyWhenCompleted="Retain").ready()
    for field, resource in refused:
        assert resource.until(reason="Invalid")["message"].startswith(f"{field}: ")
        assert not resource.pods
    refused[0][1].edit(template={"spec": {"initContainers": None}}).ready(ready=1)


def test_a_template_keeps_what_it_may_and_its_pod_has_no_token_and_few_powers(manifests):
    template = manifests.template(
        spec={"volumes": [{"name": "scratch", "emptyDir": {}}], "restartPolicy": "Never"},
        volumeMounts=[{"name": "scratch", "mountPath": "/scratch"}],
        resources={"limits": {"cpu": 1, "memory": "256Mi"}, "requests": {"cpu": 0}},
    )
    batch = manifests.batch("job", template=template).ready()
    sandbox = manifests.connect(batch.members[0])
    assert " /scratch " in sandbox.output("cat /proc/mounts")
    assert sandbox.run("test -e /var/run/secrets/kubernetes.io")[0] == 1
    assert "Read-only" in sandbox.run("touch /opt/sandgate/other")[1]
    lines = sandbox.output("cat /proc/self/status").splitlines()
    status = {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")
    # CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, NET_BIND_SERVICE and SYS_CHROOT.
    assert int(status["CapBnd"], 16) == sum(1 << bit for bit in [0, 1, 3, 4, 5, 6, 7, 10, 18])
