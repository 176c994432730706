//! The server's side of one connection, for the reactor and for tokio. It never waits: its owner does.
//!
//! Invariant: it reads no call while a reply waits for room or too many calls are pending, so its
//! memory is bounded. That cannot deadlock, since a client reads replies even when it cannot send.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use ringway::{Info, MessageRef, Pool};

use super::call::{CallRef, Origin};
use super::caller::{Caller, Finished};
use crate::clock::Clock;
use crate::frame::{Frame, Limits};
use crate::incoming::Inbox;
use crate::port::{Port, Refusal};
use crate::wire::{Header, Kind, Malformed};

/// How long a server that is shutting down waits for calls that were sent before their client heard of
/// it: many round trips on any back end, and too short for a person to notice.
const QUIET: Duration = Duration::from_millis(20);

/// How often a connection that is not being read is checked for its client's death.
const PROBE: Duration = Duration::from_secs(1);

/// A way to tell a handler that nobody waits for it.
pub(crate) trait Cancel {
    fn cancel(self);
}

/// What became of a call in its turn.
pub(crate) enum Fate<T> {
    /// Its reply is in the connection.
    Sent,
    Finished(Finished),
    /// It will be [finished](Session::finish), even if it is cancelled.
    Pending(T),
    /// The handler ends the connection.
    Abort,
}

/// What the owner does next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Next {
    /// Waits for this, for a call to finish, or for that time, and [settles](Session::settle) again.
    Wait(Need, Option<Instant>),
    /// Closes the connection in order.
    Close,
    Abort,
    /// Aborts it, since calls are in flight at the end of the grace time.
    Evict,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Need {
    Message,
    /// For so many bytes.
    Room(usize),
    /// See [`Refusal::NoMemory`].
    Memory,
    Nothing,
}

pub(crate) struct Session<T: Cancel> {
    inbox: Inbox,
    outbox: VecDeque<Frame>,
    /// The calls that the client waits for.
    awaited: HashMap<u64, T>,
    one_way: usize,
    /// Those two kinds, and cancelled calls that are not yet finished.
    pending: usize,
    max_pending: usize,
    origin: Arc<Origin>,
    limits: Limits,
    /// The client takes replies.
    writes: bool,
    /// The connection is to be aborted.
    broken: bool,
    closing: Option<Closing>,
    /// That of the owner's timers. A handler is shown its deadline on the system's.
    clock: Clock,
}

struct Closing {
    grace_end: Option<Instant>,
    /// When to close, if nothing comes before.
    quiet_end: Option<Instant>,
}

impl<T: Cancel> Session<T> {
    pub(crate) fn new(info: &Info, pool: &Pool, max_pending: usize, clock: Clock) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let id = MADE.fetch_add(1, Ordering::Relaxed);
        Self {
            inbox: Inbox::default(),
            outbox: VecDeque::new(),
            awaited: HashMap::new(),
            one_way: 0,
            pending: 0,
            max_pending,
            origin: Arc::new(Origin { id, info: info.clone(), pool: pool.clone() }),
            limits: Limits::of(info),
            writes: true,
            broken: false,
            closing: None,
            clock,
        }
    }

    /// Takes a message, and gives `handle` the call, if it is one. Returns whether the next message can
    /// be read without [settling](Self::settle).
    #[inline(always)]
    pub(crate) fn read(
        &mut self,
        message: MessageRef<'_>,
        handle: impl FnOnce(CallRef<'_>, &Caller, &mut Option<Fate<T>>),
    ) -> bool {
        match Inbox::header(&message) {
            Ok(header) if self.is_new_call(header) => {
                let one_way = header.kind == Kind::OneWay;
                let to = Caller { id: header.id, one_way, limit: self.limits.message };
                let deadline = header.timeout().map(|timeout| Instant::now() + timeout);
                let (method, origin) = (header.code, &self.origin);
                let payload = self.inbox.open(header, message);
                let mut fate = None;
                handle(CallRef { method, deadline, payload, origin }, &to, &mut fate);
                if matches!(fate, Some(Fate::Sent)) && self.closing.is_none() {
                    return true;
                }
                self.record(to, fate.expect("the handler gives one"));
            }
            _ => self.read_other(message),
        }
        if let Some(closing) = &mut self.closing {
            closing.quiet_end = None;
            return false;
        }
        self.outbox.is_empty() && self.pending < self.max_pending && !self.broken
    }

    #[inline]
    fn is_new_call(&self, header: Header) -> bool {
        matches!(header.kind, Kind::Call | Kind::OneWay)
            && (self.awaited.is_empty() || !self.awaited.contains_key(&header.id))
    }

    /// Takes a message that is no new call.
    #[cold]
    fn read_other(&mut self, message: MessageRef<'_>) {
        let taken = Inbox::header(&message).and_then(|header| match header.kind {
            Kind::Attachment => self.inbox.keep(header.id, message),
            Kind::Cancel => {
                drop(self.inbox.open(header, message));
                self.awaited.remove(&header.id).into_iter().for_each(T::cancel);
                Ok(())
            }
            _ => Err(Malformed("a server's message, or the id of a pending call")),
        });
        if let Err(Malformed(what)) = taken {
            tracing::warn!(peer = %self.origin.info.peer_addr, "ending a connection whose client sent {what}");
            self.broken = true;
        }
    }

    #[inline(never)]
    fn record(&mut self, to: Caller, fate: Fate<T>) {
        self.pending += usize::from(matches!(fate, Fate::Pending(_)));
        match fate {
            Fate::Sent => {}
            Fate::Finished(finished) => self.outbox.extend(finished.frame),
            Fate::Pending(_) if to.one_way => self.one_way += 1,
            Fate::Pending(call) if self.writes => drop(self.awaited.insert(to.id, call)),
            Fate::Pending(call) => call.cancel(),
            Fate::Abort => self.broken = true,
        }
    }

    /// Takes the end of a pending call. Its reply goes when settling, unless the call was cancelled.
    pub(crate) fn finish(&mut self, Finished { to, frame }: Finished) {
        self.pending -= 1;
        if to.one_way {
            self.one_way -= 1;
        } else if self.awaited.remove(&to.id).is_some() {
            self.outbox.extend(frame);
        }
    }

    /// Asks the client to send no more calls. Those that come are still served.
    pub(crate) fn close(&mut self, grace_end: Option<Instant>) {
        self.closing = Some(Closing { grace_end, quiet_end: None });
        self.outbox.push_back(Frame::bare(Header::bare(Kind::Closing, 0)));
    }

    /// Sends the replies that wait. `drained` says that the owner has just looked for messages, if it
    /// was told to, and `arriving` that one is on its way.
    #[inline(never)]
    pub(crate) fn settle(&mut self, out: &mut impl Port, drained: bool, arriving: bool) -> Next {
        let need = self.send(out);
        if self.broken {
            return Next::Abort;
        }
        let probe = (need == Need::Nothing && self.writes).then(|| self.clock.now() + PROBE);
        let busy =
            arriving || self.inbox.is_midway() || !self.awaited.is_empty() || self.one_way > 0;
        let idle = !busy && need == Need::Message;
        let Some(Closing { grace_end, quiet_end }) = &mut self.closing else {
            return Next::Wait(need, probe);
        };
        let now = self.clock.now();
        *quiet_end = idle.then(|| quiet_end.unwrap_or(now + QUIET));
        let is_over = |end: Option<Instant>| end.is_some_and(|end| end <= now);
        match is_over(*grace_end) {
            true if !idle => Next::Evict,
            late if late || (drained && is_over(*quiet_end)) => Next::Close,
            _ => Next::Wait(need, [probe, *grace_end, *quiet_end].into_iter().flatten().min()),
        }
    }

    fn send(&mut self, out: &mut impl Port) -> Need {
        while let Some(frame) = self.outbox.front_mut().filter(|_| !self.broken) {
            match frame.send(out, self.limits) {
                Ok(()) => drop(self.outbox.pop_front()),
                Err(Refusal::Full) => return Need::Room(frame.room()),
                Err(Refusal::NoMemory) => return Need::Memory,
                Err(Refusal::Unfit(error)) if frame.header.kind == Kind::Reply => {
                    *frame = Frame::failure(frame.header.id, &error, self.limits.message);
                }
                Err(Refusal::Unfit(error)) => {
                    // What fits in the ring needs no memory. If even that cannot go, its caller would
                    // wait for ever.
                    if !frame.cut_text(self.limits.ring) {
                        tracing::warn!(%error, "ending a connection that cannot report a failure");
                        self.broken = true;
                    }
                }
                Err(Refusal::Ended(_)) => self.stop_writing(),
            }
        }
        if self.pending < self.max_pending {
            return Need::Message;
        }
        if let Err(Refusal::Ended(_)) = out.try_reserve(0).map(drop).map_err(Refusal::from) {
            self.stop_writing();
        }
        Need::Nothing
    }

    /// One-way calls go on, also those that are not read yet, since nobody was waiting for them.
    fn stop_writing(&mut self) {
        self.writes = false;
        self.outbox.clear();
        self.awaited.drain().for_each(|(_, call)| call.cancel());
    }
}

impl<T: Cancel> Drop for Session<T> {
    fn drop(&mut self) {
        self.stop_writing();
    }
}
