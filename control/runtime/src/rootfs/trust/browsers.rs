//! Browsers keep a store for each user or profile. Their managed policies reach all of those.

use std::io;

use data_encoding::BASE64;
use serde_json::{Value, json};

use super::{Certificate, openssl};
use crate::rootfs::patch::Patch;

const CHROMIUM_POLICIES: [&str; 3] = [
    "/etc/chromium/policies/managed/sandgate.json",
    "/etc/opt/chrome/policies/managed/sandgate.json",
    "/etc/opt/chrome_for_testing/policies/managed/sandgate.json",
];
const FIREFOX_POLICIES: &str = "/etc/firefox/policies/policies.json";

pub(super) fn install(roots: &[Certificate], patch: &Patch) -> io::Result<()> {
    let encoded: Vec<String> = roots.iter().map(|root| BASE64.encode(&root.der)).collect();
    let chromium = json!({"CACertificates": encoded}).to_string();
    CHROMIUM_POLICIES.iter().try_for_each(|path| patch.write(path, &chromium))?;

    let files: Vec<String> = roots.iter().map(openssl::file_of).collect();
    // Firefox reads one file, so the image's own policies are carried over.
    let own = patch.read(FIREFOX_POLICIES).and_then(|text| serde_json::from_slice(&text).ok());
    let own = own.filter(|own: &Value| own.get("policies").is_some_and(Value::is_object));
    let mut firefox = own.unwrap_or_default();
    firefox["policies"]["Certificates"] = json!({"Install": files});
    patch.write(FIREFOX_POLICIES, firefox.to_string())
}
