//! Re-signs AWS SigV4 requests that a guest's SDK has signed with placeholders, using the real key and the current
//! time.

mod canonical;
mod chunks;
mod credentials;
mod guest_signature;
mod head;
mod signer;
mod v2;

use porthole_plugin::{Outcome, Plugin, Request, Response, Result, Step, guest_may_send};

use crate::credentials::Credentials;
use crate::guest_signature::{GuestSignature, is_signed_form, key_ids};
use crate::head::Head;
use crate::signer::{ALGORITHM, Signer, digest};

/// Services other than S3 sign the body's hash without sending it in a header, so the body must be buffered and hashed.
const MAX_HASHED_BYTES: u32 = 16 << 20;
/// The services that sign as S3 does. `s3tables`, `s3vectors` and `s3files` are not among them.
const S3_SERVICES: [&str; 4] = ["s3", "s3-object-lambda", "s3-outposts", "s3express"];
const TOKEN: &str = "x-amz-security-token";
/// Headers that may change on the way to AWS, which would invalidate the signature.
const NEVER_SIGNED: [&str; 5] = ["authorization", "connection", "expect", "te", "transfer-encoding"];
/// The query parameters of a presigned URL.
const PRESIGNING: [&str; 7] = [
    "X-Amz-Algorithm",
    "X-Amz-Credential",
    "X-Amz-Date",
    "X-Amz-Expires",
    "X-Amz-Security-Token",
    "X-Amz-Signature",
    "X-Amz-SignedHeaders",
];

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AwsSigV4 {
    /// If set, `region` and `service` each refuse requests for any other value. If both are set, unsigned requests are
    /// signed too.
    region: Option<String>,
    service: Option<String>,
    /// By default, true for every service but S3.
    normalize_path: Option<bool>,
    /// By default true. A few services require the session token to be left out of the signature.
    sign_session_token: Option<bool>,
}

/// The scope and the headers to sign, normally taken from the guest's own signature.
struct SigningScope {
    region: String,
    service: String,
    headers: Vec<String>,
}

porthole_plugin::export!(AwsSigV4);

impl Plugin for AwsSigV4 {
    const SECRETS: &[&str] = &["access_key_id", "secret_access_key"];
    const OPTIONAL_SECRETS: &[&str] = &["session_token"];
    const KEEPS_INSTANCE: bool = true;

    fn on_request(&self, request: &Request) -> Result<Outcome> {
        let head = &mut Head::of(request);
        let key_ids = key_ids(head);
        let signature = match GuestSignature::of(head, &key_ids).and_then(|signature| self.allow(signature)) {
            Ok(signature) => signature,
            Err(reason) => return Ok(Outcome::refuse(reason)),
        };
        let service = match &signature {
            GuestSignature::V4 { service, .. } => Some(service.as_str()),
            GuestSignature::V2 => Some("s3"),
            GuestSignature::Unsigned => self.region.as_ref().and(self.service.as_deref()),
            GuestSignature::Foreign => None,
        };
        match service.map_or(Some(false), |service| is_signed_form(head, S3_SERVICES.contains(&service))) {
            None => return Ok(Outcome::NeedBody(MAX_HASHED_BYTES)),
            Some(true) => {
                return Ok(Outcome::refuse("a form that holds its own signature cannot be signed again"));
            }
            Some(false) => {}
        }
        if service == Some("sts") && !guest_may_send("authorization") {
            request.watch_response_body();
        }
        let keys = &Credentials::for_guest(key_ids.first().map_or("", String::as_str))?;
        match (signature, &self.region, &self.service) {
            // Re-signing would change whose request it is. The gateway decides whether other credentials may pass.
            (GuestSignature::Foreign, ..) => Ok(Outcome::Forward),
            (GuestSignature::V4 { region, service, headers }, ..) => {
                self.sign(head, keys, SigningScope { region, service, headers })
            }
            (GuestSignature::V2, Some(region), _) => {
                // Only SigV4 restricts a signature to a region.
                v2::remove_presigning(head)?;
                let scope = SigningScope::assumed(head, region, "s3");
                self.sign(head, keys, scope)
            }
            (GuestSignature::V2, None, _) => {
                v2::remove_presigning(head)?;
                set_session_token(head, keys)?;
                v2::sign(head, keys).map(|()| Outcome::Forward)
            }
            (GuestSignature::Unsigned, Some(region), Some(service)) => {
                let scope = SigningScope::assumed(head, region, service);
                self.sign(head, keys, scope)
            }
            (GuestSignature::Unsigned, ..) => Ok(Outcome::Forward),
        }
    }

    fn on_response(&self, response: &Response) -> Result<()> {
        credentials::seal_in(response)
    }

    fn on_body(&self, bytes: Vec<u8>, is_last: bool) -> Result<Step> {
        chunks::sign(bytes, is_last)
    }
}

impl AwsSigV4 {
    /// Refuses a signature for a region or service other than the configured one. An error is shown to the guest.
    fn allow(&self, signature: GuestSignature) -> Result<GuestSignature> {
        let (region, service) = match &signature {
            GuestSignature::V4 { region, service, .. } => (Some(region.as_str()), Some(service.as_str())),
            GuestSignature::V2 => (None, Some("s3")),
            GuestSignature::Unsigned | GuestSignature::Foreign => (None, None),
        };
        for (what, only, wanted) in [("region", &self.region, region), ("service", &self.service, service)] {
            if let Some((only, _)) = only.as_deref().zip(wanted).filter(|(only, wanted)| only != wanted) {
                return Err(format!("requests are signed only for the {what} {only}"));
            }
        }
        Ok(signature)
    }

    fn sign(&self, head: &mut Head<'_>, keys: &Credentials, mut scope: SigningScope) -> Result<Outcome> {
        let request = head.request;
        let is_s3 = S3_SERVICES.contains(&scope.service.as_str());
        let payload = match head.header("x-amz-content-sha256") {
            Some(declared) => declared,
            None if is_s3 => {
                head.set("x-amz-content-sha256", "UNSIGNED-PAYLOAD")?;
                scope.headers.push("x-amz-content-sha256".into());
                "UNSIGNED-PAYLOAD".into()
            }
            None if request.is_body_whole() => digest(&request.body()),
            None if request.body().is_empty() => return Ok(Outcome::NeedBody(MAX_HASHED_BYTES)),
            None => {
                return Ok(Outcome::refuse(
                    "a body of 16 MiB or more can be signed only if x-amz-content-sha256 is sent",
                ));
            }
        };
        if payload.ends_with("-EVENTS") {
            return Ok(Outcome::refuse("a stream of signed events cannot be signed again"));
        }

        let signer = Signer::current(&keys.secret_key, &scope.region, &scope.service);
        prepare(head, keys, &signer)?;
        let signed = self.signed_headers(head, &scope);
        let canonical = canonical::request(head, self.normalize_path.unwrap_or(!is_s3), &signed, &payload);
        let signature = signer.sign("", &[&digest(&canonical)]);
        let credential = [ALGORITHM, " Credential=", &keys.key_id, "/", &signer.scope].concat();
        request.set(
            "authorization",
            [&credential, ", SignedHeaders=", &signed.join(";"), ", Signature=", &signature].concat(),
        )?;
        if payload.starts_with("STREAMING-AWS4-HMAC-SHA256-PAYLOAD") {
            chunks::save_state(&signer, &signature)?;
            request.filter_body();
        }
        Ok(Outcome::Forward)
    }

    /// The sorted names of the headers to sign.
    fn signed_headers<'a>(&self, head: &'a Head<'_>, scope: &SigningScope) -> Vec<&'a str> {
        let is_signed = |name: &&str| match *name {
            TOKEN => self.sign_session_token.unwrap_or(true),
            "host" | "x-amz-date" => true,
            name => scope.headers.iter().any(|own| own == name) && !NEVER_SIGNED.contains(&name),
        };
        let mut names = Vec::from_iter(head.names().filter(is_signed));
        names.sort_unstable();
        names.dedup();
        names
    }
}

impl SigningScope {
    /// For a request that has no SigV4 signature to take the scope from.
    fn assumed(head: &Head<'_>, region: &str, service: &str) -> Self {
        let names = head.names().filter(|name| name.starts_with("x-amz-") || *name == "content-type");
        let headers = names.map(String::from).collect();
        Self { region: region.into(), service: service.into(), headers }
    }
}

/// Removes any presigning parameters, and sets the real date and session token.
fn prepare(head: &mut Head<'_>, keys: &Credentials, signer: &Signer) -> Result<()> {
    if head.parameters.iter().any(|(name, _)| name == b"X-Amz-Credential") {
        head.remove_parameters(|name| PRESIGNING.contains(&name))?;
    }
    set_session_token(head, keys)?;
    head.set("x-amz-date", signer.time.as_str())
}

fn set_session_token(head: &mut Head<'_>, keys: &Credentials) -> Result<()> {
    match &keys.session_token {
        Some(token) => head.set(TOKEN, token.as_str()),
        None => head.remove(TOKEN),
    }
}
