//! The scenarios of `ringway-rpc`. Each function with `#[scenario]` runs on every back end.

mod asynchronous;
mod bad_input;
mod callers;
mod calls;
mod connecting;
mod costs;
mod declared;
mod either_client;
mod endings;
mod event_loop;
mod faults;
mod metadata;
mod overload;
mod parallel_handlers;
mod raw;
mod service;
mod settings;
mod shared_pools;
mod spans;
mod streams;
mod turns;
