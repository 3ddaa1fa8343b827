//! What one policy file opens and closes, against another.

use serde::Serialize;

use super::clause::Clause;
use crate::{Action, Invalid, Layer, PolicyFile, PortSet, SecretRule};

/// Rules that were only renamed, moved, split or joined make no difference.
#[derive(Debug, Default, PartialEq, Eq, Serialize)]
pub struct Difference {
    pub opens: Vec<String>,
    pub closes: Vec<String>,
    /// Secrets and ingress.
    pub changes: Vec<String>,
}

impl Difference {
    pub fn between(old: &PolicyFile, new: &PolicyFile) -> Result<Self, Invalid> {
        let (before, after) = (old.compile()?, new.compile()?);
        let mut changes = Vec::new();
        let described = |secret: &SecretRule| format!("{secret:?}");
        for secret in &new.secrets {
            match old.secrets.iter().find(|known| known.name == secret.name) {
                Some(known) if described(known) == described(secret) => {}
                Some(_) => changes.push(format!("secret {:?} is changed", secret.name)),
                None => changes.push(format!("secret {:?} is added", secret.name)),
            }
        }
        let gone = old
            .secrets
            .iter()
            .filter(|known| new.secrets.iter().all(|kept| kept.name != known.name));
        changes.extend(gone.map(|secret| format!("secret {:?} is removed", secret.name)));
        if old.ingress != new.ingress {
            changes.push(format!("ingress goes from {} to {}", ingress(old), ingress(new)));
        }
        Ok(Self { opens: gains(&before, &after), closes: gains(&after, &before), changes })
    }
}

/// What `to` may let through and `from` does not.
fn gains(from: &Layer, to: &Layer) -> Vec<String> {
    let mut gains = Vec::new();
    if to.is_audit() && !from.is_audit() {
        gains.push("all that the rules deny (audit mode)".into());
    }
    if (from.default_action(), to.default_action()) == (Action::Deny, Action::Allow) {
        gains.push("all that no rule names (the default)".into());
    }
    gains.extend(only_in(to, from, Action::Allow));
    gains.extend(only_in(from, to, Action::Deny));
    gains
}

/// The clauses of `ours` with this action that have an effect, less what `theirs` does too.
fn only_in(ours: &Layer, theirs: &Layer, action: Action) -> Vec<String> {
    let rules = ours.rules().iter().filter(|rule| rule.action == action);
    let clauses = rules.flat_map(Clause::all_of).flat_map(Clause::split);
    let remainders = clauses.filter_map(|clause| {
        let shared = clause.coverers(theirs).filter(|(_, rule)| rule.action == action);
        let denied = clause
            .coverers(ours)
            .filter(|(_, rule)| (action, rule.action) == (Action::Allow, Action::Deny));
        let ports = clause
            .ports
            .without(&PortSet::union(shared.chain(denied).map(|(_, rule)| &rule.ports)));
        let name = &clause.rule.name;
        (!ports.ranges().is_empty()).then(|| format!("{} ({name})", Clause { ports, ..clause }))
    });
    remainders.collect()
}

fn ingress(file: &PolicyFile) -> String {
    let ports = file.ingress.as_ref().and_then(|ingress| ingress.ports.as_ref());
    let access = file.ingress.as_ref().and_then(|ingress| ingress.access);
    ports.map_or("any port".into(), |ports| format!("ports [{ports}]"))
        + &access.map_or(String::new(), |access| format!(" with {access:?} access").to_lowercase())
}
