//! Byte sizes such as `500kB` or `2GiB`.

use std::fmt;
use std::str::FromStr;

use crate::Invalid;

const UNITS: [(&str, u64); 7] = [
    ("GB", 1_000_000_000),
    ("GiB", 1 << 30),
    ("MB", 1_000_000),
    ("MiB", 1 << 20),
    ("kB", 1_000),
    ("KiB", 1 << 10),
    ("B", 1),
];

/// A number of bytes, never zero.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

written_as_text!(Size, "a size such as \"500kB\", \"10MB\" or \"2GiB\"");

impl FromStr for Size {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (number, unit) =
            text.split_at(text.find(|char: char| !char.is_ascii_digit()).unwrap_or(text.len()));
        let unit = unit.trim();
        // A lower-case `b` would mean bits. As for Docker and QEMU, `1G` is 1GiB.
        let is_named = |name: &str| name.eq_ignore_ascii_case(unit) && unit.ends_with('B');
        let is_abbreviated = |name: &str| {
            name.ends_with("iB")
                && [&name[..1], &name[..2]].iter().any(|short| short.eq_ignore_ascii_case(unit))
        };
        let unit = UNITS.iter().find(|(name, _)| is_named(name) || is_abbreviated(name));
        match unit.and_then(|(_, size)| number.parse::<u64>().ok()?.checked_mul(*size)) {
            Some(bytes @ 1..) => Ok(Self(bytes)),
            _ => {
                bail!("{text:?} is not a size: write a whole number and a unit, as in 500kB, 10MB or 2GiB")
            }
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (unit, size) =
            UNITS.into_iter().find(|(_, size)| self.0.is_multiple_of(*size)).unwrap_or(("B", 1));
        write!(formatter, "{}{unit}", self.0 / size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_back_as_written() {
        assert_eq!("2 KB".parse(), Ok(Size(2000)));
        for (short, size) in
            [("1G", 1 << 30), ("2g", 2 << 30), ("512m", 512 << 20), ("1Gi", 1 << 30), ("4K", 4096)]
        {
            assert_eq!(short.parse(), Ok(Size(size)));
        }
        for text in ["7B", "500kB", "10MB", "3MiB", "2GiB"] {
            assert_eq!(text.parse::<Size>().unwrap().to_string(), text);
        }
        for bad in ["", "5", "0MB", "10Mb", "1.5GB", "-1B", "99999999999999GB"] {
            assert!(bad.parse::<Size>().is_err(), "{bad}");
        }
    }
}
