//! The JSON documents of an image, as far as they matter here.

use std::collections::BTreeSet;

use oci_spec::image::{self as oci, ImageIndex, ImageManifest};
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};

use super::{Contents, Error, MAX_LAYERS, digest::Digest};

/// The limit on the size of an index, a manifest or a configuration.
pub(crate) const MAX_DOCUMENT_BYTES: u64 = 4 << 20;
/// How many indexes may stand before a manifest.
pub(crate) const MAX_INDEXES: usize = 4;
/// The words that an error may repeat from a document's platform.
const PLATFORM_WORDS: [&str; 12] = [
    "linux", "windows", "darwin", "freebsd", "386", "amd64", "arm", "arm64", "loong64", "ppc64le",
    "riscv64", "s390x",
];

/// Tells a manifest from an index by its fields, since `mediaType` is optional in both.
#[derive(Deserialize)]
struct Shape {
    config: Option<IgnoredAny>,
    #[serde(default)]
    manifests: Vec<IgnoredAny>,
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

/// A blob that a manifest names, with a digest that we can verify.
#[derive(Clone)]
pub(crate) struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    has_urls: bool,
}

struct Platform {
    os: String,
    architecture: String,
}

/// The fields of an image's configuration that a sandbox uses. `oci-spec`'s type would also refuse
/// an image over fields that are ignored here, such as a `Cmd` that is a string or a null label.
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
        let line = cause.line();
        let column = cause.column();
        Error::Bad(format!("its {what} is invalid at line {line}, column {column}"))
    })
}

/// Reads a manifest, or an index of manifests.
pub(crate) fn step(json: &[u8]) -> Result<Step, Error> {
    let shape: Shape = parse("manifest", json)?;
    if shape.config.is_some() {
        let manifest: ImageManifest = parse("manifest", json)?;
        check_depth(manifest.layers().len())?;
        let layers =
            manifest.layers().iter().map(Descriptor::try_from).collect::<Result<_, _>>()?;
        return Ok(Step::Image(Manifest { config: manifest.config().try_into()?, layers }));
    }
    if shape.manifests.is_empty() {
        return Err(Error::Bad("its manifest is neither an OCI nor a Docker v2 one".into()));
    }
    let index: ImageIndex = parse("manifest", json)?;
    if let Some(ours) = index.manifests().iter().find(|entry| suits_node(entry)) {
        return Ok(Step::Follow(Descriptor::try_from(ours)?.digest));
    }
    let platforms = index.manifests().iter().filter_map(Platform::of);
    Err(wrong_platform(&Vec::from_iter(platforms)))
}

/// Whether an entry of an index is for the node's platform, or names none.
pub(crate) fn suits_node(entry: &oci::Descriptor) -> bool {
    Platform::of(entry).is_none_or(|platform| platform.is_ours())
}

impl Manifest {
    /// Whether it says that a blob is hosted somewhere other than the registry.
    pub(crate) fn names_urls(&self) -> bool {
        self.layers.iter().chain([&self.config]).any(|blob| blob.has_urls)
    }
}

impl TryFrom<&oci::Descriptor> for Descriptor {
    type Error = Error;

    fn try_from(entry: &oci::Descriptor) -> Result<Self, Error> {
        Ok(Self {
            digest: entry.digest().to_string().try_into()?,
            size: entry.size(),
            has_urls: entry.urls().as_ref().is_some_and(|urls| !urls.is_empty()),
        })
    }
}

impl Platform {
    fn of(entry: &oci::Descriptor) -> Option<Self> {
        let platform = entry.platform().as_ref()?;
        Some(Self {
            os: platform.os().to_string(),
            architecture: platform.architecture().to_string(),
        })
    }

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

/// The node's architecture, as images spell it.
pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "powerpc64" => "ppc64le",
        "loongarch64" => "loong64",
        same => same,
    }
}
