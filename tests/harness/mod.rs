//! The test harness. [`World`] builds an isolated Porthole installation for one test, and removes it on drop.

mod api_key;
mod approvals;
mod assertions;
mod churn;
mod client;
mod cluster;
mod images;
mod injection;
mod internet;
mod load;
mod minio;
mod mock_vmm;
mod model_api;
mod ordinary_user;
mod pebble;
mod postgres;
mod process;
#[path = "../../src/demo/dns_server.rs"]
mod resolver;
mod sandbox;
#[path = "../../src/demo/search.rs"]
mod search;
mod terminal;
mod webhook;
mod world;

pub(crate) use self::api_key::*;
pub(crate) use self::assertions::*;
pub(crate) use self::churn::*;
pub(crate) use self::client::*;
pub(crate) use self::cluster::*;
pub(crate) use self::images::*;
pub(crate) use self::injection::*;
pub(crate) use self::internet::*;
pub(crate) use self::load::*;
pub(crate) use self::minio::*;
pub(crate) use self::mock_vmm::*;
pub(crate) use self::model_api::*;
pub(crate) use self::ordinary_user::*;
pub(crate) use self::pebble::*;
pub(crate) use self::postgres::*;
pub(crate) use self::process::*;
pub(crate) use self::resolver::Resolver;
pub(crate) use self::sandbox::*;
pub(crate) use self::search::Search;
pub(crate) use self::terminal::*;
pub(crate) use self::webhook::*;
pub(crate) use self::world::*;

/// Turns each `fn(Driver)` into two tests, for the process driver and for a VM.
macro_rules! on_both_drivers {
    ($($test:ident),* $(,)?) => {
        mod process {
            $(#[test] fn $test() { super::$test(porthole_config::sandbox::Driver::Process) })*
        }
        mod vm {
            $(#[test] fn $test() { super::$test(*crate::harness::VM) })*
        }
    };
}

pub(crate) use on_both_drivers;
