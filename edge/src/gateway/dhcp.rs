//! Tells a guest that asks by DHCP the one address that its slot has for it, for ever.

use std::sync::Arc;

use porthole_config::SandboxId;
use porthole_config::link::Link;
use tokio::net::UdpSocket;

use super::Shared;

const CLIENT_PORT: u16 = 68;
/// BOOTP's fixed fields end here, with DHCP's magic number.
const OPTIONS_START: usize = 240;
const MAGIC: [u8; 4] = [99, 130, 83, 99];
/// Some clients take nothing shorter.
const MIN_BYTES: usize = 300;

const DISCOVER: u8 = 1;
const OFFER: u8 = 2;
const REQUEST: u8 = 3;
const ACK: u8 = 5;
const NAK: u8 = 6;

const NETMASK: u8 = 1;
const ROUTER: u8 = 3;
const RESOLVER: u8 = 6;
const WANTED_ADDRESS: u8 = 50;
const LEASE_TIME: u8 = 51;
const KIND: u8 = 53;
const SERVER: u8 = 54;
const END: u8 = 255;

pub(super) async fn serve(shared: Arc<Shared>, id: SandboxId, socket: UdpSocket) {
    loop {
        let mut question = Vec::with_capacity(1500);
        if socket.recv_buf_from(&mut question).await.is_ok()
            && let Some(link) =
                shared.directory.sandbox(&id).ok().and_then(|sandbox| sandbox.rules().egress.link.clone())
            && let Some(answer) = answer(&question, &link)
        {
            // The slot knows the guest's MAC, so this arrives before the guest has the address.
            let _ = socket.send_to(&answer, (link.address, CLIENT_PORT)).await;
        }
    }
}

fn answer(question: &[u8], link: &Link) -> Option<Vec<u8>> {
    let (fixed, options) = question
        .split_at_checked(OPTIONS_START)
        .filter(|(fixed, _)| fixed[0] == 1 && fixed.ends_with(&MAGIC))?;
    let (address, gateway) = (link.address.octets(), link.gateway.octets());
    let kind = match option(options, KIND)? {
        [DISCOVER] => OFFER,
        [REQUEST] if option(options, WANTED_ADDRESS).unwrap_or(&fixed[12..16]) == address => ACK,
        // An image may remember a lease from elsewhere.
        [REQUEST] => NAK,
        _ => return None,
    };
    // The fields up to the client's MAC are echoed, and the rest is empty.
    let mut answer =
        [&[2], &fixed[1..44], &[0; OPTIONS_START - 48], &MAGIC, &[KIND, 1, kind, SERVER, 4], &gateway]
            .concat();
    if kind != NAK {
        answer[16..20].copy_from_slice(&address);
        for (code, value) in [
            (LEASE_TIME, [255; 4]),
            (NETMASK, link.netmask().octets()),
            (ROUTER, gateway),
            (RESOLVER, gateway),
        ] {
            answer.extend([code, 4].into_iter().chain(value));
        }
    }
    answer.push(END);
    answer.resize(answer.len().max(MIN_BYTES), 0);
    Some(answer)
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
    fn only_the_slots_own_address_is_granted_and_a_broken_question_gets_no_answer() {
        let question = |options: &[u8]| [&[1; OPTIONS_START - 4][..], &MAGIC, options].concat();
        let kind =
            |question: &[u8]| Some(option(&answer(question, &Link::default())?[OPTIONS_START..], KIND)?[0]);
        let request = question(&[0, WANTED_ADDRESS, 4, 192, 0, 0, 2, KIND, 1, REQUEST]);
        assert_eq!(kind(&request), Some(ACK));
        assert_eq!(kind(&question(&[KIND, 1, REQUEST, WANTED_ADDRESS, 4, 10, 0, 2, 15])), Some(NAK));
        assert!((0..request.len()).all(|length| kind(&request[..length]).is_none()));
    }
}
