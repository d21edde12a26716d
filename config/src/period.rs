//! Durations such as `90s`, `15m` or `never`.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::Invalid;

const UNITS: [(char, u64); 4] = [('d', 86_400), ('h', 3_600), ('m', 60), ('s', 1)];
const LONGEST_SECONDS: u64 = 36_500 * 86_400;

/// A whole number of seconds, or no limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Period {
    Seconds(u64),
    #[default]
    Never,
}

written_as_text!(Period, "a duration such as \"90s\", \"15m\", \"7d\" or \"never\"");

impl Period {
    pub fn duration(self) -> Option<Duration> {
        match self {
            Self::Seconds(seconds) => Some(Duration::from_secs(seconds)),
            Self::Never => None,
        }
    }
}

impl FromStr for Period {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text == "never" {
            return Ok(Self::Never);
        }
        let seconds = UNITS.iter().find_map(|(unit, size)| {
            Some(text.strip_suffix(*unit)?.parse::<u64>().ok()?.saturating_mul(*size))
        });
        match seconds {
            Some(seconds @ 1..=LONGEST_SECONDS) => Ok(Self::Seconds(seconds)),
            Some(_) => bail!("{text:?} is out of range: write 1s to 36500d, or never"),
            None => bail!("{text:?} is not a duration: write one such as 90s, 15m, 12h, 7d or never"),
        }
    }
}

impl fmt::Display for Period {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Seconds(seconds) = self else { return formatter.write_str("never") };
        let (unit, size) = UNITS.into_iter().find(|(_, size)| seconds % size == 0).unwrap_or(('s', 1));
        write!(formatter, "{}{unit}", seconds / size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_back_as_written() {
        assert_eq!("15m".parse(), Ok(Period::Seconds(900)));
        for text in ["90s", "15m", "12h", "7d", "never"] {
            assert_eq!(text.parse::<Period>().unwrap().to_string(), text);
        }
        for bad in ["", "5", "s", "0s", "-1s", "1.5h", "1w", "99999999999999999d"] {
            assert!(bad.parse::<Period>().is_err(), "{bad}");
        }
    }
}
