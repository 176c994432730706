//! A publisher's address and what to ask it for, and the first connection to it.

use std::time::Duration;

use ringway::{Address, Config, Connection, Error, ErrorKind, Result};

use super::options::SubscriberOptions;
use super::retry::Retry;
use crate::delivery::Delivery;
use crate::handshake::{FEATURE, Position, SubscribeRequest};
use crate::record::{Malformed, SUBSCRIBED_RECORD};
use crate::text::check_prefix;

/// The default of `Config::connect_timeout`.
const SUBSCRIBED_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct Target {
    pub(super) address: Address,
    prefix: String,
    pub(super) delivery: Delivery,
    pub(super) options: SubscriberOptions,
}

impl Target {
    pub(super) fn new(
        address: &str,
        prefix: &str,
        delivery: Delivery,
        options: &SubscriberOptions,
    ) -> Result<Self> {
        let address = address.parse()?;
        check_prefix(prefix)?;
        Ok(Self { address, prefix: prefix.into(), delivery, options: options.clone() })
    }

    pub(super) fn config(&self, resume_after: Position) -> Config {
        let Self { prefix, delivery, options, .. } = self;
        // `Latest` delivers out of order, so an earlier sample than the last may be one that it lacks.
        let resume_after =
            if *delivery == Delivery::Latest { Position::default() } else { resume_after };
        options.connection_config(&SubscribeRequest {
            delivery: *delivery,
            prefix,
            name: &options.name,
            resume_after,
        })
    }

    pub(crate) fn retry(&self) -> Retry {
        Retry::new(self.options.reconnect.unwrap_or(Duration::ZERO))
    }

    /// One blocking attempt. It also waits until the publisher's thread has put the connection in place, so
    /// that the next samples do not take a detour through that thread.
    pub(crate) fn connect_once(&self) -> Result<Connection> {
        let config = self.config(Position::default());
        let mut conn = Connection::connect_with(&self.address, &config)
            .map_err(|error| self.explain(error))?;
        let is_confirmed = conn
            .recv_ref_timeout(SUBSCRIBED_TIMEOUT)?
            .is_some_and(|first| first[..] == *SUBSCRIBED_RECORD);
        if !is_confirmed {
            return Err(
                self.name_publisher(Malformed("no confirmation of the subscription").into())
            );
        }
        Ok(conn)
    }

    /// As many attempts as the options allow.
    pub(super) fn connect(&self) -> Result<Connection> {
        let mut retry = self.retry();
        loop {
            match self.connect_once() {
                Err(error) => std::thread::sleep(retry.delay_after(&error).ok_or(error)?),
                connected => return connected,
            }
        }
    }

    /// Says in plain words that the peer lacks the feature.
    pub(super) fn explain(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::Incompatible || !error.to_string().contains(FEATURE) {
            return error;
        }
        let text =
            format!("{}: a Ringway program listens there, but it is not a publisher", self.address);
        Error::new(ErrorKind::Incompatible, text)
    }

    /// Names the publisher in an error, unless the transport has.
    pub(super) fn name_publisher(&self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::Evicted | ErrorKind::Protocol if !error.to_string().contains("://") => {
                Error::new(error.kind(), format_args!("{}: {error}", self.address))
            }
            _ => error,
        }
    }
}
