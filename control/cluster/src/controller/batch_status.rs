//! A batch's status, from its pods and from what the agents report.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{batch::Membership, condition::ConditionValue, observed::Observed, validate::Source};
use crate::{
    crds::{BatchSandbox, BatchStatus, Member, Phase},
    pod,
};

#[derive(Debug, PartialEq, Eq)]
pub(super) enum State {
    /// Not started, or ended in a way that its agent has not reported yet.
    Starting,
    Running,
    Paused,
    Exited,
    Failed {
        reason: String,
        message: String,
    },
}

impl State {
    pub(super) fn of(member: &Member, batch: &BatchSandbox, observed: &Observed) -> Self {
        let name = &member.name;
        let report = member.node.as_ref().and_then(|node| batch.report(node));
        match report.and_then(|report| report.ended.get(name)).cloned() {
            Some(end) if end.state == "Terminated" => return Self::Exited,
            Some(end) => return Self::Failed { reason: end.reason, message: end.message },
            None => {}
        }
        let Some(pod) = observed.pods.get(name) else { return Self::Starting };
        if let Some(pod::Failure { reason, message, .. }) = pod::failure(pod) {
            return Self::Failed { reason, message };
        }
        match (report, pod::has_ended(pod)) {
            (_, true) if member.node.is_none() => Self::Failed {
                reason: "ContainerEnded".into(),
                message: "The container ended before it was enforced. See the pod's log.".into(),
            },
            (Some(report), false) if report.paused.contains(name) => Self::Paused,
            (Some(report), false) if report.running.contains(name) => Self::Running,
            _ => Self::Starting,
        }
    }
}

/// The merge patch that brings the status up to date, if it is not. `create_failure` is why the
/// last pod was not created.
pub(super) fn patch(
    batch: &BatchSandbox,
    membership: &Membership,
    observed: &Observed,
    create_failure: Option<&str>,
) -> Option<Value> {
    let summary = Summary::new(batch, membership, observed);
    let old = batch.status.clone().unwrap_or_default();
    let (phase, ready) = summary.verdict(create_failure);
    let paused = match phase {
        Phase::Paused => ConditionValue::yes("Paused", "Every member is frozen."),
        _ => ConditionValue::no("NotPaused", ""),
    };
    let failed = match summary.failure() {
        Some((reason, message)) => ConditionValue::yes(reason, message),
        None => ConditionValue::no("NoneFailed", ""),
    };
    let conditions =
        [("Ready", ready), ("Paused", paused), ("PodFailed", failed)].map(|(kind, found)| {
            found.into_condition(kind, summary.generation, &old.conditions, observed.now)
        });
    let new = BatchStatus {
        observed_generation: summary.generation,
        phase,
        replicas: membership.members.len(),
        allocated: membership.members.iter().filter(|member| member.node.is_some()).count(),
        ready: summary.count(&State::Running),
        conditions: conditions.into(),
        members: membership.members.clone(),
        nodes: Default::default(),
    };
    let stale_nodes = old.nodes.keys().filter(|node| !summary.nodes.contains(node.as_str()));
    let stale_nodes: Vec<String> = stale_nodes.cloned().collect();
    if stale_nodes.is_empty() && new == (BatchStatus { nodes: Default::default(), ..old }) {
        return None;
    }
    let mut patch = json!(new);
    patch["nodes"] = stale_nodes.into_iter().map(|node| (node, Value::Null)).collect();
    Some(patch)
}

struct Summary<'a> {
    batch: &'a BatchSandbox,
    membership: &'a Membership,
    observed: &'a Observed,
    generation: i64,
    /// One for each member.
    states: Vec<State>,
    nodes: BTreeSet<&'a str>,
}

impl<'a> Summary<'a> {
    fn new(batch: &'a BatchSandbox, membership: &'a Membership, observed: &'a Observed) -> Self {
        let generation = batch.metadata.generation.unwrap_or_default();
        let states =
            membership.members.iter().map(|member| State::of(member, batch, observed)).collect();
        let nodes = membership.members.iter().filter_map(|member| member.node.as_deref()).collect();
        Self { batch, membership, observed, generation, states, nodes }
    }

    /// The phase, and whether the batch is ready.
    fn verdict(&self, create_failure: Option<&str>) -> (Phase, ConditionValue) {
        if let Err(error) = &self.membership.source {
            return (Phase::Failed, ConditionValue::no("Invalid", error));
        }
        let reports = || self.nodes.iter().map(|node| (node, self.batch.report(node)));
        let is_applied = reports()
            .all(|(_, report)| report.is_some_and(|it| it.observed_generation >= self.generation));
        let problem = reports().find_map(|(node, report)| {
            let report = report.filter(|report| !report.problem.is_empty())?;
            Some(format!("On {node}: {}", report.problem))
        });
        if let Some(problem) = problem {
            return (Phase::Failed, ConditionValue::no("NotApplied", problem));
        }
        if let Some((_, message)) = self.failure() {
            return (Phase::Failed, ConditionValue::no("PodFailed", message));
        }

        let wait = self.wait(create_failure);
        let applying =
            || ConditionValue::no("Applying", "An agent has yet to apply the last edit.");
        if self.batch.spec.pause == Some(true) {
            let is_frozen = is_applied && wait.is_none() && self.count(&State::Running) == 0;
            let phase = if is_frozen { Phase::Paused } else { Phase::Pausing };
            return (
                phase,
                wait.unwrap_or_else(|| ConditionValue::no("Paused", "spec.pause is set.")),
            );
        }
        match wait {
            _ if !is_applied && self.count(&State::Paused) > 0 => (Phase::Resuming, applying()),
            Some(wait) => (Phase::Pending, wait),
            None if !is_applied => (Phase::Succeed, applying()),
            None => (Phase::Succeed, self.started()),
        }
    }

    /// Why some members have not started, if any has not.
    fn wait(&self, create_failure: Option<&str>) -> Option<ConditionValue> {
        let members = &self.membership.members;
        if let Ok(Source::Pool(pool)) = &self.membership.source
            && members.len() < self.batch.spec.replicas as usize
        {
            return Some(match self.observed.pools.contains_key(pool) {
                true => ConditionValue::no(
                    "WaitingForPool",
                    format!("The pool {pool} has too few pods."),
                ),
                false => ConditionValue::no(
                    "PoolNotFound",
                    format!("This namespace has no pool {pool}."),
                ),
            });
        }
        if self.count(&State::Starting) == 0 {
            return None;
        }
        let mut pods = members.iter().filter_map(|member| self.observed.pods.get(&member.name));
        Some(match (create_failure, pods.find_map(|pod| pod::unschedulable(pod))) {
            (Some(message), _) => ConditionValue::no("PodNotCreated", message),
            (None, Some(message)) => ConditionValue::no("Unschedulable", message),
            (None, None) => ConditionValue::no("Starting", "Some members have not started yet."),
        })
    }

    fn started(&self) -> ConditionValue {
        let first =
            self.membership.members.first().and_then(|member| self.observed.pods.get(&member.name));
        if first.is_some_and(|pod| pod::entrypoint(pod).is_empty()) {
            let message = "The template has no command, so nothing runs but execd.";
            return ConditionValue::yes("StartedWithoutCommand", message);
        }
        ConditionValue::yes("Started", "Every member has started under its policy.")
    }

    /// The reason of the first member that failed, and a message.
    fn failure(&self) -> Option<(&str, String)> {
        let mut failed =
            self.membership.members.iter().zip(&self.states).filter_map(|(member, state)| {
                let State::Failed { reason, message } = state else { return None };
                Some((&member.name, reason, message))
            });
        let (name, reason, message) = failed.next()?;
        let count = failed.count() + 1;
        let all = self.states.len();
        Some((reason, format!("{count} of {all} failed. {name}: {message}")))
    }

    fn count(&self, wanted: &State) -> usize {
        self.states.iter().filter(|state| *state == wanted).count()
    }
}
