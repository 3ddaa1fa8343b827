//! Our nftables rules on the node. They masquerade the kernel lane and admit only its replies.
//! They hold nothing about any one sandbox or policy.

use std::{
    io::{self, Write},
    process::{Command, Stdio},
};

use ipnet::IpNet;
use sandgate_policies::Cidr;
use serde::Deserialize;
use serde_json::{Value, json};

use super::forwarding::ForwardingScope;

const PREFIX: &str = "sandgate-";
/// Follows [`PREFIX`] in the name of the table that all instances share.
const GUARD: &str = "forwarding";

#[derive(Deserialize)]
struct Chain {
    family: String,
    table: String,
    name: String,
    hook: Option<String>,
    policy: Option<String>,
}

/// Replaces this uplink's table and the shared one, in one transaction.
pub(crate) fn install(
    uplink: &str,
    allow_internal: &[Cidr],
    scope: &ForwardingScope,
) -> io::Result<()> {
    let opened: String = (allow_internal.iter())
        .map(|cidr| match cidr.net() {
            IpNet::V4(net) => format!("iifname {uplink} ip daddr {net} accept\n"),
            IpNet::V6(net) => format!("iifname {uplink} ip6 daddr {net} accept\n"),
        })
        .collect();
    // `input` backs up the eBPF maps, which learn of a new node address a moment late.
    // An invalid packet escapes NAT, and would show a sandbox's address to the world.
    let script = format!(
        "{guard}
        {emptying}
        table inet {PREFIX}{uplink} {{
            chain input {{
                type filter hook input priority filter - 10
                {opened}
                iifname {uplink} meta l4proto tcp reject with tcp reset
                iifname {uplink} reject
            }}
            chain forward {{
                type filter hook forward priority filter - 10
                ct state established,related accept
                iifname {uplink} ct state invalid drop
                oifname {uplink} iifname != {uplink} iifname \"sg*\" meta l4proto tcp reject with tcp reset
                oifname {uplink} iifname != {uplink} drop
            }}
            chain output {{
                type filter hook output priority filter - 10
                oifname {uplink} ct state established,related accept
                oifname {uplink} drop
            }}
            chain postrouting {{
                type nat hook postrouting priority srcnat
                iifname {uplink} oifname != {uplink} masquerade
            }}
        }}\n",
        guard = guard(scope),
        emptying = on_table("flush", uplink),
    );
    nft(&["-f", "-"], &script)?;

    // An accept in our table cannot undo a drop in another. Ours go last in such a chain, so they
    // override its default and none of the operator's own rules.
    for chain in forward_chains()?.iter().filter(|chain| chain.policy.as_deref() == Some("drop")) {
        let accepts = ["iifname", "oifname"].map(|key| {
            let on_uplink = json!({"match": {"op": "==", "left": {"meta": {"key": key}}, "right": uplink}});
            let rule = json!({"comment": format!("{PREFIX}{uplink}"), "expr": [on_uplink, {"accept": null}]});
            json!({"add": {"rule": chain.locate(rule)}})
        });
        if let Err(error) = chain.retag(uplink, &accepts) {
            let Chain { table, name, .. } = chain;
            tracing::warn!(
                "chain {name} of table {table} will drop the kernel lane; let it forward {uplink}: {error}"
            );
        }
    }
    Ok(())
}

pub(crate) fn remove(uplink: &str, is_last: bool) -> io::Result<()> {
    let tables = [uplink].into_iter().chain(is_last.then_some(GUARD));
    nft(&["-f", "-"], &tables.map(|table| on_table("delete", table)).collect::<String>())?;
    forward_chains()?.iter().try_for_each(|chain| chain.retag(uplink, &[]))
}

pub(super) fn is_ours(table: &str) -> bool {
    table.starts_with(PREFIX)
}

pub(super) fn is_table_of(table: &str, uplink: &str) -> bool {
    table.strip_prefix(PREFIX).is_some_and(|rest| rest == uplink || rest == GUARD)
}

/// The shared table, which drops what the node forwards only because Sandgate enabled forwarding.
fn guard(scope: &ForwardingScope) -> String {
    let ForwardingScope { links, ipv4, ipv6_except } = scope;
    // The loopback, ifindex 1, forwards nothing. It is in each set because nft rejects an empty
    // one.
    let set =
        |links: &[u32]| links.iter().fold("1".to_owned(), |set, link| format!("{set}, {link}"));
    let hairpins: String = links.iter().map(|link| format!(", {link} . {link}")).collect();
    let ipv6 =
        ipv6_except.as_ref().map_or(String::new(), |links| format!("iif {{ {} }}", set(links)));
    // With br_netfilter, frames that only cross a bridge come this way too.
    // The last two accepts are for a link that is newer than these rules, which means that no
    // instance is running. They let a Docker that starts meanwhile have its bridge and its ports.
    let rules = format!(
        "ct state established,related accept
        meta nfproto ipv4 iif != {{ {ipv4} }} accept
        meta nfproto ipv6 {ipv6} accept
        meta iifkind \"bridge\" iif . oif {{ 1 . 1{hairpins} }} accept
        iif {{ {known} }} oif {{ {known} }} drop
        iifname \"sg*\" accept
        oifname \"sg*\" accept
        iif != {{ {known} }} meta iifkind \"bridge\" accept
        oif != {{ {known} }} ct status dnat accept
        drop",
        ipv4 = set(ipv4),
        known = set(links),
    );
    format!(
        "{emptying}
        table inet {PREFIX}{GUARD} {{
            chain forward {{
                type filter hook forward priority filter - 10
                {rules}
            }}
        }}",
        emptying = on_table("flush", GUARD),
        rules = if links.is_empty() && ipv6_except.is_none() { "" } else { &rules },
    )
}

impl Chain {
    fn locate(&self, mut rule: Value) -> Value {
        for (key, value) in
            [("family", &self.family), ("table", &self.table), ("chain", &self.name)]
        {
            rule[key] = value.as_str().into();
        }
        rule
    }

    /// Replaces the rules that were added to this chain for `uplink`, in one transaction.
    fn retag(&self, uplink: &str, additions: &[Value]) -> io::Result<()> {
        let chain = json!({"family": self.family, "table": self.table, "name": self.name});
        let commands: Vec<Value> = (run(&[json!({"list": {"chain": chain}})])?.iter())
            .filter(|item| item["rule"]["comment"] == format!("{PREFIX}{uplink}"))
            .map(|item| json!({"delete": {"rule": self.locate(json!({"handle": item["rule"]["handle"]}))}}))
            .chain(additions.iter().cloned())
            .collect();
        if commands.is_empty() { Ok(()) } else { run(&commands).map(drop) }
    }
}

/// Declaring the table first makes `command` succeed whether or not it exists.
fn on_table(command: &str, name: &str) -> String {
    format!("table inet {PREFIX}{name}\n{command} table inet {PREFIX}{name}\n")
}

fn forward_chains() -> io::Result<Vec<Chain>> {
    let items = run(&[json!({"list": {"chains": {}}})])?;
    let chains = items.iter().filter_map(|item| Chain::deserialize(&item["chain"]).ok());
    let routed = |chain: &Chain| ["ip", "ip6", "inet"].contains(&chain.family.as_str());
    Ok(chains
        .filter(|chain| {
            routed(chain) && chain.hook.as_deref() == Some("forward") && !is_ours(&chain.table)
        })
        .collect())
}

/// Runs commands in nft's JSON form, where the names of other people's chains stay data.
fn run(commands: &[Value]) -> io::Result<Vec<Value>> {
    let output = nft(&["-j", "-f", "-"], &json!({"nftables": commands}).to_string())?;
    if output.is_empty() {
        return Ok(Vec::new());
    }
    Ok(serde_json::from_value(serde_json::from_slice::<Value>(&output)?["nftables"].take())?)
}

fn nft(arguments: &[&str], input: &str) -> io::Result<Vec<u8>> {
    let mut child = Command::new("nft")
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .map_err(|error| {
            io::Error::new(error.kind(), format!("cannot run nft ({error}); install nftables"))
        })?;
    let written = child.stdin.take().map_or(Ok(()), |mut stdin| stdin.write_all(input.as_bytes()));
    let output = child.wait_with_output()?;
    if !output.status.success() {
        return Err(io::Error::other(format!(
            "nft: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        )));
    }
    written.map(|()| output.stdout)
}
