//! The planner's decisions. A test chooses which of its writes the caches get to see, which no real
//! cluster lets one do.

mod batches;
mod housekeeping;
mod pools;

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Pod;
use kube::{Resource, ResourceExt};
use sandgate_server::PoolSettings;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{
    observed::{Named, Observed},
    plan::Planner,
    queue::Outcome,
    write::{Change, Write},
};
use crate::{
    crds::{BatchStatus, PoolStatus},
    labels,
    settings::Settings,
};

const NODE: &str = "node-1";

struct Scene {
    observed: Observed,
    planner: Planner<'static>,
}

impl Scene {
    fn new() -> Self {
        let observed = Observed { served: [NODE.to_owned()].into(), ..Observed::default() };
        Self { observed, planner: planner(&[]) }
    }

    /// With the pool `warm`, whose buffer is full.
    fn with_pool(size: usize) -> Self {
        let mut scene = Self::new();
        let capacity = json!({"bufferMin": size, "bufferMax": size, "poolMin": 0, "poolMax": 999});
        let pace = json!({"maxUnavailable": "100%"});
        let spec = json!({"template": template(), "capacitySpec": capacity, "scaleStrategy": pace});
        put(&mut scene.observed.pools, "warm", json!({"spec": spec}));
        scene.settle();
        scene
    }

    fn batch(&mut self, name: &str, spec: Value) {
        put(&mut self.observed.batches, name, json!({"spec": spec}));
    }

    /// The agent of the node reports on the batch.
    fn report(&mut self, batch: &str, report: Value) {
        put(&mut self.observed.batches, batch, json!({"status": {"nodes": {NODE: report}}}));
    }

    fn wait(&mut self, seconds: u64) {
        self.observed.now += Duration::from_secs(seconds);
    }

    /// A pass whose writes the caches do not see.
    fn plan(&mut self) -> Vec<Write> {
        self.planner.plan(&self.observed)
    }

    /// A pass whose writes they do see.
    fn step(&mut self) -> Vec<Write> {
        let writes = self.plan();
        for write in writes.clone() {
            let observed = &mut self.observed;
            let name = &write.name;
            match &write.change {
                Change::CreatePod { model, .. } => put(&mut observed.pods, name, json!(model)),
                Change::DeletePod => drop(observed.pods.remove(name)),
                Change::DeleteSandbox => drop(observed.sandboxes.remove(name)),
                Change::BatchStatus(it) => put(&mut observed.batches, name, json!({"status": it})),
                Change::PoolStatus(it) => put(&mut observed.pools, name, json!({"status": it})),
                other => panic!("unexpected: {other:?}"),
            }
            self.planner.learn(Outcome { write, error: None });
        }
        writes
    }

    /// Steps, and enforces every new pod, until there is nothing to write.
    fn settle(&mut self) {
        for _ in 0..50 {
            let new = self.observed.pods.values().filter(|pod| pod.status.is_none());
            for name in new.map(|pod| pod.name_any()).collect::<Vec<_>>() {
                let status = json!({"conditions": [{"type": labels::ENFORCED, "status": "True"}]});
                let placed = json!({"spec": {"nodeName": NODE}, "status": status});
                put(&mut self.observed.pods, &name, placed);
            }
            if self.step().is_empty() {
                return;
            }
        }
        panic!("the planner does not come to rest");
    }

    fn pods(&self) -> Vec<String> {
        self.observed.pods.keys().cloned().collect()
    }

    fn members(&self, batch: &str) -> Vec<String> {
        self.status(batch).members.into_iter().map(|member| member.name).collect()
    }

    fn status(&self, batch: &str) -> BatchStatus {
        self.observed.batches[batch].status.clone().unwrap_or_default()
    }

    fn pool(&self) -> PoolStatus {
        self.observed.pools["warm"].status.clone().unwrap_or_default()
    }
}

/// As a new leader has it.
fn planner(configured: &[PoolSettings]) -> Planner<'static> {
    static SETTINGS: std::sync::LazyLock<Settings> =
        std::sync::LazyLock::new(crate::pod::tests::settings);
    Planner::new(&SETTINGS, "boxes", configured.iter())
}

fn template() -> Value {
    json!({"spec": {"containers": [{"name": "main", "image": "busybox", "command": ["sh"]}]}})
}

/// Creates the object or merges into it. Everything is created at the start of time.
fn put<K>(objects: &mut Named<K>, name: &str, patch: Value)
where
    K: Resource + Serialize + DeserializeOwned,
{
    let metadata =
        json!({"uid": name, "generation": 0, "creationTimestamp": "1970-01-01T00:00:00Z"});
    let mut object = objects.get(name).map_or(json!({"metadata": metadata}), |old| json!(old));
    merge(&mut object, &patch);
    let mut object: K = serde_json::from_value(object).expect("a valid object");
    let meta = object.meta_mut();
    meta.name = Some(name.to_owned());
    meta.generation = meta.generation.map(|old| old + i64::from(patch.get("spec").is_some()));
    objects.insert(name.to_owned(), Arc::new(object));
}

fn merge(object: &mut Value, patch: &Value) {
    let Some(fields) = patch.as_object() else { return object.clone_from(patch) };
    if !object.is_object() {
        *object = json!({});
    }
    for (name, value) in fields {
        match value {
            Value::Null => drop(object.as_object_mut().and_then(|fields| fields.remove(name))),
            value => merge(&mut object[name], value),
        }
    }
}

/// The names of the objects that the writes do this to.
fn doing(what: &str, writes: &[Write]) -> Vec<String> {
    writes.iter().filter(|write| write.doing() == what).map(|write| write.name.clone()).collect()
}

fn created(writes: &[Write]) -> usize {
    writes.iter().filter(|write| matches!(write.change, Change::CreatePod { .. })).count()
}

fn deleted(writes: &[Write]) -> Vec<String> {
    let deletes = writes.iter().filter(|write| matches!(write.change, Change::DeletePod));
    deletes.map(|write| write.name.clone()).collect()
}

fn image(pod: &Pod) -> Value {
    json!(pod.spec)["containers"][0]["image"].clone()
}
