//! Status conditions that change only when what they say does.

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::Timestamp,
};

/// Whether something holds, with a reason of one word and a message.
pub(super) struct ConditionValue {
    holds: bool,
    reason: String,
    message: String,
}

impl ConditionValue {
    pub(super) fn yes(reason: &str, message: impl ToString) -> Self {
        Self { holds: true, reason: reason.to_owned(), message: message.to_string() }
    }

    pub(super) fn no(reason: &str, message: impl ToString) -> Self {
        Self { holds: false, ..Self::yes(reason, message) }
    }

    pub(super) fn into_condition(
        self,
        kind: &str,
        generation: i64,
        before: &[Condition],
        now: Timestamp,
    ) -> Condition {
        let status = if self.holds { "True" } else { "False" };
        let same = before.iter().find(|old| old.type_ == kind && old.status == status);
        Condition {
            type_: kind.to_owned(),
            status: status.to_owned(),
            reason: self.reason,
            message: self.message,
            observed_generation: Some(generation),
            last_transition_time: same.map_or(Time(now), |old| old.last_transition_time.clone()),
        }
    }
}
