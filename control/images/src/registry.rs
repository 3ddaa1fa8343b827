//! Talking to a registry.

use std::{error::Error as StdError, fmt, io, net::IpAddr, str::FromStr, time::Duration};

use futures_util::{Stream, StreamExt, TryStreamExt, future::ready};
use oci_client::{
    Client, Reference, RegistryOperation,
    client::{Certificate, CertificateEncoding, ClientConfig, ClientProtocol},
    errors::{DigestError, OciDistributionError, OciErrorCode},
    manifest::{
        IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE,
        OCI_IMAGE_MEDIA_TYPE,
    },
    secrets::RegistryAuth,
};
use tokio_util::bytes::Bytes;

use crate::{
    Error, Settings,
    digest::Digest,
    manifest::{self, Descriptor, Document, MAX_DOCUMENT_BYTES, MAX_INDEXES, Manifest, Step},
    unblock,
};

const MANIFEST_TYPES: [&str; 4] = [
    OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
    IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    IMAGE_MANIFEST_MEDIA_TYPE,
];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);
/// The library reads a token or a manifest whole, and times only the pauses in it.
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

/// An image reference, with the registry and the tag filled in as Docker would.
#[derive(Debug, Clone)]
pub struct Name(Reference);

#[derive(Clone)]
pub struct Credentials {
    pub username: String,
    pub password: String,
}

/// Serves one pull. The library keeps credentials and tokens, so a client is never shared.
pub(crate) struct Registry {
    client: Client,
    name: Name,
    auth: RegistryAuth,
}

impl Name {
    /// Whether `host`, with its port if it has one, is this image's registry.
    pub fn is_at(&self, host: &str) -> bool {
        [self.0.registry(), self.0.resolve_registry()].contains(&host)
    }

    /// With its registry, and with no tag.
    pub fn repository(&self) -> String {
        format!("{}/{}", self.0.registry(), self.0.repository())
    }

    fn host(&self) -> &str {
        let registry = self.0.registry();
        registry.rsplit_once(':').map_or(registry, |(host, _port)| host)
    }
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let refuse = |cause| Error::Unknown(format!("{text:?} is not an image reference: {cause}"));
        text.parse().map(Self).map_err(refuse)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Registry {
    pub(crate) async fn connect(
        settings: &Settings,
        name: &Name,
        credentials: Option<Credentials>,
    ) -> Result<Self, Error> {
        let auth = credentials
            .map_or(RegistryAuth::Anonymous, |it| RegistryAuth::Basic(it.username, it.password));
        let attempt = async |protocol| {
            let roots = settings.extra_roots.clone();
            let client = unblock(move || client(protocol, &roots)).await?;
            let registry = Self { client, name: name.clone(), auth: auth.clone() };
            let signed_in = registry.client.auth(&name.0, &auth, RegistryOperation::Pull);
            registry.in_time(signed_in).await?.map_err(|error| registry.explain(error))?;
            Ok(registry)
        };
        let host = name.host();
        if settings.insecure_registries.iter().any(|entry| entry == host || name.is_at(entry)) {
            return attempt(ClientProtocol::Http).await;
        }
        let loopback = host == "localhost" || host.parse().is_ok_and(|it: IpAddr| it.is_loopback());
        match attempt(ClientProtocol::Https).await {
            Err(Error::Unreachable(_)) if loopback => attempt(ClientProtocol::Http).await,
            outcome => outcome,
        }
    }

    /// The manifest for this node's platform.
    pub(crate) async fn manifest(&self) -> Result<Manifest, Error> {
        let mut reference = self.name.0.clone();
        for _ in 0..=MAX_INDEXES {
            let fetched = self.client.pull_manifest_raw(&reference, &self.auth, &MANIFEST_TYPES);
            let (json, _) = self.in_time(fetched).await?.map_err(|error| self.explain(error))?;
            if let Some(digest) = reference.digest() {
                Digest::try_from(digest.to_owned()).map_err(Error::Bad)?.check(&json)?;
            }
            match manifest::parse::<Document>("manifest", &json)?.step()? {
                Step::Image(manifest) => return Ok(manifest),
                Step::Follow(digest) => reference = reference.clone_with_digest(digest.to_string()),
            }
        }
        Err(Error::Bad("its indexes are nested too deeply".into()))
    }

    pub(crate) async fn document(&self, wanted: &Descriptor) -> Result<Vec<u8>, Error> {
        let (mut chunks, mut json) = (self.blob(wanted).await?, Vec::new());
        while let Some(chunk) = chunks.try_next().await.map_err(|cause| self.broke(&cause))? {
            json.extend(chunk);
            if json.len() as u64 > MAX_DOCUMENT_BYTES {
                return Err(Error::Bad("it is too large".into()));
            }
        }
        wanted.digest.check(&json).map(|()| json)
    }

    /// The caller verifies it. Only the digest is passed on, so that no `urls` of a manifest can
    /// send the node elsewhere.
    pub(crate) async fn blob(
        &self,
        wanted: &Descriptor,
    ) -> Result<impl Stream<Item = io::Result<Bytes>> + Send + Unpin + use<>, Error> {
        let blob = self.client.pull_blob_stream(&self.name.0, wanted.digest.as_str()).await;
        let blob = blob.map_err(|error| match self.explain(error) {
            Error::Unknown(_) => Error::Bad("the registry does not have it".into()),
            other => other,
        })?;
        let is_mismatch =
            |error: &io::Error| error.get_ref().is_some_and(|it| it.is::<DigestError>());
        Ok(blob.stream.take_while(move |chunk| ready(!chunk.as_ref().is_err_and(is_mismatch))))
    }

    async fn in_time<T>(&self, reply: impl Future<Output = T>) -> Result<T, Error> {
        tokio::time::timeout(REPLY_TIMEOUT, reply).await.map_err(|late| self.broke(&late))
    }

    pub(crate) fn broke(&self, error: &(dyn StdError + 'static)) -> Error {
        let causes = std::iter::successors(Some(error), |&error| error.source());
        let cause = causes.last().map(ToString::to_string).unwrap_or_default();
        let cure = match &cause {
            it if it.contains("InvalidContentType") => {
                "; if it speaks plain HTTP, add it to [images] insecure_registries"
            }
            it if it.contains("UnknownIssuer") => "; add its root to [egress] extra_ca_files",
            _ => "",
        };
        Error::Unreachable(format!("cannot pull {} from its registry: {cause}{cure}", self.name))
    }

    /// The body of a reply is never passed on: the caller may have named any server that the node
    /// can reach.
    fn explain(&self, error: OciDistributionError) -> Error {
        use OciDistributionError as Failure;
        let name = &self.name;
        let status = match &error {
            Failure::UnauthorizedError { .. } | Failure::AuthenticationFailure(_) => 401,
            Failure::ServerError { code, .. } => *code,
            Failure::RegistryError { envelope, .. } => {
                match envelope.errors.first().map(|first| &first.code) {
                    Some(OciErrorCode::Unauthorized | OciErrorCode::Denied) => 401,
                    Some(OciErrorCode::Toomanyrequests) => 429,
                    _ => 404,
                }
            }
            Failure::DigestError(cause) => return Error::Bad(format!("it is corrupt: {cause}")),
            _ => return self.broke(&error),
        };
        match status {
            401 | 403 if self.auth == RegistryAuth::Anonymous => Error::Denied(format!(
                "the registry wants credentials for image {name}, or has no such image"
            )),
            401 | 403 => {
                Error::Denied(format!("the registry refused the credentials for image {name}"))
            }
            404 => Error::Unknown(format!("the registry has no image {name}")),
            429 => Error::Unreachable(format!(
                "cannot pull {name}: the registry's rate limit is used up"
            )),
            _ => Error::Unreachable(format!("cannot pull {name}: the registry answered {status}")),
        }
    }
}

/// Reads the node's roots from disk.
fn client(protocol: ClientProtocol, extra_roots: &str) -> Result<Client, Error> {
    // This fails only if the process has a provider already.
    #[allow(deprecated)]
    let _ = rustls::crypto::ring::default_provider().install_default();
    const END: &str = "-----END CERTIFICATE-----";
    let extra_root_certificates = (extra_roots.split_inclusive(END))
        .filter(|block| block.ends_with(END))
        .map(|pem| Certificate { encoding: CertificateEncoding::Pem, data: pem.into() })
        .collect();
    let config = ClientConfig {
        protocol,
        extra_root_certificates,
        connect_timeout: Some(CONNECT_TIMEOUT),
        read_timeout: Some(SILENCE_TIMEOUT),
        user_agent: concat!("sandgate/", env!("CARGO_PKG_VERSION")),
        ..ClientConfig::default()
    };
    Ok(Client::try_from(config).map_err(io::Error::other)?)
}
