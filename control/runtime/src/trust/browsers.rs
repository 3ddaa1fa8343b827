//! Browsers keep a store for each user or profile. Their managed policies reach all of those.

use std::io;

use data_encoding::BASE64;
use serde_json::json;

use super::{Certificate, Etc, openssl};

const CHROMIUM_POLICIES: [&str; 3] = [
    "/etc/chromium/policies/managed/sandgate.json",
    "/etc/opt/chrome/policies/managed/sandgate.json",
    "/etc/opt/chrome_for_testing/policies/managed/sandgate.json",
];
const FIREFOX_POLICIES: &str = "/etc/firefox/policies/policies.json";

pub(super) fn install(roots: &[Certificate], etc: &Etc) -> io::Result<()> {
    let encoded: Vec<String> = roots.iter().map(|root| BASE64.encode(&root.der)).collect();
    let chromium = json!({"CACertificates": encoded}).to_string();
    CHROMIUM_POLICIES.iter().try_for_each(|path| etc.write(path, &chromium))?;

    let files: Vec<String> = roots.iter().map(openssl::file_of).collect();
    let firefox = json!({"policies": {"Certificates": {"Install": files}}});
    etc.write(FIREFOX_POLICIES, firefox.to_string())
}
