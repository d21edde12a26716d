//! The expressions of nftables' virtual machine, from which a rule is built. Loads write to register 1, and
//! comparisons read from register 1.
//!
//! netlink-packet-netfilter has no types for the expressions that use [`untyped`]. Their attribute numbers are from
//! `linux/netfilter/nf_tables.h`.

use libc::{NFPROTO_IPV4, NFT_REG_1, NFT_REG_2};
use netlink_packet_core::{DefaultNla, Emitable, NLA_F_NESTED};
use netlink_packet_netfilter::nftables::DataAttribute::{self, Value};
use netlink_packet_netfilter::nftables::Register::{self, Reg1};
use netlink_packet_netfilter::nftables::{
    Bitwise, Cmp, Expressions, Immediate, Lookup, Meta, MetaKey, Operator, Payload, VerdictAttribute,
};

/// Loads `length` bytes of the packet, from `offset` within the header `base`.
pub(super) fn load_payload((base, offset, length): (i32, u32, u32)) -> Expressions {
    let (base, register) = (Payload::Base(base as u32), Payload::DestinationRegister(Reg1));
    Expressions::Payload(vec![base, Payload::Offset(offset), Payload::Len(length), register])
}

pub(super) fn load_meta(key: MetaKey) -> Expressions {
    Expressions::Meta(vec![Meta::DestinationRegister(Reg1), Meta::Key(key)])
}

pub(super) fn set_meta(key: MetaKey) -> Expressions {
    Expressions::Meta(vec![Meta::Key(key), Meta::SourceRegister(Reg1)])
}

/// Attributes: `NFTA_CT_DREG`, `_KEY`.
pub(super) fn load_conntrack(key: i32) -> Expressions {
    untyped("ct", &[(1, &NFT_REG_1.to_be_bytes()), (2, &key.to_be_bytes())])
}

pub(super) fn load_constant(register: Register, value: &[u8]) -> Expressions {
    immediate(register, Value(value.into()))
}

pub(super) fn verdict(verdict: Vec<VerdictAttribute>) -> Expressions {
    immediate(Register::Verdict, DataAttribute::Verdict(verdict))
}

pub(super) fn compare(operator: Operator, value: &[u8]) -> Expressions {
    Expressions::Cmp(vec![Cmp::SourceRegister(Reg1), Cmp::Op(operator), Cmp::Data(Value(value.into()))])
}

pub(super) fn bitwise_and(mask: &[u8]) -> Expressions {
    Expressions::Bitwise(vec![
        Bitwise::SourceRegister(Reg1),
        Bitwise::DestinationRegister(Reg1),
        Bitwise::Length(mask.len() as u32),
        Bitwise::Mask(Value(mask.into())),
        Bitwise::Xor(Value(vec![0; mask.len()])),
    ])
}

pub(super) fn in_set(name: &str, id: u32) -> Expressions {
    Expressions::Lookup(vec![Lookup::Set(name.into()), Lookup::SetId(id), Lookup::SourceRegister(Reg1)])
}

/// Attributes: `NFTA_RANGE_SREG`, `_OP`, `_FROM_DATA`, `_TO_DATA`.
pub(super) fn in_range(first: Vec<u8>, last: Vec<u8>) -> Expressions {
    let [first, last] = [first, last].map(Value).map(|value| {
        let mut bytes = vec![0; value.buffer_len()];
        value.emit(&mut bytes);
        bytes
    });
    let [register, operator] = [NFT_REG_1, libc::NFT_RANGE_EQ].map(i32::to_be_bytes);
    untyped("range", &[(1, &register), (2, &operator), (3 | NLA_F_NESTED, &first), (4 | NLA_F_NESTED, &last)])
}

/// A token bucket with a burst of one second's packets. Attributes: `NFTA_LIMIT_RATE`, `_UNIT`, `_BURST`, `_FLAGS`.
pub(super) fn limit(per_second: u32, flags: i32) -> Expressions {
    let [rate, seconds] = [per_second.into(), 1].map(u64::to_be_bytes);
    untyped("limit", &[(1, &rate), (2, &seconds), (3, &per_second.to_be_bytes()), (5, &flags.to_be_bytes())])
}

pub(super) fn notrack() -> Expressions {
    untyped("notrack", &[])
}

/// Logs to NFLOG with a queue threshold of 1, since by default the kernel would batch entries for a second.
/// Attributes: `NFTA_LOG_GROUP`, `_PREFIX`, `_QTHRESHOLD`.
pub(super) fn log(group: u16, prefix: &str) -> Expressions {
    let prefix = format!("{prefix}\0");
    untyped("log", &[(1, &group.to_be_bytes()), (2, prefix.as_bytes()), (4, &1_u16.to_be_bytes())])
}

/// Takes the address from register 1 and the port from register 2. Attributes: `NFTA_TPROXY_FAMILY`, `_REG_ADDR`,
/// `_REG_PORT`.
pub(super) fn tproxy() -> Expressions {
    let [family, address, port] = [NFPROTO_IPV4, NFT_REG_1, NFT_REG_2].map(i32::to_be_bytes);
    untyped("tproxy", &[(1, &family), (2, &address), (3, &port)])
}

/// Takes the address from register 1 and the port from register 2. Attributes: `NFTA_NAT_TYPE`, `_FAMILY`,
/// `_REG_ADDR_MIN`, `_REG_PROTO_MIN`.
pub(super) fn dnat() -> Expressions {
    let [kind, family, address, port] =
        [libc::NFT_NAT_DNAT, NFPROTO_IPV4, NFT_REG_1, NFT_REG_2].map(i32::to_be_bytes);
    untyped("nat", &[(1, &kind), (2, &family), (3, &address), (5, &port)])
}

/// Attribute: `NFTA_REJECT_TYPE`.
pub(super) fn reject_with_reset() -> Expressions {
    untyped("reject", &[(1, &libc::NFT_REJECT_TCP_RST.to_be_bytes())])
}

/// Attributes: `NFTA_REJECT_TYPE`, `_ICMP_CODE`.
pub(super) fn reject_with_icmp() -> Expressions {
    const PORT_UNREACHABLE: u8 = 3;
    untyped("reject", &[(1, &libc::NFT_REJECT_ICMP_UNREACH.to_be_bytes()), (2, &[PORT_UNREACHABLE])])
}

fn immediate(register: Register, data: DataAttribute) -> Expressions {
    Expressions::Immediate(vec![Immediate::DestinationRegister(register), Immediate::Data(data)])
}

fn untyped(name: &str, attributes: &[(u16, &[u8])]) -> Expressions {
    let attributes = attributes.iter().map(|(kind, value)| DefaultNla::new(*kind, value.to_vec())).collect();
    Expressions::Other { expression_type: name.into(), attributes }
}
