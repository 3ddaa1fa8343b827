//! A quota that is measured, where none can be imposed. A sandbox that exceeds it is killed.
//!
//! Measuring a sandbox is costly, so only the free space of the file systems is watched. A sandbox
//! is measured again once that has moved by as much as the sandbox had left.

use std::{
    collections::HashMap,
    io,
    os::unix::fs::MetadataExt,
    path::Path,
    sync::{Arc, Weak},
    time::Duration,
};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::FreeSpace;
use crate::model::{Cause, Exit};

const INTERVAL: Duration = Duration::from_secs(1);
const MAX_CONCURRENT_MEASUREMENTS: usize = 16;
/// Every recovered sandbox is due for measurement. Waiting this many intervals keeps that from
/// slowing the server's start.
const RECOVERY_DELAY_INTERVALS: u8 = 2;
/// A sandbox whose files make this many measurements in a row fail counts as over its quota.
const MAX_FAILED_MEASUREMENTS: u8 = 3;
/// A sandbox close to its quota is not measured again until free space has changed by the quota
/// divided by this.
const MIN_CREDIT_DIVISOR: u64 = 64;

#[async_trait]
pub(crate) trait QuotaTarget: Send + Sync + 'static {
    /// The disk use in bytes. Counting may stop past `max_bytes`. `InvalidData` means that the
    /// sandbox's files caused the failure.
    async fn usage(&self, max_bytes: u64) -> io::Result<u64>;

    async fn kill(&self) -> io::Result<()>;
}

#[derive(Default)]
pub(crate) struct Quota {
    accounts: Mutex<HashMap<String, Account>>,
    /// The file systems that sandboxes write to, by device.
    file_systems: Mutex<HashMap<u64, FreeSpace>>,
}

struct Account {
    bytes: u64,
    quota_target: Arc<dyn QuotaTarget>,
    /// By how many bytes free space may change before the sandbox is measured.
    credit: u64,
    /// `Some` during a measurement: the change in free space since the measurement began.
    change_during_measurement: Option<u64>,
    delay: u8,
    failures: u8,
    is_exceeded: bool,
}

impl Quota {
    pub(crate) fn start() -> Arc<Self> {
        let quota = Arc::<Self>::default();
        tokio::spawn(Self::enforce(Arc::downgrade(&quota)));
        quota
    }

    /// Watches the file system of `dir`, which must stay. Returns false if it cannot be seen.
    pub(crate) fn watch_file_system(&self, dir: &Path) -> bool {
        let Some((found, free_space)) = dir.metadata().ok().zip(FreeSpace::new(dir.to_owned()))
        else {
            return false;
        };
        self.file_systems.lock().entry(found.dev()).or_insert(free_space);
        true
    }

    /// Watches a sandbox that has written nothing yet.
    pub(crate) fn watch_new(&self, id: &str, bytes: u64, quota_target: impl QuotaTarget) {
        self.watch(id, bytes, Arc::new(quota_target), bytes, 0);
    }

    /// Watches a sandbox whose disk use is unknown.
    pub(crate) fn watch_found(&self, id: &str, bytes: u64, quota_target: impl QuotaTarget) {
        self.watch(id, bytes, Arc::new(quota_target), 0, RECOVERY_DELAY_INTERVALS);
    }

    pub(crate) fn forget(&self, id: &str) {
        self.accounts.lock().remove(id);
    }

    pub(crate) fn forget_all(&self) {
        self.accounts.lock().clear();
    }

    /// Sets the exit's cause to [`Cause::DiskQuota`] if the quota killed the sandbox.
    pub(crate) fn explain(&self, id: &str, exit: Exit) -> Exit {
        match self.accounts.lock().get(id) {
            Some(Account { is_exceeded: true, .. }) => Exit { cause: Cause::DiskQuota, ..exit },
            _ => exit,
        }
    }

    fn watch(
        &self,
        id: &str,
        bytes: u64,
        quota_target: Arc<dyn QuotaTarget>,
        credit: u64,
        delay: u8,
    ) {
        let account = Account {
            bytes,
            quota_target,
            credit,
            change_during_measurement: None,
            delay,
            failures: 0,
            is_exceeded: false,
        };
        self.accounts.lock().insert(id.to_owned(), account);
    }

    async fn enforce(this: Weak<Self>) {
        let permits = Arc::new(Semaphore::new(MAX_CONCURRENT_MEASUREMENTS));
        loop {
            tokio::time::sleep(INTERVAL).await;
            let Some(this) = this.upgrade() else { return };
            let change = this.file_systems.lock().values_mut().map(FreeSpace::change).sum();
            // Use one task for each sandbox, so that a slow measurement delays no other.
            for (id, quota_target) in this.charge(change) {
                let this = this.clone();
                let permits = permits.clone();
                tokio::spawn(async move {
                    let _permit = permits.acquire().await;
                    this.measure(id, quota_target).await;
                });
            }
        }
    }

    /// Charges every sandbox for all of `change`, since any of them may have caused it. Returns the
    /// sandboxes that must now be measured.
    fn charge(&self, change: u64) -> Vec<(String, Arc<dyn QuotaTarget>)> {
        let mut accounts = self.accounts.lock();
        let due = accounts.iter_mut().filter_map(|(id, account)| {
            if let Some(change_during_measurement) = &mut account.change_during_measurement {
                *change_during_measurement = change_during_measurement.saturating_add(change);
                return None;
            }
            account.credit = account.credit.saturating_sub(change);
            account.change_during_measurement =
                (account.credit == 0 && account.delay == 0).then_some(0);
            account.delay = account.delay.saturating_sub(1);
            account.change_during_measurement.map(|_| (id.clone(), account.quota_target.clone()))
        });
        due.collect()
    }

    async fn measure(&self, id: String, quota_target: Arc<dyn QuotaTarget>) {
        let Some(bytes) = self.accounts.lock().get(&id).map(|account| account.bytes) else {
            return;
        };
        let used = quota_target.usage(bytes).await.map_err(|error| {
            // `NotFound` only means that the sandbox is being deleted.
            if error.kind() != io::ErrorKind::NotFound {
                tracing::warn!(sandbox = id, "cannot measure its disk use: {error}");
            }
            error.kind()
        });
        let is_past =
            self.accounts.lock().get_mut(&id).is_some_and(|it| it.record_measurement(used));
        if is_past {
            tracing::warn!(sandbox = id, "killing it: past its disk quota of {} MiB", bytes >> 20);
            if let Err(error) = quota_target.kill().await {
                tracing::error!(sandbox = id, "cannot kill it: {error}");
            }
        }
    }
}

impl Account {
    /// Returns whether the sandbox is over its quota.
    fn record_measurement(&mut self, used: Result<u64, io::ErrorKind>) -> bool {
        let bytes = self.bytes;
        self.failures = match used {
            Ok(_) => 0,
            Err(kind) => self.failures.saturating_add((kind == io::ErrorKind::InvalidData).into()),
        };
        let left = bytes.saturating_sub(used.unwrap_or(bytes)).max(bytes / MIN_CREDIT_DIVISOR);
        self.credit = left.saturating_sub(self.change_during_measurement.take().unwrap_or(0));
        self.is_exceeded |=
            self.failures >= MAX_FAILED_MEASUREMENTS || used.is_ok_and(|used| used > bytes);
        self.is_exceeded
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Holding(u64);

    #[async_trait]
    impl QuotaTarget for Holding {
        async fn usage(&self, _: u64) -> io::Result<u64> {
            Ok(self.0)
        }

        async fn kill(&self) -> io::Result<()> {
            Ok(())
        }
    }

    #[tokio::test]
    async fn a_sandbox_is_measured_only_when_it_could_be_past_its_quota() {
        let quota = Quota::default();
        quota.watch_new("new", 6400, Holding(0));
        quota.watch_found("found", 6400, Holding(6000));
        let measured = async |change| {
            let mut ids = Vec::new();
            for (id, quota_target) in quota.charge(change) {
                quota.measure(id.clone(), quota_target).await;
                ids.push(id);
            }
            ids.sort();
            ids.join(" ")
        };
        assert_eq!([measured(6400).await, measured(0).await], ["new", ""]);
        for (change, due) in [(0, "found"), (0, ""), (399, ""), (1, "found"), (6000, "found new")] {
            assert_eq!(measured(change).await, due);
        }
    }

    #[test]
    fn what_is_written_during_a_measurement_counts_afterwards() {
        let quota = Quota::default();
        quota.watch_new("slow", 6400, Holding(0));
        assert_eq!([6400, 6400].map(|change| quota.charge(change).len()), [1, 0]);
        assert!(!quota.accounts.lock().get_mut("slow").unwrap().record_measurement(Ok(0)));
        assert_eq!(quota.charge(0).len(), 1);
    }

    #[test]
    fn files_that_cannot_be_measured_are_fatal_and_an_absent_daemon_is_not() {
        for (kind, is_fatal) in [(io::ErrorKind::InvalidData, true), (io::ErrorKind::Other, false)]
        {
            let quota = Quota::default();
            quota.watch_new("a", 6400, Holding(0));
            let record_measurement =
                |_| quota.accounts.lock().get_mut("a").unwrap().record_measurement(Err(kind));
            assert_eq!([(); 3].map(record_measurement), [false, false, is_fatal]);
        }
    }
}
