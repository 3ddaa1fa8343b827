//! Encryption at rest. A sealed value is base64 of a random nonce, and then ChaCha20-Poly1305's
//! output. Its label is authenticated too, so that one sandbox's vault cannot be moved to another.

use data_encoding::BASE64;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use sandgate_egress::Secret;
use zeroize::Zeroizing;

use crate::model::random;

const KEY_BYTES: usize = 32;

pub struct VaultKey(Zeroizing<Vec<u8>>);

#[derive(Debug, thiserror::Error)]
pub enum SealError {
    #[error("a vault key is 32 bytes in base64, as `openssl rand -base64 32` prints")]
    BadKey,
    #[error("the vault key is not the one that the database was written with")]
    WrongKey,
    #[error("the sandbox's stored vault is damaged")]
    DamagedVault,
}

impl VaultKey {
    /// In the form that [`Self::parse`] reads.
    pub fn generate() -> Secret {
        BASE64.encode(&*Zeroizing::new(random::bytes::<KEY_BYTES>())).into()
    }

    pub fn parse(text: &Secret) -> Result<Self, SealError> {
        let bytes = BASE64.decode(text.expose().trim().as_bytes()).map(Zeroizing::new);
        bytes.ok().filter(|bytes| bytes.len() == KEY_BYTES).map(Self).ok_or(SealError::BadKey)
    }

    pub(crate) fn seal(&self, label: &str, plain: &[u8]) -> Result<String, SealError> {
        let nonce = random::bytes::<NONCE_LEN>();
        let mut sealed = Zeroizing::new(plain.to_vec());
        let tag = self.cipher()?.seal_in_place_separate_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::from(label),
            &mut sealed,
        );
        Ok(BASE64
            .encode(&[&nonce, &sealed[..], tag.map_err(|_| SealError::BadKey)?.as_ref()].concat()))
    }

    pub(crate) fn unseal(
        &self,
        label: &str,
        sealed: &str,
    ) -> Result<Zeroizing<Vec<u8>>, SealError> {
        let bytes = BASE64.decode(sealed.as_bytes()).map_err(|_| SealError::WrongKey)?;
        let (nonce, rest) = bytes.split_first_chunk().ok_or(SealError::WrongKey)?;
        let mut plain = Zeroizing::new(rest.to_vec());
        let opened = self.cipher()?.open_in_place(
            Nonce::assume_unique_for_key(*nonce),
            Aad::from(label),
            &mut plain,
        );
        let length = opened.map_err(|_| SealError::WrongKey)?.len();
        plain.truncate(length);
        Ok(plain)
    }

    fn cipher(&self) -> Result<LessSafeKey, SealError> {
        UnboundKey::new(&CHACHA20_POLY1305, &self.0)
            .map(LessSafeKey::new)
            .map_err(|_| SealError::BadKey)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_opens_only_with_its_own_key_and_label() {
        let [key, other] = [(); 2].map(|()| VaultKey::parse(&VaultKey::generate()).unwrap());
        let sealed = key.seal("a", b"value").unwrap();
        assert_eq!(*key.unseal("a", &sealed).unwrap(), b"value");
        assert_ne!(key.seal("a", b"value").unwrap(), sealed);
        assert!(key.unseal("b", &sealed).is_err() && other.unseal("a", &sealed).is_err());
    }
}
