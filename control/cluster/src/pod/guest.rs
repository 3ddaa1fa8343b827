//! What a sandbox looks like from inside its pod.

use std::net::Ipv4Addr;

/// The only peer that execd answers.
pub(super) const POD_EDGE_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 44, 1);
pub(super) const EXECD_DIR: &str = "/opt/sandgate";
pub(super) const CAPABILITIES: [&str; 9] = [
    "CAP_CHOWN",
    "CAP_DAC_OVERRIDE",
    "CAP_FOWNER",
    "CAP_FSETID",
    "CAP_KILL",
    "CAP_NET_BIND_SERVICE",
    "CAP_SETGID",
    "CAP_SETUID",
    "CAP_SYS_CHROOT",
];

pub(super) fn held_command(port: u16, peer: Ipv4Addr) -> Vec<String> {
    let (execd, listen) = (format!("{EXECD_DIR}/execd"), format!("0.0.0.0:{port}"));
    [&execd, "--listen", &listen, "--peer", &peer.to_string(), "--hold"].map(String::from).into()
}
