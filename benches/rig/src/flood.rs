//! `rig flood`: repeats one request on many connections, whatever the responses.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;

use anyhow::Result;
use tokio::io::{AsyncReadExt, stdin};
use tokio::task::{LocalSet, spawn_local};

use crate::net::{self, Connection};

/// Print a line once responses arrive, and go on until the input ends. Then print the count of each status, as JSON.
#[derive(clap::Args)]
pub(crate) struct Flood {
    address: SocketAddr,
    /// The whole request. `{n}` stands for a number of ten digits, which differs each time.
    request: String,
    #[arg(long, default_value_t = 64)]
    connections: u64,
}

type Counts = Rc<RefCell<BTreeMap<u16, u64>>>;

impl Flood {
    pub(crate) async fn run(self) -> Result<()> {
        let (flood, counts) = (Rc::new(self), Counts::default());
        let run = async {
            for first in 0..flood.connections {
                spawn_local(Rc::clone(&flood).repeat(first, Rc::clone(&counts)));
            }
            stdin().read_to_end(&mut Vec::new()).await
        };
        LocalSet::new().run_until(run).await?;
        println!("{}", serde_json::to_string(&*counts.borrow())?);
        Ok(())
    }

    async fn repeat(self: Rc<Self>, first: u64, counts: Counts) -> Result<()> {
        let mut conn = Connection::new(net::connect(self.address).await?);
        for number in (first..).step_by(self.connections as usize) {
            let request = self.request.replace("{n}", &format!("{number:010}"));
            let exchange = async { conn.send(request.as_bytes()).await.and(conn.read_response().await) };
            let Ok((status, _)) = exchange.await else {
                conn = Connection::new(net::connect(self.address).await?);
                continue;
            };
            if counts.borrow().is_empty() {
                println!("begun");
            }
            *counts.borrow_mut().entry(status).or_default() += 1;
        }
        Ok(())
    }
}
