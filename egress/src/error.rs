//! What can go wrong in setting up or changing a sandbox's network.

use std::io;

use ipnet::Ipv4Net;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {doing}")]
    System { doing: &'static str, source: io::Error },
    #[error(transparent)]
    Kernel(#[from] sandgate_ebpf::Error),
    #[error("every address of {0} is in use; delete a sandbox, or widen [network] subnet")]
    SubnetFull(Ipv4Net),
    #[error("the node has no room for so many CIDRs ({0}); merge some, or delete a sandbox")]
    PolicyTooLarge(#[from] crate::shares::Exhausted),
    #[error("a newer server has taken over")]
    Superseded,
    #[error(transparent)]
    Unenforceable(#[from] Unenforceable),
}

/// A policy that is refused whole, because part of it could not be enforced.
#[derive(Debug, thiserror::Error)]
pub enum Unenforceable {
    #[error("bindings {0:?} and {1:?} match some requests equally well")]
    Tie(String, String),
    #[error(transparent)]
    TooComplex(#[from] sandgate_ebpf::TooComplex),
}

pub(crate) trait Context<T> {
    /// `doing` completes "cannot ...".
    fn context(self, doing: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, doing: &'static str) -> Result<T, Error> {
        self.map_err(|source| Error::System { doing, source: source.into() })
    }
}

/// The innermost source of `error`. The errors of hyper and reqwest name only the step that failed.
pub(crate) fn root_cause<'e>(
    error: &'e (dyn std::error::Error + 'static),
) -> &'e (dyn std::error::Error + 'static) {
    error.source().map_or(error, root_cause)
}

pub(crate) fn ignore_not_found(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}
