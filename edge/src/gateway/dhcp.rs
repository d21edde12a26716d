//! A minimal DHCP server, which gives a guest its link's one address with an infinite lease.

use std::sync::Arc;

use porthole_config::SandboxId;
use porthole_config::link::Link;
use tokio::net::UdpSocket;

use super::shared::SharedState;

const CLIENT_PORT: u16 = 68;
/// The length of BOOTP's fixed fields plus the DHCP magic cookie.
const OPTIONS_START: usize = 240;
const MAGIC: [u8; 4] = [99, 130, 83, 99];
/// Some clients ignore a reply that is shorter than a BOOTP packet.
const MIN_BYTES: usize = 300;

const DISCOVER: u8 = 1;
const OFFER: u8 = 2;
const REQUEST: u8 = 3;
const ACK: u8 = 5;
const NAK: u8 = 6;

const NETMASK: u8 = 1;
const ROUTER: u8 = 3;
const RESOLVER: u8 = 6;
const REQUESTED_ADDRESS: u8 = 50;
const LEASE_TIME: u8 = 51;
const MESSAGE_TYPE: u8 = 53;
const SERVER_ID: u8 = 54;
const END: u8 = 255;

pub(super) async fn serve(shared: Arc<SharedState>, id: SandboxId, socket: UdpSocket) {
    loop {
        let mut message = Vec::with_capacity(1500);
        if socket.recv_buf_from(&mut message).await.is_ok()
            && let Some(link) =
                shared.sandbox(&id).ok().and_then(|sandbox| sandbox.rules().config.link.clone())
            && let Some(reply) = reply(&message, &link)
        {
            // The slot has a static neighbour entry for the guest, so unicast works before the guest has its
            // address.
            let _ = socket.send_to(&reply, (link.address, CLIENT_PORT)).await;
        }
    }
}

fn reply(message: &[u8], link: &Link) -> Option<Vec<u8>> {
    let (fixed, options) = message
        .split_at_checked(OPTIONS_START)
        .filter(|(fixed, _)| fixed[0] == 1 && fixed.ends_with(&MAGIC))?;
    let (address, gateway) = (link.address.octets(), link.gateway.octets());
    let kind = match option(options, MESSAGE_TYPE)? {
        [DISCOVER] => OFFER,
        [REQUEST] if option(options, REQUESTED_ADDRESS).unwrap_or(&fixed[12..16]) == address => ACK,
        // The guest's image may have cached a lease from another network.
        [REQUEST] => NAK,
        _ => return None,
    };
    // Echo the fields up to the client's MAC, and zero the remaining fixed fields.
    let mut reply = [&[2], &fixed[1..44], &[0; OPTIONS_START - 48], &MAGIC].concat();
    reply.extend([MESSAGE_TYPE, 1, kind, SERVER_ID, 4].into_iter().chain(gateway));
    if kind != NAK {
        reply[16..20].copy_from_slice(&address);
        let netmask = link.netmask().octets();
        let options = [(LEASE_TIME, [255; 4]), (NETMASK, netmask), (ROUTER, gateway), (RESOLVER, gateway)];
        for (code, value) in options {
            reply.extend([code, 4].into_iter().chain(value));
        }
    }
    reply.push(END);
    reply.resize(reply.len().max(MIN_BYTES), 0);
    Some(reply)
}

fn option(mut options: &[u8], wanted: u8) -> Option<&[u8]> {
    loop {
        options = match options {
            [0, rest @ ..] => rest,
            [END, ..] => return None,
            [code, length, rest @ ..] => match rest.split_at_checked((*length).into())? {
                (value, _) if *code == wanted => return Some(value),
                (_, rest) => rest,
            },
            _ => return None,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_slots_own_address_is_granted_and_a_truncated_request_gets_no_reply() {
        let request_with = |options: &[u8]| [&[1; OPTIONS_START - 4][..], &MAGIC, options].concat();
        let kind = |message: &[u8]| {
            Some(option(&reply(message, &Link::default())?[OPTIONS_START..], MESSAGE_TYPE)?[0])
        };
        let request = request_with(&[0, REQUESTED_ADDRESS, 4, 192, 0, 0, 2, MESSAGE_TYPE, 1, REQUEST]);
        assert_eq!(kind(&request), Some(ACK));
        assert_eq!(
            kind(&request_with(&[MESSAGE_TYPE, 1, REQUEST, REQUESTED_ADDRESS, 4, 10, 0, 2, 15])),
            Some(NAK)
        );
        assert!((0..request.len()).all(|length| kind(&request[..length]).is_none()));
    }
}
