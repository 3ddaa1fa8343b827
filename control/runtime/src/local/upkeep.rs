//! What is done for every running sandbox from time to time.

use std::{path::PathBuf, sync::Weak, time::Duration};

use super::{Sandboxes, bundle_in, output};

const INTERVAL: Duration = Duration::from_secs(2);

/// Ends when the runtime is dropped. `dir` is the runtime's.
pub(super) async fn run(dir: PathBuf, sandboxes: Weak<Sandboxes>) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        let Some(sandboxes) = sandboxes.upgrade() else { return };
        let started: Vec<_> = (sandboxes.lock().iter())
            .filter_map(|(id, sandbox)| Some((bundle_in(&dir, id), sandbox.process.clone()?)))
            .collect();
        if started.is_empty() {
            continue;
        }
        let round = tokio::task::spawn_blocking(move || {
            for (bundle, process) in started {
                output::trim(&bundle.dir);
                process.note_survival();
            }
        });
        let _ = round.await;
    }
}
