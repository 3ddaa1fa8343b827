//! The two ways in which a listener ends: a stop, and a drain, which cuts no exchange.

use std::time::Duration;

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

/// Closing an idle connection can cross a request on its way. So a drain first gives busy clients
/// this long to be told, in a response, that their connection ends.
const IDLE_GRACE: Duration = Duration::from_millis(300);
const STOP_GRACE: Duration = Duration::from_secs(5);

/// Tells a listener and its connections when to end.
#[derive(Clone, Debug)]
pub struct Shutdown {
    stop: CancellationToken,
    begun: CancellationToken,
}

/// The listener stops when the token is cancelled.
impl From<CancellationToken> for Shutdown {
    fn from(stop: CancellationToken) -> Self {
        Self { begun: stop.child_token(), stop }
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
        self.stop.run_until_cancelled(sleep(IDLE_GRACE)).await;
    }

    /// Resolves when all connections are to be closed.
    pub async fn deadline(&self) {
        self.stop.cancelled().await;
        sleep(STOP_GRACE).await;
    }
}
