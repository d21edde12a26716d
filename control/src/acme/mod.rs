//! ACME certificates for the previews' wildcard and for custom domains. Control orders them, so that the edge, which
//! faces the internet, holds neither the ACME account nor the means to change DNS.

mod client;
mod renewals;
mod schedule;
mod transport;

pub(crate) use self::client::AcmeClient;
pub(crate) use self::renewals::Renewals;
