//! What the operator's settings and policy files allow a sandbox: at creation, for egress and for
//! ingress. A node and an API replica both decide here.

mod admission;
mod grants;
mod quota;
mod route;

use std::sync::Arc;

pub(crate) use admission::check_metadata_size;
pub(crate) use grants::grants_under;
use tokio::sync::watch;

use crate::{
    model::{
        record::Record,
        settings::{Settings, Tenant},
    },
    policy_files::Catalog,
};

/// The operator's settings, and the current policy files.
pub struct OperatorConfig {
    pub settings: Settings,
    catalog: watch::Sender<Arc<Catalog>>,
}

impl OperatorConfig {
    pub fn new(settings: Settings, catalog: Catalog) -> Arc<Self> {
        Arc::new(Self { settings, catalog: watch::Sender::new(Arc::new(catalog)) })
    }

    /// Reloads the policy files whenever they change. Never returns.
    pub async fn follow_policy_files(&self) {
        loop {
            self.replace_catalog(self.catalog().successor().await);
        }
    }

    /// Signals each reload, after which the gateway's routes must be rebuilt.
    pub fn changes(&self) -> watch::Receiver<Arc<Catalog>> {
        self.catalog.subscribe()
    }

    pub(crate) fn catalog(&self) -> Arc<Catalog> {
        self.catalog.borrow().clone()
    }

    /// Returns the previous catalog.
    pub(crate) fn replace_catalog(&self, new: Arc<Catalog>) -> Arc<Catalog> {
        self.catalog.send_replace(new)
    }

    /// The configured tenant that owns the sandbox. `None` for the operator's sandboxes.
    pub(crate) fn tenant_of(&self, record: &Record) -> Option<&Tenant> {
        self.settings.tenant(record.tenant.as_deref()?)
    }
}
