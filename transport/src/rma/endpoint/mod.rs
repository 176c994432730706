//! [`Endpoint`]: making one, and registering regions for it. Its calls are in the files beside this one.

mod close;
mod grants;
mod notices;
mod transfers;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::direct::Direct;
use super::engine::Engine;
use super::region::Region;
use super::shared::{Shared, Sleep};
use super::stream::{Halves, Stream};
use super::thread;
use crate::api::Connection;
use crate::backend::{Info, OneSidedPort};
use crate::background::TaskHandle;
use crate::conn::{Armable, End};
use crate::error::{Error, ErrorKind, Result, Returned};
use crate::pool::{MrRef, RegionRegistrar};
use crate::sys::linux::poll::EventFd;
use crate::sys::verbs::memory::RegionAccess;
use crate::timeout::Timeout;
use crate::wire::features::Features;
use crate::wire::handshake::RdmaMode;
use crate::wire::one_sided::HELLO;

/// A driver's step takes a lock and polls the connection, so it costs several of that connection's polls.
const STEPS_PER_CLOCK_READ: u32 = 4;

/// One end of one-sided access: it grants memory to its peer, reads and writes what the peer has granted, and
/// exchanges notices. See [the module](crate::rma) for an example and the rules.
///
/// Threads may share it. It has a thread of its own, which sleeps unless there is work that no call of the application is doing.
///
/// Dropping it never blocks, and [closes](Self::close) it in the background. A normal exit waits for that, up to
/// the linger time. A drop during a panic [aborts](Self::abort).
pub struct Endpoint {
    pub(crate) shared: Arc<Shared>,
    pub(super) descriptor: Option<Arc<EventFd>>,
    info: Info,
    /// `Some` on RDMA.
    registrar: Option<RegionRegistrar>,
    /// Why the peer must not be able to write our memory, if that is so.
    forbids_remote_writes: Option<&'static str>,
    linger: Duration,
    task_handle: TaskHandle,
}

impl Endpoint {
    /// Turns a connection into an endpoint. It never blocks. The peer must do the same, sooner or later.
    /// Each end must first receive exactly the messages that the other has sent before, since this sends one more.
    ///
    /// # Errors
    /// [`Incompatible`](ErrorKind::Incompatible) if the peer's release lacks one-sided access,
    /// [`ResourceLimit`](ErrorKind::ResourceLimit), or whatever has ended the connection. The connection comes
    /// back in the error, as it was. If an ordinary message arrives, later calls give `Incompatible`.
    #[expect(clippy::result_large_err, reason = "it gives the connection back")]
    pub fn new(connection: Connection) -> Result<Self, Returned<Connection>> {
        Self::from_halves(connection)
    }

    pub(crate) fn from_halves<C: Halves>(mut connection: C) -> Result<Self, Returned<C>> {
        let (tx, rx) = connection.halves();
        let end = tx.end.clone();
        let task_handle = end.common.task_handle.clone();
        let prepare = || {
            check_connection(&end)?;
            if rx.has_landing_buffers() {
                return Err(Error::invalid(
                    "landing buffers wait; take them back with `take_landing`",
                ));
            }
            let sleep = Sleep::new()?;
            let thread = thread::start(task_handle.clone(), end.linger)?;
            Ok((sleep, thread, tx.one_sided_port()?))
        };
        let (sleep, thread, port) = match prepare() {
            Ok(prepared) => prepared,
            Err(error) => return Err(Returned::new(error, connection)),
        };
        tx.reset_readiness();
        rx.reset_readiness();
        let waiter = rx.waiter.with_polls_per_clock_read(STEPS_PER_CLOCK_READ);

        let mut registrar = None;
        let (direct, socket) = match port {
            OneSidedPort::Tcp(port) => (Direct::None, Some(port)),
            OneSidedPort::Shm(port) => {
                (Direct::files(port, end.common.is_untrusted, &sleep.eventfd), None)
            }
            OneSidedPort::Rdma(port) => {
                registrar = Some(port.registrar.clone());
                (Direct::Verbs(port), None)
            }
        };
        let forbids_remote_writes = match end.common.params.mode {
            _ if registrar.is_none() => None,
            RdmaMode::SendReceive => Some("RdmaMode::SendReceive opens no memory to remote writes"),
            _ if end.common.is_untrusted => Some("an untrusted peer could write the whole region"),
            _ => None,
        };
        let stream = Stream::new(Box::new(connection), socket);
        let shared = Shared::new(Engine::new(stream, direct), sleep, waiter);
        thread.send(shared.clone()).expect("the thread waits for this");
        Ok(Self {
            shared,
            descriptor: None,
            info: end.info.clone(),
            registrar,
            forbids_remote_writes,
            linger: end.linger,
            task_handle,
        })
    }

    /// What the two ends of the connection agreed on.
    pub fn info(&self) -> &Info {
        &self.info
    }

    /// On RDMA, registers `region` unless it is registered. `None` elsewhere, and for a region of no bytes.
    fn register(&self, region: &Region, access: RegionAccess) -> Result<Option<MrRef>> {
        let Some(registrar) = self.registrar.as_ref().filter(|_| !region.is_empty()) else {
            return Ok(None);
        };
        registrar.register(region.registrable(), access).map(Some).or_else(|error| {
            self.shared.lock()?.engine.check_connected()?;
            Err(error)
        })
    }

    /// The work that `register` would have to do first, if there is any.
    #[cfg(feature = "tokio")]
    pub(crate) fn registration(
        &self,
        region: &Region,
        access: Option<super::Access>,
    ) -> Option<impl FnOnce() -> Result<MrRef> + Send + use<>> {
        self.shared.fork_generation.check().ok()?;
        let access = match access {
            Some(access) => self.check_access(access).ok()?,
            None => RegionAccess::Local,
        };
        let registrar = self.registrar.as_ref()?;
        if registrar.find(region.registrable(), access).is_some() {
            return None;
        }
        let (registrar, region) = (registrar.clone(), region.clone());
        Some(move || registrar.register(region.registrable(), access))
    }
}

/// Fails unless the connection can become an endpoint.
fn check_connection(end: &End) -> Result<()> {
    let common = &end.common;
    common.fork_generation.check()?;
    if !common.params.features.contains(Features::ONE_SIDED) {
        let text = "the peer lacks one-sided access, which release 0.1.0 of Ringway does not have";
        return Err(Error::new(ErrorKind::Incompatible, text).with_subject(&common.peer));
    }
    if end.info.max_ring_message_size < HELLO.len() {
        return Err(Error::invalid(format_args!(
            "one-sided access needs a Config::max_message_size of {} or more at both ends",
            HELLO.len()
        )));
    }
    // After a failure the endpoint still gives the notices that have arrived.
    if !common.is_open() && common.fault().is_none() {
        return Err(common.send_error());
    }
    Ok(())
}

/// The error of a call that has found no room within `timeout`.
fn no_room(timeout: Timeout) -> Error {
    if timeout == Timeout::Zero { Error::FULL } else { Error::TIMED_OUT }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Endpoint").field(&self.info.peer_addr).finish()
    }
}
