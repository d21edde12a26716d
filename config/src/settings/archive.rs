//! The table `[archive]`: where hosts put the sandboxes that are archived.

use std::net::IpAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::WebUrl;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Archive {
    /// A folder that all hosts share.
    Folder(PathBuf),
    S3(Bucket),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "the table [archive.s3]")]
pub struct Bucket {
    pub endpoint: WebUrl,
    pub bucket: String,
    pub region: String,
    /// A file that holds `KEY_ID:SECRET_KEY`, or the JSON that an AWS `credential_process` prints.
    pub credentials: PathBuf,
    /// Whether the bucket's name goes in the host name instead of the path. The default is true at AWS only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub virtual_hosted: Option<bool>,
}

impl Bucket {
    /// The URL to which an object's name is appended.
    pub fn url(&self) -> String {
        let endpoint = self.endpoint.to_string();
        let endpoint = endpoint.trim_end_matches('/');
        if self.virtual_hosted.unwrap_or_else(|| self.is_at_aws() && self.can_be_virtual_hosted()) {
            endpoint.replacen("://", &format!("://{}.", self.bucket), 1)
        } else {
            format!("{endpoint}/{}", self.bucket)
        }
    }

    /// Only the region's own endpoints count. Any other name under `amazonaws.com` may be a bucket or a load balancer.
    fn is_at_aws(&self) -> bool {
        let host = self.endpoint.0.host().unwrap_or_default();
        let domain = format!(".{}.amazonaws.com", self.region);
        let service = host.strip_suffix(".cn").unwrap_or(host).strip_suffix(&domain);
        matches!(service, Some("s3" | "s3.dualstack" | "s3-fips" | "s3-fips.dualstack"))
    }

    /// The bucket's name must be one DNS label, because a wildcard certificate covers no more.
    fn can_be_virtual_hosted(&self) -> bool {
        let WebUrl(endpoint) = &self.endpoint;
        let is_label = (1..=63).contains(&self.bucket.len())
            && self.bucket.trim_matches('-') == self.bucket
            && self.bucket.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        let is_address =
            endpoint.host().unwrap_or_default().trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        is_label && !is_address && endpoint.scheme_str() == Some("https") && endpoint.path() == "/"
    }
}

impl Archive {
    /// A keyword by which to find the invalid line, and the error message.
    pub(super) fn validation_error(&self) -> Option<(&'static str, String)> {
        match self {
            Self::Folder(path) if !path.is_absolute() => Some(("folder", "expected an absolute path".into())),
            Self::S3(Bucket { endpoint, .. }) if !endpoint.is_safe_from_the_network() => {
                Some(("endpoint", "the archive holds guests' memory, so the endpoint must be https".into()))
            }
            Self::S3(bucket) if bucket.virtual_hosted == Some(true) && !bucket.can_be_virtual_hosted() => Some((
                "virtual_hosted",
                "this needs an https endpoint with a host name and no path, and a bucket whose name has only \
                 lower-case letters, digits and hyphens"
                    .into(),
            )),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bucket(endpoint: &str, name: &str, virtual_hosted: Option<bool>) -> Bucket {
        let (endpoint, credentials) = (endpoint.parse().unwrap(), PathBuf::new());
        Bucket { endpoint, bucket: name.into(), region: "r".into(), credentials, virtual_hosted }
    }

    #[test]
    fn a_bucket_is_virtual_hosted_at_aws_or_on_request() {
        for (endpoint, name, virtual_hosted, url) in [
            ("https://s3.r.amazonaws.com", "b", None, "https://b.s3.r.amazonaws.com"),
            (
                "https://s3.dualstack.r.amazonaws.com.cn/",
                "b",
                None,
                "https://b.s3.dualstack.r.amazonaws.com.cn",
            ),
            ("https://s3.r.amazonaws.com", "b.c", None, "https://s3.r.amazonaws.com/b.c"),
            ("https://s3.r.amazonaws.com", "b", Some(false), "https://s3.r.amazonaws.com/b"),
            ("https://s3.r.amazonaws.com/a", "b", None, "https://s3.r.amazonaws.com/a/b"),
            ("https://b.s3.r.amazonaws.com", "b", None, "https://b.s3.r.amazonaws.com/b"),
            ("https://minio.test:9000", "b", None, "https://minio.test:9000/b"),
            ("https://minio.test:9000", "b", Some(true), "https://b.minio.test:9000"),
        ] {
            assert_eq!(bucket(endpoint, name, virtual_hosted).url(), url);
        }
    }

    #[test]
    fn a_bucket_that_cannot_be_a_host_name_is_refused() {
        for (endpoint, name) in
            [("https://10.0.0.1", "b"), ("http://localhost", "b"), ("https://s3.test", "a/b")]
        {
            assert_eq!(Archive::S3(bucket(endpoint, name, None)).validation_error(), None);
            assert!(
                Archive::S3(bucket(endpoint, name, Some(true))).validation_error().is_some(),
                "{endpoint}"
            );
        }
    }
}
