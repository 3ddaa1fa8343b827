//! Giving memory back. glibc keeps what a burst of work has freed, and an idle execd is charged for
//! it in every sandbox.

use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::sleep;

const DELAY: Duration = Duration::from_secs(1);

static ACTIVITY: Notify = Notify::const_new();

pub(crate) fn note_activity() {
    ACTIVITY.notify_one();
}

/// Sleeps for as long as nothing happens.
pub(crate) async fn trim_after_activity() {
    loop {
        ACTIVITY.notified().await;
        sleep(DELAY).await;
        // SAFETY: the call takes no pointer, and touches only memory that is free.
        #[cfg(target_env = "gnu")]
        #[allow(unsafe_code)]
        unsafe {
            nix::libc::malloc_trim(0);
        }
    }
}
