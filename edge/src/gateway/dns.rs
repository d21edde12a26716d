//! The guests' DNS server. A query for a name that the policy denies, or asks about, never leaves the gateway.

use std::net::{IpAddr, Ipv4Addr};

use hickory_proto::op::{Edns, Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::rdata::PTR;
use hickory_proto::rr::{DNSClass, Name, RData, Record, RecordType};
use hickory_resolver::net::NetError;
use porthole_config::link::{GATEWAY_ADDRESS, INTERNAL_NAME};
use porthole_config::log::{Event, Protocol};
use porthole_config::policy::{Addressing, Cause, Evaluator, Outcome, Transport};
use porthole_config::{Host, HostName, SandboxId, address};

use super::sandbox::Sandbox;
use super::shared::SharedState;

const TTL: u32 = 30;
/// Keeps a response within the 512 bytes that every client accepts.
const MAX_ADDRESSES: usize = 8;
/// The EDNS payload size that avoids IP fragmentation on any network.
const MAX_DATAGRAM_BYTES: u16 = 1232;
/// The record types, besides A, that are resolved upstream. Not AAAA, since guests have only IPv4. Not HTTPS
/// or SVCB, whose Encrypted ClientHello keys would hide the SNI.
const FORWARDED_TYPES: [RecordType; 8] = {
    use RecordType::*;
    [SRV, TXT, MX, CNAME, NS, SOA, CAA, NAPTR]
};

type Answer = Result<Vec<RData>, ResponseCode>;

/// The response to a DNS packet. `None` if the packet is not a query.
pub(super) async fn respond(
    shared: &SharedState,
    sandbox: &SandboxId,
    packet: &[u8],
    transport: Transport,
) -> Option<Vec<u8>> {
    let is_query = |message: &Message| message.metadata.message_type == MessageType::Query;
    let request = Message::from_vec(packet).ok().filter(is_query)?;
    let mut response = Message::response(request.metadata.id, request.metadata.op_code);
    response.metadata.recursion_desired = request.metadata.recursion_desired;
    response.metadata.recursion_available = true;
    if request.edns.is_some() {
        response.edns.insert(Edns::new()).set_max_payload(MAX_DATAGRAM_BYTES);
    }

    let answer = match (request.metadata.op_code, &request.queries[..], shared.sandbox(sandbox)) {
        (OpCode::Query, [query], Ok(sandbox)) => {
            let record = |data| Record::from_rdata(query.name.clone(), TTL, data);
            lookup(shared, &sandbox, query).await.map(|found| found.into_iter().map(record).collect())
        }
        (OpCode::Query, [_], Err(_)) => Err(ResponseCode::ServFail),
        (OpCode::Query, ..) => Err(ResponseCode::FormErr),
        _ => Err(ResponseCode::NotImp),
    };
    response.queries.extend(request.queries.first().cloned());
    match answer {
        Ok(records) => response.answers = records,
        Err(code) => response.metadata.response_code = code,
    }
    let max_bytes =
        if transport == Transport::Udp { request.max_payload().min(MAX_DATAGRAM_BYTES) } else { u16::MAX };
    let whole = response.to_vec().ok().filter(|whole| whole.len() <= max_bytes.into());
    whole.or_else(|| response.truncate().to_vec().ok())
}

async fn lookup(shared: &SharedState, sandbox: &Sandbox, query: &Query) -> Answer {
    let (queried, kind) = (query.name.to_ascii(), query.query_type);
    let name = queried.parse::<HostName>();
    let mut event = Event::new(Protocol::Dns, Some(name.as_ref().map_or(queried, HostName::to_string)), None);
    let refuse = |mut event: Event, cause, reason, code| {
        event.set_denied(cause, reason);
        sandbox.record(event, 1);
        Err(code)
    };
    if let Err(limit) = sandbox.admit_dns_query() {
        return refuse(event, Cause::Limit, limit, ResponseCode::Refused);
    }
    let (Ok(name), DNSClass::IN) = (name, query.query_class) else {
        let reason = "this is not a valid host name";
        return refuse(event, Cause::Unsupported, reason.into(), ResponseCode::NXDomain);
    };
    if kind == RecordType::PTR {
        return reverse(sandbox, &query.name).ok_or(ResponseCode::NXDomain);
    } else if name.as_str() == INTERNAL_NAME {
        return Ok((kind == RecordType::A).then(|| RData::A(GATEWAY_ADDRESS.into())).into_iter().collect());
    }

    let rules = sandbox.rules();
    let verdict = rules.evaluator.evaluate_lookup(&name);
    let is_forwarded = kind == RecordType::A || FORWARDED_TYPES.contains(&kind);
    let record = || {
        event.set_verdict(&verdict);
        sandbox.record(event, 1);
    };
    match verdict.outcome {
        Outcome::Allowed | Outcome::Audited if is_forwarded => record(),
        Outcome::Allowed | Outcome::Audited => return Ok(Vec::new()),
        // The query itself could carry data out, so the name is resolved only after a connection is approved.
        Outcome::Asked if kind == RecordType::A => {
            record();
            let address = sandbox.addresses.synthetic_for(&name).map_err(|_| ResponseCode::ServFail)?;
            return Ok(vec![RData::A(address.into())]);
        }
        Outcome::Asked => return Ok(Vec::new()),
        Outcome::Denied => {
            record();
            return Err(ResponseCode::NXDomain);
        }
    }
    match kind {
        RecordType::A => {
            let addresses = addresses(shared, sandbox, &rules.evaluator, name).await?;
            Ok(addresses.into_iter().map(|address| RData::A(address.into())).collect())
        }
        _ => shared.dialer.records(&name, kind).await.or_else(empty_or_error),
    }
}

async fn addresses(
    shared: &SharedState,
    sandbox: &Sandbox,
    evaluator: &Evaluator,
    name: HostName,
) -> Result<Vec<Ipv4Addr>, ResponseCode> {
    let host = Host::Name(name.clone());
    let resolved = match shared.dialer.is_resolved_by_proxy(&host) {
        true => Vec::new(),
        false => match shared.dialer.resolve(&host).await {
            Ok(resolved) => resolved,
            Err(error) => return empty_or_error(error),
        },
    };
    let public = resolved.into_iter().filter(|found| address::is_public(*found));
    let real = public.filter_map(|found| if let IpAddr::V4(found) = found { Some(found) } else { None });
    let real: Vec<_> = real.take(MAX_ADDRESSES).collect();
    // The gateway must know for certain to which host it signs in.
    let may_share = |other: &HostName| !evaluator.has_login(&name) && !evaluator.has_login(other);
    let given = match evaluator.addressing(&name) {
        Addressing::Real => real.clone(),
        Addressing::Recorded => sandbox.addresses.record(&name, &real, may_share).into_iter().collect(),
        Addressing::Synthetic => Vec::new(),
    };
    if given.is_empty() {
        match sandbox.addresses.synthetic_for(&name) {
            Ok(synthetic_address) => return Ok(vec![synthetic_address]),
            Err(_) if real.is_empty() => return Err(ResponseCode::ServFail),
            // No synthetic address is available, but HTTP and TLS still work with a real address.
            Err(_) => {}
        }
    }
    let given = if given.is_empty() { real } else { given };
    sandbox.remember_dns_answer(&name, &given);
    Ok(given)
}

/// Answers a PTR query only from the addresses that this guest has been given.
fn reverse(sandbox: &Sandbox, query: &Name) -> Option<Vec<RData>> {
    let IpAddr::V4(address) = query.parse_arpa_name().ok()?.addr() else { return None };
    Some(vec![RData::PTR(PTR(Name::from_ascii(format!("{}.", sandbox.name_at(address)?)).ok()?))])
}

fn empty_or_error<T>(error: NetError) -> Result<Vec<T>, ResponseCode> {
    match error {
        _ if error.is_nx_domain() => Err(ResponseCode::NXDomain),
        _ if error.is_no_records_found() => Ok(Vec::new()),
        _ => Err(ResponseCode::ServFail),
    }
}
