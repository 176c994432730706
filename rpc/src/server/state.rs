//! What all connections of one server share.

use std::sync::Arc;

use super::load::Load;
use super::options::ServerOptions;
use super::scheduler::Scheduler;
use super::slow_methods::SlowMethods;
use super::stats::Counters;
use crate::error::Result;

pub(crate) struct ServerState {
    pub(crate) options: ServerOptions,
    pub(crate) load: Load,
    pub(crate) slow_methods: SlowMethods,
    /// If `ServerOptions::max_running` is set, the scheduler of every connection.
    pub(super) running: Option<Arc<Scheduler>>,
    pub(super) counters: Counters,
}

impl ServerState {
    /// Fails for a bad setting.
    pub(crate) fn new(options: &ServerOptions) -> Result<Arc<Self>> {
        options.check()?;
        Ok(Arc::new(Self {
            options: options.clone(),
            load: Load::new(options),
            slow_methods: SlowMethods::new(),
            running: options.max_running.map(Scheduler::new),
            counters: Counters::default(),
        }))
    }
}
