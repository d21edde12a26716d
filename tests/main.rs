//! Whole-system tests. Each runs the real binary on a machine and an internet made of network
//! namespaces, and so needs root. `./dev test` provides that, and the guest image.
#![allow(clippy::unwrap_used)]

mod harness;

mod api;
mod api_clients;
mod api_description;
mod bad_input;
mod cluster;
mod dashboard;
mod demo;
mod drivers;
mod egress;
mod exec;
mod external;
mod forks;
mod hostile;
mod isolation;
mod lifecycle;
mod main_job;
mod manual;
mod package;
mod platform;
mod previews;
mod production;
mod released;
mod roles;
mod secrets;
mod shelf;
mod sleep;
mod store;
mod ways_in;
