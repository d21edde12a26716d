//! `rig slots`: times the creation of slots, with the host role's own code but no API or store.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use porthole_config::document::Document;
use porthole_config::policy::{Evaluator, Policy};
use porthole_netd::Slot;

/// Create slots, and print the seconds that each took: namespace, sockets, firewall and tap.
#[derive(clap::Args)]
pub(crate) struct Slots {
    count: usize,
    /// The text of a policy.
    policy: String,
    /// The folder in which the namespaces are pinned during the run.
    folder: PathBuf,
}

impl Slots {
    pub(crate) async fn run(self) -> Result<()> {
        let policy = Policy::compile(&Document { file: "policy".into(), text: self.policy }, |_| None)?;
        let evaluator = Evaluator { policy: Some(Arc::new(policy)), ..Evaluator::default() };
        let paths = Vec::from_iter((0..self.count).map(|number| self.folder.join(format!("slot{number}"))));
        let mut slots = Vec::new();
        let create_all = async {
            for path in &paths {
                let started = Instant::now();
                let slot = Slot::create(path, None, &evaluator.openings()).await?;
                slot.add_tap(None).await?;
                println!("{}", started.elapsed().as_secs_f64());
                slots.push(slot);
            }
            Ok(())
        };
        create_all.await.and(paths.iter().try_for_each(|path| Ok(Slot::remove(path)?)))
    }
}
