//! Prepares all that the OCI runtime needs to start a sandbox.

use std::{
    io,
    path::{Path, PathBuf},
};

use rustix::fs::CWD;
use sandgate_images::Image;

use super::{
    bundle::Bundle,
    config::{self, Bind},
    overlay::{DISK, OverlayStack},
    owned_mount, owners,
    rootfs_setup::RootfsSetup,
    stage::Stage,
    user_namespace::UserNamespace,
};
use crate::{
    execd,
    kernel::mount::DetachedMount,
    model::{Error, Spec},
    profile::{Privileges, seccomp},
    rootfs::pin::{self, PinnedSource},
};

const DOING: &str = "prepare the sandbox";

/// What is the same for every sandbox of a runtime.
pub(super) struct Template {
    pub execd: PathBuf,
    pub privileges: Privileges,
    pub user_namespace: bool,
    pub nested_namespaces: bool,
    /// gVisor is a sandbox's kernel, and keeps its users and namespaces to itself. So the node's
    /// kernel needs to give it none.
    pub is_gvisor: bool,
    /// The directories that hold all layers.
    pub layer_dirs: [PathBuf; 3],
    pub disk_quota: Option<u64>,
}

pub(super) struct Prepared {
    pub stage: Stage,
    pub stack: OverlayStack,
    /// The uid that the node sees for the sandbox's first process.
    pub uid_on_node: u32,
    /// Global options for the OCI runtime.
    pub flags: &'static [&'static str],
}

impl Template {
    /// `sources` has one entry for each of the spec's mounts. It blocks.
    pub(super) fn prepare(
        &self,
        dir: PathBuf,
        spec: &Spec,
        image: &Image,
        setup: &RootfsSetup,
        sources: &[PinnedSource],
    ) -> Result<(Bundle, Prepared), Error> {
        let filter = self.filter(spec, sources)?;
        let needs_users = self.user_namespace && !self.is_gvisor;
        let users = needs_users.then(|| user_namespace(spec, setup, sources)).transpose();
        let mut stage = users.and_then(Stage::new).map_err(Error::during(DOING))?;
        let binds = self.stage_sources(&mut stage, spec, setup, sources)?;
        pin::make_mount_points(&spec.mounts, sources, Path::new(&setup.working_dir))?;
        let write = || {
            let bundle = Bundle::create(dir, spec, self.disk_quota)?;
            let stack = bundle.lay_out(spec, image, setup)?;
            self.stage_root(&mut stage, &bundle, &stack)?;
            let config = config::of(spec, setup, &self.privileges, filter, &stage, &binds);
            bundle.write_config(&config.map_err(io::Error::other)?)?;
            io::Result::Ok((bundle, stack))
        };
        let (bundle, stack) = write().map_err(Error::during(DOING))?;
        let uid = setup.account.uid;
        let uid_on_node = stage.users.as_ref().and_then(|it| it.map.outside(uid)).unwrap_or(uid);
        // Unless it is told otherwise, gVisor ignores a filter, and keeps a sandbox's changes where
        // neither a snapshot nor the quota would see them.
        let flags: &[&str] = match (self.is_gvisor, filter.allows_the_rest) {
            (true, true) => &["--overlay2=none", "--oci-seccomp"],
            (true, false) => &["--overlay2=none"],
            (false, _) => &[],
        };
        Ok((bundle, Prepared { stage, stack, uid_on_node, flags }))
    }

    fn filter(&self, spec: &Spec, sources: &[PinnedSource]) -> Result<seccomp::Filter, Error> {
        let exposed = pin::honouring_set_id(&spec.mounts, sources);
        // In a nested namespace, an overlay can copy a setuid file with no call to filter.
        if let Some(mount) = exposed.filter(|_| self.nested_namespaces) {
            return Err(Error::BadMount(format!(
                "with [runtime] nested_namespaces, a sandbox could leave a setuid program in the \
                 source for {}. Mount it read-only, use a named volume, or make it nosuid on the \
                 node, as with `mount --bind -o nosuid DIR DIR`",
                mount.target.display()
            )));
        }
        Ok(seccomp::Filter {
            allows_namespaces: self.nested_namespaces,
            denies_set_id: exposed.is_some(),
            allows_the_rest: exposed.is_some() && self.is_gvisor,
        })
    }

    /// Returns the binds in the order to make them.
    fn stage_sources(
        &self,
        stage: &mut Stage,
        spec: &Spec,
        setup: &RootfsSetup,
        sources: &[PinnedSource],
    ) -> Result<Vec<Bind>, Error> {
        let owner = spec.init.command().and_then(|command| command.owner.as_ref());
        let mut bind = |source: &Path, shown: &Path, target: &Path, read_only, owner| {
            let id_maps = match owner {
                Some(owner) => {
                    owned_mount::id_maps(source, owner, &setup.account, stage.users.as_ref())?
                }
                None => None,
            };
            let staged = stage.add_source(source, shown, read_only, id_maps)?;
            io::Result::Ok(Bind { source: source.into(), staged, target: target.into(), read_only })
        };
        let mut binds = Vec::new();
        for (mount, source) in spec.mounts.iter().zip(sources) {
            let bound = bind(&source.path, &mount.target, &mount.target, mount.read_only, owner);
            binds.push(bound.map_err(|cause| match cause.kind() {
                io::ErrorKind::Unsupported => Error::BadMount(cause.to_string()),
                _ => Error::during(DOING)(cause),
            })?);
        }
        // Mount outer volumes first, because each hides whatever was mounted below its target before.
        binds.sort_by_key(|bind| bind.target.components().count());
        // Mount execd last, so that no volume hides it.
        let execd = bind(&self.execd, &self.execd, Path::new(execd::PATH), true, None);
        binds.push(execd.map_err(Error::during(DOING))?);
        Ok(binds)
    }

    fn stage_root(
        &self,
        stage: &mut Stage,
        bundle: &Bundle,
        stack: &OverlayStack,
    ) -> io::Result<()> {
        self.layer_dirs.iter().try_for_each(|dir| stage.idmap_in_place(dir))?;
        for (dir, place) in stack.node_dirs() {
            stage.add(DetachedMount::bind(CWD, &dir)?, &dir, place)?;
        }
        let place = bundle.dir.join(DISK);
        match &bundle.disk {
            Some(disk) => stage.add(disk.mount()?, &bundle.dir, place),
            None => stage.idmap_in_place(&place),
        }
    }
}

fn user_namespace(
    spec: &Spec,
    setup: &RootfsSetup,
    sources: &[PinnedSource],
) -> io::Result<UserNamespace> {
    let account = &setup.account;
    let mut wanted = [&[account.uid], &account.groups[..]].concat();
    for source in sources {
        wanted.extend(owners::of_mount(&source.path)?);
    }
    wanted.extend(&setup.high_ids);
    UserNamespace::new(&spec.id, wanted)
}
