//! A secret that may change: its source, its current value, and the renewal of that value.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant, SystemTime},
};

use arc_swap::ArcSwapOption;
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use sandgate_policies::{OAuth2, SecretSource};

use super::{
    Secret, oauth,
    sigv4::{self, Session},
    source::{self, Stamp},
};
use crate::outside::Outside;

/// A sandbox can ask as often as it likes, but a source that fails is left alone this long.
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const VALUES_REMEMBERED: usize = 8;

pub struct Credential {
    name: String,
    origin: Origin,
    current: ArcSwapOption<Value>,
    /// Newest first. An origin may still echo an older one.
    history: Mutex<VecDeque<Secret>>,
    /// Rises with each new value, which is how scrubbers know to catch up.
    version: AtomicU64,
    /// Held while the source is asked, so that it is asked once for all who wait.
    last_failure: tokio::sync::Mutex<Option<(Instant, String)>>,
}

pub(super) enum Origin {
    Fixed(Secret),
    Text(SecretSource),
    /// The source gives the JSON of an AWS session.
    AwsSession(SecretSource),
    /// The inner credential is the client secret.
    OAuth2(OAuth2, Arc<Credential>),
}

pub(super) struct Value {
    pub secret: Secret,
    pub session: Option<Session>,
    /// When to start renewing it, and when to stop sending it.
    term: Option<(SystemTime, SystemTime)>,
    stamp: Option<Stamp>,
}

#[derive(Debug, thiserror::Error)]
#[error("secret {name:?} is not available: {cause}")]
pub(crate) struct Unavailable {
    pub(super) name: String,
    pub(super) cause: String,
}

impl Credential {
    pub fn fixed(name: &str, secret: Secret) -> Arc<Self> {
        Self::new(name, Origin::Fixed(secret))
    }

    pub(super) fn new(name: &str, origin: Origin) -> Arc<Self> {
        let (current, history, version, last_failure) = Default::default();
        let credential =
            Self { name: name.to_owned(), origin, current, history, version, last_failure };
        // What can be known now is scrubbed from the first reply on. A failure shows at first use.
        let _ = credential.read_at_once();
        Arc::new(credential)
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    /// Whether the two are one credential, perhaps before and after a rotation. The vault API and
    /// the policy files each have their own names.
    pub(crate) fn is_version_of(&self, other: &Self) -> bool {
        let is_from_api = |credential: &Self| matches!(credential.origin, Origin::Fixed(_));
        self.name == other.name && is_from_api(self) == is_from_api(other)
    }

    pub(super) fn version(&self) -> u64 {
        self.version.load(Ordering::Acquire)
    }

    pub(super) fn known_values(&self) -> Vec<Secret> {
        self.history.lock().iter().cloned().collect()
    }

    /// A value that has not lapsed.
    pub(super) async fn value(
        self: &Arc<Self>,
        outside: &Arc<Outside>,
    ) -> Result<Arc<Value>, Unavailable> {
        if let Some(value) = self.current.load_full().filter(|value| self.is_good(value)) {
            if value.is_due()
                && self.last_failure.try_lock().is_ok_and(|failure| recent(&failure).is_none())
            {
                tokio::spawn(self.clone().renew(outside.clone()));
            }
            return Ok(value);
        }
        let renewed = match self.read_at_once() {
            Some(read) => read,
            // In a task of its own, so that a client that hangs up cannot cut it short.
            None => tokio::spawn(self.clone().renew(outside.clone()))
                .await
                .unwrap_or_else(|error| Err(error.to_string())),
        };
        renewed.map_err(|cause| Unavailable { name: self.name.clone(), cause })
    }

    fn is_good(&self, value: &Value) -> bool {
        let unchanged = match self.origin.source() {
            Some(SecretSource::File(path)) => {
                value.stamp.is_some() && value.stamp == source::stamp(path)
            }
            _ => true,
        };
        unchanged && value.term.is_none_or(|(_, lapses)| SystemTime::now() < lapses)
    }

    /// `None` for a source that has to be waited for.
    fn read_at_once(&self) -> Option<Result<Arc<Value>, String>> {
        let read = match (&self.origin, self.origin.source()) {
            (Origin::Fixed(secret), _) => Ok((secret.clone(), None)),
            (_, Some(SecretSource::Env(variable))) => {
                source::env(variable).map(|secret| (secret, None))
            }
            (_, Some(SecretSource::File(path))) => source::file(path),
            _ => return None,
        };
        Some(read.and_then(|(text, stamp)| self.accept(text, None, stamp)))
    }

    fn renew(
        self: Arc<Self>,
        outside: Arc<Outside>,
    ) -> BoxFuture<'static, Result<Arc<Value>, String>> {
        async move {
            let mut last_failure = self.last_failure.lock().await;
            if let Some(value) =
                self.current.load_full().filter(|value| self.is_good(value) && !value.is_due())
            {
                return Ok(value);
            }
            if let Some(cause) = recent(&last_failure) {
                return Err(cause.clone());
            }
            let renewed = self.fetch(&outside).await;
            *last_failure = renewed.as_ref().err().map(|cause| (Instant::now(), cause.clone()));
            renewed
                .inspect_err(|cause| tracing::warn!("cannot renew secret {:?}: {cause}", self.name))
        }
        .boxed()
    }

    async fn fetch(&self, outside: &Arc<Outside>) -> Result<Arc<Value>, String> {
        let (text, lifetime) = match (&self.origin, self.origin.source()) {
            (Origin::OAuth2(client, secret), _) => {
                let secret =
                    secret.value(outside).await.map_err(|unavailable| unavailable.cause)?;
                oauth::request_token(client, &secret.secret, outside).await?
            }
            (_, Some(SecretSource::Command { argv, dir, lifetime })) => {
                (source::command(argv, dir).await?, *lifetime)
            }
            _ => return self.read_at_once().unwrap_or(Err("it has no source".into())),
        };
        self.accept(text, Some(lifetime), None)
    }

    fn accept(
        &self,
        text: Secret,
        lifetime: Option<Duration>,
        stamp: Option<Stamp>,
    ) -> Result<Arc<Value>, String> {
        let (secret, session) = match self.origin {
            Origin::AwsSession(_) => {
                sigv4::read_session(&text).map(|(secret, session)| (secret, Some(session)))?
            }
            _ => (text, None),
        };
        if !secret.is_one_line() {
            return Err("its value has a line break or a control character".into());
        }
        let now = SystemTime::now();
        let lapses = [
            lifetime.map(|lifetime| now + lifetime),
            session.as_ref().and_then(|session| session.expires),
        ];
        let term = lapses.into_iter().flatten().min().map(|lapses| {
            let left = lapses.duration_since(now).map_err(|_| "its value has expired")?;
            Ok::<_, String>((now + left.mul_f32(0.75), lapses))
        });
        let value = Arc::new(Value { secret, session, term: term.transpose()?, stamp });

        // Remembered before it can be sent, so that no echo of it goes unmasked.
        let mut history = self.history.lock();
        for secret in [&value.secret]
            .into_iter()
            .chain(value.session.iter().flat_map(|session| &session.token))
        {
            if !history.contains(secret) {
                history.push_front(secret.clone());
                history.truncate(VALUES_REMEMBERED);
                self.version.fetch_add(1, Ordering::Release);
            }
        }
        self.current.store(Some(value.clone()));
        Ok(value)
    }
}

impl Origin {
    fn source(&self) -> Option<&SecretSource> {
        match self {
            Self::Text(source) | Self::AwsSession(source) => Some(source),
            Self::Fixed(_) | Self::OAuth2(..) => None,
        }
    }
}

impl Value {
    fn is_due(&self) -> bool {
        self.term.is_some_and(|(due, _)| SystemTime::now() >= due)
    }
}

fn recent(failure: &Option<(Instant, String)>) -> Option<&String> {
    failure.as_ref().filter(|(when, _)| when.elapsed() < RETRY_PAUSE).map(|(_, cause)| cause)
}
