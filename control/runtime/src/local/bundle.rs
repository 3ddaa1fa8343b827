//! A sandbox's directory: its OCI configuration, its upper directories, and symlinks to its layers.

use std::{fs, io, path::PathBuf};

use oci_spec::runtime::Spec as OciSpec;
use sandgate_images::{Image, Store};

use super::{
    host_image,
    overlay::{CHANGES, LOWER, OverlayStack, UPPER},
    rootfs_setup::RootfsSetup,
};
use crate::{model::Spec, profile, rootfs::patch::Patch};

const IMAGE: &str = "image.json";
const CONFIG: &str = "config.json";

pub(super) struct Bundle {
    pub dir: PathBuf,
}

impl Bundle {
    pub(super) fn write(
        &self,
        spec: &Spec,
        image: &Image,
        setup: &RootfsSetup,
        config: &OciSpec,
    ) -> io::Result<OverlayStack> {
        fs::create_dir(&self.dir)?;
        fs::write(self.dir.join(IMAGE), serde_json::to_vec(image)?)?;
        fs::write(self.dir.join(CONFIG), serde_json::to_vec(config)?)?;
        let stack = OverlayStack::lay_out(&self.dir, &setup.layers, &setup.node_dirs)?;

        let changes = self.dir.join(CHANGES);
        Patch { image: &setup.layers[0], layer: &changes }.make_dirs(&setup.etc)?;
        for (name, text) in profile::network_files(spec) {
            host_image::write(&changes.join(&setup.etc).join(name), &text)?;
        }
        Ok(stack)
    }

    pub(super) fn image(&self) -> io::Result<Image> {
        Ok(serde_json::from_slice(&fs::read(self.dir.join(IMAGE))?)?)
    }

    /// The node's paths that the sandbox has mounted writable. Empty once the bundle is removed.
    pub(super) fn writable_sources(&self) -> io::Result<Vec<PathBuf>> {
        let config: OciSpec = match fs::read(self.dir.join(CONFIG)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            json => serde_json::from_slice(&json?)?,
        };
        let mounts = config.mounts().iter().flatten();
        let writable = mounts.filter(|mount| mount.options().iter().flatten().any(|it| it == "rw"));
        Ok(writable.filter_map(|mount| mount.source().clone()).collect())
    }

    /// All that must stay while the sandbox does.
    pub(super) fn lower_dirs(&self) -> Vec<PathBuf> {
        let links = self.children(LOWER).unwrap_or_default();
        links.into_iter().flat_map(fs::read_link).collect()
    }

    /// The sandbox must be frozen.
    pub(super) fn commit(&self, store: &Store, name: &str) -> Result<(), sandgate_images::Error> {
        store.commit(name, &self.image()?, &self.dir.join(CHANGES), &self.children(UPPER)?)
    }

    fn children(&self, name: &str) -> io::Result<Vec<PathBuf>> {
        match fs::read_dir(self.dir.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            entries => entries?.map(|entry| Ok(entry?.path())).collect(),
        }
    }
}
