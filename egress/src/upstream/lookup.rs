//! Lookups on a node behind a proxy, which may know public names that the node cannot resolve.

use std::{sync::Arc, time::Duration};

use hickory_proto::rr::RecordType;
use hickory_resolver::net::NetError;
use sandgate_policies::Host;
use tokio::time::timeout;

use super::{Answer, Connector};

/// Some name servers drop the queries that they will not answer, and each new name then costs this.
const PROXIED_LOOKUP_TIMEOUT: Duration = Duration::from_millis(1500);

pub(crate) enum Found {
    Answer(Arc<Answer>),
    /// The node does not learn the real address, so a stand-in takes its place.
    StandIn,
}

impl Connector {
    /// As [`Self::lookup`], if no query has to leave.
    pub(crate) fn cached(&self, host: &Host, kind: RecordType) -> Option<Found> {
        let pod = self.pod.as_deref();
        let answer = self.resolver.cached(host, kind, pod);
        if !self.may_leave_to_proxy(host, kind) {
            return answer.map(Found::Answer);
        }
        let answer = answer.map(|answer| Found::unless_missing(answer, kind));
        answer.or_else(|| self.resolver.has_failed_lately(host, pod).then_some(Found::StandIn))
    }

    pub(crate) async fn lookup(&self, host: &Host, kind: RecordType) -> Result<Found, NetError> {
        if !self.may_leave_to_proxy(host, kind) {
            return self.resolver.lookup(host, kind, self.pod.as_deref()).await.map(Found::Answer);
        }
        if let Some(found) = self.cached(host, kind) {
            return Ok(found);
        }
        match timeout(PROXIED_LOOKUP_TIMEOUT, self.resolver.lookup(host, kind, self.pod.as_deref()))
            .await
        {
            Ok(Ok(answer)) => Ok(Found::unless_missing(answer, kind)),
            Ok(Err(_)) | Err(_) => {
                self.resolver.remember_failure(host, self.pod.as_deref());
                Ok(Found::StandIn)
            }
        }
    }

    /// Whether the name is below a search domain of the node's /etc/resolv.conf.
    pub(crate) fn is_under_search_domain(&self, host: &Host) -> bool {
        self.resolver.is_under_search_domain(host)
    }

    /// What to tell a sandbox. A rule for a Service cannot match once its address has been replaced,
    /// so such a name leads to the proxy, which judges the real address.
    pub(crate) fn for_sandbox(&self, found: Found) -> Found {
        let hidden = self.hidden_services.load();
        let is_hidden = |address| hidden.iter().flat_map(|it| &**it).any(|it| it.contains(address));
        match found {
            Found::Answer(answer) if answer.addresses.iter().any(is_hidden) => Found::StandIn,
            found => found,
        }
    }

    /// The proxy resolves a name unjudged, so it gets none that stands for a closed address.
    fn may_leave_to_proxy(&self, host: &Host, kind: RecordType) -> bool {
        kind.is_ip_addr() && self.is_proxied(host) && host.is_public()
    }
}

impl Found {
    /// Many names have no IPv6 address, so only an error counts there.
    fn unless_missing(answer: Arc<Answer>, kind: RecordType) -> Self {
        let is_missing =
            answer.error.is_some() || kind == RecordType::A && answer.addresses.is_empty();
        if is_missing { Self::StandIn } else { Self::Answer(answer) }
    }
}
