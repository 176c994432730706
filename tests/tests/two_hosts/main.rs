//! The contract between two hosts, each with a kernel of its own, with the default settings. Run it
//! with `scripts/test two-hosts`.
//!
//! Both hosts of `scripts/two-hosts` run this binary, one test at a time, in the order of the tests'
//! names. So a test is written once for both: it calls [`host::Host::join`] in a process of its own,
//! and asks [`host::Host::side`] where the two differ. `messages.rs` has the shortest examples.

mod auto;
mod cut_cable;
mod echo_server;
mod end;
mod host;
mod messages;
mod one_sided;
mod reactor;
mod route;
mod rpc;
mod silence;
// This name must sort last, since only one host is left after it.
mod z_power_loss;
