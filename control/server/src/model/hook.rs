//! Hooks: commands that run in a sandbox before its entrypoint, or on a schedule.

use std::time::Duration;

use croner::{
    Cron,
    parser::{CronParser, Seconds, Year},
};
use jiff::{Timestamp, tz::TimeZone};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

const MAX_PRE_START_SECONDS: u32 = 3 * 60 * 60;
const MAX_PERIODIC_SECONDS: u32 = 300;

#[derive(Debug, Clone, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Hook {
    /// Run as it stands, with no shell.
    #[schema(min_items = 1)]
    pub command: Vec<String>,
    #[serde(default = "default_timeout")]
    #[schema(minimum = 1, maximum = 10800)]
    pub timeout_seconds: u32,
}

/// This is a stored format.
#[derive(Debug, Clone, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Periodic {
    pub name: String,
    /// Five cron fields in UTC, a descriptor such as `@hourly`, or `@every 30s`.
    #[schema(example = "@every 30s")]
    pub schedule: String,
    #[schema(min_items = 1)]
    pub command: Vec<String>,
    #[serde(default = "default_timeout")]
    #[schema(minimum = 1, maximum = 300)]
    pub timeout_seconds: u32,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum HookError {
    #[error("command must name a program")]
    NoProgram,
    #[error("command must have no NUL character")]
    Nul,
    #[error("timeoutSeconds must be from 1 to {0}")]
    Timeout(u32),
    #[error("name must have 1 to 128 characters")]
    Name,
    #[error("schedule: it must be ASCII, and have at most 256 characters")]
    ScheduleText,
    #[error("schedule: {0}")]
    Cron(croner::errors::CronError),
    #[error("schedule: @every takes a whole number of seconds, as in 30s or 1h30m")]
    Interval,
    #[error("schedule: no such time will come")]
    NeverDue,
}

pub(crate) enum Schedule {
    Every(Duration),
    Cron(Box<Cron>),
}

impl Hook {
    pub(crate) fn check(&self) -> Result<(), HookError> {
        self.check_within(MAX_PRE_START_SECONDS)
    }

    fn check_within(&self, max_seconds: u32) -> Result<(), HookError> {
        if self.command.first().is_none_or(String::is_empty) {
            return Err(HookError::NoProgram);
        }
        if self.command.iter().any(|word| word.contains('\0')) {
            return Err(HookError::Nul);
        }
        if !(1..=max_seconds).contains(&self.timeout_seconds) {
            return Err(HookError::Timeout(max_seconds));
        }
        Ok(())
    }
}

impl Periodic {
    pub(crate) fn check(&self) -> Result<(), HookError> {
        if self.name.trim().is_empty() || self.name.len() > 128 {
            return Err(HookError::Name);
        }
        self.hook().check_within(MAX_PERIODIC_SECONDS)?;
        let next = Schedule::parse(&self.schedule)?.after(Timestamp::now());
        next.map(drop).ok_or(HookError::NeverDue)
    }

    pub(crate) fn hook(&self) -> Hook {
        Hook { command: self.command.clone(), timeout_seconds: self.timeout_seconds }
    }
}

impl Schedule {
    pub(crate) fn parse(text: &str) -> Result<Self, HookError> {
        if text.len() > 256 || !text.is_ascii() {
            return Err(HookError::ScheduleText);
        }
        let Some(interval) = text.trim().strip_prefix("@every ") else {
            let parser = CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed);
            let text = if text.trim() == "@midnight" { "@daily" } else { text };
            let cron = parser.build().parse(text).map_err(HookError::Cron)?;
            return Ok(Self::Cron(Box::new(cron)));
        };
        match humantime::parse_duration(interval.trim()) {
            Ok(every) if every.as_secs() > 0 && every.subsec_nanos() == 0 => Ok(Self::Every(every)),
            _ => Err(HookError::Interval),
        }
    }

    pub(crate) fn after(&self, time: Timestamp) -> Option<Timestamp> {
        match self {
            Self::Every(interval) => time.checked_add(*interval).ok(),
            Self::Cron(cron) => {
                let next = cron.find_next_occurrence(&time.to_zoned_datetime(TimeZone::UTC), false);
                next.ok().map(|next| next.timestamp())
            }
        }
    }
}

fn default_timeout() -> u32 {
    60
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn schedules_give_their_next_time_in_utc() {
        let now = "2027-01-01T10:20:30.5Z".parse().unwrap();
        for (schedule, next) in [
            ("@every 1m30s", "2027-01-01T10:22:00.5Z"),
            ("*/15 * * * *", "2027-01-01T10:30:00Z"),
            ("@hourly", "2027-01-01T11:00:00Z"),
            ("@midnight", "2027-01-02T00:00:00Z"),
            ("0 9 * * mon", "2027-01-04T09:00:00Z"),
        ] {
            assert_eq!(
                Schedule::parse(schedule).unwrap().after(now),
                next.parse().ok(),
                "{schedule}"
            );
        }
    }

    #[test]
    fn other_schedules_are_refused() {
        for text in ["", "* * * * * *", "61 * * * *", "@every 0s", "@every 1500ms", "@every", "é"]
        {
            assert!(Schedule::parse(text).is_err(), "{text:?}");
        }
    }
}
