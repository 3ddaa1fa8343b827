//! The system bundle and OpenSSL's hashed directory, which most programs read.

use std::io;

use super::{ADDED_ROOTS, BUNDLE, Certificate};
use crate::rootfs::patch::Patch;

/// Where distributions other than Debian keep the bundle.
const OTHER_BUNDLES: [&str; 7] = [
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/pki/tls/cert.pem",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ca-certificates/extracted/tls-ca-bundle.pem",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
    "/etc/ssl/certs/ca-bundle.crt",
];
const DIRECTORY: &str = "/etc/ssl/certs";
/// The directory that `update-ca-certificates` rebuilds the bundle from. An image may install that
/// tool later.
const SOURCE: &str = "/usr/local/share/ca-certificates";
/// The same for Fedora, SUSE and Arch.
const OTHER_SOURCES: [&str; 3] = [
    "/etc/pki/ca-trust/source/anchors",
    "/etc/pki/trust/anchors",
    "/etc/ca-certificates/trust-source/anchors",
];

/// Returns the new bundle: the image's roots, and then ours.
pub(super) fn install(roots: &[Certificate], patch: &Patch) -> io::Result<Vec<u8>> {
    let added: String = roots.iter().map(Certificate::pem).collect();
    patch.write(ADDED_ROOTS, &added)?;

    let mut paths = vec![BUNDLE];
    paths.extend(OTHER_BUNDLES.into_iter().filter(|path| patch.has(path)));
    let mut bundle = paths.iter().find_map(|path| patch.read(path)).unwrap_or_default();
    bundle.push(b'\n');
    // A snapshot's bundle may hold our roots already.
    let present = Vec::from_iter(Certificate::all_in(&bundle).flatten());
    for root in roots.iter().filter(|root| !present.contains(root)) {
        bundle.extend(root.pem().as_bytes());
    }
    paths.iter().try_for_each(|path| patch.write(path, &bundle))?;

    let mut sources = vec![SOURCE];
    sources.extend(OTHER_SOURCES.into_iter().filter(|dir| patch.has(dir)));
    for root in roots {
        patch.write(&file_of(root), root.pem())?;
        for dir in &sources {
            patch.write(&format!("{dir}/{}.crt", root.label()), root.pem())?;
        }
        // OpenSSL would not load a certificate whose name has no hash.
        let Some(hash) = root.subject_hash() else { continue };
        let mut names = (0..u32::MAX).map(|number| format!("{DIRECTORY}/{hash:08x}.{number}"));
        let is_ours = |name: &str| patch.read(name) == Some(root.pem().into_bytes());
        if let Some(free) = names.find(|name| !patch.is_taken(name) || is_ours(name)) {
            patch.write(&free, root.pem())?;
        }
    }
    Ok(bundle)
}

/// The PEM file that holds this root alone.
pub(super) fn file_of(root: &Certificate) -> String {
    format!("{DIRECTORY}/{}.pem", root.label())
}
