//! Runs Porthole's processes: one role in this process, or all roles under a supervisor.

mod child;
mod file_copies;
mod generation;
mod inherited_fd;
pub(crate) mod offline;
mod ports;
mod privilege;
pub(crate) mod reload;
mod role;
pub(crate) mod rootless;
pub(crate) mod state_dir;
mod supervisor;
mod telemetry;
mod up;

pub(crate) use self::ports::{settings_with_any_ports, settings_with_free_ports};
pub(crate) use self::role::{run_alone, run_supervised};
pub(crate) use self::supervisor::Supervisor;
pub(crate) use self::telemetry::start_logging;
pub(crate) use self::up::{shutdown_signal, up};
