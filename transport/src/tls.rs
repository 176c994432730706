//! TLS for `tls://` and `auto://` addresses, by rustls.
