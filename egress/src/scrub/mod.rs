//! Swaps placeholders for secrets and masks secrets, in whole values and in streams. No I/O.
//!
//! A [`Replacer`] compiles the `forms` of its secrets into an `automaton`. A [`Filter`] undoes a
//! body's framing (`inflate`, `frames`) and passes the content through a `stream`, which holds
//! back whatever the `search` has not settled.

mod automaton;
mod filter;
mod forms;
mod frames;
mod inflate;
mod replacer;
mod search;
mod sieve;
mod stream;
mod tail;
#[cfg(test)]
mod tests;

pub(crate) use filter::{Filter, Framing, Unreadable};
pub(crate) use replacer::Replacer;

/// Allocate it at its final size: a vector that grows leaves an unwiped copy behind.
type Wiped = zeroize::Zeroizing<Vec<u8>>;
