//! Creating a sandbox: closed first, then started, then stored.
//!
//! The record is written last. A crash before that leaves a sandbox with no record, which the next
//! start removes.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use sandgate_egress::{Rules, Sandbox};
use sandgate_gateway::{EXECD_PORT, Tokens};
use sandgate_policies::NetworkPolicy;
use sandgate_runtime::{Execd, Limits, Spec, Stdio};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::{sleep, timeout},
};

use super::{Error, Held, Lifecycle, edit::grants};
use crate::{
    chain, new_id, new_token,
    record::{self, Record, State, Status},
};

/// How execd begins its own complaint, which tells that from an entrypoint that ran and failed.
const EXECD_SAYS: &str = "sandgate: ";
const READY_TIME: Duration = Duration::from_secs(30);

/// A create request that has been validated.
pub(crate) struct Order {
    pub image: String,
    pub entrypoint: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub metadata: BTreeMap<String, String>,
    pub limits: Limits,
    pub expires_at: Option<Timestamp>,
    pub network_policy: Option<NetworkPolicy>,
    pub policy_file: Option<String>,
    pub secure_access: bool,
}

impl Lifecycle {
    /// Returns once the policy is in force and execd answers.
    pub(crate) async fn create(self: &Arc<Self>, order: Order) -> Result<Arc<Record>, Error> {
        let started = Instant::now();
        let (record, mut spec) = self.plan(order)?;
        let grants = grants(&self.catalog, &self.key, &record)?;
        spec.env.extend(grants.placeholders());
        let rules = self.egress.compile(grants).await?;
        let this = self.clone();
        let task = self.tasks.spawn(async move {
            let mut held = this.admit(record, None);
            this.publish(&held);
            if let Err(error) = this.launch(&mut held, &spec, rules).await {
                if let Err(error) = this.release(&mut held).await {
                    tracing::error!(
                        sandbox = spec.id,
                        "cannot clean up until the next start: {}",
                        chain(&error)
                    );
                }
                this.forget(&held);
                return Err(error);
            }
            this.publish(&held);
            this.supervise(held.entry.clone());
            this.create_seconds.observe(started.elapsed().as_secs_f64());
            tracing::info!(sandbox = spec.id, "created");
            Ok(held.entry.record())
        });
        task.await.unwrap_or(Err(Error::Interrupted))
    }

    fn plan(&self, order: Order) -> Result<(Record, Spec), Error> {
        let policy_file = match (order.policy_file, &order.network_policy) {
            (Some(name), _) if !self.catalog.has(&name) => return Err(Error::UnknownPolicy(name)),
            (None, None) => self.catalog.default_name().map(str::to_owned),
            (chosen, _) => chosen,
        };
        let edge = self.egress.edge_address();
        let spec = Spec {
            id: new_id(),
            image: order.image,
            entrypoint: order.entrypoint,
            env: order.env,
            limits: order.limits,
            mounts: Vec::new(),
            nameserver: edge,
            execd: Some(Execd { port: EXECD_PORT, gateway: edge }),
            stdio: Stdio::Logged,
        };
        let record = Record {
            id: spec.id.clone(),
            image: spec.image.clone(),
            entrypoint: spec.entrypoint.clone(),
            metadata: order.metadata,
            created_at: record::now(),
            expires_at: order.expires_at,
            status: Status::new(State::Pending, "STARTING", "The sandbox is starting."),
            network_policy: order.network_policy,
            policy_file,
            sealed_vault: None,
            secure_access: order.secure_access,
            tokens: Tokens { execd: new_token(), policy: new_token(), access: new_token() },
        };
        Ok((record, spec))
    }

    async fn launch(&self, held: &mut Held, spec: &Spec, rules: Rules) -> Result<(), Error> {
        let namespace = self.runtime.create(spec).await?;
        let link = held.link.insert(self.egress.attach(&spec.id, namespace, rules).await?);
        self.runtime.start(spec).await?;
        let exit = tokio::select! {
            ready = timeout(READY_TIME, self.await_execd(link)) => ready.map(|()| None).map_err(|_| Error::Unresponsive)?,
            exit = self.runtime.wait(&spec.id) => Some(exit),
        };
        let status = match exit {
            None => Status::new(State::Running, "STARTED", "The sandbox is running."),
            Some(exit) => {
                let output = self.runtime.last_output(&spec.id).await;
                if let Some(cause) =
                    output.strip_prefix(EXECD_SAYS).filter(|_| matches!(exit.code, Some(125..=127)))
                {
                    return Err(Error::Entrypoint(cause.to_owned()));
                }
                let status = self.exit_status(&spec.id, exit).await;
                self.release(held).await?;
                status
            }
        };
        self.commit(held, Record { status, ..Record::clone(&held.entry.record()) }).await
    }

    /// The clients poll only five times a second, so their first ping should not be too early.
    async fn await_execd(&self, link: &Sandbox) {
        let ping = async || {
            let mut stream = self.egress.dial(link, EXECD_PORT).await?;
            stream.write_all(b"GET /ping HTTP/1.0\r\n\r\n").await?;
            stream.read_u8().await
        };
        let mut pause = Duration::from_millis(1);
        while ping().await.is_err() {
            sleep(pause).await;
            pause = pause.mul_f32(1.2);
        }
    }
}
