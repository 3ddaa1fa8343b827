//! A search that resumes when its text grows, and the rewriting of what it found.

use std::ops::Range;

use super::{
    Replacer,
    automaton::{ROOT, State},
};

/// Positions count from the first byte that has not been released.
#[derive(Default)]
pub(super) struct Search {
    state: State,
    at: usize,
    /// In order, disjoint, and within what `run` has settled.
    found: Vec<Range<usize>>,
    /// A match that a longer or an earlier one may still replace.
    candidate: Option<Range<usize>>,
}

impl Search {
    /// Reads on in `text`, and returns how much of it no later input can change.
    pub(super) fn run(&mut self, replacer: &Replacer, text: &[u8], last: bool) -> usize {
        self.scan(replacer, text);
        if !last {
            return self.earliest_start(replacer);
        }
        while self.candidate.is_some() {
            self.accept_candidate();
            self.scan(replacer, text);
        }
        self.state = ROOT;
        text.len()
    }

    /// Forgets the text that `run` settled, and returns it rewritten if anything in it matched.
    pub(super) fn release(&mut self, replacer: &Replacer, settled: &[u8]) -> Option<Vec<u8>> {
        let end = settled.len();
        let rewritten = self.rewrite(replacer, settled);
        self.found.clear();
        if let Some(span) = &mut self.candidate {
            *span = span.start.saturating_sub(end)..span.end - end;
        }
        self.at -= end;
        rewritten
    }

    fn scan(&mut self, replacer: &Replacer, text: &[u8]) {
        loop {
            self.skip(replacer, text);
            let Some(&byte) = text.get(self.at) else { return };
            let (state, matched) = replacer.automaton.step(self.state, byte);
            self.state = state;
            self.at += 1;
            if matched > 0 {
                self.record(replacer, self.at - matched..self.at);
            }
            if self.candidate.as_ref().is_some_and(|c| c.start < self.earliest_start(replacer)) {
                self.accept_candidate();
            }
        }
    }

    /// Runs the prefilter, from the start of a short partial match too. Otherwise a run of some
    /// pattern's first byte would be read byte by byte.
    fn skip(&mut self, replacer: &Replacer, text: &[u8]) {
        let start = self.earliest_start(replacer);
        if self.at - start >= replacer.prefilter.stride() {
            return;
        }
        let clear = replacer.prefilter.skip(text, start);
        if clear > start {
            self.state = ROOT;
            self.at = clear;
        }
    }

    fn record(&mut self, replacer: &Replacer, mut span: Range<usize>) {
        if replacer.masks() {
            // Merging writes each byte once, however many matches cover it.
            while let Some(earlier) = self.found.pop_if(|earlier| earlier.end >= span.start) {
                span.start = span.start.min(earlier.start);
            }
            self.found.push(span);
        } else if self.candidate.as_ref().is_none_or(|best| span.start <= best.start) {
            self.candidate = Some(span);
        }
    }

    /// Commits the candidate and rescans from its end, since later matches were not recorded while
    /// it was pending.
    fn accept_candidate(&mut self) {
        if let Some(span) = self.candidate.take() {
            self.state = ROOT;
            self.at = span.end;
            self.found.push(span);
        }
    }

    /// Where the longest partial match begins.
    fn earliest_start(&self, replacer: &Replacer) -> usize {
        self.at - replacer.automaton.depth(self.state)
    }

    fn rewrite(&self, replacer: &Replacer, text: &[u8]) -> Option<Vec<u8>> {
        if self.found.is_empty() {
            return None;
        }
        // Sized at once, because growing would leave swapped secrets in freed memory.
        let swaps =
            self.found.iter().filter_map(|span| replacer.substitute(text.get(span.clone())?));
        let mut output = Vec::with_capacity(text.len() + swaps.map(<[u8]>::len).sum::<usize>());
        let mut copied = 0;
        for span in &self.found {
            output.extend_from_slice(&text[copied..span.start]);
            copied = span.end;
            match replacer.substitute(&text[span.start..copied]) {
                Some(value) => output.extend_from_slice(value),
                None => output.resize(output.len() + copied - span.start, b'*'),
            }
        }
        output.extend_from_slice(&text[copied..]);
        Some(output)
    }
}
