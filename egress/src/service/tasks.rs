//! Background tasks that are cancelled together, and can then be started anew.

use parking_lot::Mutex;
use tokio::task::JoinSet;

#[derive(Default)]
pub(super) struct TaskGroup(Mutex<JoinSet<()>>);

impl TaskGroup {
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.0.lock().spawn(task);
    }

    /// Returns once none of them runs.
    pub(super) async fn cancel(&self) {
        let mut tasks = std::mem::take(&mut *self.0.lock());
        tasks.shutdown().await;
    }
}
