//! Making a connection's queue pair, on a completion queue of its own or on that of a group.

use std::sync::Arc;

use super::driver::CompletionPath;
use super::path;
use crate::completions::{ChannelWait, Joined, VectorChoice, WakeSlots};
use crate::config::{Config, Vector};
use crate::error::Result;
use crate::pool::retry_on_locked_memory_shortage;
use crate::sys::verbs::cm::CmId;
use crate::sys::verbs::cq::CompletionQueue;
use crate::sys::verbs::device::DeviceContext;
use crate::sys::verbs::memory::ProtectionDomain;
use crate::sys::verbs::qp::{QpOptions, QueuePair};

/// The fields are in the order in which they must be dropped.
pub(super) struct NewQueuePair {
    pub(super) qp: QueuePair,
    pub(super) completion_path: CompletionPath,
    pub(super) vector: u32,
}

pub(super) fn new_queue_pair(
    id: &Arc<CmId>,
    device: &DeviceContext,
    domain: &Arc<ProtectionDomain>,
    options: QpOptions,
    config: &Config,
) -> Result<NewQueuePair> {
    let choose_vector = || path::choose_vector(device, config);
    let Some(group) = &config.completion_group else {
        return on_own_queue(id, domain, options, choose_vector()?);
    };
    let vector = match config.vector {
        Vector::Fixed(_) => VectorChoice::Fixed(choose_vector()?),
        _ => VectorChoice::OfGroup(&choose_vector),
    };
    let entries = options.completion_entries();
    let wake_slots = Arc::<WakeSlots>::default();
    let create = |cq: &Arc<CompletionQueue>| QueuePair::new(id, domain, cq, options);
    let Joined { qp, membership, wait, vector } =
        retry_on_locked_memory_shortage(|| group.join(id, entries, vector, &wake_slots, create))?;
    let completion_path = CompletionPath { membership: Some(membership), wait, wake_slots };
    Ok(NewQueuePair { qp, completion_path, vector })
}

/// A queue pair for a connect request that is meant to be rejected. Every request must name a queue pair,
/// and a made-up number could belong to another connection and end it. Its protection domain holds no memory.
pub(crate) fn placeholder_queue_pair(id: &Arc<CmId>, config: &Config) -> Result<QueuePair> {
    let device = path::check_device(id, config)?;
    let domain = ProtectionDomain::new(&device)?;
    let options = QpOptions { send_depth: 1, recv_depth: 1, saves_memory: true };
    Ok(on_own_queue(id, &domain, options, 0)?.qp)
}

fn on_own_queue(
    id: &Arc<CmId>,
    domain: &Arc<ProtectionDomain>,
    options: QpOptions,
    vector: u32,
) -> Result<NewQueuePair> {
    let (wait, channel) = ChannelWait::with_new_channel(id)?;
    let qp = retry_on_locked_memory_shortage(|| {
        let cq = CompletionQueue::new(&channel, options.completion_entries(), vector)?;
        QueuePair::new(id, domain, &cq, options)
    })?;
    let completion_path = CompletionPath { membership: None, wait, wake_slots: Arc::default() };
    Ok(NewQueuePair { qp, completion_path, vector })
}
