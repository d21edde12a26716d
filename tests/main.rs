//! System tests. Each test runs the real binary in network namespaces, with a mock internet, and so needs root. `./dev
//! test` provides root and the guest image.
#![allow(clippy::unwrap_used)]

mod harness;

mod api;
mod api_clients;
mod api_description;
mod approvals;
mod bad_input;
mod boot_snapshots;
mod cluster;
mod cold_sandboxes;
mod core_features;
mod dashboard;
mod demo;
mod drivers;
mod e2b;
mod egress;
mod exec;
mod external;
mod files;
mod forks;
mod hostile;
mod hosts;
mod images;
mod isolation;
mod lifecycle;
mod manual;
mod mounts;
mod package;
mod platform;
mod previews;
mod processes;
mod production;
mod released;
mod request_rules;
mod roles;
mod run;
mod secrets;
mod services;
mod sleep;
mod ssh_and_forwarding;
mod store;
