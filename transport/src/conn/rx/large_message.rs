//! A large message between the reading of its descriptor and its delivery.

use std::ops::Range;

use crate::backend::Fetched;
use crate::conn::body::HeaderBytes;
use crate::error::{Error, Result};
use crate::sys::linux::pages::RecvRing;
use crate::wire::descriptor::{Descriptor, MAX_HEADER};

pub(super) struct LargeMessage {
    pub(super) descriptor: Descriptor,
    pub(super) header: HeaderBytes,
    /// Whether the back end has begun to fetch or prefetch the payload.
    pub(super) is_fetch_started: bool,
    /// The payload, once all of it is here.
    pub(super) payload: Option<Fetched>,
}

impl LargeMessage {
    /// Copies the body of a descriptor frame out of `range` in the ring, and checks it.
    pub(super) fn read(ring: &RecvRing, range: Range<usize>, max_message: usize) -> Result<Self> {
        let header_len = match range.len().checked_sub(Descriptor::LEN) {
            Some(len) if len <= MAX_HEADER => len,
            _ => return Err(Error::protocol("a malformed descriptor")),
        };
        let mut record = [0; Descriptor::LEN];
        ring.copy_out(range.start, &mut record);
        Ok(Self {
            descriptor: Descriptor::decode(&record, max_message)?,
            header: HeaderBytes::filled(header_len, |to| ring.copy_out(range.end - header_len, to)),
            is_fetch_started: false,
            payload: None,
        })
    }
}
