//! Turns the paths that were requested into patterns.

use std::collections::{BTreeMap, BTreeSet};

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::model::path::{PathPattern, Readings};

/// This many different names at one place in a path become `*`.
pub(super) const MANY: usize = 10;
/// The flow log cuts a path at about this length, and adds `…`.
const CUT: usize = 1020;
const UNSAFE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'#').add(b'*').add(b'?').add(b'\\');

/// The pattern that matches `path` alone. `None` if no allow rule with paths could match it.
pub(super) fn literal(path: &str) -> Option<String> {
    let cut = path.strip_suffix('…').filter(|kept| kept.len() > CUT);
    // The cut may have fallen inside an escape.
    let kept =
        cut.map_or(path, |kept| kept.trim_end_matches(|c: char| c == '%' || c.is_ascii_hexdigit()));
    let segments = kept.split('/').filter(|segment| !segment.is_empty());
    let segments: Vec<_> =
        segments.map(|segment| utf8_percent_encode(segment, UNSAFE).to_string()).collect();
    let rest = match cut {
        None => "",
        // Too little is left to say which paths are meant.
        Some(_) if kept.len() < CUT / 2 || segments.is_empty() => return None,
        Some(_) if kept.ends_with('/') => "/**",
        Some(_) => "*/**",
    };
    Some(format!("/{}{rest}", segments.join("/"))).filter(|pattern| matches(pattern, path))
}

/// Few patterns that match all of `paths`, each of which has a [`literal`], and none of `denied`.
pub(super) fn patterns(paths: &BTreeSet<&str>, denied: &BTreeSet<&str>) -> BTreeSet<String> {
    let literals: Vec<_> = paths.iter().filter_map(|path| Some((*path, literal(path)?))).collect();
    let mut shapes: Vec<Vec<&str>> =
        literals.iter().map(|(_, text)| text.split('/').collect()).collect();
    // The first segment always stays, since `/*` says next to nothing.
    for depth in 2..shapes.iter().map(Vec::len).max().unwrap_or(0) {
        let mut names: BTreeMap<Vec<&str>, BTreeSet<&str>> = BTreeMap::new();
        for shape in shapes.iter().filter(|shape| shape.len() > depth) {
            names.entry(shape[..depth].to_vec()).or_default().insert(shape[depth]);
        }
        for shape in shapes.iter_mut().filter(|shape| shape.len() > depth) {
            if names.get(&shape[..depth]).is_some_and(|names| names.len() >= MANY) {
                shape[depth] = "*";
            }
        }
    }
    let mut spares_denied = BTreeMap::new();
    let chosen = literals.iter().zip(&shapes).map(|((path, literal), shape)| {
        let wide = shape.join("/");
        let is_safe = wide != *literal
            && *spares_denied
                .entry(shape)
                .or_insert_with(|| !denied.iter().any(|path| matches(&wide, path)));
        if is_safe && matches(&wide, path) { wide } else { literal.clone() }
    });
    chosen.collect()
}

fn matches(pattern: &str, path: &str) -> bool {
    let both = pattern.parse::<PathPattern>().ok().zip(Readings::of(path));
    both.is_some_and(|(pattern, path)| pattern.surely_matches(&path))
}
