FROM rust:1.100-bookworm AS build
WORKDIR /src
COPY . .
RUN ci/install build && cargo build --locked --release -p rnic && mv "$(ci/deb/build)" /rnic.deb

FROM debian:bookworm-slim
COPY --from=build /rnic.deb /tmp
RUN apt-get update && apt-get install -y --no-install-recommends /tmp/rnic.deb rdmacm-utils \
    && rm -r /tmp/rnic.deb /var/lib/apt/lists/*
