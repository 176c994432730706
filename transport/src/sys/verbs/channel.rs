//! A completion channel. Any number of completion queues on one device may share it.
//!
//! Invariant: it holds at least one rdma_cm id of its device, since only an id keeps librdmacm's device
//! context open.

use std::collections::HashMap;
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use ringway_verbs_sys as ffi;

use super::cm::{CmId, CmIdKey};
use super::handle::{VerbsHandle, check_minus_one};
use crate::error::{ErrorContext, Result};
use crate::sys::linux::poll::{EventFd, ReplaceableFd};
use crate::sys::lock;

pub(crate) struct CompletionChannel {
    pub(super) handle: VerbsHandle<ffi::ibv_comp_channel>,
    /// Waiters may hold this for longer than the channel lives. A removed device is freed only when the
    /// channel's file is closed, so the drop replaces that file with `placeholder`.
    fd: Arc<ReplaceableFd>,
    placeholder: Arc<EventFd>,
    /// `DeviceContext::identity`.
    device: usize,
    ids: Mutex<HashMap<CmIdKey, Arc<CmId>>>,
}

impl CompletionChannel {
    /// A non-blocking channel on the device of `id`, which it holds.
    pub(crate) fn new(id: &Arc<CmId>, placeholder: &Arc<EventFd>) -> Result<Arc<Self>> {
        let api = id.handle.api;
        let (device, _) = id.device().expect("the id has been given a device");
        // SAFETY: the context is open.
        let raw = unsafe { (api.ibv_create_comp_channel)(device.as_ptr()) };
        let handle = VerbsHandle::new(api, raw).cannot("create a completion channel")?;
        // SAFETY: the channel's file descriptor is open, and the drop keeps libibverbs from closing it.
        let fd = unsafe { OwnedFd::from_raw_fd((*handle.raw()).fd) };
        let channel = Self {
            handle,
            fd: ReplaceableFd::new(fd),
            placeholder: placeholder.clone(),
            device: device.identity(),
            ids: Mutex::new(HashMap::from([(id.key(), id.clone())])),
        };
        rustix::fs::fcntl_setfl(&*channel.fd, rustix::fs::OFlags::NONBLOCK)
            .cannot("set a descriptor's flags")?;
        Ok(Arc::new(channel))
    }

    /// Readable while an event waits.
    pub(crate) fn fd(&self) -> &Arc<ReplaceableFd> {
        &self.fd
    }

    pub(crate) fn is_on_device_of(&self, id: &CmId) -> bool {
        id.device().is_some_and(|(device, _)| device.identity() == self.device)
    }

    /// Holds a further id of the same device, so that an earlier one can be released.
    pub(crate) fn hold(&self, id: &Arc<CmId>) {
        assert!(self.is_on_device_of(id), "an id of another device");
        lock(&self.ids).insert(id.key(), id.clone());
    }

    /// Stops holding `id`, unless it is the last one. That is released when the channel is dropped.
    pub(crate) fn release(&self, id: &CmId) {
        let mut ids = lock(&self.ids);
        if ids.len() > 1 {
            ids.remove(&id.key());
        }
    }

    /// Fetches and acknowledges all events. Providers update their arming state in `ibv_get_cq_event`, so
    /// the file descriptor is never read directly.
    pub(crate) fn take_events(&self) -> io::Result<()> {
        let api = self.handle.api;
        loop {
            let mut cq = null_mut();
            // SAFETY: the channel is alive, and both pointers are valid for a write.
            let result =
                unsafe { (api.ibv_get_cq_event)(self.handle.raw(), &raw mut cq, &mut null_mut()) };
            match check_minus_one(result) {
                // SAFETY: one event of `cq` has been fetched, and destroying `cq` waits for this call.
                Ok(()) => unsafe { (api.ibv_ack_cq_events)(cq, 1) },
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Err(cause) => return Err(cause),
            }
        }
    }
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        // SAFETY: its completion queues hold it alive, so they have been destroyed. If that failed because
        // the device is gone, libibverbs still counts them and would refuse, so the count is reset. With no
        // valid file descriptor it closes none.
        self.handle.destroy(|api, channel| unsafe {
            (*channel).refcnt = 0;
            (*channel).fd = -1;
            (api.ibv_destroy_comp_channel)(channel)
        });
        self.fd.replace(&self.placeholder);
    }
}
