# Build from the top of the repository:
#   docker build --file control/deploy/Dockerfile --tag sandgate .

ARG RUST=rust:1.95-bookworm
ARG BASE=debian:bookworm-slim
# An image that has /sandgate already, to be used instead of compiling.
ARG BINARY=build

FROM ${RUST} AS build
WORKDIR /source
COPY .ci/install .ci/
RUN .ci/install clang cmake libbpf-dev
COPY . .
RUN cargo build --locked --release --package sandgate && cp target/release/sandgate /sandgate

FROM ${BINARY} AS binary

FROM ${BASE}
COPY .ci/install /tmp/install
RUN /tmp/install ca-certificates e2fsprogs iptables nftables runc && rm -rf /tmp/install /var/lib/apt/lists/*
COPY --from=binary /sandgate /usr/local/bin/sandgate
# With this, SIGHUP is refused: the new process would end with the container.
ENV SANDGATE_CONTAINER=1
ENTRYPOINT ["/usr/local/bin/sandgate"]
CMD ["serve"]
