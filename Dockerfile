# docker build --tag hooklatch:0.1.0 .
# Both stages are the same Debian, as the binary links its glibc, OpenSSL and zlib.
FROM rust:1.94-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo build --release --locked -p hooklatch && cp target/release/hooklatch /hooklatch

# Not an image without a shell: the chart's `helm test` runs bash in it.
FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libssl3 zlib1g \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /hooklatch /usr/local/bin/
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
ENV HOOKLATCH_CONFIG=/etc/hooklatch/hooklatch.toml
ENTRYPOINT ["hooklatch"]
