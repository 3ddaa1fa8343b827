//! Reports ingress traffic to each agent: the verdicts, for its flow log, and which sandboxes are
//! in use, for those that pause when idle or are renewed by use.

use std::{collections::HashMap, sync::Arc, time::Duration};

use sandgate_gateway::{AccessEvent, Observer};
use tokio::{
    sync::mpsc,
    time::{Instant, interval, timeout},
};

use super::Ingress;
use crate::rpc::{
    protocol::{self, AccessReport, Usage},
    transport::post,
};

const REPORT_INTERVAL: Duration = Duration::from_millis(250);
const REPORT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_QUEUED: usize = 16_384;
/// The flow log keeps no more than this of a path, and marks one that was longer.
const MAX_TEXT: usize = 1025;

struct Queue(mpsc::Sender<AccessReport>);

pub(super) async fn report(ingress: Arc<Ingress>) {
    let (queue, mut visits) = mpsc::channel(MAX_QUEUED);
    ingress.gateway.report_to(Box::new(Queue(queue)));
    let (mut counts, mut since, mut ticks) =
        (HashMap::<AccessReport, u32>::new(), Instant::now(), interval(REPORT_INTERVAL));
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            Some(visit) = visits.recv(), if counts.len() < MAX_QUEUED => {
                *counts.entry(visit).or_default() += 1;
                continue;
            }
            _ = ticks.tick() => {}
        }
        let before = std::mem::replace(&mut since, Instant::now());
        for (node, usage) in group_by_node(&ingress, std::mem::take(&mut counts), before) {
            let agents = ingress.agents.clone();
            // Reports to an agent that is down are dropped.
            tokio::spawn(timeout(REPORT_TIMEOUT, async move {
                agents.send(&node, post(protocol::agent::USAGE, &usage)?).await
            }));
        }
    }
}

fn group_by_node(
    ingress: &Ingress,
    counts: HashMap<AccessReport, u32>,
    since: Instant,
) -> HashMap<String, Usage> {
    let (published, mut by_node) = (ingress.published.lock(), HashMap::<String, Usage>::new());
    for (visit, count) in counts {
        if let Some(node) =
            published.get(&visit.sandbox).and_then(|route| route.placed.node.clone())
        {
            by_node.entry(node).or_default().visits.push((visit, count));
        }
    }
    for (id, route) in published.iter().filter(|(_, route)| route.placed.record.follows_use()) {
        let is_used = ingress.gateway.activity(id).is_some_and(|activity| {
            activity.last_request().is_some()
                && activity.idle_since().is_none_or(|end| end >= since)
        });
        if let Some(node) = route.placed.node.clone().filter(|_| is_used) {
            by_node.entry(node).or_default().used.push(id.clone());
        }
    }
    by_node
}

impl Observer for Queue {
    fn observe(&self, AccessEvent { sandbox, port, method, path, verdict }: AccessEvent) {
        let Ok(permit) = self.0.try_reserve() else { return };
        let cut = |text: &str| text[..text.ceil_char_boundary(MAX_TEXT)].to_owned();
        let verdict = verdict.map(str::to_owned).map_err(str::to_owned);
        permit.send(AccessReport {
            sandbox: sandbox.into(),
            port,
            method: cut(method),
            path: cut(path),
            verdict,
        });
    }
}
