//! Starting up: the database says what should exist, and the node is brought into line with it.

use std::{collections::HashMap, sync::Arc};

use prometheus_client::{
    metrics::histogram::{Histogram, exponential_buckets},
    registry::Registry,
};
use sandgate_egress::{Authority, Egress, Grants};
use sandgate_gateway::{Access, Gateway};

use sandgate_runtime::{Exit, Runtime};

use super::{Error, Lifecycle, edit::grants};
use crate::{
    Catalog, FlowMetrics, Store, VaultKey,
    metrics::Census,
    record::{Record, State, Status},
};

/// What a lifecycle is made of.
pub struct Parts {
    pub store: Store,
    pub runtime: Arc<dyn Runtime>,
    pub gateway: Arc<Gateway>,
    pub egress: sandgate_egress::Settings,
    pub catalog: Catalog,
    pub key: VaultKey,
    pub authority: Arc<Authority>,
    /// For sandboxes whose request and policy files do not ask for a token.
    pub access: Access,
}

impl Lifecycle {
    /// Takes over the sandboxes that still run, and removes whatever has no record.
    pub async fn start(parts: Parts, registry: &mut Registry) -> Result<Arc<Self>, Error> {
        let Parts { store, runtime, gateway, egress, catalog, key, authority, access } = parts;
        let records = store.all().await?;
        let mut found: HashMap<_, _> =
            runtime.recover().await?.into_iter().map(|found| (found.id, found.running)).collect();
        let survivors = (records.iter())
            .filter(|record| record.status.state.is_alive() && found.get(&record.id) == Some(&true))
            .map(|record| (record.id.clone(), surviving_grants(&catalog, &key, record)))
            .collect();
        let (egress, mut links) =
            Egress::start(egress, authority, survivors, FlowMetrics::new(registry)).await?;

        let this = Arc::new(Self {
            store,
            runtime,
            egress,
            gateway,
            catalog,
            key,
            access,
            sandboxes: Default::default(),
            create_seconds: Histogram::new(exponential_buckets(0.0125, 2.0, 10)),
            tasks: Default::default(),
            stopping: Default::default(),
        });
        registry.register(
            "create_seconds",
            "Time from a create request to a ready sandbox",
            this.create_seconds.clone(),
        );
        registry.register_collector(Box::new(Census(Arc::downgrade(&this))));

        for record in records {
            let link = links.remove(&record.id);
            let was_running = found.remove(&record.id);
            let mut held = this.admit(record.clone(), link);
            if held.link.is_none() && record.status.state.is_alive() {
                let status = match was_running {
                    Some(true) => Status::new(
                        State::Failed,
                        "NETWORK_LOST",
                        "The sandbox's network was removed while Sandgate was stopped.",
                    ),
                    _ => this.exit_status(&record.id, Exit { code: None }).await,
                };
                this.release(&mut held).await?;
                this.commit(&held, Record { status, ..record }).await?;
            }
            if held.link.is_some() {
                // A crash may have come between the freezer and the record.
                this.runtime
                    .set_paused(
                        &held.entry.record().id,
                        held.entry.record().status.state == State::Paused,
                    )
                    .await?;
            }
            this.publish(&held);
            this.supervise(held.entry.clone());
        }
        for id in found.keys() {
            tracing::warn!(sandbox = id, "removing a sandbox whose creation did not finish");
            this.runtime.destroy(id).await?;
        }
        Ok(this)
    }
}

/// If they cannot be read, the sandbox is closed, and the others are not held up.
fn surviving_grants(catalog: &Catalog, key: &VaultKey, record: &Record) -> Grants {
    let sandbox = &record.id;
    if let Some(name) = record.policy_file.as_ref().filter(|name| !catalog.has(name)) {
        tracing::warn!(sandbox, "denying everything, because {name}.toml is missing");
    }
    grants(catalog, key, record).unwrap_or_else(|error| {
        tracing::warn!(sandbox, "denying everything: {}", crate::chain(&error));
        Grants::closed("the policy cannot be read")
    })
}
