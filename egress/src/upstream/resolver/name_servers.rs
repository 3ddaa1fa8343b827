//! The upstream resolvers, and which of them to ask.
//!
//! Each has a hickory pool to itself. One pool for all would give up at the first REFUSED, and
//! would spend its whole deadline on two silent servers before it tried a third.

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use hickory_proto::op::{DnsRequestOptions, DnsResponse, Query, ResponseCode};
use hickory_resolver::{
    NameServerPool, PoolContext, TlsConfig,
    config::{NameServerConfig, ResolverOpts},
    net::{DnsError, DnsHandle, NetError},
    system_conf::read_system_conf,
};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::sockets::Sockets;
use crate::edge::PodSource;

/// Less than a stub resolver's five seconds, so that it gets SERVFAIL and not a timeout.
pub(super) const LOOKUP_TIMEOUT: Duration = Duration::from_secs(4);
/// How long one server has to answer before the next is asked in parallel.
const ATTEMPT_DELAY: Duration = Duration::from_millis(300);
/// All sandboxes share the TCP connection to a server, so one's queries must not be able to fill it.
const MAX_QUERIES_PER_CONNECTION: usize = 4096;

pub(super) struct NameServers {
    configs: Arc<[NameServerConfig]>,
    context: Arc<PoolContext>,
    servers: Vec<NameServerPool<Sockets>>,
    /// The index of the server that answered last.
    preferred: AtomicUsize,
}

/// The node's name servers, asked in the name of one pod.
pub(crate) struct PodNameServers {
    pub source: PodSource,
    /// Made at the pod's first query.
    own: Mutex<Option<Arc<NameServers>>>,
}

impl PodNameServers {
    pub(crate) fn new(source: PodSource) -> Self {
        Self { source, own: Mutex::default() }
    }

    pub(super) fn like(
        &self,
        NameServers { configs, context, .. }: &NameServers,
    ) -> Arc<NameServers> {
        let mut own = self.own.lock();
        own.take_if(|own| !Arc::ptr_eq(&own.configs, configs));
        let make =
            || NameServers::asked_by(Some(self.source.clone()), configs.clone(), context.clone());
        own.get_or_insert_with(|| Arc::new(make())).clone()
    }
}

impl NameServers {
    /// With no `addresses`, the node's own are used.
    pub(super) fn new(addresses: &[SocketAddr]) -> io::Result<Self> {
        let mut servers: Vec<_> = addresses.iter().map(server).collect();
        if servers.is_empty() {
            match read_system_conf() {
                Ok((config, _)) => servers = config.name_servers,
                Err(error) => {
                    // The C library's own fallback.
                    tracing::warn!(
                        "using 127.0.0.1 for DNS; set [egress] dns_upstreams. /etc/resolv.conf: {error}"
                    );
                    servers.push(server(&([127, 0, 0, 1], 53).into()));
                }
            }
        }
        let mut options = ResolverOpts::default();
        options.timeout = LOOKUP_TIMEOUT;
        options.max_active_requests = MAX_QUERIES_PER_CONNECTION;
        let context =
            Arc::new(PoolContext::new(options, TlsConfig::new().map_err(io::Error::other)?));
        Ok(Self::asked_by(None, servers.into(), context))
    }

    fn asked_by(
        pod: Option<PodSource>,
        configs: Arc<[NameServerConfig]>,
        context: Arc<PoolContext>,
    ) -> Self {
        let pool = |server: &NameServerConfig| {
            let sockets = Sockets { tasks: <_>::default(), pod: pod.clone() };
            NameServerPool::from_config([server.clone()], context.clone(), sockets)
        };
        Self { servers: configs.iter().map(pool).collect(), configs, context, preferred: 0.into() }
    }

    /// The first answer of any server. One that says there are no records comes as an error.
    pub(super) async fn ask(&self, query: &Query) -> Result<DnsResponse, NetError> {
        let first = self.preferred.load(Relaxed);
        let count = self.servers.len();
        let mut waiting = (0..count).map(|turn| (first + turn) % count);
        let mut attempts = FuturesUnordered::new();
        let mut failure = NetError::NoConnections;
        loop {
            attempts.extend(waiting.next().map(|at| async move {
                let mut replies =
                    self.servers[at].lookup(query.clone(), DnsRequestOptions::default());
                (at, replies.next().await.unwrap_or(Err(NetError::NoConnections)))
            }));
            let wait = if waiting.len() > 0 { ATTEMPT_DELAY } else { LOOKUP_TIMEOUT };
            match timeout(wait, attempts.next()).await {
                // hickory takes a code that it does not know for a success.
                Ok(Some((_, Ok(reply))))
                    if matches!(reply.response_code, ResponseCode::Unknown(_)) =>
                {
                    failure = DnsError::ResponseCode(reply.response_code).into();
                }
                Ok(Some((
                    at,
                    reply @ (Ok(_) | Err(NetError::Dns(DnsError::NoRecordsFound(_)))),
                ))) => {
                    self.preferred.store(at, Relaxed);
                    return reply;
                }
                Ok(Some((_, Err(error)))) => failure = error,
                Ok(None) => return Err(failure),
                Err(_) => {}
            }
        }
    }
}

fn server(address: &SocketAddr) -> NameServerConfig {
    let mut server = NameServerConfig::udp_and_tcp(address.ip());
    server.connections.iter_mut().for_each(|connection| connection.port = address.port());
    server
}
