//! Starting the search for an id's route, on another thread.
//!
//! Where the ibacm daemon runs, `rdma_resolve_route` first asks it, and waits for its answer without a
//! time limit. Invariant: once `start_resolving` has returned, no other thread has the id.

use std::io;
use std::sync::{Arc, Mutex};

use crate::error::Result;
use crate::setup::connect_context::ConnectContext;
use crate::sys::linux::callbacks::Callbacks;
use crate::sys::linux::poll::{EventFd, READABLE};
use crate::sys::lock;
use crate::sys::verbs::cm::CmId;

static ROUTE_CALLS: Callbacks = Callbacks::new("ringway-route");

/// Calls [`CmId::resolve_route`], and returns its result. The outer error is for a lack of file descriptors.
pub(super) async fn start_resolving(
    id: &Arc<CmId>,
    ms: i32,
    context: &ConnectContext,
) -> Result<io::Result<()>> {
    let result = Arc::new(Mutex::new(None));
    let done = EventFd::new()?;
    ROUTE_CALLS.push({
        // These are weak, so that a connect that gives up while its call is queued frees them at once.
        let id = Arc::downgrade(id);
        let done = Arc::downgrade(&done);
        let result = result.clone();
        move || {
            let started = id.upgrade().map(|id| id.resolve_route(ms));
            drop(id);
            let mut result = lock(&result);
            *result = started;
            // Under the lock, so that the waiter is the one to close the file descriptor.
            if let Some(done) = done.upgrade() {
                done.raise();
            }
        }
    });
    loop {
        let check_again_at = ROUTE_CALLS.supervise();
        if let Some(started) = lock(&result).take() {
            context.record_progress();
            return Ok(started);
        }
        if let Some(time) = check_again_at {
            context.resume_by(time);
        }
        context.wait_for_fd(done.clone(), READABLE).await;
    }
}
