//! What one sandbox holds of each share.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use super::{Exhausted, Resource, Shares, Turns};

pub(crate) struct Account {
    /// The sandbox's, which the edge does not reuse.
    pub ifindex: u32,
    pub shares: Arc<Shares>,
    pub turns: Turns,
    held: [AtomicU64; Resource::ALL.len()],
    /// Whether its last connection to an origin found few ports left.
    pub(super) is_short_of_ports: AtomicBool,
}

/// Amounts that are claimed together. Memory is the most that the buffers usually grow to.
#[derive(Clone, Copy)]
pub(crate) struct Cost([(Resource, u64); 2]);

/// Gives its cost back when it is dropped.
#[must_use]
pub(crate) struct Claim {
    account: Arc<Account>,
    cost: Cost,
}

/// A place in one of the sandbox's quotas, with the claim that goes with it.
pub(crate) type Permit = (tokio::sync::OwnedSemaphorePermit, Claim);

impl Claim {
    pub(crate) fn turns(&self) -> Turns {
        self.account.turns.clone()
    }
}

impl Cost {
    /// A client's socket, and one more: a relay's upstream, or the duplicate that HTTP/1 watches.
    pub(crate) const CONNECTION: Self = Self::in_daemon(2, 128 << 10);
    /// An HTTP connection to an origin.
    pub(crate) const UPSTREAM: Self = Self::in_daemon(1, 512 << 10);
    /// The window of an HTTP/2 stream.
    pub(crate) const STREAM: Self = Self::in_daemon(0, 512 << 10);
    pub(crate) const PIPE: Self = Self::in_daemon(2, 256 << 10);
    /// A query's socket to a name server, or an attempt to connect that runs beside another.
    pub(crate) const SOCKET: Self = Self::in_daemon(1, 8 << 10);

    pub(crate) const fn of(resource: Resource, amount: u64) -> Self {
        Self([(resource, amount), (resource, 0)])
    }

    const fn in_daemon(descriptors: u64, bytes: u64) -> Self {
        Self([(Resource::Descriptors, descriptors), (Resource::ServerMemory, bytes)])
    }

    fn parts(self) -> impl Iterator<Item = (Resource, u64)> {
        self.0.into_iter().filter(|(_, amount)| *amount > 0)
    }
}

impl Account {
    pub(crate) fn new(shares: Arc<Shares>, ifindex: u32) -> Arc<Self> {
        let is_short_of_ports = AtomicBool::new(false);
        let (turns, held) = Default::default();
        Arc::new(Self { ifindex, shares, turns, held, is_short_of_ports })
    }

    /// Counts a refusal if the sandbox's allowance has no room for `cost`.
    pub(crate) fn claim(self: &Arc<Self>, cost: Cost) -> Result<Claim, Exhausted> {
        self.try_claim(cost).map_err(|resource| self.shares.refuse(resource))
    }

    /// Claims `cost` for something that replaces `old`. Little growth is never refused, so that a
    /// sandbox at its allowance can still be given a stricter policy.
    pub(crate) fn claim_in_place_of(
        self: &Arc<Self>,
        old: Option<&Claim>,
        cost: Cost,
    ) -> Result<Claim, Exhausted> {
        let (resource, amount) = cost.0[0];
        let growth = amount.saturating_sub(old.map_or(0, |old| old.cost.0[0].1));
        if growth > resource.least_floor() {
            drop(self.claim(Cost::of(resource, growth))?);
        }
        Ok(self.overdraw(cost))
    }

    /// For what only makes a flow faster. It leaves room for the flows themselves.
    pub(crate) fn claim_spare(self: &Arc<Self>, cost: Cost) -> Option<Claim> {
        (!self.is_running_short()).then(|| self.try_claim(cost).ok()).flatten()
    }

    /// Takes `cost` whatever the allowance, as when something of that cost is about to be given back.
    pub(crate) fn overdraw(self: &Arc<Self>, cost: Cost) -> Claim {
        for (resource, amount) in cost.parts() {
            self.held[resource as usize].fetch_add(amount, Relaxed);
            self.shares.gauge(resource).used.fetch_add(amount, Relaxed);
        }
        Claim { account: self.clone(), cost }
    }

    /// Whether the sandbox is near its allowance of something that connections need.
    pub(crate) fn is_running_short(&self) -> bool {
        let is_short = |resource| is_near(self.held(resource), self.allowance(resource));
        self.is_short_of_ports.load(Relaxed)
            || [Resource::Descriptors, Resource::ServerMemory].into_iter().any(is_short)
    }

    /// Whether the sandbox is well past its allowance of something that connections need.
    pub(crate) fn is_overdrawn(&self) -> bool {
        let is_past = |resource| self.held(resource) / 5 > self.allowance(resource) / 4;
        [Resource::Descriptors, Resource::ServerMemory].into_iter().any(is_past)
    }

    /// Whether the sandbox is at or over its allowance of `resource`.
    pub(crate) fn has_exhausted(&self, resource: Resource) -> bool {
        self.held(resource) >= self.allowance(resource)
    }

    /// Sets what the sandbox holds of a resource that is measured, and not claimed.
    pub(crate) fn set_held(&self, resource: Resource, amount: u64) {
        self.held[resource as usize].store(amount, Relaxed);
    }

    /// Adding before judging means that two claims which race cannot both take the last room.
    pub(super) fn try_claim(self: &Arc<Self>, cost: Cost) -> Result<Claim, Resource> {
        let claim = self.overdraw(cost);
        let mut resources = cost.parts().map(|(resource, _)| resource);
        resources.find(|it| self.held(*it) > self.allowance(*it)).map_or(Ok(claim), Err)
    }

    pub(crate) fn held(&self, resource: Resource) -> u64 {
        self.held[resource as usize].load(Relaxed)
    }

    fn allowance(&self, resource: Resource) -> u64 {
        self.shares.share(resource).allowance(self.shares.gauge(resource).used.load(Relaxed))
    }
}

impl Claim {
    /// Changes the amount of a claim on one resource. Only growth can be refused.
    pub(crate) fn resize(&mut self, amount: u64) -> Result<(), Exhausted> {
        let (resource, before) = self.cost.0[0];
        if amount > before {
            // This claim gives the growth back with the rest.
            self.account.claim(Cost::of(resource, amount - before))?.cost = Cost::of(resource, 0);
        } else {
            let shrinkage = Cost::of(resource, before - amount);
            drop(Self { account: self.account.clone(), cost: shrinkage });
        }
        self.cost = Cost::of(resource, amount);
        Ok(())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        for (resource, amount) in self.cost.parts() {
            self.account.held[resource as usize].fetch_sub(amount, Relaxed);
            self.account.shares.gauge(resource).used.fetch_sub(amount, Relaxed);
        }
    }
}

pub(super) fn is_near(held: u64, allowance: u64) -> bool {
    held > allowance / 2
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_overdraft_ends_before_it_reaches_the_neighbours_floors() {
        let shares = Shares::new(2);
        let [greedy, neighbour] = [1, 2].map(|ifindex| Account::new(shares.clone(), ifindex));
        let mut held = Vec::new();
        while !greedy.is_overdrawn() {
            held.push(greedy.overdraw(Cost::STREAM));
        }
        assert!(greedy.claim(Cost::STREAM).is_err());
        assert!(neighbour.claim(Cost::UPSTREAM).is_ok());
    }
}
