//! What is particular to `tls://`.
