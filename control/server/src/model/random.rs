//! Ids and tokens. Both are unguessable, and safe in a host name.

use data_encoding::BASE32_NOPAD;

/// 100 bits in 20 characters, which leaves room in a host label for a port, an expiry and a
/// 128-bit signature. The id is all that guards a public route.
pub fn new_id() -> String {
    random_text(20)
}

/// 200 bits.
pub fn new_token() -> String {
    random_text(40)
}

pub(crate) fn bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("Linux always has getrandom");
    bytes
}

fn random_text(length: usize) -> String {
    BASE32_NOPAD.encode(&bytes::<25>())[..length].to_ascii_lowercase()
}
