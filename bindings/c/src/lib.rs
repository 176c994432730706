//! libringway, the C binding of Ringway. `include/ringway.h` is generated from these sources, and
//! begins with the rules that every call follows.
//!
//! Arguments are Rust's own types wherever one has the C type's layout, so that a null cannot go
//! unchecked:
//!
//! | In C | Here |
//! |---|---|
//! | A handle to use | `Option<&T>` or `Option<&mut T>` |
//! | A handle to free | `Option<Box<T>>` |
//! | The address of a handle that the call may use up | `Option<&mut Option<Box<T>>>` |
//! | An output | `Option<&mut MaybeUninit<T>>` |
//! | An enum | An integer, since C can pass any value |
//!
//! Arrays and strings stay raw pointers, and the functions that take them are `unsafe`. Each
//! function's body runs inside `boundary::call` or `boundary::get`, which catch panics.

#![allow(non_camel_case_types, reason = "the types have their C names")]
#![allow(clippy::missing_safety_doc, reason = "the header states the rules once, for all calls")]

mod arguments;
mod boundary;
mod signal_relay;

// The header has the calls in this order.
pub mod result;

pub mod last_error;

pub mod timeout;

pub mod bytes;

pub mod config;

pub mod listener;

pub mod request;

pub mod connect;

pub mod connection;

pub mod message;

pub mod owner;

pub mod pool;

pub mod buf;

pub mod info;

pub mod stats;

pub mod interrupter;

pub mod pollable;

pub mod rma;

/// The version of the library that is running, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn ringway_version() -> *const std::ffi::c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
