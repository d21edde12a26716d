//! Leadership in a cluster. The leader is the control that holds an advisory lock in PostgreSQL, and the other
//! controls are standbys.

pub(crate) mod draining_control;
pub(crate) mod heartbeat;
pub(crate) mod leader_port;
pub(crate) mod standby;

mod standby_log;
