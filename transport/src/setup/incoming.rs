//! A client's request, from when the acceptor has read it until it is accepted or rejected.
//!
//! Invariant: every request is answered exactly once. Dropping it unanswered refuses the client.
//!
//! The client sees two kinds of no: the application *rejects* it, with user data as the reason, and
//! the library *refuses* it, with an error text. A back end sends both in the same way.

use super::health::UnansweredEntry;
use crate::address::Address;
use crate::backend::ConnParts;
use crate::config::{Config, check_user_data};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::process::ForkGeneration;
use crate::wire::handshake::{Handshake, HandshakeKind, MAX_REPLY_DATA, RdmaMode};
use crate::wire::named_features::{NamedFeatures, check_requirements};

/// The back end's part of an [`Incoming`]: the socket or the rdma_cm id on which the client waits.
pub(super) trait IncomingBackend: Send + Sync {
    /// Sets up this end. Then sends `answer` with the back end's own fields filled in, and `features`.
    /// RDMA ignores `features`, which the client has fetched before its request.
    fn accept(
        &mut self,
        request: &Handshake,
        answer: Handshake,
        features: NamedFeatures,
        config: &Config,
    ) -> Result<ConnParts>;

    /// Sends a negative answer, if the client is still there. It is also called after `accept` fails.
    fn reject(&mut self, answer: &Handshake);
}

/// A client that waits for its answer.
pub(crate) struct Incoming {
    pub(crate) request: Handshake,
    /// The features that the client offered in its records.
    pub(super) client_features: NamedFeatures,
    pub(crate) peer: Address,
    /// Set when the request is queued.
    pub(super) unanswered: Option<UnansweredEntry>,
    /// `None` once the client has been answered.
    backend: Option<Box<dyn IncomingBackend>>,
    fork_generation: ForkGeneration,
}

impl Incoming {
    pub(super) fn new(
        request: Handshake,
        peer: Address,
        backend: impl IncomingBackend + 'static,
    ) -> Self {
        Self {
            request,
            client_features: NamedFeatures::default(),
            peer,
            unanswered: None,
            backend: Some(Box::new(backend)),
            fork_generation: ForkGeneration::current(),
        }
    }

    /// Accepts the client, with `reply` as our user data. On any error the client is refused.
    pub(crate) fn accept(
        mut self,
        reply: &[u8],
        listener_features: &NamedFeatures,
        config: &Config,
    ) -> Result<ConnParts> {
        check_user_data("a reply", reply, MAX_REPLY_DATA)?;
        config.check()?;
        self.fork_generation.check()?;
        match self.negotiate_and_accept(reply, listener_features, config) {
            Ok(mut parts) => {
                parts.info.peer_features = self.client_features.shared_with(listener_features);
                self.backend = None;
                Ok(parts)
            }
            Err(error) => {
                tracing::info!(peer = %self.peer, %error, "cannot accept");
                self.send_rejection(&Handshake::refusal(&error));
                Err(error.with_subject(&self.peer))
            }
        }
    }

    fn negotiate_and_accept(
        &mut self,
        reply: &[u8],
        listener_features: &NamedFeatures,
        config: &Config,
    ) -> Result<ConnParts> {
        let offer = self.request.params;
        let params = config.params(self.peer.backend(), offer.mode).negotiate(offer);
        if params.mode != offer.mode {
            debug_assert_eq!(offer.mode, RdmaMode::WriteRing);
            self.send_rejection(&Handshake::without_params(HandshakeKind::WrongMode, &[]));
            let text = "the client was told to ask again in send/receive mode";
            return Err(Error::new(ErrorKind::PeerLost, text));
        }
        check_requirements(&self.client_features, listener_features)?;
        let answer = Handshake::new(HandshakeKind::Accept, params, reply);
        let features = listener_features.shared_with(&self.client_features);
        let backend = self.backend.as_mut().expect("answered once");
        backend.accept(&self.request, answer, features, config)
    }

    /// Rejects the client on the application's behalf, with `reason` as user data.
    pub(crate) fn reject(mut self, reason: &[u8]) -> Result<()> {
        self.fork_generation.check()?;
        check_user_data("a rejection", reason, MAX_REPLY_DATA)?;
        self.send_rejection(&Handshake::without_params(HandshakeKind::Reject, reason));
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
