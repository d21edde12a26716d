//! SigV4's signing key for one day, region and service, and the signatures made with it.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, UNIX_EPOCH};

use porthole_plugin::crypto::{hmac_sha256, sha256};

pub const ALGORITHM: &str = "AWS4-HMAC-SHA256";

pub struct Signer {
    pub key: Vec<u8>,
    /// The signing time, such as `20150830T123600Z`.
    pub time: String,
    pub scope: String,
}

/// The last signer, with the second, the secret, the region and the service that it is for.
type Last = Option<(u64, [String; 3], Rc<Signer>)>;

impl Signer {
    /// Requests within one second share a signer, since making one costs as much as a signature.
    pub fn current(secret: &str, region: &str, service: &str) -> Rc<Self> {
        thread_local!(static LAST: RefCell<Last> = const { RefCell::new(None) });
        let (second, inputs) = (porthole_plugin::now() / 1000, [secret, region, service]);
        LAST.with_borrow_mut(|last| {
            last.take_if(|(own_second, own_inputs, _)| *own_second != second || *own_inputs != inputs);
            let new =
                || (second, inputs.map(String::from), Rc::new(Self::new(second, secret, region, service)));
            Rc::clone(&last.get_or_insert_with(new).2)
        })
    }

    fn new(second: u64, secret: &str, region: &str, service: &str) -> Self {
        let now = UNIX_EPOCH + Duration::from_secs(second);
        let time = humantime::format_rfc3339_seconds(now).to_string().replace(['-', ':'], "");
        let scope = format!("{}/{region}/{service}/aws4_request", &time[..8]);
        let derive = |key: Vec<u8>, part: &str| hmac_sha256(&key, part.as_bytes());
        Self { key: scope.split('/').fold(format!("AWS4{secret}").into_bytes(), derive), time, scope }
    }

    /// `kind` is empty for a request's head, and otherwise `-PAYLOAD` or `-TRAILER`.
    pub fn sign(&self, kind: &str, lines: &[&str]) -> String {
        let text = [ALGORITHM, kind, "\n", &self.time, "\n", &self.scope, "\n", &lines.join("\n")].concat();
        hex(&hmac_sha256(&self.key, text.as_bytes()))
    }
}

pub fn digest(data: &[u8]) -> String {
    hex(&sha256(data))
}

fn hex(bytes: &[u8]) -> String {
    let digits = |byte: &u8| [byte >> 4, byte & 15].map(|nibble| b"0123456789abcdef"[usize::from(nibble)]);
    String::from_utf8(Vec::from_iter(bytes.iter().map(digits)).into_flattened())
        .expect("hex digits are ASCII")
}
