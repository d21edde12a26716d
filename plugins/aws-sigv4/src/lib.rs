//! Re-signs AWS SigV4 requests that a guest's SDK has signed with placeholders, using the real key and the current
//! time.

mod canonical;
mod chunks;
mod signer;

use std::collections::BTreeSet;

use porthole_plugin::{Outcome, Plugin, Request, Result, Step, secret};

use crate::canonical::parameters;
use crate::signer::{ALGORITHM, Signer, digest};

/// Services other than S3 sign the body's hash without sending it in a header, so the body must be buffered and hashed.
const MAX_HASHED_BYTES: u32 = 16 << 20;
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
    headers: BTreeSet<String>,
    is_presigned: bool,
}

porthole_plugin::export!(AwsSigV4);

impl Plugin for AwsSigV4 {
    const SECRETS: &[&str] = &["access_key_id", "secret_access_key"];
    const OPTIONAL_SECRETS: &[&str] = &["session_token"];

    fn on_request(&self, request: &Request) -> Result<Outcome> {
        let mut scope = match self.signing_scope(request) {
            Ok(Some(scope)) => scope,
            Ok(None) => return Ok(Outcome::Forward),
            Err(reason) => return Ok(Outcome::refuse(reason)),
        };
        let is_s3 = scope.service.starts_with("s3");
        let payload = match request.header("x-amz-content-sha256") {
            Some(declared) => declared,
            None if is_s3 => {
                request.set("x-amz-content-sha256", "UNSIGNED-PAYLOAD")?;
                scope.headers.insert("x-amz-content-sha256".into());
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

        let signer = Signer::new(&secret("secret_access_key")?, &scope.region, &scope.service);
        let signed = self.prepare(request, &scope, &signer)?;
        let canonical = canonical::request(request, self.normalize_path.unwrap_or(!is_s3), &signed, &payload);
        let signature = signer.sign("", &[&digest(&canonical)]);
        let (credential, signed) =
            (format!("{}/{}", secret("access_key_id")?, signer.scope), signed.join(";"));
        request.set(
            "authorization",
            format!("{ALGORITHM} Credential={credential}, SignedHeaders={signed}, Signature={signature}"),
        )?;
        if payload.starts_with("STREAMING-AWS4-HMAC-SHA256-PAYLOAD") {
            chunks::save_state(&signer, &signature)?;
            request.filter_body();
        }
        Ok(Outcome::Forward)
    }

    fn on_body(&self, bytes: Vec<u8>, is_last: bool) -> Result<Step> {
        chunks::sign(bytes, is_last)
    }
}

impl AwsSigV4 {
    /// Returns `None` if the request should be forwarded unchanged, because it is meant to be unsigned or has other
    /// credentials. An error is shown to the guest.
    fn signing_scope(&self, request: &Request) -> Result<Option<SigningScope>> {
        let query = parameters(request);
        let in_query = |name: &str| {
            let (_, value) = query.iter().find(|(own, _)| own == name.as_bytes())?;
            Some(String::from_utf8_lossy(value).into_owned())
        };
        let authorization = request.header("authorization").unwrap_or_default();
        let in_header =
            |name| authorization.split([' ', ',']).find_map(|part| part.strip_prefix(name)).map(String::from);
        // Re-signing a request that has other credentials would change whose request it is. The gateway decides whether
        // such credentials may pass.
        let credential =
            in_query("X-Amz-Credential").or(in_query("AWSAccessKeyId")).or(request.header("authorization"));
        if credential.is_some_and(|credential| !has_placeholder(&credential)) {
            return Ok(None);
        }
        if authorization.starts_with("AWS4-ECDSA") {
            return Err("SigV4A cannot be signed again: use a regional endpoint".into());
        }

        let presigned = in_query("X-Amz-Credential").zip(in_query("X-Amz-SignedHeaders"));
        let is_presigned = presigned.is_some();
        let scope = match (
            presigned.or(in_header("Credential=").zip(in_header("SignedHeaders="))),
            &self.region,
            &self.service,
        ) {
            (Some((credential, headers)), ..) => {
                let [_, _, region, service, "aws4_request"] = credential.split('/').collect::<Vec<_>>()[..]
                else {
                    return Err("the signature's credential is malformed".into());
                };
                SigningScope {
                    region: region.into(),
                    service: service.into(),
                    headers: headers.split(';').map(String::from).collect(),
                    is_presigned,
                }
            }
            (None, Some(region), Some(service)) => {
                let names = request.headers().into_iter().map(|(name, _)| name);
                let headers =
                    names.filter(|name| name.starts_with("x-amz-") || name == "content-type").collect();
                SigningScope { region: region.clone(), service: service.clone(), headers, is_presigned }
            }
            _ => return Ok(None),
        };
        for (what, only, wanted) in
            [("region", &self.region, &scope.region), ("service", &self.service, &scope.service)]
        {
            if let Some(only) = only.as_ref().filter(|only| *only != wanted) {
                return Err(format!("requests are signed only for the {what} {only}"));
            }
        }
        Ok(Some(scope))
    }

    /// Sets the real date and session token, removes any presigning parameters, and returns the names of the headers to
    /// sign.
    fn prepare(&self, request: &Request, scope: &SigningScope, signer: &Signer) -> Result<Vec<String>> {
        if let Some(query) = request.query().filter(|_| scope.is_presigned) {
            let rest: Vec<_> = query
                .split('&')
                .filter(|pair| !PRESIGNING.contains(&pair.split('=').next().unwrap_or_default()))
                .collect();
            request.set_query(Some(&*rest.join("&")).filter(|rest| !rest.is_empty()))?;
        }
        let token =
            porthole_plugin::is_granted("session_token").then(|| secret("session_token")).transpose()?;
        request.set_header(TOKEN, token.map(String::into_bytes).as_slice())?;
        request.set("x-amz-date", signer.time.as_str())?;

        let is_signed = |name: &String| match name.as_str() {
            TOKEN => self.sign_session_token.unwrap_or(true),
            "host" | "x-amz-date" => true,
            _ => scope.headers.contains(name) && !NEVER_SIGNED.contains(&name.as_str()),
        };
        let present: BTreeSet<_> =
            request.headers().into_iter().map(|(name, _)| name).filter(is_signed).collect();
        Ok(Vec::from_iter(present))
    }
}

/// Matches the placeholders' common prefix. The access key id may be the placeholder of any variable in `env`, and the
/// host tells the plugin only one placeholder.
fn has_placeholder(credential: &str) -> bool {
    credential.contains("porthole-placeholder-")
}
