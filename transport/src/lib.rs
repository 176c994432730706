//! Zero-copy message passing over RDMA, shared memory and TCP.
#![allow(dead_code)]

mod address;
mod error;

pub use address::{Address, Backend};
pub use error::{Error, ErrorKind, Refused, Result};
