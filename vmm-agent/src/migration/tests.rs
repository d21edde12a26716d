//! Runs the real source and destination code in temporary folders, with the test acting as control.

use std::assert_matches;
use std::fs;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use jiff::Timestamp;
use porthole_config::SandboxId;
use porthole_config::lifecycle::Goal;
use porthole_config::policy::Evaluator;
use porthole_config::sandbox::{self, Spec};
use porthole_config::settings::Settings;
use porthole_runtime::StateDir;
use porthole_runtime::channel::{self, Receiver, Sender};
use porthole_wire::Version;
use porthole_wire::migration::Migration;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::*;
use crate::actor::SandboxHandle;
use crate::host_state::HostState;
use crate::lifecycle::Command;
use crate::record::Record;

const DISK: &[u8] = b"the contents of the disk";
/// How long a test waits before it concludes that a host is waiting for control.
const SETTLE: Duration = Duration::from_millis(30);

fn id(letter: &str) -> SandboxId {
    letter.repeat(26).parse().unwrap()
}

fn migration_id() -> MigrationId {
    id("m")
}

/// One host process with one sandbox. Its cgroups are plain folders, so no test needs root.
struct TestHost {
    folder: TempDir,
    sandbox: Arc<Sandbox>,
    reports: Receiver<Report>,
    /// The unused halves of the watch stream, which closes if they are dropped.
    _stream: (Receiver<()>, Sender<()>),
}

impl TestHost {
    async fn new(record: Record) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let state = StateDir::new(folder.path().into());
        let host =
            Arc::new(HostState::open(&state, &Settings::default(), None, folder.path().into()).unwrap());
        let (ours, theirs) = tokio::io::duplex(1 << 16);
        let (control, from_control) = channel::over::<Report, ()>(ours, Version::NEWEST, 1 << 20).unwrap();
        let (to_host, reports) = channel::over::<(), Report>(theirs, Version::NEWEST, 1 << 20).unwrap();
        host.notifier.control_connected(&control, std::iter::empty()).await.unwrap();
        record.save(&host.paths().sandbox(&record.definition.id)).await.unwrap();
        Self {
            folder,
            sandbox: Arc::new(Sandbox::new(&host, record)),
            reports,
            _stream: (from_control, to_host),
        }
    }

    async fn on_side(side: MigrationSide) -> Self {
        let definition = Definition {
            tenant: None,
            oci_image: None,
            id: id("s"),
            name: "test".parse().unwrap(),
            spec: Spec { driver: sandbox::Driver::Process, ..Spec::default() },
            labels: Default::default(),
            sleep: Default::default(),
            created_at: Timestamp::UNIX_EPOCH,
            origin: None,
            openings: Evaluator::default().openings().into(),
            is_quarantined: false,
            migration: Some(Migration { migration_id: migration_id(), side }),
            archive_record: None,
            archive_keys: Default::default(),
        };
        Self::new(Record::new(definition, rustix::process::getegid().as_raw(), Name::first_machine())).await
    }

    async fn source() -> Self {
        let source = Self::on_side(MigrationSide::ToHost("other".parse().unwrap())).await;
        fs::write(source.sandbox.guest.folder.join("disk.0"), DISK).unwrap();
        source
    }

    async fn destination() -> Self {
        Self::on_side(MigrationSide::Destination).await
    }

    /// A new process that has only what is on disk. It gets a new folder, which the old one's writes cannot reach.
    async fn restart(self) -> Self {
        let (record, disk) = (self.saved_record(), self.disk());
        let restarted = Self::new(record).await;
        disk.inspect(|disk| fs::write(restarted.sandbox.guest.folder.join("disk.0"), disk).unwrap());
        restarted
    }

    fn saved_record(&self) -> Record {
        Record::load(&self.sandbox.guest.folder).unwrap()
    }

    fn disk(&self) -> Option<Vec<u8>> {
        fs::read(self.sandbox.guest.folder.join("disk.0")).ok()
    }

    /// Runs this host's half of the migration, as its actor would. `Ok` means that the guest may run here afterwards.
    fn side(&self, destination: Option<UnixStream>) -> impl Future<Output = Result<()>> + use<> {
        let sandbox = Arc::clone(&self.sandbox);
        async move {
            let (before, definition) = (sandbox.saved_status().await, sandbox.definition().await);
            let connect = |_| async { Ok((destination.ok_or(Refusal::HostUnavailable)?, ())) };
            run_with(&sandbox, &migration_id(), before, &definition, connect).await
        }
    }

    fn spawn(&self, destination: Option<UnixStream>) -> JoinHandle<Result<()>> {
        tokio::spawn(self.side(destination))
    }

    /// Makes the `ReceiveMigration` call that a source would make.
    async fn connect(&self) -> UnixStream {
        UnixStream::from_std(destination::accept(&self.sandbox, migration_id()).await.unwrap()).unwrap()
    }

    async fn next_report(&mut self) -> Report {
        timeout(Duration::from_secs(60), self.reports.receive()).await.unwrap().unwrap().0
    }

    /// Applies control's decision: whether this host is the sandbox's owner.
    async fn decide(&self, is_owner: bool) {
        if is_owner {
            let definition = Definition { migration: None, ..self.sandbox.definition().await };
            self.sandbox.redefine(definition).await.unwrap();
        } else {
            self.sandbox.location.send_replace(Location::Gone);
        }
    }
}

async fn is_waiting(side: &JoinHandle<Result<()>>) -> bool {
    tokio::time::sleep(SETTLE).await;
    !side.is_finished()
}

async fn outcome(side: JoinHandle<Result<()>>) -> Result<(), Refusal> {
    side.await.unwrap().map_err(Refusal::from)
}

#[tokio::test]
async fn both_prepare_records_are_on_disk_before_control_is_told() {
    let (mut source, destination) = (TestHost::source().await, TestHost::destination().await);
    let (sending, receiving) = (source.spawn(Some(destination.connect().await)), destination.spawn(None));
    assert_matches!(source.next_report().await, Report::MigrationPrepared { .. });
    assert!(source.saved_record().is_prepared() && destination.saved_record().is_prepared());
    assert!(is_waiting(&sending).await && is_waiting(&receiving).await);

    source.decide(false).await;
    destination.decide(true).await;
    assert_eq!((outcome(sending).await, outcome(receiving).await), (Err(Refusal::NoSandbox), Ok(())));
    assert!(!source.sandbox.guest.folder.exists());
    assert_eq!(destination.disk().unwrap(), DISK);
}

#[tokio::test]
async fn a_source_that_cannot_save_its_prepare_record_reports_failure_and_keeps_the_sandbox() {
    let (mut source, destination) = (TestHost::source().await, TestHost::destination().await);
    let record = source.sandbox.guest.folder.join("record.json");
    fs::remove_file(&record).and_then(|()| fs::create_dir(&record)).unwrap();
    let (sending, _receiving) = (source.spawn(Some(destination.connect().await)), destination.spawn(None));
    assert_matches!(source.next_report().await, Report::MigrationFailed { .. });
    assert_eq!(outcome(sending).await, Ok(()));
    assert!(!source.sandbox.record.lock().await.is_prepared());
}

#[tokio::test]
async fn an_abort_resumes_a_prepared_source_and_nothing_earlier_does() {
    let source = TestHost::source().await;
    let prepare =
        |record: &mut Record| (record.status.state, record.prepared) = (State::Running, Some(migration_id()));
    source.sandbox.update_record(prepare).await;
    let mut source = source.restart().await;
    let freezer = source.sandbox.guest.cgroup.path().join("cgroup.freeze");
    fs::create_dir(source.sandbox.guest.cgroup.path()).and_then(|()| fs::write(&freezer, "1")).unwrap();

    let sending = source.spawn(None);
    assert_matches!(source.next_report().await, Report::MigrationPrepared { .. });
    assert!(is_waiting(&sending).await);
    assert_eq!(fs::read_to_string(&freezer).unwrap(), "1");

    source.decide(true).await;
    assert_eq!(outcome(sending).await, Ok(()));
    assert_eq!(fs::read_to_string(&freezer).unwrap(), "0");
    assert_eq!((source.saved_record().status.state, source.disk().unwrap()), (State::Running, DISK.into()));
}

#[tokio::test]
async fn after_a_restart_no_command_runs_before_control_has_decided() {
    for host in [TestHost::source().await, TestHost::destination().await] {
        host.sandbox.update_record(|record| record.prepared = Some(migration_id())).await;
        let restarted = Sandbox::new(&host.sandbox.host, host.saved_record());
        let handle = SandboxHandle::spawn(restarted, Status::default()).await;
        // The sandbox is stopped already, so only the migration can delay the reply.
        let mut command = pin!(handle.command(Command::Reach(Goal::Stopped)));
        assert!(timeout(SETTLE, &mut command).await.is_err());
        handle.sandbox.location.send_replace(Location::Gone);
        assert_eq!(command.await, Err(Refusal::NoSandbox));
    }
}

/// Drops `work` instead of polling it more than `polls` times, as if its process had been killed at an `await`.
async fn crash_after(mut polls: usize, work: impl Future<Output = Result<()>>) {
    let mut work = pin!(work);
    let poll = |context: &mut std::task::Context<'_>| match polls.checked_sub(1) {
        None => Poll::Ready(()),
        Some(left) => {
            polls = left;
            work.as_mut().poll(context).map(|outcome| panic!("ended without a decision: {outcome:?}"))
        }
    };
    std::future::poll_fn(poll).await
}

#[tokio::test]
async fn a_crash_of_either_host_at_any_step_leaves_exactly_one_owner() {
    for source_crashes in [true, false] {
        for polls in 0.. {
            let (mut source, mut destination) = (TestHost::source().await, TestHost::destination().await);
            let (sending, receiving) =
                (source.side(Some(destination.connect().await)), destination.side(None));
            let (victim, survivor) = if source_crashes { (sending, receiving) } else { (receiving, sending) };
            let survivor = tokio::spawn(survivor);
            // The last round crashes after both hosts have prepared.
            let is_last_round = tokio::select! {
                () = crash_after(polls, victim) => false,
                _ = source.next_report() => true,
            };
            let (sending, receiving) = if source_crashes {
                source = source.restart().await;
                (source.spawn(None), survivor)
            } else {
                destination = destination.restart().await;
                (survivor, destination.spawn(None))
            };
            let is_prepared = (is_last_round && !source_crashes)
                || matches!(source.next_report().await, Report::MigrationPrepared { .. });
            let step = format!("source_crashes: {source_crashes}, polls: {polls}");
            assert!(is_prepared || !is_last_round, "a restart lost the prepare record; {step}");
            assert!(is_waiting(&receiving).await, "the destination did not wait for control; {step}");
            assert!(!(is_prepared && sending.is_finished()), "a prepared source did not wait; {step}");
            if is_prepared {
                assert_eq!(
                    destination::confirm_received(&destination.sandbox, &migration_id()).await,
                    Ok(())
                );
            }

            // Control commits if and only if the source has prepared.
            source.decide(!is_prepared).await;
            destination.decide(is_prepared).await;
            let may_run = (outcome(sending).await.is_ok(), outcome(receiving).await.is_ok());
            assert_eq!(may_run, (!is_prepared, is_prepared), "{step}");
            assert_eq!(if is_prepared { destination } else { source }.disk().unwrap(), DISK, "{step}");
            if is_last_round {
                assert!(polls > 3, "too few steps were tried");
                break;
            }
        }
    }
}

#[tokio::test]
async fn a_stale_or_foreign_migration_id_is_refused() {
    let (source, destination) = (TestHost::source().await, TestHost::destination().await);
    let accepts = async |host: &TestHost, id| destination::accept(&host.sandbox, id).await.is_ok();
    let confirms = async |id| destination::confirm_received(&destination.sandbox, &id).await.is_ok();
    assert!(!accepts(&destination, id("x")).await, "another migration's id");
    assert!(!accepts(&source, migration_id()).await, "a host that is not the destination");

    destination.sandbox.update_record(|record| record.prepared = Some(id("x"))).await;
    assert!(!confirms(migration_id()).await, "an earlier migration's prepare record");
    assert!(accepts(&destination, migration_id()).await);

    destination.sandbox.update_record(|record| record.prepared = Some(migration_id())).await;
    assert!(!accepts(&destination, migration_id()).await, "a second transfer");
    assert!(confirms(migration_id()).await && !confirms(id("x")).await);

    destination.sandbox.update_record(|record| record.status.state = State::Running).await;
    assert!(!confirms(migration_id()).await, "a running guest whose processes are gone");

    let aborted = TestHost::destination().await;
    aborted.decide(true).await;
    assert!(!accepts(&aborted, migration_id()).await, "a migration that has been decided");
}

/// One item of a transfer archive, encoded by hand so that the test also pins the format.
fn item(json: Value, data: &[u8]) -> Vec<u8> {
    let json = json.to_string();
    [&(json.len() as u32).to_be_bytes()[..], &(data.len() as u32).to_be_bytes(), json.as_bytes(), data]
        .concat()
}

fn header(bytes: u64) -> Vec<u8> {
    let (status, last_use) = (Status::default(), Timestamp::UNIX_EPOCH);
    item(
        json!({ "Label": { "status": status, "leases": [], "listening": [], "last_use": last_use, "bytes": bytes } }),
        &[],
    )
}

fn file(name: &str) -> Vec<u8> {
    item(json!({ "File": { "name": name, "size": DISK.len(), "is_writable": false } }), &[])
}

fn data(offset: u64) -> Vec<u8> {
    item(json!({ "Data": { "offset": offset } }), DISK)
}

fn end() -> Vec<u8> {
    item(json!("End"), &[])
}

/// Sends `archive` to a destination. Returns its refusal, or `None` if it acknowledged.
async fn refusal_of(archive: &[u8]) -> Option<Refusal> {
    let mut destination = TestHost::destination().await;
    let (mut stream, receiving) = (destination.connect().await, destination.spawn(None));
    stream.write_all(archive).await.and(stream.shutdown().await).unwrap();
    let refusal = tokio::select! {
        Ok(_) = stream.read_u8() => None,
        report = destination.next_report() => match report {
            Report::MigrationFailed { reason, .. } => Some(reason),
            other => panic!("{other:?}"),
        },
    };
    assert_eq!(destination.saved_record().is_prepared(), refusal.is_none());
    assert!(!receiving.is_finished() && !destination.folder.path().join("host/sandboxes/escaped").exists());
    refusal
}

#[tokio::test]
async fn a_truncated_transfer_archive_is_refused() {
    let items = [header(1), file("disk.0"), data(0), end()];
    let (archive, mut start) = (items.concat(), 0);
    assert_eq!(refusal_of(&archive).await, None);
    for item in items {
        for cut in [0, 3, 9, item.len() - 1] {
            let refusal = refusal_of(&archive[..start + cut]).await.unwrap();
            assert!(refusal.to_string().contains("incomplete or damaged"), "{refusal}");
        }
        start += item.len();
    }
}

#[tokio::test]
async fn a_malformed_transfer_archive_is_refused() {
    for (items, reason) in [
        (vec![end()], "has no header"),
        (vec![header(1), header(1)], "out of order"),
        (vec![header(1), item(json!("Live"), &[])], "out of order"),
        (vec![header(1), item(json!("Unknown"), &[])], "unknown variant"),
        (vec![header(1), vec![0xff; 8]], "too long"),
        (vec![header(1), file("../escaped")], "not one of a VM's files"),
        (vec![header(1), file("record.json")], "not one of a VM's files"),
        (vec![header(1), data(0)], "data for no file"),
        (vec![header(1), file("disk.0"), data(1)], "beyond a file's end"),
        (vec![header(1), file("disk.0"), data(u64::MAX)], "beyond a file's end"),
        (vec![header(1 << 60)], "disk is too full"),
        (vec![header(u64::MAX)], "disk is too full"),
    ] {
        let refusal = refusal_of(&[items.concat(), end()].concat()).await.unwrap();
        assert!(refusal.to_string().contains(reason), "{refusal}");
    }
}
