//! OpenSandbox's `networkPolicy`: ordered rules, where a target with no ports covers them all.

use std::{fmt, net::IpAddr, num::NonZeroU16, str::FromStr};

use foldhash::HashSet;
use serde::{Deserialize, Serialize, Serializer};

use crate::{
    Action, Cidr, HostPattern, Invalid, Layer, PortSet, Protocol,
    rule::{Rule, Targets},
};

const ORIGIN: &str = "networkPolicy";
const MAX_PORTS: usize = 256;

/// The empty policy denies everything.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NetworkPolicy {
    #[serde(default, deserialize_with = "null_as_default")]
    pub default_action: Action,
    #[serde(default, deserialize_with = "null_as_default")]
    pub egress: Vec<NetworkRule>,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct NetworkRule {
    pub action: Action,
    /// Absent: every address.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<Target>,
    /// TCP ports. Absent: every port, TCP and UDP.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ports: Option<Vec<NonZeroU16>>,
}

/// A name, a wildcard, an address or a CIDR.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Target {
    Host(HostPattern),
    Cidr(Cidr),
}

impl NetworkPolicy {
    pub fn compile(&self) -> Result<Layer, Invalid> {
        let rules = self.egress.iter().map(NetworkRule::compile).collect::<Result<_, _>>()?;
        Layer::compile(ORIGIN, self.default_action, rules)
    }

    /// Puts `rules` first, in place of the older rules for their targets. A rule that an earlier
    /// one hides whole is dropped.
    pub fn patch(&mut self, rules: Vec<NetworkRule>) {
        self.remove(&rules.iter().filter_map(|rule| rule.target.clone()).collect::<Vec<_>>());
        let mut seen = HashSet::default();
        self.egress.splice(..0, rules);
        self.egress.retain(|rule| {
            let mut ports = rule.ports.clone();
            ports.iter_mut().for_each(|ports| ports.sort_unstable());
            !seen.contains(&(rule.target.clone(), None))
                && seen.insert((rule.target.clone(), ports))
        });
    }

    /// Drops every rule for these targets.
    pub fn remove(&mut self, targets: &[Target]) {
        let targets: HashSet<_> = targets.iter().collect();
        self.egress
            .retain(|rule| rule.target.as_ref().is_none_or(|target| !targets.contains(target)));
    }
}

impl NetworkRule {
    fn compile(&self) -> Result<Rule, Invalid> {
        let action = self.action.as_str();
        let (targets, name) = match (&self.target, &self.ports) {
            (Some(target), _) => (target.clone().into(), format!("{action} {target} ({ORIGIN})")),
            (None, Some(ports)) => {
                (Targets::Everywhere, format!("{action} ports {ports:?} ({ORIGIN})"))
            }
            (None, None) => return Err(Invalid("a rule needs a target, or ports, or both".into())),
        };
        let Some(ports) = &self.ports else {
            return Ok(Rule::new(name, self.action, targets, PortSet::all()));
        };
        if !(1..=MAX_PORTS).contains(&ports.len()) {
            let count = ports.len();
            return Err(Invalid(format!("a rule may list 1 to {MAX_PORTS} ports, not {count}")));
        }
        let ports = ports.iter().map(|port| port.get()..=port.get()).collect();
        Ok(Rule { protocol: Some(Protocol::Tcp), ..Rule::new(name, self.action, targets, ports) })
    }
}

impl From<Target> for Targets {
    fn from(target: Target) -> Self {
        match target {
            Target::Host(pattern) => Self::Hosts(vec![pattern]),
            Target::Cidr(cidr) => Self::Cidrs(vec![cidr]),
        }
    }
}

impl FromStr for Target {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.split('/').next().unwrap_or(text).trim().parse::<IpAddr>() {
            Ok(_) => text.parse().map(Self::Cidr),
            Err(_) => text.parse().map(Self::Host),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Host(pattern) => pattern.fmt(f),
            Self::Cidr(cidr) => cidr.fmt(f),
        }
    }
}

impl Serialize for Target {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(self)
    }
}

fn null_as_default<'de, D, T>(input: D) -> Result<T, D::Error>
where
    D: serde::Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Option::deserialize(input).map(Option::unwrap_or_default)
}
