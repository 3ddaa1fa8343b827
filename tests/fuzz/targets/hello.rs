//! The name that the checked lane reads is the one that a TLS server reads, however it arrives.

#![no_main]

use sandgate_egress::client_hello::{HelloReader, Malformed, Progress};
use sandgate_policies::Host;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&step, stream)) = data.split_first() else { return };
    let whole = HelloReader::default().advance(stream);
    assert_eq!(whole, in_segments(stream, usize::from(step) + 1));

    let Ok(Progress::Complete(ours)) = whole else { return };
    let (mut server, mut rest) = (rustls::server::Acceptor::default(), stream);
    while server.read_tls(&mut rest).is_ok_and(|count| count > 0) {
        match server.accept() {
            Ok(None) => continue,
            Ok(Some(accepted)) => {
                let hello = accepted.client_hello();
                let theirs = hello.server_name().map(|name| Host::from_wire(name.as_bytes()));
                assert_eq!(ours.map(Some), theirs);
            }
            Err(_) => {}
        }
        return;
    }
});

fn in_segments(stream: &[u8], step: usize) -> Result<Progress, Malformed> {
    let mut reader = HelloReader::default();
    let ends = (0..stream.len()).step_by(step).chain([stream.len()]);
    let mut outcomes = ends.map(|end| reader.advance(&stream[..end]));
    outcomes.find(|it| *it != Ok(Progress::Incomplete)).unwrap_or(Ok(Progress::Incomplete))
}
