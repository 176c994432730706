//! One connection of the run-to-completion server. The reactor's events drive its [`ServerSession`], on that
//! connection's thread.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::task::{Wake, Waker};

use ringway::reactor::{Admission, Context, Event, Handle};

use super::admission::{Admitted, Peer};
use super::answer::{CancelFlag, Deferred};
use super::call::CallRef;
use super::caller::{Caller, FinishedCall};
use super::local_tasks::LocalTasks;
use super::reactor::GracePeriod;
use super::router::Router;
use super::scheduler::Scheduler;
use super::session::{Dispatch, NextStep, RecvStatus, ServerSession};
use super::state::ServerState;
use crate::clock::{Clock, earliest};
use crate::sink::MessageSink;

/// What the connections of one reactor thread share.
pub(super) struct Core {
    pub(super) router: Router,
    pub(super) server: Arc<ServerState>,
    pub(super) scheduler: Arc<Scheduler>,
    pub(super) grace_period: Arc<GracePeriod>,
}

/// The reactor's state for one connection.
#[derive(Default)]
pub(super) struct ConnSlot {
    /// From the client's request until the connection is established.
    admitted: Option<Admitted>,
    conn: Option<ReactorConn>,
}

struct ReactorConn {
    session: ServerSession<CancelFlag>,
    deferred: Deferred,
    /// Bounded by the calls that are pending.
    finished_rx: mpsc::Receiver<FinishedCall>,
}

/// Has a connection's handler called with `Event::Notified`.
struct Notify(Handle);

impl Wake for Notify {
    fn wake(self: Arc<Self>) {
        self.0.notify();
    }
}

impl Core {
    pub(super) fn into_handler(
        self,
    ) -> impl FnMut(&mut Context<'_, ConnSlot>, &mut ConnSlot, Event<'_>) + Send + 'static {
        move |ctx, slot, event| {
            let Event::Message(message) = event else {
                return self.handle_other_event(ctx, slot, event);
            };
            let Some(conn) = &mut slot.conn else { return };
            let ReactorConn { session, deferred, .. } = conn;
            let can_read_on = match session.usual_call(&message) {
                Some(usual) => session.handle_usual_call(
                    usual,
                    message,
                    #[inline(always)]
                    |call, caller, outcome| {
                        self.router.dispatch::<true>(call, caller, ctx, deferred, outcome)
                    },
                ),
                None => session.handle_message(message, self.dispatcher(ctx, deferred)),
            };
            if !can_read_on {
                let status = RecvStatus { is_drained: false, is_arriving: ctx.is_arriving() };
                conn.advance(ctx, &self.grace_period, status);
            }
        }
    }

    /// Handles every event but `Event::Message`.
    #[inline(never)]
    fn handle_other_event(
        &self,
        ctx: &mut Context<'_, ConnSlot>,
        slot: &mut ConnSlot,
        event: Event<'_>,
    ) {
        match event {
            Event::Request(admission) => slot.admitted = self.admit(admission),
            Event::Established => {
                slot.conn =
                    slot.admitted.take().and_then(|admitted| ReactorConn::new(ctx, self, admitted));
            }
            Event::Finished | Event::Closed(_) => {
                if let Event::Closed(Err(error)) = event {
                    tracing::debug!(%error, "a connection failed");
                    if let Some(conn) = &mut slot.conn {
                        conn.session.stop_replying(Some(error.into()));
                    }
                }
                let Some(mut conn) = slot.conn.take() else { return };
                conn.session.run_last_calls(self.dispatcher(ctx, &mut conn.deferred));
            }
            Event::Stopping | Event::Notified | Event::Writable | Event::Timer => {
                let Some(conn) = &mut slot.conn else { return };
                match event {
                    Event::Stopping => {
                        conn.session.start_shutdown(self.grace_period.end.get().copied().flatten());
                    }
                    // Only here, since the core reads all its connections between two of these events.
                    Event::Notified => {
                        conn.session.run_waiting_calls(self.dispatcher(ctx, &mut conn.deferred))
                    }
                    _ => {}
                }
                conn.deferred.tasks.poll();
                // The reactor delivers the messages that have arrived before it fires a timer.
                let is_drained = matches!(event, Event::Timer);
                conn.advance(
                    ctx,
                    &self.grace_period,
                    RecvStatus { is_drained, is_arriving: ctx.is_arriving() },
                );
            }
            _ => {}
        }
    }

    /// Runs a connection's handlers, off the fast path.
    fn dispatcher(
        &self,
        sink: &mut impl MessageSink,
        deferred: &mut Deferred,
    ) -> impl Dispatch<CancelFlag> {
        |call: CallRef<'_>, caller: &Caller, outcome: &mut _| {
            self.router.dispatch::<false>(call, caller, sink, deferred, outcome);
        }
    }

    fn admit(&self, admission: &mut Admission) -> Option<Admitted> {
        let peer = Peer::new(
            admission.peer_addr(),
            admission.user_data(),
            admission.peer_credentials(),
            admission.peer_certificates(),
        );
        // The reason always fits, and the client is rejected in any case.
        Admitted::new(&self.server, peer).inspect_err(|reason| drop(admission.reject(reason))).ok()
    }
}

impl ReactorConn {
    fn new(ctx: &Context<'_, ConnSlot>, core: &Core, admitted: Admitted) -> Option<Self> {
        let handle = ctx.handle().clone();
        let waker = Waker::from(Arc::new(Notify(handle.clone())));
        let session = ServerSession::new(
            admitted,
            ctx.info()?,
            ctx.pool()?,
            &core.scheduler,
            &waker,
            Clock::System,
        );
        let (sender, finished_rx) = mpsc::channel();
        let finished_tx = Arc::new(move |call| {
            // If the connection has ended, nobody wants the answer.
            if sender.send(call).is_ok() {
                handle.notify();
            }
        });
        let account = session.account().clone();
        let deferred = Deferred { finished_tx, account, tasks: LocalTasks::new(waker) };
        Some(Self { session, deferred, finished_rx })
    }

    /// Gives the session the deferred calls that have finished, advances it, and does what it asks.
    #[inline(never)]
    fn advance(
        &mut self,
        ctx: &mut Context<'_, ConnSlot>,
        grace_period: &GracePeriod,
        status: RecvStatus,
    ) {
        for call in self.finished_rx.try_iter() {
            self.session.handle_finished(call);
        }
        match self.session.advance(ctx, status) {
            // After a stall the reactor sends `Event::Writable` unasked.
            NextStep::Wait { reads, until, .. } => {
                if reads {
                    ctx.resume_reading();
                } else {
                    ctx.pause_reading();
                }
                ctx.set_timer(earliest(until, self.deferred.tasks.next_deadline()));
            }
            NextStep::Close => ctx.close(),
            NextStep::Abort => ctx.abort(),
            NextStep::GraceExpired => {
                grace_period.has_expired.store(true, Relaxed);
                ctx.abort();
            }
        }
    }
}
