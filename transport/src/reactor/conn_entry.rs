//! Everything that a core keeps for one connection. Other threads build entries and send them to a core,
//! so this file has only the data. `lifecycle.rs` has what the core does with it.

use std::time::Instant;

use super::conn_state::ConnState;
use super::event::Admission;
use super::handle::Handle;
use crate::api::{Connecting, Connection};
use crate::conn::Source;

/// A connection starts in `Requested`, `Connecting` or `Adopted`, and moves down this list.
pub(super) enum ConnStage {
    /// A client waits, and the handler has not had its `Request` event yet.
    Requested(Box<Admission>),
    /// The handler has chosen the answer. It is sent from the core that will serve the connection.
    Decided(Box<Admission>),
    Connecting(Box<Connecting>),
    /// From `Control::adopt`. The handler has not had its `Established` event yet.
    Adopted(Box<Connection>),
    Open(Box<Connection>),
    /// The background thread is delivering what is left, and closing.
    Closing(Box<Connection>),
    Closed,
}

pub(super) struct ConnEntry<S> {
    pub(super) stage: ConnStage,
    pub(super) conn_state: ConnState,
    pub(super) user_state: S,
    /// The time under which the connection is in `EventLoop::deadlines`.
    pub(super) deadline: Option<Instant>,
    pub(super) has_had_stopping_event: bool,
    /// The last turn that had a message had only one, as in an exchange of requests and replies.
    pub(super) is_ping_pong: bool,
}

impl<S> ConnEntry<S> {
    pub(super) fn new(stage: ConnStage, handle: Handle, user_state: S) -> Self {
        Self {
            stage,
            conn_state: ConnState::new(handle),
            user_state,
            deadline: None,
            has_had_stopping_event: false,
            is_ping_pong: false,
        }
    }

    /// Gives back what `Control::adopt` was given, if no core would take the entry.
    pub(super) fn into_adopted(self) -> (Connection, S) {
        let ConnStage::Adopted(connection) = self.stage else {
            unreachable!("no core has seen it")
        };
        (*connection, self.user_state)
    }

    /// The source that the core waits on, in the stages that have one.
    pub(super) fn source(&mut self) -> Option<&mut dyn Source> {
        match &mut self.stage {
            ConnStage::Open(connection) => Some(&mut **connection),
            ConnStage::Connecting(connecting) => Some(&mut **connecting),
            _ => None,
        }
    }
}
