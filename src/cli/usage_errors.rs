//! Parses the command line, and keeps clap from suggesting words that are far from what was typed.

use clap::Parser;
use clap::error::{ContextKind, ContextValue};
use porthole_config::document::nearest;

/// Exits if the arguments are not valid, or ask for help.
pub(crate) fn parse<T: Parser>() -> T {
    T::try_parse().unwrap_or_else(|mut error| {
        for (typed, suggested) in [
            (ContextKind::InvalidSubcommand, ContextKind::SuggestedSubcommand),
            (ContextKind::InvalidArg, ContextKind::SuggestedArg),
            (ContextKind::InvalidValue, ContextKind::SuggestedValue),
        ] {
            let words = match error.remove(suggested) {
                Some(ContextValue::String(word)) => vec![word],
                Some(ContextValue::Strings(words)) => words,
                _ => continue,
            };
            let typed = error.get(typed).map(ToString::to_string).unwrap_or_default();
            let close =
                nearest(typed.trim_start_matches('-'), words.iter().map(|word| word.trim_start_matches('-')));
            if let Some(word) = words.iter().find(|word| Some(word.trim_start_matches('-')) == close) {
                error.insert(suggested, ContextValue::String(word.clone()));
            }
        }
        error.exit()
    })
}
