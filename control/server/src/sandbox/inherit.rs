//! What a sandbox takes over from the source of its snapshot, where its own request is silent.

use crate::{
    error::Error,
    model::{
        record::{Record, SnapshotSource},
        settings::Settings,
    },
    policy_files::Catalog,
};

impl SnapshotSource {
    pub(super) fn of(record: &Record) -> Self {
        Self {
            network_policy: record.network_policy.clone(),
            policy_file: record.policy_file.clone(),
            policy_tenant: record.policy_tenant().map(str::to_owned),
            cpu_millis: record.extras.cpu_millis,
            memory_bytes: record.extras.memory_bytes,
        }
    }

    /// Fills in each limit that `record` lacks, and the whole policy if it has no part of one.
    pub(super) fn pass_on(
        &self,
        record: &mut Record,
        settings: &Settings,
        catalog: &Catalog,
    ) -> Result<(), Error> {
        let extras = &mut record.extras;
        extras.cpu_millis = extras.cpu_millis.or(self.cpu_millis);
        extras.memory_bytes = extras.memory_bytes.or(self.memory_bytes);
        if record.network_policy.is_some() || record.policy_file.is_some() {
            return Ok(());
        }
        record.network_policy.clone_from(&self.network_policy);
        record.policy_file.clone_from(&self.policy_file);
        // Rules that a tenant wrote must not gain the operator's rights because the operator made
        // the copy: they would open private ranges, and escape the tenant's guardrail.
        if record.extras.tenant.is_none() {
            record.extras.policy_tenant.clone_from(&self.policy_tenant);
        }
        let cause = match (record.policy_tenant(), &record.policy_file) {
            (Some(tenant), _) if settings.tenant(tenant).is_none() => {
                format!("the tenant {tenant} is no longer configured")
            }
            (Some(tenant), Some(file)) if !catalog.may_use(settings, record) => {
                format!("its file {file}.toml is not listed for the tenant {tenant}")
            }
            (_, Some(file)) if !catalog.has(file) => format!("its file {file}.toml is gone"),
            _ => return Ok(()),
        };
        Err(Error::SnapshotPolicy(cause))
    }
}
