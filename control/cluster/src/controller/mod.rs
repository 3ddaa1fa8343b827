//! The controller: keeps pools filled and batches at their size, and cleans up after a dead agent
//! or API replica.
//!
//! Every API replica runs it, and only the holder of a lease acts. Each namespace has its own loop:
//! a pass reads an [`Observed`](observed::Observed) from the caches, the [`Planner`] turns that
//! into writes with no I/O, and the [`Queue`] sends them while later passes go on.

mod batch;
mod batch_status;
mod condition;
mod housekeeping;
mod lease;
mod observed;
mod plan;
mod pool;
mod queue;
mod sizing;
#[cfg(test)]
mod tests;
mod validate;
mod write;

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use sandgate_server::PoolSettings;
use tokio::{
    select,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use self::{lease::LeaderElector, observed::Caches, plan::Planner, queue::Queue};
use crate::{
    cache::{WatchCache, watch_role},
    labels,
    settings::Settings,
};

/// How late a deadline may be noticed when nothing changes.
const TICK: Duration = Duration::from_secs(1);
/// After a pass, rest for this many times what it took, so that a busy namespace cannot take a core.
const REST_FACTOR: u32 = 3;

/// Returns after `shutdown`, once the lease is given up. `pools` are those of the configuration
/// file, each with its namespace.
pub(crate) async fn run(
    client: Client,
    settings: Arc<Settings>,
    pools: Vec<(String, PoolSettings)>,
    shutdown: CancellationToken,
) {
    let mut elector = LeaderElector::new(&client);
    let terms = async {
        loop {
            let won = elector.acquire().await;
            tracing::info!("this replica now reconciles");
            // Nothing that writes is spawned, and the lease is looked at first. So a process that
            // wakes after its term, however long it was stopped, sends nothing more.
            select! {
                biased;
                why = elector.keep(won) => tracing::warn!("this replica stops reconciling: {why}"),
                () = lead(&client, &settings, &pools) => {}
            }
        }
    };
    shutdown.run_until_cancelled(terms).await;
    elector.release().await;
}

/// Each term lists everything afresh, so that it starts from all that the last leader wrote.
async fn lead(client: &Client, settings: &Settings, pools: &[(String, PoolSettings)]) {
    let agents = watch_role(client, labels::AGENT).await;
    let namespaces = settings.namespaces();
    let each = namespaces.iter().map(|namespace| {
        let pools = pools.iter().filter(|(home, _)| home == namespace).map(|(_, pool)| pool);
        reconcile(client, namespace, Planner::new(settings, namespace, pools), &agents)
    });
    join_all(each).await;
}

async fn reconcile(
    client: &Client,
    namespace: &str,
    mut planner: Planner<'_>,
    agents: &WatchCache<Pod>,
) {
    let mut caches = Caches::start(client, namespace).await;
    let mut queue = Queue::new(client, namespace);
    loop {
        let began = Instant::now();
        queue.submit(planner.plan(&caches.observe(agents)));

        let mut rest = pin!(sleep(began.elapsed() * REST_FACTOR));
        let mut rested = false;
        let mut due = false;
        while !(rested && due) {
            select! {
                outcome = queue.next() => {
                    planner.learn(outcome);
                    due = true;
                }
                () = &mut rest, if !rested => rested = true,
                () = caches.changed(), if !due => due = true,
                () = sleep(TICK), if !due => due = true,
            }
        }
    }
}
