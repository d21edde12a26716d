//! The route `/files`, which downloads and uploads files. Contents are streamed.

use std::io;

use async_compression::tokio::bufread::GzipDecoder;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures_util::TryStreamExt;
use http::HeaderMap;
use http::header::{CONTENT_DISPOSITION, CONTENT_ENCODING, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use porthole_wire::helper::{Attributes, FileOperation};
use serde_json::json;
use tokio_util::io::{ReaderStream, StreamReader};

use super::auth::{FileQuery, GuestCall};
use super::filesystem::{Entry, METADATA_PREFIX, entry};
use super::form::Form;
use crate::error::{Error, Result};
use crate::http::extract::{Parameters, drained_on_drop};

const METADATA_HEADER: &str = "x-metadata-";
/// About what ext4 can keep with one file.
const MAX_METADATA_BYTES: usize = 3500;
/// The response describes each file, in the guest's words. This is enough for about 50,000 files.
const MAX_RESPONSE_BYTES: usize = 8 << 20;
const CHUNK_BYTES: usize = 128 * 1024;

/// Always an attachment: a guest's page must not run in the dashboard's origin.
pub(in crate::e2b) async fn download(
    call: GuestCall,
    Parameters(query): Parameters<FileQuery>,
) -> Result<Response> {
    let path = query.path.ok_or_else(missing_path)?;
    let name = utf8_percent_encode(path.rsplit('/').next().unwrap_or_default(), NON_ALPHANUMERIC);
    let disposition = [(CONTENT_DISPOSITION, format!("attachment; filename*=utf-8''{name}"))];
    let kind = [(CONTENT_TYPE, "application/octet-stream"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    let contents = call.files().download(FileOperation::Read { path }).await?;
    Ok((disposition, kind, Body::from_stream(contents)).into_response())
}

/// Takes one file as the body, or any number as a form whose file names are their paths.
pub(in crate::e2b) async fn upload(
    call: GuestCall,
    Parameters(query): Parameters<FileQuery>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response> {
    let (body, attributes) = (decompress(&headers, drained_on_drop(body))?, attributes(&headers)?);
    let write = async |path: Option<String>, contents| {
        let write = FileOperation::Write {
            path: path.ok_or_else(missing_path)?,
            mode: None,
            attributes: attributes.clone(),
        };
        let Entry { name, path, metadata, .. } = entry(call.files().upload(write, contents).await?);
        Ok::<_, Error>(
            json!({ "name": name, "path": path, "type": "file", "metadata": metadata }).to_string(),
        )
    };
    let mut written = Vec::new();
    match headers.get(CONTENT_TYPE).and_then(|kind| multer::parse_boundary(kind.to_str().ok()?).ok()) {
        None => written.push(write(query.path, body).await?),
        Some(boundary) => {
            let (mut form, mut response_bytes) = (Form::new(body, boundary), 0);
            while let Some((file_name, contents)) = form.next_file().await? {
                if response_bytes > MAX_RESPONSE_BYTES {
                    let count = written.len();
                    return Err(Error::TooLarge(format!(
                        "{count} files are written; send the others in a new request"
                    )));
                }
                let entry = write(query.path.clone().or(file_name), contents).await?;
                response_bytes += entry.len();
                written.push(entry);
            }
        }
    }
    Ok(([(CONTENT_TYPE, "application/json")], format!("[{}]", written.join(","))).into_response())
}

fn attributes(headers: &HeaderMap) -> Result<Attributes> {
    let attributes = Attributes::from_iter(headers.iter().filter_map(|(name, value)| {
        let key = name.as_str().strip_prefix(METADATA_HEADER)?;
        Some((format!("{METADATA_PREFIX}{key}"), String::from_utf8_lossy(value.as_bytes()).into()))
    }));
    if attributes.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > MAX_METADATA_BYTES {
        return Err(Error::Invalid(format!("a file's metadata can have {MAX_METADATA_BYTES} bytes")));
    }
    Ok(attributes)
}

fn decompress(headers: &HeaderMap, body: Body) -> Result<Body> {
    match headers.get(CONTENT_ENCODING).map(|encoding| encoding.as_bytes()) {
        None | Some(b"identity") => Ok(body),
        Some(b"gzip") => {
            let mut decoder =
                GzipDecoder::new(StreamReader::new(body.into_data_stream().map_err(io::Error::other)));
            decoder.multiple_members(true);
            Ok(Body::from_stream(ReaderStream::with_capacity(decoder, CHUNK_BYTES)))
        }
        Some(_) => Err(Error::Invalid("an upload can be compressed only with gzip".into())),
    }
}

fn missing_path() -> Error {
    Error::Invalid("missing parameter `path`".into())
}
