//! Leader election. No two machines' clocks are compared: a lease has expired once a candidate has
//! itself seen it unchanged for its whole duration.

use std::time::Duration;

use k8s_openapi::{
    api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp,
};
use kube::{Api, Client, api::PostParams};
use tokio::{
    select,
    time::{Instant, sleep, sleep_until, timeout},
};

const NAME: &str = "sandgate-reconciler";
const DURATION: Duration = Duration::from_secs(10);
/// How long a leader acts after it sent its last good renewal. The rest of the duration is for its
/// last requests to land.
const RENEW_DEADLINE: Duration = Duration::from_secs(7);
const RENEW_INTERVAL: Duration = Duration::from_secs(2);
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// A connection that hangs must leave time to try another.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(4);

pub(super) struct LeaderElector {
    leases: Api<Lease>,
    identity: String,
    /// The version of another holder's lease, and when it was first seen.
    seen: Option<(Option<String>, Instant)>,
}

enum Attempt {
    /// With the time from before the request was sent.
    Held(Instant),
    Taken,
    Failed,
}

impl LeaderElector {
    pub(super) fn new(client: &Client) -> Self {
        let host = std::env::var("HOSTNAME").unwrap_or_default();
        let identity = format!("{host}_{}", sandgate_server::new_id());
        Self { leases: Api::default_namespaced(client.clone()), identity, seen: None }
    }

    /// Resolves once the lease is ours, with the time from which it counts.
    pub(super) async fn acquire(&mut self) -> Instant {
        loop {
            if let Attempt::Held(since) = self.attempt().await {
                return since;
            }
            sleep(RETRY_DELAY).await;
        }
    }

    /// Renews the lease, and resolves with the reason as soon as it may no longer be ours.
    pub(super) async fn keep(&mut self, mut since: Instant) -> &'static str {
        let mut pause = RENEW_INTERVAL;
        loop {
            let renewal = async {
                sleep(pause).await;
                self.attempt().await
            };
            select! {
                biased;
                () = sleep_until(since + RENEW_DEADLINE) => return "the lease could not be renewed in time",
                attempt = renewal => match attempt {
                    Attempt::Held(renewed) => (since, pause) = (renewed, RENEW_INTERVAL),
                    Attempt::Taken => return "another replica holds the lease",
                    Attempt::Failed => pause = RETRY_DELAY,
                },
            }
        }
    }

    /// Releases the lease if it is ours, so that the next leader need not wait for it to expire.
    pub(super) async fn release(self) {
        let release = async {
            while let Some(mut lease) = self.leases.get_opt(NAME).await?
                && holder(&lease) == Some(&self.identity)
            {
                lease.spec.get_or_insert_default().holder_identity = None;
                match self.leases.replace(NAME, &PostParams::default(), &lease).await {
                    // Our own last renewal was still on its way.
                    Err(kube::Error::Api(status)) if status.is_conflict() => {}
                    other => return other.map(drop),
                }
            }
            Ok(())
        };
        if !matches!(timeout(REQUEST_TIMEOUT, release).await, Ok(Ok(()))) {
            tracing::warn!("cannot give up the lease {NAME}, which will run out by itself");
        }
    }

    async fn attempt(&mut self) -> Attempt {
        let began = Instant::now();
        let cause = match timeout(REQUEST_TIMEOUT, self.take()).await {
            Ok(Ok(true)) => return Attempt::Held(began),
            Ok(Ok(false)) => return Attempt::Taken,
            // Another candidate was quicker, which the next attempt will see.
            Ok(Err(kube::Error::Api(status))) if status.code == 409 => return Attempt::Failed,
            Ok(Err(error)) => error.to_string(),
            Err(_) => "the API server does not answer".to_owned(),
        };
        tracing::warn!("cannot take or renew the lease {NAME}: {cause}");
        Attempt::Failed
    }

    async fn take(&mut self) -> kube::Result<bool> {
        let found = self.leases.get_opt(NAME).await?;
        let exists = found.is_some();
        let mut lease = found.unwrap_or_default();
        let is_ours = holder(&lease) == Some(&self.identity);
        // Whoever held a lease that was deleted may not know yet.
        let is_guarded = if exists { holder(&lease).is_some() } else { self.seen.is_some() };
        if !is_ours && is_guarded && !self.has_expired(&lease) {
            return Ok(false);
        }

        let now = Some(MicroTime(Timestamp::now()));
        let spec = lease.spec.get_or_insert_default();
        if !is_ours {
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time.clone_from(&now);
            spec.lease_transitions =
                Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.renew_time = now;
        spec.lease_duration_seconds = Some(DURATION.as_secs() as i32);
        lease.metadata.name = Some(NAME.into());
        match exists {
            true => self.leases.replace(NAME, &PostParams::default(), &lease).await?,
            false => self.leases.create(&PostParams::default(), &lease).await?,
        };
        self.seen = None;
        Ok(true)
    }

    fn has_expired(&mut self, lease: &Lease) -> bool {
        let version = &lease.metadata.resource_version;
        self.seen.take_if(|(seen, _)| seen != version);
        let (_, since) = self.seen.get_or_insert_with(|| (version.clone(), Instant::now()));
        let seconds = lease.spec.as_ref().and_then(|spec| spec.lease_duration_seconds);
        since.elapsed() >= seconds.map_or(DURATION, |n| Duration::from_secs(n.max(0) as u64))
    }
}

fn holder(lease: &Lease) -> Option<&String> {
    lease.spec.as_ref()?.holder_identity.as_ref().filter(|identity| !identity.is_empty())
}
