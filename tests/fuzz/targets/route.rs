//! A route is exactly what its request spells, and a page cannot steer away from its host. The
//! input is a host, a routing header and a path, on a line each.

#![no_main]

use http::HeaderMap;
use sandgate_gateway::Tokens;
use sandgate_gateway::fuzzing::{Form, Host, HostNames, Target, appears_in, derive_keys, verify};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let [authority, header, path] = text.split('\n').collect::<Vec<_>>()[..] else { return };
    let Some(value) = header.parse().ok().filter(|_| path.starts_with('/')) else { return };
    let names = HostNames::new("sandbox.test", Some("gate-1.sandbox.test"));
    let none = HeaderMap::new();
    let mut headers = HeaderMap::new();
    if !header.is_empty() {
        headers.insert("opensandbox-ingress-to", value);
    }
    let host = Host::parse(authority).map(|(host, _)| host);
    let Ok(Some(target)) = Target::parse(&names, host, &headers, path.as_bytes()) else { return };
    let Target { sandbox, port, form, signed: link } = &target;
    assert!(*port != 0 && !sandbox.is_empty());

    if let Ok(Some(own)) = Target::parse(&names, host, &none, b"/") {
        assert_eq!((&own.sandbox, own.port), (sandbox, *port));
    }
    let signed = |by| link.map_or(String::new(), |it| [by, it.expires, by, it.signature].concat());
    let (prefix, rest) = path.split_at(form.prefix_length());
    assert!(rest.is_empty() || rest.starts_with(['/', '?']));
    match form {
        Form::Header => assert_eq!(header, format!("{sandbox}-{port}{}", signed("-"))),
        Form::Path { .. } => assert_eq!(prefix, format!("/{sandbox}/{port}{}", signed("/"))),
        Form::Login { .. } => assert_eq!(prefix, format!("/.sandgate/link{}", signed("/"))),
        Form::Host => {
            let spelled = format!("{sandbox}-{port}{}.sandbox.test", signed("-"));
            assert!(host.unwrap().to_string().eq_ignore_ascii_case(&spelled));
        }
    }

    let Some(link) = *link else { return };
    let secret = || "a key that the fuzzer has no link of".to_owned();
    let tokens = Tokens::new(secret(), secret(), secret());
    assert!(verify(&derive_keys(&[], sandbox, &tokens), *port, link).is_err());
    // What could verify is also kept from sandboxes, when it comes back in a `Referer`.
    assert!(!link.is_well_formed() || appears_in(signed("/").as_bytes()));
});
