//! Admits the changes to a node, so that an upgrade can find a moment with none under way.

use std::collections::BTreeSet;

use tokio::sync::watch;

#[derive(Default)]
pub(crate) struct Gate(watch::Sender<State>);

/// Keeps a change counted as under way.
#[must_use]
pub struct Pass {
    gate: watch::Sender<State>,
    number: u64,
}

#[derive(Default)]
struct State {
    under_way: BTreeSet<u64>,
    last: u64,
    is_shut: bool,
}

impl Gate {
    /// Waits while the gate is shut, which after an upgrade is for ever. The gate shuts only while
    /// no pass is held, so whoever holds one gets another at once.
    pub(crate) async fn enter(&self) -> Pass {
        loop {
            let mut number = None;
            self.0.send_if_modified(|state| {
                if !state.is_shut {
                    state.last += 1;
                    state.under_way.insert(state.last);
                    number = Some(state.last);
                }
                false
            });
            match number {
                Some(number) => return Pass { gate: self.0.clone(), number },
                None => self.until(|state| !state.is_shut).await,
            }
        }
    }

    /// Waits for the changes that are under way now, and not for later ones.
    pub(crate) async fn catch_up(&self) {
        let last = self.0.borrow().last;
        self.until(|state| state.under_way.first().is_none_or(|oldest| *oldest > last)).await;
    }

    /// Shuts the gate at the first moment with no change under way. Cancel safe.
    pub(crate) async fn shut(&self) {
        let shut_if_quiet = |state: &mut State| {
            state.is_shut = state.under_way.is_empty();
            state.is_shut
        };
        while !self.0.send_if_modified(shut_if_quiet) {
            self.until(|state| state.under_way.is_empty()).await;
        }
    }

    pub(crate) fn open(&self) {
        self.0.send_modify(|state| state.is_shut = false);
    }

    async fn until(&self, holds: impl FnMut(&State) -> bool) {
        // It fails only if the sender is gone, and `self` is the sender.
        let _ = self.0.subscribe().wait_for(holds).await;
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.gate.send_modify(|state| _ = state.under_way.remove(&self.number));
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::poll;

    use super::*;

    #[tokio::test]
    async fn it_shuts_only_between_changes_and_then_holds_new_ones() {
        let gate = Gate::default();
        let first = gate.enter().await;
        let (mut caught_up, mut shut) = (pin!(gate.catch_up()), pin!(gate.shut()));
        assert!(poll!(&mut caught_up).is_pending() && poll!(&mut shut).is_pending());

        let second = gate.enter().await;
        drop(first);
        assert!(poll!(caught_up).is_ready() && poll!(&mut shut).is_pending());
        drop(second);
        assert!(poll!(shut).is_ready());

        let mut third = pin!(gate.enter());
        assert!(poll!(&mut third).is_pending());
        gate.open();
        assert!(poll!(third).is_ready());
    }
}
