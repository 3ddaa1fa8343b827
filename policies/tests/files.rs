//! Policy files and `networkPolicy`, as their authors meet them.

#![allow(clippy::unwrap_used)]

use std::{io, path::Path, sync::Arc};

use sandgate_policies::{Layer, NetworkPolicy, Policy, PolicyFile, SourceError};
use serde_json::{Value, json};

fn load(files: &[(&str, &[u8])]) -> Result<PolicyFile, SourceError> {
    let read = |path: &Path| {
        let found = files.iter().find(|(name, _)| path.ends_with(name));
        found.map(|(_, bytes)| bytes.to_vec()).ok_or(io::ErrorKind::NotFound.into())
    };
    PolicyFile::load(Path::new(files[0].0), &read)
}

fn layer(text: &str) -> Layer {
    load(&[("p.toml", text.as_bytes())]).unwrap().compile().unwrap()
}

fn explain(layer: &Layer, request: &str) -> (bool, String) {
    let policy = Policy::new(vec![Arc::new(layer.clone())], Arc::default());
    let verdict = policy.explain(&request.parse().unwrap());
    (verdict.allowed, verdict.rule.to_owned())
}

fn network_policy(value: Value) -> NetworkPolicy {
    serde_json::from_value(value).unwrap()
}

#[test]
fn a_verdict_names_its_rule_or_its_line() {
    let layer = layer(
        "[[allow]]\nname = 'docs'\nhosts = ['*.example.com']\n\n[[deny]]\nhosts = ['x.example.com']",
    );
    assert_eq!(explain(&layer, "GET https://a.b.example.com/"), (true, "docs".into()));
    assert_eq!(explain(&layer, "tcp://A.Example.com.:443"), (true, "docs".into()));
    assert_eq!(explain(&layer, "GET https://x.example.com/"), (false, "deny at p.toml:5".into()));
    for request in ["GET https://example.com/", "tcp://a.example.com:22", "udp://a.example.com:443"]
    {
        assert_eq!(explain(&layer, request), (false, "default deny (p.toml)".into()), "{request}");
    }
}

#[test]
fn metadata_services_stay_closed_whatever_the_rules_say() {
    let layer = layer(
        "default = 'allow'\n[[allow]]\ncidrs = ['169.254.0.0/16', '100.64.0.0/10', 'fc00::/7']\nprivate = true",
    );
    for address in [
        "169.254.169.254",
        "[::ffff:169.254.169.254]",
        "100.100.100.200",
        "168.63.129.16",
        "[fd00:ec2::254]",
        "0xa9fea9fe",
    ] {
        let (allowed, rule) = explain(&layer, &format!("GET http://{address}/"));
        assert!(!allowed && rule.starts_with("internal address"), "{address}: {rule}");
    }
    assert!(explain(&layer, "GET http://100.64.0.1/").0);
    assert!(!explain(&layer, "GET http://[64:ff9b::a9fe:a9fe]/").0);
}

#[test]
fn no_spelling_of_a_path_steps_outside_its_rule() {
    let layer = layer(
        "[[allow]]\nhosts = ['h.example']\npaths = ['/pub/**']\n[[deny]]\nhosts = ['h.example']\npaths = ['/pub/key/*']",
    );
    let allowed = |path| explain(&layer, &format!("GET https://h.example{path}")).0;
    for path in ["/pub", "/pub/a/b?x=/../", "/pub/@scope%2fpkg", "/%70ub//a", "/pub/./a"] {
        assert!(allowed(path), "{path}");
    }
    for path in [
        "/public",
        "/pub/../x",
        "/pub/%2e%2e/x",
        "/pub/..%2fx",
        "/pub/..;/x",
        "/pub%2fa",
        "/pub//key/a",
        "/pub/key%2Fa",
        "//pub/a",
        "/pub/key;x/a",
        "/pub/%252e%252e/x",
        "/pub/key;%2fx/a",
        "/pub/%256bey/a",
        "/pub%2fa/@x%2f",
        "/./pub/a",
        "/.//pub/a",
        "/pub/./key/a",
        "/pub/key/./a",
        "/pub/%2e/a",
        "/pub/./key/a%2fb",
        "/pub/./../x",
    ] {
        assert!(!allowed(path), "{path}");
    }
}

#[test]
fn a_mistake_is_reported_with_its_file_line_and_cause() {
    for (text, expected) in [
        (
            "[[allow]]\nhost = ['a.example']",
            "p.toml:2:1: unknown field `host`; did you mean `hosts`?",
        ),
        ("[[allow]]\nhosts = [\n'https://a.example/x']", "p.toml:3:1: a host has no path"),
        (
            "[[allow]]\nhosts = ['10.0.0.1']",
            "p.toml:2:10: \"10.0.0.1\" is not a host name: addresses go under `cidrs`",
        ),
        (
            "[[allow]]\nhosts = ['a*.example']",
            "p.toml:2:10: \"a*.example\" is not a host name: a wildcard",
        ),
        (
            "[[allow]]\ncidrs = ['10.0.0.1/8']",
            "p.toml:2:10: \"10.0.0.1/8\" has bits set beyond its prefix",
        ),
        ("[[deny]]\nports = [70000]", "p.toml:2:10: \"70000\" is not a port"),
        ("[[deny]]\nports = ['9-1']", "p.toml:2:10: \"9-1\" is not a port"),
        ("\n[[allow]]\nports = [22]", "p.toml:2:1: an allow rule needs `hosts` or `cidrs`"),
        ("[[allow]]\nhosts = ['a.example']\nmethods = []", "p.toml:1:1: `methods` is empty"),
        (
            "default =\u{a0}'deny'",
            "p.toml:1:10: missing opening quote, expected `'`; the line has a no-break",
        ),
        ("default = 'permit'", "p.toml:1:11: unknown keyword"),
        ("include = ['gone.toml']", "p.toml:1:12: cannot include \"gone.toml\""),
        (
            "include = ['./p.toml']",
            "p.toml:1:12: cannot include \"./p.toml\": the includes form a cycle",
        ),
        (
            "[[test]]\nrequest = 'tcp://a.example'\nexpect = 'deny'",
            "p.toml:2:11: \"tcp://a.example\" is not a request",
        ),
        (
            "[[secret]]\nname = 's'\nsource = {}\nhosts = ['a.example']\nauth = 'bearer'",
            "p.toml:1:1: secret \"s\": `source` needs",
        ),
    ] {
        let error = load(&[("p.toml", text.as_bytes())]).unwrap_err().to_string();
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let text = "# für uns\n[[allow]]\nhosts = ['bücher.example']\n";
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let saved: [Vec<u8>; 5] = [
        marked.clone().into(),
        text.replace('\n', "\r").into(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        [b"# f\xfcr uns", &text.as_bytes()["# für uns".len()..]].concat(),
    ];
    for bytes in saved {
        let layer = load(&[("p.toml", &bytes)]).unwrap().compile().unwrap();
        assert_eq!(
            explain(&layer, "GET https://xn--bcher-kva.example/"),
            (true, "allow at p.toml:2".into())
        );
    }
}

#[test]
fn text_in_another_encoding_is_refused_with_its_line_and_the_cure() {
    let text = "[[deny]]\nhosts = 'a.example'\npaths = '/café'";
    let latin_1: Vec<u8> = text.chars().map(|c| c as u8).collect();
    let unmarked: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (bytes, place) in [(latin_1, "p.toml:3:"), (unmarked, "p.toml:1:")] {
        let error = load(&[("p.toml", &bytes)]).unwrap_err().to_string();
        assert!(error.starts_with(place) && error.contains("save the file as UTF-8"), "{error}");
    }
}

#[test]
fn an_include_brings_its_rules_but_not_its_default_or_mode() {
    let file = load(&[
        ("top.toml", b"include = ['left.toml', 'base.toml']\n[[allow]]\nhosts = ['*.example']"),
        ("left.toml", b"include = ['base.toml']"),
        ("base.toml", b"default = 'allow'\nmode = 'audit'\n[[deny]]\nhosts = ['x.example']"),
    ]);
    let layer = file.unwrap().compile().unwrap();
    assert_eq!(explain(&layer, "GET https://x.example/"), (false, "deny at base.toml:3".into()));
    assert!(explain(&layer, "GET https://y.example/").0);
    assert!(!explain(&layer, "GET https://y.test/").0);
}

#[test]
fn a_request_rule_cannot_be_avoided_on_another_port() {
    let layer = layer(
        "[[allow]]\nhosts = ['h.example']\nports = [8443]\n[[deny]]\nhosts = ['*.example']\nmethods = ['POST']",
    );
    assert!(explain(&layer, "GET https://h.example:8443/").0);
    assert!(!explain(&layer, "POST https://h.example:8443/").0);
}

#[test]
fn secrets_tie_only_if_one_request_could_fit_both_equally() {
    let secret = |name, scope| {
        format!("[[secret]]\nname = '{name}'\nsource = {{ env = 'X' }}\nauth = 'bearer'\n{scope}\n")
    };
    let base = "hosts = ['a.example']\npaths = ['/v1/*/x']\nmethods = ['GET']";
    for (other, ties) in [
        ("hosts = ['A.example']\npaths = ['/v1/x/*']", true),
        ("hosts = ['*.example']\npaths = ['/v1/*/x']", false),
        ("hosts = ['a.example']\npaths = ['/v2/*/x']", false),
        ("hosts = ['a.example']\npaths = ['/v1/**']", false),
        ("hosts = ['a.example']\npaths = ['/v1/*/x']\nmethods = ['PUT']", false),
        ("hosts = ['a.example']\npaths = ['/v1/*/x']\nschemes = ['http']", false),
    ] {
        let loaded = load(&[("p.toml", (secret("a", base) + &secret("b", other)).as_bytes())]);
        assert_eq!(
            loaded.is_err_and(|error| error.to_string().contains("exactly as well")),
            ties,
            "{other}"
        );
    }
}

#[test]
fn an_empty_network_policy_denies_everything() {
    assert!(!explain(&network_policy(json!({})).compile().unwrap(), "GET https://example.com/").0);
}

#[test]
fn a_patch_goes_first_and_replaces_rules_with_equal_targets_and_ports() {
    let rule = |action, target| json!({"action": action, "target": target});
    let mut policy = network_policy(
        json!({"egress": [rule("allow", "a.example"), rule("allow", "203.0.113.1/32")]}),
    );
    let patch =
        json!([rule("deny", "A.example."), rule("allow", "a.example"), rule("allow", "b.example")]);
    policy.patch(serde_json::from_value(patch).unwrap());
    assert_eq!(
        json!(policy.egress),
        json!([
            rule("deny", "a.example"),
            rule("allow", "b.example"),
            rule("allow", "203.0.113.1")
        ])
    );

    let on = |action, ports| json!({"action": action, "target": "203.0.113.1", "ports": ports});
    for patch in [on("allow", [22, 23]), on("deny", [25, 26]), on("deny", [23, 22])] {
        policy.patch(vec![serde_json::from_value(patch).unwrap()]);
    }
    assert_eq!(json!(policy.egress[..2]), json!([on("deny", [23, 22]), on("deny", [25, 26])]));
    assert_eq!(policy.egress.len(), 5);
    for (port, is_allowed) in [(22, false), (25, false), (27, true)] {
        let probe = format!("tcp://203.0.113.1:{port}");
        assert_eq!(explain(&policy.compile().unwrap(), &probe).0, is_allowed);
    }

    policy.remove(&["::ffff:203.0.113.1", "a.example"].map(|text| text.parse().ok()));
    assert_eq!(json!(policy.egress), json!([rule("allow", "b.example")]));
}

#[test]
fn a_read_shows_a_port_that_is_denied_within_a_wide_range() {
    let text = "[[allow]]\ncidrs = '203.0.113.1'\nports = '1-65535'";
    let file = load(&[("p.toml", text.as_bytes())]).unwrap().compile().unwrap();
    let denial = json!({"action": "deny", "target": "203.0.113.1", "ports": [22]});
    let own = network_policy(json!({"defaultAction": "allow", "egress": [denial]}));
    let policy =
        Policy::new(vec![Arc::new(file), Arc::new(own.compile().unwrap())], Arc::default());
    let shown = policy.effective(&own).policy.compile().unwrap();
    let is_open = |port| explain(&shown, &format!("tcp://203.0.113.1:{port}")).0;
    assert_eq!([22, 23].map(is_open), [false, true]);
}
