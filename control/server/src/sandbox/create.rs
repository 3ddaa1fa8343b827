//! Creating a sandbox: its policy is enforced first, then it is started, then it is stored.
//!
//! Every sandbox begins with only execd in it, which runs nothing until it is told the entrypoint.
//! A cold sandbox is booted to that point here, and a warm one was booted beforehand.
//!
//! The record is written last. A crash before that leaves a sandbox with no record, which the next
//! start removes. Only a sandbox with a temporary volume stores a provisional record sooner.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use sandgate_runtime::{Caller, Limits, Source, Spec};
use tokio::time::timeout;
use tracing::Instrument;

use super::{
    Lifecycle, operation_span,
    registry::{Entry, Locked},
};
use crate::{
    error::{Error, chain},
    model::{
        create_spec::{CreateSpec, ProcessSpec, SandboxSource, VolumeClaim},
        record::{Record, State, Status},
    },
    node::start_entrypoint,
    pools::Pool,
};

/// A `preStart` hook that runs for longer is left to finish after the API has answered.
const PRE_START_WAIT: Duration = Duration::from_secs(2);

/// The status reason of a record that is stored only so that a crash cannot orphan a temporary volume.
const PROVISIONAL: &str = "MAKING_VOLUMES";

impl Lifecycle {
    /// Returns once the policy is in force and the entrypoint, or a slow `preStart` hook, runs.
    pub(crate) async fn create(
        self: &Arc<Self>,
        request: CreateSpec,
    ) -> Result<Arc<Record>, Error> {
        let started = Instant::now();
        let CreateSpec { mut record, basis, start, mounts, claims } = request;
        let (source, pool) = self.resolve(&mut record, basis).await?;
        // Admission checks this again. Doing it now keeps a refusal from using up a warm sandbox.
        self.sandboxes.check_room(&record, &self.config)?;

        let mut attachment = None;
        let mut warm_limits = None;
        // A warm sandbox has its disk already, of the usual size.
        if let Some(pool) = pool.filter(|_| record.disk_bytes.is_none())
            && let Some(warm) = pool.claim()
        {
            record.id = warm.id;
            attachment = Some(warm.attachment);
            warm_limits = Some(pool.settings.limits);
        }
        // Nothing is awaited between the claim and the spawn, so a warm sandbox cannot be lost.
        let limits = Limits {
            cpu_millis: record.cpu_millis,
            memory_bytes: record.memory_bytes,
            pids: self.config.settings.pids,
        };
        let spec = self.node.spec(record.id.clone(), source, limits, mounts);
        let spec = Spec { disk_bytes: record.disk_bytes, ..spec };
        let this = self.clone();
        self.run_to_completion(operation_span("create", &record.id), async move {
            let locked = Locked::new(record, attachment);
            this.launch_or_roll_back(locked, &spec, warm_limits, start, &claims, started).await
        })
        .await
    }

    /// `warm_limits` are the limits that a warm sandbox was booted with.
    pub(super) async fn launch_or_roll_back(
        self: &Arc<Self>,
        mut locked: Locked,
        spec: &Spec,
        warm_limits: Option<Limits>,
        start: ProcessSpec,
        claims: &[VolumeClaim],
        started: Instant,
    ) -> Result<Arc<Record>, Error> {
        if let Err(error) = self.launch(&mut locked, spec, warm_limits, start, claims).await {
            tracing::debug!("launch failed, rolling back");
            let record = locked.record();
            let mut undone = self.node.free(&record.id, &mut locked.attachment).await;
            self.volumes.release(&record).await;
            if undone.is_ok() && is_provisional(&record) {
                undone = self.records.delete(&record.id).await;
            }
            if let Err(error) = undone {
                let cause = chain(&error);
                tracing::error!(sandbox = spec.id, "cannot clean up until the next start: {cause}");
            }
            self.unregister(&locked);
            return Err(error);
        }
        self.volumes.confirm(&locked.record()).await;
        self.publish(&locked);
        self.supervise(locked.entry.clone());
        self.metrics.create_seconds.observe(started.elapsed().as_secs_f64());
        tracing::info!(sandbox = spec.id, "created");
        Ok(locked.record())
    }

    /// Looks up the snapshot or the pool, and completes the record's image, policy and limits.
    async fn resolve(
        &self,
        record: &mut Record,
        basis: SandboxSource,
    ) -> Result<(Source, Option<Arc<Pool>>), Error> {
        record.runtime = Some(self.node.runtime.name().into());
        let resolved = match basis {
            SandboxSource::Image(reference, credentials) => {
                self.config.resolve_policy(record, None)?;
                let is_tenant = record.tenant.is_some();
                let caller = Caller::Api { node: self.node.egress.node(), is_tenant };
                (Source::Image { reference, credentials, caller }, None)
            }
            SandboxSource::Snapshot { id, has_limits } => {
                let snapshot = self.snapshots.get_ready(&id, record.tenant.as_deref()).await?;
                match &snapshot.source {
                    Some(source) => {
                        record.default_limits(source.cpu_millis, source.memory_bytes);
                        record.disk_bytes = record.disk_bytes.or(source.disk_bytes);
                    }
                    None if has_limits => {}
                    None => return Err(Error::SnapshotWithoutLimits),
                }
                self.config.resolve_policy(record, snapshot.source.as_ref())?;
                record.image.clone_from(&snapshot.image);
                record.snapshot = Some(id.clone());
                (Source::Snapshot(id), None)
            }
            SandboxSource::Pool { name, image } => {
                self.config.resolve_policy(record, None)?;
                let pool =
                    self.pools.get(&name, image.as_deref(), self.config.tenant_of(record))?;
                let limits = pool.settings.limits;
                record.default_limits(limits.cpu_millis, limits.memory_bytes);
                record.image.clone_from(&pool.settings.image);
                record.pool = Some(name);
                (pool.source(), Some(pool))
            }
        };
        record.default_limits(None, self.config.settings.default_memory);
        Ok(resolved)
    }

    async fn launch(
        self: &Arc<Self>,
        locked: &mut Locked,
        spec: &Spec,
        warm_limits: Option<Limits>,
        mut start: ProcessSpec,
        claims: &[VolumeClaim],
    ) -> Result<(), Error> {
        // Register the sandbox before the policy files are read, so that a reload cannot miss it.
        self.sandboxes.admit(&locked.entry, &self.config)?;
        super::label_flows(&self.flows, &locked.record());
        self.publish(locked);
        let grants = self.config.grants(&locked.record(), &self.vault_key)?;
        super::policy_file::add_placeholders(locked, &mut start.env, &grants);
        let rules = self.node.egress.compile(grants).await?;
        self.charge_source(locked, &spec.source).await?;
        for claim in claims {
            self.acquire_volume(locked, claim).await?;
        }
        let attachment = match locked.attachment.clone() {
            Some(warm) => self.node.egress.apply(&warm, rules).await.map(|()| warm)?,
            None => self.node.boot(spec, rules, &mut locked.attachment).await?,
        };
        tracing::debug!(warm = warm_limits.is_some(), "policy in force");
        if warm_limits.is_some_and(|limits| limits != spec.limits) {
            self.node.runtime.set_limits(&spec.id, spec.limits).await?;
        }

        let wait = if start.pre_start.is_some() { PRE_START_WAIT } else { Duration::MAX };
        let execd = self.node.connect_to_execd(&spec.id, &attachment).await?;
        let mut starting = Box::pin(start_entrypoint(execd, start));
        if let Ok(started) = timeout(wait, &mut starting).await {
            started?;
            return self.set_status(locked, running()).await;
        }
        let status = Status::new(State::Pending, "PRE_START", "The preStart hook is running.");
        self.set_status(locked, status).await?;
        let finish = self.clone().finish_start(locked.entry.clone(), starting);
        self.spawn_change(finish.in_current_span()).await;
        Ok(())
    }

    async fn acquire_volume(&self, locked: &Locked, claim: &VolumeClaim) -> Result<(), Error> {
        let note = |is_temporary| async move {
            locked.entry.record.send_modify(|record| {
                Arc::make_mut(record).volumes.insert(claim.name.clone(), is_temporary);
            });
            if !is_temporary {
                return Ok(());
            }
            let status = Status::new(State::Pending, PROVISIONAL, "The sandbox is starting.");
            self.set_status(locked, status).await
        };
        let record = locked.record();
        let account = self.storage_account(&record).await?;
        let room = account.as_ref().map(|(account, _)| account.room_for_volume()).transpose();
        self.volumes.acquire(&record.id, claim, room, note).await
    }

    /// Waits for a slow `preStart` hook without the lock, so that the sandbox can be deleted, or its
    /// policy changed, meanwhile.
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
        let Some(mut locked) = entry.lock().await else { return };
        let stored = match started {
            Ok(()) => self.set_status(&locked, running()).await,
            Err(error) => Err(error),
        };
        if let Err(error) = stored {
            let reason = match error {
                Error::Entrypoint(_) => "INVALID_ENTRYPOINT",
                _ => "PRE_START_FAILED",
            };
            let status = Status::new(State::Failed, reason, chain(&error));
            if let Err(error) = self.terminate(&mut locked, |_| status).await {
                tracing::error!(sandbox = locked.record().id, "{}", chain(&error));
            }
        }
        self.publish(&locked);
    }
}

/// Whether the record is of a create that never finished, so that no caller knows of the sandbox.
pub(super) fn is_provisional(record: &Record) -> bool {
    record.status.reason == PROVISIONAL
}

fn running() -> Status {
    Status::new(State::Running, "STARTED", "The sandbox is running.")
}
