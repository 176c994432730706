//! What a back end needs to start an acceptor task.

use std::sync::Arc;

use super::accept_queue::AcceptQueue;
use super::listener_session::{Policy, Position};
use crate::address::Backend;
use crate::background::TaskHandle;
use crate::config::Config;

pub(super) struct Acceptor<'a> {
    pub(super) config: &'a Config,
    pub(super) accept_queue: &'a Arc<AcceptQueue>,
    /// The task to start.
    pub(super) task_handle: &'a TaskHandle,
    pub(super) policy: Arc<Policy>,
}

impl<'a> Acceptor<'a> {
    pub(super) fn new(
        backend: Backend,
        position: Position,
        config: &'a Config,
        accept_queue: &'a Arc<AcceptQueue>,
        task_handle: &'a TaskHandle,
    ) -> Self {
        let policy = Policy::new(backend, position, config, &accept_queue.unanswered);
        Self { config, accept_queue, task_handle, policy }
    }
}
