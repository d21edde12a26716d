//! The client's calls that run programs in a sandbox.

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::Method;
use hyper::body::Incoming;
use porthole_config::Name;

use super::{Client, full_body, streamed_body};
use crate::json_stream::{JsonStream, line};
use crate::model::{Exec, ExecEvent, ExecInput};

const MAX_COLLECTED_BYTES: usize = 16 << 20;

impl Client {
    /// Starts a program in a sandbox. Dropping the result kills the program.
    pub async fn exec(
        &self,
        sandbox: &Name,
        exec: &Exec,
        input: impl Stream<Item = ExecInput> + Send + 'static,
    ) -> Result<Running> {
        let lines = stream::iter([line(exec)]).chain(input.map(|input| line(&input)));
        self.start(&format!("/v1/sandboxes/{sandbox}/exec"), lines).await
    }

    /// Runs a program without input. Returns its exit status, and both of its streams as one text.
    pub async fn exec_to_end(&self, sandbox: &Name, exec: &Exec) -> Result<(u8, String)> {
        let (mut running, mut text) = (self.exec(sandbox, exec, stream::empty()).await?, Vec::new());
        loop {
            match running.next_event().await?.context(BROKEN)?.try_into()? {
                Output::Stdout(bytes) | Output::Stderr(bytes) => text.extend(bytes),
                Output::Exit(status) => return Ok((status, String::from_utf8_lossy(&text).into_owned())),
            }
            ensure!(
                text.len() <= MAX_COLLECTED_BYTES,
                "the program wrote more than {MAX_COLLECTED_BYTES} bytes"
            );
        }
    }

    /// `process` is the path of a background process, as in `/v1/sandboxes/NAME/processes/ID`.
    pub async fn attach(
        &self,
        process: &str,
        input: impl Stream<Item = ExecInput> + Send + 'static,
    ) -> Result<Running> {
        self.start(&format!("{process}/attach"), input.map(|input| line(&input))).await
    }

    pub async fn process_output(&self, process: &str, follow: bool) -> Result<Running> {
        let path = format!("{process}/output?follow={follow}");
        Ok(Running(JsonStream::new(self.request(Method::GET, &path, full_body(Vec::new())).await?)))
    }

    async fn start(&self, path: &str, lines: impl Stream<Item = Bytes> + Send + 'static) -> Result<Running> {
        Ok(Running(JsonStream::new(self.request(Method::POST, path, streamed_body(lines.map(Ok))).await?)))
    }
}

pub const BROKEN: &str = "the connection to the API broke before the program ended";

/// The output of a program in a sandbox.
pub struct Running(JsonStream<Incoming>);

impl Running {
    /// `None` at the end of the response.
    pub async fn next_event(&mut self) -> Result<Option<ExecEvent>> {
        self.0.next().await.ok().context(BROKEN)
    }
}

/// A decoded [`ExecEvent`].
pub enum Output {
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    /// The last output.
    Exit(u8),
}

impl TryFrom<ExecEvent> for Output {
    type Error = anyhow::Error;

    fn try_from(event: ExecEvent) -> Result<Self> {
        match event {
            ExecEvent::Stdout(text) => Ok(Self::Stdout(BASE64.decode(text)?)),
            ExecEvent::Stderr(text) => Ok(Self::Stderr(BASE64.decode(text)?)),
            ExecEvent::Exit(status) => Ok(Self::Exit(status)),
            ExecEvent::Error(reason) => bail!(reason),
        }
    }
}

impl ExecInput {
    pub fn stdin(bytes: &[u8]) -> Self {
        Self::Stdin(BASE64.encode(bytes))
    }
}
