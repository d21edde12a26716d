//! Secrets whose values come from a file or a command. The last good value stays when a source fails.

use std::collections::HashMap;
use std::process::Stdio;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use porthole_api::model::Source;
use porthole_config::{ScopedName, Secret};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::Command;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use crate::error::Result;
use crate::service::Service;

pub(crate) const MAX_SECRET_BYTES: usize = 64 * 1024;
const FILE_REFRESH: Duration = Duration::from_secs(1);
const COMMAND_REFRESH: Duration = Duration::from_secs(300);
const RETRY_PAUSE: Duration = Duration::from_secs(15);
const READ_TIMEOUT: Duration = Duration::from_secs(30);

/// For each such secret its task, and why its source last failed.
#[derive(Default)]
pub(crate) struct Followed(Mutex<HashMap<ScopedName, (AbortHandle, Option<String>)>>);

impl Followed {
    pub(crate) fn failure(&self, name: &ScopedName) -> Option<String> {
        self.lock().get(name)?.1.clone()
    }

    pub(crate) fn stop(&self) {
        self.lock().drain().for_each(|(_, (task, _))| task.abort());
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<ScopedName, (AbortHandle, Option<String>)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) async fn follow_all(service: &Arc<Service>) -> Result<()> {
    service
        .transact(|tx| tx.secrets_with_sources())
        .await?
        .into_iter()
        .for_each(|name| follow(service, name, false));
    Ok(())
}

/// Starts afresh with whatever source the store has for this secret. `is_fresh` if that has just been read.
pub(crate) fn follow(service: &Arc<Service>, name: ScopedName, is_fresh: bool) {
    let mut followed = service.followed.lock();
    let task = tokio::spawn(keep_fresh(Arc::clone(service), name.clone(), is_fresh)).abort_handle();
    if let Some((former, _)) = followed.insert(name, (task, None)) {
        former.abort();
    }
}

/// Less one final newline.
pub(crate) async fn read(source: &Source) -> anyhow::Result<Secret> {
    let user = rustix::process::getuid().as_raw();
    let read = async {
        match (&source.file, source.command.split_first()) {
            (Some(path), None) if path.is_absolute() => {
                let file = tokio::fs::File::open(path).await;
                Ok(take(file.with_context(|| {
                    format!("control, which runs as user {user}, cannot read {}", path.display())
                })?)
                .await?)
            }
            (None, Some((program, arguments))) => run(program, arguments)
                .await
                .with_context(|| format!("{program}, run as user {user}, gave no value")),
            _ => bail!("a source is either a file, by its absolute path, or a command"),
        }
    };
    let bytes = timeout(READ_TIMEOUT, read).await.context("the source took too long")??;
    let secret = Secret::from_line(String::from_utf8(bytes).ok().context("the value is not UTF-8 text")?);
    ensure!(
        (1..=MAX_SECRET_BYTES).contains(&secret.expose().len()),
        "a secret has 1 to {MAX_SECRET_BYTES} bytes"
    );
    Ok(secret)
}

/// `None` for never.
fn refresh_interval(source: &Source) -> Option<Duration> {
    source
        .refresh
        .map_or(Some(if source.file.is_some() { FILE_REFRESH } else { COMMAND_REFRESH }), |refresh| {
            refresh.duration()
        })
}

async fn keep_fresh(service: Arc<Service>, name: ScopedName, mut is_fresh: bool) {
    loop {
        let stored = service.transact({
            let name = name.clone();
            move |tx| tx.secret_info(&name)
        });
        let source = match stored.await {
            Ok(info) => info.and_then(|info| info.source),
            Err(_) => {
                sleep(RETRY_PAUSE).await;
                continue;
            }
        };
        let Some((pause, source)) = source.and_then(|source| Some((refresh_interval(&source)?, source)))
        else {
            // Unless another task has taken its place already.
            return service.followed.lock().retain(|_, (task, _)| task.id() != tokio::task::id());
        };
        let failure = if std::mem::take(&mut is_fresh) {
            None
        } else {
            refresh(&service, name.clone(), source).await.err()
        };
        let failure = failure.map(|error| error.to_string());
        let before = service
            .followed
            .lock()
            .get_mut(&name)
            .and_then(|(_, last)| std::mem::replace(last, failure.clone()));
        if let (Some(error), None) = (&failure, before) {
            tracing::warn!(secret = %name.name, error, "a secret's source failed; its last value stays");
        }
        sleep(if failure.is_some() { pause.min(RETRY_PAUSE) } else { pause }).await;
    }
}

async fn refresh(service: &Arc<Service>, name: ScopedName, source: Source) -> Result<()> {
    let value = read(&source).await?;
    let changed = service.change(move |tx, news| {
        let is_still_the_source =
            tx.secret_info(&name)?.and_then(|info| info.source).as_ref() == Some(&source);
        if is_still_the_source
            && tx.secret(&name)?.is_some_and(|stored| stored.value.expose() != value.expose())
        {
            tx.put_secret(&name, &value, Some(&source))?;
            news.secret(tx, &name)?;
        }
        Ok(())
    });
    changed.await.map(drop)
}

async fn run(program: &str, arguments: &[String]) -> anyhow::Result<Vec<u8>> {
    let mut command = Command::new(program);
    command
        .args(arguments)
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child =
        command.kill_on_drop(true).spawn().context("control's user finds no such program that it may run")?;
    let (output, complaints) = child.stdout.take().zip(child.stderr.take()).context("no pipes")?;
    let (output, complaints, status) = tokio::try_join!(take(output), take(complaints), child.wait())?;
    let complaints = String::from_utf8_lossy(&complaints);
    ensure!(
        status.success(),
        "{status}: {}",
        porthole_wire::helper::printable(complaints.trim().lines().last().unwrap_or_default())
    );
    Ok(output)
}

/// Just enough to tell that it is too long.
async fn take(reader: impl AsyncRead + Unpin) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(MAX_SECRET_BYTES as u64 + 3).read_to_end(&mut bytes).await?;
    Ok(bytes)
}
