//! A builder for the chains, sets and rules of a slot's nftables table. `nft list ruleset` shows the result.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;

use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE};
use netlink_packet_netfilter::nftables::Operator::{Equal, NotEqual};
use netlink_packet_netfilter::nftables::Register::{Reg1, Reg2};
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, DataAttribute, ExpressionAttribute, Expressions, Hook, InetHookNumber,
    ListAttribute, MetaKey, NfTablesMessage, RuleAttribute, RuleMessage, SetAttribute, SetElementAttribute,
    SetElementFlags, SetElementList, SetElementMessage, SetFlags, SetMessage, TableAttribute, TableMessage,
    Verdict, VerdictAttribute,
};
use porthole_config::policy::Transport;

use super::batch::Batch;
use super::expression::*;

const TABLE: &str = "porthole";
/// The kernel replaces `%d` with a free number.
const ANONYMOUS_SET: &str = "__set%d";
/// A message's set elements are one netlink attribute, which can hold at most 64 KiB.
const ELEMENTS_PER_MESSAGE: usize = 2048;
const MARK: [u8; 4] = 1_u32.to_ne_bytes();

/// One transaction on the table.
pub(super) struct Table {
    batch: Batch,
    current_chain: &'static str,
    last_set_id: u32,
}

/// A rule being built: matches first, then statements. The methods that do not return `Self` add the rule to the
/// current chain.
#[must_use]
pub(super) struct Rule<'a> {
    table: &'a mut Table,
    expressions: Vec<ListAttribute<ExpressionAttribute>>,
}

/// A field of a packet's headers.
#[derive(Clone, Copy)]
pub(super) enum Field {
    Source,
    Destination,
    SourcePort,
    DestinationPort,
}

impl Table {
    pub(super) fn new() -> Self {
        let (mut batch, attributes) = (Batch::new(), vec![TableAttribute::Name(TABLE.into())]);
        batch.push(NfTablesMessage::NewTable(TableMessage { attributes }), NLM_F_CREATE);
        Self { batch, current_chain: "", last_set_id: 0 }
    }

    /// Creates or empties a regular chain, and makes it the current chain.
    pub(super) fn chain(&mut self, name: &'static str) {
        self.begin_chain(name, Vec::new());
    }

    /// Creates or empties a base chain, which is attached to a netfilter hook, and makes it the current chain.
    pub(super) fn base_chain(
        &mut self,
        name: &'static str,
        kind: &str,
        hook: InetHookNumber,
        priority: i32,
        policy: i32,
    ) {
        let hook = ChainAttribute::Hook(vec![Hook::Number(hook.into()), Hook::Priority(priority as u32)]);
        let attributes = vec![hook, ChainAttribute::Policy(policy as u32), ChainAttribute::Type(kind.into())];
        self.begin_chain(name, attributes);
    }

    pub(super) fn rule(&mut self) -> Rule<'_> {
        Rule { table: self, expressions: Vec::new() }
    }

    pub(super) fn commit(self, socket: &OwnedFd) -> io::Result<()> {
        self.batch.commit(socket)
    }

    fn begin_chain(&mut self, name: &'static str, mut attributes: Vec<ChainAttribute>) {
        attributes.insert(0, ChainAttribute::Table(TABLE.into()));
        attributes.push(ChainAttribute::Name(name.into()));
        self.batch.push(NfTablesMessage::NewChain(ChainMessage { attributes }), NLM_F_CREATE);
        self.current_chain = name;
        self.batch.push(NfTablesMessage::DeleteRule(self.rule_message()), 0);
    }

    fn rule_message(&self) -> RuleMessage {
        let chain = RuleAttribute::Chain(self.current_chain.into());
        RuleMessage { attributes: vec![RuleAttribute::Table(TABLE.into()), chain] }
    }

    /// Adds an anonymous interval set, and returns its id.
    fn add_set(&mut self, field: Field, ranges: &[(u32, u32)]) -> u32 {
        // `nft` needs these type numbers to print the set.
        const ADDRESS_TYPE: u32 = 7;
        const PORT_TYPE: u32 = 13;
        self.last_set_id += 1;
        let (id, length) = (self.last_set_id, field.location().2);
        let attributes = vec![
            SetAttribute::Table(TABLE.into()),
            SetAttribute::Name(ANONYMOUS_SET.into()),
            SetAttribute::Flags(SetFlags::Anonymous | SetFlags::Constant | SetFlags::Interval),
            SetAttribute::KeyLen(length),
            SetAttribute::Id(id),
            SetAttribute::KeyType(if length == 4 { ADDRESS_TYPE } else { PORT_TYPE }),
        ];
        self.batch.push(NfTablesMessage::NewSet(SetMessage { attributes }), NLM_F_CREATE);

        // An interval is two elements: its first value, and the value after its last unless that would overflow.
        let mut bounds = Vec::new();
        for (first, last) in ranges {
            // Adjacent ranges are merged.
            if bounds.pop_if(|(end, _)| end == first).is_none() {
                bounds.push((*first, SetElementFlags::empty()));
            }
            let end = last.checked_add(1).filter(|end| length == 4 || *end <= u16::MAX.into());
            bounds.extend(end.map(|end| (end, SetElementFlags::IntervalEnd)));
        }
        let element = |&(key, flags): &(u32, SetElementFlags)| {
            let key = SetElementAttribute::Key(DataAttribute::Value(field.encode(key)));
            ListAttribute::Element(vec![key, SetElementAttribute::Flags(flags)])
        };
        for bounds in bounds.chunks(ELEMENTS_PER_MESSAGE) {
            let attributes = vec![
                SetElementList::Table(TABLE.into()),
                SetElementList::Set(ANONYMOUS_SET.into()),
                SetElementList::SetId(id),
                SetElementList::Elements(bounds.iter().map(element).collect()),
            ];
            self.batch.push(NfTablesMessage::NewSetElement(SetElementMessage { attributes }), NLM_F_CREATE);
        }
        id
    }
}

impl Rule<'_> {
    pub(super) fn transport(self, transport: Transport) -> Self {
        let protocol = if transport == Transport::Tcp { libc::IPPROTO_TCP } else { libc::IPPROTO_UDP };
        self.with([load_meta(MetaKey::L4Proto), compare(Equal, &[protocol as u8])])
    }

    pub(super) fn equals(self, field: Field, value: impl Into<u32>) -> Self {
        self.with([load_payload(field.location()), compare(Equal, &field.encode(value.into()))])
    }

    pub(super) fn not_equals(self, field: Field, value: impl Into<u32>) -> Self {
        self.with([load_payload(field.location()), compare(NotEqual, &field.encode(value.into()))])
    }

    /// `ranges` must be sorted, and each is inclusive: (first, last).
    pub(super) fn in_ranges<T: Into<u32>>(
        self,
        field: Field,
        ranges: impl IntoIterator<Item = (T, T)>,
    ) -> Self {
        let ranges = Vec::from_iter(ranges.into_iter().map(|(first, last)| (first.into(), last.into())));
        let condition = match ranges[..] {
            [(first, last)] => in_range(field.encode(first), field.encode(last)),
            _ => in_set(ANONYMOUS_SET, self.table.add_set(field, &ranges)),
        };
        self.with([load_payload(field.location()), condition])
    }

    /// Matches any TCP segment but a connection's initial SYN.
    pub(super) fn not_syn(self) -> Self {
        const SYN: u8 = 0x02;
        const ACK: u8 = 0x10;
        let tcp_flags = (libc::NFT_PAYLOAD_TRANSPORT_HEADER, 13, 1);
        self.with([load_payload(tcp_flags), bitwise_and(&[SYN | ACK]), compare(NotEqual, &[SYN])])
    }

    pub(super) fn established_or_related(self) -> Self {
        self.has_conntrack_bits(libc::NFT_CT_STATE, 0b110)
    }

    pub(super) fn has_dnat(self) -> Self {
        const IPS_DST_NAT: u32 = 1 << 5;
        self.has_conntrack_bits(libc::NFT_CT_STATUS, IPS_DST_NAT)
    }

    pub(super) fn marked(self) -> Self {
        self.with([load_meta(MetaKey::Mark), compare(Equal, &MARK)])
    }

    pub(super) fn within_rate(self, per_second: u32) -> Self {
        self.with([limit(per_second, 0)])
    }

    pub(super) fn over_rate(self, per_second: u32) -> Self {
        self.with([limit(per_second, libc::NFT_LIMIT_F_INV)])
    }

    pub(super) fn notrack(self) -> Self {
        self.with([notrack()])
    }

    pub(super) fn mark(self) -> Self {
        self.with([load_constant(Reg1, &MARK), set_meta(MetaKey::Mark)])
    }

    pub(super) fn log(self, group: u16, prefix: &str) -> Self {
        self.with([log(group, prefix)])
    }

    /// Assigns the packet to a local socket, without changing its destination address.
    pub(super) fn tproxy(self, address: Ipv4Addr, port: u16) -> Self {
        self.load_target(address, port).with([tproxy()])
    }

    pub(super) fn dnat(self, address: Ipv4Addr, port: u16) {
        self.load_target(address, port).with([dnat()]).finish();
    }

    pub(super) fn reject_with_reset(self) {
        self.with([reject_with_reset()]).finish();
    }

    pub(super) fn reject_with_icmp(self) {
        self.with([reject_with_icmp()]).finish();
    }

    pub(super) fn accept(self) {
        self.with([verdict(vec![VerdictAttribute::Code(Verdict::Other(libc::NF_ACCEPT as u32))])]).finish();
    }

    pub(super) fn drop(self) {
        self.with([verdict(vec![VerdictAttribute::Code(Verdict::Other(libc::NF_DROP as u32))])]).finish();
    }

    pub(super) fn jump(self, chain: &str) {
        let jump = vec![VerdictAttribute::Code(Verdict::Jump), VerdictAttribute::Chain(chain.into())];
        self.with([verdict(jump)]).finish();
    }

    /// Adds the rule as it is. If the rule has no verdict, a packet continues with the next rule.
    pub(super) fn finish(self) {
        let mut rule = self.table.rule_message();
        rule.attributes.push(RuleAttribute::Expressions(self.expressions));
        self.table.batch.push(NfTablesMessage::NewRule(rule), NLM_F_CREATE | NLM_F_APPEND);
    }

    fn has_conntrack_bits(self, key: i32, bits: u32) -> Self {
        self.with([load_conntrack(key), bitwise_and(&bits.to_ne_bytes()), compare(NotEqual, &[0; 4])])
    }

    fn load_target(self, address: Ipv4Addr, port: u16) -> Self {
        self.with([load_constant(Reg1, &address.octets()), load_constant(Reg2, &port.to_be_bytes())])
    }

    fn with(mut self, expressions: impl IntoIterator<Item = Expressions>) -> Self {
        self.expressions.extend(expressions.into_iter().map(ListAttribute::from));
        self
    }
}

impl Field {
    /// The field's header, and its offset and length in bytes.
    fn location(self) -> (i32, u32, u32) {
        match self {
            Self::Source => (libc::NFT_PAYLOAD_NETWORK_HEADER, 12, 4),
            Self::Destination => (libc::NFT_PAYLOAD_NETWORK_HEADER, 16, 4),
            Self::SourcePort => (libc::NFT_PAYLOAD_TRANSPORT_HEADER, 0, 2),
            Self::DestinationPort => (libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2),
        }
    }

    fn encode(self, value: u32) -> Vec<u8> {
        value.to_be_bytes()[4 - self.location().2 as usize..].into()
    }
}
