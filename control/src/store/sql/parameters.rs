//! Converts Rust values to query parameters.

use porthole_config::{Digest, HostName, Name, SandboxId, ScopedName};
use rusqlite::types::Value;
use serde::Serialize;

use super::row::Json;
use crate::error::Result;

/// A value, or a tuple or array of values, that fills a query's placeholders from left to right.
pub(crate) trait Parameters: Sized {
    fn append_to(self, values: &mut Vec<Value>) -> Result<()>;

    fn values(self) -> Result<Vec<Value>> {
        let mut values = Vec::new();
        self.append_to(&mut values).map(|()| values)
    }
}

/// Implements `Parameters` for types that fill one placeholder, after the given conversion.
macro_rules! scalars {
    ($($kind:ty),* => $convert:expr) => {$(
        impl Parameters for $kind {
            fn append_to(self, values: &mut Vec<Value>) -> Result<()> {
                values.push($convert(self).into());
                Ok(())
            }
        }
    )*};
}

scalars!(bool, u16, u32, i64 => i64::from);
scalars!(&str, &String, String => String::from);
scalars!(&Name, &HostName, &SandboxId, &Digest => ToString::to_string);
scalars!(&[u8], Vec<u8> => Vec::<u8>::from);
scalars!(Value => std::convert::identity);

/// Fills two placeholders: the tenant, and then the name.
impl Parameters for &ScopedName {
    fn append_to(self, values: &mut Vec<Value>) -> Result<()> {
        (&self.tenant, &self.name).append_to(values)
    }
}

/// `None` is a single NULL, so `T` must fill one placeholder.
impl<T: Parameters> Parameters for Option<T> {
    fn append_to(self, values: &mut Vec<Value>) -> Result<()> {
        match self {
            Some(value) => value.append_to(values),
            None => Value::Null.append_to(values),
        }
    }
}

impl<T: Serialize> Parameters for Json<T> {
    fn append_to(self, values: &mut Vec<Value>) -> Result<()> {
        serde_json::to_string(&self.0).map_err(anyhow::Error::new)?.append_to(values)
    }
}

impl<T: Parameters, const N: usize> Parameters for [T; N] {
    fn append_to(self, values: &mut Vec<Value>) -> Result<()> {
        self.into_iter().try_for_each(|value| value.append_to(values))
    }
}

impl Parameters for Vec<Value> {
    fn append_to(self, values: &mut Vec<Value>) -> Result<()> {
        values.extend(self);
        Ok(())
    }
}

impl Parameters for () {
    fn append_to(self, _: &mut Vec<Value>) -> Result<()> {
        Ok(())
    }
}

/// Implements `Parameters` for tuples of every length up to the number of arguments.
macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first: Parameters, $($rest: Parameters),*> Parameters for ($first, $($rest,)*) {
            #[allow(non_snake_case)]
            fn append_to(self, values: &mut Vec<Value>) -> Result<()> {
                let ($first, $($rest,)*) = self;
                $first.append_to(values)?;
                ($($rest,)*).append_to(values)
            }
        }
        tuples!($($rest)*);
    };
}

tuples!(A B C D E F G H I J K L M N O P);
