//! The two ways in which a listener ends: a stop, and a drain, which cuts no exchange.

use std::time::Duration;

use tokio::time::{sleep, timeout};
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

/// Closing an idle connection can cross a request on its way. So a drain first gives busy clients
/// this long to be told, in a response, that their connection ends.
const IDLE_GRACE: Duration = Duration::from_millis(300);
/// Before that, it waits this long at most for the TLS handshakes that are under way.
const HANDSHAKE_GRACE: Duration = Duration::from_secs(2);
const STOP_GRACE: Duration = Duration::from_secs(5);

/// Tells a listener and its connections when to end.
#[derive(Clone, Debug)]
pub struct Shutdown {
    stop: CancellationToken,
    begun: CancellationToken,
    handshakes: TaskTracker,
}

/// The listener stops when the token is cancelled.
impl From<CancellationToken> for Shutdown {
    fn from(stop: CancellationToken) -> Self {
        let handshakes = TaskTracker::new();
        handshakes.close();
        Self { begun: stop.child_token(), stop, handshakes }
    }
}

impl Shutdown {
    /// Ends the accepting, and lets each exchange take as long as it needs, unless a stop follows.
    pub fn drain(&self) {
        self.begun.cancel();
    }

    /// Cancelled when no more connections are to be accepted, or kept alive.
    pub fn begun(&self) -> &CancellationToken {
        &self.begun
    }

    /// Resolves when idle connections are to be closed.
    pub async fn idle_deadline(&self) {
        self.begun.cancelled().await;
        let grace = async {
            let _too_slow = timeout(HANDSHAKE_GRACE, self.handshakes.wait()).await;
            sleep(IDLE_GRACE).await;
        };
        self.stop.run_until_cancelled(grace).await;
    }

    /// Keeps a connection from counting as idle until the token is dropped.
    pub fn handshake(&self) -> TaskTrackerToken {
        self.handshakes.token()
    }

    /// Resolves when all connections are to be closed.
    pub async fn deadline(&self) {
        self.stop.cancelled().await;
        sleep(STOP_GRACE).await;
    }
}
