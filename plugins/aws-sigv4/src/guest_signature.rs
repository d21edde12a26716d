//! Finds out whether the guest signed a request, with whose key, and in which version.

use porthole_plugin::{Result, is_placeholder};

use crate::credentials::Credentials;
use crate::head::{Head, decode_pairs, text};

pub enum GuestSignature {
    Unsigned,
    /// Some credential in the request is not a placeholder.
    Foreign,
    /// S3's Signature Version 2, which names no region.
    V2,
    V4 {
        region: String,
        service: String,
        headers: Vec<String>,
    },
}

/// The access key ids in a request's query and `Authorization` headers.
pub fn key_ids(head: &Head<'_>) -> Vec<String> {
    let in_query = head.parameters.iter().filter(|(name, _)| is_key_id(name)).map(|(_, value)| text(value));
    let all = in_query.chain(head.values("authorization").map(|value| key_id(&text(value)).to_owned()));
    all.map(|id| id.split(['/', ':']).next().unwrap_or_default().into()).collect()
}

impl GuestSignature {
    /// An error is shown to the guest.
    pub fn of(head: &Head<'_>, key_ids: &[String]) -> Result<Self> {
        if key_ids.iter().any(|id| !is_placeholder(id) && Credentials::unseal(id).is_none()) {
            return Ok(Self::Foreign);
        }

        let in_query = |name: &str| {
            head.parameters.iter().find(|(own, _)| own == name.as_bytes()).map(|(_, value)| text(value))
        };
        let authorization = &*head.header("authorization").unwrap_or_default();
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
pub fn is_signed_form(head: &Head<'_>, is_s3: bool) -> Option<bool> {
    let kind = || head.header("content-type").unwrap_or_default().to_ascii_lowercase();
    if is_s3 {
        // A presigned POST. S3's other uses of POST all have a query.
        Some(head.method == "POST" && head.query.is_none() && kind().starts_with("multipart/form-data"))
    } else if kind().starts_with("application/x-www-form-urlencoded") {
        let body =
            Some(head.request.body()).filter(|body| !body.is_empty() || head.request.is_body_whole())?;
        Some(decode_pairs(&String::from_utf8_lossy(&body)).any(|(name, _)| is_key_id(&name)))
    } else {
        Some(false)
    }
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
