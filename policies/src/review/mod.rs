//! What helps a person to write a policy: warnings, differences, and learning from a flow log.

mod base;
mod clause;
mod diff;
mod draft;
mod learn;
mod lint;
mod observed;
mod paths;
mod render;

pub use base::Base;
pub(crate) use clause::Clause;
pub use diff::Difference;
pub use learn::{Learned, learn};
pub use lint::Warning;
pub use observed::{Observations, Observed};
