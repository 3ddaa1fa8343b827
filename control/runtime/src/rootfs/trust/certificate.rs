//! A root certificate, with the parts by which stores index it.

use data_encoding::{BASE64, HEXLOWER};
use rustls_pki_types::{CertificateDer, pem::PemObject};
use sha1::{Digest, Sha1};

use super::der::{self, Element, INTEGER, SEQUENCE};

const VERSION: u8 = 0xa0;
const PEM_LINE_BYTES: usize = 48;

/// Each field is whole DER, with its tag and length.
#[derive(PartialEq, Eq)]
pub(super) struct Certificate {
    pub der: Vec<u8>,
    pub serial: Vec<u8>,
    pub issuer: Vec<u8>,
    pub subject: Vec<u8>,
}

impl Certificate {
    /// One item for each CERTIFICATE block, which is `None` if the block is malformed.
    pub(super) fn all_in(pem: &[u8]) -> impl Iterator<Item = Option<Self>> {
        CertificateDer::pem_slice_iter(pem).map(|block| Self::parse(&block.ok()?))
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let [certificate] = der::split(bytes)?[..] else { return None };
        let [signed, _algorithm, _signature] = der::split(certificate.content)?[..] else {
            return None;
        };
        let fields = der::split(signed.content)?;
        let after_version = &fields[usize::from(fields.first()?.tag == VERSION)..];
        let [serial, _algorithm, issuer, _validity, subject, _key, ..] = after_version else {
            return None;
        };
        let whole = |field: &Element, tag| (field.tag == tag).then(|| field.whole.to_vec());
        Some(Self {
            der: bytes.to_vec(),
            serial: whole(serial, INTEGER)?,
            issuer: whole(issuer, SEQUENCE)?,
            subject: whole(subject, SEQUENCE)?,
        })
    }

    pub(super) fn fingerprint(&self) -> [u8; 20] {
        Sha1::digest(&self.der).into()
    }

    /// What it is called in every store.
    pub(super) fn label(&self) -> String {
        format!("sandgate-{}", HEXLOWER.encode(&self.fingerprint()[..8]))
    }

    pub(super) fn pem(&self) -> String {
        let lines: String =
            self.der.chunks(PEM_LINE_BYTES).map(|line| BASE64.encode(line) + "\n").collect();
        format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
    }
}
