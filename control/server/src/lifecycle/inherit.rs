//! What a sandbox takes over from the source of its snapshot, where its own request is silent.

use super::{Error, Lifecycle};
use crate::record::{Record, SnapshotSource};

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

    pub(super) fn pass_on_limits(&self, record: &mut Record) {
        let extras = &mut record.extras;
        extras.cpu_millis = extras.cpu_millis.or(self.cpu_millis);
        extras.memory_bytes = extras.memory_bytes.or(self.memory_bytes);
    }
}

impl Lifecycle {
    /// Gives `record` the source's own rules and its policy file. A source that had neither leaves
    /// the default policy in place.
    pub(super) fn inherit_policy(
        &self,
        record: &mut Record,
        source: &SnapshotSource,
    ) -> Result<(), Error> {
        if source.network_policy.is_some() || source.policy_file.is_some() {
            record.network_policy.clone_from(&source.network_policy);
            record.policy_file.clone_from(&source.policy_file);
        }
        // Rules that a tenant wrote must not gain the operator's rights because the operator made
        // the copy: they would open private ranges, and escape the tenant's guardrail.
        if record.extras.tenant.is_none() {
            record.extras.policy_tenant.clone_from(&source.policy_tenant);
        }
        let catalog = self.catalog();
        let cause = match (record.policy_tenant(), &record.policy_file) {
            (Some(tenant), _) if self.settings.tenant(tenant).is_none() => {
                format!("the tenant {tenant} is no longer configured")
            }
            (Some(tenant), Some(file)) if !catalog.may_use(&self.settings, record) => {
                format!("its file {file}.toml is not listed for the tenant {tenant}")
            }
            (_, Some(file)) if !catalog.has(file) => format!("its file {file}.toml is gone"),
            _ => return Ok(()),
        };
        Err(Error::SnapshotPolicy(cause))
    }
}
