//! Swaps placeholders for secrets and masks secrets, in whole values and in streams. No I/O.
//!
//! A [`Replacer`] compiles the `encodings` of its secrets into an `automaton`. A [`Filter`] undoes a
//! body's framing (`inflate`, `frames`) and passes the content through a `stream`, which holds
//! back whatever the `search` has not settled.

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

/// Allocate it at its final size: a vector that grows leaves an unwiped copy behind.
type SecretBytes = zeroize::Zeroizing<Vec<u8>>;
