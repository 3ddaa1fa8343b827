//! What to look for, and what to put in its place.

use zeroize::Zeroizing;

use super::{
    SecretBytes, automaton::Automaton, encodings, holdback::HoldbackLimit, prefilter::Prefilter,
    search::Search,
};

/// Patterns and what replaces each. Its copies of secrets are wiped on drop.
pub struct Replacer {
    pub(super) automaton: Automaton,
    pub(super) prefilter: Prefilter,
    pub(super) holdback_limit: HoldbackLimit,
    action: Action,
}

enum Action {
    Mask,
    /// Sorted by pattern.
    Swap(Vec<(Vec<u8>, SecretBytes)>),
}

impl Replacer {
    /// Literal swaps of any lengths, leftmost then longest. Output is never rescanned.
    ///
    /// An empty pattern is ignored, and of two equal ones the first counts.
    pub fn swapping(pairs: impl IntoIterator<Item = (Vec<u8>, Zeroizing<Vec<u8>>)>) -> Self {
        let mut pairs: Vec<_> = pairs.into_iter().filter(|pair| !pair.0.is_empty()).collect();
        pairs.sort_by(|a, b| a.0.cmp(&b.0));
        pairs.dedup_by(|a, b| a.0 == b.0);
        let patterns: Vec<_> = pairs.iter().map(|pair| pair.0.as_slice()).collect();
        let masking = Self::compile(&patterns);
        Self { action: Action::Swap(pairs), ..masking }
    }

    /// Masks each secret, in every form, with as many `*` as the match has bytes.
    pub fn masking<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Self {
        let encodings = encodings::of(secrets);
        let patterns: Vec<_> = encodings.iter().map(|form| form.as_slice()).collect();
        Self::compile(&patterns)
    }

    /// `None` if nothing matched, and then nothing was allocated.
    pub fn replace(&self, text: &[u8]) -> Option<Vec<u8>> {
        let mut search = Search::default();
        let settled = search.run(self, text, true);
        search.release(self, &text[..settled])
    }

    /// A replacer that masks `patterns`, which must be sorted, distinct and not empty.
    fn compile(patterns: &[&[u8]]) -> Self {
        Self {
            automaton: Automaton::new(patterns),
            prefilter: Prefilter::new(patterns),
            holdback_limit: HoldbackLimit::of(patterns),
            action: Action::Mask,
        }
    }

    pub(super) fn masks(&self) -> bool {
        matches!(self.action, Action::Mask)
    }

    /// What replaces `matched`, or `None` if it is to be masked.
    pub(super) fn substitute(&self, matched: &[u8]) -> Option<&[u8]> {
        let Action::Swap(pairs) = &self.action else { return None };
        let index = pairs.binary_search_by(|pair| pair.0.as_slice().cmp(matched)).ok()?;
        Some(&pairs[index].1)
    }
}
