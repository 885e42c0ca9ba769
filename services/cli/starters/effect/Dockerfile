# BUILD_COMMAND
FROM rust:1-bookworm AS build
COPY_SDK
WORKDIR /effect
COPY Cargo.* ./
COPY src src
RUN cargo build --release

FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /usr/lib/*/libz.so.1 /usr/lib/
COPY --from=build /effect/target/release/custom-effect /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/custom-effect"]
