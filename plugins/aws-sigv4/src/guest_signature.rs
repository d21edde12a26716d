//! Finds out whether the guest signed a request, with whose key, and in which version.

use std::collections::BTreeSet;

use porthole_plugin::{Request, Result, is_placeholder};

use crate::canonical::{decode_pairs, parameters};
use crate::credentials::Credentials;

pub enum GuestSignature {
    Unsigned,
    /// Some credential in the request is not a placeholder.
    Foreign,
    /// S3's Signature Version 2, which names no region.
    V2,
    V4 {
        region: String,
        service: String,
        headers: BTreeSet<String>,
    },
}

/// The parts of a request that may hold a signature. They are read once, since each call of the host copies them.
pub struct SentCredentials {
    query: Vec<(Vec<u8>, Vec<u8>)>,
    authorizations: Vec<String>,
    /// The access key ids in both.
    pub key_ids: Vec<String>,
}

impl SentCredentials {
    pub fn of(request: &Request) -> Self {
        let headers = request.headers_named(&["authorization".into()]).into_iter();
        let (query, authorizations) =
            (parameters(request), Vec::from_iter(headers.map(|(_, value)| text(&value))));
        let in_query = query.iter().filter(|(name, _)| is_key_id(name)).map(|(_, value)| text(value));
        let all = in_query.chain(authorizations.iter().map(|value| key_id(value).to_owned()));
        let key_ids = all.map(|id| id.split(['/', ':']).next().unwrap_or_default().into()).collect();
        Self { query, authorizations, key_ids }
    }
}

impl GuestSignature {
    /// An error is shown to the guest.
    pub fn of(sent: &SentCredentials) -> Result<Self> {
        let SentCredentials { query, authorizations, key_ids } = sent;
        if key_ids.iter().any(|id| !is_placeholder(id) && Credentials::unseal(id).is_none()) {
            return Ok(Self::Foreign);
        }

        let in_query =
            |name: &str| query.iter().find(|(own, _)| own == name.as_bytes()).map(|(_, value)| text(value));
        let authorization = authorizations.first().map_or("", String::as_str);
        let in_header = |name| field(authorization, name).map(String::from);
        let algorithm = in_query("X-Amz-Algorithm").unwrap_or(authorization.into());
        if algorithm.starts_with("AWS4-ECDSA") {
            return Err("SigV4A cannot be signed again: use a regional endpoint".into());
        }
        let presigned = in_query("X-Amz-Credential").zip(in_query("X-Amz-SignedHeaders"));
        match presigned.or(in_header("Credential=").zip(in_header("SignedHeaders="))) {
            Some((credential, headers)) => match credential.split('/').collect::<Vec<_>>()[..] {
                [_, _, region, service, "aws4_request"] => Ok(Self::V4 {
                    region: region.into(),
                    service: service.into(),
                    headers: headers.split(';').map(String::from).collect(),
                }),
                _ => Err("the signature's credential is malformed".into()),
            },
            None if in_query("SignatureVersion").is_some() => {
                Err("Signature Version 2 can be signed again only for S3".into())
            }
            None if in_query("AWSAccessKeyId").is_some() => Ok(Self::V2),
            None => Ok(Self::Unsigned),
        }
    }
}

/// Whether the request is a form that has a signature among its fields. Returns `None` if that depends on a body that
/// has not been buffered yet.
pub fn is_signed_form(request: &Request, is_s3: bool) -> Option<bool> {
    let kind = || request.header("content-type").unwrap_or_default().to_ascii_lowercase();
    if is_s3 {
        // A presigned POST. S3's other uses of POST all have a query.
        Some(
            request.method() == "POST"
                && request.query().is_none()
                && kind().starts_with("multipart/form-data"),
        )
    } else if kind().starts_with("application/x-www-form-urlencoded") {
        let body = Some(request.body()).filter(|body| !body.is_empty() || request.is_body_whole())?;
        Some(decode_pairs(&String::from_utf8_lossy(&body)).any(|(name, _)| is_key_id(&name)))
    } else {
        Some(false)
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

fn is_key_id(parameter: &[u8]) -> bool {
    parameter.eq_ignore_ascii_case(b"X-Amz-Credential") || parameter.eq_ignore_ascii_case(b"AWSAccessKeyId")
}

/// The part of an `Authorization` value that starts with the key.
fn key_id(authorization: &str) -> &str {
    field(authorization, "Credential=").or(authorization.rsplit(' ').next()).unwrap_or_default()
}

fn field<'a>(authorization: &'a str, name: &str) -> Option<&'a str> {
    authorization.split([' ', ',']).find_map(|part| part.strip_prefix(name))
}
