//! A client's request, from when the acceptor has read it until it is accepted or rejected.
//!
//! Invariant: every request is answered exactly once. Dropping it unanswered refuses the client.
//!
//! The client sees two kinds of no: the application *rejects* it, with user data as the reason, and
//! the library *refuses* it, with an error text. A back end sends both in the same way.

use super::health::UnansweredEntry;
use super::listener_session::Admitted;
use crate::address::Address;
use crate::backend::{ConnParts, Credentials};
use crate::config::{Config, check_user_data};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::process::ForkGeneration;
use crate::wire::features::Features;
use crate::wire::handshake::{
    Handshake, HandshakeKind, MAX_REPLY_DATA, RdmaMode, is_backend_failure,
};
use crate::wire::named_features::check_requirements;
use crate::wire::user_data::UserData;

/// The back end's part of an [`Incoming`]: the socket or the rdma_cm id on which the client waits.
pub(super) trait IncomingBackend: Send + Sync {
    /// Sets up this end. Then fills in its own fields of `answer`, has `client` sign it, and sends it.
    fn accept(
        &mut self,
        client: &Admitted,
        answer: Handshake,
        config: &Config,
    ) -> Result<ConnParts>;

    /// Sends a negative answer, if the client is still there. It is also called after `accept` fails.
    fn reject(&mut self, answer: &Handshake);
}

/// A client that waits for its answer.
pub(crate) struct Incoming {
    client: Admitted,
    pub(crate) peer: Address,
    pub(crate) credentials: Option<Credentials>,
    /// Set when the request is queued.
    pub(super) unanswered: Option<UnansweredEntry>,
    /// `None` once the client has been answered.
    backend: Option<Box<dyn IncomingBackend>>,
    fork_generation: ForkGeneration,
}

impl Incoming {
    pub(super) fn new(
        client: Admitted,
        peer: Address,
        backend: impl IncomingBackend + 'static,
    ) -> Self {
        Self {
            client,
            peer,
            credentials: None,
            unanswered: None,
            backend: Some(Box::new(backend)),
            fork_generation: ForkGeneration::current(),
        }
    }

    pub(crate) fn user_data(&self) -> &[u8] {
        &self.client.request.data
    }

    /// Replaces what the connection will show as `Info::peer_data`.
    pub(super) fn set_user_data(&mut self, data: UserData) {
        self.client.request.data = data;
    }

    pub(crate) fn certificates(&self) -> &[Vec<u8>] {
        &self.client.origin.certificates
    }

    /// Fails if the client is too old for `data`. `place` is "a reply" or "a rejection".
    pub(crate) fn check_answer_data(&self, place: &str, data: &[u8]) -> Result<()> {
        if self.client.request.params.features.contains(Features::LONG_ANSWER) {
            return Ok(());
        }
        check_user_data(&format!("{place} to a client of release 0.1.0"), data, MAX_REPLY_DATA)
    }

    /// Accepts the client, with `reply` as our user data. On any error the client is refused.
    pub(crate) fn accept(mut self, reply: &[u8], config: &Config) -> Result<ConnParts> {
        self.check_answer_data("a reply", reply)?;
        config.check()?;
        self.client.check_secret(config)?;
        config.check_encryption(&self.peer)?;
        self.fork_generation.check()?;
        match self.negotiate_and_accept(reply, config) {
            Ok(mut parts) => {
                let origin = std::mem::take(&mut self.client.origin);
                parts.info.peer_features =
                    self.client.client_features.shared_with(self.client.listener_features());
                parts.info.peer_credentials = self.credentials;
                parts.info.peer_certificates = origin.certificates;
                parts.info.passed_over = origin.passed_over;
                self.backend = None;
                Ok(parts)
            }
            Err(mut error) => {
                tracing::info!(peer = %self.peer, %error, "cannot accept");
                self.send_rejection(&Handshake::refusal(&error));
                if self.client.policy.has_next_backend() && is_backend_failure(&error) {
                    error = error
                        .with_advice(ErrorKind::Unavailable, "the client tries its next back end");
                }
                Err(error.with_subject(&self.peer))
            }
        }
    }

    fn negotiate_and_accept(&mut self, reply: &[u8], config: &Config) -> Result<ConnParts> {
        let offer = self.client.request.params;
        let params = config.params(self.peer.backend(), offer.mode).negotiate(offer);
        if params.mode != offer.mode {
            debug_assert_eq!(offer.mode, RdmaMode::WriteRing);
            self.send_rejection(&Handshake::without_params(HandshakeKind::WrongMode, &[]));
            let text = "the client was told to ask again in send/receive mode";
            return Err(Error::new(ErrorKind::PeerLost, text));
        }
        check_requirements(&self.client.client_features, self.client.listener_features())?;
        let answer = Handshake::new(HandshakeKind::Accept, params, reply);
        self.backend.as_mut().expect("answered once").accept(&self.client, answer, config)
    }

    /// Rejects the client on the application's behalf, with `reason` as user data.
    pub(crate) fn reject(mut self, reason: &[u8]) -> Result<()> {
        self.fork_generation.check()?;
        self.check_answer_data("a rejection", reason)?;
        let answer = self.client.sign(Handshake::without_params(HandshakeKind::Reject, reason));
        self.send_rejection(&answer);
        Ok(())
    }

    /// Sends any negative answer, unless the client has been answered. A forked child sends nothing,
    /// since the client is the parent's to answer.
    pub(super) fn send_rejection(&mut self, answer: &Handshake) {
        let Some(mut backend) = self.backend.take() else { return };
        if self.fork_generation.is_current() {
            backend.reject(answer);
        }
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        self.send_rejection(&Handshake::without_params(
            HandshakeKind::Refuse,
            b"it dropped the request",
        ));
    }
}
