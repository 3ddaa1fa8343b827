//! Learns that a sandbox's links are revoked, at every read and write, without taking a lock.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Waker};

use tokio_util::sync::WaitForCancellationFutureOwned;

use crate::table::Entry;

/// A connection keeps it from one request to the next, because starting and ending the wait each
/// take a lock that all of the sandbox's visitors share.
pub(crate) struct Revocation {
    /// Links are revoked only after their entry has stopped being current.
    is_current: Arc<AtomicBool>,
    revoked: Pin<Box<WaitForCancellationFutureOwned>>,
    /// Whom `revoked` will wake.
    waker: Option<Waker>,
}

impl Revocation {
    pub(crate) fn of(entry: &Entry) -> Self {
        let revoked = Box::pin(entry.links_revoked.clone().cancelled_owned());
        Self { is_current: entry.is_current.clone(), revoked, waker: None }
    }

    pub(crate) fn is_of(&self, entry: &Entry) -> bool {
        Arc::ptr_eq(&self.is_current, &entry.is_current)
    }

    /// If it has not, the task is woken when it does.
    pub(crate) fn has_come(&mut self, cx: &mut Context<'_>) -> bool {
        let is_awaited = self.waker.as_ref().is_some_and(|waker| waker.will_wake(cx.waker()));
        if is_awaited && self.is_current.load(SeqCst) {
            return false;
        }
        self.waker = Some(cx.waker().clone());
        self.revoked.as_mut().poll(cx).is_ready()
    }
}
