//! The `ports` map. Address ranges with the same lanes share a class, across all sandboxes.

use std::{collections::HashMap, iter, ops::RangeInclusive, sync::Arc};

use aya::maps::{
    MapData, MapError,
    lpm_trie::{Key, LpmTrie},
};
use sandgate_policies::{Lane, PortLanes};

use crate::layout::{self, PortKey};

pub(crate) struct Classes {
    pub map: LpmTrie<MapData, PortKey, u32>,
    ids: HashMap<Arc<PortLanes>, u32>,
    users: HashMap<u32, (Arc<PortLanes>, usize)>,
    /// Ids are not reused, so a packet in flight can never read one class as another.
    last_id: u32,
}

impl Classes {
    pub(crate) fn new(map: LpmTrie<MapData, PortKey, u32>) -> Self {
        Self { map, ids: HashMap::new(), users: HashMap::new(), last_id: 0 }
    }

    /// The class for `lanes`, written to the kernel if it is new. Pair it with [`Self::release`].
    pub(crate) fn acquire(&mut self, lanes: &Arc<PortLanes>) -> Result<u32, MapError> {
        let id = *self.ids.entry(lanes.clone()).or_insert_with(|| {
            self.last_id = self.last_id.wrapping_add(1);
            self.last_id
        });
        let (_, users) = self.users.entry(id).or_insert_with(|| (lanes.clone(), 0));
        *users += 1;
        if *users == 1 {
            let written =
                entries(id, lanes).try_for_each(|(key, lane)| self.map.insert(&key, lane, 0));
            written.inspect_err(|_| self.release(id))?;
        }
        Ok(id)
    }

    pub(crate) fn release(&mut self, id: u32) {
        let Some((lanes, users)) = self.users.get_mut(&id) else { return };
        *users -= 1;
        if *users > 0 {
            return;
        }
        // The fallback goes first: a packet in flight is then dropped, and not wrongly refused.
        for (key, _) in entries(id, lanes) {
            // Only a key that was never written can fail to be removed.
            let _ = self.map.remove(&key);
        }
        self.ids.remove(lanes);
        self.users.remove(&id);
    }
}

fn entries(id: u32, lanes: &PortLanes) -> impl Iterator<Item = (Key<PortKey>, u32)> {
    let runs = [(layout::TCP, &lanes.tcp), (layout::UDP, &lanes.udp)];
    let open = runs.into_iter().flat_map(move |(protocol, runs)| {
        runs.iter().flat_map(move |(ports, lane)| {
            blocks(ports)
                .map(move |(first, bits)| (layout::port_key(id, protocol, first, bits), *lane))
        })
    });
    iter::once((layout::class_key(id), Lane::default()))
        .chain(open)
        .map(|(key, lane)| (key, layout::lane(lane)))
}

/// Splits a range into aligned blocks, each given as its first port and the log of its size.
fn blocks(ports: &RangeInclusive<u16>) -> impl Iterator<Item = (u16, u32)> + use<> {
    let mut next = u32::from(*ports.start());
    let end = u32::from(*ports.end()) + 1;
    iter::from_fn(move || {
        let bits = next.trailing_zeros().min((end - next).checked_ilog2()?);
        let first = u16::try_from(next).ok()?;
        next += 1 << bits;
        Some((first, bits))
    })
}
