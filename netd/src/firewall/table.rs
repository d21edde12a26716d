//! As much of nftables' language as a slot needs. `nft list ruleset` shows the result in its own words.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;

use libc::{NFT_REG_1, NFT_REG_2, NLM_F_APPEND, NLM_F_CREATE};
use porthole_config::policy::Transport;

use super::netlink::{Batch, Fields};

const NAME: &str = "porthole";
/// The kernel puts a number in.
const ANONYMOUS_SET: &str = "__set%d";
/// An attribute holds 64 KiB.
const ELEMENTS_PER_MESSAGE: usize = 2048;
const SYN: u8 = 0x02;
const ACK: u8 = 0x10;

/// One change of the table.
pub(super) struct Table {
    batch: Batch,
    chain: &'static str,
    sets: i32,
}

/// Tests, and then what is done if all hold. It is added with its verdict.
#[must_use]
pub(super) struct Rule<'a> {
    table: &'a mut Table,
    steps: Fields,
}

#[derive(Clone, Copy)]
pub(super) enum Part {
    Source,
    Destination,
    SourcePort,
    DestinationPort,
}

impl Table {
    pub(super) fn new() -> Self {
        let mut batch = Batch::new();
        batch.push(libc::NFT_MSG_NEWTABLE, NLM_F_CREATE, of_table());
        Self { batch, chain: "", sets: 0 }
    }

    /// The rules that follow take the place of those that it had.
    pub(super) fn chain(&mut self, name: &'static str) {
        self.begin_chain(name, of_table());
    }

    /// The same for a chain that the kernel runs by itself.
    pub(super) fn hook(&mut self, name: &'static str, kind: &str, hook: i32, priority: i32, policy: i32) {
        let hook = Fields::default().number(1, hook).number(2, priority);
        self.begin_chain(name, of_table().nested(4, hook).number(5, policy).text(7, kind));
    }

    pub(super) fn rule(&mut self) -> Rule<'_> {
        Rule { table: self, steps: Fields::default() }
    }

    pub(super) fn commit(self, socket: &OwnedFd) -> io::Result<()> {
        self.batch.commit(socket)
    }

    fn begin_chain(&mut self, name: &'static str, fields: Fields) {
        self.batch.push(libc::NFT_MSG_NEWCHAIN, NLM_F_CREATE, fields.text(3, name));
        self.batch.push(libc::NFT_MSG_DELRULE, 0, of_table().text(2, name));
        self.chain = name;
    }

    /// Returns the set's id. A range is held as its first value, and as the one after its last.
    fn add_set(&mut self, part: Part, ranges: &[(u32, u32)]) -> i32 {
        const ADDRESS_TYPE: i32 = 7;
        const PORT_TYPE: i32 = 13;
        self.sets += 1;
        let (id, length) = (self.sets, part.place().2);
        let flags = libc::NFT_SET_ANONYMOUS | libc::NFT_SET_CONSTANT | libc::NFT_SET_INTERVAL;
        let set = of_table().text(2, ANONYMOUS_SET).number(3, flags).number(5, length).number(10, id);
        let set = set.number(4, if length == 4 { ADDRESS_TYPE } else { PORT_TYPE });
        self.batch.push(libc::NFT_MSG_NEWSET, NLM_F_CREATE, set);

        let mut borders = Vec::new();
        for (first, last) in ranges {
            // Ranges that touch become one.
            if borders.pop_if(|(end, _)| end == first).is_none() {
                borders.push((*first, 0));
            }
            let end = last.checked_add(1).filter(|end| length == 4 || *end <= u16::MAX.into());
            borders.extend(end.map(|end| (end, libc::NFT_SET_ELEM_INTERVAL_END)));
        }
        for borders in borders.chunks(ELEMENTS_PER_MESSAGE) {
            let element =
                |(key, flags): &(u32, i32)| Fields::default().data(1, &part.bytes(*key)).number(3, *flags);
            let list = borders.iter().map(element).fold(Fields::default(), Fields::item);
            let elements = of_table().text(2, ANONYMOUS_SET).number(4, id).nested(3, list);
            self.batch.push(libc::NFT_MSG_NEWSETELEM, NLM_F_CREATE, elements);
        }
        id
    }
}

/// Tests.
impl Rule<'_> {
    pub(super) fn carries(self, transport: Transport) -> Self {
        let protocol = if transport == Transport::Tcp { libc::IPPROTO_TCP } else { libc::IPPROTO_UDP };
        self.load("meta", libc::NFT_META_L4PROTO).compare(libc::NFT_CMP_EQ, &[protocol as u8])
    }

    pub(super) fn is(self, part: Part, value: impl Into<u32>) -> Self {
        self.read(part.place()).compare(libc::NFT_CMP_EQ, &part.bytes(value.into()))
    }

    pub(super) fn differs(self, part: Part, value: impl Into<u32>) -> Self {
        self.read(part.place()).compare(libc::NFT_CMP_NEQ, &part.bytes(value.into()))
    }

    /// The ranges are in order, and each is given by its first and last value.
    pub(super) fn lies_in<T: Into<u32>>(self, part: Part, ranges: impl IntoIterator<Item = (T, T)>) -> Self {
        let ranges = Vec::from_iter(ranges.into_iter().map(|(first, last)| (first.into(), last.into())));
        if let [(first, last)] = ranges[..] {
            let range = Fields::default().number(1, NFT_REG_1).number(2, libc::NFT_RANGE_EQ);
            return self
                .read(part.place())
                .step("range", range.data(3, &part.bytes(first)).data(4, &part.bytes(last)));
        }
        let set = Fields::default().text(1, ANONYMOUS_SET).number(4, self.table.add_set(part, &ranges));
        self.read(part.place()).step("lookup", set.number(2, NFT_REG_1))
    }

    /// Of TCP.
    pub(super) fn opens_nothing(self) -> Self {
        let flags = (libc::NFT_PAYLOAD_TRANSPORT_HEADER, 13, 1);
        self.read(flags).mask(&[SYN | ACK]).compare(libc::NFT_CMP_NEQ, &[SYN])
    }

    pub(super) fn in_known_flow(self) -> Self {
        const ESTABLISHED_OR_RELATED: u32 = 0b110;
        self.load("ct", libc::NFT_CT_STATE).has_any(ESTABLISHED_OR_RELATED)
    }

    pub(super) fn was_diverted(self) -> Self {
        const DESTINATION_NAT: u32 = 1 << 5;
        self.load("ct", libc::NFT_CT_STATUS).has_any(DESTINATION_NAT)
    }

    pub(super) fn was_marked(self) -> Self {
        self.load("meta", libc::NFT_META_MARK).compare(libc::NFT_CMP_EQ, &1_u32.to_ne_bytes())
    }

    pub(super) fn keeps_within(self, per_second: u32) -> Self {
        self.limit(per_second, 0)
    }

    pub(super) fn exceeds(self, per_second: u32) -> Self {
        self.limit(per_second, libc::NFT_LIMIT_F_INV)
    }
}

/// Deeds, and verdicts.
impl Rule<'_> {
    pub(super) fn untrack(self) -> Self {
        self.step("notrack", Fields::default())
    }

    pub(super) fn mark(self) -> Self {
        let mark = Fields::default().number(2, libc::NFT_META_MARK).number(3, NFT_REG_1);
        self.put(NFT_REG_1, &1_u32.to_ne_bytes()).step("meta", mark)
    }

    /// At once: by default the kernel would gather entries for a second.
    pub(super) fn log(self, group: u16, prefix: &str) -> Self {
        let log = Fields::default().bytes(1, &group.to_be_bytes()).text(2, prefix);
        self.step("log", log.bytes(4, &1_u16.to_be_bytes()))
    }

    /// TPROXY, which leaves the packet's address as it is.
    pub(super) fn hand_to(self, address: Ipv4Addr, port: u16) -> Self {
        let target =
            Fields::default().number(1, libc::NFPROTO_IPV4).number(2, NFT_REG_1).number(3, NFT_REG_2);
        self.put_target(address, port).step("tproxy", target)
    }

    pub(super) fn divert(self, address: Ipv4Addr, port: u16) {
        let nat = Fields::default().number(1, libc::NFT_NAT_DNAT).number(2, libc::NFPROTO_IPV4);
        self.put_target(address, port).step("nat", nat.number(3, NFT_REG_1).number(5, NFT_REG_2)).go_on();
    }

    pub(super) fn reset(self) {
        self.step("reject", Fields::default().number(1, libc::NFT_REJECT_TCP_RST)).go_on();
    }

    pub(super) fn reject(self) {
        const PORT_UNREACHABLE: u8 = 3;
        let reject = Fields::default().number(1, libc::NFT_REJECT_ICMP_UNREACH).bytes(2, &[PORT_UNREACHABLE]);
        self.step("reject", reject).go_on();
    }

    pub(super) fn accept(self) {
        self.decide(Fields::default().number(1, libc::NF_ACCEPT));
    }

    pub(super) fn discard(self) {
        self.decide(Fields::default().number(1, libc::NF_DROP));
    }

    pub(super) fn jump(self, chain: &str) {
        self.decide(Fields::default().number(1, libc::NFT_JUMP).text(2, chain));
    }

    pub(super) fn go_on(self) {
        let rule = of_table().text(2, self.table.chain).nested(4, self.steps);
        self.table.batch.push(libc::NFT_MSG_NEWRULE, NLM_F_CREATE | NLM_F_APPEND, rule);
    }
}

/// The kernel's own steps, which work on registers.
impl Rule<'_> {
    fn step(self, name: &str, fields: Fields) -> Self {
        Self { steps: self.steps.item(Fields::default().text(1, name).nested(2, fields)), ..self }
    }

    fn read(self, (header, offset, length): (i32, i32, i32)) -> Self {
        let place = Fields::default().number(2, header).number(3, offset).number(4, length);
        self.step("payload", place.number(1, NFT_REG_1))
    }

    fn load(self, source: &str, key: i32) -> Self {
        self.step(source, Fields::default().number(1, NFT_REG_1).number(2, key))
    }

    fn put(self, register: i32, value: &[u8]) -> Self {
        self.step("immediate", Fields::default().number(1, register).data(2, value))
    }

    fn put_target(self, address: Ipv4Addr, port: u16) -> Self {
        self.put(NFT_REG_1, &address.octets()).put(NFT_REG_2, &port.to_be_bytes())
    }

    fn compare(self, relation: i32, value: &[u8]) -> Self {
        self.step("cmp", Fields::default().number(1, NFT_REG_1).number(2, relation).data(3, value))
    }

    fn mask(self, bits: &[u8]) -> Self {
        let registers =
            Fields::default().number(1, NFT_REG_1).number(2, NFT_REG_1).number(3, bits.len() as i32);
        self.step("bitwise", registers.data(4, bits).data(5, &vec![0; bits.len()]))
    }

    fn has_any(self, bits: u32) -> Self {
        self.mask(&bits.to_ne_bytes()).compare(libc::NFT_CMP_NEQ, &[0; 4])
    }

    fn limit(self, per_second: u32, flags: i32) -> Self {
        let rate =
            Fields::default().bytes(1, &u64::from(per_second).to_be_bytes()).bytes(2, &1_u64.to_be_bytes());
        self.step("limit", rate.bytes(3, &per_second.to_be_bytes()).number(5, flags))
    }

    fn decide(self, verdict: Fields) {
        let verdict = Fields::default().nested(2, verdict);
        self.step("immediate", Fields::default().number(1, libc::NFT_REG_VERDICT).nested(2, verdict)).go_on();
    }
}

impl Part {
    /// Its header, offset and length.
    fn place(self) -> (i32, i32, i32) {
        match self {
            Self::Source => (libc::NFT_PAYLOAD_NETWORK_HEADER, 12, 4),
            Self::Destination => (libc::NFT_PAYLOAD_NETWORK_HEADER, 16, 4),
            Self::SourcePort => (libc::NFT_PAYLOAD_TRANSPORT_HEADER, 0, 2),
            Self::DestinationPort => (libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2),
        }
    }

    fn bytes(self, value: u32) -> Vec<u8> {
        value.to_be_bytes()[4 - self.place().2 as usize..].into()
    }
}

fn of_table() -> Fields {
    Fields::default().text(1, NAME)
}
