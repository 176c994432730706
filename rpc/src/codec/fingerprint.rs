//! A hash of the types in a value, and not of their contents. It guards against mistakes, and not against a
//! peer. Its results are on the wire, so they must never change; "Declared services" in docs/rpc-protocol.md
//! specifies them.

use std::fmt::Error;

use serde::Serialize;
use serde::ser::{self, Serializer};

/// FNV-1a of 64 bits, which takes a whole number in each step.
#[derive(Clone, Copy)]
pub(crate) struct Fingerprint(u64);

const STRING: u64 = 15;
const BYTES: u64 = 16;
const NONE: u64 = 17;
const SOME: u64 = 18;
const UNIT: u64 = 19;
const SEQUENCE: u64 = 20;
const MAP: u64 = 21;
const TUPLE: u64 = 22;
const STRUCT: u64 = 23;
const VARIANT: u64 = 24;

impl Fingerprint {
    pub(crate) const EMPTY: Self = Self(0xcbf2_9ce4_8422_2325);

    #[inline]
    pub(crate) const fn with_number(self, number: u64) -> Self {
        Self((self.0 ^ number).wrapping_mul(0x100_0000_01b3))
    }

    /// Adds each byte of `text`, and then its length.
    #[inline]
    pub(crate) const fn with_text(mut self, text: &str) -> Self {
        let mut index = 0;
        while index < text.len() {
            self = self.with_number(text.as_bytes()[index] as u64);
            index += 1;
        }
        self.with_number(text.len() as u64)
    }

    #[inline]
    pub(crate) const fn finish(self) -> u64 {
        self.0
    }

    /// A value that refuses to be serialized has no fingerprint of its own, and cannot be encoded either.
    #[inline]
    pub(crate) fn of_value(value: &(impl Serialize + ?Sized)) -> Self {
        value.serialize(Self::EMPTY).unwrap_or(Self::EMPTY)
    }

    #[inline]
    fn with_value(self, value: &(impl Serialize + ?Sized)) -> Self {
        self.with_number(Self::of_value(value).0)
    }

    fn with_variant(self, name: &str) -> Self {
        self.with_number(VARIANT).with_text(name)
    }
}

macro_rules! serialize_leaves {
    ($($method:ident: $type:ty => $tag:expr,)*) => {$(
        #[inline]
        fn $method(self, _: $type) -> Result<Self, Error> {
            Ok(self.with_number($tag))
        }
    )*};
}

impl Serializer for Fingerprint {
    type Ok = Self;
    type Error = Error;
    type SerializeSeq = Unordered;
    type SerializeMap = Unordered;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    serialize_leaves! {
        serialize_bool: bool => 1,
        serialize_i8: i8 => 2,
        serialize_i16: i16 => 3,
        serialize_i32: i32 => 4,
        serialize_i64: i64 => 5,
        serialize_i128: i128 => 6,
        serialize_u8: u8 => 7,
        serialize_u16: u16 => 8,
        serialize_u32: u32 => 9,
        serialize_u64: u64 => 10,
        serialize_u128: u128 => 11,
        serialize_f32: f32 => 12,
        serialize_f64: f64 => 13,
        serialize_char: char => 14,
        serialize_str: &str => STRING,
        serialize_bytes: &[u8] => BYTES,
        serialize_unit_struct: &'static str => UNIT,
    }

    fn is_human_readable(&self) -> bool {
        false
    }

    fn collect_str<T: std::fmt::Display + ?Sized>(self, _: &T) -> Result<Self, Error> {
        Ok(self.with_number(STRING))
    }

    fn serialize_none(self) -> Result<Self, Error> {
        Ok(self.with_number(NONE))
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<Self, Error> {
        Ok(self.with_number(SOME).with_value(value))
    }

    fn serialize_unit(self) -> Result<Self, Error> {
        Ok(self.with_number(UNIT))
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        _: &str,
        value: &T,
    ) -> Result<Self, Error> {
        value.serialize(self)
    }

    fn serialize_unit_variant(self, _: &str, _: u32, name: &str) -> Result<Self, Error> {
        Ok(self.with_variant(name))
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &str,
        _: u32,
        name: &str,
        value: &T,
    ) -> Result<Self, Error> {
        Ok(self.with_variant(name).with_value(value))
    }

    fn serialize_tuple_variant(self, _: &str, _: u32, name: &str, _: usize) -> Result<Self, Error> {
        Ok(self.with_variant(name))
    }

    fn serialize_struct_variant(
        self,
        _: &str,
        _: u32,
        name: &str,
        _: usize,
    ) -> Result<Self, Error> {
        Ok(self.with_variant(name))
    }

    fn serialize_tuple(self, _: usize) -> Result<Self, Error> {
        Ok(self.with_number(TUPLE))
    }

    fn serialize_tuple_struct(self, _: &str, _: usize) -> Result<Self, Error> {
        Ok(self.with_number(TUPLE))
    }

    fn serialize_struct(self, _: &str, _: usize) -> Result<Self, Error> {
        Ok(self.with_number(STRUCT))
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Unordered, Error> {
        Ok(Unordered { start: self.with_number(SEQUENCE), sum: 0, key: Self::EMPTY })
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Unordered, Error> {
        Ok(Unordered { start: self.with_number(MAP), sum: 0, key: Self::EMPTY })
    }
}

macro_rules! impl_ordered {
    ($($trait:ident::$method:ident($($name:ident)?),)*) => {$(
        impl ser::$trait for Fingerprint {
            type Ok = Self;
            type Error = Error;

            #[inline]
            fn $method<T: Serialize + ?Sized>(
                &mut self,
                $($name: &'static str,)?
                value: &T,
            ) -> Result<(), Error> {
                *self = self$(.with_text($name))?.with_value(value);
                Ok(())
            }

            fn end(self) -> Result<Self, Error> {
                Ok(self)
            }
        }
    )*};
}

impl_ordered! {
    SerializeTuple::serialize_element(),
    SerializeTupleStruct::serialize_field(),
    SerializeTupleVariant::serialize_field(),
    SerializeStruct::serialize_field(name),
    SerializeStructVariant::serialize_field(name),
}

/// The elements of a sequence or a map. Their hashes are summed, since each end's hash table has its own order.
pub(crate) struct Unordered {
    start: Fingerprint,
    sum: u64,
    /// Of the map's most recent key.
    key: Fingerprint,
}

impl ser::SerializeSeq for Unordered {
    type Ok = Fingerprint;
    type Error = Error;

    #[inline]
    fn serialize_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        self.sum = self.sum.wrapping_add(self.key.with_value(value).0);
        Ok(())
    }

    fn end(self) -> Result<Fingerprint, Error> {
        Ok(self.start.with_number(self.sum))
    }
}

impl ser::SerializeMap for Unordered {
    type Ok = Fingerprint;
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), Error> {
        self.key = Fingerprint::of_value(key);
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        ser::SerializeSeq::serialize_element(self, value)
    }

    fn end(self) -> Result<Fingerprint, Error> {
        ser::SerializeSeq::end(self)
    }
}
