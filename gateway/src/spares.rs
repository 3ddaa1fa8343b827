//! One runtime's idle connections to sandboxes, for the requests that `direct.rs` carries.
//!
//! Taking one and putting it back costs no system call, task or timer. One task, the keeper, is
//! woken when any of them is closed or grows old.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use foldhash::HashMap;
use parking_lot::Mutex;
use pingora_core::protocols::Stream;
use tokio::io::AsyncReadExt;
use tokio::task::unconstrained;
use tokio::time::{Instant, sleep};

use crate::upstream::{IDLE_TIMEOUT, Key};

pub(crate) struct Spares(Mutex<Shelf>);

struct Shelf {
    /// Each list has its oldest first.
    lists: HashMap<Key, VecDeque<(Instant, Stream)>>,
    count: usize,
    most: usize,
    keeper: Waker,
    /// The keeper has no timer running.
    is_asleep: bool,
}

impl Spares {
    pub(crate) fn new(most: usize) -> Self {
        let (lists, keeper) = (HashMap::default(), Waker::noop().clone());
        Self(Mutex::new(Shelf { lists, count: 0, most, keeper, is_asleep: false }))
    }

    /// The one that was used last.
    pub(crate) fn take(&self, key: Key) -> Option<Stream> {
        let shelf = &mut *self.0.lock();
        let list = shelf.lists.get_mut(&key)?;
        loop {
            let (_, mut stream) = list.pop_back()?;
            shelf.count -= 1;
            if is_quiet(&mut stream, Waker::noop()) {
                return Some(stream);
            }
        }
    }

    pub(crate) fn put(&self, key: Key, mut stream: Stream) {
        let shelf = &mut *self.0.lock();
        if !is_quiet(&mut stream, &shelf.keeper) {
            return;
        }
        shelf.lists.entry(key).or_default().push_back((Instant::now(), stream));
        shelf.count += 1;
        if shelf.count > shelf.most {
            shelf.evict();
        }
        if std::mem::take(&mut shelf.is_asleep) {
            shelf.keeper.wake_by_ref();
        }
    }

    /// Runs the keeper, for ever.
    pub(crate) async fn keep(self: Arc<Self>) {
        let mut timer = pin!(sleep(IDLE_TIMEOUT));
        poll_fn(|cx| {
            let shelf = &mut *self.0.lock();
            shelf.keeper.clone_from(cx.waker());
            let oldest = shelf.sweep();
            // Under load the shelf is often empty for a moment, and each `put` must not wake us.
            shelf.is_asleep = oldest.is_none() && timer.is_elapsed();
            if let Some(oldest) = oldest {
                timer.as_mut().reset(oldest + IDLE_TIMEOUT);
            }
            if !shelf.is_asleep && timer.as_mut().poll(cx).is_ready() {
                cx.waker().wake_by_ref();
            }
            Poll::Pending
        })
        .await
    }
}

impl Shelf {
    /// The longest list pays, so that a busy sandbox does not push out the others' connections.
    fn evict(&mut self) {
        self.lists.retain(|_, list| !list.is_empty());
        let longest = (self.lists.values_mut())
            .max_by_key(|list| (list.len(), list.front().map(|(since, _)| Reverse(*since))));
        self.count -= usize::from(longest.and_then(VecDeque::pop_front).is_some());
    }

    /// Drops what is closed or old, and returns when the oldest of the rest was put here.
    fn sweep(&mut self) -> Option<Instant> {
        let now = Instant::now();
        self.lists.retain(|_, list| {
            list.retain_mut(|(since, stream)| {
                now < *since + IDLE_TIMEOUT && is_quiet(stream, &self.keeper)
            });
            !list.is_empty()
        });
        self.count = self.lists.values().map(VecDeque::len).sum();
        self.lists.values().filter_map(|list| Some(list.front()?.0)).min()
    }
}

/// Whether the service has neither closed `stream` nor sent what nobody asked for. If so, `waker`
/// is woken when it does.
fn is_quiet(stream: &mut Stream, waker: &Waker) -> bool {
    // A task that has used up its turn would find any stream pending.
    pin!(unconstrained(stream.read_u8())).poll(&mut Context::from_waker(waker)).is_pending()
}
