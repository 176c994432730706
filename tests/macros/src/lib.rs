//! The `#[scenario]` attribute, which `ringway-tests` exports.
//!
//! Invariant: `targets::TARGETS` is the only list of targets, and there is no list of scenarios.

mod targets;

use proc_macro::TokenStream;
use quote::{format_ident, quote};
use syn::ItemFn;

use crate::targets::Target;

/// Makes a test `SCENARIO::TARGET` of a `fn SCENARIO(t: &Target)`, for each target.
///
/// | Group | Its targets |
/// |---|---|
/// | `sockets` | `shm`, `tcp` |
/// | `tls` | `tls`: TCP under TLS, with a certificate at each end. It is not in `sockets`, whose peers may be raw sockets |
/// | `device` | `device_write`, `device_send`: a real device in each RDMA mode, ignored unless asked for |
/// | `model` | `roce_write`, `roce_send`, `ib_write`, `ib_send`, `e810_write`, `e810_send`: each profile of the card model in each mode |
/// | `rdma` | `device` and `model` |
/// | `write_ring` | Those of `rdma` that end in `_write` |
///
/// With no arguments, a scenario runs on all of them.
///
/// | Argument | Effect |
/// |---|---|
/// | `on(shm, model), because = "..."` | Only these targets and groups. The reason is required. |
/// | `fewer_cards` | Each profile in one mode only: `roce_write`, `ib_send`, `e810_send`. For behaviour that the make of card hardly affects. |
/// | `one_device_mode` | No `device_send`. For behaviour that the mode hardly affects: the device is usually emulated, and slow. |
/// | `also_ipv6` | Adds `tcp6`, which is TCP on IPv6 loopback. |
#[proc_macro_attribute]
pub fn scenario(arguments: TokenStream, function: TokenStream) -> TokenStream {
    let function = syn::parse_macro_input!(function as ItemFn);
    let name = &function.sig.ident;
    let tests = match targets::select(arguments.into()) {
        Ok(targets) => targets.into_iter().map(|target| test_function(name, target)).collect(),
        Err(error) => error.into_compile_error(),
    };
    quote!(#function mod #name { #tests }).into()
}

fn test_function(scenario: &syn::Ident, target: &Target) -> proc_macro2::TokenStream {
    let test = format_ident!("{}", target.name);
    let kind: proc_macro2::TokenStream = target.kind.parse().expect("an expression");
    let ignore = if target.is_in("device") {
        quote!(#[ignore = "needs an RDMA device: run scripts/test"])
    } else {
        quote!()
    };
    quote! {
        #[test]
        #ignore
        fn #test() {
            use ::ringway_tests::macro_support::*;
            run(#kind, concat!(module_path!(), "::", stringify!(#test)), super::#scenario);
        }
    }
}
