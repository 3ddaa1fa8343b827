//! Background tasks that are cancelled together, and can then be started anew.

use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio_util::task::TaskTracker;

use crate::blocking::BLOCKING_WORK;

#[derive(Default)]
pub(super) struct TaskGroup {
    tasks: Mutex<JoinSet<()>>,
    blocking: TaskTracker,
}

impl TaskGroup {
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.lock().spawn(BLOCKING_WORK.scope(self.blocking.clone(), task));
    }

    /// Returns once none of them runs, nor any blocking work of theirs.
    pub(super) async fn cancel(&self) {
        let mut tasks = std::mem::take(&mut *self.tasks.lock());
        tasks.shutdown().await;
        self.blocking.close();
        self.blocking.wait().await;
    }
}
