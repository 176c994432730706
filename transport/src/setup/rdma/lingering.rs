//! Keeping a dropped listener's rdma_cm id until its clients have fetched their long answers. A program
//! that accepts one client and drops the listener would otherwise lose that client.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ringway_verbs_sys as ffi;

use super::tickets::Tickets;
use crate::background::{ExitHold, Task, TaskHandle, TaskStatus};
use crate::sys::linux::poll::{READABLE, WaitSet, earlier};
use crate::sys::lock;
use crate::sys::verbs::cm::CmId;
use crate::wire::fragment::Fragment;
use crate::wire::handshake::{Handshake, HandshakeKind};

/// The default of `Config::connect_timeout`. It bounds how long the process's exit is held back.
const MAX_LINGER: Duration = Duration::from_secs(10);

struct LingeringAcceptor {
    until: Instant,
    id: Arc<CmId>,
    tickets: Arc<Mutex<Tickets>>,
    _exit_hold: ExitHold,
}

/// Goes on listening at `id` for as long as `tickets` has answers that have not been fetched or expired.
pub(super) fn linger(id: &Arc<CmId>, tickets: &Arc<Mutex<Tickets>>) {
    if lock(tickets).keep_only_answers()
        && let Ok(task_handle) = TaskHandle::new()
    {
        let _exit_hold = ExitHold::new(&task_handle);
        task_handle.start(LingeringAcceptor {
            until: Instant::now() + MAX_LINGER,
            id: id.clone(),
            tickets: tickets.clone(),
            _exit_hold,
        });
    }
}

impl LingeringAcceptor {
    fn answer(&self, request: &CmId, data: &[u8]) -> Option<Fragment> {
        let fragment = Fragment::decode(data)?;
        let client = request.addresses()[1]?.ip();
        let mut tickets = lock(&self.tickets);
        tickets.find(client, fragment.ticket).and_then(|_| tickets.answer(client, &fragment)).ok()
    }
}

impl Task for LingeringAcceptor {
    fn run(&mut self, waits: &mut WaitSet) -> TaskStatus {
        // One event in each turn. The channel stays readable while there are more.
        match self.id.next_event() {
            Ok(Some(event)) if event.kind == ffi::RDMA_CM_EVENT_DEVICE_REMOVAL => {
                return TaskStatus::Done;
            }
            Ok(Some(event)) => {
                if let Some(request) = &event.request {
                    request.reject(&match self.answer(request, &event.data) {
                        Some(fragment) => fragment.encode(),
                        None => Handshake::without_params(HandshakeKind::Refuse, b"it has closed")
                            .encode(),
                    });
                }
            }
            Ok(None) => {}
            Err(_) => return TaskStatus::Done,
        }
        let mut tickets = lock(&self.tickets);
        let deadline = tickets.expire();
        if !tickets.keep_only_answers() || self.until <= Instant::now() {
            return TaskStatus::Done;
        }
        waits.add(self.id.channel(), READABLE);
        TaskStatus::Wait(earlier(deadline, Some(self.until)))
    }
}
