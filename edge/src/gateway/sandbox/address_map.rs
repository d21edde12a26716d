//! The map between host names and the addresses that a sandbox's guest has been given for them. A guest may cache an
//! address forever, so no entry is ever removed.
//!
//! The map is saved in a file. A line is either a name and a real address, or only a name, which has the next synthetic
//! address.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::net::Ipv4Addr;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use parking_lot::Mutex;
use porthole_config::HostName;
use porthole_config::link::SYNTHETIC_NETWORK;

/// The limit on synthetic addresses, and also that on recorded real addresses.
const MAX_NAMES: usize = 4096;
const FIRST: u32 = SYNTHETIC_NETWORK.to_bits() + 1;

pub(crate) struct AddressMap {
    path: PathBuf,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    names: Vec<HostName>,
    addresses: HashMap<HostName, Ipv4Addr>,
    /// The names that share each real address, the most recently looked up last.
    real: HashMap<Ipv4Addr, Vec<HostName>>,
    real_count: usize,
    /// The end of the last complete line. The next write starts here, and so overwrites a partial line.
    file_length: u64,
}

impl AddressMap {
    pub(crate) fn load(path: PathBuf) -> Self {
        let mut table = Table::default();
        let text = fs::read_to_string(&path).unwrap_or_default();
        for line in text.split_inclusive('\n').map_while(|line| line.strip_suffix('\n')) {
            let (name, real) = line.split_once(' ').unwrap_or((line, ""));
            let Ok(name) = name.parse() else { break };
            match real.parse() {
                Ok(real) => table.add_real(name, real),
                Err(_) => _ = table.add_synthetic(name),
            }
            table.file_length += line.len() as u64 + 1;
        }
        Self { path, table: Mutex::new(table) }
    }

    pub(crate) fn synthetic_for(&self, name: &HostName) -> io::Result<Ipv4Addr> {
        let mut table = self.table.lock();
        if let Some(address) = table.addresses.get(name) {
            return Ok(*address);
        }
        if table.names.len() >= MAX_NAMES {
            return Err(io::Error::other("the sandbox has used all its synthetic addresses"));
        }
        self.append(&mut table, name.as_str())?;
        Ok(table.add_synthetic(name.clone()))
    }

    /// Records one of the `real` addresses of a name, whose other names all pass `may_share`. `None` if there is none.
    pub(crate) fn record(
        &self,
        name: &HostName,
        real: &[Ipv4Addr],
        may_share: impl Fn(&HostName) -> bool,
    ) -> Option<Ipv4Addr> {
        let mut table = self.table.lock();
        let names_at = |address: &Ipv4Addr| table.real.get(address).map_or(&[][..], Vec::as_slice);
        let usable = real
            .iter()
            .filter(|address| names_at(address).iter().all(|other| other == name || may_share(other)));
        let address =
            *usable.min_by_key(|address| (!names_at(address).contains(name), names_at(address).len()))?;
        if let Some(position) = names_at(&address).iter().position(|other| other == name) {
            table.real.get_mut(&address)?[position..].rotate_left(1);
        } else if table.real_count < MAX_NAMES {
            self.append(&mut table, &format!("{name} {address}")).ok()?;
            table.add_real(name.clone(), address);
        } else {
            return None;
        }
        Some(address)
    }

    /// The names that were recorded for a real address, the most recently looked up first.
    pub(crate) fn recorded_names_at(&self, address: Ipv4Addr) -> Vec<HostName> {
        self.table.lock().real.get(&address).into_iter().flatten().rev().cloned().collect()
    }

    pub(crate) fn synthetic_name_at(&self, address: Ipv4Addr) -> Option<HostName> {
        self.table.lock().names.get(address.to_bits().checked_sub(FIRST)? as usize).cloned()
    }

    fn append(&self, table: &mut Table, line: &str) -> io::Result<()> {
        let file = File::options().write(true).create(true).truncate(false).open(&self.path)?;
        file.write_all_at(format!("{line}\n").as_bytes(), table.file_length)?;
        table.file_length += line.len() as u64 + 1;
        Ok(())
    }
}

impl Table {
    fn add_real(&mut self, name: HostName, address: Ipv4Addr) {
        self.real.entry(address).or_default().push(name);
        self.real_count += 1;
    }

    fn add_synthetic(&mut self, name: HostName) -> Ipv4Addr {
        let address = Ipv4Addr::from_bits(FIRST + self.names.len() as u32);
        self.addresses.insert(name.clone(), address);
        self.names.push(name);
        address
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(text: &str) -> HostName {
        text.parse().unwrap()
    }

    #[test]
    fn an_address_keeps_its_meaning_across_a_crash_in_mid_write() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("addresses");
        let first = AddressMap::load(path.clone()).synthetic_for(&name("a.test")).unwrap();
        fs::write(&path, fs::read_to_string(&path).unwrap() + "half-written.exam").unwrap();
        let second = AddressMap::load(path.clone()).synthetic_for(&name("b.test")).unwrap();

        let loaded = AddressMap::load(path);
        assert_eq!(
            [loaded.synthetic_name_at(first), loaded.synthetic_name_at(second)],
            [Some(name("a.test")), Some(name("b.test"))]
        );
        assert_eq!(loaded.synthetic_for(&name("a.test")).unwrap(), first);
        assert_eq!(loaded.synthetic_name_at(Ipv4Addr::from_bits(second.to_bits() + 1)), None);
    }

    #[test]
    fn real_addresses_are_saved_among_synthetic_ones_and_shared_only_where_allowed() {
        let folder = tempfile::tempdir().unwrap();
        let (path, real) = (folder.path().join("addresses"), Ipv4Addr::new(192, 0, 2, 1));
        let (map, [a, b, c]) = (AddressMap::load(path.clone()), ["a.test", "b.test", "c.test"].map(name));
        assert_eq!([&a, &b, &a].map(|name| map.record(name, &[real], |_| true)), [Some(real); 3]);
        assert_eq!(map.recorded_names_at(real), [a.clone(), b.clone()]);
        assert_eq!(map.record(&c, &[real], |_| false), None);
        let synthetic = map.synthetic_for(&c).unwrap();

        let loaded = AddressMap::load(path);
        assert_eq!(
            (loaded.recorded_names_at(real), loaded.synthetic_name_at(synthetic)),
            (vec![b, a], Some(c))
        );
    }

    #[test]
    fn the_map_is_bounded() {
        let folder = tempfile::tempdir().unwrap();
        let addresses = AddressMap::load(folder.path().join("addresses"));
        let given = (0..=MAX_NAMES).filter(|n| addresses.synthetic_for(&name(&format!("n{n}.test"))).is_ok());
        assert_eq!(given.count(), MAX_NAMES);
    }
}
