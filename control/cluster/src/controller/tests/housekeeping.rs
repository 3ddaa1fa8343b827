use super::*;

/// With the sandbox `id` in this state, and its pod.
fn scene(state: &str, reason: &str) -> Scene {
    let mut scene = Scene::new();
    let status = json!({"state": state, "reason": reason});
    put(&mut scene.observed.sandboxes, "id", json!({"spec": {}, "status": status}));
    put(&mut scene.observed.pods, "id", json!({"spec": {"nodeName": NODE}}));
    scene
}

/// The first second at which something is written, and what, within ten minutes.
fn first(scene: &mut Scene) -> Option<(u64, &'static str)> {
    (0..600).find_map(|second| {
        let write = scene.plan().pop();
        scene.wait(1);
        Some((second, write?.doing()))
    })
}

#[test]
fn a_sandbox_that_nobody_expired_is_deleted_and_then_its_pod() {
    let mut scene = scene("Running", "");
    put(
        &mut scene.observed.sandboxes,
        "id",
        json!({"spec": {"expiresAt": "1970-01-01T00:01:00Z"}}),
    );
    assert_eq!(first(&mut scene), Some((90, "delete the sandbox")));
    scene.settle();
    assert!(scene.observed.pods.is_empty());
}

#[test]
fn a_start_that_was_abandoned_is_deleted() {
    let mut abandoned = scene("Pending", "STARTING");
    abandoned.observed.pods.clear();
    assert_eq!(first(&mut abandoned), Some((120, "delete the sandbox")));
    assert_eq!(first(&mut scene("Running", "")), None);
}

#[test]
fn a_sandbox_whose_pod_is_gone_fails_unless_it_has_ended() {
    let without_pod = |state| {
        let mut scene = scene(state, "");
        scene.observed.pods.clear();
        first(&mut scene)
    };
    assert_eq!(["Running", "Paused"].map(without_pod), [Some((5, "fail the sandbox")); 2]);
    assert_eq!(["Terminated", "Failed"].map(without_pod), [None; 2]);
}

#[test]
fn a_pod_that_nothing_owns_is_deleted() {
    let mut scene = scene("Running", "");
    scene.observed.sandboxes.clear();
    assert_eq!(first(&mut scene), Some((10, "delete the pod")));
}

#[test]
fn a_members_sandbox_goes_with_its_membership() {
    let mut scene = scene("Running", "");
    put(
        &mut scene.observed.sandboxes,
        "id",
        json!({"metadata": {"labels": {labels::BATCH: "job"}}}),
    );
    scene.settle();
    assert!(scene.observed.pods.is_empty() && scene.observed.sandboxes.is_empty());
}

#[test]
fn only_a_pod_that_was_never_enforced_fails_for_want_of_an_agent() {
    let mut scene = scene("Running", "");
    scene.observed.served.clear();
    assert_eq!(first(&mut scene), Some((15, "fail the pod")));
    let enforced = json!({"conditions": [{"type": labels::ENFORCED, "status": "True"}]});
    put(&mut scene.observed.pods, "id", json!({"status": enforced}));
    assert_eq!(first(&mut scene), None);
}
