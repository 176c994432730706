//! Memory mappings, descriptors, sockets and threads.

pub(crate) mod callbacks;
pub(crate) mod closer;
pub(crate) mod descriptors;
pub(crate) mod gather;
pub(crate) mod log;
pub(crate) mod mapping;
pub(crate) mod pages;
pub(crate) mod poll;
pub(crate) mod process;
pub(crate) mod socket;
pub(crate) mod unix;
