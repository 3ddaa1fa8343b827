//! Divides the node's tasks and memory among sandboxes, whose own limits may add up to more.
//!
//! While the node has plenty, this reads two numbers at each tick and does nothing else. When it
//! runs short, each sandbox's cgroup limit is lowered to its allowance, and put back afterwards.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use sandgate_egress::{Machine, Resource, Share, Shares};
use sandgate_runtime::{Controller, Usage};

use super::Lifecycle;

const TICK: Duration = Duration::from_millis(100);
/// After a round it rests this many times as long, which caps it at a tenth of one core.
const REST_FACTOR: u32 = 9;
const MAX_REST: Duration = Duration::from_secs(1);
/// How fast a flood can take tasks, and bytes of memory. They say how long the node may go unwatched.
const FASTEST_PER_SECOND: [f64; 2] = [20e3, 8e9];
const CONTROLLERS: [Controller; 2] = [Controller::Pids, Controller::Memory];

/// One sandbox. Each array is in the order of [`CONTROLLERS`].
struct Member {
    usage: Usage,
    /// The limits that it was given.
    own: [Option<u64>; 2],
    imposed: [Imposed; 2],
}

#[derive(Clone, Copy, PartialEq)]
enum Imposed {
    /// An earlier process may have lowered the limit.
    Unknown,
    Own,
    Lowered {
        limit: u64,
        is_reached: bool,
    },
}

impl Lifecycle {
    pub(super) async fn share_the_node(self: Arc<Self>) {
        let mut members = HashMap::new();
        self.find_members(&mut members, Imposed::Unknown).await;
        let mut rest = TICK;
        loop {
            tokio::time::sleep(rest.clamp(TICK, MAX_REST)).await;
            let spare = CONTROLLERS.map(|it| spare(self.node.egress.shares(), it));
            let is_short = spare.map(|spare| spare == 0);
            let is_settled = members.values().all(|member| member.imposed == [Imposed::Own; 2]);
            if is_short == [false; 2] && is_settled {
                members.clear();
                let [tasks, memory] = [0, 1].map(|at| spare[at] as f64 / FASTEST_PER_SECOND[at]);
                rest = Duration::from_secs_f64(tasks.min(memory));
                continue;
            }
            let _pass = self.enter().await;
            self.find_members(&mut members, Imposed::Own).await;
            let start = Instant::now();
            let egress = self.node.egress.clone();
            let round = tokio::task::spawn_blocking(move || {
                for (index, is_short) in is_short.into_iter().enumerate() {
                    balance(egress.shares(), &mut members, index, is_short);
                }
                members
            });
            let Ok(kept) = round.await else { return };
            members = kept;
            rest = start.elapsed() * REST_FACTOR;
        }
    }

    /// Brings `members` in line with the records. Those that join start as `imposed`.
    async fn find_members(&self, members: &mut HashMap<String, Member>, imposed: Imposed) {
        let mut before = std::mem::take(members);
        for record in self.list() {
            let own = [Some(self.config.settings.pids.into()), record.memory_bytes];
            let member =
                match before.remove(&record.id) {
                    Some(member) => Some(Member { own, ..member }),
                    None => (Usage::of(&*self.node.runtime, &record.id).await)
                        .map(|usage| Member { usage, own, imposed: [imposed; 2] }),
                };
            members.extend(member.map(|member| (record.id.clone(), member)));
        }
    }
}

fn resource(controller: Controller) -> Resource {
    match controller {
        Controller::Pids => Resource::Pids,
        Controller::Memory => Resource::Memory,
    }
}

/// How much more the whole machine can use before the resource has to be divided.
///
/// A fork that is refused can be tried again, but a program that is refused memory is killed. So
/// memory is divided only once the machine has almost none left.
fn spare(shares: &Shares, controller: Controller) -> u64 {
    let share = shares.share(resource(controller));
    let (in_use, threshold) = match controller {
        Controller::Pids => (Machine::tasks_in_use(), share.common * 3 / 4),
        Controller::Memory => (Machine::memory_in_use(), share.capacity),
    };
    let in_use = in_use.unwrap_or(0);
    if in_use < threshold {
        shares.set_used(resource(controller), in_use);
    }
    threshold.saturating_sub(in_use)
}

fn balance(shares: &Shares, members: &mut HashMap<String, Member>, index: usize, is_short: bool) {
    let controller = CONTROLLERS[index];
    let resource = resource(controller);
    let share = shares.share(resource);
    let mut running = Vec::new();
    for (id, member) in members.iter_mut() {
        match member.usage.held(controller) {
            Some(held) => running.push((id, member, held)),
            None => member.imposed[index] = Imposed::Own,
        }
    }
    let used: u64 = running.iter().map(|(.., held)| held).sum();
    shares.set_used(resource, used);
    let equal_part = share.capacity / running.len().max(1) as u64;
    for (id, member, held) in running {
        let before = member.imposed[index];
        let allowance = match controller {
            Controller::Pids => share.most(used - held),
            Controller::Memory => {
                share.most(used - held).max(equal_part).max(kept(share, held, before))
            }
        };
        let is_lowered = is_short && member.own[index].is_none_or(|own| allowance < own);
        let limit = if is_lowered { Some(allowance) } else { member.own[index] };
        let is_reached = is_lowered && held >= allowance - allowance / 16;
        let after = if is_lowered {
            Imposed::Lowered { limit: allowance, is_reached }
        } else {
            Imposed::Own
        };
        if is_reached && !matches!(before, Imposed::Lowered { is_reached: true, .. }) {
            let exhausted = shares.refuse(resource);
            tracing::warn!(
                sandbox = id,
                "held to {allowance} while the node is short ({exhausted})"
            );
        }
        if after != before
            && let Err(error) = member.usage.limit(controller, limit)
        {
            tracing::debug!(sandbox = id, "{error}");
            continue;
        }
        member.imposed[index] = after;
    }
}

/// Memory that a sandbox has is not taken from it. It also keeps room for its file cache, but gets
/// that room only once, or it could grow by that much at each tick.
fn kept(share: Share, held: u64, before: Imposed) -> u64 {
    match before {
        Imposed::Lowered { limit, .. } => limit.min(held + share.floor),
        Imposed::Own | Imposed::Unknown => held + share.floor,
    }
}
