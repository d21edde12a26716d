//! Secrets whose values come from a file or a command. If the source fails, the last good value stays in use.

use std::collections::HashMap;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use parking_lot::Mutex;
use porthole_api::model::Source;
use porthole_config::{ScopedName, Secret};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::Command;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use crate::error::Result;
use crate::write_queue::WriteQueue;

pub(crate) const MAX_SECRET_BYTES: usize = 64 * 1024;
const FILE_REFRESH: Duration = Duration::from_secs(1);
const COMMAND_REFRESH: Duration = Duration::from_secs(300);
const RETRY_BACKOFF: Duration = Duration::from_secs(15);
const READ_TIMEOUT: Duration = Duration::from_secs(30);

/// Keeps each secret that has a source up to date.
pub(crate) struct SecretSources {
    pub(crate) queue: Arc<WriteQueue>,
    /// Each secret's refresh task, and the error of its last read.
    tasks: Mutex<HashMap<ScopedName, (AbortHandle, Option<String>)>>,
}

impl SecretSources {
    pub(crate) fn new(queue: Arc<WriteQueue>) -> Self {
        Self { queue, tasks: Mutex::default() }
    }

    pub(crate) async fn follow_all(self: &Arc<Self>) -> Result<()> {
        let names = self.queue.transact(|tx| tx.secrets_with_sources()).await?;
        names.into_iter().for_each(|name| self.follow(name, false));
        Ok(())
    }

    /// Restarts a secret's refresh task. `is_fresh` skips the first read, for a source that has just been read.
    pub(crate) fn follow(self: &Arc<Self>, name: ScopedName, is_fresh: bool) {
        let mut tasks = self.tasks.lock();
        let task = tokio::spawn(keep_fresh(Arc::clone(self), name.clone(), is_fresh)).abort_handle();
        if let Some((former, _)) = tasks.insert(name, (task, None)) {
            former.abort();
        }
    }

    pub(crate) fn failure(&self, name: &ScopedName) -> Option<String> {
        self.tasks.lock().get(name)?.1.clone()
    }

    pub(crate) fn stop(&self) {
        self.tasks.lock().drain().for_each(|(_, (task, _))| task.abort());
    }
}

/// Reads a source's value, without one trailing newline.
pub(crate) async fn read(source: &Source) -> anyhow::Result<Secret> {
    let user = rustix::process::getuid().as_raw();
    let read = async {
        match (&source.file, source.command.split_first()) {
            (Some(path), None) if path.is_absolute() => {
                let unreadable =
                    || format!("control, which runs as user {user}, cannot read {}", path.display());
                Ok(read_limited(tokio::fs::File::open(path).await.with_context(unreadable)?).await?)
            }
            (None, Some((program, arguments))) => run(program, arguments)
                .await
                .with_context(|| format!("{program}, run as user {user}, gave no value")),
            _ => bail!("a source is either a file, by its absolute path, or a command"),
        }
    };
    let bytes = timeout(READ_TIMEOUT, read).await.context("the source took too long")??;
    let secret = Secret::from_line(String::from_utf8(bytes).ok().context("the value is not UTF-8 text")?);
    let length = secret.expose().len();
    ensure!((1..=MAX_SECRET_BYTES).contains(&length), "a secret has 1 to {MAX_SECRET_BYTES} bytes");
    Ok(secret)
}

/// `None` if the source is never read again.
fn refresh_interval(source: &Source) -> Option<Duration> {
    let default = if source.file.is_some() { FILE_REFRESH } else { COMMAND_REFRESH };
    source.refresh.map_or(Some(default), |refresh| refresh.duration())
}

async fn keep_fresh(sources: Arc<SecretSources>, name: ScopedName, mut is_fresh: bool) {
    loop {
        let wanted = name.clone();
        let Ok(stored) = sources.queue.transact(move |tx| tx.secret_info(&wanted)).await else {
            sleep(RETRY_BACKOFF).await;
            continue;
        };
        let source = stored.and_then(|stored| stored.source);
        let Some((interval, source)) = source.and_then(|source| Some((refresh_interval(&source)?, source)))
        else {
            // Removes this task's own entry, but not the entry of a task that has replaced it.
            return sources.tasks.lock().retain(|_, (task, _)| task.id() != tokio::task::id());
        };
        let failure = match std::mem::take(&mut is_fresh) {
            true => None,
            false => refresh(&sources.queue, name.clone(), source).await.err().map(|error| error.to_string()),
        };
        let swap = |(_, last): &mut (_, Option<String>)| std::mem::replace(last, failure.clone());
        let before = sources.tasks.lock().get_mut(&name).and_then(swap);
        if let (Some(error), None) = (&failure, before) {
            tracing::warn!(secret = %name.name, error, "a secret's source failed; its last value stays");
        }
        sleep(if failure.is_some() { interval.min(RETRY_BACKOFF) } else { interval }).await;
    }
}

async fn refresh(queue: &Arc<WriteQueue>, name: ScopedName, source: Source) -> Result<()> {
    let value = read(&source).await?;
    let changed = queue.apply(move |tx, changes| {
        let is_still_the_source =
            tx.secret_info(&name)?.and_then(|info| info.source).as_ref() == Some(&source);
        if is_still_the_source
            && tx.secret(&name)?.is_some_and(|stored| stored.value.expose() != value.expose())
        {
            tx.put_secret(&name, &value, Some(&source))?;
            changes.update_secret(tx, &name)?;
        }
        Ok(())
    });
    changed.await.map(drop)
}

async fn run(program: &str, arguments: &[String]) -> anyhow::Result<Vec<u8>> {
    let mut command = Command::new(program);
    command.args(arguments).current_dir("/");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child =
        command.kill_on_drop(true).spawn().context("control's user finds no such program that it may run")?;
    let (output, errors) = child.stdout.take().zip(child.stderr.take()).context("no pipes")?;
    let (output, errors, status) =
        tokio::try_join!(read_limited(output), read_limited(errors), child.wait())?;
    let errors = String::from_utf8_lossy(&errors);
    let last_line = errors.trim().lines().last().unwrap_or_default();
    ensure!(status.success(), "{status}: {}", porthole_wire::helper::printable(last_line));
    Ok(output)
}

/// Reads only enough past the limit to tell that a value is too long, even after its line ending is removed.
async fn read_limited(reader: impl AsyncRead + Unpin) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(MAX_SECRET_BYTES as u64 + 3).read_to_end(&mut bytes).await?;
    Ok(bytes)
}
