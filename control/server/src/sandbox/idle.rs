//! Renewing a sandbox on ingress traffic, pausing it when idle, and waking it on a request.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use http::StatusCode;
use jiff::SignedDuration;
use sandgate_gateway::{Activity, Wake};
use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::{
    Lifecycle,
    registry::{Entry, Locked},
};
use crate::{
    error::{Error, chain},
    model::{
        idle::{Probe, RenewalPolicy},
        record::{Record, State, Status, now},
    },
    node::http_request,
};

/// Limits the database writes that traffic can cause. The shortest extension is five times this.
const MIN_RENEWAL_INTERVAL: Duration = Duration::from_secs(60);
const DEFAULT_PROBE_TIMEOUT_SECONDS: u32 = 2;

pub(super) struct Waker {
    pub lifecycle: Weak<Lifecycle>,
    pub sandbox: String,
}

impl Lifecycle {
    /// A stream that stays open counts as use, so a desktop that is being watched does not expire.
    pub(super) async fn renew_on_access(
        self: &Arc<Self>,
        id: &str,
        activity: &Activity,
        policy: RenewalPolicy,
    ) {
        let mut seen = None;
        loop {
            if activity.open() == 0 {
                activity.request_after(seen).await;
            }
            seen = activity.last_request();
            let wanted = now() + SignedDuration::from_secs(policy.extend_seconds.into());
            let renewed = self.change("renew_on_access", id, async move |this, locked| {
                let record = locked.record();
                if record.expires_at.is_none_or(|time| time >= wanted)
                    || record.status.state.has_ended()
                {
                    return Ok(false);
                }
                let renewed = Record { expires_at: Some(wanted), ..Record::clone(&record) };
                this.commit(&locked, renewed).await.map(|()| true)
            });
            let delay = match renewed.await {
                Ok(true) => MIN_RENEWAL_INTERVAL,
                Ok(false) => Duration::from_secs(1),
                Err(Error::NotFound(_)) => return,
                Err(error) => {
                    tracing::error!(sandbox = id, "cannot renew: {}", chain(&error));
                    Duration::from_secs(5)
                }
            };
            sleep(delay).await;
        }
    }

    pub(super) async fn pause_when_idle(
        self: &Arc<Self>,
        entry: &Arc<Entry>,
        activity: &Arc<Activity>,
        period: Duration,
        probe: Option<&Probe>,
    ) {
        let id = entry.record().id.clone();
        let mut changes = entry.record.subscribe();
        loop {
            let running = changes.wait_for(|record| record.status.state == State::Running).await;
            let Ok(since) = running.map(|record| record.status.last_transition_at) else { return };
            // Wait a whole period first, so that a sandbox that was just resumed is not paused at
            // once.
            sleep(period).await;
            activity.idle_for(period).await;
            if let Some(probe) = probe
                && self.is_busy(entry, probe).await
            {
                continue;
            }
            let activity = activity.clone();
            let paused = self.change("pause_if_idle", &id, async move |this, locked| {
                match locked.record().status.last_transition_at == since {
                    true => this.pause_if_idle(&locked, &activity, period).await,
                    false => Ok(()),
                }
            });
            if let Err(error) = paused.await {
                tracing::error!(sandbox = id, "cannot pause an idle sandbox: {}", chain(&error));
            }
        }
    }

    /// Publishes the route as paused first, and freezes the sandbox only if no request is open
    /// after that. So no request can reach a frozen sandbox.
    async fn pause_if_idle(
        self: &Arc<Self>,
        locked: &Locked,
        activity: &Activity,
        period: Duration,
    ) -> Result<(), Error> {
        self.publish_as(locked, State::Paused);
        let mut paused = Ok(());
        if activity.idle_since().is_some_and(|since| since.elapsed() >= period) {
            let status =
                Status::new(State::Paused, "IDLE", "The sandbox was paused for being idle.");
            paused = self.freeze_or_thaw(locked, status).await;
        }
        self.publish(locked);
        paused
    }

    /// Asks the sandbox's `activeProbe`. A timeout counts as busy.
    async fn is_busy(&self, entry: &Arc<Entry>, probe: &Probe) -> bool {
        let Some(attachment) =
            entry.clone().lock().await.and_then(|locked| locked.attachment.clone())
        else {
            return false;
        };
        let ask = async {
            let stream =
                sandgate_gateway::connect(&*self.node.dialer(attachment), probe.port).await?;
            http_request(stream, http::Request::get(&probe.path), Bytes::new()).await
        };
        let seconds = probe.timeout_seconds.unwrap_or(DEFAULT_PROBE_TIMEOUT_SECONDS);
        match timeout(Duration::from_secs(seconds.into()), ask).await {
            Ok(Ok((StatusCode::OK, body))) => {
                serde_json::from_slice::<Value>(&body).is_ok_and(|reply| reply["active"] == true)
            }
            Ok(_) => false,
            Err(_) => true,
        }
    }
}

#[async_trait]
impl Wake for Waker {
    async fn wake(&self) {
        let Some(lifecycle) = self.lifecycle.upgrade() else { return };
        match lifecycle.set_paused(&self.sandbox, false).await {
            Ok(()) | Err(Error::NotPaused | Error::NotFound(_)) => {}
            Err(error) => tracing::error!(sandbox = self.sandbox, "cannot wake: {}", chain(&error)),
        }
    }
}
