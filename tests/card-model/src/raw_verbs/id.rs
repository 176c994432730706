//! An rdma_cm id, and its events.

use std::net::SocketAddr;
use std::ptr::null_mut;
use std::time::Duration;

use ringway_verbs_sys::*;

use super::calls::{HANG_TIMEOUT, non_null, outcome, readable};
use crate::{c, verb};

/// An rdma_cm event that has been acknowledged.
#[derive(Debug)]
pub struct Event {
    /// The reason of a rejection, or a negative `errno`.
    pub status: i32,
    /// The id that the event is about. For a connect request it is a new one.
    pub id: *mut rdma_cm_id,
    /// A copy of the private data.
    pub data: Vec<u8>,
    /// The peer's connection parameters. Their pointer to the private data is stale.
    pub param: rdma_conn_param,
}

/// An rdma_cm id on an event channel of its own.
#[derive(Debug)]
pub struct Id {
    /// The id. Set it to null after destroying it by hand.
    pub raw: *mut rdma_cm_id,
    /// Its event channel.
    pub channel: *mut rdma_event_channel,
}

impl Id {
    /// An id that is not bound.
    pub fn new() -> Result<Self, i32> {
        let mut id =
            Self { raw: null_mut(), channel: non_null(verb!(rdma_create_event_channel()))? };
        outcome(verb!(rdma_create_id(id.channel, &mut id.raw, null_mut(), RDMA_PS_TCP)))?;
        Ok(id)
    }

    /// An id that listens at `address`.
    pub fn listen(address: impl Into<SocketAddr>) -> Result<Self, i32> {
        let id = Self::new()?;
        let address = socket2::SockAddr::from(address.into());
        outcome(verb!(rdma_bind_addr(id.raw, address.as_ptr() as _)))?;
        outcome(verb!(rdma_listen(id.raw, 0)))?;
        Ok(id)
    }

    /// The port that the id is bound to.
    pub fn port(&self) -> u16 {
        let address = c!(&raw const (*self.raw).route.addr.src_storage).cast::<libc::sockaddr_in>();
        u16::from_be(c!((*address).sin_port))
    }

    /// Starts to resolve `target`.
    pub fn resolve_addr(&self, target: SocketAddr) -> Result<(), i32> {
        let target = socket2::SockAddr::from(target);
        outcome(verb!(rdma_resolve_addr(self.raw, null_mut(), target.as_ptr() as _, 5000)))
    }

    /// An id with these `RDMA_OPTION_ID_*` options, whose address and route to `target` are resolved.
    pub fn towards(target: SocketAddr, options: &[(i32, u8)]) -> Result<Self, i32> {
        let id = Self::new()?;
        for &(name, mut value) in options {
            outcome(verb!(rdma_set_option(
                id.raw,
                RDMA_OPTION_ID,
                name,
                (&raw mut value).cast(),
                1
            )))?;
        }
        id.resolve_addr(target)?;
        id.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
        outcome(verb!(rdma_resolve_route(id.raw, 5000)))?;
        id.expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
        Ok(id)
    }

    /// Waits for a request, and moves its id to a fresh channel.
    pub fn incoming(&self) -> Result<(Self, Event), i32> {
        let event = self.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
        let mut id = Self { raw: event.id, channel: null_mut() };
        id.channel = non_null(verb!(rdma_create_event_channel()))?;
        outcome(verb!(rdma_migrate_id(id.raw, id.channel)))?;
        Ok((id, event))
    }

    /// The device that the id is bound to, or null.
    pub fn context(&self) -> *mut ibv_context {
        c!((*self.raw).verbs)
    }

    /// Whether an event is waiting.
    pub fn has_event(&self) -> bool {
        readable(c!((*self.channel).fd), Duration::ZERO)
    }

    /// Waits for an event, and leaves it unacknowledged.
    #[track_caller]
    pub fn fetch(&self) -> *mut rdma_cm_event {
        assert!(readable(c!((*self.channel).fd), HANG_TIMEOUT), "no event came");
        let mut event = null_mut();
        outcome(verb!(rdma_get_cm_event(self.channel, &mut event))).unwrap();
        event
    }

    /// Waits for an event, which must be of the kind `wanted`, and acknowledges it.
    #[track_caller]
    pub fn expect(&self, wanted: u32) -> Event {
        let raw = self.fetch();
        let (rdma_cm_event { id, event: kind, status, .. }, param) = c!((*raw, (*raw).param.conn));
        let data = (0..param.private_data_len.into())
            .map(|i| c!(*param.private_data.cast::<u8>().add(i)))
            .collect();
        assert_eq!(verb!(rdma_ack_cm_event(raw)), 0);
        assert_eq!(kind, wanted, "status {status}");
        Event { status, id, data, param }
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        if !self.raw.is_null() {
            verb!(rdma_destroy_id(self.raw));
        }
        if !self.channel.is_null() {
            verb!(rdma_destroy_event_channel(self.channel));
        }
    }
}
