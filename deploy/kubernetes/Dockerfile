# From the root of the checkout: docker build -f deploy/kubernetes/Dockerfile .
FROM rust:1.95-bookworm AS build
COPY . /source
RUN cargo install --locked --path /source --root /built

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates \
  && rm -rf /var/lib/apt/lists
COPY --from=build /built/bin/gpumart /usr/local/bin/
USER 1000
