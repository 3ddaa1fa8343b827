//! Skips text in which no pattern can start, reading only four bytes of each stride.
//!
//! A pattern that starts anywhere in a stride covers the four bytes at the stride's last position.
//! If no pattern has those bytes near its start, the whole stride is clear.

use zeroize::Zeroizing;

const GRAM: usize = 4;
const MAX_STRIDE: usize = 32;

pub(super) struct Prefilter {
    /// A bit for the hash of each gram that starts in the first stride of a pattern.
    bits: Zeroizing<Vec<u64>>,
    shift: u32,
    /// 0 if a pattern is too short for the prefilter.
    stride: usize,
}

impl Prefilter {
    pub(super) fn new(patterns: &[&[u8]]) -> Self {
        let strides = patterns.iter().map(|pattern| pattern.len().saturating_sub(GRAM - 1));
        let stride = strides.fold(MAX_STRIDE, usize::min);
        // One 64-bit word for each gram keeps false positives to one in 64.
        let words = (patterns.len() * stride).next_power_of_two().min(1 << 16);
        let shift = u32::BITS - (words * 64).ilog2();
        let mut prefilter = Self { bits: Zeroizing::new(vec![0; words]), shift, stride };
        for gram in patterns.iter().flat_map(|pattern| pattern.array_windows().take(stride)) {
            let (word, bit) = prefilter.slot(gram);
            prefilter.bits[word] |= bit;
        }
        prefilter
    }

    pub(super) fn stride(&self) -> usize {
        self.stride
    }

    /// Moves `at` past whole strides in which no pattern starts, not even one that the end of the
    /// text cuts short. The stride must not be 0.
    pub(super) fn skip(&self, text: &[u8], mut at: usize) -> usize {
        while let Some(gram) = text.get(at + self.stride - 1..).and_then(<[u8]>::first_chunk) {
            let (word, bit) = self.slot(gram);
            if self.bits[word] & bit != 0 {
                break;
            }
            at += self.stride;
        }
        at
    }

    fn slot(&self, gram: &[u8; GRAM]) -> (usize, u64) {
        let hash = u32::from_le_bytes(*gram).wrapping_mul(0x9e37_79b1) >> self.shift;
        (hash as usize / 64, 1 << (hash % 64))
    }
}
