//! Commands by id: all that are running, and a bounded number that have finished.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;

use super::execution::{Execution, Outcome};
use crate::api::ApiError;

const MAX_FINISHED: usize = 1024;
/// For the text and logs of all finished commands together.
const MAX_FINISHED_BYTES: usize = 8 << 20;

#[derive(Clone, Default)]
pub(super) struct History(Arc<Mutex<Entries>>);

#[derive(Default)]
struct Entries {
    by_id: HashMap<String, Arc<Execution>>,
    /// Oldest first.
    finished: VecDeque<Arc<Execution>>,
}

impl History {
    pub(super) fn insert(&self, execution: &Arc<Execution>) {
        self.0.lock().by_id.insert(execution.id().to_owned(), Arc::clone(execution));
    }

    pub(super) fn get(&self, id: &str) -> Result<Arc<Execution>, ApiError> {
        self.0.lock().by_id.get(id).cloned().ok_or_else(|| {
            ApiError::not_found(format!("no running or recent command has the id {id:?}"))
        })
    }

    /// Publishes the outcome, and forgets the oldest commands to make room for this one.
    pub(super) fn finish(&self, execution: Arc<Execution>, outcome: Outcome) {
        execution.finish(outcome);
        let Entries { by_id, finished } = &mut *self.0.lock();
        finished.push_back(execution);
        // Summed afresh, because a log still grows while something left behind writes to it.
        let mut bytes: usize = finished.iter().map(|execution| execution.size()).sum();
        while (finished.len() > MAX_FINISHED || bytes > MAX_FINISHED_BYTES)
            && let Some(oldest) = finished.pop_front()
        {
            bytes = bytes.saturating_sub(oldest.size());
            by_id.remove(oldest.id());
        }
    }
}
