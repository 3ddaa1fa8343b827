//! Stores the node's records in `Sandbox` resources, through an API replica. A batch's member has
//! no resource until it differs from its batch, so starting or pausing a batch writes nothing per
//! member.

use std::{collections::HashMap, sync::Arc};

use async_trait::async_trait;
use kube::ResourceExt;
use parking_lot::Mutex;
use sandgate_server::{Record, RecordStore};
use serde_json::json;

use super::api_client::ApiClient;
use crate::{
    crds::SandboxSpec,
    error::ApiResult,
    records,
    rpc::protocol::{ObjectName, Save, api},
    settings::Settings,
};

pub(super) struct ResourceStore {
    api: Arc<ApiClient>,
    settings: Arc<Settings>,
    /// The records that existed when the agent started.
    found: Mutex<Vec<Record>>,
    pub entries: Mutex<HashMap<String, StoredSandbox>>,
    sequence: Mutex<i64>,
}

#[derive(Clone)]
pub(super) struct StoredSandbox {
    pub namespace: String,
    pub batch: Option<String>,
    /// The spec as the agent last wrote or saw it.
    pub spec: SandboxSpec,
    /// The `resourceVersion` of that spec. `None` until the agent has written the resource.
    pub version: Option<u64>,
    vault: Option<String>,
}

impl ResourceStore {
    pub(super) fn new(api: Arc<ApiClient>, settings: Arc<Settings>) -> Arc<Self> {
        let found = Default::default();
        let entries = Default::default();
        let sequence = Default::default();
        Arc::new(Self { api, settings, found, entries, sequence })
    }

    /// Begins to track a sandbox that is about to start, or that existed when the agent started.
    pub(super) fn open(&self, record: &Record, batch: Option<String>, version: Option<u64>) {
        let resource = records::resource(record, &self.settings);
        let namespace = resource.namespace().unwrap_or_default();
        let vault = record.sealed_vault.clone();
        let stored = StoredSandbox { namespace, batch, spec: resource.spec, version, vault };
        self.entries.lock().insert(record.id.clone(), stored);
    }

    pub(super) fn adopt(&self, record: Record, batch: Option<String>, version: Option<u64>) {
        self.open(&record, batch, version);
        self.found.lock().push(record);
    }

    pub(super) fn get(&self, id: &str) -> Option<StoredSandbox> {
        self.entries.lock().get(id).cloned()
    }

    pub(super) fn edit(&self, id: &str, edit: impl FnOnce(&mut StoredSandbox)) {
        if let Some(stored) = self.entries.lock().get_mut(id) {
            edit(stored);
        }
    }

    /// The sequence comes from the clock, so that it also increases across a restart.
    fn next_sequence(&self) -> i64 {
        let mut last = self.sequence.lock();
        *last = jiff::Timestamp::now().as_microsecond().max(*last + 1);
        *last
    }
}

#[async_trait]
impl RecordStore for ResourceStore {
    async fn all(&self) -> ApiResult<Vec<Record>> {
        Ok(std::mem::take(&mut self.found.lock()))
    }

    async fn put(&self, record: &Record) -> ApiResult<()> {
        let id = &record.id;
        let stored = self.get(id).ok_or_else(|| sandgate_server::Error::NotFound(id.clone()))?;
        let after = records::resource(record, &self.settings);
        let vault = (stored.vault != record.sealed_vault)
            .then(|| record.sealed_vault.clone().unwrap_or_default());
        let follows_its_batch = stored.batch.is_some()
            && stored.version.is_none()
            && vault.is_none()
            && record.status.state.is_alive()
            && json!(after.spec) == json!(stored.spec);
        if follows_its_batch {
            return Ok(());
        }
        let sequence = self.next_sequence();
        let save = Save { before: stored.spec, after, batch: stored.batch, vault, sequence };
        let version = self.api.call(api::SAVE, &save).await?;
        self.edit(id, |stored| {
            (stored.spec, stored.version) = (save.after.spec, Some(version));
            stored.vault.clone_from(&record.sealed_vault);
        });
        Ok(())
    }

    async fn delete(&self, id: &str) -> ApiResult<()> {
        let Some(StoredSandbox { namespace, .. }) = self.get(id) else { return Ok(()) };
        self.api.call::<()>(api::REMOVE, &ObjectName { namespace, name: id.into() }).await?;
        self.entries.lock().remove(id);
        Ok(())
    }
}
