//! What a listener at `auto://` offers beside TCP, and the tokens that admit a client there.
//!
//! Invariant: a token works once, and only while the TCP handshake that got it is unfinished.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::{Arc, Mutex};

use crate::address::{Address, Backend};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::process::random;
use crate::sys::lock;
use crate::wire::offer::{Nonce, Offer, PassedOver, Place};

/// The address of the shared-memory side listener that [`Place::Shm`] stands for.
pub(super) fn shm_address(name: u64) -> Address {
    format!("shm://auto-{name:016x}").parse().expect("a valid name")
}

/// Fails if `config` rules RDMA out, at either end.
pub(super) fn check_rdma_allowed(config: &Config) -> Result<()> {
    if config.tls.is_set() {
        return Err(Error::new(
            ErrorKind::Unavailable,
            "TLS is required, and RDMA is not encrypted",
        ));
    }
    if Backend::Rdma.is_worse_than(config.min_backend) {
        return Err(Error::new(ErrorKind::Unavailable, "Config::min_backend rules it out"));
    }
    Ok(())
}

/// What a listener has learnt of a client on TCP. It goes with the client to a side listener.
#[derive(Clone, Default)]
pub(super) struct Origin {
    pub(super) certificates: Vec<Vec<u8>>,
    pub(super) passed_over: Vec<PassedOver>,
}

struct Invitation {
    backend: Backend,
    listener_token: Nonce,
    origin: Origin,
}

#[derive(Default)]
pub(super) struct Offers {
    /// Where each side listener is, or why there is none.
    places: Mutex<HashMap<Backend, Result<Place, PassedOver>>>,
    /// By the client's token.
    invitations: Mutex<HashMap<Nonce, Invitation>>,
}

impl Offers {
    pub(super) fn add(&self, backend: Backend, place: Place) {
        lock(&self.places).insert(backend, Ok(place));
    }

    /// Tells clients from now on why `backend` is not offered.
    pub(super) fn withdraw(&self, backend: Backend, reason: impl Display) {
        let reason = PassedOver::new(backend, format_args!("at the listener: {reason}"));
        lock(&self.places).insert(backend, Err(reason));
    }

    /// Makes an offer, which holds until the guard is dropped, or says why there is none.
    pub(super) fn invite(
        self: &Arc<Self>,
        backend: Backend,
        origin: Origin,
    ) -> Result<(Offer, OfferGuard), PassedOver> {
        let place = lock(&self.places).get(&backend).cloned();
        let place = place.unwrap_or_else(|| Err(not_offered(backend)))?;
        let draw = || random().map_err(|error| PassedOver::new(backend, error));
        let offer = Offer { client_token: draw()?, listener_token: draw()?, place };
        let invitation = Invitation { backend, listener_token: offer.listener_token, origin };
        lock(&self.invitations).insert(offer.client_token, invitation);
        let guard = OfferGuard { offers: self.clone(), client_token: offer.client_token };
        Ok((offer, guard))
    }

    /// Takes a token that a client presents on `backend`, and returns the one to answer with.
    pub(super) fn redeem(&self, backend: Backend, client_token: &Nonce) -> Option<(Nonce, Origin)> {
        let invitation = lock(&self.invitations).remove(client_token)?;
        (invitation.backend == backend).then_some((invitation.listener_token, invitation.origin))
    }
}

pub(super) fn not_offered(backend: Backend) -> PassedOver {
    PassedOver::new(backend, "the listener is not at an auto:// address")
}

pub(super) struct OfferGuard {
    offers: Arc<Offers>,
    client_token: Nonce,
}

impl Drop for OfferGuard {
    fn drop(&mut self) {
        lock(&self.offers.invitations).remove(&self.client_token);
    }
}
