//! Holds a connection or a request while its verdict is `ask`. This comes before the proxy resolves
//! or connects, so nothing of the flow has left the node.

use std::{future::pending, io, pin::pin, sync::Arc, time::Duration};

use jiff::Timestamp;
use sandgate_policies::{Approval, Asker, Decision, Policy, Protocol, Subject, Verdict};
use tokio::{
    io::Interest,
    net::TcpStream,
    time::{sleep, timeout},
};
use tracing::debug;

use super::{
    flow::{Downstream, ProxyFlow, report_if_cancelled},
    recorder::FlowError,
};
use crate::{
    approvals::{Question, Reply, State, Ticket},
    socket::duplicate,
};

const OVER_QUOTA: &str = "quota: held_requests";
const GAVE_UP: &str = "the connection was closed before anyone answered";
const UPGRADED: &str = "the server was upgraded before anyone answered; try again";
/// No one could read more, and the API, the webhook and the database would all have to carry it.
const MAX_READINGS: usize = 256;
const MAX_SUBJECT_BYTES: usize = 64 << 10;
/// A half-close and a close look the same. A client that closes within this time has only finished
/// sending, as `nc` does, and one that closes later has given up.
const HALF_CLOSE_WINDOW: Duration = Duration::from_millis(50);

/// What a policy asks about a flow.
struct Ask {
    subject: Subject,
    rule: String,
    guardrail: bool,
}

impl Downstream {
    /// Whether a client that stays silent at a stand-in address is to be taken for plain TCP, which
    /// an approval could open. Port 80 is left out, since browsers connect to it ahead of time.
    pub(super) fn asks_for_any_protocol(&self) -> bool {
        let policy = self.sandbox.policy.load();
        let name = self.sandbox.name_behind(self.original.ip());
        self.original.port() != 80
            && name.as_ref().is_some_and(|name| policy.resolve(name).asks())
            && !self.flow(name.as_ref(), Protocol::Tcp).decide(&policy, self.original).denies()
    }
}

impl ProxyFlow<'_> {
    /// Waits until the flow no longer asks. Returns its approval if that is for once: pass it to
    /// [`Self::approved`].
    ///
    /// `client` is watched for giving up. An HTTP/2 stream needs none, since its task is cancelled.
    pub(super) async fn hold(
        &self,
        client: Option<&TcpStream>,
    ) -> Result<Option<Arc<Approval>>, FlowError> {
        let Downstream { sandbox, original, .. } = self.downstream;
        let asks = |policy: &Policy| policy.may_ask() && self.decide(policy, *original).asks();
        if !asks(&sandbox.policy.load()) {
            return Ok(None);
        }
        let Ok(_permit) = sandbox.limits.held_requests.try_acquire() else {
            return Err(self.deny(*original, Verdict::deny(OVER_QUOTA)));
        };
        let wait = Box::pin(self.wait_for_answer(client));
        let once =
            report_if_cancelled(wait, |_| self.deny(*original, Verdict::deny(GAVE_UP))).await?;
        if let Some((once, time)) = once.as_ref().and_then(|once| Some((once, once.expires_at?))) {
            sandbox.expire_at(time, Arc::downgrade(once));
        }
        Ok(once)
    }

    /// Whether an inspected connection is opened undecided, and with no lookup, so that the approver
    /// is asked about each request and not also about the connection.
    pub(super) fn asks_by_request(&self) -> bool {
        let policy = self.downstream.sandbox.policy.load();
        if !policy.may_ask() {
            return false;
        }
        let verdict = self.decide(&policy, self.downstream.original);
        let lookup_asks = || self.host.is_some_and(|host| policy.resolve(host).asks());
        verdict.asks() || verdict.allowed && lookup_asks()
    }

    async fn wait_for_answer(
        &self,
        client: Option<&TcpStream>,
    ) -> Result<Option<Arc<Approval>>, FlowError> {
        let Downstream { sandbox, original, .. } = self.downstream;
        let deny = |cause: &str| self.deny(*original, Verdict::deny(cause));
        let mut closed = pin!(closed(client));
        let has_half_closed = client.is_some()
            && self.protocol != Protocol::Tls
            && timeout(HALF_CLOSE_WINDOW, &mut closed).await.is_ok();
        let max_wait = sandbox.questions.timeout;
        let deadline = Timestamp::now().saturating_add(max_wait).unwrap_or(Timestamp::MAX);
        let mut expired = pin!(sleep(max_wait));
        let mut policy_changes = sandbox.policy_changes.subscribe();
        let mut ticket: Option<Ticket> = None;
        let mut once: Option<Arc<Approval>> = None;
        loop {
            let policy = sandbox.policy.load_full();
            let flow = self.approved(once.as_ref());
            let Some(ask) = flow.ask(&policy) else {
                let outcome = flow.deny_unless_allowed(&policy, *original);
                if let Some(mut ticket) = ticket {
                    ticket.close(if outcome.is_ok() { State::Allowed } else { State::Denied });
                }
                return outcome.map(|()| once);
            };
            drop(policy);
            if let Some(excess) = ask.excess() {
                return Err(deny(&format!("{}: {excess}", ask.rule)));
            }
            let mut held = match ticket.take().filter(|held| ask.is(&held.question)) {
                Some(held) => held,
                None => {
                    let Ask { subject, rule, guardrail } = ask;
                    let question = Question::new(&sandbox.id, subject, &rule, guardrail, deadline);
                    debug!(id = question.id, rule, "held");
                    sandbox.questions.raise(question)
                }
            };
            let reply = tokio::select! {
                biased;
                reply = held.reply() => reply,
                _ = policy_changes.changed() => {
                    ticket = Some(held);
                    continue;
                }
                () = &mut closed, if !has_half_closed => {
                    return Err(deny(&format!("{}: {GAVE_UP}", held.question.rule)));
                }
                () = sandbox.draining.cancelled() => {
                    return Err(deny(&format!("{}: {UPGRADED}", held.question.rule)));
                }
                () = &mut expired => {
                    let cause = silence(&held, max_wait);
                    Some(held.close(State::TimedOut).ok_or_else(|| deny(&cause))?)
                }
            };
            match reply {
                Some(Reply::Once(answer)) if answer.decision == Decision::Deny => {
                    return Err(deny(&answer.rule));
                }
                Some(Reply::Once(answer)) => once = Some(answer),
                Some(Reply::Lasting) | None => {}
            }
        }
    }

    /// `None` if the flow is allowed or denied.
    fn ask(&self, policy: &Policy) -> Option<Ask> {
        let Downstream { sandbox, original, .. } = self.downstream;
        if !self.decide(policy, *original).asks() {
            return None;
        }
        // An approval for once is replaced by the next, so that has to cover all that asks.
        let target = self.approved(None).target(*original);
        let mut readings: Vec<_> =
            self.request.into_iter().flat_map(|head| head.readings()).map(Some).collect();
        if readings.is_empty() {
            readings.push(None);
        }
        let mut ask: Option<Ask> = None;
        for reading in readings {
            let verdict = sandbox.decide(policy, &target, reading);
            if !verdict.asks() {
                continue;
            }
            let subject = sandbox.subject(policy, &target, reading);
            let guardrail = verdict.asker == Some(Asker::Guardrail);
            match &mut ask {
                Some(ask) => ask.add(subject, verdict.rule, guardrail),
                None => ask = Some(Ask { subject, rule: verdict.rule.to_owned(), guardrail }),
            }
            if ask.as_ref().is_some_and(|ask| ask.subject.requests.len() > MAX_READINGS) {
                break;
            }
        }
        ask
    }
}

impl Ask {
    /// Adds another reading of the same request. A guardrail's rule is the one to name.
    fn add(&mut self, subject: Subject, rule: &str, guardrail: bool) {
        let requests = &mut self.subject.requests;
        for reading in subject.requests {
            if requests.len() <= MAX_READINGS && !requests.contains(&reading) {
                requests.push(reading);
            }
        }
        if guardrail && !self.guardrail {
            (self.rule, self.guardrail) = (rule.to_owned(), true);
        }
    }

    /// Whether an answer to `question` would do. A rule's name may change with any edit of its file.
    fn is(&self, question: &Question) -> bool {
        self.subject == question.subject && self.guardrail == question.guardrail
    }

    /// Why the request is too large to ask about.
    fn excess(&self) -> Option<String> {
        let subject = &self.subject;
        (subject.requests.len() > MAX_READINGS || subject.to_string().len() > MAX_SUBJECT_BYTES)
            .then(|| {
                let size = MAX_SUBJECT_BYTES >> 10;
                format!("one question may list {MAX_READINGS} operations, of {size} KiB in all")
            })
    }
}

/// The cause of a denial for which no answer came.
fn silence(held: &Ticket, waited: Duration) -> String {
    let rule = &held.question.rule;
    let waited = humantime::format_duration(waited);
    let failure = held.webhook_failure().map(|failure| format!("; the webhook failed: {failure}"));
    format!("{rule}: timed out, with no approval in {waited}{}", failure.unwrap_or_default())
}

/// Resolves when the client has closed or reset its side, even if it has left bytes unread.
async fn closed(client: Option<&TcpStream>) {
    // Readiness is cleared below, so it must be that of a duplicate and not the reader's.
    let Some(Ok(socket)) = client.map(duplicate) else { return pending().await };
    let is_open = |ready: tokio::io::Ready| !ready.is_read_closed() && !ready.is_error();
    while socket.ready(Interest::READABLE | Interest::ERROR).await.is_ok_and(is_open) {
        let _ =
            socket.try_io(Interest::READABLE, || Err::<(), _>(io::ErrorKind::WouldBlock.into()));
    }
}
