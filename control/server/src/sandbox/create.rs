//! Creating a sandbox: closed first, then started, then stored.
//!
//! Every sandbox begins with only execd in it, which runs nothing until it is told the entrypoint.
//! A cold one is brought that far here, and a pooled one was beforehand.
//!
//! The record is written last. A crash before that leaves a sandbox with no record, which the next
//! start removes. Only one with a temporary volume has a provisional record sooner.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use sandgate_egress::{Rules, Sandbox};
use sandgate_gateway::EXECD_PORT;
use sandgate_runtime::{Caller, Init, Limits, Mount, Source, Spec};
use tokio::time::timeout;

use super::{
    Basis, Claim, Entry, Held, Lifecycle, Order, Start, pool::Pool, volumes::is_provisional,
};
use crate::{
    error::{Error, chain},
    fleet::Placement,
    model::{
        random::new_id,
        record::{Extras, Record, State, Status},
    },
};

/// A `preStart` hook that takes longer is left to finish after the answer.
const HOOK_PATIENCE: Duration = Duration::from_secs(2);

/// An order whose names have been looked up.
struct Plan {
    record: Record,
    spec: Spec,
    start: Start,
    claims: Vec<Claim>,
    pool: Option<Arc<Pool>>,
}

impl Lifecycle {
    /// Returns once the policy is in force and the entrypoint, or a slow `preStart` hook, runs.
    pub(crate) async fn create(self: &Arc<Self>, order: Order) -> Result<Arc<Record>, Error> {
        let (this, started) = (self.clone(), Instant::now());
        let Plan { mut record, mut spec, start, claims, pool } = self.plan(order).await?;
        // Asked again as it is admitted. This keeps a refusal from using up a warm sandbox.
        self.check_room(&self.sandboxes.read(), &record)?;
        let task = self.tasks.spawn(async move {
            let warm = pool.as_ref().and_then(|pool| pool.take(&this));
            if let Some(warm) = &warm {
                (record.id, spec.id) = (warm.id.clone(), warm.id.clone());
            }
            let limits = warm.as_ref().and(pool).map(|pool| pool.settings.limits);
            let held = Entry::held(record, warm.map(|warm| warm.link));
            this.bring_up(held, &spec, limits, start, &claims, started).await
        });
        task.await.unwrap_or(Err(Error::Interrupted))
    }

    /// Launches it, or else leaves nothing of it.
    pub(super) async fn bring_up(
        self: &Arc<Self>,
        mut held: Held,
        spec: &Spec,
        pooled: Option<Limits>,
        start: Start,
        claims: &[Claim],
        started: Instant,
    ) -> Result<Arc<Record>, Error> {
        if let Err(error) = self.launch(&mut held, spec, pooled, start, claims).await {
            let mut undone = self.release(&mut held).await;
            self.leave_volumes(&held).await;
            if undone.is_ok() && is_provisional(&held.entry.record()) {
                undone = self.ledger.delete(&spec.id).await;
            }
            if let Err(error) = undone {
                let cause = chain(&error);
                tracing::error!(sandbox = spec.id, "cannot clean up until the next start: {cause}");
            }
            self.forget(&held);
            return Err(error);
        }
        self.keep_volumes(claims).await;
        self.publish(&held);
        self.supervise(held.entry.clone());
        self.create_seconds.observe(started.elapsed().as_secs_f64());
        tracing::info!(sandbox = spec.id, "created");
        Ok(held.entry.record())
    }

    pub(super) fn spec(&self, source: Source, limits: Limits, mounts: Vec<Mount>) -> Spec {
        let edge = self.egress.edge_address();

        Spec {
            id: new_id(),
            source,
            init: Init::Held { port: EXECD_PORT, gateway: edge },
            limits,
            mounts: self.settings.mounts_with(mounts),
            nameserver: edge,
        }
    }

    /// Brings a sandbox as far as a held execd. `link` is set as soon as there is one to remove.
    pub(super) async fn boot(
        &self,
        spec: &Spec,
        rules: Rules,
        link: &mut Option<Arc<Sandbox>>,
    ) -> Result<Arc<Sandbox>, Error> {
        let namespace = self.runtime.create(spec).await?;
        let attach = async {
            let attached = self.egress.attach(&spec.id, namespace, rules).await?;
            Ok::<_, Error>(link.insert(attached).clone())
        };
        // A held execd runs nothing of the image, so it may start while its link is being made.
        let (attached, started) = match self.runtime.needs_link_first() {
            true => (Ok(attach.await?), self.runtime.start(spec).await),
            false => tokio::join!(attach, self.runtime.start(spec)),
        };
        started?;
        attached
    }

    async fn plan(&self, mut order: Order) -> Result<Plan, Error> {
        let mut snapshot_image = String::new();
        if let Basis::Snapshot(id) = &order.basis {
            let snapshot = self.restorable(id, order.extras.tenant.as_deref()).await?;
            if snapshot.source.is_none() && !order.has_limits {
                return Err(Error::SnapshotWithoutLimits);
            }
            order.source.clone_from(&snapshot.source);
            snapshot_image.clone_from(&snapshot.image);
        }
        let Placement { mut record, basis, start, mounts, claims } =
            order.into_placement(&self.settings, &self.catalog(), self.runtime.name())?;
        let (source, pool) = match basis {
            Basis::Image(reference, credentials) => {
                let is_tenant = record.extras.tenant.is_some();
                let caller = Caller::Api { node: self.egress.node(), is_tenant };
                (Source::Image { reference, credentials, caller }, None)
            }
            Basis::Snapshot(id) => {
                record.image = snapshot_image;
                record.extras.snapshot = Some(id.clone());
                (Source::Snapshot(id), None)
            }
            Basis::Pool { name, image } => {
                let extras = &mut record.extras;
                let tenant = extras.tenant.as_deref().and_then(|name| self.settings.tenant(name));
                let pool = self.pool(&name, image.as_deref(), tenant)?;
                extras.pool = Some(name);
                extras.cpu_millis = extras.cpu_millis.or(pool.settings.limits.cpu_millis);
                extras.memory_bytes = extras.memory_bytes.or(pool.settings.limits.memory_bytes);
                record.image = pool.settings.image.clone();
                (pool.source(), Some(pool))
            }
        };
        record.extras.memory_bytes = record.extras.memory_bytes.or(self.settings.default_memory);
        let Extras { cpu_millis, memory_bytes, .. } = record.extras;
        let limits = Limits { cpu_millis, memory_bytes, pids: self.settings.pids };
        let spec = Spec { id: record.id.clone(), ..self.spec(source, limits, mounts) };
        Ok(Plan { record, spec, start, claims, pool })
    }

    /// `pooled` holds the limits of a sandbox that came from a pool.
    async fn launch(
        self: &Arc<Self>,
        held: &mut Held,
        spec: &Spec,
        pooled: Option<Limits>,
        mut start: Start,
        claims: &[Claim],
    ) -> Result<(), Error> {
        // Admitted before the policy files are read, so that a reload cannot pass it by.
        self.admit(held)?;
        self.publish(held);
        let grants = self.grants(&held.entry.record())?;
        start.env.extend(grants.placeholders());
        let rules = self.egress.compile(grants).await?;
        self.join_volumes(held, claims).await?;
        let link = match held.link.clone() {
            Some(link) => self.egress.apply(&link, rules).await.map(|()| link)?,
            None => self.boot(spec, rules, &mut held.link).await?,
        };
        if pooled.is_some_and(|limits| limits != spec.limits) {
            self.runtime.set_limits(&spec.id, spec.limits).await?;
        }

        let patience = if start.pre_start.is_some() { HOOK_PATIENCE } else { Duration::MAX };
        let mut starting = Box::pin(start.send(self.reach_execd(&spec.id, &link).await?));
        if let Ok(started) = timeout(patience, &mut starting).await {
            started?;
            return self.set_status(held, running()).await;
        }
        let status = Status::new(State::Pending, "PRE_START", "The preStart hook is running.");
        self.set_status(held, status).await?;
        self.tasks.spawn(self.clone().finish_start(held.entry.clone(), starting));
        Ok(())
    }

    /// The lock is free meanwhile, so the sandbox can be deleted, or its policy changed.
    async fn finish_start(
        self: Arc<Self>,
        entry: Arc<Entry>,
        starting: impl Future<Output = Result<(), Error>>,
    ) {
        let started = tokio::select! {
            () = self.stopping.cancelled() => return,
            () = entry.deleted.cancelled() => return,
            started = starting => started,
        };
        let Some(mut held) = entry.hold().await else { return };
        let settled = match started {
            Ok(()) => self.set_status(&held, running()).await,
            Err(error) => Err(error),
        };
        if let Err(error) = settled {
            let reason = match error {
                Error::Entrypoint(_) => "INVALID_ENTRYPOINT",
                _ => "PRE_START_FAILED",
            };
            let status = Status::new(State::Failed, reason, chain(&error));
            if let Err(error) = self.end(&mut held, |_| status).await {
                tracing::error!(sandbox = held.entry.record().id, "{}", chain(&error));
            }
        }
        self.publish(&held);
    }
}

fn running() -> Status {
    Status::new(State::Running, "STARTED", "The sandbox is running.")
}
