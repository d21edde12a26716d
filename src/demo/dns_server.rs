//! A mock DNS server that records the names it is asked for. The system tests include this file too.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;

use hickory_proto::op::{Message, ResponseCode};
use hickory_proto::rr::{RData, Record};
use parking_lot::Mutex;

const TTL: u32 = 1;

/// Maps a name, without its trailing dot, to its records. A name with no records gets NXDOMAIN.
type Zone = fn(&str) -> Vec<RData>;

pub(crate) struct Resolver {
    pub(crate) address: SocketAddr,
    asked: Arc<Mutex<Vec<String>>>,
}

impl Resolver {
    /// Serves on a new thread until the process exits.
    pub(crate) fn start(socket: UdpSocket, zone: Zone) -> io::Result<Self> {
        let resolver = Self { address: socket.local_addr()?, asked: Arc::default() };
        let asked = Arc::clone(&resolver.asked);
        std::thread::spawn(move || {
            let mut packet = [0; 1500];
            while let Ok((length, client)) = socket.recv_from(&mut packet) {
                let Ok(mut message) = Message::from_vec(&packet[..length]).map(Message::into_response) else {
                    continue;
                };
                for query in &message.queries {
                    let name = query.name.to_ascii().trim_end_matches('.').to_lowercase();
                    let mut found = zone(&name);
                    if found.is_empty() {
                        message.metadata.response_code = ResponseCode::NXDomain;
                    }
                    found.retain(|data| {
                        data.record_type() == query.query_type || matches!(data, RData::CNAME(_))
                    });
                    let to_record = |data| Record::from_rdata(query.name.clone(), TTL, data);
                    message.answers.extend(found.into_iter().map(to_record));
                    asked.lock().push(name);
                }
                let _ = socket.send_to(&message.to_vec().unwrap_or_default(), client);
            }
        });
        Ok(resolver)
    }

    pub(crate) fn was_asked_for(&self, name: &str) -> bool {
        self.asked.lock().iter().any(|asked| asked == name)
    }
}
