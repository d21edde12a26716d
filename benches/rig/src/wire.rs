//! Wires slots with the host role's own code, and nothing around it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use porthole_config::document::Document;
use porthole_config::policy::{Evaluator, Policy};
use porthole_netd::Slot;

/// Print the seconds that each slot took: namespace, sockets, firewall and tap.
#[derive(clap::Args)]
pub(crate) struct Wire {
    count: usize,
    /// The text of a policy.
    policy: String,
    /// Where to pin them meanwhile.
    folder: PathBuf,
}

impl Wire {
    pub(crate) async fn run(self) -> Result<()> {
        let policy = Policy::compile(&Document { file: "policy".into(), text: self.policy }, |_| None)?;
        let evaluator = Evaluator { policy: Some(Arc::new(policy)), ..Evaluator::default() };
        let paths = Vec::from_iter((0..self.count).map(|number| self.folder.join(format!("slot{number}"))));
        let mut slots = Vec::new();
        let wire = async {
            for path in &paths {
                let began = Instant::now();
                let slot = Slot::create(path, None, &evaluator.openings()).await?;
                slot.add_tap(None).await?;
                println!("{}", began.elapsed().as_secs_f64());
                slots.push(slot);
            }
            Ok(())
        };
        wire.await.and(paths.iter().try_for_each(|path| Ok(Slot::remove(path)?)))
    }
}
