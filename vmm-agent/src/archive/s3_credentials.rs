//! The credentials of the S3 archive. Their file is read for each request, because temporary credentials can expire
//! during an upload.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use parking_lot::Mutex;
use serde::Deserialize;

const MAX_FILE_BYTES: u64 = 64 << 10;

pub(super) struct CredentialsFile {
    path: PathBuf,
    /// Used while the file is unreadable, as it is for a moment when it is rewritten in place.
    last_good: Mutex<Arc<AwsCredential>>,
}

/// What an AWS `credential_process` prints. The bucket enforces `Expiration`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ProcessOutput {
    access_key_id: String,
    secret_access_key: String,
    session_token: Option<String>,
}

impl CredentialsFile {
    pub(super) fn open(path: &Path) -> Result<Self> {
        Ok(Self { path: path.into(), last_good: Mutex::new(Arc::new(read(path)?)) })
    }
}

#[async_trait::async_trait]
impl CredentialProvider for CredentialsFile {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let path = self.path.clone();
        match tokio::task::spawn_blocking(move || read(&path)).await.unwrap_or_else(|error| Err(error.into()))
        {
            Ok(credential) => *self.last_good.lock() = Arc::new(credential),
            Err(error) => tracing::warn!("the archive keeps its last credentials: {error:#}"),
        }
        Ok(Arc::clone(&self.last_good.lock()))
    }
}

impl fmt::Debug for CredentialsFile {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("CredentialsFile").field(&self.path).finish()
    }
}

fn read(path: &Path) -> Result<AwsCredential> {
    let (mut text, name) = (String::new(), path.display());
    let length = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text));
    let length = length.with_context(|| format!("cannot read {name}"))?;
    ensure!(length as u64 <= MAX_FILE_BYTES, "{name} is larger than {MAX_FILE_BYTES} bytes");
    parse(text.trim()).with_context(|| {
        format!("{name} must hold KEY_ID:SECRET_KEY, or JSON with AccessKeyId, SecretAccessKey and any SessionToken")
    })
}

/// Gives no reason, because serde's message could quote a secret.
fn parse(text: &str) -> Option<AwsCredential> {
    let (key_id, secret_key, token) = if text.starts_with('{') {
        let output: ProcessOutput = serde_json::from_str(text).ok()?;
        (
            output.access_key_id,
            output.secret_access_key,
            output.session_token.filter(|token| !token.is_empty()),
        )
    } else {
        // A secret key may contain colons, so this form has no room for a token.
        let (key_id, secret_key) = text.split_once(':')?;
        (key_id.into(), secret_key.into(), None)
    };
    // `object_store` panics on a value that cannot be in a header.
    let fits_header = |text: &String| text.bytes().all(|byte| matches!(byte, b' '..=b'~'));
    (fits_header(&key_id) && token.iter().all(fits_header)).then_some(AwsCredential {
        key_id,
        secret_key,
        token,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_rewritten_credentials_file_is_used_unless_it_is_invalid() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "id:with:colon\n").unwrap();
        let credentials = CredentialsFile::open(file.path()).unwrap();
        let current = async || {
            let AwsCredential { key_id, secret_key, token } = &*credentials.get_credential().await.unwrap();
            format!("{key_id} {secret_key} {token:?}")
        };
        assert_eq!(current().await, "id with:colon None");

        let json = r#"{"Version": 1, "AccessKeyId": "a", "SecretAccessKey": "hush", "SessionToken": "t"}"#;
        std::fs::write(&file, json).unwrap();
        assert_eq!(current().await, r#"a hush Some("t")"#);

        let too_long = format!("id:{}", "x".repeat(MAX_FILE_BYTES as usize));
        for invalid in ["", &json[..60], &json.replace(r#""t""#, r#""t\n""#), "a\nb:c", &too_long] {
            std::fs::write(&file, invalid).unwrap();
            assert_eq!(current().await, r#"a hush Some("t")"#);
            assert!(!format!("{:#}", CredentialsFile::open(file.path()).unwrap_err()).contains("hush"));
        }
    }
}
