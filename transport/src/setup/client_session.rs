//! A client's side of the steps before its request, and its check of the answer. It is the same on every back
//! end. A back end supplies a [`Link`].
//!
//! Invariant: a client with a secret sends nothing but a nonce and its proof until the listener has proved the
//! secret too, and believes no acceptance or rejection without a tag.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::rendezvous::rejection_prefix_len;
use crate::address::Backend;
use crate::backend::ConnParts;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::process::random;
use crate::wire::features::Features;
use crate::wire::handshake::{
    Handshake, HandshakeKind, MAX_REQUEST_DATA, MAX_USER_DATA, RdmaMode, is_backend_failure,
};
use crate::wire::health::Health;
use crate::wire::named_features::{NamedFeatures, check_answer};
use crate::wire::offer::{Offer, PassedOver};
use crate::wire::records::Records;
use crate::wire::secret::{Role, Secret, Transcript, denied, not_proved};

/// A client's way to one listener.
pub(super) trait Link {
    /// Sends a block with `payload`, and returns the listener's answer.
    async fn step(&mut self, payload: &[u8]) -> Result<StepAnswer>;

    /// Sends the request that `greeter` makes, and builds this end once it is accepted.
    async fn request(&mut self, greeter: &Greeter<'_>) -> Result<ConnParts>;
}

pub(super) enum StepAnswer {
    /// The payload of the listener's block.
    Block(Vec<u8>),
    /// The listener has ended the session with this message. The link can still make a request, as a new client.
    Ended(Handshake),
}

/// Makes a client's request, and checks the answer to it.
pub(super) struct Greeter<'a> {
    config: &'a Config,
    /// Whether the listener has answered a step, and so keeps a session for the request.
    pub(super) has_session: bool,
    transcript: Option<Transcript>,
    listener_features: NamedFeatures,
    /// The listener is a side listener, so another back end can be tried.
    has_fallback: bool,
    /// The listener's application may have seen the request, and its library has not given up this back end. Only
    /// the task that polls the handshake uses it, so it needs no ordering.
    is_request_out: AtomicBool,
}

impl Greeter<'_> {
    /// The back end fills in its own fields, and then calls `sign`.
    pub(super) fn request(&self, backend: Backend, mode: RdmaMode) -> Handshake {
        self.is_request_out.store(false, Relaxed);
        let mut params = self.config.params(backend, mode);
        params.features = params.features.union(Features::LONG_ANSWER);
        if self.has_session {
            return Handshake::new(HandshakeKind::Request, params, &[]);
        }
        params.features = params.features.difference(Features::RECORDS);
        Handshake::new(HandshakeKind::Request, params, &self.config.user_data)
    }

    /// Returns `request` as it is to be sent.
    pub(super) fn sign(&self, request: &Handshake) -> Handshake {
        self.is_request_out.store(true, Relaxed);
        let mut signed = request.clone();
        if let Some(mut transcript) = self.transcript.clone() {
            transcript.sign_handshake(Role::Client, &mut signed);
        }
        signed
    }

    /// Returns `answer` if it accepts `request`. Any other answer becomes its error.
    pub(super) fn check_answer(
        &self,
        request: &Handshake,
        mut answer: Handshake,
    ) -> Result<Handshake> {
        if self.has_fallback && answer.is_backend_refusal() {
            self.is_request_out.store(false, Relaxed);
            return Err(Error::new(ErrorKind::Unavailable, answer.into_refusal()));
        }
        if let Some(mut transcript) = self.transcript.clone()
            && matches!(answer.kind, HandshakeKind::Accept | HandshakeKind::Reject)
        {
            transcript.sign_handshake(Role::Client, &mut request.clone());
            transcript.verify_handshake(Role::Listener, &mut answer)?;
        }
        if answer.data.len() > MAX_USER_DATA + rejection_prefix_len(&self.config.user_data) {
            return Err(Error::protocol("too much user data"));
        }
        let answer = answer.into_acceptance(request.params)?;
        if self.has_session && !answer.params.features.contains(Features::RECORDS) {
            return Err(Error::protocol("a yes that ignores the records"));
        }
        // Checked only after the request, so that the listener too learns of a missing feature.
        check_answer(&self.config.features, &self.listener_features)?;
        Ok(answer)
    }
}

/// A listener's answer to [`ping`](crate::ping()).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PingReply {
    /// Whether its application keeps up with its clients.
    pub health: Health,
    /// How long the listener's background thread took to answer. This is no measure of a message's latency.
    pub round_trip: Duration,
    features: NamedFeatures,
}

impl PingReply {
    /// The value that the listener gave for a feature, if both ends offered it. See [`Config::offer_feature`].
    pub fn peer_feature(&self, name: &str) -> Option<&[u8]> {
        self.features.value(name)
    }
}

pub(super) struct ClientSession<'a, L> {
    pub(super) link: L,
    greeter: Greeter<'a>,
    /// The listener has turned out to be of release 0.1.0.
    knows_no_records: bool,
}

impl<'a, L: Link> ClientSession<'a, L> {
    /// Proves the secret both ways, if there is one.
    pub(super) async fn open(link: L, config: &'a Config) -> Result<Self> {
        let greeter = Greeter {
            config,
            has_session: false,
            transcript: None,
            listener_features: NamedFeatures::default(),
            has_fallback: false,
            is_request_out: AtomicBool::new(false),
        };
        let mut session = Self { link, greeter, knows_no_records: false };
        if let Some(secret) = &config.secret {
            session.prove(secret).await.map_err(|error| match error.kind() {
                ErrorKind::Protocol => not_proved(Role::Listener),
                _ => error,
            })?;
        }
        Ok(session)
    }

    async fn prove(&mut self, secret: &Secret) -> Result<()> {
        let hello = Records { nonce: Some(random()?), ..Records::default() }.encode();
        let Some(challenge) = self.step(&hello).await? else {
            return Err(denied(
                "the client has a secret, and the listener is of release 0.1.0, which has none",
            ));
        };
        Records::decode(&challenge)?.nonce.ok_or_else(|| not_proved(Role::Listener))?;
        self.greeter.transcript = Some(Transcript::new(secret, &hello, &challenge));
        self.ask(Records::default()).await.map(drop)
    }

    /// Returns `None` if the listener knows no records.
    async fn step(&mut self, payload: &[u8]) -> Result<Option<Vec<u8>>> {
        if self.knows_no_records {
            return Ok(None);
        }
        match self.link.step(payload).await? {
            StepAnswer::Block(answer) => {
                self.greeter.has_session = true;
                Ok(Some(answer))
            }
            StepAnswer::Ended(answer) if answer.knows_no_records() && !self.greeter.has_session => {
                self.knows_no_records = true;
                Ok(None)
            }
            StepAnswer::Ended(answer) if answer.kind == HandshakeKind::Refuse => {
                Err(answer.into_refusal())
            }
            StepAnswer::Ended(_) => {
                Err(Error::protocol("an answer that does not match the request"))
            }
        }
    }

    /// Like `step`, with records, and with tags if there is a secret.
    async fn ask(&mut self, records: Records) -> Result<Option<Records>> {
        let mut payload = records.encode();
        if let Some(transcript) = &mut self.greeter.transcript {
            payload = transcript.sign(Role::Client, &payload);
        }
        let Some(answer) = self.step(&payload).await? else { return Ok(None) };
        match &mut self.greeter.transcript {
            Some(transcript) => {
                Records::decode(transcript.verify(Role::Listener, &answer)?).map(Some)
            }
            None => Records::decode(&answer).map(Some),
        }
    }

    /// Makes sure that the listener has answered a step.
    pub(super) async fn probe(&mut self) -> Result<()> {
        if !self.greeter.has_session {
            self.ask(Records::default()).await?;
        }
        Ok(())
    }

    /// Asks where the listener is on `backend`. The inner error says why it makes no offer.
    pub(super) async fn ask_for_offer(
        &mut self,
        backend: Backend,
        passed_over: &[PassedOver],
    ) -> Result<Result<Offer, PassedOver>> {
        let passed_over = passed_over.to_vec();
        let asked = Records { wanted_offer: Some(backend), passed_over, ..Records::default() };
        let Some(answer) = self.ask(asked).await? else {
            return Ok(Err(PassedOver::new(backend, "the listener is of release 0.1.0")));
        };
        let reason = answer.passed_over.into_iter().find(|reason| reason.backend == backend);
        Ok(answer
            .offer
            .ok_or(reason.unwrap_or(PassedOver::new(backend, "the listener has not offered it"))))
    }

    /// Fails unless this is the listener that made `offer`.
    pub(super) async fn present(&mut self, offer: &Offer) -> Result<()> {
        let answer =
            self.ask(Records { token: Some(offer.client_token), ..Records::default() }).await?;
        if answer.and_then(|answer| answer.token) != Some(offer.listener_token) {
            return Err(Error::new(
                ErrorKind::Refused,
                "another listener is at the offered address",
            ));
        }
        self.greeter.has_fallback = true;
        Ok(())
    }

    pub(super) async fn ping(&mut self) -> Result<PingReply> {
        let features = &self.greeter.config.features;
        let start = Instant::now();
        let asked = Records { is_ping: true, features: features.clone(), ..Records::default() };
        let answer = self.ask(asked).await?.unwrap_or_default();
        let round_trip = start.elapsed();
        let Some(health) = answer.health else {
            let text = "the listener answers no pings; release 0.1.0 does not";
            return Err(Error::new(ErrorKind::Incompatible, text));
        };
        check_answer(features, &answer.features)?;
        Ok(PingReply { health, round_trip, features: answer.features })
    }

    /// Sends what does not fit in the request, and then the request. `passed_over` is for the listener's `Info`.
    pub(super) async fn connect(&mut self, passed_over: &[PassedOver]) -> Result<ConnParts> {
        let config = self.greeter.config;
        let mut details = Records {
            features: config.features.clone(),
            passed_over: passed_over.to_vec(),
            ..Records::default()
        };
        let is_long = config.user_data.len() > MAX_REQUEST_DATA;
        let needs_session = self.greeter.has_session || is_long || details != Records::default();
        if needs_session && !config.user_data.is_empty() {
            details.user_data = Some(config.user_data.clone());
        }
        let mut features = NamedFeatures::default();
        if details != Records::default() {
            match self.ask(details).await? {
                Some(answer) => features = answer.features,
                None => {
                    // A missing feature is reported first, since shorter user data would not help.
                    check_answer(&config.features, &features)?;
                    if is_long {
                        return Err(too_long_for_old_listener(config.user_data.len()));
                    }
                }
            }
        }
        self.greeter.listener_features = features;
        let mut parts = self.link.request(&self.greeter).await?;
        parts.info.peer_features = self.greeter.listener_features.clone();
        Ok(parts)
    }

    /// Whether, after `connect` has failed with `error`, the client should try its next back end.
    pub(super) fn may_fall_back(&self, error: &Error) -> bool {
        is_backend_failure(error) && !self.greeter.is_request_out.load(Relaxed)
    }
}

fn too_long_for_old_listener(len: usize) -> Error {
    let text = format!(
        "{len} bytes of user data are too many for a listener of release 0.1.0, which takes {MAX_REQUEST_DATA}"
    );
    Error::new(ErrorKind::TooLarge, text)
}
