//! One core's loop. Invariant: each turn gives every ready connection, every mailbox that has rung
//! and every timer that is due one bounded go.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::time::Instant;

use super::control::{Acceptor, Command, Inbox};
use super::peer::{Host, Outcome, Peer, Stage};
use super::{Admission, Handler};
use crate::conn::{EventSource, Interest};
use crate::error::{ErrorKind, Result};
use crate::poll::Key;
use crate::poll::PollSet;
use crate::poll::Ready;
use crate::sys::linux::poll::{WaitSet, earlier};
use crate::sys::lock;
use crate::timeout::Timeout;

/// Accepting takes tens of microseconds, so a burst of clients is let in a few at a time.
const REQUESTS_PER_TURN: usize = 8;

pub(super) enum Member<S> {
    Peer(Box<Peer<S>>),
    Acceptor(Box<Acceptor<S>>),
}

impl<S> Member<S> {
    fn source(&mut self) -> Option<&mut dyn EventSource> {
        match self {
            Self::Peer(peer) => peer.source(),
            Self::Acceptor(door) => Some(&mut door.listener),
        }
    }
}

impl<S> EventSource for Member<S> {
    #[inline]
    fn ready(&mut self, interest: Interest) -> Interest {
        if let Self::Peer(peer) = self
            && let Stage::Open(connection) = &mut peer.stage
        {
            return connection.ready(interest);
        }
        self.source().map_or(Interest::NONE, |source| source.ready(interest))
    }

    fn park(&mut self, interest: Interest, waits: &mut WaitSet) -> Interest {
        self.source().map_or(Interest::NONE, |source| source.park(interest, waits))
    }

    fn unpark(&mut self) {
        self.source().into_iter().for_each(EventSource::unpark);
    }

    #[inline]
    fn is_cheap(&self) -> bool {
        matches!(self, Self::Peer(peer) if matches!(&peer.stage, Stage::Open(open) if open.is_cheap()))
    }
}

pub(super) struct Core<S, H> {
    poll_set: PollSet<Member<S>>,
    host: Host<S, H>,
    alarms: BTreeSet<(Instant, Key)>,
    /// The end of the grace period, until it has come.
    grace: Option<Instant>,
    /// The earliest of the alarms and `grace`.
    next_alarm: Option<Instant>,
    evicting: bool,
    /// A list of keys, kept for its allocation.
    keys: Vec<Key>,
    outcome: Result<()>,
}

impl<S, H: Handler<S>> Core<S, H> {
    pub(super) fn new(poll_set: PollSet<Member<S>>, host: Host<S, H>) -> Self {
        let (alarms, grace, next_alarm, evicting, keys) = Default::default();
        Self { poll_set, host, alarms, grace, next_alarm, evicting, keys, outcome: Ok(()) }
    }

    /// Returns once it has been stopped, with the first connection that the stop left undelivered.
    pub(super) fn run(mut self) -> Result<()> {
        let mut found = Vec::new();
        let fork_generation = self.host.control.fork_generation();
        while !(self.host.stopping && self.retire()) {
            // A callback that has forked returns here in the child too, which must not go on serving.
            fork_generation.check()?;
            let timeout = self.next_alarm.map_or(Timeout::Never, Timeout::At);
            let woken = self.poll_set.wait(&mut found, timeout);
            for &Ready { key, ready } in &found {
                let more = match self.poll_set.touch(key) {
                    Some((Member::Peer(peer), _)) => peer.serve(&mut self.host, ready),
                    _ => true,
                };
                if more {
                    self.advance(key, ready);
                }
            }
            if woken {
                self.take_orders();
            }
            if self.next_alarm.is_some_and(|alarm| alarm <= self.poll_set.now()) {
                self.ring_alarms();
            }
        }
        self.outcome
    }

    fn inbox(&self) -> &Inbox<S> {
        self.host.control.inbox(self.host.index)
    }

    /// Closes the desk if there is nothing left to do.
    fn retire(&self) -> bool {
        self.poll_set.len() == 0 && lock(&self.inbox().orders).take_if(|o| o.is_empty()).is_some()
    }

    /// Runs `action` on a connection, if it is still there, and acts on what that changes.
    fn visit(&mut self, key: Key, action: impl FnOnce(&mut Peer<S>, &mut Host<S, H>)) {
        if let Some((Member::Peer(peer), _)) = self.poll_set.touch(key) {
            action(peer, &mut self.host);
            self.advance(key, Interest::NONE);
        }
    }

    #[inline(never)]
    fn advance(&mut self, key: Key, ready: Interest) {
        let (peer, interest) = match self.poll_set.touch(key) {
            Some((Member::Peer(peer), interest)) => (peer, interest),
            Some((Member::Acceptor(_), _)) => return self.let_in(key),
            None => return,
        };
        let fate = peer.advance(&mut self.host, ready);
        let alarm = if let Outcome::Stays(_, alarm) = fate { alarm } else { None };
        if alarm != peer.alarm {
            if let Some(old) = std::mem::replace(&mut peer.alarm, alarm) {
                self.alarms.remove(&(old, key));
            }
            self.alarms.extend(alarm.map(|when| (when, key)));
            self.next_alarm = earlier(self.alarms.first().map(|(when, _)| *when), self.grace);
        }
        if let Outcome::Stays(wanted, _) = fate {
            *interest = wanted;
            return;
        }
        self.inbox().load.fetch_sub(1, Ordering::Relaxed);
        match (fate, self.poll_set.remove(key)) {
            (Outcome::Moves(index), Some(Member::Peer(peer))) => self.hand_over(index, peer),
            (Outcome::Ends(Err(error)), member) if error.kind() == ErrorKind::Undelivered => {
                if self.host.stopping && self.outcome.is_ok() {
                    self.outcome = Err(error);
                }
                discard(member);
            }
            (_, member) => discard(member),
        }
    }

    /// Gives a connection to a core, or keeps it if that core has ended.
    fn hand_over(&self, index: usize, peer: Box<Peer<S>>) {
        if let Err(command) = self.host.control.inbox(index).give(Command::Serve(peer)) {
            // Our own desk is open for as long as this loop runs.
            let _ = self.inbox().give(command);
        }
    }

    fn let_in(&mut self, key: Key) {
        for _ in 0..REQUESTS_PER_TURN {
            let Some((Member::Acceptor(door), _)) = self.poll_set.touch(key) else { return };
            let Some(request) = door.listener.try_request().transpose() else { return };
            let gone = request.as_ref().is_err_and(|e| e.kind() == ErrorKind::DeviceRemoved);
            let (control, placement) = (&self.host.control, door.placement);
            // If this panics, dropping the request refuses that one client.
            if let Ok(state) = catch_unwind(AssertUnwindSafe(&mut door.state)) {
                let mut peer = control.peer(Stage::Over, state);
                match request {
                    Ok(request) => peer.stage = Stage::Asking(Box::new(Admission::new(request))),
                    Err(error) => peer.conn_state.fail(error),
                }
                self.hand_over(control.place(placement).unwrap_or(self.host.index), peer);
            }
            if gone {
                discard(self.poll_set.remove(key));
            }
        }
    }

    #[inline(never)]
    fn take_orders(&mut self) {
        let orders = lock(&self.inbox().orders).as_mut().map(std::mem::take);
        for command in orders.into_iter().flatten() {
            match command {
                Command::Serve(peer) => {
                    let mailbox = peer.conn_state.handle.0.clone();
                    let key = self.poll_set.insert(Member::Peer(peer), Interest::NONE);
                    mailbox.settle(self.inbox().doorbell.clone(), key);
                    if self.evicting {
                        self.visit(key, |peer, _| peer.evict());
                    }
                }
                Command::Listen(door) if self.host.stopping => discard(door),
                Command::Listen(door) => {
                    _ = self.poll_set.insert(Member::Acceptor(door), Interest::READABLE)
                }
                Command::Unlisten(at) => self.shut_doors(|door| door.listener.local_addr() == at),
                Command::Stop(grace) => {
                    (self.host.stopping, self.grace) = (true, grace);
                    self.next_alarm = earlier(self.next_alarm, grace);
                    self.shut_doors(|_| true);
                    self.visit_all(|_, _| {});
                }
            }
        }
        let mut keys = std::mem::take(&mut self.keys);
        std::mem::swap(&mut keys, &mut lock(&self.inbox().doorbell.keys));
        keys.drain(..).for_each(|key| self.visit(key, Peer::read_mail));
        self.keys = keys;
    }

    fn visit_all(&mut self, action: impl Fn(&mut Peer<S>, &mut Host<S, H>)) {
        let keys: Vec<_> = self.poll_set.keys().collect();
        keys.into_iter().for_each(|key| self.visit(key, &action));
    }

    fn shut_doors(&mut self, which: impl Fn(&Acceptor<S>) -> bool) {
        let chosen =
            |key: &Key| matches!(self.poll_set.get(*key), Some(Member::Acceptor(d)) if which(d));
        let keys: Vec<_> = self.poll_set.keys().filter(chosen).collect();
        keys.into_iter().for_each(|key| discard(self.poll_set.remove(key)));
    }

    #[inline(never)]
    fn ring_alarms(&mut self) {
        let (now, mut keys) = (self.poll_set.now(), std::mem::take(&mut self.keys));
        keys.extend(self.alarms.iter().take_while(|(when, _)| *when <= now).map(|(_, key)| key));
        keys.drain(..).for_each(|key| self.visit(key, |peer, host| peer.ring_timer(host, now)));
        self.keys = keys;
        if self.grace.take_if(|end| *end <= now).is_some() {
            self.evicting = true;
            self.visit_all(|peer, _| peer.evict());
        }
        self.next_alarm = earlier(self.alarms.first().map(|(when, _)| *when), self.grace);
    }
}

/// Drops something that holds the user's values, whose destructors may panic too.
fn discard<T>(value: T) {
    let _ = catch_unwind(AssertUnwindSafe(|| drop(value)));
}
