//! Not an API: this library exists so that the repository's benchmarks can measure the same bare slot
//! ring as `ringway bench` does. Anything in it may change in any release.
#![doc(hidden)]

pub mod floor;
