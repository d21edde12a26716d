//! Signs again, with the real key and the real time, what a guest's SDK has signed with placeholders.

mod canonical;
mod chunks;
mod signer;

use std::collections::BTreeSet;

use porthole_plugin::{Outcome, Plugin, Request, Result, Step, secret};

use crate::canonical::parameters;
use crate::signer::{ALGORITHM, Signer, digest};

/// Services other than S3 sign a hash of the body without saying it, so the body has to be read.
const MAX_HASHED_BYTES: u32 = 16 << 20;
const TOKEN: &str = "x-amz-security-token";
/// They do not pass a hop as they are.
const NEVER_SIGNED: [&str; 5] = ["authorization", "connection", "expect", "te", "transfer-encoding"];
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
    /// Each refuses any other. With both, a request that is not signed at all is signed too.
    region: Option<String>,
    service: Option<String>,
    /// Every service does, but S3.
    normalize_path: Option<bool>,
    /// A few services want the token added only after signing.
    sign_session_token: Option<bool>,
}

/// What the guest's own signature says.
struct Wish {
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
        let mut wish = match self.wish(request) {
            Ok(Some(wish)) => wish,
            Ok(None) => return Ok(Outcome::Forward),
            Err(reason) => return Ok(Outcome::refuse(reason)),
        };
        let is_s3 = wish.service.starts_with("s3");
        let payload = match request.header("x-amz-content-sha256") {
            Some(declared) => declared,
            None if is_s3 => {
                request.set("x-amz-content-sha256", "UNSIGNED-PAYLOAD")?;
                wish.headers.insert("x-amz-content-sha256".into());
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

        let signer = Signer::new(&secret("secret_access_key")?, &wish.region, &wish.service);
        let signed = self.prepare(request, &wish, &signer)?;
        let canonical = canonical::request(request, self.normalize_path.unwrap_or(!is_s3), &signed, &payload);
        let signature = signer.sign("", &[&digest(&canonical)]);
        let (credential, signed) =
            (format!("{}/{}", secret("access_key_id")?, signer.scope), signed.join(";"));
        request.set(
            "authorization",
            format!("{ALGORITHM} Credential={credential}, SignedHeaders={signed}, Signature={signature}"),
        )?;
        if payload.starts_with("STREAMING-AWS4-HMAC-SHA256-PAYLOAD") {
            chunks::begin(&signer, &signature)?;
            request.filter_body();
        }
        Ok(Outcome::Forward)
    }

    fn on_body(&self, bytes: Vec<u8>, is_last: bool) -> Result<Step> {
        chunks::sign(bytes, is_last)
    }
}

impl AwsSigV4 {
    /// `None` for a request that is meant to go unsigned, or has other credentials. An error is for the guest.
    fn wish(&self, request: &Request) -> Result<Option<Wish>> {
        let query = parameters(request);
        let in_query = |name: &str| {
            let (_, value) = query.iter().find(|(own, _)| own == name.as_bytes())?;
            Some(String::from_utf8_lossy(value).into_owned())
        };
        let authorization = request.header("authorization").unwrap_or_default();
        let in_header =
            |name| authorization.split([' ', ',']).find_map(|part| part.strip_prefix(name)).map(String::from);
        // To sign it would change whose request it is. The gateway decides whether such credentials may pass.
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
        let wish = match (
            presigned.or(in_header("Credential=").zip(in_header("SignedHeaders="))),
            &self.region,
            &self.service,
        ) {
            (Some((credential, headers)), ..) => {
                let [_, _, region, service, "aws4_request"] = credential.split('/').collect::<Vec<_>>()[..]
                else {
                    return Err("the signature's credential is malformed".into());
                };
                Wish {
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
                Wish { region: region.clone(), service: service.clone(), headers, is_presigned }
            }
            _ => return Ok(None),
        };
        for (what, only, wanted) in
            [("region", &self.region, &wish.region), ("service", &self.service, &wish.service)]
        {
            if let Some(only) = only.as_ref().filter(|only| *only != wanted) {
                return Err(format!("requests are signed only for the {what} {only}"));
            }
        }
        Ok(Some(wish))
    }

    /// Puts the real time and token in, and returns the headers to sign.
    fn prepare(&self, request: &Request, wish: &Wish, signer: &Signer) -> Result<Vec<String>> {
        if let Some(query) = request.query().filter(|_| wish.is_presigned) {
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
            _ => wish.headers.contains(name) && !NEVER_SIGNED.contains(&name.as_str()),
        };
        let present: BTreeSet<_> =
            request.headers().into_iter().map(|(name, _)| name).filter(is_signed).collect();
        Ok(Vec::from_iter(present))
    }
}

/// The key's id may be the placeholder of any variable in `env`, and the host tells only one of them.
fn has_placeholder(credential: &str) -> bool {
    credential.contains("porthole-placeholder-")
}
