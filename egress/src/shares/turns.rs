//! Shares the time of a traffic thread among the sandboxes.
//!
//! A thread polls its ready tasks in order, so a sandbox with a thousand busy connections would put
//! a thousand polls in front of each of a neighbour's. The tasks of such a sandbox wait in a queue
//! of its own instead, and only a few of them run in each round of the scheduler.

use std::{
    pin::{Pin, pin},
    sync::Arc,
    task::Poll,
    thread::{self, ThreadId},
};

use futures_util::{pending, poll};
use hyper::rt::Executor;
use parking_lot::Mutex;
use tokio::{sync::Semaphore, task::yield_now};

/// With no more tasks than this on a thread, a sandbox does not queue there.
const FEW_TASKS: usize = 64;
/// Fewer would spend a busy sandbox's time on `epoll`, and more would keep its neighbours waiting.
const POLLS_PER_ROUND: usize = 8;

/// One sandbox's queue on each thread. Each of its tasks there holds a reference.
#[derive(Clone, Default)]
pub(crate) struct Turns(Arc<Mutex<Vec<(ThreadId, Queue)>>>);

type Queue = Arc<Semaphore>;

impl Turns {
    pub(crate) async fn run<F: Future>(&self, mut work: Pin<&mut F>) -> F::Output {
        let queue = self.queue_of(thread::current().id());
        loop {
            if Arc::strong_count(&queue) > FEW_TASKS {
                let _turn = queue.acquire().await;
                // This ends the round: the thread reads its events before it comes back.
                yield_now().await;
            }
            if let Poll::Ready(output) = poll!(&mut work) {
                return output;
            }
            pending!();
        }
    }

    pub(crate) fn spawn(&self, work: impl Future + Send + 'static) {
        let turns = self.clone();
        let work = Box::pin(work);
        tokio::spawn(async move { drop(turns.run(pin!(work)).await) });
    }

    fn queue_of(&self, thread: ThreadId) -> Queue {
        let mut queues = self.0.lock();
        let known = queues.iter().position(|(owner, _)| *owner == thread);
        let at = known.unwrap_or_else(|| {
            queues.push((thread, Arc::new(Semaphore::new(POLLS_PER_ROUND))));
            queues.len() - 1
        });
        queues[at].1.clone()
    }
}

/// hyper gives each HTTP/2 stream a task.
impl<F: Future + Send + 'static> Executor<F> for Turns {
    fn execute(&self, work: F) {
        self.spawn(work);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use super::*;

    #[tokio::test]
    async fn a_neighbour_waits_for_a_few_polls_however_many_tasks_are_busy() {
        let (crowd, polls) = (Turns::default(), Arc::new(AtomicUsize::new(0)));
        for _ in 0..1000 {
            let polls = polls.clone();
            crowd.spawn(async move {
                for _ in 0..3 {
                    polls.fetch_add(1, Relaxed);
                    yield_now().await;
                }
            });
        }
        let mut longest_wait = 0;
        while let before @ ..3000 = polls.load(Relaxed) {
            tokio::spawn(async {}).await.unwrap();
            // The first few begin before there is a crowd.
            if before > 2 * FEW_TASKS {
                longest_wait = longest_wait.max(polls.load(Relaxed) - before);
            }
        }
        assert!((1..=2 * POLLS_PER_ROUND).contains(&longest_wait), "{longest_wait}");
    }
}
