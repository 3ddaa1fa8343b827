//! The messages of a handover.

use std::ops::RangeInclusive;

use sandgate_gateway::Access;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::RootSocket;
use crate::{model::record::Record, policy_files::FileCopy};

pub(crate) const SOCKET: RootSocket = RootSocket("handover.sock");

#[derive(Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub(crate) enum Request {
    /// Answered with a `Result` of [`Begun`] or a cause.
    Begin,
    ReleaseEdge,
    Drain {
        /// From `Egress::address_settings`.
        address_settings: String,
    },
    /// The sender has told all that changed with its start, and serves.
    Ready {
        /// A digest of each key that admits a client.
        keys: Vec<String>,
    },
    /// Answered with [`Open`].
    Open,
    Changed {
        sandbox: String,
        /// Its [`Terms`]. With null, or any that cannot be read, it loses every connection.
        terms: Value,
    },
}

/// Its descriptors are the lock, the sender's pidfd and the listeners. A channel and a pidfd follow
/// for each still earlier process that is draining.
#[derive(Serialize, Deserialize)]
pub(crate) struct Begun {
    pub listeners: usize,
}

/// The sandboxes that have connections to a draining process.
#[derive(Serialize, Deserialize)]
pub(crate) struct Open {
    pub sandboxes: Vec<String>,
    /// Those with an exchange open through its gateway, which are therefore not idle.
    pub in_use: Vec<String>,
}

/// All that decides a sandbox's connections. A draining process reads no file for it, since the
/// configuration may have changed to one that only the new release understands.
#[derive(Serialize, Deserialize)]
pub(crate) struct Terms {
    pub record: Record,
    /// `None` if the sandbox is denied everything.
    pub files: Option<Vec<FileCopy>>,
    /// The endpoints of the header resolvers that it may use.
    pub resolvers: Vec<String>,
    pub access: Access,
    pub ports: Option<Vec<RangeInclusive<u16>>>,
}
