//! Each limit on a policy: what just fits is taken, and one more is refused by name.

use std::path::Path;

use sandgate_policies::{NetworkPolicy, PolicyFile};
use serde_json::json;

/// The file `p` is `text`. A file `n` includes `n-1` if that is a number, and any other is empty.
fn compile(text: &str) -> Result<(), String> {
    let read = |path: &Path| {
        Ok(match (path.to_str(), path.to_string_lossy().parse::<usize>()) {
            (Some("p"), _) => text.into(),
            (_, Ok(depth @ 2..)) => format!("include = '{}'", depth - 1).into(),
            (Some("large"), _) => vec![b' '; 1 << 20],
            _ => Vec::new(),
        })
    };
    let file = PolicyFile::load(Path::new("p"), &read).map_err(|error| error.to_string())?;
    file.compile().map(drop).map_err(|error| error.to_string())
}

#[track_caller]
fn assert_limit(most: usize, message: &str, text: impl Fn(usize) -> String) {
    assert_eq!(compile(&text(most)), Ok(()));
    assert_refused(&text(most + 1), message);
}

#[track_caller]
fn assert_refused(text: &str, message: &str) {
    let outcome = compile(text);
    assert!(outcome.as_ref().is_err_and(|error| error.contains(message)), "{outcome:?}");
}

fn list(count: usize, item: impl Fn(usize) -> String) -> String {
    format!("[{}]", (1..=count).map(item).collect::<Vec<_>>().join(","))
}

#[test]
fn the_size_limit_counts_included_files() {
    assert_limit(15 << 20, "limit of 16 MiB", |size| {
        let include = "include = 'large'\n#";
        include.to_owned() + &"x".repeat(size - include.len())
    });
}

#[test]
fn includes_are_limited_in_depth_and_number() {
    assert_limit(16, "more than 16 deep", |depth| format!("include = '{depth}'"));
    assert_limit(1024, "includes than the limit of 1024", |count| {
        format!("include = {}", list(count, |n| format!("'f{n}'")))
    });
}

#[test]
fn targets_are_limited() {
    assert_limit(100_000, "the limit is 100000", |count| {
        format!("allow.hosts = {}", list(count, |n| format!("'h{n}'")))
    });
}

#[test]
fn ports_are_limited_in_a_rule_and_behind_hosts() {
    assert_limit(1024, "the limit is 1024", |count| {
        format!("deny.ports = {}", list(count, |n| (2 * n).to_string()))
    });
    assert_limit(1024, "ports than the limit of 1024", |count| {
        format!("allow.hosts = {}", list(count, |n| format!("'h:{n}'")))
    });
}

#[test]
fn paths_count_once_for_each_port_that_they_apply_to() {
    assert_limit(400, "paths than the limit of 200000", |count| {
        let hosts = list(500, |n| format!("'h:{n}'"));
        format!("allow = {{hosts = {hosts}, paths = {}}}", list(count, |n| format!("'/{n}'")))
    });
}

#[test]
fn secrets_are_limited() {
    assert_limit(1024, "secrets than the limit of 1024", |count| {
        let secret =
            |n| format!("{{name = 's{n}', hosts = 'h{n}', source.env = 'V', auth = 'bearer'}}");
        format!("secret = {}", list(count, secret))
    });
}

#[test]
fn deep_nesting_of_any_kind_is_refused_without_using_up_the_stack() {
    let deep = |piece: &str| piece.repeat(100_000);
    for text in [
        format!("allow = {}{}", deep("["), deep("]")),
        format!("allow = {}1{}", deep("{a="), deep("}")),
        format!("{}a = 1", deep("a.")),
        format!("[{}a]", deep("a.")),
    ] {
        assert_refused(&text, "nest deeper than the limit of 80");
    }
}

#[test]
fn a_network_policy_rule_lists_at_most_256_ports() {
    let compiled = |count: u16| {
        let rule = json!({"action": "allow", "ports": Vec::from_iter(1..=count)});
        let policy = serde_json::from_value::<NetworkPolicy>(json!({"egress": [rule]})).ok()?;
        Some(policy.compile().map(drop).map_err(|error| error.to_string()))
    };
    assert_eq!(compiled(256), Some(Ok(())));
    assert_eq!(compiled(257), Some(Err("a rule may list 1 to 256 ports, not 257".into())));
}
