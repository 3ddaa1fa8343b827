//! The quota on each sandbox's own files. One that is found past it is killed.
//!
//! Measuring a sandbox is costly, so only the free space of the file system is watched. A sandbox
//! is measured again once that has moved by as much as the sandbox had left.

mod gauge;
pub(crate) mod usage;

use std::{
    collections::HashMap,
    io,
    sync::{Arc, Weak},
    time::Duration,
};

use async_trait::async_trait;
use futures_util::{StreamExt, stream};
pub(crate) use gauge::Gauge;
use parking_lot::Mutex;

use crate::{Cause, Exit};

const INTERVAL: Duration = Duration::from_secs(1);
const MEASURED_AT_ONCE: usize = 4;
/// One that is close to its quota is left alone until the disk has moved by this part of it.
const SLACK: u64 = 64;

#[async_trait]
pub(crate) trait Occupant: Send + Sync + 'static {
    /// In bytes. Counting may stop past `most`.
    async fn usage(&self, most: u64) -> io::Result<u64>;

    async fn kill(&self) -> io::Result<()>;
}

/// The default one limits nothing.
#[derive(Default)]
pub(crate) struct Quota {
    bytes: Option<u64>,
    accounts: Mutex<HashMap<String, Account>>,
}

struct Account {
    occupant: Arc<dyn Occupant>,
    /// How far free space may move before it is measured.
    credit: u64,
    is_exceeded: bool,
}

impl Quota {
    pub(crate) fn start(bytes: Option<u64>, gauge: Option<Gauge>) -> Arc<Self> {
        let Some((bytes, gauge)) = bytes.zip(gauge) else { return Arc::default() };
        let quota = Arc::new(Self { bytes: Some(bytes), ..Self::default() });
        tokio::spawn(Self::enforce(Arc::downgrade(&quota), bytes, gauge));
        quota
    }

    /// For a sandbox that has written nothing yet.
    pub(crate) fn watch_new(&self, id: &str, occupant: impl Occupant) {
        self.watch(id, Arc::new(occupant), self.bytes.unwrap_or(0));
    }

    /// For one that ran while nobody was watching.
    pub(crate) fn watch_found(&self, id: &str, occupant: impl Occupant) {
        self.watch(id, Arc::new(occupant), 0);
    }

    pub(crate) fn forget(&self, id: &str) {
        self.accounts.lock().remove(id);
    }

    /// Puts the cause right, if it was the quota.
    pub(crate) fn explain(&self, id: &str, exit: Exit) -> Exit {
        match self.accounts.lock().get(id) {
            Some(Account { is_exceeded: true, .. }) => Exit { cause: Cause::DiskQuota, ..exit },
            _ => exit,
        }
    }

    fn watch(&self, id: &str, occupant: Arc<dyn Occupant>, credit: u64) {
        if self.bytes.is_some() {
            let account = Account { occupant, credit, is_exceeded: false };
            self.accounts.lock().insert(id.to_owned(), account);
        }
    }

    async fn enforce(this: Weak<Self>, bytes: u64, mut gauge: Gauge) {
        loop {
            tokio::time::sleep(INTERVAL).await;
            let Some(this) = this.upgrade() else { return };
            let due = stream::iter(this.charge(gauge.movement()));
            let audit = |(id, occupant)| this.audit(id, occupant, bytes);
            due.for_each_concurrent(MEASURED_AT_ONCE, audit).await;
        }
    }

    /// Any of them may have caused all of `movement`. Returns those that have to be measured.
    fn charge(&self, movement: u64) -> Vec<(String, Arc<dyn Occupant>)> {
        let mut accounts = self.accounts.lock();
        let due = accounts.iter_mut().filter_map(|(id, account)| {
            account.credit = account.credit.saturating_sub(movement);
            (account.credit == 0).then(|| (id.clone(), account.occupant.clone()))
        });
        due.collect()
    }

    async fn audit(&self, id: String, occupant: Arc<dyn Occupant>, bytes: u64) {
        let used = occupant.usage(bytes).await.unwrap_or_else(|error| {
            // One that is being deleted is no news.
            if error.kind() != io::ErrorKind::NotFound {
                tracing::warn!(sandbox = id, "cannot measure its disk use: {error}");
            }
            bytes
        });
        match self.accounts.lock().get_mut(&id) {
            Some(account) => {
                account.credit = bytes.saturating_sub(used).max(bytes / SLACK);
                account.is_exceeded |= used > bytes;
            }
            None => return,
        }
        if used > bytes {
            tracing::warn!(sandbox = id, "killing it: past its disk quota of {} MiB", bytes >> 20);
            if let Err(error) = occupant.kill().await {
                tracing::error!(sandbox = id, "cannot kill it: {error}");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Holding(u64);

    #[async_trait]
    impl Occupant for Holding {
        async fn usage(&self, _: u64) -> io::Result<u64> {
            Ok(self.0)
        }

        async fn kill(&self) -> io::Result<()> {
            Ok(())
        }
    }

    #[tokio::test]
    async fn a_sandbox_is_measured_only_when_it_could_be_past_its_quota() {
        let quota = Quota { bytes: Some(6400), ..Quota::default() };
        quota.watch_new("new", Holding(0));
        quota.watch_found("found", Holding(6000));
        let measured = async |movement| {
            let mut ids = Vec::new();
            for (id, occupant) in quota.charge(movement) {
                quota.audit(id.clone(), occupant, 6400).await;
                ids.push(id);
            }
            ids.sort();
            ids.join(" ")
        };
        for (movement, due) in [(0, "found"), (0, ""), (399, ""), (1, "found"), (6000, "found new")]
        {
            assert_eq!(measured(movement).await, due);
        }
    }
}
