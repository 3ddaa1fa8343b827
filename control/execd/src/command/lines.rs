//! Cuts output into the texts of its events, a line each.
//!
//! LF, CRLF and a lone CR each end a line, so progress bars stream too.

use super::utf8;

/// A longer line is sent in pieces.
const MAX_LINE: usize = 1 << 20;

#[derive(Clone, Copy)]
pub(super) enum Endings {
    Dropped,
    /// The texts add up to the output.
    Kept,
}

pub(super) struct Lines {
    endings: Endings,
    partial: Vec<u8>,
    /// The last byte was a CR, so an LF now would belong to the same ending.
    after_cr: bool,
    /// The last event was a line whose ending was left out.
    after_text: bool,
}

impl Lines {
    pub(super) fn new(endings: Endings) -> Self {
        Self { endings, partial: Vec::new(), after_cr: false, after_text: false }
    }

    pub(super) fn feed(&mut self, bytes: &[u8], emit: impl FnMut(&str)) {
        match self.endings {
            Endings::Dropped => self.feed_dropping(bytes, emit),
            Endings::Kept => self.feed_keeping(bytes, emit),
        }
    }

    /// A CRLF that two reads divide comes as two events, so that a lone CR need not wait.
    fn feed_keeping(&mut self, mut bytes: &[u8], mut emit: impl FnMut(&str)) {
        while let Some(end) = memchr::memchr2(b'\n', b'\r', bytes) {
            let (line, rest) =
                bytes.split_at(end + if bytes[end..].starts_with(b"\r\n") { 2 } else { 1 });
            self.extend(line, &mut emit);
            self.end_line(&mut emit);
            bytes = rest;
        }
        self.extend(bytes, &mut emit);
    }

    fn feed_dropping(&mut self, mut bytes: &[u8], mut emit: impl FnMut(&str)) {
        while let Some(end) = memchr::memchr2(b'\n', b'\r', bytes) {
            let completes_crlf = self.after_cr && end == 0 && bytes[end] == b'\n';
            if !completes_crlf {
                self.extend(&bytes[..end], &mut emit);
                self.end_line(&mut emit);
            }
            self.after_cr = bytes[end] == b'\r';
            bytes = &bytes[end + 1..];
        }
        self.after_cr &= bytes.is_empty();
        self.extend(bytes, &mut emit);
    }

    /// Emits a last line that had no ending.
    pub(super) fn finish(&mut self, mut emit: impl FnMut(&str)) {
        if !self.partial.is_empty() {
            self.end_line(&mut emit);
        }
        self.partial = Vec::new();
    }

    fn extend(&mut self, bytes: &[u8], emit: &mut impl FnMut(&str)) {
        self.partial.extend_from_slice(bytes);
        while self.partial.len() > MAX_LINE {
            let piece = utf8::without_unfinished_char(&self.partial[..MAX_LINE]);
            emit(&String::from_utf8_lossy(piece));
            self.partial.drain(..piece.len());
        }
    }

    fn end_line(&mut self, emit: &mut impl FnMut(&str)) {
        let blank = self.partial.is_empty();
        // The SDK rebuilds output by putting a newline between two events, unless one is empty or
        // has a newline on that side. A blank line survives that only by spelling out its own
        // ending, and the one before it.
        match (blank, self.after_text) {
            (true, true) => emit("\n\n"),
            (true, false) => emit("\n"),
            (false, _) => emit(&String::from_utf8_lossy(&self.partial)),
        }
        self.after_text = !blank;
        self.partial.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_do_not_depend_on_how_reads_divide_the_output() {
        let output = "\né\r\n\r\n\nb\rc\nd".as_bytes();
        for size in 1..=output.len() {
            let mut lines = Lines::new(Endings::Dropped);
            let mut texts = Vec::new();
            for read in output.chunks(size) {
                lines.feed(read, |text| texts.push(text.to_owned()));
            }
            lines.finish(|text| texts.push(text.to_owned()));
            assert_eq!(texts, ["\n", "é", "\n\n", "\n", "b", "c", "d"], "reads of {size}");
        }
    }
}
