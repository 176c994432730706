//! Takes the requests of all listeners of an async server, and admits or refuses each client.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use ringway::ErrorKind::{Closed, DeviceRemoved, Forked};
use ringway::tokio::{Connection, Listener, Request};

use crate::error::Result;
use crate::server::Peer;
use crate::server::admission::Admitted;
use crate::server::state::ServerState;

/// A listener's next request, and the listener.
type NextRequest = Pin<Box<dyn Future<Output = (ringway::Result<Request>, Listener)> + Send>>;

fn next_request(listener: Listener) -> NextRequest {
    Box::pin(async { (listener.request().await, listener) })
}

pub(super) struct Acceptor {
    /// One for each listener. The one that was last served is last.
    requests: VecDeque<NextRequest>,
    server: Arc<ServerState>,
}

impl Acceptor {
    pub(super) fn new(listeners: Vec<Listener>, server: Arc<ServerState>) -> Self {
        Self { requests: listeners.into_iter().map(next_request).collect(), server }
    }

    /// Handles one request, and returns its connection if there is one. It fails only if the last listener has
    /// ended. Any other error is logged.
    pub(super) fn poll_accept(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<(Connection, Admitted)>>> {
        for index in 0..self.requests.len() {
            let Poll::Ready((request, listener)) = self.requests[index].as_mut().poll(cx) else {
                continue;
            };
            self.requests.remove(index);
            let has_ended = request
                .as_ref()
                .is_err_and(|error| matches!(error.kind(), Closed | DeviceRemoved | Forked));
            if !has_ended {
                self.requests.push_back(next_request(listener));
            }
            return Poll::Ready(match request.and_then(|request| self.answer(request)) {
                Ok(accepted) => Ok(accepted),
                Err(error) if self.requests.is_empty() => Err(error.into()),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a client");
                    Ok(None)
                }
            });
        }
        Poll::Pending
    }

    fn answer(&self, request: Request) -> ringway::Result<Option<(Connection, Admitted)>> {
        let peer = Peer::new(
            request.peer_addr(),
            request.user_data(),
            request.peer_credentials(),
            request.peer_certificates(),
        );
        match Admitted::new(&self.server, peer) {
            Ok(admitted) => Ok(Some((request.accept()?, admitted))),
            Err(reason) => request.reject(&reason).map(|()| None),
        }
    }
}
