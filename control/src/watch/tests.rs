use std::pin::pin;

use porthole_api::model::RoleInstance;
use porthole_plugin_host::digest_of;
use porthole_wire::plugins::{Compiled, PluginChange};
use porthole_wire::watch::{GatewayChange, OutstandingItem, StandbyChange};
use porthole_wire::{Role, Version};
use serde_json::{Value, json};

use super::*;
use crate::testing::{MockRole, machines, name, poll_once, scoped};
use crate::write_queue::members_of;

type Process = MockRole<Value>;

fn stream() -> WatchStream {
    WatchStream::new(RoleInstance { role: Role::Gateway, host: None })
}

fn change(policy: &str) -> Vec<EncodedChange> {
    encode(&[GatewayChange::PolicyDeleted(scoped(policy))])
}

fn as_json(changes: Vec<EncodedChange>) -> Vec<Value> {
    changes.iter().map(|change| json!(change)).collect()
}

#[tokio::test]
async fn a_subscriber_gets_its_snapshot_and_then_only_later_updates_in_order() {
    let stream = stream();
    stream.publish(change("earlier"));
    let mut process = Process::subscribe(&stream, 1, Version::NEWEST, change("snapshot"));
    stream.publish(change("one"));
    stream.publish(change("two"));

    let mut last_revision = 0;
    for expected in ["snapshot", "one", "two"] {
        let update = process.next().await.unwrap();
        assert_eq!((update.is_snapshot, update.changes), (expected == "snapshot", as_json(change(expected))));
        assert!(std::mem::replace(&mut last_revision, update.revision) < update.revision);
    }
}

#[tokio::test]
async fn an_update_is_confirmed_by_its_own_acknowledgement_and_not_by_an_earlier_one() {
    let stream = stream();
    let mut process = Process::subscribe(&stream, 1, Version::NEWEST, Vec::new());
    let mut confirmed = pin!(stream.publish(change("one")).confirmed());
    assert!(!stream.is_ready());

    process.acknowledge_next(&stream).await;
    assert!(stream.is_ready());
    assert_eq!(poll_once(&mut confirmed), None);
    process.acknowledge_next(&stream).await;
    assert_eq!(poll_once(&mut confirmed), Some(true));
}

#[tokio::test]
async fn a_role_that_stays_disconnected_is_reported_as_unconfirmed_once() {
    let stream = stream();
    let missing = unconfirmed([stream.publish(change("one")), stream.publish(change("two"))]).await;
    assert_eq!(missing, std::slice::from_ref(&stream.role_instance));
}

#[tokio::test]
async fn a_role_that_falls_behind_is_disconnected_and_confirms_with_its_next_snapshot() {
    const UPDATES: usize = 5000;
    let stream = stream();
    let mut slow = Process::ready(&stream, 1).await;
    // Nothing is sent during this loop, because the test's runtime has a single thread.
    let mut pending = Vec::from_iter((0..UPDATES).map(|_| stream.publish(Vec::new())));
    let mut received = 0;
    while slow.next().await.is_some() {
        received += 1;
    }
    assert!(received < UPDATES);

    let mut confirmed = pin!(pending.pop().unwrap().confirmed());
    stream.unsubscribe(slow.id);
    assert_eq!(poll_once(&mut confirmed), None);
    let _reconnected = Process::ready(&stream, 1).await;
    assert_eq!(poll_once(&mut confirmed), Some(true));
}

#[tokio::test]
async fn a_draining_process_and_its_successor_must_both_acknowledge() {
    let stream = stream();
    let mut old = Process::ready(&stream, 1).await;
    stream.note_draining(old.id);
    let mut during_handover = pin!(stream.publish(change("one")).confirmed());
    old.acknowledge_next(&stream).await;
    assert_eq!((poll_once(&mut during_handover), stream.is_ready()), (None, false));

    let mut new = Process::ready(&stream, 2).await;
    assert_eq!((poll_once(&mut during_handover), stream.status().pid), (Some(true), Some(2)));

    let mut confirmed = pin!(stream.publish(change("two")).confirmed());
    new.acknowledge_next(&stream).await;
    assert_eq!(poll_once(&mut confirmed), None);
    old.acknowledge_next(&stream).await;
    assert_eq!(poll_once(&mut confirmed), Some(true));
}

#[tokio::test]
async fn a_disconnected_predecessor_blocks_confirmation_until_it_exits() {
    let stream = stream();
    let mut process = Process::ready(&stream, 2).await;
    stream.note_predecessors(process.id, [1].into());
    let mut confirmed = pin!(stream.publish(change("one")).confirmed());
    process.acknowledge_next(&stream).await;
    assert_eq!(poll_once(&mut confirmed), None);
    stream.note_predecessors(process.id, [].into());
    assert_eq!(poll_once(&mut confirmed), Some(true));
}

#[tokio::test]
async fn an_outstanding_subject_blocks_only_the_updates_about_that_subject() {
    let stream = stream();
    let mut process = Process::ready(&stream, 1).await;
    stream.note_outstanding(process.id, vec![OutstandingItem::Plugin(scoped("slow"))]);
    let plugin = PluginChange::Plugin {
        name: scoped("slow"),
        versions: vec![(digest_of(b""), Compiled::from_trusted(Vec::new()).into())],
    };
    let mut blocked = pin!(stream.publish(encode(&[GatewayChange::Plugins(plugin)])).confirmed());
    let mut other = pin!(stream.publish(change("other")).confirmed());
    process.acknowledge_next(&stream).await;
    process.acknowledge_next(&stream).await;
    assert_eq!((poll_once(&mut blocked), poll_once(&mut other)), (None, Some(true)));
    assert!(!stream.status().ready);

    stream.note_outstanding(process.id, vec![OutstandingItem::Secret(scoped("locked"))]);
    assert_eq!(poll_once(&mut blocked), Some(true));
    assert!(stream.status().ready, "holding a secret's lock is normal");
}

#[tokio::test]
async fn an_older_process_is_not_sent_a_newer_change_and_cannot_confirm_it() {
    let stream = stream();
    let mut old = Process::subscribe(&stream, 1, Version::V1, Vec::new());
    old.acknowledge_next(&stream).await;
    let changes = [encode(&[StandbyChange::ValidApiKeys([].into())]), change("known")].concat();
    let mut confirmed = pin!(stream.publish(changes).confirmed());
    assert_eq!(old.acknowledge_next(&stream).await, as_json(change("known")));
    assert_eq!(poll_once(&mut confirmed), None);

    stream.unsubscribe(old.id);
    let _upgraded = Process::ready(&stream, 2).await;
    assert_eq!(poll_once(&mut confirmed), Some(true));
}

#[tokio::test]
async fn a_removed_machine_gets_what_was_published_and_is_then_disconnected() {
    let (watchers, machines) = (Watchers::new(name("a"), true), machines());
    watchers.set_members(&members_of(&machines));
    let mut process = Process::ready(&watchers.of(&name("c"), Role::Gateway).unwrap(), 1).await;
    assert_eq!(watchers.broadcast(&[GatewayChange::PolicyDeleted(scoped("last"))]).len(), 3);
    watchers.set_members(&members_of(&machines[..2]));

    assert_eq!(process.next().await.unwrap().changes, as_json(change("last")));
    assert!(process.next().await.is_none() && watchers.of(&name("c"), Role::Gateway).is_none());
}
