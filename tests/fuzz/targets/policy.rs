//! A policy file means the same in any encoding, and the kernel's tables agree with its verdicts.

#![no_main]

use std::{io, path::Path, sync::Arc};

use sandgate_policies::{Difference, Policy, PolicyFile, Source, Transport};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = Source::new(Path::new("p"), bytes).text().replace('\n', "\r\n");
    let utf16 = [0xfeff].into_iter().chain(text.encode_utf16()).flat_map(u16::to_le_bytes);
    let (file, again) = match (load(bytes), load(&utf16.collect::<Vec<_>>())) {
        (Ok(file), Ok(again)) => (file, again),
        (one, other) => return assert_eq!(one.err(), other.err()),
    };
    let Ok(layer) = file.compile() else { return };
    assert_eq!(Difference::between(&file, &again).unwrap(), Difference::default());
    file.warnings(&layer);

    let policy = Policy::new(vec![Arc::new(layer)], Arc::default());
    if file.tests.iter().any(|(_, test)| policy.explain(&test.request).allowed) {
        assert!(!Difference::between(&PolicyFile::empty("p"), &file).unwrap().opens.is_empty());
    }
    let prefixes = policy.prefixes();
    for net in &prefixes {
        // A narrower prefix has a table of its own.
        if prefixes.iter().any(|it| it.contains(&net.addr()) && it.prefix_len() > net.prefix_len())
        {
            continue;
        }
        let lanes = policy.lanes(*net, &[]);
        for (transport, runs) in [(Transport::Tcp, lanes.tcp), (Transport::Udp, lanes.udp)] {
            let edges = runs.iter().flat_map(|(ports, _)| [*ports.start(), *ports.end()]);
            let near =
                edges.flat_map(|port| [port.saturating_sub(1), port, port.saturating_add(1)]);
            for port in near.chain([22, 80, 443]) {
                let forwards =
                    runs.iter().any(|(ports, lane)| ports.contains(&port) && lane.forward);
                let (verdict, _) = policy.decide_unnamed(&[], net.addr(), port, transport);
                assert_eq!(forwards, verdict.allowed, "{net} {port} {transport:?}");
            }
        }
    }
});

fn load(bytes: &[u8]) -> Result<PolicyFile, String> {
    let read = |path: &Path| match path == Path::new("p") {
        true => Ok(bytes.to_vec()),
        false => Err(io::ErrorKind::NotFound.into()),
    };
    PolicyFile::load(Path::new("p"), &read).map_err(|error| error.to_string())
}
