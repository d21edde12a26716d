//! Finds the place of a key in a path, by a pattern such as `/bot{key}/**`.

use percent_encoding::percent_decode_str;
use porthole_plugin::Result;

const KEY: &str = "{key}";

pub fn check(pattern: &str) -> Result<()> {
    let is_valid = pattern.starts_with('/')
        && pattern.matches(KEY).count() == 1
        && !pattern.trim_end_matches("/**").contains("**");
    is_valid
        .then_some(())
        .ok_or(format!("write `path` as in \"/bot{KEY}/**\", with one {KEY}, and ** only at its end"))
}

/// The index of the key's segment, and the text in the key's place. An error is for the guest.
pub fn find(pattern: &str, path: &str) -> Result<Option<(u32, String)>> {
    let segments = Vec::from_iter(
        path.split('/').skip(1).map(|segment| percent_decode_str(segment).decode_utf8_lossy()),
    );
    let is_odd = |segment: &str| ["", ".", ".."].contains(&segment) || segment.contains(['/', '\\']);
    if segments.iter().rev().skip(1).any(|segment| is_odd(segment)) {
        return Err("a server could read its path in another way, and find another key there".into());
    }
    let (mut segments, mut found) = (segments.iter(), None);
    for (index, wanted) in (0..).zip(pattern.split('/').skip(1)) {
        match (wanted, wanted.split_once(KEY), segments.next()) {
            ("**", ..) => return Ok(found),
            (_, Some((before, after)), Some(segment)) => {
                found = segment
                    .strip_prefix(before)
                    .and_then(|rest| rest.strip_suffix(after))
                    .map(|key| (index, key.into()));
            }
            (_, None, Some(segment)) if wanted == "*" || wanted == segment => {}
            _ => return Ok(None),
        }
    }
    Ok(found.filter(|_| segments.all(|segment| segment.is_empty())))
}
