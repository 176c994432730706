//! One address for every back end, secrets, identities and health checks.
