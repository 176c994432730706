//! Typed methods, whose bodies serde encodes and decodes in postcard's format.

use std::fmt;
use std::marker::PhantomData;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::codec::USUAL_BODY_LEN;
use crate::codec::postcard::{decode, encode};
use crate::error::{Error, ErrorKind, Result};
use crate::outgoing::{Request, Response};

/// A method's number, with the types of its argument `A` and its result `R`, for client and server to
/// share. Bodies are in [postcard](https://docs.rs/postcard)'s format, which names no fields: both
/// ends must have the same types, and a method whose types change needs a new number. Nothing checks
/// that, as it does for a [declared service](crate::service). A value that is
/// nested over 256 levels deep is not decoded; each field, element, variant and `Some` is one level.
///
/// ```
/// use ringway_rpc::Method;
///
/// const ADD: Method<(i32, i32), i32> = Method::new(1);
/// ```
pub struct Method<A, R> {
    number: u16,
    types: PhantomData<fn(A) -> R>,
}

impl<A, R> Method<A, R> {
    /// The method with this number.
    pub const fn new(number: u16) -> Self {
        Self { number, types: PhantomData }
    }

    /// Its number.
    pub const fn number(self) -> u16 {
        self.number
    }

    /// Encodes a request, to give a deadline or an attachment, or to pipeline.
    ///
    /// # Errors
    /// [`Codec`](ErrorKind::Codec).
    pub fn request(self, argument: &A) -> Result<Request>
    where
        A: Serialize,
    {
        Ok(Request::new(self.number, self.encode("argument", argument)?))
    }

    /// Decodes the body of a request.
    ///
    /// # Errors
    /// [`Codec`](ErrorKind::Codec), also if bytes are left over.
    pub fn argument(self, body: &[u8]) -> Result<A>
    where
        A: DeserializeOwned,
    {
        decode(body).map_err(|cause| self.error("decode", "argument", cause))
    }

    /// Encodes a response.
    ///
    /// # Errors
    /// [`Codec`](ErrorKind::Codec).
    pub fn response(self, result: &R) -> Result<Response>
    where
        R: Serialize,
    {
        Ok(Response::new(self.encode("result", result)?))
    }

    /// Decodes the body of a reply.
    ///
    /// # Errors
    /// [`Codec`](ErrorKind::Codec), also if bytes are left over.
    pub fn result(self, body: &[u8]) -> Result<R>
    where
        R: DeserializeOwned,
    {
        decode(body).map_err(|cause| self.error("decode", "result", cause))
    }

    fn encode(self, what: &str, value: &impl Serialize) -> Result<Vec<u8>> {
        let mut body = Vec::with_capacity(USUAL_BODY_LEN);
        encode(value, &mut body).map_err(|cause| self.error("encode", what, cause))?;
        Ok(body)
    }

    #[cold]
    fn error(self, verb: &str, what: &str, cause: impl fmt::Display) -> Error {
        let number = self.number;
        Error::new(
            ErrorKind::Codec,
            format_args!("cannot {verb} the {what} of method {number}: {cause}"),
        )
    }
}

impl<A, R> Clone for Method<A, R> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<A, R> Copy for Method<A, R> {}

impl<A, R> fmt::Debug for Method<A, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Method").field(&self.number).finish()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::net::Ipv4Addr;

    use serde::Deserialize;

    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Wrapper(Option<Box<Tree>>);

    /// A type that recurses in every way that serde supports.
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum Tree {
        Leaf(Ipv4Addr, i128, char, f32, String, ()),
        Boxed(Box<Tree>),
        Named { inside: Box<Tree> },
        List(Vec<Tree>),
        Map(BTreeMap<(), Tree>),
        Wrapped(Wrapper),
        Nothing,
    }

    const TREE: Method<Tree, Tree> = Method::new(1);

    #[test]
    fn nested_values_round_trip() {
        let leaf = Tree::Leaf(Ipv4Addr::LOCALHOST, i128::MIN, 'é', 0.5, "text".into(), ());
        let tree = (0..20).fold(leaf, |tree, _| {
            let map = Tree::Map([((), Tree::Named { inside: Box::new(tree) })].into());
            let list = Tree::List(vec![Tree::Nothing, Tree::Boxed(Box::new(map))]);
            Tree::Wrapped(Wrapper(Some(Box::new(list))))
        });
        assert_eq!(TREE.argument(&TREE.request(&tree).unwrap().body).unwrap(), tree);
    }

    #[test]
    fn endless_nesting_fails_without_overflowing_the_stack() {
        for level in [&[1][..], &[2], &[3, 1], &[4, 1], &[5, 1]] {
            let error = TREE.result(&level.repeat(1 << 20)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Codec);
            assert!(error.message().contains("256 levels"), "{error}");
        }
    }
}
