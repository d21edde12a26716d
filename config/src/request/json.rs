//! JSON that every parser reads alike. Values stay as text, since a tree of a hostile body is many times its size.

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::HashSet;
use std::fmt;
use std::str::FromStr;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde::ser::Serializer;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::gap::{Gap, Known, require};
use crate::Invalid;

const MAX_VALUES: usize = 1_000_000;

checked_string! {
    /// A JSON pointer (RFC 6901).
    pub(crate) Pointer, "a JSON pointer such as \"/model\""
}

impl FromStr for Pointer {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if !text.starts_with('/') {
            bail!(
                "{text:?} is not a JSON pointer: write \"/{}\"",
                text.trim_start_matches("$.").replace('.', "/")
            );
        } else if text.split('/').any(|segment| segment == "*") {
            bail!(
                "{text:?} has a wildcard, but a JSON pointer names one place, such as \"/messages/0/role\""
            );
        } else if text.split('/').nth(1).is_some_and(|first| first.parse::<usize>().is_ok()) {
            bail!(
                "{text:?} starts with an index; leave it out, since a pointer applies to each item of a body that is a list"
            );
        } else if text.split('~').skip(1).any(|rest| !rest.starts_with(['0', '1'])) {
            bail!("{text:?} is not a JSON pointer: write ~0 for ~, and ~1 for a / within a key");
        }
        Ok(Self(text.into()))
    }
}

impl Pointer {
    pub(super) fn segments(&self) -> impl Iterator<Item = String> {
        self.as_str().split('/').skip(1).map(|segment| segment.replace("~1", "/").replace("~0", "~"))
    }
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Json<'a>(#[serde(borrow)] &'a RawValue);

/// An object's members, in the order written.
pub(super) struct Object<'a>(pub(super) Vec<(String, Json<'a>)>);

impl<'a> Json<'a> {
    /// Refuses duplicate keys, of which some parsers take the first and others the last.
    pub(super) fn parse(bytes: &'a [u8]) -> Known<Self> {
        const MALFORMED: &str = "it is not valid JSON in UTF-8, or is nested more than 128 deep";
        let (left, reason) = (Cell::new(MAX_VALUES), Cell::new(MALFORMED));
        let checked = Check { left: &left, reason: &reason }
            .deserialize(&mut serde_json::Deserializer::from_slice(bytes));
        checked.and_then(|()| serde_json::from_slice(bytes)).map_err(|_| Gap::Unreadable(reason.get()))
    }

    pub(super) fn of(raw: &'a RawValue) -> Self {
        Self(raw)
    }

    pub(super) fn source(self) -> &'a str {
        self.0.get()
    }

    pub(super) fn is_null(self) -> bool {
        self.source() == "null"
    }

    pub(super) fn object(self) -> Option<Object<'a>> {
        self.read()
    }

    pub(super) fn items(self) -> Option<Vec<Self>> {
        self.read()
    }

    pub(super) fn string(self) -> Option<String> {
        self.read()
    }

    pub(super) fn read<T: Deserialize<'a>>(self) -> Option<T> {
        serde_json::from_str(self.source()).ok()
    }

    /// A string's contents, `true`, `false`, or a number in its shortest form, so that `1e2` is `100`.
    pub(super) fn scalar(self) -> Option<String> {
        let integer = || self.read::<i128>().map(|integer| integer.to_string());
        let float = || self.read::<f64>().map(|float| float.to_string());
        self.string()
            .or_else(|| self.read::<bool>().map(|flag| flag.to_string()))
            .or_else(integer)
            .or_else(float)
    }

    /// `None` for a missing value, and for `null`.
    pub(super) fn at(self, pointer: &Pointer) -> Known<Option<Self>> {
        pointer.segments().try_fold(Some(self), |parent, segment| {
            match parent.map(|parent| (parent, parent.object())) {
                Some((_, Some(object))) => object.get(&segment),
                Some((parent, None)) => {
                    let item = parent
                        .items()
                        .zip(segment.parse().ok())
                        .and_then(|(items, at): (_, usize)| items.get(at).copied());
                    Ok(item.filter(|item| !item.is_null()))
                }
                None => Ok(None),
            }
        })
    }
}

impl<'a> Object<'a> {
    /// `None` for a missing member, and for `null`. Go's parser ignores the case of keys, so another spelling of `key`
    /// is refused.
    pub(super) fn get(&self, key: &str) -> Known<Option<Json<'a>>> {
        let fold = |text: &str| {
            String::from_iter(text.chars().flat_map(char::to_uppercase).flat_map(char::to_lowercase))
        };
        let (folded, mut found) = (fold(key), None);
        for (name, value) in self.0.iter().filter(|(name, _)| fold(name) == folded) {
            require(name == key, "a JSON key that a rule reads is also spelled in another case")?;
            found = Some(*value).filter(|value| !value.is_null());
        }
        Ok(found)
    }

    pub(super) fn has_only(&self, keys: &[&str]) -> bool {
        self.0.iter().all(|(key, _)| keys.contains(&key.as_str()))
    }

    /// The object with one member replaced or added. The other members keep their bytes.
    pub(super) fn with(&self, key: &str, value: &impl Serialize) -> Option<Box<RawValue>> {
        let value = serde_json::value::to_raw_value(value).ok()?;
        let others = self.0.iter().filter(|(name, _)| name != key).cloned();
        serde_json::value::to_raw_value(&Object(others.chain([(key.into(), Json::of(&value))]).collect()))
            .ok()
    }
}

impl Serialize for Object<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Object<'de> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<Self, A::Error> {
        while let Some(member) = members.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

/// Visits a whole document, and keeps nothing.
#[derive(Clone, Copy)]
struct Check<'a> {
    /// How many more values the document may have.
    left: &'a Cell<usize>,
    reason: &'a Cell<&'static str>,
}

impl Check<'_> {
    fn refuse<E: de::Error>(self, reason: &'static str) -> E {
        self.reason.set(reason);
        E::custom(reason)
    }
}

impl<'de> DeserializeSeed<'de> for Check<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        let left = self.left.get().checked_sub(1);
        self.left.set(left.ok_or_else(|| self.refuse("its JSON has more than 1,000,000 values"))?);
        deserializer.deserialize_any(self)
    }
}

macro_rules! accept {
    ($($method:ident($($type:ty)?)),*) => {$(
        fn $method<E>(self $(, _: $type)?) -> Result<(), E> {
            Ok(())
        }
    )*};
}

impl<'de> Visitor<'de> for Check<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("JSON")
    }

    accept!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(self)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        #[derive(Deserialize)]
        struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

        let mut keys = HashSet::new();
        while let Some(Key(key)) = members.next_key()? {
            // A parser in C would end the key at the NUL.
            if key.contains('\0') || !keys.insert(key) {
                return Err(self.refuse("its JSON has a duplicate key, or a key with a NUL"));
            }
            members.next_value_seed(self)?;
        }
        Ok(())
    }
}
