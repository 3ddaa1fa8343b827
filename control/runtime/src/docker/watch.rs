//! Which container each sandbox has, and what became of it. Docker's events say when to look.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use bollard::{
    models::{ContainerState, ContainerStateStatusEnum as Status, EventMessage},
    query_parameters::EventsOptions,
};
use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch::Sender},
    time::sleep,
};

use super::{Daemon, OWNER_LABEL, container::SANDBOX_LABEL};
use crate::model::{Cause, Error, Exit};

const RETRY_INTERVAL: Duration = Duration::from_millis(500);
const KILLED: u8 = 137;
const REMOVED: Exit = Exit { code: None, cause: Cause::Removed };

pub(super) struct Watch {
    daemon: Arc<Daemon>,
    sandboxes: Mutex<HashMap<String, Arc<Tracked>>>,
}

struct Tracked {
    container: String,
    exit: Sender<Option<Exit>>,
    /// Notified when the container may have been paused or unpaused.
    freezer: Notify,
}

impl Watch {
    pub(super) fn new(daemon: Arc<Daemon>) -> Self {
        Self { daemon, sandboxes: Mutex::default() }
    }

    /// Call it before the container starts, so that no event is missed.
    pub(super) fn track(&self, id: &str, container: &str) {
        let tracked = Tracked {
            container: container.to_owned(),
            exit: Sender::new(None),
            freezer: Notify::new(),
        };
        self.sandboxes.lock().insert(id.to_owned(), Arc::new(tracked));
    }

    /// Tracks a container of an earlier process, and returns whether it runs.
    pub(super) async fn adopt(&self, id: &str, container: &str) -> Result<bool, Error> {
        self.track(id, container);
        let state = self.daemon.state(container).await?;
        let never_ran = state.as_ref().is_some_and(|state| state.status == Some(Status::CREATED));
        let exit = if never_ran { Some(Exit::default()) } else { exit_of(state) };
        if let Some(tracked) = self.get(id) {
            tracked.end(exit);
        }
        Ok(exit.is_none())
    }

    pub(super) fn forget(&self, id: &str) {
        if let Some(tracked) = self.sandboxes.lock().remove(id) {
            tracked.end(Some(REMOVED));
        }
    }

    pub(super) fn container(&self, id: &str) -> Option<String> {
        self.get(id).map(|tracked| tracked.container.clone())
    }

    pub(super) async fn wait(&self, id: &str) -> Exit {
        let Some(tracked) = self.get(id) else { return REMOVED };
        let mut exit = tracked.exit.subscribe();
        exit.wait_for(Option::is_some).await.ok().and_then(|exit| *exit).unwrap_or(REMOVED)
    }

    /// An event that nobody waits for is kept for the next call.
    pub(super) async fn freezer_event(&self, id: &str) {
        match self.get(id) {
            Some(tracked) => tracked.freezer.notified().await,
            None => std::future::pending().await,
        }
    }

    /// Follows Docker's events for ever. While Docker is unreachable its containers may still run,
    /// so none is marked as exited.
    pub(super) async fn follow(self: Arc<Self>, owner: String) {
        let mut was_connected = true;
        loop {
            let mut is_connected = false;
            let outcome = self.listen(&owner, &mut is_connected).await;
            if was_connected || is_connected {
                let cause =
                    outcome.map_or_else(|error| error.to_string(), |()| "it hung up".into());
                tracing::warn!("lost Docker's events, and will keep asking for them: {cause}");
            }
            was_connected = false;
            sleep(RETRY_INTERVAL).await;
        }
    }

    /// Looks at every container, and then follows the events from before that look.
    async fn listen(&self, owner: &str, is_connected: &mut bool) -> Result<(), Error> {
        let since = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        self.daemon.api.ping().await.map_err(self.daemon.failed("reach Docker"))?;
        *is_connected = true;
        let all: Vec<_> = self.sandboxes.lock().values().cloned().collect();
        for tracked in all {
            tracked.end(exit_of(self.daemon.state(&tracked.container).await?));
            tracked.freezer.notify_one();
        }

        let filters = HashMap::from([
            ("type".into(), vec!["container".into()]),
            ("event".into(), ["die", "destroy", "pause", "unpause"].map(String::from).into()),
            ("label".into(), vec![format!("{OWNER_LABEL}={owner}")]),
        ]);
        let options =
            EventsOptions { since: Some(since.to_string()), until: None, filters: Some(filters) };
        let mut events = self.daemon.api.events(Some(options));
        while let Some(event) = events.next().await {
            self.note(event.map_err(self.daemon.failed("follow Docker's events"))?).await?;
        }
        Ok(())
    }

    async fn note(&self, event: EventMessage) -> Result<(), Error> {
        let actor = event.actor.unwrap_or_default();
        let attributes = actor.attributes.unwrap_or_default();
        let tracked = attributes.get(SANDBOX_LABEL).and_then(|id| self.get(id));
        let Some(tracked) = tracked.filter(|tracked| {
            actor.id.as_ref() == Some(&tracked.container) && tracked.exit.borrow().is_none()
        }) else {
            return Ok(());
        };
        if matches!(event.action.as_deref(), Some("pause" | "unpause")) {
            tracked.freezer.notify_one();
            return Ok(());
        }
        // A container that runs again was restarted by hand. It has lost its network and its
        // entrypoint, so it counts as exited.
        let code = attributes.get("exitCode").and_then(|code| code.parse().ok());
        let restarted = Exit { code, cause: Cause::Ended };
        tracked.end(exit_of(self.daemon.state(&tracked.container).await?).or(Some(restarted)));
        Ok(())
    }

    fn get(&self, id: &str) -> Option<Arc<Tracked>> {
        self.sandboxes.lock().get(id).cloned()
    }
}

impl Tracked {
    /// Records `exit`, unless an earlier one is recorded.
    fn end(&self, exit: Option<Exit>) {
        self.exit.send_modify(|known| *known = known.or(exit));
    }
}

/// `None` while the container runs, or has yet to start.
fn exit_of(state: Option<ContainerState>) -> Option<Exit> {
    let Some(state) = state else { return Some(REMOVED) };
    let code = state.exit_code.and_then(|code| u8::try_from(code).ok());
    match state.status? {
        Status::REMOVING | Status::DEAD => Some(REMOVED),
        // Docker sets the flag when any process was killed, though the entrypoint lived on.
        Status::EXITED if state.oom_killed == Some(true) && code == Some(KILLED) => {
            Some(Exit { code, cause: Cause::OutOfMemory })
        }
        Status::EXITED => Some(Exit { code, cause: Cause::Ended }),
        _ => None,
    }
}
