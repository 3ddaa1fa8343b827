//! Content digests. One that has been parsed is safe as a file name and in a URL.

use std::{
    fmt,
    io::{self, Read},
};

use data_encoding::HEXLOWER;
use ring::digest::{Algorithm, Context, SHA256, SHA512};
use serde::Deserialize;

use super::Error;

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Digest {
    text: String,
    algorithm: &'static Algorithm,
}

#[derive(Debug, thiserror::Error)]
#[error("a digest is neither a SHA-256 nor a SHA-512 one")]
pub(crate) struct InvalidDigest;

/// Hashes what is read through it.
pub(crate) struct Verifier<R> {
    inner: R,
    context: Context,
    expected: Digest,
}

impl Digest {
    pub(crate) fn of(bytes: &[u8]) -> Self {
        let hash = ring::digest::digest(&SHA256, bytes);
        Self { text: format!("sha256:{}", HEXLOWER.encode(hash.as_ref())), algorithm: &SHA256 }
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.text
    }

    pub(crate) fn hex(&self) -> &str {
        self.text.split_once(':').map_or("", |(_, hex)| hex)
    }

    pub(crate) fn check(&self, bytes: &[u8]) -> Result<(), Error> {
        self.verifier(bytes).finish()
    }

    pub(crate) fn verifier<R: Read>(&self, inner: R) -> Verifier<R> {
        Verifier { inner, context: Context::new(self.algorithm), expected: self.clone() }
    }
}

impl TryFrom<String> for Digest {
    type Error = InvalidDigest;

    fn try_from(text: String) -> Result<Self, InvalidDigest> {
        let algorithm = match text.split_once(':') {
            Some(("sha256", hex)) => Some((&SHA256, hex)),
            Some(("sha512", hex)) => Some((&SHA512, hex)),
            _ => None,
        };
        let algorithm = algorithm.filter(|(algorithm, hex)| {
            HEXLOWER.decode(hex.as_bytes()).is_ok_and(|hash| hash.len() == algorithm.output_len())
        });
        match algorithm {
            Some((algorithm, _)) => Ok(Self { text, algorithm }),
            None => Err(InvalidDigest),
        }
    }
}

impl From<InvalidDigest> for Error {
    fn from(error: InvalidDigest) -> Self {
        Self::Bad(error.to_string())
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl<R: Read> Verifier<R> {
    /// Reads what is left, and compares.
    pub(crate) fn finish(mut self) -> Result<(), Error> {
        io::copy(&mut self, &mut io::sink())
            .map_err(|cause| Error::Bad(format!("it is corrupt: {cause}")))?;
        if HEXLOWER.encode(self.context.finish().as_ref()) != self.expected.hex() {
            let expected = self.expected;
            return Err(Error::Bad(format!("it is corrupt: its digest is not {expected}")));
        }
        Ok(())
    }
}

impl<R: Read> Read for Verifier<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.context.update(&buffer[..count]);
        Ok(count)
    }
}
