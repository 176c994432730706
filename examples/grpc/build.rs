//! Generates tonic's client and server. The service is described here, so no protoc is needed; code
//! that is generated from a `.proto` file runs over Ringway in just the same way.

use tonic_build::manual::{Builder, Method, Service};

fn main() {
    let method = |name, route| {
        Method::builder()
            .name(name)
            .route_name(route)
            .input_type("crate::Text")
            .output_type("crate::Text")
            .codec_path("tonic_prost::ProstCodec")
    };
    let service = Service::builder()
        .name("Words")
        .package("example")
        .method(method("shout", "Shout").build())
        .method(method("split", "Split").server_streaming().build())
        .method(method("join", "Join").client_streaming().build())
        .method(method("shout_each", "ShoutEach").client_streaming().server_streaming().build());
    Builder::new().compile(&[service.build()]);
}
