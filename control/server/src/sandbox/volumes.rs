//! Named volumes. One that was made to go with its sandbox goes with the last that mounts it.

use std::sync::Arc;

use super::{Held, Lifecycle};
use crate::{
    error::{Error, chain},
    model::record::{Record, State, Status},
};

/// The reason in a record that is stored only so that a crash cannot orphan a temporary volume.
const PROVISIONAL: &str = "MAKING_VOLUMES";

pub struct Claim {
    /// As the runtime knows it.
    pub name: String,
    pub may_create: bool,
    pub is_temporary: bool,
    /// These three shape a volume that a cluster makes.
    pub storage_class: Option<String>,
    pub storage: Option<String>,
    pub access_modes: Option<Vec<String>>,
}

/// True if no caller has been told of this sandbox, although it has a record.
pub(super) fn is_provisional(record: &Record) -> bool {
    record.status.reason == PROVISIONAL
}

impl Lifecycle {
    pub(super) async fn join_volumes(&self, held: &Held, claims: &[Claim]) -> Result<(), Error> {
        for Claim { name, may_create, is_temporary, .. } in claims {
            let mut fresh = self.fresh_volumes.lock().await;
            let exists = self.runtime.has_volume(name).await?;
            if !exists && !may_create {
                return Err(Error::UnknownVolume(name.clone()));
            }
            let is_temporary =
                if exists { self.users(name).contains(&true) } else { *is_temporary };
            held.entry.record.send_modify(|record| {
                Arc::make_mut(record).extras.volumes.insert(name.clone(), is_temporary);
            });
            if is_temporary {
                let status = Status::new(State::Pending, PROVISIONAL, "The sandbox is starting.");
                self.set_status(held, status).await?;
            }
            if !exists {
                self.runtime.create_volume(name).await?;
                fresh.insert(name.clone());
            }
        }
        Ok(())
    }

    /// From now on they may hold a caller's data.
    pub(super) async fn keep_volumes(&self, claims: &[Claim]) {
        for claim in claims {
            self.fresh_volumes.lock().await.remove(&claim.name);
        }
    }

    /// A volume that cannot be removed, as when a stranger's container has it, holds nothing up.
    pub(super) async fn leave_volumes(&self, held: &Held) {
        let record = held.entry.record();
        for (name, is_temporary) in &record.extras.volumes {
            let mut fresh = self.fresh_volumes.lock().await;
            held.entry.record.send_modify(|record| {
                Arc::make_mut(record).extras.volumes.remove(name);
            });
            if self.users(name).is_empty()
                && (fresh.remove(name) || *is_temporary)
                && let Err(error) = self.runtime.remove_volume(name).await
            {
                tracing::warn!(sandbox = record.id, "the volume {name} stays: {}", chain(&error));
            }
        }
    }

    /// For each sandbox that mounts the volume, whether it takes that to be temporary.
    fn users(&self, name: &str) -> Vec<bool> {
        self.list().iter().filter_map(|record| record.extras.volumes.get(name).copied()).collect()
    }
}
