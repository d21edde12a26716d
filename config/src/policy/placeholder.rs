//! The shape of a placeholder, for clients that check a key before they send it.

use std::str::FromStr;

use serde::Deserialize;

use crate::Invalid;

const DEFAULT_DIGITS: usize = 32;

/// Written as `sk-live-*`, or as `sk-live-*{48}` to set the number of random digits.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct PlaceholderShape {
    prefix: String,
    digits: usize,
    suffix: String,
}

impl PlaceholderShape {
    /// The digits are hexadecimal, which fits the most checks.
    pub fn fill(&self, random: &[u8]) -> String {
        let digits = random.iter().flat_map(|byte| [byte >> 4, byte & 15]).cycle().take(self.digits);
        let digits = String::from_iter(digits.filter_map(|digit| char::from_digit(digit.into(), 16)));
        format!("{}{digits}{}", self.prefix, self.suffix)
    }
}

impl FromStr for PlaceholderShape {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parse = || {
            let (prefix, rest) = text.split_once('*').filter(|_| text.len() <= 256)?;
            let (digits, suffix) = match rest.strip_prefix('{') {
                Some(rest) => {
                    rest.split_once('}').and_then(|(digits, suffix)| Some((digits.parse().ok()?, suffix)))?
                }
                None => (DEFAULT_DIGITS, rest),
            };
            let is_plain =
                |part: &str| part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte));
            ((16..=256).contains(&digits) && is_plain(prefix) && is_plain(suffix)).then(|| Self {
                prefix: prefix.into(),
                digits,
                suffix: suffix.into(),
            })
        };
        let Some(shape) = parse() else {
            bail!(
                "{text:?} is not the shape of a placeholder: write letters, digits and -_.: around one * or *{{N}}, with N from 16 to 256"
            )
        };
        Ok(shape)
    }
}

impl TryFrom<String> for PlaceholderShape {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shape_has_one_star_with_enough_digits() {
        let filled =
            |text: &str| text.parse::<PlaceholderShape>().ok().map(|shape| shape.fill(&[0xab, 0x01]));
        assert_eq!(filled("sk-*"), Some(format!("sk-{}", "ab01".repeat(8))));
        assert_eq!(filled("12:*{17}-x").as_deref(), Some("12:ab01ab01ab01ab01a-x"));
        assert_eq!(["sk", "**", "*{8}", "*{x}", "a b*"].map(filled), [const { None }; 5]);
    }
}
