//! The arithmetic of a pool.

use crate::crds::Capacity;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum MaxUnavailable {
    Pods(usize),
    Percent(usize),
}

impl MaxUnavailable {
    /// Rounds up, so that a small pool still makes progress.
    pub(super) fn of(self, total: usize) -> usize {
        match self {
            Self::Pods(pods) => pods,
            Self::Percent(percent) => total.saturating_mul(percent).div_ceil(100).max(1),
        }
    }
}

/// How many unclaimed pods there should be. `demand` is the number of pods that batches wait for.
pub(super) fn buffer(capacity: Capacity, taken: usize, idle: usize, demand: usize) -> usize {
    let spare = idle.saturating_sub(demand).max(capacity.buffer_min).min(capacity.buffer_max);
    let total = spare.saturating_add(demand).saturating_add(taken);
    total.max(capacity.pool_min).min(capacity.pool_max).saturating_sub(taken)
}

#[cfg(test)]
mod tests {
    use super::*;

    const CAPACITY: Capacity = Capacity { buffer_min: 2, buffer_max: 4, pool_min: 0, pool_max: 10 };

    #[test]
    fn a_buffer_is_left_alone_between_its_bounds() {
        assert_eq!([0, 2, 3, 4, 9].map(|idle| buffer(CAPACITY, 1, idle, 0)), [2, 2, 3, 4, 4]);
    }

    #[test]
    fn waiting_batches_add_to_the_buffer() {
        assert_eq!([0, 7].map(|idle| buffer(CAPACITY, 0, idle, 5)), [7, 7]);
    }

    #[test]
    fn the_bounds_of_the_pool_override_those_of_the_buffer() {
        assert_eq!([7, 9, 10, 12].map(|taken| buffer(CAPACITY, taken, 0, 5)), [3, 1, 0, 0]);
        assert_eq!(buffer(Capacity { pool_min: 8, ..CAPACITY }, 1, 0, 0), 7);
    }

    #[test]
    fn a_share_is_never_nothing() {
        assert_eq!(
            [0, 1, 4, 5, 100].map(|total| MaxUnavailable::Percent(25).of(total)),
            [1, 1, 1, 2, 25]
        );
    }
}
