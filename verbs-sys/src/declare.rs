//! Macros that declare C items.
//!
//! Each also lists what it declared, as C expressions with the values that Rust gives them. The
//! probe test has a C compiler evaluate those, so nothing can be bound and left unchecked.

/// The C spelling of a type: the one given, or else `struct NAME`.
macro_rules! c_name {
    ($name:ident) => {
        concat!("struct ", stringify!($name))
    };
    ($name:ident $c:literal) => {
        $c
    };
}

/// Declares structs and unions. All bytes zero must be a valid value of every field.
macro_rules! c_types {
    ($(
        $(#[$meta:meta])*
        $kind:ident $name:ident $(= $c:literal)? { $($field:ident: $ty:ty,)* }
    )*) => {
        $(
            #[doc = concat!("`", c_name!($name $($c)?), "`.")]
            #[repr(C)]
            #[derive(Clone, Copy)]
            #[allow(missing_docs)]
            $(#[$meta])*
            pub $kind $name { $(pub $field: $ty,)* }

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    // SAFETY: the fields are integers, raw pointers and optional function
                    // pointers, or aggregates of those.
                    unsafe { std::mem::zeroed() }
                }
            }

            c_debug!($kind $name $($field)*);
        )*

        #[cfg(test)]
        pub(crate) fn facts(facts: &mut crate::probe::Facts) {
            $(
                let c = c_name!($name $($c)?);
                facts.layout(c, size_of::<$name>(), align_of::<$name>());
                $(facts.field(
                    c,
                    stringify!($field),
                    std::mem::offset_of!($name, $field),
                    size_of::<$ty>(),
                );)*
            )*
        }
    };
}

/// Implements `Debug`. Nothing says which member of a union is valid, so none is shown.
macro_rules! c_debug {
    (struct $name:ident $($field:ident)*) => {
        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name))$(.field(stringify!($field), &self.$field))*.finish()
            }
        }
    };
    (union $name:ident $($field:ident)*) => {
        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    };
}

/// Declares groups of constants, each group with its description and type.
macro_rules! c_constants {
    ($($doc:literal: $ty:ty { $($name:ident = $value:expr,)* })*) => {
        $($(#[doc = $doc] pub const $name: $ty = $value;)*)*

        #[cfg(test)]
        pub(crate) fn facts(facts: &mut crate::probe::Facts) {
            $($(facts.value(stringify!($name), $name as i64);)*)*
        }
    };
}

/// Declares the function table: the exports of each library, then those that may be missing.
macro_rules! c_functions {
    (
        verbs { $(fn $v:ident($($va:ident: $vt:ty),*) $(-> $vr:ty)?;)* }
        newer_verbs { $(fn $n:ident($($na:ident: $nt:ty),*) $(-> $nr:ty)?;)* }
        cm { $(fn $c:ident($($ca:ident: $ct:ty),*) $(-> $cr:ty)?;)* }
    ) => {
        /// The exported functions of both libraries. Those newer than rdma-core 28 are optional.
        ///
        /// `ibv_query_port` fills its result only up to `flags`: pass it a zeroed one.
        /// `_ibv_query_gid_ex` takes `size_of::<ibv_gid_entry>()` as its last argument.
        #[derive(Clone, Copy, Debug)]
        #[allow(missing_docs)]
        pub struct Api {
            $(pub $v: unsafe extern "C" fn($($va: $vt),*) $(-> $vr)?,)*
            $(pub $n: Option<unsafe extern "C" fn($($na: $nt),*) $(-> $nr)?>,)*
            $(pub $c: unsafe extern "C" fn($($ca: $ct),*) $(-> $cr)?,)*
        }

        impl Api {
            pub(crate) fn resolve(verbs: &Loaded, cm: &Loaded) -> Result<Self, LoadError> {
                // SAFETY: each field has the type of the C function of its name, which the probe
                // test checks against the headers.
                unsafe {
                    Ok(Self {
                        $($v: verbs.function(stringify!($v))?,)*
                        $($n: verbs.function(stringify!($n)).ok(),)*
                        $($c: cm.function(stringify!($c))?,)*
                    })
                }
            }
        }

        #[cfg(test)]
        pub(crate) fn facts(facts: &mut crate::probe::Facts) {
            $(facts.function(stringify!($v), &[$(stringify!($vt)),*], stringify!($($vr)?));)*
            $(facts.function(stringify!($n), &[$(stringify!($nt)),*], stringify!($($nr)?));)*
            $(facts.function(stringify!($c), &[$(stringify!($ct)),*], stringify!($($cr)?));)*
        }
    };
}
