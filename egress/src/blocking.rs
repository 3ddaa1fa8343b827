//! Running blocking work on other threads.

use std::{panic::resume_unwind, thread::ScopedJoinHandle};

use tokio_util::task::TaskTracker;

tokio::task_local! {
    /// Counts a task's blocking work, which goes on after the task is aborted.
    pub(crate) static BLOCKING_WORK: TaskTracker;
}

/// Waits for a thread, and propagates its panic.
pub(crate) fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}

/// Runs blocking work off the async threads, in the caller's span, and propagates its panic.
pub(crate) async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    let span = tracing::Span::current();
    let token = BLOCKING_WORK.try_with(TaskTracker::token).ok();
    let work = move || {
        let _under_way = token;
        span.in_scope(work)
    };
    match tokio::task::spawn_blocking(work).await {
        Ok(value) => value,
        Err(error) => match error.try_into_panic() {
            Ok(panic) => resume_unwind(panic),
            // The runtime is shutting down, and will drop this task too.
            Err(_) => std::future::pending().await,
        },
    }
}
