use std::collections::BTreeSet;

use super::*;
use crate::crds::Phase;

fn claim(replicas: usize) -> Value {
    json!({"poolRef": "warm", "replicas": replicas})
}

fn listed(writes: &[Write], batch: &str) -> BTreeSet<String> {
    let members = writes.iter().find_map(|write| match &write.change {
        Change::BatchStatus(status) if write.name == batch => status["members"].as_array(),
        _ => None,
    });
    members.into_iter().flatten().map(|member| member["name"].to_string()).collect()
}

#[test]
fn a_claim_of_any_size_is_one_write_and_the_refill_waits_for_it() {
    let mut scene = Scene::with_pool(100);
    scene.batch("job", claim(100));
    let writes: Vec<_> = scene.step().iter().map(Write::doing).collect();
    assert_eq!(writes, ["write the status of the batch", "write the status of the pool"]);
    assert_eq!((scene.status("job").allocated, scene.step().len()), (100, 0));

    scene.report("job", json!({"observedGeneration": 1, "running": scene.members("job")}));
    assert!(created(&scene.step()) > 0);
    assert_eq!((scene.status("job").phase, scene.status("job").ready), (Phase::Succeed, 100));
}

#[test]
fn a_silent_agent_does_not_hold_up_the_refill_for_long() {
    let mut scene = Scene::with_pool(2);
    scene.batch("job", claim(2));
    assert_eq!(created(&scene.step()), 0);
    scene.wait(2);
    assert_eq!(created(&scene.step()), 2);
}

#[test]
fn a_claim_that_the_cache_does_not_show_yet_still_holds() {
    let mut scene = Scene::with_pool(3);
    scene.batch("b", claim(2));
    let first = listed(&scene.plan(), "b");
    scene.batch("a", claim(2));
    let writes = scene.plan();
    assert_eq!((first.len(), &listed(&writes, "b")), (2, &first));
    assert_eq!(listed(&writes, "a").len(), 1);
    assert!(listed(&writes, "a").is_disjoint(&first));
}

#[test]
fn a_new_leader_hands_out_no_pod_that_has_an_owner() {
    let mut scene = Scene::with_pool(3);
    scene.batch("b", claim(1));
    scene.step();
    let mut free = scene.pods();
    free.retain(|pod| !scene.members("b").contains(pod));
    put(&mut scene.observed.sandboxes, &free[0], json!({"spec": {}}));
    scene.planner = planner(&[]);
    scene.batch("a", claim(3));
    scene.step();
    assert_eq!(scene.members("a"), free[1..]);
}

#[test]
fn a_member_that_an_api_caller_got_first_is_replaced_and_keeps_its_pod() {
    let mut scene = Scene::with_pool(2);
    scene.batch("job", claim(1));
    scene.step();
    let lost = scene.members("job");
    put(&mut scene.observed.sandboxes, &lost[0], json!({"spec": {}}));
    scene.report("job", json!({"refused": lost}));
    assert_eq!(deleted(&scene.step()), [""; 0]);
    assert!(scene.members("job").len() == 1 && scene.members("job") != lost);
}

#[test]
fn a_member_that_ended_stays_and_one_that_vanished_is_replaced() {
    let mut scene = Scene::new();
    scene.batch("job", json!({"template": template(), "replicas": 2}));
    scene.settle();
    let before = scene.members("job");
    let ending = json!({"state": "Failed", "reason": "EXITED", "message": "Code 3."});
    scene.report("job", json!({"ended": {&before[0]: ending}}));
    scene.observed.pods.remove(&before[1]);
    scene.settle();
    let after = scene.members("job");
    assert!(after[0] == before[0] && after[1] != before[1]);
    assert_eq!(scene.status("job").phase, Phase::Failed);
    let message = format!("1 of 2 failed. {}: Code 3.", before[0]);
    assert_eq!(scene.status("job").conditions[2].message, message);
}

#[test]
fn a_pod_is_made_only_for_a_name_that_is_stored() {
    let mut scene = Scene::new();
    scene.batch("job", json!({"template": template(), "replicas": 2}));
    assert_eq!([scene.plan(), scene.step()].map(|writes| created(&writes)), [0, 0]);
    scene.planner = planner(&[]);
    assert_eq!(doing("create the pod", &scene.plan()), scene.members("job"));
}

#[test]
fn scaling_down_keeps_those_that_run_and_forgets_empty_nodes() {
    let mut scene = Scene::with_pool(3);
    scene.batch("job", claim(3));
    scene.step();
    let before = scene.members("job");
    scene.report("job", json!({"running": [before[2]]}));
    scene.batch("job", claim(1));
    assert_eq!(deleted(&scene.step()).len(), 2);
    assert_eq!(scene.members("job"), before[2..]);
    scene.batch("job", claim(0));
    scene.step();
    assert!(scene.status("job").nodes.is_empty());
}

#[test]
fn an_edit_is_acknowledged_only_once_the_agent_has_applied_it() {
    let mut scene = Scene::with_pool(1);
    scene.batch("job", claim(1));
    scene.step();
    let (all, none) = (scene.members("job"), [""; 0]);
    let mut after = |patch: Value| {
        put(&mut scene.observed.batches, "job", patch);
        scene.step();
        (scene.status("job").phase, scene.status("job").conditions[0].status == "True")
    };
    let report = |report: Value| json!({"status": {"nodes": {NODE: report}}});
    let runs = |at: u8| report(json!({"observedGeneration": at, "running": all, "paused": none}));
    assert_eq!(after(runs(1)), (Phase::Succeed, true));
    assert_eq!(after(json!({"spec": {"networkPolicy": {}}})), (Phase::Succeed, false));
    assert_eq!(after(runs(2)), (Phase::Succeed, true));
    assert_eq!(after(json!({"spec": {"pause": true}})), (Phase::Pausing, false));
    let frozen = json!({"observedGeneration": 3, "running": none, "paused": all});
    assert_eq!(after(report(frozen)), (Phase::Paused, false));
    assert_eq!(after(json!({"spec": {"pause": false}})), (Phase::Resuming, false));
    assert_eq!(after(runs(4)), (Phase::Succeed, true));
    assert_eq!(after(report(json!({"problem": "no such policy"}))), (Phase::Failed, false));
}

#[test]
fn an_invalid_edit_is_named_and_costs_no_member() {
    for (edit, field) in [
        (json!({"taskTemplate": {}}), "spec.taskTemplate"),
        (json!({"shardPatches": []}), "spec.shardPatches"),
        (json!({"networkpolicy": {}}), "spec.networkpolicy"),
        (json!({"networkPolicy": {"defaultAction": "maybe"}}), "spec.networkPolicy.defaultAction"),
        (json!({"networkPolicy": {"egress": [{"action": "allow"}]}}), "spec.networkPolicy"),
        (json!({"template": template()}), "spec.poolRef"),
        (json!({"poolRef": null}), "spec.poolRef"),
        (json!({"replicas": 5001}), "spec.replicas"),
    ] {
        let mut scene = Scene::with_pool(2);
        scene.batch("job", claim(1));
        scene.step();
        let before = scene.members("job");
        scene.batch("job", claim(2));
        scene.batch("job", edit);
        scene.settle();
        let message = &scene.status("job").conditions[0].message;
        assert!(message.starts_with(&format!("{field}: ")), "{message}");
        assert_eq!(scene.members("job"), before);
    }
}

#[test]
fn a_batch_is_deleted_when_it_expires() {
    let mut scene = Scene::new();
    scene.batch("job", json!({"poolRef": "warm", "expireTime": "1970-01-01T01:01:00+01:00"}));
    scene.wait(59);
    scene.settle();
    scene.wait(1);
    assert_eq!(doing("delete the batch", &scene.plan()), ["job"]);
}
