//! Giving freed memory back to the system. mimalloc does so only in the course of a thread's later
//! allocations, which an idle server does not make.

use std::{
    cell::Cell,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use tokio::{runtime::Handle, time::sleep};

const LONGEST_PAUSE: Duration = Duration::from_secs(16);

static ROUND: AtomicU32 = AtomicU32::new(0);

/// Periodically returns the freed memory of the thread that polls this future.
pub(crate) async fn give_back() {
    from_time_to_time(|| mimalloc::collect(true)).await;
}

/// Also for the threads of a work-stealing runtime that calls [`on_park`]. No task can be sent to
/// one of them in particular, so they are only woken.
pub(crate) async fn give_back_with_workers() {
    from_time_to_time(|| {
        mimalloc::collect(true);
        ROUND.fetch_add(1, Relaxed);
        for _ in 0..Handle::current().metrics().num_workers() {
            tokio::spawn(async {});
        }
    })
    .await;
}

pub(crate) fn on_park() {
    thread_local!(static SEEN: Cell<u32> = const { Cell::new(0) });
    let round = ROUND.load(Relaxed);
    if SEEN.replace(round) != round {
        mimalloc::collect(true);
    }
}

/// The first pauses are short, since a start frees the most.
async fn from_time_to_time(work: impl Fn()) {
    let mut pause = Duration::from_millis(250);
    loop {
        sleep(pause).await;
        work();
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}
