//! Write a Porthole plugin in Rust: implement [`Plugin`] for its settings, and [`export!`] it.
//!
//! ```no_run
//! use porthole_plugin::{Outcome, Plugin, Request, Result};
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
//!     fn on_request(&self, request: &Request) -> Result<Outcome> {
//!         request.set(&self.header, porthole_plugin::secret("token")?)?;
//!         Ok(Outcome::Forward)
//!     }
//! }
//!
//! porthole_plugin::export!(Token);
//! ```

pub mod credentials;
pub mod token;

use std::any::Any;
use std::cell::Cell;
use std::sync::LazyLock;

use serde::de::DeserializeOwned;

pub use crate::bindings::porthole::plugin::http::{
    Message, Outcome, Refusal, Request, Response, Step, fetch, may_fetch,
};
use crate::bindings::porthole::plugin::injection;
pub use crate::bindings::porthole::plugin::injection::{
    conceal, echo_as, guest_may_send, is_placeholder, is_writable, log, note, now, placeholder, sandbox,
    seal, set_note, store_secret, unseal, visitor,
};
pub use crate::bindings::porthole::plugin::{cache, crypto};

#[doc(hidden)]
pub mod bindings {
    wit_bindgen::generate!({
        path: "../wit",
        world: "websocket-plugin",
        pub_export_macro: true,
        export_macro_name: "export_world",
        default_bindings_module: "porthole_plugin::bindings",
    });
}

/// What the result of [`seal`] starts with.
pub const SEALED_PREFIX: &str = "porthole-sealed-";

/// An error is a message for the operator.
pub type Result<T> = std::result::Result<T, String>;

/// A plugin. The implementing type holds its settings, which are deserialised from the injection's `config` table for
/// each instance.
pub trait Plugin: DeserializeOwned + 'static {
    /// The keys that the injection's `secrets` table must have.
    const SECRETS: &[&str] = &[];
    /// The keys that the injection's `secrets` table may also have.
    const OPTIONAL_SECRETS: &[&str] = &[];

    /// Lets the host use one instance for many calls, which is much faster. Statics, and changes to the settings, then
    /// carry over to the same sandbox's later requests.
    const KEEPS_INSTANCE: bool = false;

    /// Validates the settings when the policy is applied.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    fn on_request(&self, request: &Request) -> Result<Outcome>;

    /// Called with the response, if `on_request` called [`Request::watch_response`].
    fn on_response(&self, _response: &Response) -> Result<()> {
        Ok(())
    }

    /// Called repeatedly until the request's body is consumed, if `on_request` called [`Request::filter_body`].
    fn on_body(&self, bytes: Vec<u8>, _is_last: bool) -> Result<Step> {
        Ok(Step { consumed: bytes.len() as u32, output: bytes, wanted: 0 })
    }

    /// Called with each text message of a WebSocket's client, if `on_request` called [`Request::filter_messages`].
    fn on_message(&self, text: String) -> Result<String> {
        Ok(text)
    }
}

/// The value of a granted secret.
pub fn secret(name: &str) -> Result<String> {
    injection::secret(name).ok_or_else(|| format!("the secret granted as `{name}` is not set"))
}

pub fn is_granted(secret: &str) -> bool {
    // An instance serves one injection, so the names never change.
    static NAMES: LazyLock<Vec<String>> = LazyLock::new(injection::secret_names);
    NAMES.iter().any(|granted| granted == secret)
}

/// Fails unless the secret is granted. Meant for [`Plugin::check`].
pub fn require_secret(name: &str) -> Result<()> {
    is_granted(name)
        .then_some(())
        .ok_or_else(|| format!("it needs a secret: add {name} = \"<stored secret>\" to `secrets`"))
}

/// Fails unless the plugin may fetch `url`. Meant for [`Plugin::check`].
pub fn require_fetch(url: &str) -> Result<()> {
    let host = url.split('/').nth(2).and_then(|authority| authority.split(':').next());
    match host {
        _ if may_fetch(url) => Ok(()),
        Some(host) if url.starts_with("https://") => {
            Err(format!("it needs to call {url}: add fetch = [\"{host}\"] to the injection"))
        }
        _ => Err(format!("{url:?} is not an https URL")),
    }
}

/// Fails unless `name` is a header that plugins may set. Meant for [`Plugin::check`].
pub fn require_header(name: &str) -> Result<()> {
    const PROTECTED: [&str; 8] = [
        "connection",
        "content-encoding",
        "content-length",
        "host",
        "porthole-error",
        "te",
        "transfer-encoding",
        "upgrade",
    ];
    if name.is_empty()
        || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte))
    {
        Err(format!("{name:?} is not the name of a header"))
    } else if PROTECTED.contains(&&*name.to_ascii_lowercase()) {
        Err(format!("no plugin may set the header {name:?}, which routes or frames the request"))
    } else {
        Ok(())
    }
}

impl Request {
    /// The first value of a header, whose name is given in lower case.
    pub fn header(&self, name: &str) -> Option<String> {
        let (_, value) = self.headers_named(&[name.into()]).into_iter().next()?;
        Some(String::from_utf8_lossy(&value).into_owned())
    }

    /// Sets a header to a single value, replacing all existing values.
    pub fn set(&self, name: &str, value: impl Into<Vec<u8>>) -> Result<()> {
        self.set_header(name, &[value.into()])
    }
}

impl Response {
    /// The first value of a header, if it is text.
    pub fn header(&self, name: &str) -> Option<String> {
        let (_, value) = self.headers().into_iter().find(|(own, _)| own.eq_ignore_ascii_case(name))?;
        String::from_utf8(value).ok()
    }
}

impl Outcome {
    /// Denies the request with a 403 response that gives this reason.
    pub fn refuse(reason: impl Into<String>) -> Self {
        Self::Refuse(Refusal { reason: reason.into(), answer: None })
    }
}

/// Exports a [`Plugin`] from this component.
#[macro_export]
macro_rules! export {
    ($plugin:ty) => {
        // A native build only type-checks the plugin, because a native linker rejects the world's symbol names.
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
        let known = [P::SECRETS, P::OPTIONAL_SECRETS].concat();
        match injection::secret_names().iter().find(|name| !known.contains(&name.as_str())) {
            Some(_) if known.is_empty() => return Err("it takes no secrets".into()),
            Some(unknown) => {
                return Err(format!("unknown field `{unknown}`, expected `{}`", known.join("`, `")));
            }
            None => {}
        }
        P::SECRETS.iter().copied().try_for_each(require_secret)?;
        configured::<P>()?.check()
    }

    fn on_request(request: &Request) -> Result<Outcome> {
        configured::<P>()?.on_request(request)
    }

    fn on_response(response: &Response) -> Result<()> {
        configured::<P>()?.on_response(response)
    }

    fn on_body(bytes: Vec<u8>, is_last: bool) -> Result<Step> {
        configured::<P>()?.on_body(bytes, is_last)
    }

    fn on_message(text: String) -> Result<String> {
        configured::<P>()?.on_message(text)
    }
}

fn configured<P: Plugin>() -> Result<&'static P> {
    thread_local!(static SETTINGS: Cell<Option<&'static dyn Any>> = const { Cell::new(None) });
    if P::KEEPS_INSTANCE {
        injection::keep_instance();
    }
    if let Some(settings) = SETTINGS.get().and_then(<dyn Any>::downcast_ref) {
        return Ok(settings);
    }
    let settings: &P = Box::leak(Box::new(read_settings()?));
    SETTINGS.set(Some(settings));
    Ok(settings)
}

fn read_settings<P: Plugin>() -> Result<P> {
    // Log the message of a panic. Otherwise the host would see only a trap.
    std::panic::set_hook(Box::new(|panic| injection::log(&panic.to_string())));
    serde_json::from_str(&injection::config()).map_err(|error| {
        // Drop the line and column: they refer to generated JSON that the policy's author never saw.
        let message = error.to_string();
        message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message).to_owned()
    })
}
