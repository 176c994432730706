//! The scenarios of `ringway-rpc`. Each function with `#[scenario]` runs on every back end.

mod asynchronous;
mod bad_input;
mod calls;
mod costs;
mod either_client;
mod endings;
mod faults;
mod parallel_handlers;
mod service;
mod settings;
mod shared_pools;
mod turns;
