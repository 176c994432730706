//! The queue pair, for the RDMA reads and writes of one-sided access. They share the send queue with messages,
//! and whoever polls for messages handles their completions too.

use std::sync::Arc;

use super::driver::RdmaDriver;
use super::errors::fatal_verb_error;
use super::limits::max_last_read_len;
use crate::error::Result;
use crate::pool::RegionRegistrar;
use crate::sys::verbs::chains::{ChainSource, Chains, MAX_CHAIN_LEN};

pub(crate) struct RdmaPort {
    driver: Arc<RdmaDriver>,
    pub(crate) chains: Chains,
    pub(crate) registrar: RegionRegistrar,
}

impl RdmaPort {
    /// A connection can have only one.
    pub(super) fn new(driver: &Arc<RdmaDriver>) -> Result<Self> {
        let send_side = driver.lock_send();
        let resources = send_side.resources.as_ref().ok_or_else(|| driver.common.send_error())?;
        let (device, _) = resources.id.device().expect("a connected id has a device");
        let max_last_len = max_last_read_len(device.attributes()?.vendor_id);
        Ok(Self {
            driver: driver.clone(),
            chains: Chains::new(&resources.queues, max_last_len),
            registrar: RegionRegistrar::new(&resources.domain_ref),
        })
    }

    /// Posts one chain, and returns true. Returns false if there is no room, or the connection has failed.
    pub(crate) fn post(&mut self, source: ChainSource<'_>) -> bool {
        let common = &self.driver.common;
        let send_side = &mut *self.driver.lock_send();
        let room = send_side.queue.room_for_chain(MAX_CHAIN_LEN);
        let (Some(resources), None, 1..) = (&send_side.resources, common.fault(), room) else {
            return false;
        };
        let (len, posted) = self.chains.post(&resources.queues, source, room);
        send_side.queue.take_chain_slots(len);
        if let Err(cause) = posted {
            common.fail(fatal_verb_error("post a transfer", cause));
        }
        true
    }
}
