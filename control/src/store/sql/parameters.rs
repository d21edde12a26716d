//! Converts Rust values to query parameters.

use rusqlite::types::Value;
use serde::Serialize;

use super::row::Json;
use crate::store::error::Result;

pub(crate) trait Parameter {
    fn value(self) -> Result<Value>;
}

pub(crate) trait Parameters {
    fn values(self) -> Result<Vec<Value>>;
}

macro_rules! parameters {
    ($($kind:ty => $into:ty),*) => {$(
        impl Parameter for $kind {
            fn value(self) -> Result<Value> {
                Ok(<$into>::from(self).into())
            }
        }
    )*};
}

parameters!(bool => i64, u16 => i64, u32 => i64, i64 => i64, &str => String, &String => String, String => String);
parameters!(&[u8] => Vec<u8>, Vec<u8> => Vec<u8>);

impl<T: Parameter> Parameter for Option<T> {
    fn value(self) -> Result<Value> {
        self.map_or(Ok(Value::Null), T::value)
    }
}

impl<T: Serialize> Parameter for Json<T> {
    fn value(self) -> Result<Value> {
        Ok(serde_json::to_string(&self.0).map_err(anyhow::Error::new)?.into())
    }
}

impl<T: Parameter, const N: usize> Parameters for [T; N] {
    fn values(self) -> Result<Vec<Value>> {
        self.into_iter().map(T::value).collect()
    }
}

impl Parameters for Vec<Value> {
    fn values(self) -> Result<Vec<Value>> {
        Ok(self)
    }
}

/// Implements `Parameters` for tuples of every length up to the number of arguments.
macro_rules! tuples {
    () => {
        impl Parameters for () {
            fn values(self) -> Result<Vec<Value>> {
                Ok(Vec::new())
            }
        }
    };
    ($first:ident $($rest:ident)*) => {
        impl<$first: Parameter, $($rest: Parameter),*> Parameters for ($first, $($rest,)*) {
            #[allow(non_snake_case)]
            fn values(self) -> Result<Vec<Value>> {
                let ($first, $($rest,)*) = self;
                Ok(vec![$first.value()?, $($rest.value()?),*])
            }
        }
        tuples!($($rest)*);
    };
}

tuples!(A B C D E F G H I J K L M N O P Q);
