//! The targets, and which of them the arguments of `#[scenario]` select.
//!
//! Invariant: a selection is never empty, so no scenario silently runs nowhere.

use proc_macro2::{Span, TokenStream};
use syn::parse::Parser;
use syn::{Error, LitStr};

/// One place where scenarios run.
pub(crate) struct Target {
    /// The last part of the test's name.
    pub(crate) name: &'static str,
    /// A `TargetKind`, as an expression in the names of `ringway_tests::macro_support`.
    pub(crate) kind: &'static str,
    groups: &'static [&'static str],
}

impl Target {
    const fn new(name: &'static str, kind: &'static str, groups: &'static [&'static str]) -> Self {
        Self { name, kind, groups }
    }

    /// Whether `name` is this target's, or that of one of its groups.
    pub(crate) fn is_in(&self, name: &str) -> bool {
        self.name == name || self.groups.contains(&name)
    }
}

static TARGETS: &[Target] = &[
    Target::new("shm", "Shm", &["sockets"]),
    Target::new("tcp", "Tcp", &["sockets"]),
    Target::new("tcp6", "Tcp6", &["sockets"]),
    Target::new("tls", "Tls", &[]),
    Target::new("device_write", "Device(WriteRing)", &["rdma", "device", "write_ring"]),
    Target::new("device_send", "Device(SendReceive)", &["rdma", "device"]),
    Target::new("roce_write", "Model(ROCE, WriteRing, Own)", &["rdma", "model", "write_ring"]),
    Target::new("roce_send", "Model(ROCE, SendReceive, Own)", &["rdma", "model"]),
    Target::new(
        "ib_write",
        "Model(INFINIBAND, WriteRing, Shared)",
        &["rdma", "model", "write_ring"],
    ),
    Target::new("ib_send", "Model(INFINIBAND, SendReceive, Shared)", &["rdma", "model"]),
    Target::new("e810_write", "Model(E810, WriteRing, Own)", &["rdma", "model", "write_ring"]),
    Target::new("e810_send", "Model(E810, SendReceive, Own)", &["rdma", "model"]),
];

/// The targets that the arguments of `#[scenario]` ask for.
pub(crate) fn select(arguments: TokenStream) -> syn::Result<Vec<&'static Target>> {
    let mut wanted = Vec::new();
    let mut left_out = vec!["tcp6"];
    let mut has_reason = false;
    let parser = syn::meta::parser(|argument| {
        if argument.path.is_ident("on") {
            argument.parse_nested_meta(|item| {
                let name = item.path.require_ident()?.to_string();
                if !TARGETS.iter().any(|target| target.is_in(&name)) {
                    return Err(item.error("no target or group has this name"));
                }
                wanted.push(name);
                Ok(())
            })?;
        } else if argument.path.is_ident("because") {
            has_reason = !argument.value()?.parse::<LitStr>()?.value().is_empty();
        } else if argument.path.is_ident("fewer_cards") {
            left_out.extend(["roce_send", "ib_write", "e810_write"]);
        } else if argument.path.is_ident("one_device_mode") {
            left_out.push("device_send");
        } else if argument.path.is_ident("also_ipv6") {
            left_out.retain(|&name| name != "tcp6");
        } else {
            let known = "`on`, `because`, `fewer_cards`, `one_device_mode` or `also_ipv6`";
            return Err(argument.error(format!("expected {known}")));
        }
        Ok(())
    });
    parser.parse2(arguments)?;

    let is_narrowed = !wanted.is_empty();
    if is_narrowed != has_reason {
        return Err(Error::new(Span::call_site(), "`on(...)` and `because = \"...\"` go together"));
    }
    let selected: Vec<_> = TARGETS
        .iter()
        .filter(|target| !is_narrowed || wanted.iter().any(|name| target.is_in(name)))
        .filter(|target| !left_out.contains(&target.name))
        .collect();
    if selected.is_empty() {
        return Err(Error::new(Span::call_site(), "these arguments leave no target"));
    }
    Ok(selected)
}

#[cfg(test)]
mod tests {
    /// The names of the selected targets, or the error.
    fn select(arguments: &str) -> String {
        match super::select(arguments.parse().unwrap()) {
            Ok(targets) => Vec::from_iter(targets.iter().map(|target| target.name)).join(" "),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn a_scenario_runs_everywhere_unless_it_is_narrowed() {
        assert_eq!(
            select(""),
            "shm tcp tls device_write device_send roce_write roce_send ib_write ib_send \
             e810_write e810_send"
        );
        assert_eq!(
            select("fewer_cards, one_device_mode, also_ipv6"),
            "shm tcp tcp6 tls device_write roce_write ib_send e810_send"
        );
        assert_eq!(select(r#"on(tcp, device), because = "x""#), "tcp device_write device_send");
    }

    #[test]
    fn wrong_arguments_do_not_compile() {
        for (arguments, words) in [
            ("on(shm)", "go together"),
            (r#"on(shm), because = """#, "go together"),
            (r#"because = "x""#, "go together"),
            (r#"on(udp), because = "x""#, "no target or group"),
            (r#"on(ib_write), fewer_cards, because = "x""#, "leave no target"),
            ("shm", "expected `on`"),
        ] {
            assert!(select(arguments).contains(words), "{arguments}: {}", select(arguments));
        }
    }
}
