//! The node's records, which live in resources. A batch's member has none until it differs from
//! what its batch says, so starting or pausing a whole batch writes nothing for each.

use std::{collections::HashMap, sync::Arc};

use async_trait::async_trait;
use kube::ResourceExt;
use parking_lot::Mutex;
use sandgate_server::{Ledger, Record};
use serde_json::json;

use super::api_client::Uplink;
use crate::{
    crds::SandboxSpec,
    error::Answer,
    records,
    rpc::protocol::{Name, Save, hub},
    settings::Settings,
};

pub(super) struct Resources {
    uplink: Arc<Uplink>,
    settings: Arc<Settings>,
    /// What the agent found at its start.
    found: Mutex<Vec<Record>>,
    pub entries: Mutex<HashMap<String, Stored>>,
    sequence: Mutex<i64>,
}

#[derive(Clone)]
pub(super) struct Stored {
    pub namespace: String,
    pub batch: Option<String>,
    /// As the agent last wrote or saw it.
    pub spec: SandboxSpec,
    /// That of the resource with that spec. Absent until the agent has written one.
    pub version: Option<u64>,
    vault: Option<String>,
}

impl Resources {
    pub(super) fn new(uplink: Arc<Uplink>, settings: Arc<Settings>) -> Arc<Self> {
        let (found, entries, sequence) = Default::default();
        Arc::new(Self { uplink, settings, found, entries, sequence })
    }

    /// Takes note of one that is about to be started, or was found.
    pub(super) fn open(&self, record: &Record, batch: Option<String>, version: Option<u64>) {
        let resource = records::resource(record, &self.settings);
        let (namespace, vault) =
            (resource.namespace().unwrap_or_default(), record.sealed_vault.clone());
        let stored = Stored { namespace, batch, spec: resource.spec, version, vault };
        self.entries.lock().insert(record.id.clone(), stored);
    }

    pub(super) fn adopt(&self, record: Record, batch: Option<String>, version: Option<u64>) {
        self.open(&record, batch, version);
        self.found.lock().push(record);
    }

    pub(super) fn get(&self, id: &str) -> Option<Stored> {
        self.entries.lock().get(id).cloned()
    }

    pub(super) fn edit(&self, id: &str, edit: impl FnOnce(&mut Stored)) {
        self.entries.lock().get_mut(id).map(edit);
    }

    /// From the clock, so that it also rises across a restart.
    fn next_sequence(&self) -> i64 {
        let mut last = self.sequence.lock();
        *last = jiff::Timestamp::now().as_microsecond().max(*last + 1);
        *last
    }
}

#[async_trait]
impl Ledger for Resources {
    async fn all(&self) -> Answer<Vec<Record>> {
        Ok(std::mem::take(&mut self.found.lock()))
    }

    async fn put(&self, record: &Record) -> Answer<()> {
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
        let version = self.uplink.call(hub::SAVE, &save).await?;
        self.edit(id, |stored| {
            (stored.spec, stored.version) = (save.after.spec, Some(version));
            stored.vault.clone_from(&record.sealed_vault);
        });
        Ok(())
    }

    async fn delete(&self, id: &str) -> Answer<()> {
        let Some(Stored { namespace, .. }) = self.get(id) else { return Ok(()) };
        self.uplink.call::<()>(hub::REMOVE, &Name { namespace, name: id.into() }).await?;
        self.entries.lock().remove(id);
        Ok(())
    }
}
