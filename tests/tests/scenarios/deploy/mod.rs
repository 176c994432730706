//! One address for every back end, secrets, identities and health checks.

mod auto;
mod identity;
mod interrupted_accept;
mod long_data;
mod namespaces;
mod ping;
mod secret;
mod support;
