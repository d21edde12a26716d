//! S3's Signature Version 2, in which boto3 presigns URLs by default. Such a URL names no region, and usually has the
//! global endpoint as its host, so it cannot be signed with SigV4 unless the policy gives the region.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use porthole_plugin::{Request, Result, conceal};
use sha1::Sha1;

use crate::canonical::{parameters, remove_parameters};
use crate::credentials::Credentials;

const PRESIGNING: [&str; 3] = ["AWSAccessKeyId", "Expires", "Signature"];
/// The only query parameters that are signed.
const SUBRESOURCES: &str = "accelerate acl analytics cors defaultObjectAcl delete inventory lifecycle location logging \
    metrics notification object-lock partNumber policy replication requestPayment response-cache-control \
    response-content-disposition response-content-encoding response-content-language response-content-type \
    response-expires restore select select-type storageClass tagging torrent uploadId uploads versionId versioning \
    versions website";

/// Turns a presigned URL into an unsigned request. The URL carries its signed headers as query parameters.
pub fn remove_presigning(request: &Request) -> Result<()> {
    let is_header =
        |name: &str| name.starts_with("x-amz-") || ["content-md5", "content-type"].contains(&name);
    for (name, value) in parameters(request) {
        if let Some(name) = str::from_utf8(&name).ok().filter(|name| is_header(name)) {
            request.set(name, value)?;
        }
    }
    remove_parameters(request, |name| is_header(name) || PRESIGNING.contains(&name))
}

/// Signs in the `Authorization` header, because a redirect would show a signed query to the guest.
pub fn sign(request: &Request, keys: &Credentials) -> Result<()> {
    request.set_header("x-amz-date", &[])?;
    request
        .set("date", httpdate::fmt_http_date(UNIX_EPOCH + Duration::from_millis(porthole_plugin::now())))?;
    let mut mac =
        Hmac::<Sha1>::new_from_slice(keys.secret_key.as_bytes()).map_err(|error| error.to_string())?;
    mac.update(&string_to_sign(request));
    let signature = BASE64_STANDARD.encode(mac.finalize().into_bytes());
    // S3 quotes a signature that it refuses, and this one could be replayed with another body.
    conceal(&signature);
    request.set("authorization", format!("AWS {}:{signature}", keys.key_id))
}

fn string_to_sign(request: &Request) -> Vec<u8> {
    let mut lines = vec![request.method().into_bytes()];
    lines.extend(
        ["content-md5", "content-type", "date"].map(|name| request.header(name).unwrap_or_default().into()),
    );

    let mut amz_headers = BTreeMap::<_, Vec<_>>::new();
    for (name, value) in request.headers().into_iter().filter(|(name, _)| name.starts_with("x-amz-")) {
        amz_headers.entry(name).or_default().push(value.trim_ascii().to_vec());
    }
    lines.extend(
        amz_headers.iter().map(|(name, values)| [name.as_bytes(), b":", &values.join(&b',')].concat()),
    );

    let bucket = bucket_in(&request.authority()).map(|bucket| format!("/{bucket}")).unwrap_or_default();
    let mut resource = (bucket + &request.path()).into_bytes();
    let mut query = parameters(request);
    query.retain(|(name, _)| SUBRESOURCES.split(' ').any(|signed| signed.as_bytes() == name));
    query.sort();
    for (index, (name, value)) in query.into_iter().enumerate() {
        resource.push(if index == 0 { b'?' } else { b'&' });
        resource.extend(if value.is_empty() { name } else { [name, value].join(&b'=') });
    }
    lines.push(resource);
    lines.join(&b'\n')
}

/// The bucket of a virtual-hosted address, such as `BUCKET.s3.amazonaws.com` or `BUCKET.s3-eu-west-1.amazonaws.com`.
fn bucket_in(authority: &str) -> Option<&str> {
    let start = [".s3.", ".s3-"].iter().filter_map(|label| authority.rfind(label)).max()?;
    Some(&authority[..start])
}
