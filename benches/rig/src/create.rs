//! Creates sandboxes through the API, as fast as it answers.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use httparse::{EMPTY_HEADER, Response, Status};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::link::{self, Link, field};

/// Print the seconds that each creation took. Any answer but a running sandbox is a failure.
#[derive(clap::Args)]
pub(crate) struct Create {
    api: SocketAddr,
    /// The file with the API key.
    key: PathBuf,
    count: usize,
    /// JSON: the fields of each request, other than its name.
    fields: String,
    /// How many are under way at once.
    #[arg(long, default_value_t = 64)]
    width: usize,
}

impl Create {
    pub(crate) async fn run(self) -> Result<()> {
        let head = format!(
            "POST /v1/sandboxes HTTP/1.1\r\nHost: {}\r\nAuthorization: Bearer {}\r\nContent-Type: application/json",
            self.api,
            std::fs::read_to_string(&self.key)?.trim()
        );
        let (next, mut workers) = (Arc::new(AtomicUsize::new(0)), JoinSet::new());
        for _ in 0..self.width {
            let (head, next) = (head.clone(), Arc::clone(&next));
            let mut fields: Value = serde_json::from_str(&self.fields)?;
            workers.spawn(async move {
                let (mut link, mut waits) = (Link::new(link::connect(self.api).await?), Vec::new());
                while let number = next.fetch_add(1, Ordering::Relaxed)
                    && number < self.count
                {
                    fields["name"] = json!(format!("made{number}"));
                    let began = Instant::now();
                    create(&mut link, &head, &fields.to_string()).await?;
                    waits.push(began.elapsed().as_secs_f64().to_string());
                }
                anyhow::Ok(waits)
            });
        }
        while let Some(waits) = workers.join_next().await {
            println!("{}", waits??.join(" "));
        }
        Ok(())
    }
}

async fn create(link: &mut Link<TcpStream>, head: &str, body: &str) -> Result<()> {
    link.send(format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes()).await?;
    loop {
        link.read_more().await?;
        let mut headers = [EMPTY_HEADER; 32];
        let mut response = Response::new(&mut headers);
        if let Status::Complete(start) = response.parse(&link.unread)? {
            let length = field(response.headers, "content-length").context("the answer has no length")?;
            let (code, end) = (response.code, start + str::from_utf8(length)?.parse::<usize>()?);
            let answer: Value = serde_json::from_slice(&link.read_until(end).await?[start..])?;
            ensure!(code == Some(201) && answer["state"] == "running", "the answer is {code:?}: {answer}");
            return link.skip(end).await;
        }
    }
}
