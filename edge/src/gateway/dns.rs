//! Answers a guest's look-ups. A name that the policy does not allow is never asked of anyone.

use std::net::{IpAddr, Ipv4Addr};

use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, RData, Record, RecordType};
use porthole_config::policy::Addressing;
use porthole_config::{HostName, SandboxId, address};

use super::Shared;

const TTL: u32 = 30;
/// Keeps an answer within the 512 bytes that every client takes.
const MAX_ADDRESSES: usize = 8;

/// `None` for what is not a query.
pub(super) async fn answer(shared: &Shared, sandbox: &SandboxId, packet: &[u8]) -> Option<Vec<u8>> {
    let request = Message::from_vec(packet)
        .ok()
        .filter(|request| request.metadata.message_type == MessageType::Query)?;
    let mut response = Message::response(request.metadata.id, request.metadata.op_code);
    response.metadata.recursion_desired = request.metadata.recursion_desired;
    response.metadata.recursion_available = true;

    match (request.metadata.op_code, &request.queries[..]) {
        (OpCode::Query, [query]) => {
            match look_up(shared, sandbox, query).await {
                Ok(addresses) => {
                    let record = |address: Ipv4Addr| {
                        Record::from_rdata(query.name.clone(), TTL, RData::A(address.into()))
                    };
                    response.answers = addresses.into_iter().take(MAX_ADDRESSES).map(record).collect();
                }
                Err(code) => response.metadata.response_code = code,
            }
            response.queries = request.queries;
        }
        (OpCode::Query, _) => response.metadata.response_code = ResponseCode::FormErr,
        _ => response.metadata.response_code = ResponseCode::NotImp,
    }
    response.to_vec().ok()
}

async fn look_up(shared: &Shared, sandbox: &SandboxId, query: &Query) -> Result<Vec<Ipv4Addr>, ResponseCode> {
    let sandbox = shared.directory.sandbox(sandbox).map_err(|_| ResponseCode::ServFail)?;
    let host: HostName = query.name.to_ascii().parse().map_err(|_| ResponseCode::NXDomain)?;
    let addressing = sandbox.rules().policy.as_ref().and_then(|policy| policy.addressing(&host));
    let addressing = addressing.ok_or(ResponseCode::NXDomain)?;
    if (query.query_type, query.query_class) != (RecordType::A, DNSClass::IN) {
        return Ok(Vec::new());
    }

    let resolved = shared.internet.resolve(&host).await.map_err(|error| {
        if error.is_no_records_found() { ResponseCode::NXDomain } else { ResponseCode::ServFail }
    })?;
    let public = resolved.into_iter().filter(|found| address::is_public(*found));
    let real: Vec<_> =
        public.filter_map(|found| if let IpAddr::V4(found) = found { Some(found) } else { None }).collect();
    if addressing == Addressing::Real && !real.is_empty() {
        return Ok(real);
    }
    sandbox.stand_ins.address_for(&host).map(|address| vec![address]).map_err(|_| ResponseCode::ServFail)
}
