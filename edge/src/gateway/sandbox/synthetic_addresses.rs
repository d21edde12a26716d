//! The map between host names and a sandbox's synthetic addresses. A guest may cache an address forever, so
//! an address is never reassigned.
//!
//! The map is saved in a file with one name on each line: the nth line has the nth address.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::net::Ipv4Addr;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use parking_lot::Mutex;
use porthole_config::HostName;
use porthole_config::link::SYNTHETIC_NETWORK;

const MAX_NAMES: usize = 4096;
const FIRST: u32 = SYNTHETIC_NETWORK.to_bits() + 1;

pub(crate) struct SyntheticAddresses {
    path: PathBuf,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    names: Vec<HostName>,
    addresses: HashMap<HostName, Ipv4Addr>,
    /// The end of the last complete line. The next write starts here, and so overwrites a partial line.
    file_length: u64,
}

impl SyntheticAddresses {
    pub(crate) fn load(path: PathBuf) -> Self {
        let mut table = Table::default();
        let text = fs::read_to_string(&path).unwrap_or_default();
        for name in text.split_inclusive('\n').map_while(|line| line.strip_suffix('\n')?.parse().ok()) {
            table.add(name);
        }
        Self { path, table: Mutex::new(table) }
    }

    pub(crate) fn address_for(&self, name: &HostName) -> io::Result<Ipv4Addr> {
        let mut table = self.table.lock();
        if let Some(address) = table.addresses.get(name) {
            return Ok(*address);
        }
        if table.names.len() >= MAX_NAMES {
            return Err(io::Error::other("the sandbox has used all its synthetic addresses"));
        }
        let file = File::options().write(true).create(true).truncate(false).open(&self.path)?;
        file.write_all_at(format!("{name}\n").as_bytes(), table.file_length)?;
        Ok(table.add(name.clone()))
    }

    pub(crate) fn name_at(&self, address: Ipv4Addr) -> Option<HostName> {
        self.table.lock().names.get(address.to_bits().checked_sub(FIRST)? as usize).cloned()
    }
}

impl Table {
    fn add(&mut self, name: HostName) -> Ipv4Addr {
        let address = Ipv4Addr::from_bits(FIRST + self.names.len() as u32);
        self.file_length += name.as_str().len() as u64 + 1;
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
        let first = SyntheticAddresses::load(path.clone()).address_for(&name("a.test")).unwrap();
        fs::write(&path, fs::read_to_string(&path).unwrap() + "half-written.exam").unwrap();
        let second = SyntheticAddresses::load(path.clone()).address_for(&name("b.test")).unwrap();

        let loaded = SyntheticAddresses::load(path);
        assert_eq!(
            [loaded.name_at(first), loaded.name_at(second)],
            [Some(name("a.test")), Some(name("b.test"))]
        );
        assert_eq!(loaded.address_for(&name("a.test")).unwrap(), first);
        assert_eq!(loaded.name_at(Ipv4Addr::from_bits(second.to_bits() + 1)), None);
    }

    #[test]
    fn the_map_is_bounded() {
        let folder = tempfile::tempdir().unwrap();
        let synthetic_addresses = SyntheticAddresses::load(folder.path().join("addresses"));
        let given =
            (0..=MAX_NAMES).filter(|n| synthetic_addresses.address_for(&name(&format!("n{n}.test"))).is_ok());
        assert_eq!(given.count(), MAX_NAMES);
    }
}
