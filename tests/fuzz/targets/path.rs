//! No way in which a server may read a path gets round a rule. The input is two patterns and a
//! path, on a line each.

#![no_main]

use sandgate_policies::{PathPattern, Readings};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let [one, other, path] = text.split('\n').collect::<Vec<_>>()[..] else { return };
    let Some(readings) = Readings::of(path).filter(|_| path.starts_with('/')) else { return };

    let rule: PathPattern = "/a/**".parse().unwrap();
    for steps in SERVERS {
        let is_inside = as_served(path, steps).first().is_some_and(|first| first == b"a");
        assert!(is_inside || !rule.surely_matches(&readings), "allowed, yet outside: {steps}");
        assert!(!is_inside || rule.may_match(&readings), "inside, yet not denied: {steps}");
    }

    let (Ok(one), Ok(other)) = (one.parse::<PathPattern>(), other.parse::<PathPattern>()) else {
        return;
    };
    assert_eq!(one.to_string().parse().as_ref(), Ok(&one), "it is shown as another: {one}");
    assert!(one.covers(&one));
    assert!(one.may_match(&readings) || !one.surely_matches(&readings));
    if one.covers(&other) {
        assert!(one.may_match(&readings) || !other.may_match(&readings));
        assert!(one.surely_matches(&readings) || !other.surely_matches(&readings));
    }
});

/// What servers do before they resolve dot segments: `d` decodes, `p` drops `;parameters`, and `b`
/// takes a backslash for a slash.
const SERVERS: [&str; 9] = ["", "b", "d", "db", "dd", "ddb", "pd", "dp", "dbp"];

fn as_served(path: &str, steps: &str) -> Vec<Vec<u8>> {
    let mut path = path.as_bytes().to_vec();
    for step in steps.chars() {
        path = match step {
            'd' => percent_encoding::percent_decode(&path).collect(),
            'b' => path.iter().map(|&byte| if byte == b'\\' { b'/' } else { byte }).collect(),
            _ => (path.split(|byte| *byte == b'/'))
                .filter_map(|segment| segment.split(|byte| *byte == b';').next())
                .collect::<Vec<_>>()
                .join(&b'/'),
        };
    }
    let mut segments = Vec::new();
    for segment in path.split(|byte| *byte == b'/') {
        let segment = match steps.contains('d') {
            true => segment.to_vec(),
            false => percent_encoding::percent_decode(segment).collect(),
        };
        match &segment[..] {
            b"" | b"." => {}
            b".." => drop(segments.pop()),
            _ => segments.push(segment),
        }
    }
    segments
}
