//! The encodings and the parts of a secret that are masked.

use data_encoding::{BASE64, BASE64_NOPAD, BASE64URL, BASE64URL_NOPAD};
use proptest::{collection::vec, prelude::*};

use super::*;

fn masks(secret: &str, echo: &str) -> bool {
    let masked = Replacer::masking([secret]).replace(format!("<{echo}>").as_bytes());
    masked == Some(format!("<{}>", "*".repeat(echo.len())).into_bytes())
}

#[test]
fn url_encodings_are_masked() {
    for echo in [
        "a%2Fb%20c%2B~%2A%3D",
        "a%2fb%20c%2b~%2a%3d",
        "a/b%20c%2B~%2A%3D",
        "a%2Fb+c%2B~%2A%3D",
        "a%2Fb%20c%2B~*%3D",
        "a%2Fb+c%2B%7E*%3D",
        "a%2Fb+c%2B%7E%2A%3D",
    ] {
        assert!(masks("a/b c+~*=", echo), "{echo}");
    }
}

#[test]
fn json_escapings_are_masked() {
    for echo in [
        r#"a/\"\\\n\u0001<é😀"#,
        r#"a\/\"\\\n\u0001<é😀"#,
        r#"a/\"\\\n\u0001<\u00e9\ud83d\ude00"#,
        r#"a\/\"\\\n\u0001<\u00e9\ud83d\ude00"#,
        r#"a/\"\\\n\u0001\u003cé😀"#,
    ] {
        assert!(masks("a/\"\\\n\u{1}<é😀", echo), "{echo}");
    }
}

#[test]
fn basic_credentials_are_masked_in_whichever_form_they_were_given() {
    let (plain, encoded) = ("someone:???pass:word", BASE64.encode(b"someone:???pass:word"));
    for secret in [plain, &encoded, encoded.trim_end_matches('='), &format!("Basic {encoded}")] {
        for echo in [plain, &encoded, "???pass:word", &encoded.replace('/', r"\/")] {
            assert!(masks(secret, echo), "{secret}: {echo}");
        }
        assert!(!masks(secret, "someone"));
    }
}

#[test]
fn a_user_of_twenty_bytes_is_masked() {
    assert!(masks("0123456789abcdefghij:", "0123456789abcdefghij"));
    assert!(!masks("0123456789abcdefghi:", "0123456789abcdefghi"));
}

#[test]
fn a_token_is_masked_without_its_scheme() {
    assert!(masks("Bearer abcdef", "abcdef"));
    assert!(!masks("Bearer abcdef", "Bearer"));
}

#[test]
fn patterns_under_six_bytes_are_skipped() {
    assert_eq!(Replacer::masking(["", ":", " ", "abcde"]).replace(b"abcde : "), None);
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn base64_is_masked_alone_and_at_any_alignment(
        secret in "\\PC{6,30}",
        before in vec(any::<u8>(), 0..7),
        after in vec(any::<u8>(), 0..7),
    ) {
        let replacer = Replacer::masking([secret.as_str()]);
        for alphabet in [BASE64, BASE64_NOPAD, BASE64URL, BASE64URL_NOPAD] {
            let alone = alphabet.encode(secret.as_bytes());
            prop_assert_eq!(replacer.replace(alone.as_bytes()), Some(vec![b'*'; alone.len()]));

            let text = alphabet.encode(&[&before, secret.as_bytes(), &after].concat());
            let masked = replacer.replace(text.as_bytes()).unwrap();
            let own = (before.len() * 4).div_ceil(3)..(before.len() + secret.len()) * 4 / 3;
            prop_assert!(masked[own].iter().all(|&byte| byte == b'*'));
        }
    }
}
