//! Limits for each sandbox, so that a flood hurts only the sandbox that makes it.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Instant,
};

use serde::Deserialize;

/// Zero means no limit.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Quota {
    pub dns_per_second: u32,
    /// Connections that the daemon holds: the checked lane's, and DNS over TCP.
    pub connections: u32,
}

impl Default for Quota {
    fn default() -> Self {
        Self { dns_per_second: 2000, connections: 4096 }
    }
}

/// Admits a number of events in each second, without a lock.
#[derive(Debug)]
pub struct RateLimit {
    per_second: u32,
    start: Instant,
    /// The current second in the high half, and its count in the low half.
    window: AtomicU64,
}

impl RateLimit {
    /// Zero means no limit.
    pub fn new(per_second: u32) -> Self {
        Self { per_second, start: Instant::now(), window: AtomicU64::new(0) }
    }

    pub fn admit(&self) -> bool {
        self.per_second == 0 || self.admit_at(self.start.elapsed().as_secs())
    }

    fn admit_at(&self, second: u64) -> bool {
        let count = |window: u64| {
            let window = window.max(second << 32);
            ((window as u32) < self.per_second).then_some(window + 1)
        };
        self.window.fetch_update(Relaxed, Relaxed, count).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_second_has_its_own_allowance() {
        let limit = RateLimit::new(2);
        let admitted = [0, 0, 0, 1, 1, 1, 0, 5].map(|second| limit.admit_at(second));
        assert_eq!(admitted, [true, true, false, true, true, false, false, true]);
    }
}
