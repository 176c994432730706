//! The shared scenarios on a real device, whose IP address is in `RINGWAY_TEST_RDMA`.
//!
//! This is a binary of its own because a process uses either the libraries or the model.

#[macro_use]
mod common;

fn device() -> std::net::IpAddr {
    let address = std::env::var("RINGWAY_TEST_RDMA").expect("RINGWAY_TEST_RDMA is set");
    address.parse().expect("RINGWAY_TEST_RDMA is an IP address")
}

macro_rules! on_the_device {
    ($($scenario:ident)*) => {$(
        #[test]
        #[ignore = "needs an RDMA device: run scripts/test"]
        fn $scenario() {
            common::scenarios::$scenario(device());
        }
    )*};
}

for_each_scenario!(on_the_device);
