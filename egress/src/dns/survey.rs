//! Looks up the names that have rules on requests, without waiting for the sandbox to.
//!
//! A client that means to reach such a name inside its neighbour's TLS would never ask for it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use hickory_proto::rr::RecordType;
use sandgate_policies::Host;
use tokio::time::timeout;

use crate::{
    sandbox::{Sandbox, Survey},
    upstream::{Connector, Found},
};

/// Any further names are known only once the sandbox has looked them up.
const MAX_NAMES: usize = 64;
const PERIOD: Duration = Duration::from_secs(30);
/// After this a connection goes ahead. A late answer closes it if need be.
const MAX_WAIT: Duration = Duration::from_secs(1);

/// Call it before TLS is relayed unopened. It waits only for the first survey under each policy.
pub(crate) async fn survey(sandbox: &Arc<Sandbox>, connector: &Arc<Connector>) {
    let state = &sandbox.guarded.survey;
    let Ok(mut last) = timeout(MAX_WAIT, state.clone().lock_owned()).await else { return };
    let policy = sandbox.policy();
    let is_repeat = last.policy.as_ptr() == Arc::as_ptr(&policy);
    if is_repeat && last.repeat_at.is_none_or(|time| Instant::now() < time) {
        return;
    }
    let mut names = Vec::new();
    for name in policy.names_with_request_rules() {
        if !names.contains(&name) {
            names.push(name);
        }
        if names.len() == MAX_NAMES {
            break;
        }
    }
    let repeat_at = (!names.is_empty()).then(|| Instant::now() + PERIOD);
    *last = Survey { policy: Arc::downgrade(&policy), repeat_at };
    if names.is_empty() {
        return;
    }
    // In a task, so that a client cannot end it by hanging up. Other connections wait on the lock.
    let first = (!is_repeat).then_some(last);
    let (sandbox, connector) = (sandbox.clone(), connector.clone());
    let task = tokio::spawn(async move {
        let all = join_all(names.iter().map(|name| look_up(&sandbox, &connector, name)));
        let mut all = std::pin::pin!(all);
        let is_late = timeout(MAX_WAIT, &mut all).await.is_err();
        drop(first);
        if is_late {
            all.await;
        }
    });
    if !is_repeat {
        let _ = timeout(MAX_WAIT, task).await;
    }
}

/// As [`survey`] after a change of policy, unless no connection has needed one yet.
pub(crate) async fn survey_again(sandbox: &Arc<Sandbox>) {
    let last = sandbox.guarded.survey.try_lock();
    if last.map_or(true, |last| !last.policy.ptr_eq(&std::sync::Weak::new())) {
        survey(sandbox, &sandbox.connector).await;
    }
}

/// Outside the sandbox's quota of queries, which it could otherwise use up on purpose.
async fn look_up(sandbox: &Sandbox, connector: &Connector, name: &Host) {
    let family = async |kind| {
        if let Ok(Found::Answer(answer)) = connector.lookup(name, kind).await {
            sandbox.guard(name, &answer.addresses, true).await;
        }
    };
    tokio::join!(family(RecordType::A), family(RecordType::AAAA));
}
