//! Write a Porthole plugin in Rust: implement [`Plugin`] for its settings, and [`export!`] it.
//!
//! ```no_run
//! use porthole_plugin::{Plugin, Request, Result};
//!
//! #[derive(serde::Deserialize)]
//! #[serde(deny_unknown_fields)]
//! struct Token {
//!     header: String,
//! }
//!
//! impl Plugin for Token {
//!     const SECRETS: &[&str] = &["token"];
//!
//!     fn on_request(&self, request: &Request) -> Result<()> {
//!         request.set_header(&self.header, &[porthole_plugin::secret("token")?.into()])
//!     }
//! }
//!
//! porthole_plugin::export!(Token);
//! ```

use serde::de::DeserializeOwned;

pub use crate::bindings::Request;
use crate::bindings::porthole::plugin::injection;
pub use crate::bindings::porthole::plugin::injection::{log, placeholder};

#[doc(hidden)]
pub mod bindings {
    wit_bindgen::generate!({
        path: "../wit",
        pub_export_macro: true,
        export_macro_name: "export_world",
        default_bindings_module: "porthole_plugin::bindings",
    });
}

/// An error is a sentence for the operator.
pub type Result<T> = std::result::Result<T, String>;

/// A plugin is its settings: it is read from the injection's `config` table.
pub trait Plugin: DeserializeOwned {
    /// The keys that the injection's `secrets` table must have.
    const SECRETS: &[&str];

    /// Refuses settings that cannot work, when the policy is applied.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    fn on_request(&self, request: &Request) -> Result<()>;
}

/// The value of a granted secret.
pub fn secret(name: &str) -> Result<String> {
    injection::secret(name).ok_or_else(|| format!("the secret granted as `{name}` is not set"))
}

/// Makes a [`Plugin`] the one that this component exports.
#[macro_export]
macro_rules! export {
    ($plugin:ty) => {
        // A native build only needs to type-check: its linker could not take the world's names.
        #[cfg_attr(not(target_family = "wasm"), allow(dead_code))]
        type PortholeExport = $crate::Exported<$plugin>;
        #[cfg(target_family = "wasm")]
        $crate::bindings::export_world!(PortholeExport);
    };
}

#[doc(hidden)]
pub struct Exported<P>(std::marker::PhantomData<P>);

impl<P: Plugin> bindings::Guest for Exported<P> {
    fn check() -> Result<()> {
        let granted = injection::secret_names();
        if let Some(unknown) = granted.iter().find(|name| !P::SECRETS.contains(&name.as_str())) {
            return Err(format!("unknown field `{unknown}`, expected `{}`", P::SECRETS.join("`, `")));
        }
        if let Some(missing) = P::SECRETS.iter().find(|name| !granted.iter().any(|granted| granted == *name))
        {
            return Err(format!("it needs a secret: write secrets = {{ {missing} = \"<stored secret>\" }}"));
        }
        configured::<P>()?.check()
    }

    fn on_request(request: &Request) -> Result<()> {
        configured::<P>()?.on_request(request)
    }
}

fn configured<P: Plugin>() -> Result<P> {
    serde_json::from_str(&injection::config()).map_err(|error| {
        // The place is in JSON that the policy's author never saw.
        let message = error.to_string();
        message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message).to_owned()
    })
}
