use std::time::Duration;

use serde_json::Value;

use super::*;

pub(crate) fn settings() -> Settings {
    Settings {
        namespace: "boxes".into(),
        tenants: Default::default(),
        share: "/var/lib/sandgate/share".into(),
        leaves_as_pod: true,
        runtime_class: Some("gvisor".into()),
        image_pull_policy: Some("Never".into()),
        template: PodTemplateSpec::default(),
        mounts: Vec::new(),
        default_memory: Some(4 << 30),
        start_timeout: Duration::from_secs(60),
    }
}

/// Builds the least template, with `value` at the dotted `path`.
fn with(path: &str, value: Value) -> Result<Pod, FieldError> {
    let mut given = json!({"spec": {"containers": [{"name": "main", "image": "busybox"}]}});
    *path.split('.').fold(&mut given, |at, name| match name {
        "containers[0]" => &mut at["containers"][0],
        name => &mut at[name],
    }) = value;
    build(&read(&given)?, "id", "boxes", &settings())
}

/// Each case is a field, its value, and the rest of the name that the refusal must give.
fn assert_refused(parent: &str, cases: Value) {
    let cases: Vec<(String, Value, String)> = serde_json::from_value(cases).expect("cases");
    for (field, value, rest) in cases {
        let path = format!("{parent}.{field}");
        let refused = with(&path, value).err().map(|refusal| refusal.field);
        assert_eq!(refused, Some(path + &rest));
    }
}

#[test]
fn the_command_is_held_back_and_execd_runs_in_its_place() {
    let container = json!({"image": "busybox", "command": ["sh", "-c"], "args": ["sleep 9"]});
    let pod = with("spec.containers[0]", container).expect("a pod");
    assert_eq!(entrypoint(&pod), ["sh", "-c", "sleep 9"]);
    let spec = json!(pod.spec);
    let container = &spec["containers"][0];
    assert_eq!(
        container["command"],
        json!(pod_runtime::held_command(EXECD_PORT, POD_EDGE_ADDRESS))
    );
    assert_eq!(container["args"], Value::Null);
    assert_eq!(container["volumeMounts"][0]["readOnly"], true);
    assert_eq!(container["securityContext"]["capabilities"]["drop"], json!(["ALL"]));
    assert_eq!(spec["readinessGates"], json!([{"conditionType": labels::ENFORCED}]));
    assert_eq!(spec["automountServiceAccountToken"], false);
    assert_eq!(spec["runtimeClassName"], "gvisor");
}

#[test]
fn what_could_defeat_the_gate_is_refused_by_name() {
    let other = json!([{"name": "x", "image": "x"}]);
    let vault = "sandgate-vault-abc";
    let projected = |source| json!([{"name": "v", "projected": {"sources": [source]}}]);
    let pod = json!([
        ["initContainers", other, ""],
        ["ephemeralContainers", other, ""],
        ["containers", [other[0], other[0]], "[1]"],
        ["containers", [], "[0].image"],
        ["hostNetwork", true, ""],
        ["hostPID", true, ""],
        ["hostIPC", true, ""],
        ["restartPolicy", "Always", ""],
        ["serviceAccountName", "admin", ""],
        ["automountServiceAccountToken", true, ""],
        ["securityContext.seccompProfile.type", "Unconfined", ""],
        ["imagePullSecrets", [{"name": vault}], "[0].name"],
        ["volumes", [{"name": "v", "hostPath": {"path": "/"}}], "[0].hostPath"],
        ["volumes", [{"name": EXECD_VOLUME, "emptyDir": {}}], "[0].name"],
        ["volumes", [{"name": "v", "secret": {"secretName": vault}}], "[0].secret.secretName"],
        ["volumes", projected(json!({"secret": {"name": vault}})),
            "[0].projected.sources[0].secret.name"],
        ["volumes", projected(json!({"serviceAccountToken": {"path": "t"}})),
            "[0].projected.sources[0].serviceAccountToken.path"],
    ]);
    assert_refused("spec", pod);
    let exec = json!({"exec": {"command": ["true"]}});
    let container = json!([
        ["lifecycle", {"postStart": exec}, ""],
        ["startupProbe", exec, ""],
        ["livenessProbe", exec, ""],
        ["readinessProbe", {"tcpSocket": {"port": 80}}, ""],
        ["args", ["-v"], ""],
        ["ports", [{"containerPort": 1}, {"containerPort": 2, "hostPort": 2}], "[1].hostPort"],
        ["securityContext.privileged", true, ""],
        ["securityContext.capabilities.add", ["NET_ADMIN"], ""],
        ["terminationMessagePath", "/opt/sandgate/execd", ""],
        ["envFrom", [{"secretRef": {"name": vault}}], "[0].secretRef.name"],
        ["env", [{"name": "A", "valueFrom": {"secretKeyRef": {"name": vault, "key": "k"}}}],
            "[0].valueFrom.secretKeyRef.name"],
    ]);
    assert_refused("spec.containers[0]", container);
    let metadata = json!([
        ["annotations", {"k8s.v1.cni.cncf.io/networks": "second"}, ".k8s.v1.cni.cncf.io/networks"],
        ["labels", {"sandgate.internal/role": "agent"}, ".sandgate.internal/role"],
        ["labels", {"sidecar.istio.io/inject": "true"}, ".sidecar.istio.io/inject"],
        ["finalizers", ["example.com/keep"], ""],
    ]);
    assert_refused("metadata", metadata);
}

#[test]
fn a_volume_may_not_cover_execd_however_its_path_is_written() {
    let mount =
        |at| with("spec.containers[0].volumeMounts", json!([{"name": "v", "mountPath": at}]));
    for path in
        ["/", "/opt", "//opt/./sandgate/", "/opt/sandgate/execd", "/x/../opt", "opt", "/proc"]
    {
        assert!(mount(path).is_err(), "{path}");
    }
    for path in ["/data", "/opt/sandgate2", "/dev/shm"] {
        assert!(mount(path).is_ok(), "{path}");
    }
}

#[test]
fn a_field_that_is_unknown_or_of_the_wrong_type_is_refused_by_name() {
    let cases = json!([
        ["hostnetwork", false, ""],
        ["containers[0].env", [{"name": "A", "valu": "b"}], "[0].valu"],
        ["containers[0].command", "sleep 9", ""],
    ]);
    assert_refused("spec", cases);
}

#[test]
fn harmless_spellings_are_accepted() {
    for (path, value) in [
        ("metadata.creationTimestamp", Value::Null),
        ("metadata.labels", json!({"sidecar.istio.io/inject": "false"})),
        ("spec.hostNetwork", json!(false)),
        ("spec.initContainers", json!([])),
        ("spec.restartPolicy", json!("Never")),
        ("spec.containers[0].resources.limits", json!({"cpu": 1, "memory": "1Gi"})),
    ] {
        assert_eq!(with(path, value).err(), None);
    }
}

#[test]
fn a_template_may_drop_more_capabilities() {
    let kept = |dropped| {
        let path = "spec.containers[0].securityContext.capabilities.drop";
        let spec = json!(with(path, json!([dropped])).expect("a pod").spec);
        spec["containers"][0]["securityContext"]["capabilities"]["add"].to_string()
    };
    assert!(kept("chown").contains("SETUID") && !kept("chown").contains("CHOWN"));
    assert_eq!(kept("ALL"), "[]");
}

#[test]
fn a_request_of_the_operators_is_kept_up_to_the_limit() {
    let resources = json!({"requests": {"cpu": "100m", "memory": "1Gi"}});
    let given = read(&json!({"spec": {"containers": [{"resources": resources}]}}));
    let settings = Settings { template: given.expect("a template"), ..settings() };
    let limits = Limits { cpu_millis: Some(500), memory_bytes: Some(1 << 29), pids: 64 };
    assert_eq!(
        json!(template(&settings, "busybox", limits))["spec"]["containers"][0]["resources"],
        json!({
            "requests": {"cpu": "100m", "memory": "536870912"},
            "limits": {"cpu": "500m", "memory": "536870912"},
        })
    );
}

#[test]
fn with_tenants_only_the_operator_s_setting_spares_a_pull_and_only_in_its_namespace() {
    let given = json!({"spec": {
        "containers": [{"name": "main", "image": "a", "imagePullPolicy": "IfNotPresent"}],
        "volumes": [{"name": "v", "image": {"reference": "b"}}],
    }});
    let policies = |namespace, setting: Option<&str>| {
        let tenants = [("acme".to_owned(), "theirs".to_owned())].into();
        let settings =
            Settings { tenants, image_pull_policy: setting.map(Into::into), ..settings() };
        let pod = build(&read(&given).expect("a template"), "id", namespace, &settings);
        let spec = json!(pod.expect("a pod").spec);
        json!([spec["containers"][0]["imagePullPolicy"], spec["volumes"][0]["image"]["pullPolicy"]])
    };
    assert_eq!(policies("theirs", Some("Never")), json!(["Always", "Always"]));
    assert_eq!(policies("boxes", None), json!(["Always", "Always"]));
    assert_eq!(policies("boxes", Some("Never")), json!(["IfNotPresent", null]));
}

#[test]
fn a_status_tells_available_from_waiting_from_failed() {
    let verdict = |status: Value| {
        let pod: Pod = serde_json::from_value(json!({"status": status})).expect("a pod");
        (is_available(&pod), has_ended(&pod), failure(&pod).map(|failure| failure.reason))
    };
    let gate = |status| json!([{"type": labels::ENFORCED, "status": status, "reason": "NoAgent"}]);
    let waiting =
        |reason| json!({"containerStatuses": [{"state": {"waiting": {"reason": reason}}}]});
    assert_eq!(verdict(json!({"conditions": gate("True")})), (true, false, None));
    assert_eq!(verdict(json!({"phase": "Running"})), (false, false, None));
    assert_eq!(verdict(waiting("ContainerCreating")), (false, false, None));
    assert_eq!(verdict(waiting("ErrImagePull")), (false, false, Some("ErrImagePull".into())));
    let barrier = |state| json!({"initContainerStatuses": [{"state": state}]});
    let pull =
        |message| barrier(json!({"waiting": {"reason": "ErrImagePull", "message": message}}));
    assert_eq!(verdict(pull("not found")), (false, false, Some("ErrImagePull".into())));
    for passing in ["pull QPS exceeded", "503 Service Unavailable", r#"Back-off pulling image "a""#]
    {
        assert_eq!(verdict(pull(passing)), (false, false, None), "{passing}");
    }
    assert_eq!(verdict(barrier(json!({"terminated": {"exitCode": 0}}))), (false, false, None));
    assert_eq!(
        verdict(json!({"conditions": gate("False")})),
        (false, true, Some("NoAgent".into()))
    );
    let evicted = json!({"phase": "Failed", "reason": "Evicted", "conditions": gate("True")});
    assert_eq!(verdict(evicted), (false, true, Some("Evicted".into())));
}

#[test]
fn a_failed_pull_is_reported_without_the_registry_s_reply() {
    let message = "failed to resolve: 403 Forbidden: the-reply";
    let waiting = json!([{"state": {"waiting": {"reason": "ErrImagePull", "message": message}}}]);
    let gate = json!([{"type": labels::ENFORCED, "status": "False", "message": message}]);
    for status in [
        json!({"containerStatuses": waiting}),
        json!({"initContainerStatuses": waiting}),
        json!({"containerStatuses": waiting, "conditions": gate}),
    ] {
        let pod: Pod = serde_json::from_value(json!({"status": status})).expect("a pod");
        let failure = failure(&pod).expect("a failure");
        assert_eq!(failure.pull, Some(PullError::Denied));
        assert!(!failure.message.contains("the-reply"));
    }
}

#[test]
fn the_operator_s_user_namespace_holds_for_every_template() {
    let ours = read(&json!({"spec": {"hostUsers": false, "containers": []}})).expect("template");
    let theirs = json!({"spec": {"hostUsers": true, "containers": [{"name": "a", "image": "b"}]}});
    let settings = Settings { template: ours, ..settings() };
    let pod = build(&read(&theirs).expect("template"), "id", "boxes", &settings).expect("pod");
    let spec = json!(pod.spec);
    assert_eq!(spec["hostUsers"], false);
    let groups = json!({"name": "net.ipv4.ping_group_range", "value": "0 65535"});
    assert!(spec["securityContext"]["sysctls"].as_array().expect("sysctls").contains(&groups));
}
