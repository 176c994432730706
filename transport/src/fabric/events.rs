//! The stream of port and device events.
//!
//! An open context blocks the removal of a Soft-RoCE device. So a thread reads the events of the
//! devices, and closes a removed device whether or not the application is reading the stream.

use std::collections::VecDeque;
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use ringway_verbs_sys::*;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, netlink};

use super::event::{Event, EventKind};
use crate::error::{Error, ErrorContext, Result};
use crate::sys::linux::log;
use crate::sys::linux::process::{ForkGeneration, spawn_without_signals};
use crate::sys::verbs::device::{DeviceContext, DeviceList};

/// How often the device list is read again. The kernel's hot-plug events are not enough: they do
/// not reach every container, and they come before udev has made the device nodes usable.
const RESCAN_PERIOD: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// From this many unread events on, a new event replaces an equal one. A reader that keeps up never
/// gets near the limit, and it bounds the memory of a reader that does not.
const MAX_QUEUED: usize = 1024;

/// The events of every device that this process can open, including devices that are added later.
///
/// Each stream gets every event, and takes none away from connections. A stream runs a thread, which
/// wakes once a second. With over 1,024 events unread, a new event replaces the oldest equal one, so
/// the last change of each kind is never lost. The stream's file descriptor is readable exactly while
/// an event is queued; do not read from that file descriptor.
///
/// ```no_run
/// let events = ringway::fabric::Events::new()?;
/// loop {
///     println!("{}", events.recv()?);
/// }
/// # Ok::<(), ringway::Error>(())
/// ```
pub struct Events {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    fork_generation: ForkGeneration,
    /// The number in `fork_generation`, for the `Debug` output.
    fork_count: u32,
}

/// The queue between the watcher thread, which pushes, and [`Events`], which pops.
#[derive(Debug)]
struct Shared {
    queue: Mutex<VecDeque<Event>>,
    /// Notified when an event is queued.
    filled: Condvar,
    /// The eventfd that `Events::as_fd` returns. It is written and read only under the lock of
    /// `queue`, so it is readable exactly while the queue is not empty.
    ready: OwnedFd,
    /// The eventfd that tells the watcher thread to end.
    stop: OwnedFd,
}

impl Events {
    /// Starts to watch the devices. Take the first snapshot after this call, so that no change is
    /// missed.
    ///
    /// # Errors
    ///
    /// The RDMA libraries are missing, or the process is out of file descriptors or threads.
    /// Having no device is not an error, since one may be added later.
    pub fn new() -> Result<Self> {
        let new_eventfd = || {
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
                .cannot("watch the RDMA devices")
        };
        let shared = Arc::new(Shared {
            queue: Mutex::default(),
            filled: Condvar::new(),
            ready: new_eventfd()?,
            stop: new_eventfd()?,
        });
        // Without the hot-plug socket, a new device is found by the next rescan.
        let mut watcher = DeviceWatcher {
            shared: shared.clone(),
            hotplug: hotplug_socket().ok(),
            open: Vec::new(),
        };
        watcher.open_new_devices(&DeviceList::new()?);
        let thread = spawn_without_signals("ringway-fabric", || watcher.run())?;
        Ok(Self {
            shared,
            thread: Some(thread),
            fork_generation: ForkGeneration::current(),
            fork_count: ForkGeneration::current_count(),
        })
    }

    /// Blocks until the next event.
    ///
    /// # Errors
    ///
    /// [`Forked`](crate::ErrorKind::Forked).
    pub fn recv(&self) -> Result<Event> {
        self.fork_generation.check()?;
        let mut queue = self.shared.lock();
        loop {
            if let Some(event) = self.shared.pop(&mut queue) {
                return Ok(event);
            }
            queue = self.shared.filled.wait(queue).unwrap_or_else(PoisonError::into_inner);
        }
    }

    /// The next event, if one is queued. This never blocks.
    ///
    /// # Errors
    ///
    /// As for [`recv`](Self::recv).
    pub fn try_recv(&self) -> Result<Option<Event>> {
        self.fork_generation.check()?;
        Ok(self.shared.pop(&mut self.shared.lock()))
    }

    /// Blocks until the next event, for `timeout` at most.
    ///
    /// # Errors
    ///
    /// As for [`recv`](Self::recv), and [`TimedOut`](crate::ErrorKind::TimedOut).
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Event> {
        self.fork_generation.check()?;
        let queue = self.shared.lock();
        let waited =
            self.shared.filled.wait_timeout_while(queue, timeout, |queue| queue.is_empty());
        let (mut queue, _) = waited.unwrap_or_else(PoisonError::into_inner);
        self.shared.pop(&mut queue).ok_or(Error::TIMED_OUT)
    }
}

// The output keeps the field and type names of release 0.1.0.
impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        struct Generation(u32);

        impl fmt::Debug for Generation {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple("Birth").field(&self.0).finish()
            }
        }

        f.debug_struct("Events")
            .field("shared", &self.shared)
            .field("thread", &self.thread)
            .field("birth", &Generation(self.fork_count))
            .finish()
    }
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.ready.as_fd()
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if !self.fork_generation.is_current() {
            // After a fork the thread is the parent's, and must go on.
            std::mem::forget(thread);
            return;
        }
        write_eventfd(&self.shared.stop);
        if let Some(thread) = thread {
            // The panic hook has already reported any panic of the thread.
            let _ = thread.join();
        }
    }
}

fn write_eventfd(fd: &OwnedFd) {
    // The write fails only when the counter is full, and then the eventfd is readable already.
    let _ = rustix::io::write(fd, &1u64.to_ne_bytes());
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, VecDeque<Event>> {
        crate::sys::lock(&self.queue)
    }

    fn push(&self, kind: EventKind, device: String, port: Option<u8>) {
        let event = Event::new(kind, device, port);
        let logged = event.clone();
        log::defer(tracing::Level::INFO, move || tracing::info!("{logged}"));
        let mut queue = self.lock();
        if queue.len() >= MAX_QUEUED
            && let Some(oldest) = queue.iter().position(|queued| *queued == event)
        {
            queue.remove(oldest);
        }
        queue.push_back(event);
        write_eventfd(&self.ready);
        self.filled.notify_one();
    }

    fn pop(&self, queue: &mut VecDeque<Event>) -> Option<Event> {
        let event = queue.pop_front()?;
        if queue.is_empty() {
            // The read fails only when the eventfd is clear already.
            let _ = rustix::io::read(&self.ready, &mut [0; 8]);
        }
        Some(event)
    }
}

/// A socket on which the kernel announces devices of all kinds.
fn hotplug_socket() -> rustix::io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let protocol = Some(netlink::KOBJECT_UEVENT);
    let socket = net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, protocol)?;
    // Group 1 is the kernel's own, as opposed to udev's.
    net::bind(&socket, &netlink::SocketAddrNetlink::new(0, 1))?;
    Ok(socket)
}

/// The state of the thread that watches the devices.
struct DeviceWatcher {
    shared: Arc<Shared>,
    hotplug: Option<OwnedFd>,
    open: Vec<WatchedDevice>,
}

struct WatchedDevice {
    context: DeviceContext,
    /// Reading the device's events has failed. Its file descriptor is no longer polled, since it
    /// would wake `poll` for ever.
    has_failed: bool,
}

impl DeviceWatcher {
    fn run(mut self) {
        while self.wait() {
            if let Some(socket) = &self.hotplug {
                // The hot-plug messages serve only as a wake-up. The device list says what changed.
                while rustix::io::read(socket, &mut [0; 64]).is_ok() {}
            }
            // The list is taken before the events are read, so that a device's last events come
            // before its removal.
            let list = DeviceList::new();
            for device in self.open.iter_mut().filter(|device| !device.has_failed) {
                device.has_failed = forward_events(&device.context, &self.shared).is_err();
            }
            let Ok(list) = list else { continue };
            let is_gone =
                |old: &mut WatchedDevice| !list.iter().any(|listed| listed.is(&old.context));
            for device in self.open.extract_if(.., is_gone) {
                let name = device.context.name();
                drop(device);
                self.shared.push(EventKind::DeviceRemoved, name, None);
            }
            for name in self.open_new_devices(&list) {
                self.shared.push(EventKind::DeviceAdded, name, None);
            }
        }
    }

    /// Sleeps until an event or the next rescan. Returns false once [`Events`] has been dropped.
    fn wait(&self) -> bool {
        let devices = self.open.iter().filter(|d| !d.has_failed).map(|d| d.context.event_fd());
        let own_fds = [Some(&self.shared.stop), self.hotplug.as_ref()].into_iter().flatten();
        let all = own_fds.map(AsFd::as_fd).chain(devices);
        let mut fds: Vec<_> = all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        // A failure only causes an early rescan.
        let _ = poll(&mut fds, Some(&RESCAN_PERIOD));
        // The first file descriptor is `stop`.
        fds[0].revents().is_empty()
    }

    /// Opens the devices that are not watched yet, and returns their names. A device that fails to
    /// open is tried again at the next rescan.
    fn open_new_devices(&mut self, list: &DeviceList) -> Vec<String> {
        let mut added = Vec::new();
        for listed in list.iter() {
            if self.open.iter().any(|device| listed.is(&device.context)) {
                continue;
            }
            let Ok(context) = listed.open() else { continue };
            let set_nonblocking = rustix::io::ioctl_fionbio(context.event_fd(), true);
            if set_nonblocking.is_ok() {
                added.push(context.name());
                self.open.push(WatchedDevice { context, has_failed: false });
            }
        }
        added
    }
}

/// Queues all the events that a device has.
fn forward_events(context: &DeviceContext, shared: &Shared) -> Result<()> {
    while let Some((code, port)) = context.next_event()? {
        let kind = match code {
            IBV_EVENT_PORT_ACTIVE => EventKind::PortUp,
            IBV_EVENT_PORT_ERR => EventKind::PortDown,
            IBV_EVENT_GID_CHANGE => EventKind::GidChanged,
            IBV_EVENT_LID_CHANGE => EventKind::LidChanged,
            IBV_EVENT_PKEY_CHANGE => EventKind::PartitionChanged,
            IBV_EVENT_SM_CHANGE | IBV_EVENT_CLIENT_REREGISTER => EventKind::SubnetManagerChanged,
            IBV_EVENT_DEVICE_FATAL => EventKind::DeviceFailed,
            _ => continue,
        };
        let is_port_event = kind != EventKind::DeviceFailed;
        shared.push(kind, context.name(), is_port_event.then_some(port));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debug_output_has_the_released_names() {
        let new_eventfd = || eventfd(0, EventfdFlags::CLOEXEC).unwrap();
        let shared = Arc::new(Shared {
            queue: Mutex::default(),
            filled: Condvar::new(),
            ready: new_eventfd(),
            stop: new_eventfd(),
        });
        let fork_generation = ForkGeneration::current();
        let events = Events { shared, thread: None, fork_generation, fork_count: 3 };
        let text = format!("{events:?}");
        assert!(text.starts_with("Events { shared: Shared { queue: "), "{text}");
        assert!(text.ends_with("thread: None, birth: Birth(3) }"), "{text}");
    }
}
