//! The JSON documents of an image, as far as they matter here.

use std::collections::{BTreeMap, BTreeSet};

use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};

use super::{Contents, Error, MAX_LAYERS, digest::Digest};

/// Of an index, a manifest or a configuration.
pub(crate) const MAX_DOCUMENT_BYTES: u64 = 4 << 20;
/// How many indexes may stand before a manifest.
pub(crate) const MAX_INDEXES: usize = 4;
/// The words that an error may repeat from a document's platform.
const PLATFORM_WORDS: [&str; 12] = [
    "linux", "windows", "darwin", "freebsd", "386", "amd64", "arm", "arm64", "loong64", "ppc64le",
    "riscv64", "s390x",
];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Document {
    #[serde(default)]
    pub manifests: Vec<Descriptor>,
    config: Option<Descriptor>,
    #[serde(default)]
    layers: Vec<Descriptor>,
}

pub(crate) enum Step {
    /// The document was an index, and this is its entry for our platform.
    Follow(Digest),
    Image(Manifest),
}

pub(crate) struct Manifest {
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
}

#[derive(Clone, Deserialize)]
pub(crate) struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    platform: Option<Platform>,
    urls: Option<Vec<IgnoredAny>>,
    #[serde(default)]
    pub annotations: BTreeMap<String, String>,
}

#[derive(Clone, Deserialize)]
struct Platform {
    os: String,
    architecture: String,
}

#[derive(Deserialize)]
pub(crate) struct Config {
    os: String,
    architecture: String,
    config: Option<Process>,
    rootfs: Rootfs,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Process {
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
}

#[derive(Deserialize)]
struct Rootfs {
    diff_ids: Option<Vec<Digest>>,
}

/// The error gives only a position, since serde's own message would quote the document.
pub(crate) fn parse<T: DeserializeOwned>(what: &str, json: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(json).map_err(|cause| {
        let (line, column) = (cause.line(), cause.column());
        Error::Bad(format!("its {what} is invalid at line {line}, column {column}"))
    })
}

impl Document {
    pub(crate) fn step(self) -> Result<Step, Error> {
        if let Some(config) = self.config {
            check_depth(self.layers.len())?;
            return Ok(Step::Image(Manifest { config, layers: self.layers }));
        }
        if self.manifests.is_empty() {
            return Err(Error::Bad("its manifest is neither an OCI nor a Docker v2 one".into()));
        }
        if let Some(ours) = self.manifests.iter().find(|entry| entry.suits_node()) {
            return Ok(Step::Follow(ours.digest.clone()));
        }
        Err(wrong_platform(self.manifests.iter().flat_map(|entry| &entry.platform)))
    }
}

impl Manifest {
    /// Whether it says that a blob is to be had somewhere else than at the registry.
    pub(crate) fn names_urls(&self) -> bool {
        let mut blobs = self.layers.iter().chain([&self.config]);
        blobs.any(|blob| blob.urls.as_ref().is_some_and(|urls| !urls.is_empty()))
    }
}

impl Descriptor {
    pub(crate) fn suits_node(&self) -> bool {
        self.platform.as_ref().is_none_or(Platform::is_ours)
    }
}

impl Platform {
    fn is_ours(&self) -> bool {
        self.os == "linux" && self.architecture == architecture()
    }
}

impl Config {
    /// `layers` is how many the manifest lists.
    pub(crate) fn parse(json: &[u8], layers: usize) -> Result<Self, Error> {
        let config: Self = parse("configuration", json)?;
        let described = config.diff_ids().len();
        let platform =
            Platform { os: config.os.clone(), architecture: config.architecture.clone() };
        if !platform.is_ours() {
            Err(wrong_platform([&platform]))
        } else if described != layers {
            Err(Error::Bad(format!("it has {layers} layers, and its configuration {described}")))
        } else {
            check_depth(layers).map(|()| config)
        }
    }

    /// The digests of the uncompressed layers, the lowest first.
    pub(crate) fn diff_ids(&self) -> &[Digest] {
        self.rootfs.diff_ids.as_deref().unwrap_or_default()
    }

    pub(crate) fn contents(&self) -> Contents {
        let mut layers: Vec<String> = Vec::new();
        for id in self.diff_ids().iter().rev() {
            // overlayfs refuses a layer twice, and its upper use hides all that the lower one did.
            if !layers.iter().any(|above| above == id.hex()) {
                layers.push(id.hex().to_owned());
            }
        }
        let process = self.config.as_ref();
        Contents {
            layers,
            on_host: false,
            env: process.and_then(|process| process.env.clone()).unwrap_or_default(),
            user: process.and_then(|process| process.user.clone()).unwrap_or_default(),
            working_dir: process
                .and_then(|process| process.working_dir.clone())
                .unwrap_or_default(),
        }
    }
}

fn check_depth(layers: usize) -> Result<(), Error> {
    if layers > MAX_LAYERS {
        let cause = format!("it has {layers} layers, and at most {MAX_LAYERS} can be used");
        return Err(Error::Bad(cause));
    }
    Ok(())
}

fn wrong_platform<'a>(platforms: impl IntoIterator<Item = &'a Platform>) -> Error {
    let word = |text: &str| PLATFORM_WORDS.into_iter().find(|it| *it == text).unwrap_or("unknown");
    let names = platforms.into_iter().map(|it| [word(&it.os), word(&it.architecture)].join("/"));
    let names = Vec::from_iter(BTreeSet::from_iter(names)).join(", ");
    Error::Bad(format!("it is for {names}, and this node is linux/{}", architecture()))
}

/// The node's, as images spell it.
pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "powerpc64" => "ppc64le",
        "loongarch64" => "loong64",
        same => same,
    }
}
