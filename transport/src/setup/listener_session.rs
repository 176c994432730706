//! A listener's side of the steps before a request, and its check of the request itself. It is the same on
//! every back end, and does no I/O.
//!
//! Invariant: where the listener has a secret, it tells a client nothing but a nonce until that client has
//! proved the secret, and every later item in both directions has a tag.

use std::sync::Arc;

use super::health::Unanswered;
use super::offers::{OfferGuard, Offers, Origin, not_offered};
use crate::address::Backend;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::process::random;
use crate::wire::handshake::Handshake;
use crate::wire::named_features::NamedFeatures;
use crate::wire::offer::{Nonce, PassedOver};
use crate::wire::records::Records;
use crate::wire::secret::{Role, Secret, Transcript, denied};
use crate::wire::user_data::UserData;

/// The most steps of one client. Today's take five at most: two for the secret, two offers and their details.
const MAX_STEPS: usize = 8;

/// An acceptor's part in its listener.
#[derive(Clone)]
pub(super) enum Position {
    /// The only one.
    Only,
    /// The one on TCP at an `auto://` address, which makes the offers.
    Main(Arc<Offers>),
    /// One that admits only clients with an offer.
    Side(Arc<Offers>),
}

/// What all sessions of one acceptor share.
pub(super) struct Policy {
    backend: Backend,
    pub(super) position: Position,
    secret: Option<Secret>,
    features: NamedFeatures,
    min_backend: Backend,
    unanswered: Arc<Unanswered>,
}

impl Policy {
    pub(super) fn new(
        backend: Backend,
        position: Position,
        config: &Config,
        unanswered: &Arc<Unanswered>,
    ) -> Arc<Self> {
        Arc::new(Self {
            backend,
            position,
            secret: config.secret.clone(),
            features: config.features.clone(),
            min_backend: config.min_backend,
            unanswered: unanswered.clone(),
        })
    }

    pub(super) fn is_side(&self) -> bool {
        matches!(self.position, Position::Side(_))
    }

    /// Whether a client for which this back end fails may come back on a slower one.
    pub(super) fn has_next_backend(&self) -> bool {
        self.is_side() && self.min_backend.is_worse_than(self.backend)
    }
}

/// A request that may be shown to the application, and what the steps before it have established.
pub(super) struct Admitted {
    /// With the client's user data, whichever way that came.
    pub(super) request: Handshake,
    pub(super) client_features: NamedFeatures,
    pub(super) origin: Origin,
    pub(super) policy: Arc<Policy>,
    transcript: Option<Transcript>,
}

impl Admitted {
    pub(super) fn listener_features(&self) -> &NamedFeatures {
        &self.policy.features
    }

    /// Fails if `config` has a secret that this client has not proved.
    pub(super) fn check_secret(&self, config: &Config) -> Result<()> {
        if config.secret.is_none() || config.secret == self.policy.secret {
            return Ok(());
        }
        Err(Error::invalid("a secret cannot be set for one request; give it to the listener"))
    }

    /// Adds the tag to an acceptance or a rejection, if there is a secret.
    pub(super) fn sign(&self, mut answer: Handshake) -> Handshake {
        if let Some(mut transcript) = self.transcript.clone() {
            transcript.sign_handshake(Role::Listener, &mut answer);
        }
        answer
    }
}

/// One client, up to its request.
pub(super) struct ListenerSession {
    policy: Arc<Policy>,
    steps: usize,
    /// Set by the first step, if there is a secret.
    transcript: Option<Transcript>,
    client_features: NamedFeatures,
    user_data: UserData,
    origin: Origin,
    has_presented_token: bool,
    offers: Vec<OfferGuard>,
    has_pinged: bool,
}

impl ListenerSession {
    /// `certificates` are those that the client has proved over TLS.
    pub(super) fn new(policy: &Arc<Policy>, certificates: Vec<Vec<u8>>) -> Self {
        Self {
            policy: policy.clone(),
            steps: 0,
            transcript: None,
            client_features: NamedFeatures::default(),
            user_data: UserData::default(),
            origin: Origin { certificates, passed_over: Vec::new() },
            has_presented_token: false,
            offers: Vec::new(),
            has_pinged: false,
        }
    }

    /// Whether the client may have got all that it came for, and leave without a request.
    pub(super) fn may_be_finished(&self) -> bool {
        self.has_pinged || !self.offers.is_empty()
    }

    /// Answers one step. Both are the payload of a block. An error ends the session.
    pub(super) fn answer(&mut self, block: &[u8]) -> Result<Vec<u8>> {
        self.steps += 1;
        if self.steps > MAX_STEPS {
            return Err(Error::protocol(format_args!(
                "more than {MAX_STEPS} steps before its request"
            )));
        }
        let block = match (&mut self.transcript, &self.policy.secret) {
            (Some(transcript), _) => transcript.verify(Role::Client, block)?,
            (None, Some(secret)) => {
                Records::decode(block)?.nonce.ok_or_else(lacks_secret)?;
                let challenge = Records { nonce: Some(random()?), ..Records::default() }.encode();
                self.transcript = Some(Transcript::new(secret, block, &challenge));
                return Ok(challenge);
            }
            (None, None) => block,
        };
        let answer = self.answer_records(Records::decode(block)?)?.encode();
        Ok(match &mut self.transcript {
            Some(transcript) => transcript.sign(Role::Listener, &answer),
            None => answer,
        })
    }

    fn answer_records(&mut self, asked: Records) -> Result<Records> {
        let mut answer = Records::default();
        if asked == answer {
            // The step in which a client only proves the secret.
            return Ok(answer);
        }
        if asked.nonce.is_some() {
            return Err(denied("the client has a secret, and the listener has none"));
        }
        if let Some(token) = &asked.token {
            answer.token = Some(self.redeem(token)?);
        }
        self.check_token()?;
        if !asked.passed_over.is_empty() {
            self.origin.passed_over = asked.passed_over;
        }
        if let Some(backend) = asked.wanted_offer {
            match self.invite(backend, &mut answer) {
                Ok(guard) => self.offers.push(guard),
                Err(reason) => answer.passed_over.push(reason),
            }
        }
        if asked.is_ping {
            self.has_pinged = true;
            answer.health = Some(self.policy.unanswered.health());
        }
        if !asked.features.is_empty() {
            answer.features = self.policy.features.shared_with(&asked.features);
            self.client_features = asked.features;
        }
        if let Some(user_data) = asked.user_data {
            self.user_data = user_data;
        }
        Ok(answer)
    }

    fn invite(&self, backend: Backend, answer: &mut Records) -> Result<OfferGuard, PassedOver> {
        let Position::Main(offers) = &self.policy.position else {
            return Err(not_offered(backend));
        };
        let (offer, guard) = offers.invite(backend, self.origin.clone())?;
        answer.offer = Some(offer);
        Ok(guard)
    }

    /// Returns the token that tells the client that this is the listener which made the offer.
    fn redeem(&mut self, client_token: &Nonce) -> Result<Nonce> {
        let Position::Side(offers) = &self.policy.position else { return Err(not_invited()) };
        let (token, origin) =
            offers.redeem(self.policy.backend, client_token).ok_or_else(not_invited)?;
        self.origin = origin;
        self.has_presented_token = true;
        Ok(token)
    }

    fn check_token(&self) -> Result<()> {
        if self.policy.is_side() && !self.has_presented_token { Err(not_invited()) } else { Ok(()) }
    }

    /// Checks the request. The session stays as it is, since an RDMA client may have to ask again.
    pub(super) fn admit(&self, mut request: Handshake) -> Result<Admitted> {
        let mut transcript = self.transcript.clone();
        if self.policy.secret.is_some() {
            transcript
                .as_mut()
                .ok_or_else(lacks_secret)?
                .verify_handshake(Role::Client, &mut request)?;
        }
        self.check_token()?;
        let Policy { backend, min_backend, .. } = *self.policy;
        if backend.is_worse_than(min_backend) {
            let text = format!(
                "the listener takes nothing slower than {min_backend} (Config::min_backend), and this is {backend}"
            );
            return Err(Error::new(ErrorKind::Incompatible, text));
        }
        if self.steps > 0 {
            request.data = self.user_data.clone();
        }
        Ok(Admitted {
            request,
            client_features: self.client_features.clone(),
            origin: self.origin.clone(),
            policy: self.policy.clone(),
            transcript,
        })
    }
}

fn lacks_secret() -> Error {
    denied("the listener has a secret, and the client has none")
}

fn not_invited() -> Error {
    denied("the client has no offer from this listener, or it has expired")
}
