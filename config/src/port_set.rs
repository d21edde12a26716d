//! Ranges and sets of ports.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize, Serializer};

use crate::{Invalid, Port};

/// Written `22`, `"22"` or `"8000-8100"`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortRange {
    first: u16,
    last: u16,
}

impl PortRange {
    pub const ALL: Self = Self { first: 1, last: u16::MAX };

    pub fn contains(self, port: Port) -> bool {
        (self.first..=self.last).contains(&port.get())
    }

    /// The first and last port, both inclusive.
    pub fn bounds(self) -> (u16, u16) {
        (self.first, self.last)
    }

    pub fn is_one_port(self) -> bool {
        self.first == self.last
    }

    pub(crate) fn first(self) -> Port {
        Port::new(self.first).expect("a range starts at a port")
    }
}

impl From<Port> for PortRange {
    fn from(port: Port) -> Self {
        Self { first: port.get(), last: port.get() }
    }
}

impl FromStr for PortRange {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let Some((first, last)) = text.split_once('-').filter(|(first, _)| !first.is_empty()) else {
            return text.parse::<Port>().map(Self::from);
        };
        match (first.trim().parse::<Port>()?.get(), last.trim().parse::<Port>()?.get()) {
            (first, last) if first <= last => Ok(Self { first, last }),
            (first, last) => bail!("{text:?} runs backwards: write \"{last}-{first}\""),
        }
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_one_port() {
            self.first.fmt(formatter)
        } else {
            write!(formatter, "{}-{}", self.first, self.last)
        }
    }
}

impl Serialize for PortRange {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

read_as_number!(PortRange, "a port from 1 to 65535, or a range such as \"8000-8100\"");

/// A set of ports, kept as sorted ranges that neither overlap nor touch.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PortSet(Vec<PortRange>);

impl PortSet {
    pub fn all() -> Self {
        Self(vec![PortRange::ALL])
    }

    pub fn web() -> Self {
        Self(vec![Port::HTTP.into(), Port::HTTPS.into()])
    }

    pub fn ranges(&self) -> &[PortRange] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, port: Port) -> bool {
        let next = self.0.partition_point(|range| range.last < port.get());
        self.0.get(next).is_some_and(|range| range.contains(port))
    }

    pub fn add(&mut self, new: PortRange) {
        let start = self.0.partition_point(|range| range.last < new.first - 1);
        let end = self.0.partition_point(|range| range.first - 1 <= new.last);
        let join = |all: PortRange, range: &PortRange| PortRange {
            first: all.first.min(range.first),
            last: all.last.max(range.last),
        };
        let joined = self.0[start..end].iter().fold(new, join);
        self.0.splice(start..end, [joined]);
    }

    pub fn union(mut self, other: &Self) -> Self {
        other.0.iter().for_each(|range| self.add(*range));
        self
    }

    pub fn difference(&self, other: &Self) -> Self {
        self.complement().union(other).complement()
    }

    pub fn intersection(&self, other: &Self) -> Self {
        self.difference(&other.complement())
    }

    fn complement(&self) -> Self {
        let firsts = [Some(1)].into_iter().chain(self.0.iter().map(|range| range.last.checked_add(1)));
        let lasts = self.0.iter().map(|range| range.first - 1).chain([u16::MAX]);
        let gaps = firsts.zip(lasts).filter_map(|(first, last)| Some(PortRange { first: first?, last }));
        Self(gaps.filter(|gap| gap.first <= gap.last).collect())
    }
}

impl FromIterator<PortRange> for PortSet {
    fn from_iter<I: IntoIterator<Item = PortRange>>(ranges: I) -> Self {
        let mut set = Self::default();
        ranges.into_iter().for_each(|range| set.add(range));
        set
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(text: &str) -> PortSet {
        text.split_whitespace().map(|range| range.parse::<PortRange>().unwrap()).collect()
    }

    #[test]
    fn set_operations_are_exact_at_range_boundaries() {
        assert_eq!(set("9 1-3 4 7-8 65535"), set("1-4 7-9 65535"));
        assert_eq!(set("1-4 7-9 5-6").ranges().len(), 1);
        assert_eq!(PortSet::all().difference(&set("1 80 65535")), set("2-79 81-65534"));
        assert_eq!(set("10-20 30-40").intersection(&set("20-30")), set("20 30"));
        assert!(set("80").difference(&PortSet::all()).is_empty());
        assert_eq!(
            [9, 10, 20, 21].map(|port| set("10-20").contains(Port::new(port).unwrap())),
            [false, true, true, false]
        );
    }
}
