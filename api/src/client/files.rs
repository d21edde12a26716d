//! The client's calls on a sandbox's files.

use std::io;

use anyhow::Result;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use http::Method;
use http_body_util::BodyExt;
use porthole_config::Name;

use super::{Client, full_body, is_not_found, parse, streamed_body};
use crate::model::{FileInfo, FileQuery};

/// A file's bytes, or a folder's as a tar archive. An error means that they are incomplete.
pub type Contents = BoxStream<'static, io::Result<Bytes>>;

/// A path in a sandbox.
pub struct GuestPath<'a> {
    pub client: &'a Client,
    pub sandbox: &'a Name,
    pub query: FileQuery,
}

impl GuestPath<'_> {
    /// Follows links. `None` if there is no such file.
    pub async fn stat(&self) -> Result<Option<FileInfo>> {
        match self.client.call(Method::GET, &self.url("/stat", "&follow_link=true")?).await {
            Err(error) if is_not_found(&error) => {
                // The same status means that the sandbox does not exist.
                let sandbox = format!("/v1/sandboxes/{}", self.sandbox);
                self.client.call::<serde::de::IgnoredAny>(Method::GET, &sandbox).await.map(|_| None)
            }
            found => found.map(Some),
        }
    }

    pub async fn read_file(&self) -> Result<Contents> {
        self.client.download(&self.url("", "")?).await
    }

    pub async fn read_folder(&self) -> Result<Contents> {
        self.client.download(&self.url("/archive", "")?).await
    }

    pub async fn write_file(&self, contents: Contents, mode: u32) -> Result<FileInfo> {
        self.upload(self.url("", &format!("&mode={mode:o}"))?, contents).await
    }

    pub async fn write_folder(&self, archive: Contents) -> Result<FileInfo> {
        self.upload(self.url("/archive", "")?, archive).await
    }

    async fn upload(&self, url: String, contents: Contents) -> Result<FileInfo> {
        parse(self.client.request(Method::PUT, &url, streamed_body(contents)).await?).await
    }

    fn url(&self, route: &str, more: &str) -> Result<String> {
        Ok(format!(
            "/v1/sandboxes/{}/files{route}?{}{more}",
            self.sandbox,
            serde_urlencoded::to_string(&self.query)?
        ))
    }
}

impl Client {
    pub async fn download(&self, path: &str) -> Result<Contents> {
        let body = self.request(Method::GET, path, full_body(Vec::new())).await?;
        let cut_off = |_| {
            io::Error::other("the download was cut off: a file could not be read, or the sandbox has stopped")
        };
        Ok(body.into_data_stream().map_err(cut_off).boxed())
    }
}
