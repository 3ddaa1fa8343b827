//! The encodings in which a server might echo a secret: base64, percent-encoding and JSON escapes.

use data_encoding::{BASE64, BASE64_NOPAD, BASE64URL, Encoding, HEXLOWER, HEXUPPER};

use super::SecretBytes;

/// A shorter pattern would match unrelated text.
const MIN_PATTERN_LENGTH: usize = 6;
/// A user name of this length is taken to be a key, as in `KEY:` or `TOKEN:x-oauth-basic`.
const MIN_SECRET_USER_LENGTH: usize = 20;

/// The punctuation that common URL encoders leave alone.
const URL_KEPT: [&[u8]; 6] = [
    b"-._~",      // RFC 3986
    b"-._~/",     // Python's `quote`
    b"-._~!*'()", // JavaScript's `encodeURIComponent`
    b"-._*",      // HTML forms and Java
    b"-._",       // PHP's `urlencode`
    b"",
];

/// Every encoding of every secret, sorted and distinct.
pub(super) fn of<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Vec<SecretBytes> {
    let parts = distinct(secrets.into_iter().flat_map(parts));
    let sent = parts.iter().flat_map(|part| escaped_by_us(part));
    let within_basic = parts.iter().flat_map(|part| escaped_base64(part));
    let texts = distinct(parts.iter().cloned().chain(sent));
    distinct(texts.iter().flat_map(|text| encode_all(text)).chain(within_basic))
}

/// The escaped forms that a substitution sends, which the server may encode once more.
fn escaped_by_us(part: &[u8]) -> Vec<SecretBytes> {
    let as_json = str::from_utf8(part).ok().map(|text| json(text, JSON_ESCAPED[0]));
    as_json.into_iter().chain([url(part, URL_KEPT[0], &HEXUPPER, false)]).collect()
}

/// A secret that was swapped into Basic credentials, as it comes back in JSON or in a URL.
fn escaped_base64(part: &[u8]) -> Vec<SecretBytes> {
    let escape = |text: SecretBytes| {
        [
            url(&text, URL_KEPT[0], &HEXUPPER, false),
            json(&String::from_utf8_lossy(&text), JSON_ESCAPED[1]),
        ]
    };
    let encodings = (0..3).flat_map(|offset| escape(embedded_base64(&BASE64, part, offset)));
    encodings
        .filter(|form| form.len() >= MIN_PATTERN_LENGTH && part.len() >= MIN_PATTERN_LENGTH)
        .collect()
}

fn distinct(texts: impl Iterator<Item = SecretBytes>) -> Vec<SecretBytes> {
    let mut texts: Vec<_> = texts.collect();
    texts.sort_unstable_by(|a, b| a.as_slice().cmp(b));
    texts.dedup();
    texts
}

/// The secret, and whatever in it is a credential by itself.
fn parts(secret: &str) -> Vec<SecretBytes> {
    // A server drops the white space around a header's value.
    let secret = secret.trim();
    let token = secret.split_once(' ').filter(|(scheme, _)| is_scheme(scheme));
    let mut parts = Vec::new();
    for text in [secret].into_iter().chain(token.map(|(_, token)| token.trim())) {
        parts.push(copy(text.as_bytes()));
        parts.extend(basic_parts(text.as_bytes()));
        if let Some(decoded) = decode_basic(text) {
            parts.extend(basic_parts(&decoded));
            parts.push(decoded);
        }
    }
    parts
}

fn is_scheme(word: &str) -> bool {
    word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._+".contains(&byte))
}

fn basic_parts(text: &[u8]) -> Vec<SecretBytes> {
    let Some(colon) = text.iter().position(|&byte| byte == b':') else { return Vec::new() };
    // The server receives the base64, so it may echo that in another encoding.
    let mut parts = vec![copy(&text[colon + 1..]), base64(&BASE64, text)];
    if colon >= MIN_SECRET_USER_LENGTH {
        parts.push(copy(&text[..colon]));
    }
    parts
}

fn decode_basic(text: &str) -> Option<SecretBytes> {
    let text = text.trim_end_matches('=').as_bytes();
    let mut decoded = SecretBytes::new(vec![0; BASE64_NOPAD.decode_len(text.len()).ok()?]);
    BASE64_NOPAD.decode_mut(text, &mut decoded).ok()?;
    // Many tokens are valid base64 by chance, but RFC 7617 forbids control characters.
    (decoded.contains(&b':') && !decoded.iter().any(u8::is_ascii_control)).then_some(decoded)
}

fn encode_all(part: &[u8]) -> Vec<SecretBytes> {
    let mut encodings = vec![copy(part)];
    for alphabet in [&BASE64, &BASE64URL] {
        let padded = base64(alphabet, part);
        encodings.push(copy(&padded[..(part.len() * 8).div_ceil(6)]));
        encodings.push(padded);
        encodings.extend((0..3).map(|offset| embedded_base64(alphabet, part, offset)));
    }
    for kept in URL_KEPT {
        for hex in [&HEXUPPER, &HEXLOWER] {
            encodings.extend([false, true].map(|plus| url(part, kept, hex, plus)));
        }
    }
    if let Ok(text) = str::from_utf8(part) {
        encodings.extend(JSON_ESCAPED.map(|escaped| json(text, escaped)));
    }
    distinct(encodings.into_iter().filter(|form| form.len() >= MIN_PATTERN_LENGTH))
}

fn base64(alphabet: &Encoding, text: &[u8]) -> SecretBytes {
    let mut encoded = SecretBytes::new(vec![0; alphabet.encode_len(text.len())]);
    alphabet.encode_mut(text, &mut encoded);
    encoded
}

/// The characters that depend on `text` alone when it comes `offset` bytes into a group of three.
fn embedded_base64(alphabet: &Encoding, text: &[u8], offset: usize) -> SecretBytes {
    let shifted = SecretBytes::new([&[0; 2][..offset], text].concat());
    let own = (offset * 8).div_ceil(6)..shifted.len() * 8 / 6;
    copy(base64(alphabet, &shifted).get(own).unwrap_or_default())
}

fn url(text: &[u8], kept: &[u8], hex: &Encoding, plus_for_space: bool) -> SecretBytes {
    let mut encoded = SecretBytes::new(Vec::with_capacity(text.len() * 3));
    for &byte in text {
        if byte.is_ascii_alphanumeric() || kept.contains(&byte) {
            encoded.push(byte);
        } else if byte == b' ' && plus_for_space {
            encoded.push(b'+');
        } else {
            encoded.push(b'%');
            push_hex(&mut encoded, hex, &[byte]);
        }
    }
    encoded
}

/// What common JSON encoders escape, beyond what they must.
const JSON_ESCAPED: [fn(char) -> bool; 5] = [
    |_| false,
    |c| c == '/',
    |c| c > '~',                                                // Python
    |c| c == '/' || !c.is_ascii(),                              // PHP
    |c| matches!(c, '<' | '>' | '&' | '\u{2028}' | '\u{2029}'), // Go
];

fn json(text: &str, escaped: fn(char) -> bool) -> SecretBytes {
    let mut encoded = SecretBytes::new(Vec::with_capacity(text.len() * 6));
    for c in text.chars() {
        match c {
            '"' | '\\' => encoded.extend([b'\\', c as u8]),
            '\u{8}' => encoded.extend(br"\b"),
            '\u{c}' => encoded.extend(br"\f"),
            '\n' => encoded.extend(br"\n"),
            '\r' => encoded.extend(br"\r"),
            '\t' => encoded.extend(br"\t"),
            _ if c >= ' ' && !escaped(c) => encoded.extend(c.encode_utf8(&mut [0; 4]).bytes()),
            '/' => encoded.extend(br"\/"),
            _ => {
                for unit in c.encode_utf16(&mut [0; 2]) {
                    encoded.extend(br"\u");
                    push_hex(&mut encoded, &HEXLOWER, &unit.to_be_bytes());
                }
            }
        }
    }
    encoded
}

fn push_hex(output: &mut Vec<u8>, hex: &Encoding, bytes: &[u8]) {
    let start = output.len();
    output.resize(start + bytes.len() * 2, 0);
    hex.encode_mut(bytes, &mut output[start..]);
}

fn copy(text: &[u8]) -> SecretBytes {
    SecretBytes::new(text.to_vec())
}
