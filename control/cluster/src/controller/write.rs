//! Everything that the reconciler asks of the API server. A write is decided from a cache, so each
//! one has a precondition, or looks again before it destroys something.

use std::sync::Arc;

use k8s_openapi::{
    api::core::v1::{Pod, Secret},
    jiff::Timestamp,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions},
};
use serde_json::{Value, json};

use crate::{
    apiserver::Namespaced,
    crds::{BatchSandbox, Pool, PoolSpec, Sandbox},
    labels, pod,
};

/// On a `Pool` that stands for a `[[pool]]` of the configuration file.
pub(super) const CONFIGURED: &str = "sandgate.internal/configured";

#[derive(Debug, Clone)]
pub(super) struct Write {
    pub name: String,
    /// The uid and version of the object that the decision rests on, if it exists.
    pub uid: Option<String>,
    pub version: Option<String>,
    pub change: Change,
}

#[derive(Debug, Clone)]
pub(super) enum Change {
    /// `owner` is the uid of the pool or batch that is told if this fails.
    CreatePod {
        model: Arc<Pod>,
        owner: String,
    },
    /// Skipped if the pod turns out to belong to an API caller.
    DeletePod,
    FailUnserved {
        node: String,
    },
    /// A merge patch of the status.
    BatchStatus(Value),
    DeleteBatch,
    PoolStatus(Value),
    ConfigurePool(Box<PoolSpec>),
    DeletePool,
    DeleteSandbox,
    /// Skipped if the sandbox's pod turns out to exist.
    MarkRemoved,
}

impl Write {
    pub(super) fn to(object: &impl Resource, change: Change) -> Self {
        let uid = object.uid();
        let version = object.resource_version();
        Self { name: object.name_any(), uid, version, change }
    }

    pub(super) fn new(name: &str, change: Change) -> Self {
        Self { name: name.to_owned(), uid: None, version: None, change }
    }

    /// Completes "cannot ... NAME".
    pub(super) fn doing(&self) -> &'static str {
        match self.change {
            Change::CreatePod { .. } => "create the pod",
            Change::DeletePod => "delete the pod",
            Change::FailUnserved { .. } => "fail the pod",
            Change::BatchStatus(_) => "write the status of the batch",
            Change::DeleteBatch => "delete the batch",
            Change::PoolStatus(_) => "write the status of the pool",
            Change::ConfigurePool(_) => "configure the pool",
            Change::DeletePool => "delete the pool",
            Change::DeleteSandbox => "delete the sandbox",
            Change::MarkRemoved => "fail the sandbox",
        }
    }
}

pub(super) struct Writer<'a> {
    pub client: &'a Client,
    pub namespace: &'a str,
}

impl Writer<'_> {
    pub(super) async fn send(&self, write: &Write) -> kube::Result<()> {
        match &write.change {
            Change::CreatePod { model, .. } => {
                let mut pod = Pod::clone(model);
                crate::pod::hide_execd(&mut pod);
                pod.metadata.name = Some(write.name.clone());
                self.api().create(&PostParams::default(), &pod).await.map(drop)
            }
            Change::DeletePod => self.delete_pod(write).await,
            Change::FailUnserved { node } => self.fail_unserved(write, node).await,
            Change::BatchStatus(status) => self.status::<BatchSandbox>(write, status).await,
            Change::DeleteBatch => self.delete::<BatchSandbox>(write).await,
            Change::PoolStatus(status) => self.status::<Pool>(write, status).await,
            Change::ConfigurePool(spec) => self.configure_pool(write, spec).await,
            Change::DeletePool => self.delete::<Pool>(write).await,
            Change::DeleteSandbox => {
                // The precondition comes first: a sandbox that was just renewed keeps its vault.
                self.delete::<Sandbox>(write).await?;
                let vault = pod::vault_name(&write.name);
                self.api::<Secret>().delete(&vault, &DeleteParams::default()).await.map(drop)
            }
            Change::MarkRemoved => self.mark_removed(write).await,
        }
    }

    async fn delete_pod(&self, write: &Write) -> kube::Result<()> {
        let sandbox = self.api::<Sandbox>().get_metadata_opt(&write.name).await?;
        if sandbox.is_some_and(|sandbox| !sandbox.labels().contains_key(labels::BATCH)) {
            return Ok(());
        }
        // Require only the uid: a change of the pod's status is no reason to keep it.
        self.delete::<Pod>(&Write { version: None, ..write.clone() }).await
    }

    async fn fail_unserved(&self, write: &Write, node: &str) -> kube::Result<()> {
        let condition = json!({
            "type": labels::ENFORCED,
            "status": "False",
            "reason": "NoAgent",
            "message": format!("The node {node} has no ready Sandgate agent to filter the pod."),
            "lastTransitionTime": Timestamp::now().to_string(),
        });
        let patch = Patch::Strategic(guarded(write, &json!({"conditions": [condition]})));
        self.api::<Pod>().patch_status(&write.name, &PatchParams::default(), &patch).await.map(drop)
    }

    async fn configure_pool(&self, write: &Write, spec: &PoolSpec) -> kube::Result<()> {
        let pools = self.api::<Pool>();
        let params = PostParams::default();
        if write.version.is_none() {
            let mut pool = Pool::new(&write.name, spec.clone());
            pool.labels_mut().insert(CONFIGURED.into(), "true".into());
            return pools.create(&params, &pool).await.map(drop);
        }
        let mut pool = Pool { spec: spec.clone(), ..pools.get(&write.name).await? };
        pool.metadata.resource_version.clone_from(&write.version);
        pools.replace(&write.name, &params, &pool).await.map(drop)
    }

    async fn mark_removed(&self, write: &Write) -> kube::Result<()> {
        let pod = self.api::<Pod>().get_metadata_opt(&write.name).await?;
        if pod.is_some_and(|pod| pod.metadata.deletion_timestamp.is_none()) {
            return Ok(());
        }
        let status = json!({
            "state": "Failed",
            "reason": "REMOVED",
            "message": "Something else removed the sandbox's pod.",
            "lastTransitionAt": Timestamp::now().to_string(),
        });
        let patch = Patch::Merge(guarded(write, &status));
        self.api::<Sandbox>().patch(&write.name, &PatchParams::default(), &patch).await.map(drop)
    }

    async fn status<K: Namespaced>(&self, write: &Write, status: &Value) -> kube::Result<()> {
        let patch = Patch::Merge(guarded(write, status));
        self.api::<K>().patch_status(&write.name, &PatchParams::default(), &patch).await.map(drop)
    }

    async fn delete<K: Namespaced>(&self, write: &Write) -> kube::Result<()> {
        let same =
            Preconditions { uid: write.uid.clone(), resource_version: write.version.clone() };
        let params = DeleteParams::default().preconditions(same);
        self.api::<K>().delete(&write.name, &params).await.map(drop)
    }

    fn api<K: Namespaced>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), self.namespace)
    }
}

fn guarded(write: &Write, status: &Value) -> Value {
    json!({"metadata": {"resourceVersion": write.version}, "status": status})
}
