//! OpenSandbox's `networkPolicy`: ordered rules, where a target with no ports covers them all.

use std::{collections::BTreeSet, fmt, net::IpAddr, num::NonZeroU16, str::FromStr};

use foldhash::HashSet;
use ipnet::IpNet;
use serde::{Deserialize, Serialize, Serializer};

use crate::{
    Action, Cidr, Host, HostPattern, Invalid, Layer, PortSet, Protocol,
    rule::{Rule, Targets},
};

pub(crate) const ORIGIN: &str = "networkPolicy";
pub(crate) const MAX_PORTS: usize = 256;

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
    #[serde(default, deserialize_with = "blank_as_none", skip_serializing_if = "Option::is_none")]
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

    /// Puts `rules` first. Of several rules with the same target and ports, only the first stays.
    pub fn patch(&mut self, rules: Vec<NetworkRule>) {
        let mut seen = HashSet::default();
        self.egress.splice(..0, rules);
        self.egress.retain(|rule| {
            let ports = rule.ports.clone().map(BTreeSet::from_iter);
            seen.insert((rule.target.clone(), ports))
        });
    }

    /// Drops every rule for these targets. `None` stands for the rules that have only ports.
    pub fn remove(&mut self, targets: &[Option<Target>]) {
        let targets: HashSet<_> = targets.iter().collect();
        self.egress.retain(|rule| !targets.contains(&rule.target));
    }
}

impl Target {
    /// OpenSandbox writes the target of a rule that has only ports as `""`.
    pub fn unless_blank(text: &str) -> Result<Option<Self>, Invalid> {
        (!text.trim().is_empty()).then(|| text.parse()).transpose()
    }

    /// A name or a range that only the rules which cover the whole target apply to.
    pub(crate) fn example(&self) -> (Option<Host>, Option<IpNet>) {
        match self {
            Self::Host(pattern) => (pattern.example(), None),
            Self::Cidr(cidr) => (None, Some(cidr.net())),
        }
    }

    pub(crate) fn contains(&self, other: &Self) -> bool {
        match (self, other.example()) {
            (Self::Host(pattern), (Some(host), _)) => pattern.matches(&host),
            (Self::Cidr(cidr), (_, Some(net))) => cidr.net().contains(&net),
            _ => false,
        }
    }

    /// Whether a program in a sandbox that dials this target reaches the sandbox itself.
    pub fn is_loopback(&self) -> bool {
        match self {
            Self::Host(HostPattern::Exact(name) | HostPattern::Subdomains(name)) => {
                name.as_str().rsplit('.').next() == Some("localhost")
            }
            Self::Cidr(cidr) => cidr.net().addr().is_loopback(),
        }
    }
}

impl NetworkRule {
    pub fn port_set(&self) -> PortSet {
        match &self.ports {
            Some(ports) => ports.iter().map(|port| port.get()..=port.get()).collect(),
            None => PortSet::all(),
        }
    }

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
        let rule = Rule::new(name, self.action, targets, self.port_set());
        Ok(Rule { protocol: Some(Protocol::Tcp), ..rule })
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

fn blank_as_none<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<Target>, D::Error> {
    let text = Option::<String>::deserialize(input)?.unwrap_or_default();
    Target::unless_blank(&text).map_err(serde::de::Error::custom)
}

fn null_as_default<'de, D, T>(input: D) -> Result<T, D::Error>
where
    D: serde::Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Option::deserialize(input).map(Option::unwrap_or_default)
}
