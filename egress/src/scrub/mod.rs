//! Replaces placeholders with secrets, and masks secrets, in whole values and in streams. It does
//! no I/O, and uses nothing else of this crate.
//!
//! A [`Replacer`] compiles the `encodings` of its secrets into an `automaton` and a `prefilter`. A
//! [`Filter`] undoes a body's framing (`inflate`, `frames`) and passes the content through a
//! `stream`, which holds back the bytes that could still be part of a match.

mod automaton;
mod encodings;
mod filter;
mod frames;
mod holdback;
mod inflate;
mod prefilter;
mod replacer;
mod search;
mod stream;
#[cfg(test)]
mod tests;

pub use filter::{Filter, Framing, Unreadable};
pub use replacer::Replacer;

/// Bytes that are wiped on drop. Allocate the final size: a vector that grows leaves an unwiped
/// copy.
type SecretBytes = zeroize::Zeroizing<Vec<u8>>;
