//! From a layer's bytes to its place in the store.

use std::{
    fs::{self, File},
    io::{self, BufReader, Read},
    path::Path,
};

use flate2::read::MultiGzDecoder;
use rustix::{fs::syncfs, io::Errno};
use serde::{Deserialize, Serialize};

use crate::{
    Error, Image, Lease, Store, budget::Budget, digest::Digest, entries::each_entry,
    manifest::Config, remove_tree, store, unpack::unpack,
};

pub(crate) const FILES: &str = "files";
const ABOUT: &str = "about.json";
/// The audience of a layer that came from the operator, or with no credentials.
pub(crate) const EVERYONE: &str = "";
const BUFFER_BYTES: usize = 128 << 10;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct About {
    pub bytes: u64,
    /// Its root is opaque, which overlayfs would ignore.
    pub hides_all: bool,
}

impl Store {
    /// Any manifest can name the digest of someone else's layer. So a cached layer serves only an
    /// audience, a repository or everyone, that has shown its bytes once.
    pub(crate) fn has_layer(&self, diff_id: &Digest, audience: &str) -> bool {
        let dir = self.layer(diff_id.hex());
        [EVERYONE, audience].into_iter().any(|audience| dir.join(mark(audience)).exists())
    }

    /// `blob` has the digest `packed`, if that is known. `lease` must protect the layer.
    pub(crate) fn add_layer(
        &self,
        blob: impl Read,
        packed: Option<&Digest>,
        diff_id: &Digest,
        audience: &str,
        lease: &Lease,
        budget: &Budget,
    ) -> Result<(), Error> {
        let (draft, place) = (lease.scratch(), self.layer(diff_id.hex()));
        let files = (!place.exists()).then(|| draft.join(FILES));
        let about = extract(blob, packed, diff_id, files.as_deref(), budget)?;
        if files.is_some() {
            self.place_layer(&draft, diff_id.hex(), &about)?;
        }
        File::create(place.join(mark(audience)))?;
        Ok(())
    }

    /// `draft` holds the layer's [`FILES`].
    pub(crate) fn place_layer(&self, draft: &Path, key: &str, about: &About) -> io::Result<()> {
        fs::write(draft.join(ABOUT), serde_json::to_vec(about)?)?;
        syncfs(File::open(draft)?)?;
        match fs::rename(draft, self.layer(key)) {
            // Another process was quicker, with the same files.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::NOTEMPTY) => {
                remove_tree(draft)?;
            }
            moved => moved?,
        }
        store::flush(&self.path("layers"))
    }

    /// The record of an image whose layers are all in place.
    pub(crate) fn describe(
        &self,
        name: &str,
        id: &Digest,
        config: &Config,
    ) -> Result<Image, Error> {
        let (mut contents, mut bytes) = (config.contents(), 0);
        for key in std::mem::take(&mut contents.layers) {
            let about: About = serde_json::from_slice(&fs::read(self.layer(&key).join(ABOUT))?)
                .map_err(io::Error::from)?;
            bytes += about.bytes;
            contents.layers.push(key);
            if about.hides_all {
                break;
            }
        }
        // Layers that were here already have not been counted yet.
        Budget::new(&self.settings).expect(bytes)?;
        Ok(Image { name: name.to_owned(), id: id.to_string(), contents, bytes, private: false })
    }
}

/// Tells gzip, zstd and plain data apart by their first bytes, since archives carry no media type.
pub(crate) fn decompress<'a>(mut packed: impl Read + 'a) -> io::Result<impl Read + 'a> {
    let mut magic = Vec::new();
    packed.by_ref().take(4).read_to_end(&mut magic)?;
    let whole = io::Cursor::new(magic.clone()).chain(packed);
    let plain: Box<dyn Read> = match magic[..] {
        [0x1f, 0x8b, 8, _] => Box::new(MultiGzDecoder::new(whole)),
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            Box::new(zstd::Decoder::new(whole)?)
        }
        _ => Box::new(whole),
    };
    Ok(BufReader::with_capacity(BUFFER_BYTES, plain))
}

/// `blob` has the digest `packed`, if that is known. With no `files` it is only verified.
pub(crate) fn extract(
    blob: impl Read,
    packed: Option<&Digest>,
    diff_id: &Digest,
    files: Option<&Path>,
    budget: &Budget,
) -> Result<About, Error> {
    let read = |blob: &mut dyn Read| {
        let plain =
            decompress(blob).map_err(|cause| Error::Bad(format!("it is corrupt: {cause}")))?;
        let mut tar = diff_id.checking(budget.metering(plain));
        let about = match files {
            Some(files) => unpack(&mut tar, files, budget),
            None => each_entry(&mut tar, budget, |_| Ok(())).map(|()| About::default()),
        };
        let about = unless_corrupt(about, || tar.finish());
        budget.check().and(about)
    };
    let Some(packed) = packed else { return read(&mut { blob }) };
    let mut blob = packed.checking(blob);
    let about = read(&mut blob);
    unless_corrupt(about, || blob.finish())
}

/// Damage shows as all kinds of nonsense, so a wrong digest is the better explanation.
fn unless_corrupt<T>(
    outcome: Result<T, Error>,
    verify: impl FnOnce() -> Result<(), Error>,
) -> Result<T, Error> {
    match outcome {
        Err(Error::Store(_) | Error::TooLarge(_)) => outcome,
        _ => verify().and(outcome),
    }
}

fn mark(audience: &str) -> String {
    format!("for-{}", Digest::of(audience.as_bytes()).hex())
}
