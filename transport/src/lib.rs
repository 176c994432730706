//! Zero-copy message passing over RDMA, shared memory and TCP.
#![allow(dead_code)]

mod address;
mod error;
pub mod fabric;
mod os;

pub use address::{Address, Backend};
pub use error::{Error, ErrorKind, Refused, Result};
