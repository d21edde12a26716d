use std::assert_matches;
use std::sync::{Arc, mpsc};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use porthole_config::document::Document;
use porthole_config::key_role::KeyRole;
use porthole_config::policy::Mode;
use porthole_config::{Name, Secret};
use porthole_wire::Role;
use porthole_wire::watch::EdgeChange;
use tokio::sync::oneshot;
use tokio::task::unconstrained;

use super::{LaneKey, WriteQueue};
use crate::error::{Error, Result};
use crate::store::{ApiKeyRow, KeyDigest, Tx};
use crate::testing::{MockRole, machines, name, poll_once, queue, scoped};
use crate::watch::ChangeSet;

type Call = BoxFuture<'static, Result<()>>;

/// Queues a transaction at once. It stores a secret called `label`, publishes `label`, and then runs `then`.
fn submit(
    queue: &Arc<WriteQueue>,
    label: &str,
    then: impl FnOnce(&mut ChangeSet) -> Result<()> + Send + 'static,
) -> Call {
    let (queue, label) = (Arc::clone(queue), label.to_owned());
    let work = move |tx: &Tx<'_>, changes: &mut ChangeSet| {
        tx.put_secret(&scoped(&label), &Secret::new("value".into()), None)?;
        changes.edge.push(EdgeChange::CertificateDropped { name: label });
        then(changes)
    };
    let mut call = async move { queue.commit(work).await }.boxed();
    match poll_once(&mut call) {
        Some(outcome) => std::future::ready(outcome).boxed(),
        None => call,
    }
}

/// Queues a transaction that blocks the queue until the returned sender is dropped. The receiver completes once the
/// transaction is running.
fn submit_blocking(queue: &Arc<WriteQueue>, label: &str) -> (Call, oneshot::Receiver<()>, mpsc::Sender<()>) {
    let ((started, has_started), (release, released)) = (oneshot::channel(), mpsc::channel());
    let call = submit(queue, label, move |_| {
        let _ = started.send(());
        let _ = released.recv();
        Ok(())
    });
    (call, has_started, release)
}

/// Blocks the queue until the result is dropped, so that the transactions submitted meanwhile wait together.
async fn block(queue: &Arc<WriteQueue>) -> mpsc::Sender<()> {
    let (_call, has_started, release) = submit_blocking(queue, "blocker");
    has_started.await.unwrap();
    release
}

fn succeed(_: &mut ChangeSet) -> Result<()> {
    Ok(())
}

async fn stored(queue: &Arc<WriteQueue>) -> Vec<String> {
    let secrets = queue.transact(|tx| tx.secrets(&Name::default_tenant())).await.unwrap();
    secrets.iter().map(|secret| secret.name.to_string()).filter(|name| name != "blocker").collect()
}

async fn edge(queue: &WriteQueue) -> MockRole<EdgeChange> {
    MockRole::ready(&queue.watchers().of(&name("a"), Role::Edge).unwrap(), 1).await
}

async fn published(edge: &mut MockRole<EdgeChange>, count: usize) -> Vec<String> {
    let mut labels = Vec::new();
    while labels.len() < count {
        let [EdgeChange::CertificateDropped { name }] = &edge.next().await.unwrap().changes[..] else {
            panic!()
        };
        labels.extend((name != "blocker").then(|| name.clone()));
    }
    labels
}

#[tokio::test]
async fn transactions_run_and_are_published_in_the_order_of_their_arrival() {
    for has_group_commit in [false, true] {
        let (queue, _folder) = queue(has_group_commit);
        let (mut edge, order) = (edge(&queue).await, Arc::new(Mutex::new(Vec::new())));
        // More transactions than fit in one group.
        let labels = Vec::from_iter((0..70).map(|number| format!("t{number}")));
        let blocker = block(&queue).await;
        let calls = Vec::from_iter(labels.iter().cloned().map(|label| {
            let order = Arc::clone(&order);
            submit(&queue, &label.clone(), move |_| {
                order.lock().push(label);
                Ok(())
            })
        }));
        drop(blocker);
        assert!(join_all(calls).await.iter().all(Result::is_ok));
        assert_eq!(*order.lock(), labels);
        assert_eq!(published(&mut edge, labels.len()).await, labels);
    }
}

#[tokio::test]
async fn a_transaction_returns_only_when_its_whole_group_is_committed() {
    for has_group_commit in [false, true] {
        let (queue, _folder) = queue(has_group_commit);
        let blocker = block(&queue).await;
        let mut first = submit(&queue, "first", succeed);
        let (second, has_started, release) = submit_blocking(&queue, "second");
        drop(blocker);
        has_started.await.unwrap();
        assert_eq!(poll_once(&mut first).is_none(), has_group_commit);
        drop(release);
        second.await.unwrap();
        assert_eq!(stored(&queue).await, ["first", "second"]);
    }
}

#[tokio::test]
async fn a_change_of_the_machines_ends_its_group() {
    let (queue, _folder) = queue(true);
    let blocker = block(&queue).await;
    let mut first = submit(&queue, "first", |changes| {
        changes.machines = Some(machines()[..1].into());
        Ok(())
    });
    let (_second, has_started, _release) = submit_blocking(&queue, "second");
    drop(blocker);
    has_started.await.unwrap();
    assert_matches!(poll_once(&mut first), Some(Ok(())));
    assert!(queue.watchers().of(&name("b"), Role::Host).is_none());
}

#[tokio::test]
async fn a_failed_transaction_is_undone_and_unpublished_and_its_neighbours_commit() {
    for has_group_commit in [false, true] {
        let (queue, _folder) = queue(has_group_commit);
        let (mut edge, blocker) = (edge(&queue).await, block(&queue).await);
        let calls = [
            submit(&queue, "a", succeed),
            submit(&queue, "b", |_| Err(Error::Conflict("refused".into()))),
            submit(&queue, "c", succeed),
        ];
        drop(blocker);
        assert_matches!(join_all(calls).await[..], [Ok(()), Err(Error::Conflict(_)), Ok(())]);
        assert_eq!(stored(&queue).await, ["a", "c"]);
        assert_eq!(published(&mut edge, 2).await, ["a", "c"]);
    }
}

#[tokio::test]
async fn a_lost_connection_fails_the_group_so_far_and_the_rest_run_afterwards() {
    let (queue, _folder) = queue(true);
    let (mut edge, blocker) = (edge(&queue).await, block(&queue).await);
    let calls = [
        submit(&queue, "a", succeed),
        submit(&queue, "b", |_| Err(Error::Unavailable("lost".into()))),
        submit(&queue, "c", succeed),
    ];
    drop(blocker);
    let outcomes = join_all(calls).await;
    assert_matches!(outcomes[..], [Err(Error::Unavailable(_)), Err(Error::Unavailable(_)), Ok(())]);
    assert_eq!(stored(&queue).await, ["c"]);
    assert_eq!(published(&mut edge, 1).await, ["c"]);
}

#[tokio::test]
async fn a_queued_transaction_commits_and_is_published_though_its_caller_is_cancelled() {
    let (queue, _folder) = queue(false);
    let (mut edge, blocker) = (edge(&queue).await, block(&queue).await);
    drop(submit(&queue, "abandoned", succeed));
    drop(blocker);
    assert_eq!(published(&mut edge, 1).await, ["abandoned"]);
    assert_eq!(stored(&queue).await, ["abandoned"]);
}

#[tokio::test]
async fn a_panic_undoes_its_transaction_and_does_not_stop_the_queue() {
    let (queue, _folder) = queue(false);
    assert_matches!(submit(&queue, "a", |_| panic!("on purpose")).await, Err(Error::Internal(_)));
    submit(&queue, "b", succeed).await.unwrap();
    assert_eq!(stored(&queue).await, ["b"]);
}

#[tokio::test]
async fn a_closed_queue_refuses_work() {
    let (queue, _folder) = queue(true);
    queue.close();
    assert_matches!(submit(&queue, "late", succeed).await, Err(Error::Draining));
    assert_matches!(queue.with_store(|_| Ok(())).await, Err(Error::Draining));
    assert_matches!(queue.read(|_| Ok(())).await, Err(Error::Draining));
}

/// Starts a job in a lane, which records `label` when it runs.
fn submit_in_lane(
    queue: &Arc<WriteQueue>,
    lane: LaneKey,
    label: &'static str,
    order: &Arc<Mutex<Vec<&'static str>>>,
) -> Call {
    let (queue, order) = (Arc::clone(queue), Arc::clone(order));
    let record = move |_: &Tx<'_>| {
        order.lock().push(label);
        Ok(())
    };
    // Tokio's budget would otherwise make some of the many calls yield before they have begun to wait.
    let mut call =
        unconstrained(async move { queue.lanes.admit(lane)?.run(queue.transact(record)).await }).boxed();
    match poll_once(&mut call) {
        Some(outcome) => std::future::ready(outcome).boxed(),
        None => call,
    }
}

#[tokio::test]
async fn a_flood_delays_neither_other_tenants_nor_its_own_revocations() {
    let ((queue, _folder), order) = (queue(false), Arc::default());
    let keys = |tenant| LaneKey::Calls(Some(name(tenant)));
    let blocker = block(&queue).await;
    let floods = [keys("a"), LaneKey::Anonymous, LaneKey::UnknownNames];
    let flood =
        floods.iter().cycle().take(300).map(|lane| submit_in_lane(&queue, lane.clone(), "flood", &order));
    let mut calls = Vec::from_iter(flood);
    calls.push(submit_in_lane(
        &queue,
        LaneKey::UrgentCalls(Some(name("a")), KeyRole::Admin),
        "revocation",
        &order,
    ));
    calls.push(submit_in_lane(&queue, keys("b"), "other", &order));
    drop(blocker);
    assert!(join_all(calls).await.iter().all(Result::is_ok));
    assert_eq!(order.lock()[..6], ["revocation", "flood", "flood", "flood", "flood", "other"]);
}

#[tokio::test]
async fn a_flood_of_urgent_calls_takes_every_other_turn() {
    let ((queue, _folder), order) = (queue(false), Arc::default());
    let blocker = block(&queue).await;
    let urgent = ["a", "b", "c"].map(|tenant| {
        submit_in_lane(&queue, LaneKey::UrgentCalls(Some(name(tenant)), KeyRole::Admin), "urgent", &order)
    });
    let others =
        ["d", "e"].map(|tenant| submit_in_lane(&queue, LaneKey::Calls(Some(name(tenant))), "other", &order));
    drop(blocker);
    assert!(join_all(urgent.into_iter().chain(others)).await.iter().all(Result::is_ok));
    assert_eq!(*order.lock(), ["urgent", "other", "urgent", "other", "urgent"]);
}

#[tokio::test]
async fn an_urgent_job_cuts_a_group_short() {
    let ((queue, _folder), order) = (queue(true), Arc::default());
    let blocker = block(&queue).await;
    let (first, has_started, release) = submit_blocking(&queue, "first");
    let mut calls =
        Vec::from_iter((0..10).map(|_| submit_in_lane(&queue, LaneKey::Calls(None), "other", &order)));
    drop(blocker);
    has_started.await.unwrap();
    calls.extend([
        first,
        submit_in_lane(&queue, LaneKey::UrgentCalls(None, KeyRole::Admin), "urgent", &order),
    ]);
    drop(release);
    assert!(join_all(calls).await.iter().all(Result::is_ok));
    assert_eq!(order.lock().iter().position(|label| *label == "urgent"), Some(3));
}

#[tokio::test]
async fn reads_and_checks_of_keys_do_not_wait_for_the_writer_and_follow_its_commits() {
    let (queue, _folder) = queue(false);
    let (secret, row) = (Secret::new("secret".into()), ApiKeyRow::new(name("key"), KeyRole::Admin, None));
    let (digest, id) = (KeyDigest::of(&secret), row.id.clone());
    let apply = async |text: &str| {
        let document = Document { file: "p.toml".into(), text: format!("name = 'p'\n{text}") };
        queue.transact(move |tx| tx.put_policy(&scoped("p"), &document)).await.unwrap();
    };
    let observe = async || {
        let _blocker = block(&queue).await;
        let mode = queue.read(|tx| Ok(tx.compiled_policy(&scoped("p"))?.mode())).await.unwrap();
        (queue.api_key(&digest).await.unwrap().is_some(), mode)
    };
    queue.transact(move |tx| tx.add_api_key(&row, &secret)).await.unwrap();
    apply("mode = 'audit'").await;
    assert_eq!(observe().await, (true, Mode::Audit));

    queue.transact(move |tx| tx.revoke_api_key(&id)).await.unwrap();
    apply("").await;
    assert_eq!(observe().await, (false, Mode::Enforce));
    assert!(queue.read(|tx| tx.delete_secret(&scoped("blocker"))).await.is_err());
    assert!(queue.read(|tx| tx.secret(&scoped("blocker"))).await.unwrap().is_some());
}

#[tokio::test]
async fn a_full_lane_refuses_new_work_until_it_has_drained() {
    let ((queue, _folder), order) = (queue(false), Arc::default());
    let submit = || submit_in_lane(&queue, LaneKey::Anonymous, "flood", &order);
    let blocker = block(&queue).await;
    let calls = Vec::from_iter((0..5000).map(|_| submit()));
    drop(blocker);
    let refused =
        join_all(calls).await.into_iter().filter(|outcome| matches!(outcome, Err(Error::Overloaded))).count();
    assert_eq!((order.lock().len(), refused), (4097, 903));
    submit().await.unwrap();
}
