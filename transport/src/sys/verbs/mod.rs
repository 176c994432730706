//! The objects of libibverbs and librdmacm.

pub(crate) mod cm;
pub(crate) mod device;
pub(crate) mod memory;
pub(crate) mod queue;
