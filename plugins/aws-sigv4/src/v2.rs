//! S3's Signature Version 2, in which boto3 presigns URLs by default. Such a URL names no region, and usually has the
//! global endpoint as its host, so it cannot be signed with SigV4 unless the policy gives the region.

use std::collections::BTreeSet;
use std::time::{Duration, UNIX_EPOCH};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use porthole_plugin::{Result, conceal};
use sha1::Sha1;

use crate::credentials::Credentials;
use crate::head::Head;

const PRESIGNING: [&str; 3] = ["AWSAccessKeyId", "Expires", "Signature"];
/// The only query parameters that are signed.
const SUBRESOURCES: &str = "accelerate acl analytics cors defaultObjectAcl delete inventory lifecycle location logging \
    metrics notification object-lock partNumber policy replication requestPayment response-cache-control \
    response-content-disposition response-content-encoding response-content-language response-content-type \
    response-expires restore select select-type storageClass tagging torrent uploadId uploads versionId versioning \
    versions website";

/// Turns a presigned URL into an unsigned request. The URL carries its signed headers as query parameters.
pub fn remove_presigning(head: &mut Head<'_>) -> Result<()> {
    let is_header =
        |name: &str| name.starts_with("x-amz-") || ["content-md5", "content-type"].contains(&name);
    for (name, value) in head.parameters.clone() {
        if let Some(name) = str::from_utf8(&name).ok().filter(|name| is_header(name)) {
            head.set(name, value)?;
        }
    }
    head.remove_parameters(|name| is_header(name) || PRESIGNING.contains(&name))
}

/// Signs in the `Authorization` header, because a redirect would show a signed query to the guest.
pub fn sign(head: &mut Head<'_>, keys: &Credentials) -> Result<()> {
    head.remove("x-amz-date")?;
    head.set("date", httpdate::fmt_http_date(UNIX_EPOCH + Duration::from_millis(porthole_plugin::now())))?;
    let mut mac =
        Hmac::<Sha1>::new_from_slice(keys.secret_key.as_bytes()).map_err(|error| error.to_string())?;
    mac.update(&string_to_sign(head));
    let signature = BASE64_STANDARD.encode(mac.finalize().into_bytes());
    // S3 quotes a signature that it refuses, and this one could be replayed with another body.
    conceal(&signature);
    head.set("authorization", format!("AWS {}:{signature}", keys.key_id))
}

fn string_to_sign(head: &Head<'_>) -> Vec<u8> {
    let mut lines = vec![head.method.clone().into_bytes()];
    lines.extend(
        ["content-md5", "content-type", "date"].map(|name| head.header(name).unwrap_or_default().into()),
    );

    for name in BTreeSet::from_iter(head.names().filter(|name| name.starts_with("x-amz-"))) {
        let values = Vec::from_iter(head.values(name).map(<[u8]>::trim_ascii));
        lines.push([name.as_bytes(), b":", &values.join(&b',')].concat());
    }

    let bucket = bucket_in(&head.request.authority()).map(|bucket| format!("/{bucket}")).unwrap_or_default();
    let mut resource = (bucket + &head.request.path()).into_bytes();
    let mut query = head.parameters.clone();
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
