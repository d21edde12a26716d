//! An S3 bucket, by presigned requests.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use futures_util::TryStreamExt;
use http::header::ETAG;
use http::{Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use porthole_config::settings;
use porthole_runtime::tls::{HttpClient, http_client};
use rusty_s3::actions::CreateMultipartUpload;
use rusty_s3::{Credentials, S3Action, UrlStyle};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::time::timeout;
use tokio_util::io::StreamReader;

use crate::trust::Roots;

/// An object has at most 10,000 parts, and so 335 GB.
const PART_BYTES: u64 = 32 << 20;
const MAX_ANSWER_BYTES: usize = 64 << 10;
const TIMEOUT: Duration = Duration::from_secs(100);
const SIGNATURE_LIFETIME: Duration = Duration::from_secs(900);

#[derive(Clone)]
pub(crate) struct Bucket {
    bucket: rusty_s3::Bucket,
    credentials: Credentials,
    client: HttpClient<Full<Bytes>>,
}

/// Dropped before it is finished, it has the parts deleted.
struct Upload {
    bucket: Bucket,
    name: String,
    id: Option<String>,
}

impl Bucket {
    pub(super) fn open(settings: &settings::Bucket, roots: &Roots) -> Result<Self> {
        let settings::Bucket { endpoint, bucket, region, credentials: path } = settings.clone();
        let text =
            std::fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let (key, secret) = text
            .trim()
            .split_once(':')
            .with_context(|| format!("{} must hold KEY_ID:SECRET_KEY", path.display()))?;
        Ok(Self {
            bucket: rusty_s3::Bucket::new(endpoint.to_string().parse()?, UrlStyle::Path, bucket, region)?,
            credentials: Credentials::new(key, secret),
            client: http_client(roots.client_config()),
        })
    }

    pub(super) async fn put(&self, name: &str, mut object: impl AsyncRead + Unpin) -> Result<()> {
        let (bucket, credentials) = (&self.bucket, Some(&self.credentials));
        let begun =
            text_of(self.send(bucket.create_multipart_upload(credentials, name), Vec::new()).await?).await?;
        let id = CreateMultipartUpload::parse_response(&begun)?.upload_id().to_owned();
        let (mut upload, mut tags) =
            (Upload { bucket: self.clone(), name: name.into(), id: Some(id.clone()) }, Vec::new());
        for number in 1..=u16::MAX {
            let mut part = Vec::new();
            if (&mut object).take(PART_BYTES).read_to_end(&mut part).await? == 0 {
                break;
            }
            let answer = self.send(bucket.upload_part(credentials, name, number, &id), part).await?;
            tags.push(answer.headers().get(ETAG).context("a part got no ETag")?.to_str()?.to_owned());
        }
        let finish =
            || bucket.complete_multipart_upload(credentials, name, &id, tags.iter().map(String::as_str));
        // This one can fail with status 200.
        let finished = text_of(self.send(finish(), finish().body().into()).await?).await?;
        ensure!(
            finished.contains("<CompleteMultipartUploadResult"),
            "{}",
            porthole_wire::helper::printable(&finished)
        );
        upload.id = None;
        Ok(())
    }

    pub(super) async fn get(&self, name: &str) -> Result<impl AsyncRead + use<>> {
        let answer = self.send(self.bucket.get_object(Some(&self.credentials), name), Vec::new()).await?;
        Ok(StreamReader::new(answer.into_body().into_data_stream().map_err(io::Error::other)))
    }

    pub(super) async fn delete(&self, name: &str) -> Result<()> {
        self.send(self.bucket.delete_object(Some(&self.credentials), name), Vec::new()).await.map(drop)
    }

    fn send<'a, A: S3Action<'a>>(
        &self,
        action: A,
        body: Vec<u8>,
    ) -> impl Future<Output = Result<Response<Incoming>>> + use<A> {
        let request =
            Request::builder().method(A::METHOD.to_str()).uri(action.sign(SIGNATURE_LIFETIME).as_str());
        let answer = request.body(body.into()).map(|request| self.client.request(request));
        async {
            let answer = timeout(TIMEOUT, answer?).await.context("the bucket does not answer")??;
            match answer.status() {
                status if status.is_success() => Ok(answer),
                status => bail!("{status}: {}", code_in(&text_of(answer).await.unwrap_or_default())),
            }
        }
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(id) = &self.id {
            let Bucket { bucket, credentials, .. } = &self.bucket;
            let (own, action) =
                (&self.bucket, bucket.abort_multipart_upload(Some(credentials), &self.name, id));
            let request = Request::delete(action.sign(SIGNATURE_LIFETIME).as_str()).body(Full::default());
            request
                .into_iter()
                .for_each(|request| _ = tokio::spawn(timeout(TIMEOUT, own.client.request(request))));
        }
    }
}

async fn text_of(answer: Response<Incoming>) -> Result<String> {
    let body = timeout(TIMEOUT, Limited::new(answer.into_body(), MAX_ANSWER_BYTES).collect()).await?;
    Ok(String::from_utf8_lossy(&body.map_err(|error| anyhow!(error))?.to_bytes()).into())
}

/// The rest of a refusal can quote the signed request, and tenants read this.
fn code_in(refusal: &str) -> String {
    porthole_wire::helper::printable(
        refusal.split_once("<Code>").and_then(|(_, rest)| rest.split('<').next()).unwrap_or_default(),
    )
}
