//! Compiles the kernel program with clang. Rust's own BPF target would need a nightly toolchain.

use std::{env, path::Path, process::Command};

fn main() {
    println!("cargo::rerun-if-changed=bpf");
    println!("cargo::rerun-if-env-changed=CLANG");
    let variable = |name| env::var(name).expect("cargo sets this variable");
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".into());
    let target = if variable("CARGO_CFG_TARGET_ENDIAN") == "big" { "bpfeb" } else { "bpfel" };
    // Debian keeps <asm/types.h> in a directory that clang searches only for native targets.
    let native_headers = format!("/usr/include/{}-linux-gnu", variable("CARGO_CFG_TARGET_ARCH"));

    let status = Command::new(&clang)
        .args(["-target", target, "-mcpu=v3", "-O2", "-g", "-Wall", "-Wextra", "-Werror"])
        .args(["-idirafter", &native_headers, "-c", "bpf/filter.c", "-o"])
        .arg(Path::new(&variable("OUT_DIR")).join("filter.o"))
        .status();
    match status {
        Ok(status) if status.success() => {}
        Ok(_) => {
            panic!("{clang} could not compile bpf/filter.c; it needs libbpf's headers (libbpf-dev)")
        }
        Err(error) => panic!("cannot run {clang}: {error}; install clang, or name it in CLANG"),
    }
}
