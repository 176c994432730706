//! rustls's errors as Ringway's.

use rustls::{AlertDescription as Alert, Error as Tls, InvalidMessage};

use crate::error::{Error, ErrorKind};

/// The most characters of rustls's reason, which may list the names in a peer's certificate.
const MAX_REASON_LEN: usize = 512;

/// The error of an end that was connecting.
pub(super) fn handshake_error(cause: &Tls) -> Error {
    let (kind, what) = match cause {
        Tls::InvalidCertificate(_) | Tls::NoCertificatesPresented => {
            (ErrorKind::PermissionDenied, "the peer has no certificate that this end accepts")
        }
        Tls::AlertReceived(
            Alert::AccessDenied
            | Alert::BadCertificate
            | Alert::CertificateExpired
            | Alert::CertificateRequired
            | Alert::CertificateRevoked
            | Alert::CertificateUnknown
            | Alert::DecryptError
            | Alert::UnknownCA
            | Alert::UnsupportedCertificate,
        ) => (ErrorKind::PermissionDenied, "this end has no certificate that the peer accepts"),
        // These come from the application's own verifier or resolver.
        Tls::General(_) | Tls::Other(_) => {
            (ErrorKind::PermissionDenied, "this end's TLS configuration declined the peer")
        }
        Tls::InvalidMessage(
            InvalidMessage::InvalidContentType | InvalidMessage::UnknownProtocolVersion,
        ) => (ErrorKind::Incompatible, "the peer does not speak TLS"),
        Tls::PeerIncompatible(_)
        | Tls::NoApplicationProtocol
        | Tls::AlertReceived(
            Alert::HandshakeFailure
            | Alert::InsufficientSecurity
            | Alert::NoApplicationProtocol
            | Alert::ProtocolVersion,
        ) => (ErrorKind::Incompatible, "the TLS configurations of the two ends do not match"),
        _ => (ErrorKind::Protocol, "the TLS handshake failed"),
    };
    Error::new(kind, format_args!("{what}: {}", reason(cause)))
}

/// The error of an established connection.
pub(super) fn session_error(cause: &Tls) -> Error {
    Error::new(ErrorKind::Protocol, format_args!("the TLS session failed: {}", reason(cause)))
}

fn reason(cause: &Tls) -> String {
    let printable = |c: char| if c.is_control() { char::REPLACEMENT_CHARACTER } else { c };
    cause.to_string().chars().take(MAX_REASON_LEN).map(printable).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reason_is_short_and_has_no_control_characters() {
        let text = handshake_error(&Tls::General("\x1b[2J\n".repeat(1000))).to_string();
        assert!(text.contains("[2J") && !text.contains(char::is_control), "{text}");
        assert!(text.chars().count() < 2 * MAX_REASON_LEN);
    }
}
