//! Cutting a byte stream without cutting a character.

/// Drops the start of a character whose other bytes have yet to come.
pub(super) fn without_unfinished_char(bytes: &[u8]) -> &[u8] {
    let is_unfinished = |&start: &usize| {
        str::from_utf8(&bytes[start..])
            .is_err_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
    };
    let mut last_three = bytes.len().saturating_sub(3)..bytes.len();
    last_three.find(is_unfinished).map_or(bytes, |start| &bytes[..start])
}
