//! Proving a shared secret. Both ends keep a *transcript*: an HMAC-SHA-256, keyed with the secret, of all
//! that they have sent each other. It starts with a fresh nonce of each end. Every later item ends with a
//! *tag*, which is the transcript so far cut to 128 bits.
//!
//! Invariant: an item enters the transcript with its sender's role and its length. So a tag is of no use in
//! another handshake, at another place in this one, or in the other direction.

use std::fmt;
use std::sync::Arc;

use hmac::{Hmac, Mac};
use sha2::Sha256;

use super::handshake::Handshake;
use crate::error::{Error, ErrorKind, Result};

/// 128 bits, if the bytes are random.
const MIN_SECRET: usize = 16;
/// Half of the MAC, as in RFC 4868. With RDMA's ticket it fills the user data of a request.
pub(super) const TAG_LEN: usize = 16;
/// Keeps these MACs apart from any other use of the same secret.
const LABEL: &[u8] = b"ringway secret 1";

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Secret(Arc<[u8]>);

impl Secret {
    pub(crate) fn new(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.0.len() >= MIN_SECRET {
            return Ok(());
        }
        Err(Error::invalid(format_args!(
            "the secret must have at least {MIN_SECRET} bytes; `openssl rand -hex 32` makes a good one"
        )))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

/// Who sent an item.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    Client = 0,
    Listener = 1,
}

#[derive(Clone)]
pub(crate) struct Transcript(Hmac<Sha256>);

impl Transcript {
    /// `client_hello` and `challenge` are the two blocks that hold the nonces.
    pub(crate) fn new(secret: &Secret, client_hello: &[u8], challenge: &[u8]) -> Self {
        let mac = Hmac::new_from_slice(&secret.0).expect("HMAC takes a key of any length");
        let mut transcript = Self(mac.chain_update(LABEL));
        transcript.add(Role::Client, client_hello);
        transcript.add(Role::Listener, challenge);
        transcript
    }

    fn add(&mut self, sender: Role, item: &[u8]) {
        self.0.update(&[sender as u8]);
        self.0.update(&(item.len() as u32).to_le_bytes());
        self.0.update(item);
    }

    /// Returns `item` with its tag.
    pub(crate) fn sign(&mut self, sender: Role, item: &[u8]) -> Vec<u8> {
        self.add(sender, item);
        [item, &self.0.clone().finalize().into_bytes()[..TAG_LEN]].concat()
    }

    /// Returns `signed` without its tag, or fails if that is wrong.
    pub(crate) fn verify<'a>(&mut self, sender: Role, signed: &'a [u8]) -> Result<&'a [u8]> {
        let (item, tag) = signed.split_last_chunk::<TAG_LEN>().ok_or_else(|| not_proved(sender))?;
        self.add(sender, item);
        self.0.clone().verify_truncated_left(tag).map_err(|_| not_proved(sender))?;
        Ok(item)
    }

    /// Appends a tag, which covers the header too, to the user data.
    pub(crate) fn sign_handshake(&mut self, sender: Role, handshake: &mut Handshake) {
        self.add(sender, &handshake.encode_without_data());
        handshake.data = self.sign(sender, &handshake.data)[..].into();
    }

    /// Takes the tag off the user data, or fails if it is wrong.
    pub(crate) fn verify_handshake(
        &mut self,
        sender: Role,
        handshake: &mut Handshake,
    ) -> Result<()> {
        self.add(sender, &handshake.encode_without_data());
        handshake.data = self.verify(sender, &handshake.data)?.into();
        Ok(())
    }
}

/// The error when `sender` has not shown that it has our secret.
pub(crate) fn not_proved(sender: Role) -> Error {
    denied(match sender {
        Role::Client => "the client and the listener have different secrets",
        Role::Listener => "the listener has not proved that it has the secret",
    })
}

pub(crate) fn denied(why: &str) -> Error {
    Error::new(ErrorKind::PermissionDenied, format_args!("permission denied: {why}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn transcript() -> Transcript {
        Transcript::new(&Secret::new(b"0123456789abcdef"), b"hello", b"challenge")
    }

    #[test]
    fn a_tag_keeps_its_bytes() {
        assert_eq!(
            transcript().sign(Role::Client, b"item"),
            b"item\x05\x06\x06\x9e\x2b\x7a\xdd\x1a\x8e\x63\x0b\x60\x1c\xb3\x8e\xd9"
        );
    }

    #[test]
    fn a_tag_holds_only_for_its_secret_nonces_role_place_and_bytes() {
        let signed = transcript().sign(Role::Client, b"item");
        let mut listener = transcript();
        assert_eq!(listener.verify(Role::Client, &signed).unwrap(), b"item");
        assert!(listener.verify(Role::Client, &signed).is_err());
        assert!(transcript().verify(Role::Listener, &signed).is_err());
        for (secret, hello, challenge) in [
            ("0123456789abcdeF", "hello", "challenge"),
            ("0123456789abcdef", "Hello", "challenge"),
            ("0123456789abcdef", "hello", "Challenge"),
            ("0123456789abcdef", "helloc", "hallenge"),
        ] {
            let secret = Secret::new(secret.as_bytes());
            let mut other = Transcript::new(&secret, hello.as_bytes(), challenge.as_bytes());
            assert!(other.verify(Role::Client, &signed).is_err());
        }
        for index in 0..signed.len() {
            let mut changed = signed.clone();
            changed[index] ^= 1;
            assert!(transcript().verify(Role::Client, &changed).is_err());
            assert!(transcript().verify(Role::Client, &signed[..index]).is_err());
        }
    }
}
