//! `ringway._native`: the calls that the Python package is built on. The package itself has the asyncio forms,
//! the formats of arrays and pickles, and the exceptions.
//!
//! | File | Its job |
//! |---|---|
//! | `wait.rs`, `idle.rs`, `job.rs`, `kept.rs` | Waiting with the GIL released, in a way that a signal can end |
//! | `handle.rs`, `timed_mutex.rs`, `exit.rs` | Sharing a Rust value between threads, closing it, and ending what is left at the exit |
//! | `memory/` | The unsafe code: the memory of Python's objects, and ours as Python sees it |
//! | `outgoing.rs`, `buffer.rs`, `message.rs` | What can be sent, and what is received |
//!
//! Invariants: no thread waits for the GIL while it holds a lock of this crate, so the two cannot deadlock.
//! No thread of Ringway runs Python code.

#![deny(unsafe_code)]

mod backoff;
mod buffer;
mod connection;
mod error;
mod exit;
mod handle;
mod idle;
mod job;
mod kept;
mod listener;
#[allow(unsafe_code)]
mod memory;
mod message;
mod outgoing;
mod pacing;
mod pool;
mod pubsub;
mod receiving;
mod records;
mod rma;
mod rpc;
mod settings;
mod timed_mutex;
mod wait;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        buffer::Buffer,
        connection::{Connection, Established},
        exit::{end_all, prepare_exit},
        job::Job,
        listener::{Connecting, Listener, Request, listen, pair, rendezvous},
        message::Message,
        pool::Pool,
        pubsub::{Publisher, Sample, Subscriber, publish, subscribe},
        rma::{Endpoint, Grant, Guard, Layout, Region, Remote, Transfer},
        rpc::{Call, CallId, CallReceiver, Client, Reply, Server, connect_client, serve},
        settings::Config,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::exit::register_hook(module.py());
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
