# From the repository's root: docker build -f examples/docker/Dockerfile -t tollgate .

FROM rust:1.100-slim-trixie AS build
RUN apt-get update && apt-get install --yes --no-install-recommends cmake g++ make
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY src src
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo build --release --locked --bin tollgate \
    && install -D target/release/tollgate /image/usr/local/bin/tollgate
# Copy the shared libraries that the binary links, and the CA certificates for HTTPS upstreams.
RUN ldd /image/usr/local/bin/tollgate | grep -o '/[^ ]*' | xargs cp --parents --dereference --target-directory /image \
    && cp --parents /etc/ssl/certs/ca-certificates.crt /image \
    && mkdir /image/etc/tollgate /data

FROM scratch
COPY --from=build /image /
COPY --from=build --chown=65532:65532 /data /var/lib/tollgate
USER 65532:65532
WORKDIR /var/lib/tollgate
ENV PATH=/usr/local/bin \
    TOLLGATE_CONFIG=/etc/tollgate/proxy.toml \
    TOLLGATE_DATA_DIR=/var/lib/tollgate \
    TOLLGATE_LISTEN=0.0.0.0:8080 \
    TOLLGATE_METRICS_LISTEN=0.0.0.0:9880
VOLUME /var/lib/tollgate
EXPOSE 8080 9880
ENTRYPOINT ["tollgate"]
CMD ["run"]
