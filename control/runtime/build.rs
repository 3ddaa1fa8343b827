//! Builds execd as a static binary, to be carried inside ours. It must run in any image, whatever
//! C library that has, so it gets a cargo run of its own with `crt-static`.

use std::{
    env,
    fs::{self, File},
    path::PathBuf,
    process::Command,
};

fn main() {
    for input in ["../execd/src", "../execd/Cargo.toml", "../../Cargo.toml", "../../Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let variable = |name| env::var(name).expect("cargo sets this variable");
    let (target, out) = (variable("TARGET"), PathBuf::from(variable("OUT_DIR")));
    // OUT_DIR is TARGET/PROFILE/build/PACKAGE/out. The tests get the execd that is shipped.
    let is_quick = out.ancestors().nth(3).is_some_and(|dir| dir.ends_with("quick"));
    let profile = if is_quick { "execd-quick" } else { "execd" };
    // One directory beside cargo's own, so that debug, release and lint builds share the work.
    let target_dir = out.ancestors().nth(4).unwrap_or(&out).join("static-execd");

    let status = Command::new(variable("CARGO"))
        .args(["build", "--locked", "--package", "sandgate-execd", "--profile", profile])
        .args(["--target", &target, "--target-dir"])
        .arg(&target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cargo can be run");
    assert!(status.success(), "the static build of execd failed");
    // Compressed, since every start reads it, and its pages then stay in the server's memory.
    let program = File::open(target_dir.join(target).join(profile).join("sandgate-execd"));
    let packed = program.and_then(|program| zstd::encode_all(program, 9));
    fs::write(out.join("execd.zst"), packed.expect("execd was built"))
        .expect("OUT_DIR is writable");
}
