# Each target installs what it lacks. Sandboxes need root, so some steps use sudo.

SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
VENV := $(TARGET)/venv
KUBERNETES := $(or $(SANDGATE_KUBERNETES),$(TARGET)/kubernetes)
XTERM := $(TARGET)/xterm
APPS := $(TARGET)/apps
AGENTS := $(TARGET)/agents
MACHINES := $(TARGET)/machines
PREFIX := /usr/local
export PATH := $(HOME)/.cargo/bin:$(PATH):/usr/sbin:/sbin

BUILD_PACKAGES := build-essential ca-certificates clang cmake libbpf-dev
RUN_PACKAGES := curl e2fsprogs nftables novnc runc:/usr/bin/runc
TEST_PACKAGES := bind9-dnsutils bpftool conntrack iproute2 iptables python3 python3-venv util-linux \
	dropbear-bin openssh-client tinyproxy-bin
# The clients that must trust our CA. A sandbox sees only /usr, so they have to be the system's own.
CLIENT_PACKAGES := cargo:/usr/bin/cargo chromium default-jdk-headless:/usr/bin/javac gh git git-lfs \
	golang-go libnss3-tools npm:/usr/bin/npm openssl python3-pip
# The servers and clients of the secrets for SSH and PostgreSQL.
LOGIN_PACKAGES := openssh-server postgresql python3-psycopg
DESKTOP_PACKAGES := tigervnc-standalone-server websockify xterm
IMAGE_PACKAGES := bubblewrap busybox-static docker.io:/usr/sbin/dockerd docker-compose \
	docker-registry musl-tools runsc sudo zstd
BENCH_PACKAGES := dnsmasq-base dnsperf haproxy iperf3 mitmproxy nghttp2-client nginx pgbouncer wrk
# The Debian releases that `make test-machines` boots.
RELEASES := bookworm trixie
# What `make test-apps` runs behind the gateway.
PYTHON_APPS := django==5.2.20 gradio==6.34.0 jupyterlab==4.7.0 streamlit==1.69.0
NODE_APPS := next@16.5.3 react@19.3.1 react-dom@19.3.1
# What it runs under `sandgate run`.
CODING_AGENTS := @anthropic-ai/claude-code@2.1.358 @google/gemini-cli@0.72.0 @openai/codex@0.177.4
# From conda-forge.
KUBERNETES_PACKAGES := kubernetes-server=1.34.3 kubernetes-node=1.34.3 kubernetes-client=1.34.3 \
	kubernetes-helm=4.2.0 etcd=3.4.16 cni-plugins=1.3.0

# Runs a command as root in the lab's namespaces, against the binary of cargo profile $(1).
lab = $(SUDO) env PATH="$(PATH)" PYTHONDONTWRITEBYTECODE=1 PYTHONPATH="$(CURDIR)/tests:$(CURDIR)/bench" \
	SANDGATE_KUBERNETES="$(KUBERNETES)" SANDGATE_MACHINES="$(MACHINES)" \
	SANDGATE="$(TARGET)/$(1)/sandgate" "$(VENV)/bin/python" -m harness.lab
pytest = $(call lab,debug) "$(VENV)/bin/pytest" -q tests
USUAL := 'not slow and not kubernetes and not apps and not machines'

.PHONY: run install quick build package test test-apps test-kubernetes test-machines test-one-machine e2e debug lint bench fuzz \
	toolchain python kubernetes

run: quick
	@test -d "$(XTERM)/node_modules" || npm install --silent --prefix "$(XTERM)" \
		@xterm/xterm@6.0.0 @xterm/addon-fit@0.11.0 || echo "Without npm, the console has no terminal." >&2
	$(SUDO) env NODE_PATH="$(XTERM)/node_modules" "$(TARGET)/quick/sandgate" serve $(ARGS)

install: quick
	$(SUDO) install -D "$(TARGET)/quick/sandgate" "$(PREFIX)/bin/sandgate"

quick: toolchain
	@.ci/install $(RUN_PACKAGES)
	cargo build --locked --profile quick --package sandgate

build: toolchain
	cargo build --locked --release --package sandgate

package: build
	control/deploy/debian/build "$(TARGET)/release/sandgate" "$(TARGET)"

# The slow test only waits, so the other suites run while it does.
test: debug
	$(pytest) -m slow & slow=$$!; \
	cargo test --locked --workspace --all-targets $(if $(SUDO),--config 'target."cfg(all())".runner="sudo"'); rust=$$?; \
	$(pytest) -m $(USUAL); quick=$$?; \
	echo "Waiting for the test of ten silent minutes."; \
	wait $$slow && test $$rust$$quick = 00

# A sandbox sees only /usr, so the apps' environment is made from the system's Python.
test-apps: debug
	@printf 'v20.9\n%s\n' "$$(node --version)" | sort -CV || \
		{ echo "Next.js needs Node.js 20.9 or later, installed under /usr" >&2; exit 1; }
	@test -e "$(TARGET)/code-server/bin/code-server" || .ci/conda "$(TARGET)/code-server" code-server=4.114.0
	@test "$$(cat "$(APPS)/installed" 2>/dev/null)" = "$(PYTHON_APPS) $(NODE_APPS)" || { \
		/usr/bin/python3 -m venv "$(APPS)" && "$(APPS)/bin/pip" install --quiet $(PYTHON_APPS) && \
		npm install --silent --prefix "$(APPS)" $(NODE_APPS) && \
		echo "$(PYTHON_APPS) $(NODE_APPS)" >"$(APPS)/installed"; }
	@test "$$(cat "$(AGENTS)/installed" 2>/dev/null)" = "$(CODING_AGENTS)" || { \
		npm install --silent --global --prefix "$(AGENTS)" $(CODING_AGENTS) && \
		echo "$(CODING_AGENTS)" >"$(AGENTS)/installed"; }
	$(pytest) -m apps $(ARGS)

test-kubernetes: toolchain python kubernetes
	cargo build --locked --workspace --all-targets
	$(pytest) -m kubernetes $(ARGS)

test-machines: debug kubernetes $(MACHINES)/qemu $(RELEASES:%=$(MACHINES)/%/disk)
	$(pytest) -m machines $(ARGS)

# The part of those that CI runs.
test-one-machine: debug $(MACHINES)/qemu $(MACHINES)/bookworm/disk
	$(pytest) -m 'machines and short' -k bookworm $(ARGS)

$(MACHINES)/qemu:
	.ci/qemu "$@.new" && mv "$@.new" "$@"

$(MACHINES)/%/disk: .ci/machine
	@.ci/install mmdebstrap $(TEST_PACKAGES)
	@mkdir -p "$(MACHINES)"
	$(SUDO) env PATH="$(PATH)" .ci/machine $* "$(@D)"

e2e: debug
	$(pytest) -m $(USUAL) $(ARGS)

debug: toolchain python
	@.ci/install $(RUN_PACKAGES) $(CLIENT_PACKAGES) $(LOGIN_PACKAGES) $(DESKTOP_PACKAGES) $(IMAGE_PACKAGES)
	@cmp -s tests/package-lock.json tests/node_modules/installed || { \
		npm ci --silent --prefix tests && cp tests/package-lock.json tests/node_modules/installed; }
	cargo build --locked --workspace --all-targets

lint: toolchain python
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --features sandgate-fuzz/targets -- --deny warnings
	"$(VENV)/bin/ruff" check
	"$(VENV)/bin/ruff" format --check tests bench docs/examples
	"$(VENV)/bin/mypy" --strict --python-version 3.11 tests/harness/lab bench/benchmarks

bench: build python kubernetes
	@.ci/install $(RUN_PACKAGES) $(IMAGE_PACKAGES) $(LOGIN_PACKAGES) $(BENCH_PACKAGES)
	cargo build --locked --release --package sandgate-policies --example decide
	$(call lab,release) "$(VENV)/bin/python" -m benchmarks --json "$(TARGET)/bench.json" $(ARGS)

fuzz: toolchain
	tests/fuzz/run $(ARGS)

toolchain:
	@.ci/install $(BUILD_PACKAGES)
	@command -v cargo >/dev/null || { .ci/install rustup && rustup default stable; } || true
	@printf '1.95\n%s\n' "$$(cargo --version | cut -d ' ' -f 2)" | sort -CV || \
		{ echo "Install Rust 1.95 or later, from https://rustup.rs" >&2; exit 1; }

python:
	@.ci/install $(TEST_PACKAGES)
	@cmp -s tests/requirements.txt "$(VENV)/installed" || { \
		python3 -m venv "$(VENV)" && \
		"$(VENV)/bin/pip" install --quiet --requirement tests/requirements.txt && \
		cp tests/requirements.txt "$(VENV)/installed"; }

kubernetes:
	@.ci/install $(RUN_PACKAGES) $(IMAGE_PACKAGES)
	@test -e "$(KUBERNETES)/bin/kubelet" || .ci/conda "$(KUBERNETES)" $(KUBERNETES_PACKAGES)
