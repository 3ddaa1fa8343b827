//! Writes a learned policy for a person to review. Values have been parsed before they get here,
//! and any other text of the log goes into comments as printable ASCII.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Observations, Observed,
    learn::{Destination, Draft, Purpose},
    observed::{Kind, Outcome, printable},
    paths,
};
use crate::{Cidr, Policy, PortSet, Probe};

const MAX_COMMENTS: usize = 200;
const WIDTH: usize = 100;

pub(super) struct Rules {
    pub text: String,
    /// A request that each rule is meant to allow.
    examples: Vec<String>,
}

pub(super) fn rules(drafts: &[Draft]) -> Rules {
    Rules {
        text: drafts.iter().map(rule).collect(),
        examples: drafts.iter().filter_map(example).collect(),
    }
}

/// `internal` are the addresses that `policy` reaches only by `allow_internal`.
pub(super) fn file(
    log: &Observations,
    rules: &Rules,
    policy: &Policy,
    left_out: &[&Observed],
    internal: &[Cidr],
) -> String {
    let total = log.values().fold(0, |total: u64, count| total.saturating_add(*count));
    let mut text = format!(
        "# Learned from {total} flows. A sandbox chose each of them, so read this before you enforce it.\n\
        default = \"deny\"\n{}",
        rules.text
    );
    let passed = || log.keys().filter(|flow| flow.verdict != Outcome::Deny);
    let served = passed().filter(|flow| flow.kind == Kind::Ingress).filter_map(|flow| flow.port);
    let served: PortSet = served.filter(|port| *port != 0).map(|port| port..=port).collect();
    if !served.ranges().is_empty() {
        text += &format!("\n[ingress]\n{}", ports(&served));
    }
    // `policy check` knows of no `allow_internal`.
    let alone = policy.on(Default::default());
    for request in &rules.examples {
        if request.parse::<Probe>().is_ok_and(|probe| alone.explain(&probe).allowed) {
            text += &format!("\n[[test]]\nrequest = {request:?}\nexpect = \"allow\"\n");
        }
    }

    let secrets = passed().filter_map(|flow| Some((flow.secret.as_ref()?, flow.host.as_ref()?)));
    let secrets = secrets.map(|(secret, host)| printable(&format!("{secret}, for {host}")));
    text += &comments("These secrets were used. Bring their [[secret]] tables along:", secrets);
    text += &comments(
        "These addresses also need allow_internal in the server's configuration:",
        internal.iter().map(Cidr::to_string),
    );
    text += &comments(
        "Let through then, and NOT allowed here, since no narrow rule can name them:",
        left_out.iter().map(ToString::to_string),
    );
    let mut denied: BTreeMap<String, u64> = BTreeMap::new();
    for (flow, count) in log.iter().filter(|(flow, _)| flow.verdict == Outcome::Deny) {
        let now = flow.replay(policy).is_some_and(|verdict| verdict.allowed);
        let note = if now { "; allowed above, as it also passed" } else { "" };
        let times = denied.entry(format!("{flow} ({}{note})", printable(&flow.rule))).or_default();
        *times = times.saturating_add(*count);
    }
    let denied = denied
        .into_iter()
        .map(|(line, times)| if times > 1 { format!("{line}, {times} times") } else { line });
    text + &comments("Denied then, and given no rule:", denied)
}

fn rule(Draft { terms, ports: open, destinations }: &Draft) -> String {
    let is_on_web_ports = !open.intersection(&PortSet::web()).ranges().is_empty();
    let by_name = matches!(destinations.first(), Some(Destination::Name(_)));
    let remark = match terms.purpose {
        Purpose::Lookups => "# Looked up, and never connected to. Port 53 is never forwarded, so this opens only the lookup.\n".into(),
        Purpose::Handshakes => "# No request here was allowed. CONNECT is always refused, so this opens only the handshake.\n".into(),
        Purpose::Requests if terms.paths.iter().any(|path| path.contains('*')) => {
            format!("# A * stands where {} or more different names were seen, or the log cut a path short.\n", paths::MANY)
        }
        Purpose::Connections if !by_name => "# Reached by address, with no name.\n".into(),
        Purpose::Connections if terms.protocol.is_some() && is_on_web_ports => {
            "# Neither TLS nor HTTP, so any site that shares these addresses is reachable too.\n".into()
        }
        _ => String::new(),
    };
    let mut text = format!("\n{remark}[[allow]]\n");
    text += &strings(if by_name { "hosts" } else { "cidrs" }, destinations.iter().map(name));
    text += &ports(open);
    text.extend(terms.protocol.map(|protocol| format!("protocol = {protocol:?}\n")));
    text += &strings("methods", terms.methods.iter().cloned());
    text += &strings("paths", terms.paths.iter().cloned());
    text + if terms.private { "private = true\n" } else { "" }
}

fn example(Draft { terms, ports, destinations }: &Draft) -> Option<String> {
    let host = name(destinations.first()?);
    let host = if host.contains(':') { format!("[{host}]") } else { host };
    let port = *ports.ranges().first()?.start();
    let origin = match port {
        80 => format!("http://{host}"),
        443 => format!("https://{host}"),
        _ => format!("https://{host}:{port}"),
    };
    match (terms.purpose, terms.protocol) {
        (Purpose::Connections, Some(scheme @ ("tcp" | "udp"))) => {
            Some(format!("{scheme}://{host}:{port}"))
        }
        (Purpose::Connections, _) => Some(format!("GET {origin}/")),
        (Purpose::Requests, _) => Some(format!(
            "{} {origin}{}",
            terms.methods.first()?,
            terms.paths.first()?.replace('*', "x")
        )),
        (Purpose::Handshakes | Purpose::Lookups, _) => None,
    }
}

fn name(destination: &Destination) -> String {
    match destination {
        Destination::Name(host) => host.to_string(),
        Destination::Address(address) => address.to_string(),
    }
}

fn ports(ports: &PortSet) -> String {
    let ranges = ports.ranges().iter().map(|range| match (range.start(), range.end()) {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("\"{first}-{last}\""),
    });
    list("ports", ranges.collect())
}

/// For printable ASCII, Rust's quoting is also TOML's.
fn strings(key: &str, items: impl Iterator<Item = String>) -> String {
    list(key, items.map(|item| format!("{item:?}")).collect())
}

fn list(key: &str, items: Vec<String>) -> String {
    let line = format!("{key} = [{}]\n", items.join(", "));
    match items.len() {
        0 => String::new(),
        _ if line.len() <= WIDTH => line,
        _ => format!("{key} = [\n    {},\n]\n", items.join(",\n    ")),
    }
}

fn comments(title: &str, lines: impl Iterator<Item = String>) -> String {
    let lines: BTreeSet<_> = lines.collect();
    if lines.is_empty() {
        return String::new();
    }
    let mut text = format!("\n# {title}\n");
    text.extend(lines.iter().take(MAX_COMMENTS).map(|line| format!("#   {line}\n")));
    if lines.len() > MAX_COMMENTS {
        text += &format!("#   and {} more\n", lines.len() - MAX_COMMENTS);
    }
    text
}
