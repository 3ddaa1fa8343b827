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

fn random_text(length: usize) -> String {
    let mut bytes = [0; 25];
    getrandom::fill(&mut bytes).expect("Linux always has getrandom");
    BASE32_NOPAD.encode(&bytes)[..length].to_ascii_lowercase()
}
