//! The named feature by which two ends agree on what release 0.1.0 lacks: streams and metadata. Its value is
//! the window of each stream that the offering end receives.

use ringway::{Config, Info};

use crate::error::{Error, ErrorKind, Result};

pub(crate) const FEATURE: &str = "ringway-rpc";

/// Twice the default ring, so that credit returns before the sender has used it up.
pub(crate) const DEFAULT_STREAM_WINDOW: usize = 256 << 10;

/// The largest window. Credit for several of them fits in a header.
const MAX_STREAM_WINDOW: usize = 1 << 30;

pub(crate) fn check_stream_window(window: usize) -> Result<()> {
    if (1..=MAX_STREAM_WINDOW).contains(&window) {
        return Ok(());
    }
    Err(Error::new(ErrorKind::InvalidInput, "stream_window must be from 1 byte to 1 GiB"))
}

/// `config`, with the feature offered.
pub(crate) fn offer(config: &Config, stream_window: usize) -> Config {
    config.clone().offer_feature(FEATURE, (stream_window as u32).to_le_bytes())
}

/// The peer's window for each stream, or `None` if it lacks the feature. Later releases may add bytes.
pub(crate) fn peer_stream_window(info: &Info) -> Option<usize> {
    let window = u32::from_le_bytes(*info.peer_feature(FEATURE)?.first_chunk()?);
    Some((window as usize).clamp(1, MAX_STREAM_WINDOW))
}

/// The error of a call that needs the feature, on a connection without it.
#[cold]
pub(crate) fn missing(what: &str) -> Error {
    let text = format!(
        "{what} need the feature \"{FEATURE}\", which this connection lacks: the server is of release \
         0.1.0, or the connection was made without ClientOptions::connection_config"
    );
    Error::from_outgoing_call(ErrorKind::Incompatible, text)
}
