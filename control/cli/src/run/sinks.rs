//! The configuration's `[flows] file` and `webhook`, which get a run's verdicts as they do a server's.

use std::{
    io::{self, Write},
    path::Path,
    sync::Arc,
    time::Duration,
};

use sandgate_egress::{
    FlowSink,
    flowlog::{FlowLog, Loss},
};
use tokio::time::timeout;

use crate::config::Config;

/// How long the end of a run waits for the webhook.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Sinks(Option<Arc<FlowLog>>);

impl Sinks {
    /// `database` is a path for the run's own flow log, through which the entries pass.
    pub(super) fn open(config: &Config, database: &Path) -> anyhow::Result<Self> {
        let flows = &config.flows;
        let is_wanted = flows.enabled && (flows.file.is_some() || flows.webhook.is_some());
        Ok(Self(is_wanted.then(|| FlowLog::open(database, flows, &config.egress)).transpose()?))
    }

    /// A sink that feeds these and `other`.
    pub(super) fn with(&self, other: Arc<impl FlowSink>) -> Arc<dyn FlowSink> {
        match &self.0 {
            Some(log) => Arc::new((other, log.clone())),
            None => other,
        }
    }

    pub(super) async fn close(self) {
        let Some(log) = self.0 else { return };
        let is_late = timeout(DELIVERY_TIMEOUT, log.close()).await.is_err();
        if is_late || [Loss::Quota, Loss::File, Loss::Webhook].iter().any(|&it| log.lost(it) > 0) {
            let _ =
                writeln!(io::stderr(), "sandgate: [flows] file or webhook missed some verdicts");
        }
    }
}
