//! Returns freed memory to the kernel. glibc keeps what a burst of work has freed, and every
//! sandbox would be charged for it while execd is idle.

use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::sleep;

const TRIM_DELAY: Duration = Duration::from_secs(1);

static ACTIVITY: Notify = Notify::const_new();

pub(crate) fn note_activity() {
    ACTIVITY.notify_one();
}

/// Sleeps for as long as nothing happens.
pub(crate) async fn trim_after_activity() {
    loop {
        ACTIVITY.notified().await;
        sleep(TRIM_DELAY).await;
        // SAFETY: the call takes no pointer, and touches only memory that is free.
        #[cfg(target_env = "gnu")]
        #[allow(unsafe_code)]
        unsafe {
            nix::libc::malloc_trim(0);
        }
    }
}
