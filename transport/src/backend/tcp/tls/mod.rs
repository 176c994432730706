//! TLS under the TCP back end. rustls does all of the protocol, and these files move its bytes.
//!
//! | File | Its job |
//! |---|---|
//! | `settings.rs` | The application's rustls configurations |
//! | `handshake.rs` | The session while the two ends connect |
//! | `session.rs` | The session as a `Channel` |
//! | `input.rs`, `output.rs` | Its two directions |
//! | `state.rs` | What those share |
//! | `errors.rs` | rustls's errors as Ringway's |
//! | `absent.rs` | What takes their place in a build without the `tls` feature |

#[cfg(not(feature = "tls"))]
mod absent;
#[cfg(feature = "tls")]
mod errors;
#[cfg(feature = "tls")]
mod handshake;
#[cfg(feature = "tls")]
mod input;
#[cfg(feature = "tls")]
mod output;
#[cfg(feature = "tls")]
mod session;
#[cfg(feature = "tls")]
mod settings;
#[cfg(feature = "tls")]
mod state;

#[cfg(not(feature = "tls"))]
pub(super) use absent::TlsHandshake;
#[cfg(not(feature = "tls"))]
pub(crate) use absent::TlsSettings;
#[cfg(feature = "tls")]
pub(super) use handshake::TlsHandshake;
#[cfg(feature = "tls")]
pub(crate) use settings::TlsSettings;
