//! Java's `cacerts`, in the JKS format, which every version reads with no options.

use std::io;

use sha1::{Digest, Sha1};

use super::Certificate;
use crate::rootfs::patch::Patch;

/// What the `cacerts` of a packaged JDK is a link to.
const STORES: [&str; 3] = [
    "/etc/ssl/certs/java/cacerts",
    "/etc/pki/java/cacerts",
    "/etc/pki/ca-trust/extracted/java/cacerts",
];

const MAGIC_AND_VERSION: &[u8] = b"\xfe\xed\xfe\xed\0\0\0\x02";
const TRUSTED_CERTIFICATE: u32 = 2;
const PASSWORD: &str = "changeit";
/// The format hashes these words between the password and the contents.
const DIGEST_SALT: &str = "Mighty Aphrodite";
const DIGEST_BYTES: usize = 20;

/// A store in another format is replaced by one that holds all of `bundle`, which includes `roots`.
pub(super) fn install(roots: &[Certificate], bundle: &[u8], patch: &Patch) -> io::Result<()> {
    for path in STORES.into_iter().filter(|path| patch.has(path)) {
        let store = match patch.read(path).as_deref().and_then(Store::parse) {
            Some(store) => {
                let lacking = Vec::from_iter(roots.iter().filter(|root| !store.holds(root)));
                store.with(lacking)
            }
            None => Store::default().with(&Vec::from_iter(Certificate::all_in(bundle).flatten())),
        };
        patch.write(path, store.encode())?;
    }
    Ok(())
}

#[derive(Default)]
struct Store {
    count: u32,
    entries: Vec<u8>,
}

impl Store {
    fn parse(file: &[u8]) -> Option<Self> {
        let (count, rest) = file.strip_prefix(MAGIC_AND_VERSION)?.split_first_chunk()?;
        let (entries, _digest) = rest.split_last_chunk::<DIGEST_BYTES>()?;
        Some(Self { count: u32::from_be_bytes(*count), entries: entries.to_vec() })
    }

    fn holds(&self, root: &Certificate) -> bool {
        self.entries.windows(root.der.len()).any(|bytes| bytes == root.der)
    }

    fn with<'a>(mut self, roots: impl IntoIterator<Item = &'a Certificate>) -> Self {
        let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
        let created_millis = 0_u64;
        for root in roots {
            self.count = self.count.saturating_add(1);
            self.entries.extend(TRUSTED_CERTIFICATE.to_be_bytes());
            self.entries.extend(text(&root.label()));
            self.entries.extend(created_millis.to_be_bytes());
            self.entries.extend(text("X.509"));
            self.entries.extend((root.der.len() as u32).to_be_bytes());
            self.entries.extend(&root.der);
        }
        self
    }

    fn encode(&self) -> Vec<u8> {
        let mut file = [MAGIC_AND_VERSION, &self.count.to_be_bytes(), &self.entries].concat();
        let password: Vec<u8> = PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect();
        let digest = Sha1::new_with_prefix(password).chain_update(DIGEST_SALT).chain_update(&file);
        file.extend(digest.finalize());
        file
    }
}
