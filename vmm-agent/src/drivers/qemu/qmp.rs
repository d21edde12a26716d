//! QEMU's machine protocol. A guest may have taken QEMU over, so replies are bounded in size and time.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: u64 = 64 * 1024;

pub(super) async fn execute(socket: &Path, command: &str) -> Result<Value> {
    tokio::time::timeout(TIMEOUT, converse(socket, command)).await?
}

async fn converse(socket: &Path, command: &str) -> Result<Value> {
    let mut stream = UnixStream::connect(socket).await?;
    let commands =
        format!("{}\n{}\n", json!({"execute": "qmp_capabilities"}), json!({"execute": command, "id": 1}));
    stream.write_all(commands.as_bytes()).await?;

    let mut lines = BufReader::new(stream.take(MAX_REPLY_BYTES)).lines();
    while let Some(line) = lines.next_line().await? {
        let message: Value = serde_json::from_str(&line)?;
        if let Some(reason) = message["error"]["desc"].as_str() {
            bail!("{}", porthole_guest::printable(reason));
        }
        if message["id"] == 1 {
            return Ok(message["return"].clone());
        }
    }
    bail!("QEMU hung up")
}
