//! Protection domains and memory regions.

use ringway_verbs_sys::*;

use crate::Region;
use crate::raw::CStruct;

pub(crate) struct Pd(pub(crate) CStruct<ibv_pd>);

pub(crate) struct Mr {
    pub(crate) c_struct: CStruct<ibv_mr>,
    pub(crate) region: Region,
    /// The upper 24 bits of the region's keys.
    pub(crate) number: u32,
}

/// The kind of access that the card makes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Access {
    LocalRead,
    LocalWrite,
    RemoteRead,
    RemoteWrite,
}
