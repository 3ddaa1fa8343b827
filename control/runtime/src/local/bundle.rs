//! A sandbox's directory: its OCI configuration, its upper directories, and what they lie on.
//!
//! A bundle with no [`IMAGE`] is from a version that had only the host image. Its root is a plain
//! directory, and its `/etc` an overlay on the copy that [`OLD_ETC_LINK`] names.

use std::{fs, io, path::PathBuf};

use sandgate_images::{Image, Store};
use serde_json::Value;

use super::{
    host_image,
    overlay::{CHANGES, LOWER, OverlayStack, ROOT, UPPER},
    rootfs_setup::RootfsSetup,
};
use crate::{model::Spec, profile, rootfs::patch::Patch};

const IMAGE: &str = "image.json";
const OLD_ETC_LINK: &str = "etc";

pub(super) struct Bundle {
    pub dir: PathBuf,
}

impl Bundle {
    pub(super) fn write(
        &self,
        spec: &Spec,
        image: &Image,
        setup: &RootfsSetup,
        config: &Value,
    ) -> io::Result<OverlayStack> {
        fs::create_dir(&self.dir)?;
        fs::write(self.dir.join(IMAGE), serde_json::to_vec(image)?)?;
        fs::write(self.dir.join("config.json"), config.to_string())?;
        let stack = OverlayStack::lay_out(&self.dir, &setup.layers, &setup.node_dirs)?;

        let changes = self.dir.join(CHANGES);
        Patch { image: &setup.layers[0], layer: &changes }.make_dirs(&setup.etc)?;
        for (name, text) in profile::network_files(spec) {
            host_image::write(&changes.join(&setup.etc).join(name), &text)?;
        }
        Ok(stack)
    }

    pub(super) fn image(&self) -> io::Result<Image> {
        match fs::read(self.dir.join(IMAGE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(host_image::record()),
            json => Ok(serde_json::from_slice(&json?)?),
        }
    }

    /// All that must stay while the sandbox does.
    pub(super) fn lower_dirs(&self) -> Vec<PathBuf> {
        let links = self.children(LOWER).unwrap_or_default();
        links.into_iter().chain([self.dir.join(OLD_ETC_LINK)]).flat_map(fs::read_link).collect()
    }

    /// The sandbox must be frozen.
    pub(super) fn commit(&self, store: &Store, name: &str) -> Result<(), sandgate_images::Error> {
        let top = if self.dir.join(IMAGE).try_exists()? { CHANGES } else { ROOT };
        store.commit(name, &self.image()?, &self.dir.join(top), &self.children(UPPER)?)
    }

    fn children(&self, name: &str) -> io::Result<Vec<PathBuf>> {
        match fs::read_dir(self.dir.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            entries => entries?.map(|entry| Ok(entry?.path())).collect(),
        }
    }
}
