//! Macros that declare C items.
//!
//! In tests, each macro also emits `add_checks`, which lists C expressions with the values that the
//! Rust declarations imply. `probe.rs` has a C compiler evaluate them. So every binding is checked
//! against the headers.

/// The C spelling of a type: the one given, or else `struct NAME`.
macro_rules! c_name {
    ($name:ident) => {
        concat!("struct ", stringify!($name))
    };
    ($name:ident $c_type:literal) => {
        $c_type
    };
}

/// Declares structs and unions. All bytes zero must be a valid value of every field.
macro_rules! c_types {
    ($(
        $(#[$meta:meta])*
        $kind:ident $name:ident $(= $c_type:literal)? { $($field:ident: $ty:ty,)* }
    )*) => {
        $(
            #[doc = concat!("`", c_name!($name $($c_type)?), "`.")]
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
        pub(crate) fn add_checks(checks: &mut crate::probe::AbiChecks) {
            $(
                let c_type = c_name!($name $($c_type)?);
                checks.layout(c_type, size_of::<$name>(), align_of::<$name>());
                $(checks.field(
                    c_type,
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
        pub(crate) fn add_checks(checks: &mut crate::probe::AbiChecks) {
            $($(checks.value(stringify!($name), $name as i64);)*)*
        }
    };
}

/// Declares the function table: the exports of each library, then those that may be missing.
macro_rules! c_functions {
    (
        verbs {
            $(fn $verb:ident($($verb_arg:ident: $verb_type:ty),*) $(-> $verb_result:ty)?;)*
        }
        newer_verbs {
            $(fn $newer:ident($($newer_arg:ident: $newer_type:ty),*) $(-> $newer_result:ty)?;)*
        }
        cm {
            $(fn $cm_fn:ident($($cm_arg:ident: $cm_type:ty),*) $(-> $cm_result:ty)?;)*
        }
    ) => {
        /// The exported functions of both libraries. Those newer than rdma-core 28 are optional.
        ///
        /// `ibv_query_port` fills its result only up to `flags`: pass it a zeroed one.
        /// `_ibv_query_gid_ex` takes `size_of::<ibv_gid_entry>()` as its last argument.
        #[derive(Clone, Copy, Debug)]
        #[allow(missing_docs)]
        pub struct Api {
            $(pub $verb: unsafe extern "C" fn($($verb_arg: $verb_type),*) $(-> $verb_result)?,)*
            $(pub $newer:
                Option<unsafe extern "C" fn($($newer_arg: $newer_type),*) $(-> $newer_result)?>,)*
            $(pub $cm_fn: unsafe extern "C" fn($($cm_arg: $cm_type),*) $(-> $cm_result)?,)*
        }

        impl Api {
            pub(crate) fn resolve(
                verbs: &LoadedLibrary,
                cm: &LoadedLibrary,
            ) -> Result<Self, LoadError> {
                // SAFETY: each field has the type of the C function of its name, which the probe
                // test checks against the headers.
                unsafe {
                    Ok(Self {
                        $($verb: verbs.function(stringify!($verb))?,)*
                        $($newer: verbs.function(stringify!($newer)).ok(),)*
                        $($cm_fn: cm.function(stringify!($cm_fn))?,)*
                    })
                }
            }
        }

        #[cfg(test)]
        pub(crate) fn add_checks(checks: &mut crate::probe::AbiChecks) {
            $(
                let arguments = [$(stringify!($verb_type)),*];
                checks.function(stringify!($verb), &arguments, stringify!($($verb_result)?));
            )*
            $(
                let arguments = [$(stringify!($newer_type)),*];
                checks.function(stringify!($newer), &arguments, stringify!($($newer_result)?));
            )*
            $(
                let arguments = [$(stringify!($cm_type)),*];
                checks.function(stringify!($cm_fn), &arguments, stringify!($($cm_result)?));
            )*
        }
    };
}
