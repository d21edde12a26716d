//! Parses TOML text, and reports errors with their file and line.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// A file's text, with the file name to show in diagnostics.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Document {
    pub file: String,
    pub text: String,
}

/// An error or warning about one line of a document.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{file}:{line}: {message}")]
pub struct Diagnostic {
    pub file: String,
    pub line: usize,
    pub message: String,
}

impl Document {
    /// Decodes a file as UTF-8, and reports the line of the first invalid byte.
    pub fn decode(file: String, bytes: Vec<u8>) -> Result<Self, Diagnostic> {
        match String::from_utf8(bytes) {
            Ok(text) => Ok(Self { file, text }),
            Err(error) => {
                let readable = &error.as_bytes()[..error.utf8_error().valid_up_to()];
                let line = 1 + readable.iter().filter(|byte| **byte == b'\n').count();
                let message = "this is not UTF-8 text: save the file again, as UTF-8".into();
                Err(Diagnostic { file, line, message })
            }
        }
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Diagnostic> {
        toml::from_str(&self.text).map_err(|error| {
            let line = self.lines().at(error.span().map_or(0, |span| span.start));
            self.diagnostic(line, &reword(error.message()))
        })
    }

    pub fn diagnostic(&self, line: usize, message: &str) -> Diagnostic {
        Diagnostic { file: self.file.clone(), line, message: message.into() }
    }

    /// The first line from `start` on that contains `word`, or else `start`. Locates an error that is found
    /// after parsing, when spans are gone.
    pub fn line_mentioning(&self, word: &str, start: usize) -> usize {
        let mentions = |text: &str| !text.trim_start().starts_with('#') && text.contains(word);
        let mut lines = (1..).zip(self.text.lines());
        lines.find(|(line, text)| *line >= start && mentions(text)).map_or(start, |(line, _)| line)
    }

    pub(crate) fn lines(&self) -> Lines {
        Lines(self.text.match_indices('\n').map(|(offset, _)| offset).collect())
    }
}

/// The offsets at which a document's lines end.
pub(crate) struct Lines(Vec<usize>);

impl Lines {
    pub(crate) fn at(&self, offset: usize) -> usize {
        1 + self.0.partition_point(|end| *end < offset)
    }
}

/// Rewrites a serde error in TOML's terms, and suggests the known key or value that is nearest to an unknown
/// one.
pub fn reword(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    let kind = if message.starts_with("unknown field") {
        "key"
    } else if message.starts_with("unknown variant") {
        "value"
    } else {
        return message
            .replace("missing field", "missing key")
            .replace("expected a sequence", "expected a list in [brackets]")
            .replace("invalid type: sequence", "invalid type: list")
            .replace("a nonzero u32", "a number above 0")
            .replace("a nonzero u64", "a number above 0")
            .replace("a nonzero u16", "a number from 1 to 65535")
            .replace("invalid type: map", "invalid type: table");
    };
    let unknown = quoted.next().unwrap_or_default();
    let known: Vec<&str> = quoted.collect();
    let all = known.join(", ");
    match nearest(unknown, known) {
        Some(nearest) => {
            format!("unknown {kind} `{unknown}`; the nearest known one is `{nearest}` (known: {all})")
        }
        None => format!("unknown {kind} `{unknown}` (known: {all})"),
    }
}

/// The known word of which `unknown` is most likely a misspelling or a part. `None` if no word is close.
pub fn nearest<'a>(unknown: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let unknown = unknown.to_lowercase().replace('-', "_");
    let distance = |word: &str| {
        let word = word.to_lowercase().replace('-', "_");
        let edits = strsim::osa_distance(&unknown, &word);
        let (short, long) = if word.len() < unknown.len() { (&word, &unknown) } else { (&unknown, &word) };
        let is_part =
            short.len() >= 4 && long.split('_').chain([long.as_str()]).any(|part| part.starts_with(short));
        (edits <= (short.len() / 4).max(1) && short.len() > 2 || is_part).then_some(edits)
    };
    known.into_iter().filter_map(|word| Some((distance(word)?, word))).min().map(|(_, word)| word)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_close_word_is_suggested() {
        let known = [
            "hosts",
            "ports",
            "methods",
            "private",
            "pause_after",
            "extra_roots",
            "domain",
            "qemu",
            "process",
        ];
        for (typed, suggested) in [
            ("host", Some("hosts")),
            ("Methods", Some("methods")),
            ("domian", Some("domain")),
            ("pause-after", Some("pause_after")),
            ("roots", Some("extra_roots")),
            ("domain_name", Some("domain")),
            ("protocol", None),
            ("docker", None),
            ("podman", None),
            ("paths", None),
            ("x", None),
        ] {
            assert_eq!(super::nearest(typed, known), suggested, "{typed}");
        }
    }
}
