//! The operator's policy files: the guardrails, and those that a sandbox may pick by name.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use sandgate_egress::{Binding, Grants};
use sandgate_policies::{Ingress, Layer, PolicyFile, SourceError};

#[derive(Clone, Default)]
pub struct PolicyPaths {
    /// Holds `NAME.toml` files.
    pub dir: Option<PathBuf>,
    /// The name of the file for sandboxes that are created with no policy at all.
    pub default: Option<String>,
    pub guardrail: Option<PathBuf>,
    /// By tenant.
    pub tenant_guardrails: BTreeMap<String, PathBuf>,
}

/// The files as they were at one time.
#[derive(Default)]
pub struct Catalog {
    paths: PolicyPaths,
    loaded: BTreeMap<Role, Arc<Loaded>>,
    /// Why files could not be read. Each keeps the rules that it had before, if any.
    pub(crate) problems: Vec<SourceError>,
    pub(crate) stamps: Stamps,
}

/// Every path whose change could change the catalog, as it was just before it was read. Links are
/// followed, so the swap of one, which is how a ConfigMap is updated, shows as another inode.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Stamps(BTreeMap<PathBuf, Option<[i64; 5]>>);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    Guardrail,
    TenantGuardrail(String),
    Named(String),
}

pub(crate) struct Loaded {
    pub grants: Grants,
    pub ingress: Option<Ingress>,
    pub secret_names: Vec<String>,
    /// The file and its includes.
    pub texts: Vec<(PathBuf, Vec<u8>)>,
}

impl Catalog {
    /// One bad file fails the whole load.
    pub fn load(paths: PolicyPaths) -> Result<Self, SourceError> {
        let mut catalog = Self { paths, ..Self::default() }.reloaded();
        if catalog.problems.is_empty() { Ok(catalog) } else { Err(catalog.problems.remove(0)) }
    }

    pub fn read(path: &Path) -> Result<PolicyFile, SourceError> {
        PolicyFile::load(path, &|path| fs::read(path))
    }

    pub fn compile(path: &Path, file: &PolicyFile) -> Result<Grants, SourceError> {
        Ok(with_secrets(file.compile().map_err(|error| SourceError::new(path, error))?, file))
    }

    /// The file for sandboxes that are created with no policy at all.
    pub fn default_name(&self) -> Option<&str> {
        self.paths.default.as_deref()
    }

    /// The guardrail, the file and the sandbox's own rules, all of which must allow a flow.
    pub fn grants(&self, file: Option<&str>, own: Option<Grants>) -> Grants {
        combine(self.applying(None, file), own)
    }

    /// The files that bind a sandbox, the most specific last. Its own may have gone.
    pub(crate) fn applying(
        &self,
        tenant: Option<&str>,
        file: Option<&str>,
    ) -> Vec<(Role, Option<Arc<Loaded>>)> {
        let tenant = tenant.map(|name| Role::TenantGuardrail(name.to_owned()));
        let guardrails = [Role::Guardrail].into_iter().chain(tenant);
        (guardrails.filter(|role| self.loaded.contains_key(role)))
            .chain(file.map(|name| Role::Named(name.to_owned())))
            .map(|role| (role.clone(), self.loaded.get(&role).cloned()))
            .collect()
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.loaded.contains_key(&Role::Named(name.to_owned()))
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.loaded.keys().filter_map(|role| match role {
            Role::Named(name) => Some(name.as_str()),
            _ => None,
        })
    }

    /// Reads every file again. One that has not changed stays the very same [`Loaded`].
    pub(crate) fn reloaded(&self) -> Self {
        let mut next = Self { paths: self.paths.clone(), ..Self::default() };
        let PolicyPaths { dir, default, guardrail, tenant_guardrails } = &self.paths;
        let mut wanted = Vec::from_iter(guardrail.clone().map(|path| (Role::Guardrail, path)));
        for (tenant, path) in tenant_guardrails {
            wanted.push((Role::TenantGuardrail(tenant.clone()), path.clone()));
        }
        if let Some(dir) = dir {
            next.stamps.add(dir);
            let names = list(dir).unwrap_or_else(|error| {
                next.problems.push(SourceError::new(dir, error));
                self.names().map(str::to_owned).collect()
            });
            if let Some(name) = default.as_ref().filter(|name| !names.contains(*name)) {
                let cause = format!("default_policy needs a file {name}.toml here");
                next.problems.push(SourceError::new(dir, cause));
            }
            let path = |name: &str| dir.join(format!("{name}.toml"));
            wanted.extend(names.iter().map(|name| (Role::Named(name.clone()), path(name))));
        }
        for (role, path) in wanted {
            let old = self.loaded.get(&role).cloned();
            let read = Loaded::read(&role, &path, &mut next.stamps);
            let new = match read.and_then(|new| new.unless_truncated(old.as_deref())) {
                Ok(new) => old.filter(|old| old.texts == new.texts).or(Some(Arc::new(new))),
                Err(problem) => {
                    next.problems.push(problem);
                    old
                }
            };
            next.loaded.extend(new.map(|new| (role, new)));
        }
        next
    }
}

impl Stamps {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The same paths, as they are now.
    pub(crate) fn again(&self) -> Self {
        let mut now = Self::default();
        self.0.keys().for_each(|path| now.add(path));
        now
    }

    fn add(&mut self, path: &Path) {
        self.0.entry(path.to_owned()).or_insert_with(|| {
            let found = fs::metadata(path).ok()?;
            let [device, inode, size] =
                [found.dev(), found.ino(), found.size()].map(u64::cast_signed);
            Some([device, inode, size, found.ctime(), found.ctime_nsec()])
        });
    }
}

impl Loaded {
    pub(crate) fn without_secrets(&self) -> Self {
        Self {
            grants: Grants { layers: self.grants.layers.clone(), bindings: Vec::new() },
            ingress: self.ingress.clone(),
            secret_names: Vec::new(),
            texts: self.texts.clone(),
        }
    }
    /// A shell's `>` empties a file long before a slow command fills it, and an empty include is
    /// valid, without its denials.
    fn unless_truncated(self, old: Option<&Self>) -> Result<Self, SourceError> {
        let had_text = |path| {
            old.iter().flat_map(|old| &old.texts).any(|(it, text)| it == path && !text.is_empty())
        };
        match self.texts.iter().find(|(path, text)| text.is_empty() && had_text(path)) {
            Some((path, _)) => Err(SourceError::new(
                path,
                "it has become empty; if that is meant, put a comment in it",
            )),
            None => Ok(self),
        }
    }

    fn read(role: &Role, path: &Path, stamps: &mut Stamps) -> Result<Self, SourceError> {
        let (stamps, texts) = (RefCell::new(stamps), RefCell::new(Vec::new()));
        let file = PolicyFile::load(path, &|path| {
            stamps.borrow_mut().add(path);
            fs::read(path).inspect(|text| texts.borrow_mut().push((path.to_owned(), text.clone())))
        })?;
        let layer = match role {
            Role::Named(_) => file.compile(),
            _ => file.compile().and_then(Layer::into_guardrail),
        };
        Ok(Self {
            grants: with_secrets(layer.map_err(|error| SourceError::new(path, error))?, &file),
            secret_names: file.secrets.iter().map(|secret| secret.name.clone()).collect(),
            ingress: file.ingress,
            texts: texts.into_inner(),
        })
    }
}

/// With neither a named file nor rules of its own, a sandbox has the public internet. A file that
/// has gone denies all.
pub(crate) fn combine(files: Vec<(Role, Option<Arc<Loaded>>)>, own: Option<Grants>) -> Grants {
    let is_named = files.iter().any(|(role, _)| matches!(role, Role::Named(_)));
    let own = own.or_else(|| (!is_named).then(|| Layer::public_internet().into()));
    let mut grants = Grants::default();
    for (role, loaded) in files {
        grants.extend(match (loaded, role) {
            (Some(loaded), _) => loaded.grants.clone(),
            (None, Role::Named(name)) => Grants::closed(&format!("{name}.toml is missing")),
            (None, _) => Grants::closed("the guardrail is missing"),
        });
    }
    grants.extend(own.unwrap_or_default());
    grants
}

fn list(dir: &Path) -> std::io::Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for entry in fs::read_dir(dir)? {
        let name = entry?.file_name();
        let name = name.to_str().and_then(|name| name.strip_suffix(".toml"));
        // Editors keep their lock and backup files under hidden names.
        names.extend(name.filter(|name| !name.starts_with('.')).map(str::to_owned));
    }
    Ok(names)
}

fn with_secrets(layer: Layer, file: &PolicyFile) -> Grants {
    Grants { bindings: file.secrets.iter().map(Binding::from_file).collect(), ..layer.into() }
}
