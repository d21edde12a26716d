//! The S3 backend of the archive, on the `object_store` crate and the host's own HTTP client.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use http::{Method, Response};
use http_body_util::{BodyExt, Limited};
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::client::{
    self, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpRequestBody, HttpResponse,
    HttpResponseBody, HttpService,
};
use object_store::{ClientOptions, MultipartUpload, ObjectStoreExt, RetryConfig};
use porthole_config::settings;
use porthole_runtime::tls::{HttpClient, http_client};
use porthole_wire::helper::printable;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::time::timeout;
use tokio_util::io::StreamReader;

use super::s3_credentials::CredentialsFile;
use crate::error::Result;
use crate::trust::Roots;

/// An upload holds one part in memory. S3 allows 10,000 parts, so an object can have 335 GB.
const PART_BYTES: u64 = 32 << 20;
/// The limit on every response body except an object's contents.
const MAX_RESPONSE_BYTES: usize = 64 << 10;
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(100);
/// Retries are brief, because a visitor may be waiting for the wake.
const MAX_RETRIES: usize = 3;
const RETRY_WINDOW: Duration = Duration::from_secs(20);

pub(crate) struct Bucket(AmazonS3);

impl Bucket {
    pub(super) fn open(settings: &settings::Bucket, roots: &Roots) -> anyhow::Result<Self> {
        let builder = AmazonS3Builder::new()
            // In this mode `object_store` takes the endpoint as the bucket's whole URL, whichever style that has.
            .with_virtual_hosted_style_request(true)
            .with_endpoint(settings.url())
            .with_bucket_name(&settings.bucket)
            .with_region(&settings.region)
            // Without a provider, `object_store` queries the cloud's metadata service.
            .with_credentials(Arc::new(CredentialsFile::open(&settings.credentials)?))
            // The contents are authenticated by age, and hashing each part would block the runtime.
            .with_unsigned_payload(true)
            // Not every S3-compatible service has the bulk call.
            .with_disable_bulk_delete(true)
            .with_retry(RetryConfig {
                max_retries: MAX_RETRIES,
                retry_timeout: RETRY_WINDOW,
                ..Default::default()
            })
            .with_http_connector(Transport(http_client(roots.client_config())));
        Ok(Self(builder.build()?))
    }

    pub(super) async fn put(&self, name: &str, mut contents: impl AsyncRead + Unpin) -> Result<()> {
        let mut guard = AbortOnDrop(None);
        let upload = guard.0.insert(self.0.put_multipart(&name.into()).await.map_err(root_cause)?);
        loop {
            let mut part = Vec::new();
            if (&mut contents).take(PART_BYTES).read_to_end(&mut part).await? == 0 {
                break;
            }
            upload.put_part(part.into()).await.map_err(root_cause)?;
        }
        upload.complete().await.map_err(root_cause)?;
        guard.0 = None;
        Ok(())
    }

    pub(super) async fn get(&self, name: &str) -> Result<impl AsyncRead + use<>> {
        let object = self.0.get(&name.into()).await.map_err(root_cause)?;
        Ok(StreamReader::new(object.into_stream().map_err(root_cause)))
    }

    pub(super) async fn delete(&self, name: &str) -> Result<()> {
        Ok(self.0.delete(&name.into()).await.map_err(root_cause)?)
    }
}

/// Aborts an upload that failed or was cancelled, which deletes its parts.
struct AbortOnDrop(Option<Box<dyn MultipartUpload>>);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        if let Some(mut upload) = self.0.take() {
            tokio::spawn(async move { upload.abort().await });
        }
    }
}

/// Sends `object_store`'s requests with the host's trusted roots, and bounds their time and response size.
#[derive(Debug, Clone)]
struct Transport(HttpClient<HttpRequestBody>);

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<client::HttpClient> {
        Ok(client::HttpClient::new(self.clone()))
    }
}

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let is_download = request.method() == Method::GET;
        let attempt = async {
            let response = self.0.request(request).await.map_err(|error| {
                let kind =
                    if error.is_connect() { HttpErrorKind::Connect } else { HttpErrorKind::Interrupted };
                HttpError::new(kind, error)
            })?;
            let (head, body) = response.into_parts();
            if is_download && head.status.is_success() {
                let body = body.map_err(|error| HttpError::new(HttpErrorKind::Interrupted, error));
                return Ok(Response::from_parts(head, HttpResponseBody::new(body)));
            }
            let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await;
            let body = body.map_err(|error| HttpError::new_boxed(HttpErrorKind::Decode, error))?.to_bytes();
            let body = if head.status.is_success() { body.into() } else { error_code(&body).into() };
            Ok(Response::from_parts(head, body))
        };
        let timed_out =
            |_| HttpError::new_boxed(HttpErrorKind::Timeout, "the bucket does not respond".into());
        timeout(ATTEMPT_TIMEOUT, attempt).await.map_err(timed_out)?
    }
}

/// Keeps only the code of an S3 error response. The rest can quote the signed request, and tenants see errors.
fn error_code(body: &[u8]) -> String {
    let body = String::from_utf8_lossy(body);
    body.split_once("<Code>").and_then(|(_, rest)| rest.split('<').next()).unwrap_or_default().into()
}

/// Drops `object_store`'s outer messages, which would show tenants the bucket's URL.
fn root_cause(error: object_store::Error) -> io::Error {
    io::Error::other(printable(&anyhow::Error::new(error).root_cause().to_string()))
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use bytes::Bytes;
    use http_body_util::Full;
    use hyper::body::Incoming;
    use hyper_util::rt::TokioIo;
    use tokio::net::TcpListener;
    use tokio::sync::mpsc;

    use super::*;

    const CREATED: (u16, &str) =
        (200, "<InitiateMultipartUploadResult><UploadId>7</UploadId></InitiateMultipartUploadResult>");
    const COMPLETED: (u16, &str) =
        (200, "<CompleteMultipartUploadResult><ETag>1</ETag></CompleteMultipartUploadResult>");
    const DENIED: (u16, &str) =
        (403, "<Error><Code>AccessDenied</Code><Message>the signed request</Message></Error>");

    /// A bucket on a mock server that gives these responses in turn, and the requests that the server gets.
    async fn mock(responses: &[(u16, &'static str)]) -> (Bucket, mpsc::UnboundedReceiver<String>) {
        let (listener, credentials) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), tempfile::NamedTempFile::new().unwrap());
        std::fs::write(&credentials, "id:secret\n").unwrap();
        let settings = settings::Bucket {
            endpoint: settings::WebUrl(format!("http://{}", listener.local_addr().unwrap()).parse().unwrap()),
            bucket: "bucket".into(),
            region: "region".into(),
            credentials: credentials.path().into(),
            virtual_hosted: None,
        };
        let ((log, requests), responses) = (mpsc::unbounded_channel(), responses.to_vec());
        let bucket = Bucket::open(&settings, &Roots::read(&[]).unwrap()).unwrap();
        tokio::spawn(async move {
            let _credentials = credentials;
            for (status, body) in responses {
                let respond = |request: http::Request<Incoming>| {
                    assert!(request.headers()["authorization"].to_str().unwrap().contains("Credential=id/"));
                    log.send(format!("{} {}", request.method(), request.uri())).unwrap();
                    async move {
                        request.into_body().collect().await.unwrap();
                        let response = Response::builder().status(status).header("etag", "1");
                        Ok::<_, Infallible>(response.body(Full::<Bytes>::from(body)).unwrap())
                    }
                };
                let (stream, mut server) = (
                    TokioIo::new(listener.accept().await.unwrap().0),
                    hyper::server::conn::http1::Builder::new(),
                );
                let _ = server
                    .keep_alive(false)
                    .serve_connection(stream, hyper::service::service_fn(respond))
                    .await;
            }
        });
        (bucket, requests)
    }

    async fn methods(mut requests: mpsc::UnboundedReceiver<String>) -> Vec<String> {
        let mut methods = Vec::new();
        while let Some(request) = timeout(Duration::from_secs(30), requests.recv()).await.unwrap() {
            assert!(request.contains(" /bucket/name"), "{request}");
            methods.push(request.split(' ').next().unwrap().into());
        }
        methods
    }

    #[tokio::test]
    async fn an_upload_goes_in_parts_and_retries_a_server_error() {
        let (bucket, requests) = mock(&[CREATED, (503, ""), (200, ""), (200, ""), COMPLETED]).await;
        bucket.put("name", tokio::io::repeat(1).take(PART_BYTES + 1)).await.unwrap();
        assert_eq!(methods(requests).await, ["POST", "PUT", "PUT", "PUT", "POST"]);
    }

    #[tokio::test]
    async fn a_failed_upload_is_aborted_and_its_error_shows_only_the_code() {
        let (bucket, requests) = mock(&[CREATED, DENIED, (204, "")]).await;
        let error = bucket.put("name", &b"data"[..]).await.unwrap_err().to_string();
        assert!(error.ends_with("403 Forbidden: AccessDenied") && !error.contains("127.0.0.1"), "{error}");
        assert_eq!(methods(requests).await, ["POST", "PUT", "DELETE"]);
    }

    #[tokio::test]
    async fn a_completion_that_fails_with_status_200_is_a_failure() {
        let (bucket, requests) = mock(&[CREATED, (200, ""), (200, DENIED.1), (204, "")]).await;
        assert!(bucket.put("name", &b"data"[..]).await.is_err());
        assert_eq!(methods(requests).await, ["POST", "PUT", "POST", "DELETE"]);
    }

    #[tokio::test]
    async fn a_cancelled_upload_is_aborted() {
        let (bucket, requests) = mock(&[CREATED, (204, "")]).await;
        let (mut writer, reader) = tokio::io::duplex(1);
        tokio::select! {
            outcome = bucket.put("name", reader) => panic!("{outcome:?}"),
            // Completes only once the upload has started to read.
            _ = tokio::io::AsyncWriteExt::write_all(&mut writer, b"data") => {}
        }
        assert_eq!(methods(requests).await, ["POST", "DELETE"]);
    }
}
