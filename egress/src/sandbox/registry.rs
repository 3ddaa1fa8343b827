//! Finds the sandbox that a connection comes from, by the ifindex that eBPF puts in its mark.

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use foldhash::HashMap;
use sandgate_policies::Verdict;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};

use super::{Sandbox, connections::ConnectionGuard};
use crate::{
    flowlog::{FlowRecord, Kind},
    socket::reset_on_close,
};

/// The sandboxes by ifindex. The edge does not reuse an ifindex, so a packet that waited in a queue
/// cannot pass for a newer sandbox's.
pub(crate) type Registry = ArcSwap<HashMap<u32, Arc<Sandbox>>>;

/// Accepts and registers the next connection of a known sandbox that is within its quota.
pub(crate) async fn accept(
    listener: &TcpListener,
    registry: &Registry,
) -> (TcpStream, Arc<Sandbox>, ConnectionGuard) {
    loop {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                tracing::warn!("cannot accept a sandbox's connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let ifindex = SockRef::from(&stream).mark().unwrap_or_default();
        if let Some(sandbox) = registry.load().get(&ifindex) {
            if let Some(guard) = sandbox.connections.register() {
                return (stream, sandbox.clone(), guard);
            }
            let destination = stream.local_addr().ok();
            sandbox.sink.record(&FlowRecord {
                address: destination.map(|to| to.ip()),
                port: destination.map(|to| to.port()),
                ..FlowRecord::new(&sandbox.id, Kind::Tcp, Verdict::deny("quota: connections"))
            });
        }
        reset_on_close(&stream);
    }
}
