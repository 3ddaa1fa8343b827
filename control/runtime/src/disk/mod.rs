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
pub(crate) use gauge::Gauge;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::{Cause, Exit};

const INTERVAL: Duration = Duration::from_secs(1);
const MEASURED_AT_ONCE: usize = 16;
/// Every sandbox that a start finds is due. They sit out so many intervals, or would slow it.
const REST_WHEN_FOUND: u8 = 2;
/// One whose files defy this many measurements in a row counts as past its quota.
const MAX_DEFIED: u8 = 3;
/// One that is close to its quota is left alone until the disk has moved by this part of it.
const SLACK: u64 = 64;

#[async_trait]
pub(crate) trait Occupant: Send + Sync + 'static {
    /// In bytes. Counting may stop past `most`. `InvalidData` means that its files are the cause.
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
    /// While it is being measured: how far free space has moved since that began.
    unseen: Option<u64>,
    rest: u8,
    defied: u8,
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
        self.watch(id, Arc::new(occupant), self.bytes.unwrap_or(0), 0);
    }

    /// For one that ran while nobody was watching.
    pub(crate) fn watch_found(&self, id: &str, occupant: impl Occupant) {
        self.watch(id, Arc::new(occupant), 0, REST_WHEN_FOUND);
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

    fn watch(&self, id: &str, occupant: Arc<dyn Occupant>, credit: u64, rest: u8) {
        if self.bytes.is_some() {
            let account =
                Account { occupant, credit, unseen: None, rest, defied: 0, is_exceeded: false };
            self.accounts.lock().insert(id.to_owned(), account);
        }
    }

    async fn enforce(this: Weak<Self>, bytes: u64, mut gauge: Gauge) {
        let turns = Arc::new(Semaphore::new(MEASURED_AT_ONCE));
        loop {
            tokio::time::sleep(INTERVAL).await;
            let Some(this) = this.upgrade() else { return };
            // Each by itself, so that one which is slow to measure shields no other.
            for (id, occupant) in this.charge(gauge.movement()) {
                let (this, turns) = (this.clone(), turns.clone());
                tokio::spawn(async move {
                    let _turn = turns.acquire().await;
                    this.audit(id, occupant, bytes).await;
                });
            }
        }
    }

    /// Any of them may have caused all of `movement`. Returns those that have to be measured.
    fn charge(&self, movement: u64) -> Vec<(String, Arc<dyn Occupant>)> {
        let mut accounts = self.accounts.lock();
        let due = accounts.iter_mut().filter_map(|(id, account)| {
            if let Some(unseen) = &mut account.unseen {
                *unseen = unseen.saturating_add(movement);
                return None;
            }
            account.credit = account.credit.saturating_sub(movement);
            account.unseen = (account.credit == 0 && account.rest == 0).then_some(0);
            account.rest = account.rest.saturating_sub(1);
            account.unseen.map(|_| (id.clone(), account.occupant.clone()))
        });
        due.collect()
    }

    async fn audit(&self, id: String, occupant: Arc<dyn Occupant>, bytes: u64) {
        let used = occupant.usage(bytes).await.map_err(|error| {
            // One that is being deleted is no news.
            if error.kind() != io::ErrorKind::NotFound {
                tracing::warn!(sandbox = id, "cannot measure its disk use: {error}");
            }
            error.kind()
        });
        let is_past = self.accounts.lock().get_mut(&id).is_some_and(|it| it.settle(used, bytes));
        if is_past {
            tracing::warn!(sandbox = id, "killing it: past its disk quota of {} MiB", bytes >> 20);
            if let Err(error) = occupant.kill().await {
                tracing::error!(sandbox = id, "cannot kill it: {error}");
            }
        }
    }
}

impl Account {
    /// Returns whether it is past the quota of `bytes`.
    fn settle(&mut self, used: Result<u64, io::ErrorKind>, bytes: u64) -> bool {
        self.defied = match used {
            Ok(_) => 0,
            Err(kind) => self.defied.saturating_add((kind == io::ErrorKind::InvalidData).into()),
        };
        let left = bytes.saturating_sub(used.unwrap_or(bytes)).max(bytes / SLACK);
        self.credit = left.saturating_sub(self.unseen.take().unwrap_or(0));
        self.is_exceeded |= self.defied >= MAX_DEFIED || used.is_ok_and(|used| used > bytes);
        self.is_exceeded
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
        assert_eq!([measured(6400).await, measured(0).await], ["new", ""]);
        for (movement, due) in [(0, "found"), (0, ""), (399, ""), (1, "found"), (6000, "found new")]
        {
            assert_eq!(measured(movement).await, due);
        }
    }

    #[test]
    fn what_is_written_during_a_measurement_counts_afterwards() {
        let quota = Quota { bytes: Some(6400), ..Quota::default() };
        quota.watch_new("slow", Holding(0));
        assert_eq!([6400, 6400].map(|movement| quota.charge(movement).len()), [1, 0]);
        assert!(!quota.accounts.lock().get_mut("slow").unwrap().settle(Ok(0), 6400));
        assert_eq!(quota.charge(0).len(), 1);
    }

    #[test]
    fn files_that_cannot_be_measured_are_fatal_and_an_absent_daemon_is_not() {
        for (kind, is_fatal) in [(io::ErrorKind::InvalidData, true), (io::ErrorKind::Other, false)]
        {
            let quota = Quota { bytes: Some(6400), ..Quota::default() };
            quota.watch_new("a", Holding(0));
            let settle = |_| quota.accounts.lock().get_mut("a").unwrap().settle(Err(kind), 6400);
            assert_eq!([(); 3].map(settle), [false, false, is_fatal]);
        }
    }
}
