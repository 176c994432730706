//! The state of each kind of object. An object names another by its `Handle`, so whatever involves two
//! objects is in `ops`.

pub(crate) mod cm;
pub(crate) mod cq;
pub(crate) mod device;
pub(crate) mod memory;
pub(crate) mod qp;
pub(crate) mod table;
pub(crate) mod timers;
