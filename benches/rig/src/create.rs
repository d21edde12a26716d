//! `rig create`: creates sandboxes through the API, as fast as the API allows.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::net::{self, Connection};

/// Create sandboxes, and print the seconds that each took. Fails unless every sandbox is running.
#[derive(clap::Args)]
pub(crate) struct Create {
    api: SocketAddr,
    /// The file with the API key.
    key: PathBuf,
    count: usize,
    /// A JSON object with the fields of each request, except the name.
    fields: String,
    /// The number of requests in flight.
    #[arg(long, default_value_t = 64)]
    concurrency: usize,
    /// The number in the first name.
    #[arg(long, default_value_t = 0)]
    first: usize,
}

impl Create {
    pub(crate) async fn run(self) -> Result<()> {
        let head = format!(
            "POST /v1/sandboxes HTTP/1.1\r\nHost: {}\r\nAuthorization: Bearer {}\r\nContent-Type: application/json",
            self.api,
            std::fs::read_to_string(&self.key)?.trim()
        );
        let (next, mut workers) = (Arc::new(AtomicUsize::new(0)), JoinSet::new());
        for _ in 0..self.concurrency {
            let (head, next) = (head.clone(), Arc::clone(&next));
            let mut fields: Value = serde_json::from_str(&self.fields)?;
            workers.spawn(async move {
                let (mut conn, mut latencies) = (Connection::new(net::connect(self.api).await?), Vec::new());
                while let number = next.fetch_add(1, Ordering::Relaxed)
                    && number < self.count
                {
                    fields["name"] = json!(format!("made{}", self.first + number));
                    let started = Instant::now();
                    create(&mut conn, &head, &fields.to_string()).await?;
                    latencies.push(started.elapsed().as_secs_f64().to_string());
                }
                anyhow::Ok(latencies)
            });
        }
        while let Some(latencies) = workers.join_next().await {
            println!("{}", latencies??.join(" "));
        }
        Ok(())
    }
}

async fn create(conn: &mut Connection<TcpStream>, head: &str, body: &str) -> Result<()> {
    conn.send(format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes()).await?;
    let (code, body) = conn.read_response().await?;
    let response: Value = serde_json::from_slice(&body)?;
    ensure!(code == 201 && response["state"] == "running", "the response is {code}: {response}");
    Ok(())
}
