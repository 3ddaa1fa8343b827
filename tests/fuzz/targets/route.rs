//! A route is exactly what its request spells, and a page cannot steer away from its host. The
//! input is a host, a routing header and a path, on a line each.

#![no_main]

#[path = "../../../gateway/src/routing/host.rs"]
mod host;
#[path = "../../../gateway/src/routing/signed_url.rs"]
mod signed_url;
#[path = "../../../gateway/src/auth/signing.rs"]
mod signing;
#[path = "../../../gateway/src/routing/target.rs"]
mod target;

use host::{Host, HostNames};
use http::HeaderMap;
use target::{Form, Target};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let [authority, header, path] = text.split('\n').collect::<Vec<_>>()[..] else { return };
    let Some(value) = header.parse().ok().filter(|_| path.starts_with('/')) else { return };
    let (names, none) =
        (HostNames::new("sandbox.test", Some("gate-1.sandbox.test")), HeaderMap::new());
    let headers =
        (!header.is_empty()).then(|| (protocol::fields::INGRESS_TO.name.parse().unwrap(), value));
    let headers = HeaderMap::from_iter(headers);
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
    let tokens =
        routing::Tokens { execd: secret(), policy: secret(), access: secret(), link_generation: 0 };
    assert!(signing::verify(&signing::derive_keys(&[], sandbox, &tokens), *port, link).is_err());
    // What could verify is also kept from sandboxes, when it comes back in a `Referer`.
    assert!(!link.is_well_formed() || signed_url::appears_in(signed("/").as_bytes()));
});

// What the modules expect of the rest of their crate, which would bring in pingora.

mod protocol {
    pub mod fields {
        pub struct Field {
            pub name: &'static str,
        }
        pub const INGRESS_TO: Field = Field { name: "opensandbox-ingress-to" };
    }

    pub enum Rejection {
        InvalidRoute,
        InvalidLink,
        ExpiredLink,
    }
}

mod routing {
    pub(crate) use crate::signed_url;

    pub struct Tokens {
        pub execd: String,
        pub policy: String,
        pub access: String,
        pub link_generation: u64,
    }
}
