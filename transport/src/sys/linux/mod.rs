//! Safe types for what Linux gives: memory mappings, file descriptors, sockets and threads.

pub(crate) mod callbacks;
pub(crate) mod close_on_fork;
pub(crate) mod closer;
pub(crate) mod descriptors;
pub(crate) mod gather;
pub(crate) mod log;
pub(crate) mod mapping;
pub(crate) mod pages;
mod peer_fd;
pub(crate) mod poll;
pub(crate) mod process;
pub(crate) mod seals;
pub(crate) mod socket;
pub(crate) mod speed;
pub(crate) mod unix;
