//! Matching and holding back, checked against naive models.

use proptest::{collection::vec, prelude::*, sample::Index};
use zeroize::Zeroizing;

use super::{super::encodings, *};

fn swapping(pairs: &[(String, String)]) -> Replacer {
    let pairs = pairs.iter().cloned();
    Replacer::swapping(pairs.map(|(from, to)| (from.into_bytes(), Zeroizing::new(to.into_bytes()))))
}

/// Noise between whole and partial patterns, which random text alone would seldom contain.
fn weave(patterns: &[&String], pieces: &[(Index, Index, String)]) -> String {
    let piece = |(which, length, noise): &(Index, Index, String)| {
        let pattern = which.get(patterns);
        format!("{}{noise}", &pattern[..length.index(pattern.len() * 2).min(pattern.len())])
    };
    pieces.iter().map(piece).collect()
}

fn pieces() -> impl Strategy<Value = Vec<(Index, Index, String)>> {
    vec((any::<Index>(), any::<Index>(), "|[ab]{1,3}|[ab.]{0,20}"), 0..8)
}

#[test]
fn text_without_a_match_gives_none() {
    assert_eq!(Replacer::masking([SECRET]).replace(b"sk-live-012345678"), None);
    assert_eq!(Replacer::masking([]).replace(&[b'a'; 100]), None);
    assert_eq!(swapping(&[(String::new(), "x".into())]).replace(b"text"), None);
}

#[test]
fn overlapping_secrets_are_all_masked() {
    let replacer = Replacer::masking(["abcdefgh", "fghijklm"]);
    assert_eq!(replacer.replace(b"<abcdefghijklm>").unwrap(), b"<*************>");
}

#[test]
fn a_word_is_held_back_until_it_ends() {
    let mut filter = masking(Framing::Plain);
    assert_eq!(feed(&mut filter, b"data: sk-li").unwrap(), b"data: ");
    assert_eq!(feed(&mut filter, b"on\n\n").unwrap(), b"sk-lion\n\n");
    assert_eq!(
        feed(&mut filter, format!("{SECRET} ").as_bytes()).unwrap(),
        format!("{MASK} ").as_bytes()
    );
}

#[test]
fn a_right_guess_at_the_start_of_a_secret_is_cut_like_a_wrong_one() {
    for length in 1..SECRET.len() {
        for lead in [" ".to_owned(), "x".repeat(1000)] {
            let cut = |guess: &str| {
                feed(&mut masking(Framing::Plain), (lead.clone() + guess).as_bytes()).unwrap().len()
            };
            assert_eq!(cut(&SECRET[..length]), cut(&format!("{}Q", &SECRET[..length - 1])));
        }
    }
}

#[test]
fn a_secret_that_is_learned_halfway_through_a_stream_is_masked() {
    let mut filter = masking(Framing::Plain);
    assert_eq!(feed(&mut filter, b"a newer").unwrap(), b"a ");
    filter.follow(Arc::new(Replacer::masking(["newer-secret"])));
    assert_eq!(feed(&mut filter, b"-secret\n").unwrap(), b"************\n");
}

#[test]
fn what_we_trimmed_or_escaped_is_masked_when_the_origin_encodes_it_again() {
    let replacer = Replacer::masking(["Zq8Lw2/Xv7k+A9= "]);
    assert_eq!(replacer.replace(b"<Zq8Lw2/Xv7k+A9=>").unwrap(), b"<***************>");
    assert_eq!(replacer.replace(b"Zq8Lw2%252FXv7k%252BA9%253D").unwrap(), [b'*'; 27]);
}

#[test]
fn a_clean_chunk_is_not_copied() {
    assert_passes_uncopied(Framing::Plain, b"data: hello\n\n".to_vec());
}

#[test]
fn a_long_secret_that_matches_at_every_byte_is_masked() {
    let replacer = Arc::new(Replacer::masking(["a".repeat(16 * 1024).as_str()]));
    let output = run(Filter::new(replacer, Framing::Plain), &vec![b'a'; 1 << 20], 1000).unwrap();
    assert!(output == vec![b'*'; 1 << 20]);
}

#[test]
fn a_filter_can_move_to_another_thread() {
    let filter = masking(Framing::Plain);
    let output = std::thread::spawn(move || run(filter, SECRET.as_bytes(), 5)).join().unwrap();
    assert_eq!(output.unwrap(), MASK.as_bytes());
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn masking_covers_every_match_however_it_is_chunked(
        secrets in vec("[ab]{6,14}", 1..4),
        pieces in pieces(),
        size in 1..40usize,
    ) {
        let text = weave(&secrets.iter().collect::<Vec<_>>(), &pieces).into_bytes();
        let encodings = encodings::of(secrets.iter().map(String::as_str));
        let mut expected = text.clone();
        for (start, form) in (0..text.len()).flat_map(|at| encodings.iter().map(move |f| (at, f))) {
            if text[start..].starts_with(form) {
                expected[start..start + form.len()].fill(b'*');
            }
        }
        let replacer = Arc::new(Replacer::masking(secrets.iter().map(String::as_str)));
        prop_assert_eq!(&replacer.replace(&text).unwrap_or(text.clone()), &expected);

        prop_assert_eq!(run(Filter::new(replacer, Framing::Plain), &text, size), Ok(expected));
    }

    #[test]
    fn swapping_is_leftmost_then_longest_and_never_rescans(
        pairs in vec(("[ab]{1,4}|[ab]{4,12}", "[abX]{0,9}"), 1..5),
        pieces in pieces(),
        size in 1..40usize,
    ) {
        let text = weave(&pairs.iter().map(|pair| &pair.0).collect::<Vec<_>>(), &pieces);
        let (mut expected, mut rest) = (Vec::new(), text.as_str());
        while !rest.is_empty() {
            let matches = pairs.iter().rev().filter(|pair| rest.starts_with(&pair.0));
            let longest = matches.max_by_key(|pair| pair.0.len());
            let (length, value) = longest.map_or((1, &rest[..1]), |(from, to)| (from.len(), to));
            expected.extend(value.bytes());
            rest = &rest[length..];
        }
        let (replacer, text) = (Arc::new(swapping(&pairs)), text.into_bytes());
        prop_assert_eq!(&replacer.replace(&text).unwrap_or(text.clone()), &expected);
        prop_assert_eq!(run(Filter::new(replacer, Framing::Plain), &text, size), Ok(expected));
    }
}

#[test]
fn a_secret_with_a_control_character_is_masked_wherever_it_is_cut() {
    for secret in ["{s\u{3}kiUe/0123[[[", "first-line\nsecond-line", "0123456\u{7f}789"] {
        for size in 1..=secret.len() {
            let filter = Filter::new(Arc::new(Replacer::masking([secret])), Framing::Plain);
            assert_eq!(run(filter, secret.as_bytes(), size), Ok(vec![b'*'; secret.len()]));
        }
    }
}
