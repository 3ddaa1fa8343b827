//! A tenant's quota. It is counted and taken in one step, so racing creates cannot pass it.

use std::{collections::HashMap, sync::Arc};

use super::{Entry, Held, Lifecycle};
use crate::{
    error::Error,
    model::{
        record::{Record, Snapshot},
        settings::{Allowance, Settings},
    },
};

impl Lifecycle {
    /// Lists the sandbox, if its tenant has room for it.
    pub(super) fn admit(&self, held: &Held) -> Result<(), Error> {
        let record = held.entry.record();
        let mut sandboxes = self.sandboxes.write();
        self.check_room(&sandboxes, &record)?;
        sandboxes.insert(record.id.clone(), held.entry.clone());
        self.flows.admit(&record.id, record.owner());
        Ok(())
    }

    pub(super) fn check_room(
        &self,
        sandboxes: &HashMap<String, Arc<Entry>>,
        new: &Record,
    ) -> Result<(), Error> {
        check_allowance(&self.settings, sandboxes.values().map(|entry| entry.record()), new)
    }

    pub(super) fn admit_snapshot(&self, snapshot: &Snapshot) -> Result<(), Error> {
        let mut snapshots = self.snapshots.write();
        let tenant = snapshot.tenant.as_deref().and_then(|name| self.settings.tenant(name));
        if let Some(most) = tenant.and_then(|tenant| tenant.allowance.snapshots)
            && snapshots.values().filter(|other| other.tenant == snapshot.tenant).count() as u64
                >= most
        {
            return Err(Error::Quota(format!("is {most} snapshots; delete one")));
        }
        snapshots.insert(snapshot.id.clone(), Arc::new(snapshot.clone()));
        Ok(())
    }
}

pub(crate) fn check_allowance(
    settings: &Settings,
    others: impl Iterator<Item = Arc<Record>>,
    new: &Record,
) -> Result<(), Error> {
    let Some(tenant) = new.extras.tenant.as_deref().and_then(|name| settings.tenant(name)) else {
        return Ok(());
    };
    let others = others.filter(|other| {
        other.extras.tenant == new.extras.tenant && !other.status.state.has_ended()
    });
    check(&tenant.allowance, &others.collect::<Vec<_>>(), new)
}

fn check(allowance: &Allowance, others: &[Arc<Record>], new: &Record) -> Result<(), Error> {
    let within = |most: Option<u64>, unit: &str, amount: fn(&Record) -> Option<u64>| {
        let Some(most) = most else { return Ok(()) };
        let used: u64 = others.iter().filter_map(|other| amount(other)).sum();
        let cure = match most.saturating_sub(used) {
            left if amount(new).is_some_and(|wanted| wanted <= left) => return Ok(()),
            0 => "delete a sandbox".to_owned(),
            left => format!("resourceLimits must set a limit of at most {left}"),
        };
        Err(Error::Quota(format!("is {most} {unit}, and {used} are in use; {cure}")))
    };
    within(allowance.sandboxes, "sandboxes", |_| Some(1))?;
    within(allowance.cpu_millis, "millicores of CPU", |record| record.extras.cpu_millis)?;
    within(allowance.memory_bytes, "bytes of memory", |record| record.extras.memory_bytes)
}
