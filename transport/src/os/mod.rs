//! Owned handles for what the system lends.

pub(crate) mod device;
