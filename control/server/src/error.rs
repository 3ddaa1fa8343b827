//! Why a change to a sandbox or a snapshot was not made.

use sandgate_egress::{AuthorityError, Unenforceable, approvals::AnswerError};
use sandgate_policies::Invalid;

use crate::{
    model::group::GroupError,
    store::StoreError,
    vault::{SealError, VaultError},
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no sandbox {0:?}")]
    NotFound(String),
    #[error("the sandbox is not running")]
    NotRunning,
    #[error("the sandbox is not paused")]
    NotPaused,
    #[error("the sandbox was created without a timeout, so it does not expire")]
    NoExpiry,
    #[error("metadata may have {0} keys")]
    TooMuchMetadata(usize),
    #[error("there is no snapshot {0:?}")]
    UnknownSnapshot(String),
    #[error("the snapshot {0}")]
    SnapshotUnusable(String),
    #[error(
        "the snapshot's policy cannot be applied, because {0}; give networkPolicy or \
         extensions[\"sandgate.policy\"]"
    )]
    SnapshotPolicy(String),
    #[error("resourceLimits is required: this snapshot is older than the recording of limits")]
    SnapshotWithoutLimits,
    #[error("platform.arch: the sandbox's node is not {0}")]
    OtherArchitecture(String),
    #[error("there is no pool named {0:?}")]
    UnknownPool(String),
    #[error("image.uri: the pool {pool:?} runs {image:?}; name that image, or none")]
    OtherImage { pool: String, image: String },
    #[error("there is no volume {0:?}, and createIfNotExists is false")]
    UnknownVolume(String),
    #[error("there is no such volume: {0:?}")]
    NoSuchVolume(String),
    #[error("the volume is mounted; first delete the sandboxes {0}")]
    VolumeInUse(String),
    #[error("the tenant's quota {0}")]
    Quota(String),
    #[error("there is no policy file named {0:?}")]
    UnknownPolicy(String),
    #[error("{file}.toml is not among the policies of the sandbox's tenant, {tenant}")]
    UnlistedPolicy { file: String, tenant: String },
    #[error(
        "nothing was changed: the file gives sandboxes a placeholder in {variable}, and a running \
         sandbox cannot get a new variable. Create the sandbox with env {variable}={placeholder}, \
         or under a file that has this placeholder_env"
    )]
    MissingPlaceholder { variable: String, placeholder: String },
    #[error(
        "{0}, so the sandbox would be denied everything; the operator sees why in GET /overview"
    )]
    UnusablePolicy(String),
    #[error(transparent)]
    NoEffect(#[from] crate::model::rule_edit::NoEffect),
    #[error("the sandbox has no such rule of its own")]
    UnknownRule,
    #[error("with that rule added, the flow would still be denied by: {0}")]
    StillDenied(String),
    #[error(transparent)]
    Group(#[from] GroupError),
    #[error(transparent)]
    Answer(#[from] AnswerError),
    #[error(transparent)]
    Policy(#[from] Invalid),
    #[error("the policy cannot be enforced")]
    Unenforceable(#[from] Unenforceable),
    #[error("the entrypoint could not be started: {0}")]
    Entrypoint(String),
    #[error("{0}")]
    PreStart(String),
    #[error("the sandbox's execd did not answer: {0}")]
    Unresponsive(String),
    #[error("the sandbox was handed to someone else")]
    Taken,
    /// An error that already has its status and code, such as one from another node.
    #[error("{message}")]
    Refused { status: http::StatusCode, code: String, message: String },
    #[error("the server has just been upgraded; send the request again")]
    Superseded,
    #[error("cannot listen again")]
    Listen(#[source] std::io::Error),
    #[error("the operation was interrupted")]
    Interrupted,
    #[error(
        "{count} sandboxes still run on the {runtime} runtime; start with it, and delete them first"
    )]
    OtherRuntime { runtime: String, count: usize },
    #[error(transparent)]
    Runtime(#[from] sandgate_runtime::Error),
    #[error(transparent)]
    Egress(#[from] sandgate_egress::Error),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Vault(#[from] VaultError),
    #[error(transparent)]
    Seal(#[from] SealError),
    #[error(transparent)]
    Authority(#[from] AuthorityError),
}

/// An error with all of its causes, on one line.
pub fn chain(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
