//! GitHub's search syntax, as far as it decides which repositories are searched.

use super::{Target, Targets};
use crate::request::gap::{Known, in_scope};

const UNCONFINED: &str =
    "a search must have a `repo:` qualifier, and no OR, NOT, `org:`, `user:` or `owner:`";

/// GitHub searches the union of the `repo:`, `org:` and `user:` qualifiers.
pub(crate) fn targets(query: &str) -> Known<Targets> {
    // An escape or a regular expression, as in /a repo:b\/c /, could make a qualifier into plain text.
    let has_expression = query.split([' ', '(', ':']).any(|word| word.starts_with('/'));
    let is_plain = query.matches('"').count().is_multiple_of(2) && !query.contains('\\') && !has_expression;
    in_scope(is_plain, UNCONFINED)?;
    let (mut targets, mut depth) = (Targets::new(), 0);
    // Quoted text becomes a character that no repository's name has.
    let unquoted = Vec::from_iter(query.split('"').step_by(2)).join("\"");
    for word in unquoted.split(' ') {
        let widens = word.split(|char: char| !char.is_ascii_alphanumeric() && char != ':').any(|part| {
            let qualifier = part.split_once(':').map(|(name, _)| name.to_ascii_lowercase());
            ["OR", "NOT"].contains(&part)
                || qualifier.is_some_and(|name| ["org", "owner", "repo", "user"].contains(&&*name))
        });
        match word.strip_prefix("repo:").and_then(|name| name.split_once('/')) {
            Some((owner, name)) if depth == 0 => _ = targets.insert(Target::repository(owner, name)?),
            _ => in_scope(!widens && !word.starts_with('@'), UNCONFINED)?,
        }
        depth += word.matches('(').count() as isize - word.matches(')').count() as isize;
    }
    in_scope(!targets.is_empty(), UNCONFINED).map(|()| targets)
}
