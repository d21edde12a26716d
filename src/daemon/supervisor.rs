//! Starts this machine's roles as processes, starts again any that dies, and replaces them in a reload.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use futures_util::future::{join, join_all, pending, try_join_all};
use jiff::Timestamp;
use porthole_config::settings::Settings;
use porthole_edge::Lane;
use porthole_runtime::StateDir;
use porthole_runtime::drain::RoleReport;
use porthole_wire::{Role, Version};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::descriptor::Descriptor;
use super::generation::Generation;
use super::process::{Ended, Order, Process};
use super::state;

const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const HEALTHY_AFTER: Duration = Duration::from_secs(2);
/// Callers are not kept waiting through a longer pause than this.
const SHORT_PAUSE: Duration = Duration::from_millis(500);
/// For a role to let go in a reload, and for its successor to be ready. Above the time of any call.
const STEP_TIMEOUT: Duration = Duration::from_secs(900);

/// Dropping it ends the roles. Sandboxes stay as they are.
#[derive(Serialize, Deserialize)]
pub(crate) struct Supervisor {
    retirees: Vec<Retiree>,
    posts: Vec<Post>,
    generation: Generation,
    state: StateDir,
    lock: Descriptor,
}

/// A role, and the process that fills it.
#[derive(Serialize, Deserialize)]
struct Post {
    role: Role,
    holder: Option<Process>,
    /// Goes round with each reload, and so bounds the retirees. The edge serves HTTP/3 in it.
    lane: u8,
    /// The ids of this role's retirees, as of its last reload.
    #[serde(default)]
    predecessors: Vec<u32>,
}

/// A process that has been replaced, and still has connections.
#[derive(Serialize, Deserialize)]
struct Retiree {
    process: Process,
    lane: u8,
    deadline: Option<Timestamp>,
}

impl Supervisor {
    /// The state folder has been entered.
    pub(crate) fn start(state: &StateDir, settings: &Settings) -> Result<Self> {
        let lock = Descriptor(state::lock("up")?.into());
        let generation = Generation::new(state, settings.clone(), None)?;
        generation.copies.remove_others();
        let mut posts = Vec::from_iter(Role::all_under(settings).into_iter().map(|role| Post {
            role,
            holder: None,
            lane: 0,
            predecessors: Vec::new(),
        }));
        posts.iter_mut().try_for_each(|post| post.fill(state, &generation))?;
        Ok(Self { retirees: Vec::new(), posts, generation, state: state.clone(), lock })
    }

    /// Fails if a role cannot start at all.
    pub(crate) async fn until_ready(&mut self) -> Result<()> {
        let Self { posts, generation, state, .. } = self;
        let unready = watch::Sender::new(posts.len());
        let start = async |post: &mut Post| -> Result<Infallible> {
            post.until_ready(state, generation).await?;
            unready.send_modify(|count| *count -= 1);
            // The others may be waiting for it.
            post.keep(state, generation).await
        };
        let mut watcher = unready.subscribe();
        tokio::select! {
            failure = try_join_all(posts.iter_mut().map(start)) => failure.map(drop),
            _ = watcher.wait_for(|count| *count == 0) => Ok(()),
        }
    }

    /// Safe to cancel.
    pub(crate) async fn keep(&mut self) -> ! {
        let Self { retirees, posts, generation, state, .. } = self;
        retirees.retain(|retiree| !retiree.process.has_ended());
        tokio::join!(
            join_all(retirees.iter_mut().map(Retiree::see_off)),
            join_all(posts.iter_mut().map(|post| post.keep(state, generation))),
            generation.copies.keep_current()
        )
        .2
    }

    /// Moves every role to this program and these settings, or else leaves all as they were.
    pub(super) async fn reload(&mut self, settings: Settings) -> Result<()> {
        let next = Generation::new(&self.state, settings, Some(&self.generation));
        let moved = async {
            let next = next?;
            let successors = self.prepare(&next, self.posts.len()).await?;
            let former = std::mem::replace(&mut self.generation, next);
            // A control of version 1 keeps its socket open while it drains. A role that reconnected before the next
            // control had bound its own would wait in that backlog, and hear of no change.
            if former.version == Version::V1 {
                let _ = std::fs::remove_file(StateDir::socket(Role::Control, Version::V1));
            }
            let Err((touched, error)) = self.hand_over(successors, Some(&former)).await else {
                return Ok(());
            };

            // What fails on the way back is started again like any role that has died.
            self.generation = former;
            if let Ok(predecessors) = self.prepare(&self.generation, touched).await {
                let _ = self.hand_over(predecessors, None).await;
            }
            Err(error)
        };
        let moved = moved.await;
        self.generation.copies.remove_others();
        moved
    }

    pub(super) fn state(&self) -> &StateDir {
        &self.state
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = &Descriptor> {
        let holders = self.posts.iter().flat_map(|post| &post.holder);
        let processes = holders.chain(self.retirees.iter().map(|retiree| &retiree.process));
        processes.map(|process| &process.lifeline).chain(self.generation.descriptors()).chain([&self.lock])
    }

    /// For the first `count` posts.
    async fn prepare(&self, generation: &Generation, count: usize) -> Result<Vec<Process>> {
        let prepare = async |post: &Post| {
            let mut successor = Process::spawn(post.role, &self.state, generation, post.next_lane(), true)?;
            in_time(successor.says(RoleReport::Prepared)).await.map(|()| successor)
        };
        try_join_all(self.posts.iter().take(count).map(prepare)).await
    }

    /// The error comes with the number of posts that have been touched.
    async fn hand_over(
        &mut self,
        successors: Vec<Process>,
        former: Option<&Generation>,
    ) -> Result<(), (usize, anyhow::Error)> {
        let Self { retirees, posts, generation, state, .. } = self;
        for (position, successor) in successors.into_iter().enumerate() {
            let (moved, rest) = posts.split_at_mut(position);
            let Some((post, waiting)) = rest.split_first_mut() else { break };
            let moved = moved.iter_mut().map(|post| (post, &*generation));
            let others = moved.chain(waiting.iter_mut().map(|post| (post, former.unwrap_or(generation))));
            // Pending also on a machine that has no other role.
            let keep_others = join(
                join_all(others.map(|(post, generation)| post.keep(state, generation))),
                pending::<()>(),
            );
            tokio::select! {
                handed = post.hand_over(successor, retirees, generation) => handed.map_err(|error| (position + 1, error))?,
                _ = keep_others => {}
            }
        }
        Ok(())
    }
}

impl Post {
    fn fill(&mut self, state: &StateDir, generation: &Generation) -> Result<()> {
        self.holder
            .insert(Process::spawn(self.role, state, generation, self.lane, false)?)
            .begin(generation, &self.predecessors);
        Ok(())
    }

    async fn until_ready(&mut self, state: &StateDir, generation: &Generation) -> Result<()> {
        while let Some(holder) = &mut self.holder {
            match holder.says(RoleReport::Ready).await {
                Err(error) if Ended::is_a_kill(&error) => {
                    tracing::warn!("{error}; starting it again")
                }
                outcome => return outcome,
            }
            sleep(FIRST_PAUSE).await;
            self.fill(state, generation)?;
        }
        Ok(())
    }

    async fn keep(&mut self, state: &StateDir, generation: &Generation) -> ! {
        let (role, mut pause, mut began) = (self.role, FIRST_PAUSE, Instant::now());
        loop {
            if let Some(holder) = &mut self.holder {
                let ended = holder.downfall().await;
                tracing::warn!("{ended}; starting it again");
                // Only a role that ends by itself, and soon, would do so again.
                if Ended::is_a_kill(&ended) || began.elapsed() > HEALTHY_AFTER {
                    pause = FIRST_PAUSE;
                }
            }
            self.holder = None;
            if pause > SHORT_PAUSE {
                generation.ports.turn_away(role);
            }
            sleep(pause).await;
            (pause, began) = (LONGEST_PAUSE.min(2 * pause), Instant::now());
            if let Err(error) = self.fill(state, generation) {
                tracing::warn!(%role, "cannot start it: {error:#}");
            }
        }
    }

    async fn hand_over(
        &mut self,
        mut successor: Process,
        retirees: &mut Vec<Retiree>,
        generation: &Generation,
    ) -> Result<()> {
        if let Some(mut process) = self.holder.take() {
            process.order(Order::Retire);
            // One that ends instead, as the host does, has let go too.
            if in_time(process.says(RoleReport::Released)).await.is_ok() {
                let deadline =
                    generation.drain.duration().and_then(|drain| Timestamp::now().checked_add(drain).ok());
                retirees.push(Retiree { process, lane: self.lane, deadline });
            }
        }
        self.lane = self.next_lane();
        let is_in_the_way =
            |retiree: &&mut Retiree| (retiree.process.role, retiree.lane) == (self.role, self.lane);
        retirees.iter_mut().filter(is_in_the_way).for_each(Retiree::cut_short);
        let replaced =
            retirees.iter().map(|retiree| &retiree.process).filter(|process| process.role == self.role);
        self.predecessors = replaced.filter_map(Process::id).collect();
        successor.begin(generation, &self.predecessors);
        in_time(successor.says(RoleReport::Ready))
            .await
            .with_context(|| format!("the new {} role could not start", self.role))?;
        self.holder = Some(successor);
        Ok(())
    }

    fn next_lane(&self) -> u8 {
        (self.lane + 1) % Lane::COUNT
    }
}

impl Retiree {
    async fn see_off(&mut self) {
        let left = self
            .deadline
            .map(|deadline| deadline.duration_since(Timestamp::now()).try_into().unwrap_or_default());
        if timeout(left.unwrap_or(Duration::MAX), self.process.ending()).await.is_err() {
            self.cut_short();
        }
    }

    fn cut_short(&mut self) {
        tracing::info!(role = %self.process.role, "cutting the connections that a replaced process still has");
        self.process.kill();
    }
}

async fn in_time(step: impl Future<Output = Result<()>>) -> Result<()> {
    timeout(STEP_TIMEOUT, step).await.unwrap_or_else(|_| Err(anyhow!("it took more than {STEP_TIMEOUT:?}")))
}
