//! The tracing span of a call, at the level `DEBUG`. While that is off, a call costs one load.

use tracing::{Level, Span};

use crate::server::call::Origin;
use crate::wire::{Header, Kind};

#[inline(always)]
pub(crate) fn is_enabled() -> bool {
    tracing::enabled!(kind: tracing::metadata::Kind::SPAN, Level::DEBUG)
}

/// The span of a call that this process makes.
///
/// It takes the header's fields singly, so that the fast path can keep the header in registers.
#[cold]
pub(crate) fn client_span(kind: Kind, method: u16, id: u64) -> Span {
    tracing::debug_span!("rpc.client", method, id, ?kind, error = tracing::field::Empty)
}

/// The span of a call that this process serves.
#[cold]
pub(crate) fn server_span(header: Header, origin: &Origin) -> Span {
    let Header { code: method, id, kind, .. } = header;
    let connection = origin.id;
    let peer = &origin.info.peer_addr;
    let error = tracing::field::Empty;
    tracing::debug_span!(parent: None, "rpc.server", method, id, ?kind, connection, %peer, error)
}

/// The span of the call that is being dispatched, for what goes on with it elsewhere.
#[inline]
pub(crate) fn current_span() -> Span {
    if is_enabled() { Span::current() } else { Span::none() }
}

/// Records in `span` why its call failed.
#[cold]
pub(crate) fn record_error(span: &Span, error: &crate::Error) {
    // Another span may be the application's own.
    if span.metadata().is_some_and(|metadata| metadata.target() == module_path!()) {
        // The text may be a peer's, so it is escaped.
        span.record("error", format_args!("{:?}: {:?}", error.kind(), error.message()));
    }
}
