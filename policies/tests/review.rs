//! Warnings, differences and learning.

#![allow(clippy::unwrap_used)]

use std::{path::Path, sync::Arc};

use proptest::{prelude::*, test_runner::RngSeed};
use sandgate_policies::{
    Base, Difference, Learned, Observations, Observed, Policy, PolicyFile, learn,
};
use serde_json::{Value, json};

fn load(text: &str) -> PolicyFile {
    PolicyFile::load(Path::new("p"), &|_| Ok(text.into())).unwrap()
}

fn policy(text: &str) -> Policy {
    Policy::new(vec![Arc::new(load(text).compile().unwrap())], Arc::default())
}

fn allows(text: &str, request: &str) -> bool {
    policy(text).explain(&request.parse().unwrap()).allowed
}

fn learned(flows: &[Value]) -> Learned {
    learned_on(None, flows)
}

/// A base may include `web`, which lists one port for ingress.
fn learned_on(base: Option<&str>, flows: &[Value]) -> Learned {
    let log: Observations =
        flows.iter().map(|flow| (serde_json::from_value(flow.clone()).unwrap(), 1)).collect();
    let read = |path: &Path| match path.to_str() {
        Some("web") => Ok("ingress = {ports = 80, access = 'token'}".into()),
        _ => Ok(base.unwrap().into()),
    };
    let base = base.map(|_| Base::load(Path::new("p"), &read).unwrap());
    learn(&log, base.as_ref(), &[44772]).unwrap()
}

fn request(verdict: &str, method: &str, path: &str) -> Value {
    json!({"kind": "http", "verdict": verdict, "host": "h.example", "port": 443, "method": method, "path": path})
}

#[test]
fn shadowed_and_very_broad_rules_get_a_warning_and_others_none() {
    for (text, expected) in [
        (
            "allow = [{hosts = 'a.x.example'}]\ndeny = [{hosts = '*.example'}]",
            "p:1 a.x.example is shadowed, and never allowed: the rule at p:2",
        ),
        (
            "allow = [{hosts = '*.a.x.example'},\n{hosts = '*.x.example'}]",
            "p:1 *.a.x.example is shadowed: the rule at p:2",
        ),
        (
            "deny = [{cidrs = '10.0.0.0/16'},\n{cidrs = '10.0.0.0/16'}]",
            "p:2 10.0.0.0/16 is shadowed: the rule at p:1",
        ),
        (
            "allow = [{hosts = 'a.example', paths = '/a/*/b'},\n{hosts = 'a.example', paths = '/a/**'}]",
            "p:1 a.example is shadowed",
        ),
        (
            "include = 'preset:github'\nallow = {hosts = 'github.com:443', methods = 'GET'}",
            "p:2 github.com is shadowed: the rule at preset:github:4",
        ),
        (
            "deny = {hosts = 'a.example', methods = ['PUT', 'DEL']}",
            "p:1 DEL is not a common method",
        ),
        ("deny = {hosts = 'a.example', paths = ['/v1/*:run', '/.git/**'], methods = 'TRACE'}", ""),
        ("allow = {hosts = '*.co.uk'}", "p:1 *.co.uk is very broad"),
        ("allow = {hosts = '*.s3.amazonaws.com'}", "p:1 *.s3.amazonaws.com is very broad"),
        (
            "allow = [{cidrs = '0.0.0.0/0'},\n{cidrs = '10.1.0.0/16'}]",
            "p:1 0.0.0.0/0 is very broad",
        ),
        ("allow = {hosts = 'a.example:1-65535'}", "p:1 the rule opens 65535 ports"),
        (
            "allow = [{hosts = 'x.example'}, {hosts = '*.x.example'}]\ndeny = {hosts = 'a.x.example'}",
            "",
        ),
        (
            "allow = {hosts = 'a.example'}\ndeny = [{hosts = 'a.example:80'}, {hosts = 'a.example', methods = 'PUT'}]",
            "",
        ),
        (
            "allow = [{hosts = '*.corp'}, {hosts = 'a.corp', private = true}, {hosts = 'b.corp', protocol = 'tcp'}]",
            "",
        ),
        (
            "allow = [{hosts = 'a.example', paths = '/a/**/c'}, {hosts = 'a.example', paths = '/a/*/c*'}]",
            "",
        ),
        ("include = 'preset:github'\ndeny = {hosts = 'gist.github.com'}", ""),
    ] {
        let file = load(text);
        let warnings = file.warnings(&file.compile().unwrap());
        let lines: Vec<_> =
            warnings.iter().map(|it| format!("{} {}", it.place, it.message)).collect();
        assert!(
            lines.len() == usize::from(!expected.is_empty())
                && lines.concat().starts_with(expected),
            "{text}: {lines:?}"
        );
    }
}

#[test]
fn a_difference_lists_what_changes_and_not_how_it_is_written() {
    let old = load(
        "allow = [{name = 'web', hosts = ['a.example', 'b.example']}, {name = 'db', cidrs = '10.0.0.0/24:5432'}]
        deny = {name = 'no admin', hosts = 'a.example', paths = ['/admin/**', '/root']}",
    );
    let new = load(
        "allow = [{name = 'b', hosts = 'b.example', ports = [22, 443]}, {hosts = 'a.example'}, {name = 'all', cidrs = '10.0.0.0/16:5432'}]
        deny = {hosts = 'a.example', paths = '/root'}
        ingress.ports = 80",
    );
    assert_eq!(
        json!(Difference::between(&old, &new).unwrap()),
        json!({
            "opens": ["b.example on port 22 (b)", "10.0.0.0/16 on port 5432 (all)", "a.example /admin/** on every port (no admin)"],
            "closes": ["b.example on port 80 (web)"],
            "changes": ["ingress goes from any port to ports [80]"],
        })
    );
    assert_eq!(Difference::between(&new, &new).unwrap(), Difference::default());
}

#[test]
fn a_difference_lists_what_rules_open_besides_their_own_requests() {
    let flow = |kind, port| json!({"kind": kind, "verdict": "audit", "host": "a.example", "address": "203.0.113.1", "port": port});
    let (every_address, web_22) =
        ("{cidrs = '0.0.0.0/0'", "{cidrs = '10.0.0.1:22', methods = 'GET'}");
    let no_tls = "default = 'allow'\ndeny = {cidrs = '0.0.0.0/0', protocol = 'tls'}";
    let no_put = "default = 'allow'\ndeny = [{cidrs = '0.0.0.0/0', methods = 'PUT'}";
    for (old, new, flow, expected) in [
        (
            "",
            "deny = {hosts = '*.example', ports = '22-80', paths = '/d/*'}
            allow = {hosts = 'a.example', ports = '22-80', paths = '/d/*'}",
            flow("tls", 22),
            "the lookup or the handshake before a.example /d/* on ports 22-80",
        ),
        (
            "",
            "allow = {hosts = 'a.example:22'}\ndeny = {ports = 22}",
            flow("dns", 22),
            "the lookup or the handshake before a.example on port 22",
        ),
        (
            "allow = {hosts = 'a.example:22'}\ndeny = {hosts = 'a.example:22'}",
            "allow = {hosts = 'a.example:22'}\ndeny = {ports = 22}",
            flow("dns", 22),
            "the lookup or the handshake before a.example on port 22",
        ),
        (
            &format!("{no_tls}\nallow = {web_22}"),
            no_tls,
            flow("tls", 22),
            "more on ports 22, which are no longer web ports",
        ),
        (
            &format!("{no_put}]"),
            &format!("{no_put}, {web_22}]"),
            flow("tls", 22),
            "more on ports 22, which become web ports",
        ),
        (
            &format!(
                "allow = [{every_address}}}, {{hosts = 'a.example'}}]\ndeny = {{hosts = 'b.example:443', protocol = 'tcp'}}"
            ),
            &format!(
                "allow = [{every_address}}}, {{hosts = 'a.example'}}]\ndeny = {{ports = 443, protocol = 'tcp'}}"
            ),
            flow("udp", 443),
            "udp port 443",
        ),
    ] {
        let flow: Observed = serde_json::from_value(flow).unwrap();
        let verdicts = [old, new].map(|text| flow.replay(&policy(text)).unwrap().allowed);
        assert_eq!(verdicts, [false, true], "{new}");
        let opens = Difference::between(&load(old), &load(new)).unwrap().opens;
        assert!(opens.len() == 1 && opens[0].starts_with(expected), "{new}: {opens:?}");
    }
}

#[test]
fn a_learned_policy_reads_well_and_opens_only_what_was_used() {
    let flow = |kind, host: Option<&str>, address, port| json!({"kind": kind, "verdict": "audit", "host": host, "address": address, "port": port});
    let mut flows = vec![
        json!({"kind": "dns", "verdict": "audit", "host": "a.example"}),
        json!({"kind": "dns", "verdict": "audit", "host": "idle.example"}),
        json!({"kind": "dns", "verdict": "deny", "rule": "guardrail", "host": "bad.example"}),
        json!({"kind": "tcp", "verdict": "allow", "rule": "default allow (p)", "host": "b.example", "port": 443}),
        json!({"kind": "ingress", "verdict": "allow", "port": 3000}),
        json!({"kind": "ingress", "verdict": "allow", "port": 44772}),
        flow("tls", Some("a.example"), "203.0.113.1", 443),
        flow("tls", Some("h.example"), "203.0.113.1", 443),
        flow("tcp", Some("db.example"), "10.0.0.5", 5432),
        flow("udp", None, "2001:db8::1", 123),
        request("allow", "POST", "/v1/ask"),
    ];
    flows.extend((0..10).map(|n| request("allow", "GET", &format!("/items/{n}/text"))));
    let Learned { text, left_out, .. } = learned(&flows);
    assert_eq!((text.as_str(), left_out), (include_str!("learned.toml"), 0));
    for request in [
        "GET http://a.example/",
        "GET https://idle.example/",
        "GET https://h.example/v1/ask",
        "tcp://[2001:db8::1]:123",
    ] {
        assert!(!allows(&text, request), "{request}");
    }
}

#[test]
fn nothing_that_was_denied_is_learned() {
    let mut flows = vec![
        json!({"kind": "tls", "verdict": "allow", "host": "h.example", "port": 443}),
        request("deny", "GET", "/items/private"),
    ];
    assert!(!allows(&learned(&flows).text, "GET https://h.example/items/private"));
    flows.extend((0..20).map(|n| request("allow", "GET", &format!("/items/{n}"))));
    let Learned { text, left_out, .. } = learned(&flows);
    assert_eq!((allows(&text, "GET https://h.example/items/private"), left_out), (false, 0));
}

#[test]
fn a_sandbox_cannot_write_its_own_rules() {
    let long = format!("/{}…", "z".repeat(1023));
    let injected = "x\"]\n[[allow]]\nhosts = [\"evil.example\"]\r\u{1b}#";
    let mut flows = ["/**", "/*", "/%2a/%252A", &long, "/a/../..", &format!("/{injected}")]
        .map(|path| request("audit", "GET", path))
        .to_vec();
    flows.push(request("audit", injected, "/"));
    flows.push(json!({"kind": "tls", "verdict": "audit", "host": "*.example", "address": "203.0.113.1", "port": 443}));
    flows.push(json!({"kind": "tls", "verdict": "deny", "host": injected, "rule": injected}));
    let Learned { text, left_out, .. } = learned(&flows);
    assert!(text.bytes().all(|byte| matches!(byte, b' '..=b'~' | b'\n')));
    assert_eq!(left_out, 3, "{text}");
    assert!(allows(&text, "GET https://h.example/**"));
    for to in ["h.example/other", "h.example/a/b", "h.example/", "evil.example/", "203.0.113.1/"] {
        assert!(!allows(&text, &format!("GET https://{to}")), "{to}");
    }
}

#[test]
fn a_base_keeps_its_rules_and_comments_however_it_is_written() {
    let flows = [request("audit", "GET", "/new"), request("audit", "GET", "/admin")];
    for rules in [
        "[[allow]] # kept\nhosts = 'a.example'",
        "[[Allow]] # kept\nhosts = 'a.example'\n[test]\nrequest = 'https://a.example'\nexpect = 'allow'",
        "[allow] # kept\nhosts = 'a.example'",
        "allow = [ # kept\n{hosts = 'a.example'}]\ntest = []",
        "allow = {hosts = 'a.example'} # kept",
    ] {
        let base =
            format!("MODE = 'audit'\ndeny = {{hosts = 'h.example', paths = '/admin'}}\n{rules}");
        let Learned { text, left_out, warnings } = learned_on(Some(&base), &flows);
        let verdicts = ["a.example/", "h.example/new", "h.example/admin", "h.example/other"]
            .map(|to| allows(&text, &format!("GET https://{to}")));
        assert_eq!((verdicts, left_out), ([true, true, false, false], 0), "{text}");
        assert!(text.contains("# kept") && warnings[0].starts_with("the base denies 1 "), "{text}");
        let again = learned_on(Some(&text), &flows).text;
        assert_eq!(
            Difference::between(&load(&text), &load(&again)).unwrap(),
            Difference::default()
        );
    }
}

#[test]
fn a_base_gains_ingress_ports_and_loses_none() {
    let flows = [json!({"kind": "ingress", "verdict": "allow", "port": 3000})];
    for (base, expected) in [
        ("# any port", "# any port\n"),
        ("[ingress]\nports = 80 # web", "[ingress]\nports = [80, 3000] # web\n"),
        ("include = 'web'", "[ingress]\nports = [80, 3000]\naccess = \"token\"\n"),
    ] {
        let text = learned_on(Some(base), &flows).text;
        assert!(text.ends_with(expected), "{text}");
    }
}

fn any_flow() -> impl Strategy<Value = Value> {
    let pick = |list: &'static [&'static str]| prop::sample::select(list);
    let place = (
        prop::option::of("[ab]\\.example"),
        pick(&["203.0.113.1", "10.0.0.1", "2001:db8::1", "169.254.77.1"]),
        prop::sample::select(&[22, 80, 443, 8443][..]),
    );
    let line = (pick(&["GET", "POST"]), "/d(/([a-m]|\\*|%2F|ü|;x| |%25)){0,2}");
    (pick(&["tcp", "udp", "tls", "http", "http"]), place, line).prop_map(|(kind, (host, address, port), (method, path))| {
        let (method, path) = (kind == "http").then_some((method, path)).unzip();
        json!({"kind": kind, "verdict": "audit", "host": host, "address": address, "port": port, "method": method, "path": path})
    })
}

/// One table of a file. Some are not valid, and are left out.
fn any_rule() -> impl Strategy<Value = String> {
    let pick = |list: &'static [&'static str]| prop::sample::select(list);
    let rule = (
        pick(&["allow", "deny"]),
        pick(&[
            "",
            "hosts = 'a.example'",
            "hosts = '*.example'",
            "cidrs = '0.0.0.0/0'",
            "cidrs = '10.0.0.0/8'",
        ]),
        pick(&["", "", "ports = 443", "ports = '22-80'", "ports = 8443"]),
        pick(&["", "", "", "protocol = 'tcp'", "protocol = 'udp'", "protocol = 'tls'"]),
        pick(&["", "", "", "methods = 'GET'", "paths = '/d/*'", "private = true"]),
    );
    rule.prop_map(|(action, to, ports, protocol, rest)| {
        let table = format!("[[{action}]]\n{to}\n{ports}\n{protocol}\n{rest}\n");
        let file = PolicyFile::load(Path::new("p"), &|_| Ok(table.clone().into()));
        if file.is_ok() { table } else { String::new() }
    })
}

/// Two files that share most of their rules, as one does before and after an edit.
fn any_edit() -> impl Strategy<Value = [String; 2]> {
    let rules = |most| prop::collection::vec(any_rule(), 0..=most).prop_map(|rules| rules.concat());
    let default = prop::sample::select(&["deny", "deny", "allow"][..]);
    (default, rules(3), [rules(2), rules(2)]).prop_map(|(default, kept, own)| {
        own.map(|own| format!("default = '{default}'\n{kept}{own}"))
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_learned_policy_allows_its_log(flows in prop::collection::vec(any_flow(), 0..60)) {
        let Learned { text, left_out, .. } = learned(&flows);
        prop_assert_eq!(left_out, 0, "{}", text);
    }

    #[test]
    fn a_difference_hides_no_opening([old, new] in any_edit(), flows in prop::collection::vec(any_flow(), 100)) {
        let (before, after) = (policy(&old), policy(&new));
        let lookups = ["a.example", "b.example"].map(|host| json!({"kind": "dns", "verdict": "audit", "host": host}));
        let opened = flows.into_iter().chain(lookups).map(|flow| serde_json::from_value::<Observed>(flow).unwrap()).find(|flow| {
            flow.replay(&after).unwrap().allowed && !flow.replay(&before).unwrap().allowed
        });
        let opens = Difference::between(&load(&old), &load(&new)).unwrap().opens;
        prop_assert!(opened.is_none() || !opens.is_empty(), "{:?}", opened);
    }
}
