//! A change to a sandbox's own rules, and whether the operator's files leave it any effect.

use std::collections::HashMap;

use sandgate_policies::{Action, NetworkPolicy, NetworkRule, Obstacle, Policy, Target};
use serde_json::json;

const PARTIAL_DENIAL_ADVICE: &str =
    ". To remove only a denial of some of its ports, DELETE that rule at networkpolicy/rules";

pub(crate) enum RuleEdit {
    Replace(NetworkPolicy),
    Patch(Vec<NetworkRule>),
    /// `None` stands for the rules that have only ports.
    Delete(Vec<Option<Target>>),
    /// Of the rules that equal `rule`, the one that comes after `skip` others.
    DeleteOne {
        rule: NetworkRule,
        skip: usize,
    },
}

/// The edit would be stored, and yet not do what its caller wants.
#[derive(Debug, thiserror::Error)]
pub enum NoEffect {
    #[error(
        "nothing was changed: {file} allows {target}, and DELETE removes only the sandbox's own \
         rules. To close it, PATCH {denial} (patch_egress_rules in the SDKs){}",
        if *.has_partial_denial { PARTIAL_DENIAL_ADVICE } else { "" }
    )]
    AllowedByFile {
        target: Target,
        file: String,
        denial: serde_json::Value,
        has_partial_denial: bool,
    },
    #[error(
        "nothing was changed: {file} denies {target} ({rule}), and the sandbox's own rules can only \
         narrow a file. Have the operator allow it in {file}, which takes effect at once, or create \
         a sandbox under another extensions[\"sandgate.policy\"]"
    )]
    DeniedByFile { target: String, file: String, rule: String },
    #[error("nothing was changed: {target} would stay closed: {rule}")]
    ClosedAddress { target: String, rule: String },
}

impl RuleEdit {
    /// `None` if the one rule to delete is not there.
    pub(crate) fn applied_to(&self, old: &NetworkPolicy) -> Option<NetworkPolicy> {
        let mut new = old.clone();
        match self {
            Self::Replace(policy) => new = policy.clone(),
            Self::Patch(rules) => new.patch(rules.clone()),
            Self::Delete(targets) => new.remove(targets),
            Self::DeleteOne { rule, skip } => {
                let mut equal = old.egress.iter().enumerate().filter(|(_, other)| *other == rule);
                new.egress.remove(equal.nth(*skip)?.0);
            }
        }
        Some(new)
    }

    /// Fails if the edit would not do what its caller wants. `old` holds the sandbox's own rules
    /// before the edit, `before` and `outcome` are the whole policy before and after it, and `file`
    /// is the policy file that the sandbox names.
    pub(crate) fn check(
        &self,
        old: &NetworkPolicy,
        before: &Policy,
        outcome: &Policy,
        file: Option<&str>,
    ) -> Result<(), NoEffect> {
        match self {
            // A whole policy must be able to close things, even if it also lists what a file denies.
            Self::Replace(_) => Ok(()),
            // The caller asks for one rule to go, and not for a target to close.
            Self::DeleteOne { .. } => Ok(()),
            Self::Patch(rules) => rules.iter().try_for_each(|rule| check_opens(rule, outcome)),
            Self::Delete(targets) => {
                // Each target that has a denial, and whether one of its denials covers every port.
                let mut denials = HashMap::<&Target, bool>::new();
                for rule in old.egress.iter().filter(|rule| rule.action == Action::Deny) {
                    if let Some(target) = &rule.target {
                        *denials.entry(target).or_default() |= rule.ports.is_none();
                    }
                }
                targets.iter().flatten().try_for_each(|target| match denials.get(target) {
                    // The target is closed now, so the caller can only mean to reopen it.
                    Some(&covers_all_ports) if covers_all_ports || !before.opens(target) => Ok(()),
                    // It is at least partly open, so the caller may believe that this closes it.
                    denial => check_closes(target, outcome, file, denial.is_some()),
                })
            }
        }
    }
}

fn check_opens(rule: &NetworkRule, outcome: &Policy) -> Result<(), NoEffect> {
    // A sandbox's own loopback is always open to it.
    if rule.action == Action::Deny || rule.target.as_ref().is_some_and(Target::is_loopback) {
        return Ok(());
    }
    let ports = rule.port_set();
    let Some(obstacle) = outcome.obstacle(rule.target.as_ref(), &ports) else { return Ok(()) };
    let target = match (&rule.target, &rule.ports) {
        (Some(target), None) => target.to_string(),
        (Some(target), Some(_)) => format!("{target} on port {ports}"),
        (None, _) => format!("port {ports}"),
    };
    let Obstacle { file, rule } = obstacle;
    Err(match file {
        Some(file) => NoEffect::DeniedByFile { target, file: file.into(), rule: rule.into() },
        None => NoEffect::ClosedAddress { target, rule: rule.into() },
    })
}

/// Where no file is involved, OpenSandbox's rule holds: deleting what is not there succeeds.
fn check_closes(
    target: &Target,
    outcome: &Policy,
    picked: Option<&str>,
    has_partial_denial: bool,
) -> Result<(), NoEffect> {
    let picked = picked.map(|name| format!("{name}.toml"));
    match picked.or_else(|| outcome.file_allowing(target).map(str::to_owned)) {
        Some(file) if outcome.opens(target) => {
            let denial = json!([{"action": "deny", "target": target}]);
            Err(NoEffect::AllowedByFile {
                target: target.clone(),
                file,
                denial,
                has_partial_denial,
            })
        }
        _ => Ok(()),
    }
}
