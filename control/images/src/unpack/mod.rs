//! Decompresses, verifies and unpacks a layer. Its bytes are untrusted.

pub(crate) mod attributes;
pub(crate) mod budget;
pub(crate) mod entries;
mod overlay;
mod tree;

use std::{
    io::{self, BufReader, Read},
    path::Path,
};

use budget::Budget;
use entries::each_entry;
use flate2::read::MultiGzDecoder;
use overlay::unpack;
use serde::{Deserialize, Serialize};
pub use tree::remove_tree;

use crate::model::{Error, digest::Digest};

const BUFFER_BYTES: usize = 128 << 10;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct LayerInfo {
    pub bytes: u64,
    /// The layer's root is opaque, so it hides all lower layers. overlayfs ignores that mark on a
    /// root.
    pub hides_all: bool,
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
) -> Result<LayerInfo, Error> {
    let read = |blob: &mut dyn Read| {
        let plain =
            decompress(blob).map_err(|cause| Error::Bad(format!("it is corrupt: {cause}")))?;
        let mut tar = diff_id.verifier(budget.metering(plain));
        let info = match files {
            Some(files) => unpack(&mut tar, files, budget),
            None => each_entry(&mut tar, budget, |_| Ok(())).map(|()| LayerInfo::default()),
        };
        let info = unless_corrupt(info, || tar.finish());
        budget.check().and(info)
    };
    let Some(packed) = packed else { return read(&mut { blob }) };
    let mut blob = packed.verifier(blob);
    let info = read(&mut blob);
    unless_corrupt(info, || blob.finish())
}

/// Prefers a digest mismatch to `outcome`'s error, because corruption causes many misleading
/// errors.
fn unless_corrupt<T>(
    outcome: Result<T, Error>,
    verify: impl FnOnce() -> Result<(), Error>,
) -> Result<T, Error> {
    match outcome {
        Err(Error::Store(_) | Error::TooLarge(_)) => outcome,
        _ => verify().and(outcome),
    }
}
