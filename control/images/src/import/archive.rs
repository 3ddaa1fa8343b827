//! Loads what `docker save` writes, and tars of an OCI image layout.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, Read},
    path::{Component, Path, PathBuf},
};

use oci_spec::image::ImageIndex;
use serde::Deserialize;
use tar::EntryType;

use crate::{
    model::{
        Error, Image, Name,
        digest::Digest,
        manifest::{self, Config, Descriptor, MAX_DOCUMENT_BYTES, MAX_INDEXES, Step},
    },
    store::{Lease, Store, layer::EVERYONE},
    unpack::{
        budget::Budget,
        decompress,
        entries::{below_root, each_entry},
    },
};

const FULL_NAME: &str = "io.containerd.image.name";
/// This annotation may hold a whole reference, or just a tag.
const REFERENCE: &str = "org.opencontainers.image.ref.name";
/// Each name, and each image, is a record that is held in memory until all can be stored.
const MAX_IMAGES: usize = 1024;

impl Store {
    /// Returns a record for each name in the archive, or for `name`, which replaces them.
    pub fn load(&self, archive: impl Read, name: Option<&Name>) -> Result<Vec<Image>, Error> {
        let lease = Lease::new(self)?;
        match self.load_under(archive, name, &lease) {
            Ok(images) => Ok(images),
            Err(error) => Err(self.abandon(lease, error.within("the archive"))),
        }
    }

    fn load_under(
        &self,
        archive: impl Read,
        name: Option<&Name>,
        lease: &Lease,
    ) -> Result<Vec<Image>, Error> {
        let spool = Spool::fill(archive, lease, &Budget::new(&self.settings))?;
        let mut listed = spool.images()?;
        check_count(listed.iter().map(|image| image.names.len().max(1)).sum())?;
        match (name, &mut listed[..]) {
            (_, []) => return Err(Error::Bad("it holds no image for this platform".into())),
            (Some(name), [only]) => only.names = vec![name.to_string()],
            (Some(_), _) => return Err(Error::Bad("it holds several images for one name".into())),
            (None, all) if all.iter().any(|image| image.names.is_empty()) => {
                return Err(Error::Bad("it gives its image no name; pass one with --name".into()));
            }
            (None, _) => {}
        }
        let mut images = Vec::new();
        let budget = Budget::new(&self.settings);
        for ArchiveImage { names, config, layers } in listed {
            let json = spool.document(&config)?;
            let id = Digest::of(&json);
            let config = Config::parse(&json, layers.len())?;
            lease.protect(&config.contents().layers)?;
            for (path, diff_id) in layers.iter().zip(config.diff_ids()) {
                if !self.has_layer(diff_id, EVERYONE) {
                    let blob = spool.open(path)?;
                    let packed = digest_in(path);
                    self.add_layer(blob, packed.as_ref(), diff_id, EVERYONE, lease, &budget)
                        .map_err(|error| error.within(format_args!("layer {path:?}")))?;
                }
            }
            for name in names {
                images.push(self.describe(&name.parse::<Name>()?.to_string(), &id, &config)?);
            }
        }
        // Record the images last, so that an error anywhere in the archive leaves none of them.
        images.into_iter().map(|image| self.record_image(image, lease)).collect()
    }
}

/// An entry of Docker's `manifest.json`. The paths are the archive's.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ArchiveImage {
    #[serde(rename = "RepoTags", default, deserialize_with = "or_empty")]
    names: Vec<String>,
    config: PathBuf,
    #[serde(deserialize_with = "or_empty")]
    layers: Vec<PathBuf>,
}

/// The archive's files, copied to disk under names that we choose. The archive may be a pipe, and
/// lists its contents last.
struct Spool {
    files: HashMap<PathBuf, PathBuf>,
    links: HashMap<PathBuf, PathBuf>,
}

impl Spool {
    fn fill(archive: impl Read, lease: &Lease, budget: &Budget) -> Result<Self, Error> {
        let mut spool = Self { files: HashMap::new(), links: HashMap::new() };
        let plain = decompress(archive).map_err(|cause| Error::Bad(cause.to_string()))?;
        let filled = each_entry(budget.metering(plain), budget, |entry| {
            let path = below_root(&entry.path()?)?;
            let target = entry.link_name()?.unwrap_or_default().into_owned();
            budget.retain(2 * path.as_os_str().len() + target.as_os_str().len())?;
            match entry.header().entry_type() {
                EntryType::Regular => {
                    let kept = lease.scratch();
                    io::copy(entry, &mut File::create_new(&kept)?)?;
                    spool.files.insert(path, kept);
                }
                // Docker writes a layer that occurs twice as a link.
                EntryType::Symlink => {
                    spool.links.insert(path.clone(), normalize(&path.with_file_name(target)));
                }
                EntryType::Link => drop(spool.links.insert(path, normalize(&target))),
                _ => {}
            }
            Ok(())
        });
        budget.check().and(filled).map(|()| spool)
    }

    fn images(&self) -> Result<Vec<ArchiveImage>, Error> {
        let [docker, oci] = ["manifest.json", "index.json"].map(Path::new);
        if self.files.contains_key(docker) {
            return manifest::parse("manifest.json", &self.document(docker)?);
        } else if !self.files.contains_key(oci) {
            return Err(Error::Bad("it is neither from `docker save` nor an OCI layout".into()));
        }
        let index: ImageIndex = manifest::parse("index.json", &self.document(oci)?)?;
        check_count(index.manifests().len())?;
        let entries =
            index.manifests().iter().filter(|entry| manifest::suits_node(entry)).map(|entry| {
                let annotation = |key: &str| entry.annotations().as_ref()?.get(key);
                let whole = annotation(REFERENCE).filter(|name| name.contains(['/', ':']));
                let name = annotation(FULL_NAME).or(whole);
                self.follow(Descriptor::try_from(entry)?.digest, Vec::from_iter(name.cloned()))
            });
        entries.collect()
    }

    fn follow(&self, mut digest: Digest, names: Vec<String>) -> Result<ArchiveImage, Error> {
        let path = |digest: &Digest| Path::new("blobs").join(digest.as_str().replace(':', "/"));
        for _ in 0..MAX_INDEXES {
            match manifest::step(&self.document(&path(&digest))?)? {
                Step::Follow(next) => digest = next,
                Step::Image(manifest) => {
                    let layers = manifest.layers.iter().map(|layer| path(&layer.digest)).collect();
                    return Ok(ArchiveImage {
                        names,
                        config: path(&manifest.config.digest),
                        layers,
                    });
                }
            }
        }
        Err(Error::Bad("its indexes are nested too deeply".into()))
    }

    fn kept(&self, path: &Path) -> Result<&Path, Error> {
        let path = normalize(path);
        let kept = self.files.get(self.links.get(&path).unwrap_or(&path));
        kept.map(PathBuf::as_path).ok_or_else(|| Error::Bad(format!("it lacks {path:?}")))
    }

    fn open(&self, path: &Path) -> Result<File, Error> {
        Ok(File::open(self.kept(path)?)?)
    }

    fn document(&self, path: &Path) -> Result<Vec<u8>, Error> {
        if self.kept(path)?.metadata()?.len() > MAX_DOCUMENT_BYTES {
            return Err(Error::too_large(format_args!("{path:?}"), MAX_DOCUMENT_BYTES));
        }
        let json = fs::read(self.kept(path)?)?;
        if let Some(digest) = digest_in(path) {
            digest.check(&json).map_err(|error| error.within(format_args!("{path:?}")))?;
        }
        Ok(json)
    }
}

fn check_count(images: usize) -> Result<(), Error> {
    if images > MAX_IMAGES {
        return Err(Error::TooLarge(format!("it has more images than the limit of {MAX_IMAGES}")));
    }
    Ok(())
}

/// Blobs and configurations are named after their digests. Old layers, as `layer.tar`, are not.
fn digest_in(path: &Path) -> Option<Digest> {
    let hex = path.file_name()?.to_str()?.trim_end_matches(".json");
    ["sha256", "sha512"].iter().find_map(|kind| format!("{kind}:{hex}").try_into().ok())
}

fn normalize(path: &Path) -> PathBuf {
    let mut tidied = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => tidied.push(name),
            Component::ParentDir => _ = tidied.pop(),
            _ => {}
        }
    }
    tidied
}

fn or_empty<'de, D: serde::Deserializer<'de>, T: Deserialize<'de>>(
    list: D,
) -> Result<Vec<T>, D::Error> {
    Option::deserialize(list).map(Option::unwrap_or_default)
}
