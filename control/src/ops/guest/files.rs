//! Reads and changes a sandbox's files, through the guest's helper. Contents are streamed in both directions.

use axum::body::Body;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use porthole_api::model::{FileChange, FileEvent, FileInfo, FileKind};
use porthole_config::ScopedName;
use porthole_config::sandbox::check_arguments;
use porthole_wire::helper::{self, COMMAND_LOG, FileOperation, Job, Options, Task};
use rustix::fs::FileType;

use super::job::{self, FromGuest, ToGuest};
use crate::error::{Error, Result};
use crate::leader::Leader;

const MAX_PATH_BYTES: usize = 4095;
/// Above the description of a file whose paths and attributes have the greatest length, and need escapes.
const MAX_INFO_BYTES: usize = 256 * 1024;

/// A sandbox's files, as one of its users sees them.
pub(crate) struct Files<'a> {
    pub(crate) leader: &'a Leader,
    pub(crate) sandbox: ScopedName,
    /// Says as which user.
    pub(crate) options: Options,
}

impl Files<'_> {
    /// For an operation that has no input, and answers with one file's description.
    pub(crate) async fn apply(&self, operation: FileOperation) -> Result<helper::FileInfo> {
        self.start(operation).await?.0.answer_within(MAX_INFO_BYTES).await
    }

    pub(crate) async fn walk(&self, path: String, depth: u32) -> Result<Vec<helper::FileInfo>> {
        let all: Vec<_> = self.start(FileOperation::Walk { path, depth }).await?.0.answer().await?;
        if all.len() <= helper::MAX_WALKED_FILES { Ok(all) } else { Err(job::malformed()) }
    }

    pub(crate) async fn list(self, path: String, after: Option<String>) -> Result<Vec<FileInfo>> {
        let page: Vec<_> = self.start(FileOperation::List { path, after }).await?.0.answer().await?;
        Ok(page.into_iter().map(to_api).collect())
    }

    /// Returns once the output has begun. The stream ends with an error if the output is incomplete.
    pub(crate) async fn download(
        self,
        operation: FileOperation,
    ) -> Result<impl Stream<Item = Result<Vec<u8>>> + use<>> {
        let mut from_guest = self.start(operation).await?.0;
        let first = from_guest.next_output().await?;
        let rest = stream::try_unfold(first.is_some().then_some(from_guest), async |from_guest| {
            let Some(mut from_guest) = from_guest else { return Ok(None) };
            Ok(from_guest.next_output().await?.map(|bytes| (bytes, Some(from_guest))))
        });
        Ok(stream::iter(first.filter(|first| !first.is_empty()).map(Ok)).chain(rest))
    }

    pub(crate) async fn upload(&self, operation: FileOperation, body: Body) -> Result<helper::FileInfo> {
        let ((from_guest, mut to_guest), mut chunks) =
            (self.start(operation).await?, body.into_data_stream());
        let send = async {
            let interrupted = |_| Error::Invalid("the upload was interrupted".into());
            while let Some(chunk) = chunks.try_next().await.map_err(interrupted)? {
                to_guest.send_input(&chunk).await?;
            }
            to_guest.end_input().await
        };
        // The guest may refuse before the upload has ended.
        tokio::select! {
            biased;
            answer = from_guest.answer_within(MAX_INFO_BYTES) => answer,
            Err(error) = send => Err(error),
        }
    }

    /// The watch is in place when this returns.
    pub(crate) async fn watch(&self, path: String, recursive: bool, with_info: bool) -> Result<Watch> {
        let (mut from_guest, to_guest) =
            self.start(FileOperation::Watch { path, recursive, with_info }).await?;
        from_guest.next_output().await?;
        Ok(Watch { from_guest, to_guest })
    }

    /// The latest output of the sandbox's command.
    pub(crate) async fn command_output(self) -> Result<impl Stream<Item = Result<Vec<u8>>> + use<>> {
        if self.leader.created_sandbox(self.sandbox.clone()).await?.settings.spec.command.is_empty() {
            return Err(Error::NotFound(format!("`{}` has no command", self.sandbox.name)));
        }
        self.download(FileOperation::Read { path: COMMAND_LOG.into() }).await
    }

    async fn start(&self, operation: FileOperation) -> Result<(FromGuest, ToGuest)> {
        let texts = operation.paths().into_iter().chain(&self.options.user);
        if texts.clone().any(|text| !(1..=MAX_PATH_BYTES).contains(&text.len())) {
            return Err(Error::Invalid(format!("a path or user has 1 to {MAX_PATH_BYTES} bytes")));
        }
        check_arguments(texts)?;
        let options = self.options.clone();
        job::start(self.leader, self.sandbox.clone(), Job { options, ..Job::new(Task::Files(operation)) })
            .await
    }
}

/// The changes to a file, or in a folder.
pub(crate) struct Watch {
    from_guest: FromGuest,
    to_guest: ToGuest,
}

impl Watch {
    /// `None` once the folder has been deleted.
    pub(crate) async fn next(&mut self) -> Result<Option<helper::FileEvent>> {
        self.from_guest.next_output().await?.map(|json| job::parse(&json)).transpose()
    }

    /// Has [`helper::FileChange::CaughtUp`] follow the changes that have happened so far.
    pub(crate) async fn request_catch_up(&mut self) -> Result<()> {
        self.to_guest.end_input().await
    }

    pub(crate) fn guest_exit(&self) -> impl Future<Output = ()> + use<> {
        self.from_guest.exit.clone()
    }

    pub(crate) fn into_stream(self) -> impl Stream<Item = Result<helper::FileEvent>> {
        stream::try_unfold(self, async |mut watch| Ok(watch.next().await?.map(|event| (event, watch))))
    }
}

pub(crate) fn event_to_api(helper::FileEvent { change, path, .. }: helper::FileEvent) -> Result<FileEvent> {
    let change = match change {
        helper::FileChange::Created | helper::FileChange::Uploaded => FileChange::Created,
        helper::FileChange::Modified | helper::FileChange::AttributesChanged => FileChange::Modified,
        helper::FileChange::Deleted | helper::FileChange::MovedAway => FileChange::Deleted,
        helper::FileChange::Overflow => FileChange::Overflow,
        helper::FileChange::CaughtUp => return Err(job::malformed()),
    };
    Ok(FileEvent { change, path })
}

pub(crate) fn to_api(info: helper::FileInfo) -> FileInfo {
    let helper::FileInfo { name, mode, size, uid, gid, modified_millis, link_target, details: _ } = info;
    let kind = match FileType::from_raw_mode(mode) {
        FileType::RegularFile => FileKind::File,
        FileType::Directory => FileKind::Directory,
        FileType::Symlink => FileKind::Symlink,
        _ => FileKind::Other,
    };
    let (mode, modified_at) = (format!("{:03o}", mode & 0o7777), job::timestamp(modified_millis));
    FileInfo { name, kind, size, mode, uid, gid, modified_at, target: link_target }
}
