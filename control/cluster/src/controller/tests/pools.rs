use sandgate_runtime::Limits;

use super::{super::write::CONFIGURED, *};

fn edit(scene: &mut Scene, spec: Value) {
    put(&mut scene.observed.pools, "warm", json!({"spec": spec}));
}

#[test]
fn pods_that_the_cache_does_not_show_yet_are_not_made_twice() {
    let mut scene = Scene::with_pool(0);
    edit(&mut scene, json!({"capacitySpec": {"bufferMin": 5, "bufferMax": 5}}));
    assert_eq!([scene.plan(), scene.plan()].map(|writes| created(&writes)), [5, 0]);
}

#[test]
fn a_quarter_of_the_pool_starts_at_once_by_default() {
    let mut scene = Scene::with_pool(0);
    let capacity = json!({"bufferMin": 8, "bufferMax": 8});
    edit(&mut scene, json!({"capacitySpec": capacity, "scaleStrategy": null}));
    assert_eq!([scene.step(), scene.step()].map(|writes| created(&writes)), [2, 0]);
}

#[test]
fn a_pod_that_was_used_is_deleted_and_never_handed_out() {
    let mut scene = Scene::with_pool(1);
    let used = scene.pods();
    put(&mut scene.observed.sandboxes, &used[0], json!({"spec": {}}));
    scene.plan();
    scene.observed.sandboxes.clear();
    scene.batch("job", json!({"poolRef": "warm"}));
    assert_eq!(deleted(&scene.step()), used);
    assert_eq!(scene.members("job"), [""; 0]);
}

#[test]
fn a_new_template_replaces_the_buffer_by_steps_and_spares_what_is_claimed() {
    let mut scene = Scene::with_pool(4);
    scene.batch("job", json!({"poolRef": "warm"}));
    scene.step();
    scene.wait(2);
    scene.settle();
    let template = json!({"spec": {"containers": [{"image": "newer"}]}});
    edit(&mut scene, json!({"template": template, "updateStrategy": {"maxUnavailable": 1}}));
    assert_eq!([scene.step(), scene.step()].map(|writes| deleted(&writes).len()), [1, 0]);
    scene.settle();
    assert_eq!((scene.pool().total, scene.pool().available, scene.pool().updated), (5, 4, 4));
    assert_eq!(image(&scene.observed.pods[&scene.members("job")[0]]), "busybox");
}

#[test]
fn deleting_a_pool_spares_what_is_claimed() {
    let mut scene = Scene::with_pool(3);
    scene.batch("job", json!({"poolRef": "warm"}));
    scene.step();
    scene.observed.pools.clear();
    scene.settle();
    assert_eq!(scene.pods(), scene.members("job"));
}

#[test]
fn a_pod_that_failed_is_reported_and_replaced_after_a_while() {
    let mut scene = Scene::with_pool(1);
    let failed = scene.pods();
    let status = json!({"status": {"phase": "Failed", "reason": "Evicted"}});
    put(&mut scene.observed.pods, &failed[0], status);
    scene.settle();
    assert_eq!(scene.pool().conditions[0].reason, "Evicted");
    scene.wait(10);
    let writes = scene.step();
    assert_eq!((deleted(&writes), created(&writes)), (failed, 1));
}

#[test]
fn a_pod_that_the_api_server_refuses_is_reported_and_tried_again_later() {
    let mut scene = Scene::with_pool(1);
    scene.observed.pods.clear();
    for write in scene.plan() {
        let message = format!("pods \"{}\" is forbidden: exceeded quota", write.name);
        let error = Some(crate::controller::queue::WriteError::Rejected(message));
        scene.planner.learn(Outcome { write, error });
    }
    assert_eq!(created(&scene.step()), 0);
    assert_eq!(scene.pool().conditions[0].message, "pods is forbidden: exceeded quota");
    scene.wait(3);
    assert_eq!(created(&scene.step()), 1);
}

#[test]
fn an_invalid_edit_is_named_and_costs_no_pod() {
    for (spec, field) in [
        (json!({"recycleStrategy": {"type": "Restart"}}), "spec.recycleStrategy.type"),
        (json!({"capacitySpec": {"bufferMax": 0}}), "spec.capacitySpec.bufferMin"),
        (json!({"capacitySpec": {"poolMin": 1000}}), "spec.capacitySpec.poolMin"),
        (json!({"scaleStrategy": {"maxUnavailable": 0}}), "spec.scaleStrategy.maxUnavailable"),
        (json!({"updateStrategy": {"maxUnavailable": "x"}}), "spec.updateStrategy.maxUnavailable"),
        (json!({"template": null}), "spec.template"),
        (json!({"template": {"spec": {"hostPID": true}}}), "spec.template.spec.hostPID"),
    ] {
        let mut scene = Scene::with_pool(1);
        let before = scene.pods();
        edit(&mut scene, spec);
        scene.settle();
        let message = &scene.pool().conditions[0].message;
        assert!(message.starts_with(&format!("{field}: ")), "{message}");
        assert_eq!(scene.pods(), before);
    }
}

#[test]
fn the_configuration_file_rules_its_own_pools_and_no_other() {
    let mut scene = Scene::with_pool(0);
    let spec = json!(scene.observed.pools["warm"].spec);
    for name in ["edited", "removed"] {
        let labels = json!({"labels": {CONFIGURED: "true"}});
        put(&mut scene.observed.pools, name, json!({"metadata": labels, "spec": spec}));
    }
    let limits = Limits { cpu_millis: None, memory_bytes: None, pids: 64 };
    let pool = |name: &str| PoolSettings { name: name.into(), image: "x".into(), size: 1, limits };
    scene.planner = planner(&["added", "edited", "warm"].map(pool));
    let writes = scene.plan();
    assert_eq!(doing("configure the pool", &writes), ["edited", "added"]);
    assert_eq!(doing("delete the pool", &writes), ["removed"]);
}
