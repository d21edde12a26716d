//! Path patterns, the trie that matches them, and the ways in which servers normalise a request's path.

use std::collections::HashMap;
use std::str::FromStr;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode, utf8_percent_encode};
use smart_default::SmartDefault;

use super::glob;
use crate::Invalid;

/// The characters that every client percent-encodes.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ');
const MAX_SEGMENTS: usize = 64;
/// Bounds the work that one request can cause.
const MAX_PATH_BYTES: usize = 8 * 1024;
/// The most interpretations of one path, and their greatest total size.
const MAX_INTERPRETATIONS: usize = 64;
const MAX_INTERPRETATION_BYTES: usize = 64 * 1024;

checked_string! {
    /// `*` stands for anything within a segment, and `**` for any number of segments.
    pub PathPattern, "a path such as \"/repos/acme/**\""
}

impl FromStr for PathPattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text.contains("://") && !text.starts_with('/') {
            bail!("{text:?} is a URL: put its host in `hosts`, and here only its path");
        } else if !text.starts_with('/') {
            bail!("{text:?} is not a path: write \"/{text}\"");
        } else if text.contains(['?', '#']) {
            bail!("{text:?} is not a path: end it before the ? or #, and match parameters with `query`");
        } else if text.split('/').any(|segment| segment.contains("**") && segment != "**") {
            bail!("{text:?} has a misplaced **: it stands alone between slashes, as in \"/files/**/*.json\"");
        } else if text.split('/').count() > MAX_SEGMENTS {
            bail!("a path pattern can have at most {MAX_SEGMENTS} segments");
        }
        Ok(Self(utf8_percent_encode(text, ESCAPED).to_string().into()))
    }
}

impl PathPattern {
    /// Whether `path` matches one of `patterns`, however a server interprets it.
    pub fn covers<'a>(patterns: impl IntoIterator<Item = &'a Self>, path: &str) -> bool {
        let mut tree = PathTree::<bool>::default();
        patterns.into_iter().flat_map(Self::encodings).for_each(|pattern| *tree.entry(&pattern) = true);
        interpretations(path).is_some_and(|all| all.iter().all(|path| tree.matching(path).any(|ends| *ends)))
    }

    pub(super) fn any() -> Self {
        Self("/**".into())
    }

    /// The pattern as written and percent-decoded, since an allow rule has to match both interpretations of
    /// an encoded path.
    pub(super) fn encodings(&self) -> [Vec<u8>; 2] {
        // An escaped star must not turn into a wildcard.
        let table = uppercase_escapes(self.0.as_bytes());
        let decoded = decode(String::from_utf8_lossy(&table).replace("%2A", "%252A").as_bytes());
        [table, decoded]
    }
}

/// The path as sent, followed by every path that a server could normalise it to, by any sequence of the known
/// steps. `None` if the path is too long or has too many interpretations.
pub(super) fn interpretations(path: &str) -> Option<Vec<Vec<u8>>> {
    let steps =
        [decode, backslashes_to_slashes, drop_parameters, merge_slashes, resolve_dots, truncate_at_delimiter];
    if path.len() > MAX_PATH_BYTES {
        return None;
    }
    let mut interpretations = vec![uppercase_escapes(path.as_bytes())];
    if is_normalized(path) {
        return Some(interpretations);
    }
    let mut done = 0;
    while done < interpretations.len() {
        for step in steps {
            let interpretation = step(&interpretations[done]);
            if !interpretations.contains(&interpretation) {
                interpretations.push(interpretation);
            }
        }
        if interpretations.len() > MAX_INTERPRETATIONS
            || interpretations.len() * path.len() > MAX_INTERPRETATION_BYTES
        {
            return None;
        }
        done += 1;
    }
    Some(interpretations)
}

/// Whether the path is its own only interpretation.
pub(super) fn is_normalized(path: &str) -> bool {
    let bytes = path.as_bytes();
    bytes.len() <= MAX_PATH_BYTES
        && !bytes.iter().any(|byte| matches!(byte, b'%' | b'\\' | b';'))
        && !bytes.windows(2).any(|pair| matches!(pair, b"//" | b"/."))
}

/// Every server treats `%2f` and `%2F` alike.
fn uppercase_escapes(path: &[u8]) -> Vec<u8> {
    let mut path = path.to_vec();
    for start in 0..path.len().saturating_sub(2) {
        if path[start] == b'%' && path[start + 1..start + 3].iter().all(u8::is_ascii_hexdigit) {
            path[start + 1..start + 3].make_ascii_uppercase();
        }
    }
    path
}

fn decode(path: &[u8]) -> Vec<u8> {
    percent_decode(path).collect()
}

fn backslashes_to_slashes(path: &[u8]) -> Vec<u8> {
    path.iter().map(|byte| if *byte == b'\\' { b'/' } else { *byte }).collect()
}

fn drop_parameters(path: &[u8]) -> Vec<u8> {
    let kept = segments(path).filter_map(|segment| segment.split(|byte| *byte == b';').next());
    Vec::from_iter(kept).join(&b'/')
}

fn merge_slashes(path: &[u8]) -> Vec<u8> {
    let mut path = path.to_vec();
    path.dedup_by(|next, last| (*last, *next) == (b'/', b'/'));
    path
}

fn resolve_dots(path: &[u8]) -> Vec<u8> {
    let mut kept = Vec::new();
    for segment in segments(path) {
        match segment {
            b"." => {}
            b".." => kept.truncate(kept.len().saturating_sub(1).max(1)),
            _ => kept.push(segment),
        }
    }
    if path.ends_with(b"/.") || path.ends_with(b"/..") {
        kept.push(b"");
    }
    kept.join(&b'/')
}

/// A decoded path ends at `?` or `#` for a second proxy that parses it again, and at NUL for a C string.
fn truncate_at_delimiter(path: &[u8]) -> Vec<u8> {
    path.iter().copied().take_while(|byte| !b"?#\0".contains(byte)).collect()
}

fn segments(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/')
}

/// A trie of patterns by segment, so that a path is compared only with the patterns that share its prefix.
#[derive(Debug, SmartDefault)]
pub(super) struct PathTree<T: Default>(#[default(vec![Node::default()])] Vec<Node<T>>);

/// A node refers to its children by their index in the [`PathTree`].
#[derive(Debug, Default)]
struct Node<T> {
    literal: HashMap<Box<[u8]>, usize>,
    starred: HashMap<Box<[u8]>, usize>,
    any_depth: Option<usize>,
    /// Whether the node stands for `**`, and so consumes any number of segments.
    repeats: bool,
    value: T,
}

impl<T: Default> PathTree<T> {
    pub(super) fn entry(&mut self, pattern: &[u8]) -> &mut T {
        // At the end, `**` stands for at least one segment, which may be empty.
        let last = pattern.ends_with(b"/**").then_some(&b"*"[..]);
        let mut position = 0;
        for segment in segments(pattern).chain(last) {
            let (new, node) = (self.0.len(), &mut self.0[position]);
            position = match segment {
                b"**" => *node.any_depth.get_or_insert(new),
                _ if segment.contains(&b'*') => *node.starred.entry(segment.into()).or_insert(new),
                _ => *node.literal.entry(segment.into()).or_insert(new),
            };
            if position == new {
                self.0.push(Node { repeats: segment == b"**", ..Node::default() });
            }
        }
        &mut self.0[position].value
    }

    pub(super) fn matching(&self, path: &[u8]) -> impl Iterator<Item = &T> + use<'_, T> {
        let mut reached = vec![0];
        for segment in segments(path) {
            let mut next = Vec::new();
            for position in reached {
                let node = &self.0[position];
                let starred = node.starred.iter().filter(|(pattern, _)| glob::matches(pattern, segment));
                for child in node.literal.get(segment).into_iter().chain(starred.map(|(_, child)| child)) {
                    next.extend(std::iter::successors(Some(*child), |child| self.0[*child].any_depth));
                }
                if node.repeats {
                    next.extend(std::iter::successors(Some(position), |child| self.0[*child].any_depth));
                }
            }
            next.sort_unstable();
            next.dedup();
            reached = next;
        }
        reached.into_iter().map(|position| &self.0[position].value)
    }
}

#[cfg(any(test, fuzzing))]
pub(super) mod invariants {
    use super::*;

    /// The trie agrees with a naive matcher, and the interpretations include the fully normalised path.
    pub(in crate::policy) fn check(pattern: &PathPattern, path: &str) {
        let Some(interpretations) = interpretations(path) else { return };
        let is_plain = |interpretation: &Vec<u8>| {
            decode(interpretation) == *interpretation
                && !interpretation.iter().any(|byte| b"\\;?#\0".contains(byte))
                && !interpretation.windows(2).any(|pair| pair == b"//")
                && !segments(interpretation).any(|segment| matches!(segment, b"." | b".."))
        };
        assert!(
            interpretations[0].eq_ignore_ascii_case(path.as_bytes()) && interpretations.iter().any(is_plain)
        );

        for encoding in pattern.encodings() {
            let mut tree = PathTree::default();
            *tree.entry(&encoding) = true;
            let mut parts: Vec<_> = segments(&encoding).collect();
            parts.extend(encoding.ends_with(b"/**").then_some(&b"*"[..]));
            for interpretation in &interpretations {
                let expected = matches(&parts, &&b"**"[..], segments(interpretation), |part, segment| {
                    matches(part, &b'*', segment.iter(), |wanted, byte| wanted == *byte)
                });
                assert_eq!(
                    tree.matching(interpretation).any(|found| *found),
                    expected,
                    "{}",
                    interpretation.escape_ascii()
                );
            }
        }
    }

    fn matches<P: PartialEq, T>(
        pattern: &[P],
        star: &P,
        items: impl Iterator<Item = T>,
        glob_matches: impl Fn(&P, &T) -> bool,
    ) -> bool {
        let items: Vec<_> = items.collect();
        // `reached[n]` says whether the pattern so far matches the first `n` items.
        let mut reached: Vec<_> = (0..=items.len()).map(|count| count == 0).collect();
        for part in pattern {
            let step = |count: usize| match part == star {
                true => reached[..=count].contains(&true),
                false => count > 0 && reached[count - 1] && glob_matches(part, &items[count - 1]),
            };
            reached = (0..=items.len()).map(step).collect();
        }
        reached[items.len()]
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_star_stays_within_a_segment_and_two_cross_them() {
        for (pattern, matched, unmatched) in [
            ("/a/**", "/a/ /a/b /a/b/c/", "/a /ab /b/a/c"),
            ("/a/*", "/a/ /a/b", "/a /a/b/c"),
            ("/a/**/z", "/a/z /a/b/z /a/z/c/z", "/a/b /a/z/b"),
            ("/**/*.j*n", "/x.json /a/b/.jn", "/x.js /a.json/b"),
            ("/ab*ba", "/abba /abxba", "/aba"),
            ("/*-*-*", "/-- /a-b-c-d", "/a-b"),
            ("/", "/", "/a //"),
        ] {
            let mut tree = PathTree::default();
            *tree.entry(pattern.as_bytes()) = true;
            for (paths, expected) in [(matched, true), (unmatched, false)] {
                for path in paths.split(' ') {
                    assert_eq!(
                        tree.matching(path.as_bytes()).any(|found| *found),
                        expected,
                        "{pattern} {path}"
                    );
                }
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 500,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn the_trie_agrees_with_a_naive_matcher(
            pattern in r"(/(\*\*|\*?[ab]?|a\*b\*a|%2[aef]%2A|%61)){1,4}",
            path in r"/([ab/]|/a|/\.\.?|%2[5eF]|%61|;|\\){0,6}",
        ) {
            invariants::check(&pattern.parse().unwrap(), &path);
        }
    }
}
