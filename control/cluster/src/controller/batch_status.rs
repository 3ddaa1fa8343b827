//! A batch's status, from its pods and from what the agents report.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{batch::Roll, condition::Finding, snapshot::World, validate::Source};
use crate::{
    crds::{BatchSandbox, BatchStatus, Member, Phase},
    pod,
};

#[derive(Debug, PartialEq, Eq)]
pub(super) enum State {
    /// Or its agent has yet to say how it ended.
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
    pub(super) fn of(member: &Member, batch: &BatchSandbox, world: &World) -> Self {
        let name = &member.name;
        let report = member.node.as_ref().and_then(|node| batch.report(node));
        match report.and_then(|report| report.ended.get(name)).cloned() {
            Some(end) if end.state == "Terminated" => return Self::Exited,
            Some(end) => return Self::Failed { reason: end.reason, message: end.message },
            None => {}
        }
        let Some(pod) = world.pods.get(name) else { return Self::Starting };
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

/// The merge patch that brings the status up to date, if it is not. `setback` is why the last pod
/// was not created.
pub(super) fn patch(
    batch: &BatchSandbox,
    roll: &Roll,
    world: &World,
    setback: Option<&str>,
) -> Option<Value> {
    let survey = Survey::new(batch, roll, world);
    let old = batch.status.clone().unwrap_or_default();
    let (phase, ready) = survey.verdict(setback);
    let paused = match phase {
        Phase::Paused => Finding::yes("Paused", "Every member is frozen."),
        _ => Finding::no("NotPaused", ""),
    };
    let failed = match survey.failure() {
        Some((reason, message)) => Finding::yes(reason, message),
        None => Finding::no("NoneFailed", ""),
    };
    let conditions =
        [("Ready", ready), ("Paused", paused), ("PodFailed", failed)].map(|(kind, found)| {
            found.into_condition(kind, survey.generation, &old.conditions, world.now)
        });
    let new = BatchStatus {
        observed_generation: survey.generation,
        phase,
        replicas: roll.members.len(),
        allocated: roll.members.iter().filter(|member| member.node.is_some()).count(),
        ready: survey.count(&State::Running),
        conditions: conditions.into(),
        members: roll.members.clone(),
        nodes: Default::default(),
    };
    let deserted = old.nodes.keys().filter(|node| !survey.nodes.contains(node.as_str()));
    let deserted: Vec<String> = deserted.cloned().collect();
    if deserted.is_empty() && new == (BatchStatus { nodes: Default::default(), ..old }) {
        return None;
    }
    let mut patch = json!(new);
    patch["nodes"] = deserted.into_iter().map(|node| (node, Value::Null)).collect();
    Some(patch)
}

struct Survey<'a> {
    batch: &'a BatchSandbox,
    roll: &'a Roll,
    world: &'a World,
    generation: i64,
    /// One for each member.
    states: Vec<State>,
    nodes: BTreeSet<&'a str>,
}

impl<'a> Survey<'a> {
    fn new(batch: &'a BatchSandbox, roll: &'a Roll, world: &'a World) -> Self {
        let generation = batch.metadata.generation.unwrap_or_default();
        let states = roll.members.iter().map(|member| State::of(member, batch, world)).collect();
        let nodes = roll.members.iter().filter_map(|member| member.node.as_deref()).collect();
        Self { batch, roll, world, generation, states, nodes }
    }

    /// The phase, and whether the batch is ready.
    fn verdict(&self, setback: Option<&str>) -> (Phase, Finding) {
        if let Err(refusal) = &self.roll.source {
            return (Phase::Failed, Finding::no("Invalid", refusal));
        }
        let reports = || self.nodes.iter().map(|node| (node, self.batch.report(node)));
        let is_applied = reports()
            .all(|(_, report)| report.is_some_and(|it| it.observed_generation >= self.generation));
        let problem = reports().find_map(|(node, report)| {
            let report = report.filter(|report| !report.problem.is_empty())?;
            Some(format!("On {node}: {}", report.problem))
        });
        if let Some(problem) = problem {
            return (Phase::Failed, Finding::no("NotApplied", problem));
        }
        if let Some((_, message)) = self.failure() {
            return (Phase::Failed, Finding::no("PodFailed", message));
        }

        let wait = self.wait(setback);
        let applying = || Finding::no("Applying", "An agent has yet to apply the last edit.");
        if self.batch.spec.pause == Some(true) {
            let is_frozen = is_applied && wait.is_none() && self.count(&State::Running) == 0;
            let phase = if is_frozen { Phase::Paused } else { Phase::Pausing };
            return (phase, wait.unwrap_or_else(|| Finding::no("Paused", "spec.pause is set.")));
        }
        match wait {
            _ if !is_applied && self.count(&State::Paused) > 0 => (Phase::Resuming, applying()),
            Some(wait) => (Phase::Pending, wait),
            None if !is_applied => (Phase::Succeed, applying()),
            None => (Phase::Succeed, self.started()),
        }
    }

    /// Why some members have not started, if any has not.
    fn wait(&self, setback: Option<&str>) -> Option<Finding> {
        let members = &self.roll.members;
        if let Ok(Source::Pool(pool)) = &self.roll.source
            && members.len() < self.batch.spec.replicas as usize
        {
            return Some(match self.world.pools.contains_key(pool) {
                true => Finding::no("WaitingForPool", format!("The pool {pool} has too few pods.")),
                false => Finding::no("PoolNotFound", format!("This namespace has no pool {pool}.")),
            });
        }
        if self.count(&State::Starting) == 0 {
            return None;
        }
        let mut pods = members.iter().filter_map(|member| self.world.pods.get(&member.name));
        Some(match (setback, pods.find_map(|pod| pod::unschedulable(pod))) {
            (Some(message), _) => Finding::no("PodNotCreated", message),
            (None, Some(message)) => Finding::no("Unschedulable", message),
            (None, None) => Finding::no("Starting", "Some members have not started yet."),
        })
    }

    fn started(&self) -> Finding {
        let first = self.roll.members.first().and_then(|member| self.world.pods.get(&member.name));
        if first.is_some_and(|pod| pod::entrypoint(pod).is_empty()) {
            let message = "The template has no command, so nothing runs but execd.";
            return Finding::yes("StartedWithoutCommand", message);
        }
        Finding::yes("Started", "Every member has started under its policy.")
    }

    /// The reason of the first member that failed, and a message.
    fn failure(&self) -> Option<(&str, String)> {
        let mut failed =
            self.roll.members.iter().zip(&self.states).filter_map(|(member, state)| {
                let State::Failed { reason, message } = state else { return None };
                Some((&member.name, reason, message))
            });
        let (name, reason, message) = failed.next()?;
        let (count, all) = (failed.count() + 1, self.states.len());
        Some((reason, format!("{count} of {all} failed. {name}: {message}")))
    }

    fn count(&self, wanted: &State) -> usize {
        self.states.iter().filter(|state| *state == wanted).count()
    }
}
