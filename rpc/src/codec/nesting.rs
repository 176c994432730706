//! A bound on how deep a body may nest. Decoding a recursive type recurses, so without one a few
//! kilobytes from a peer would overflow the stack and end the process.

use std::cell::Cell;
use std::fmt;

use serde::de::{
    DeserializeSeed, Deserializer, EnumAccess, Error, MapAccess, SeqAccess, VariantAccess, Visitor,
};

/// Each field, element, variant and `Some` is one level. Decoding 256 levels takes a small part of a
/// thread's stack.
pub(crate) const MAX_DEPTH: u32 = 256;

/// Wraps a deserializer, and every visitor, seed and accessor that decoding passes on, to count the
/// depth of nesting.
pub(crate) struct DepthLimited<'a, T> {
    inner: T,
    depth: u32,
    /// Set when `MAX_DEPTH` is exceeded, since postcard drops the text of a custom error.
    is_too_deep: &'a Cell<bool>,
}

impl<'a, T> DepthLimited<'a, T> {
    pub(crate) fn new(inner: T, is_too_deep: &'a Cell<bool>) -> Self {
        Self { inner, depth: 0, is_too_deep }
    }

    /// Wraps `inner` at the same depth.
    #[inline]
    fn wrap<U>(&self, inner: U) -> DepthLimited<'a, U> {
        DepthLimited { inner, depth: self.depth, is_too_deep: self.is_too_deep }
    }

    /// Wraps `inner` one level deeper, or fails at `MAX_DEPTH`.
    #[inline]
    fn wrap_deeper<'de, D: Deserializer<'de>>(
        &self,
        inner: D,
    ) -> Result<DepthLimited<'a, D>, D::Error> {
        if self.depth == MAX_DEPTH {
            self.is_too_deep.set(true);
            return Err(D::Error::custom("too deep"));
        }
        Ok(DepthLimited { inner, depth: self.depth + 1, is_too_deep: self.is_too_deep })
    }
}

macro_rules! forward_with_wrapped_visitor {
    ($($method:ident($($argument:ident: $type:ty),*))*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(
            self,
            $($argument: $type,)*
            visitor: V,
        ) -> Result<V::Value, Self::Error> {
            let visitor = self.wrap(visitor);
            self.inner.$method($($argument,)* visitor)
        }
    )*};
}

type Names = &'static [&'static str];

impl<'de, D: Deserializer<'de>> Deserializer<'de> for DepthLimited<'_, D> {
    type Error = D::Error;

    forward_with_wrapped_visitor! {
        deserialize_any() deserialize_ignored_any() deserialize_identifier() deserialize_bool()
        deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64() deserialize_i128()
        deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64() deserialize_u128()
        deserialize_f32() deserialize_f64() deserialize_char() deserialize_str() deserialize_string()
        deserialize_bytes() deserialize_byte_buf() deserialize_option() deserialize_unit()
        deserialize_seq() deserialize_map() deserialize_tuple(len: usize)
        deserialize_unit_struct(name: &'static str)
        deserialize_newtype_struct(name: &'static str)
        deserialize_tuple_struct(name: &'static str, len: usize)
        deserialize_struct(name: &'static str, fields: Names)
        deserialize_enum(name: &'static str, variants: Names)
    }

    fn is_human_readable(&self) -> bool {
        self.inner.is_human_readable()
    }
}

macro_rules! forward_scalar_visits {
    ($($method:ident($($type:ty)?))*) => {$(
        forward_scalar_visits!(@one $method $(value: $type)?);
    )*};
    (@one $method:ident $($value:ident: $type:ty)?) => {
        #[inline]
        fn $method<E: Error>(self, $($value: $type)?) -> Result<V::Value, E> {
            self.inner.$method($($value)?)
        }
    };
}

macro_rules! forward_compound_visits {
    ($($method:ident($access:ident))*) => {$(
        #[inline]
        fn $method<A: $access<'de>>(self, access: A) -> Result<V::Value, A::Error> {
            let access = self.wrap(access);
            self.inner.$method(access)
        }
    )*};
}

impl<'de, V: Visitor<'de>> Visitor<'de> for DepthLimited<'_, V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.expecting(f)
    }

    forward_scalar_visits! {
        visit_bool(bool) visit_char(char) visit_f32(f32) visit_f64(f64) visit_none() visit_unit()
        visit_i8(i8) visit_i16(i16) visit_i32(i32) visit_i64(i64) visit_i128(i128)
        visit_u8(u8) visit_u16(u16) visit_u32(u32) visit_u64(u64) visit_u128(u128)
        visit_str(&str) visit_borrowed_str(&'de str) visit_string(String)
        visit_bytes(&[u8]) visit_borrowed_bytes(&'de [u8]) visit_byte_buf(Vec<u8>)
    }

    forward_compound_visits! { visit_seq(SeqAccess) visit_map(MapAccess) visit_enum(EnumAccess) }

    #[inline]
    fn visit_some<D: Deserializer<'de>>(self, inside: D) -> Result<V::Value, D::Error> {
        let inside = self.wrap_deeper(inside)?;
        self.inner.visit_some(inside)
    }

    #[inline]
    fn visit_newtype_struct<D: Deserializer<'de>>(self, inside: D) -> Result<V::Value, D::Error> {
        let inside = self.wrap_deeper(inside)?;
        self.inner.visit_newtype_struct(inside)
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for DepthLimited<'_, S> {
    type Value = S::Value;

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, inside: D) -> Result<S::Value, D::Error> {
        let inside = self.wrap_deeper(inside)?;
        self.inner.deserialize(inside)
    }
}

macro_rules! forward_with_wrapped_seed {
    ($method:ident -> $value:ty) => {
        #[inline]
        fn $method<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<$value, A::Error> {
            let seed = self.wrap(seed);
            self.inner.$method(seed)
        }
    };
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for DepthLimited<'_, A> {
    type Error = A::Error;

    forward_with_wrapped_seed!(next_element_seed -> Option<S::Value>);

    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint()
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for DepthLimited<'_, A> {
    type Error = A::Error;

    forward_with_wrapped_seed!(next_key_seed -> Option<S::Value>);
    forward_with_wrapped_seed!(next_value_seed -> S::Value);

    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint()
    }
}

impl<'a, 'de, A: EnumAccess<'de>> EnumAccess<'de> for DepthLimited<'a, A> {
    type Error = A::Error;
    type Variant = DepthLimited<'a, A::Variant>;

    #[inline]
    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Self::Variant), A::Error> {
        let level = self.wrap(());
        self.inner.variant_seed(seed).map(|(name, variant)| (name, level.wrap(variant)))
    }
}

impl<'de, A: VariantAccess<'de>> VariantAccess<'de> for DepthLimited<'_, A> {
    type Error = A::Error;

    #[inline]
    fn unit_variant(self) -> Result<(), A::Error> {
        self.inner.unit_variant()
    }

    #[inline]
    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, A::Error> {
        let seed = self.wrap(seed);
        self.inner.newtype_variant_seed(seed)
    }

    forward_with_wrapped_visitor! { tuple_variant(len: usize) struct_variant(fields: Names) }
}
