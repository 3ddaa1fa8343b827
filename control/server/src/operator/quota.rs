//! A tenant's quota of sandboxes, CPU and memory.

use std::sync::Arc;

use super::OperatorConfig;
use crate::{error::Error, model::record::Record};

impl OperatorConfig {
    pub fn has_quota(&self, tenant: &str) -> bool {
        self.settings.tenant(tenant).is_some_and(|tenant| {
            let quota = &tenant.quota;
            quota.sandboxes.or(quota.cpu_millis).or(quota.memory_bytes).is_some()
        })
    }

    /// Checks that `new` fits in its tenant's quota beside the other sandboxes in `all`.
    pub fn check_quota(
        &self,
        all: impl IntoIterator<Item = Arc<Record>>,
        new: &Record,
    ) -> Result<(), Error> {
        let Some(tenant) = self.tenant_of(new) else { return Ok(()) };
        let counts = |other: &Arc<Record>| {
            other.id != new.id && other.tenant == new.tenant && !other.status.state.has_ended()
        };
        let others: Vec<_> = all.into_iter().filter(counts).collect();
        let check = |max: Option<u64>, unit: &str, amount: fn(&Record) -> Option<u64>| {
            let Some(max) = max else { return Ok(()) };
            let used: u64 = others.iter().filter_map(|other| amount(other)).sum();
            let advice = match max.saturating_sub(used) {
                left if amount(new).is_some_and(|wanted| wanted <= left) => return Ok(()),
                0 => "delete a sandbox".to_owned(),
                left => format!("resourceLimits must set a limit of at most {left}"),
            };
            Err(Error::Quota(format!("is {max} {unit}, and {used} are in use; {advice}")))
        };
        let quota = &tenant.quota;
        check(quota.sandboxes, "sandboxes", |_| Some(1))?;
        check(quota.cpu_millis, "millicores of CPU", |record| record.cpu_millis)?;
        check(quota.memory_bytes, "bytes of memory", |record| record.memory_bytes)
    }
}
